"""Block-sparse matmuls against dense float64 torch, on every backend and device."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_kernels import matmul
from jax_kernels.backends import BACKENDS
from jax_kernels.target import CHIPS
from tests.support import xla_activity
from tests.support.strict import strict_target
from torch_bsattn import _transports, block_sparse_matmul, sampled_block_matmul

pytestmark = pytest.mark.default_stack


@dataclasses.dataclass
class Problem:
    """Both functions on one sparsity pattern: the sparse matrix is `shape`, the dense axis `width`."""

    shape: tuple = (96, 64)
    block: tuple = (32, 16)
    width: int = 40
    rows: tuple = (2, 0, 2, 0, 2)  # unsorted, with a repeat, and row 1 empty
    cols: tuple = (3, 1, 0, 2, 3)
    dtype: torch.dtype = torch.float32

    def inputs(self):
        generator = torch.Generator().manual_seed(0)
        shapes = (len(self.rows), *self.block), (self.shape[1], self.width), (self.shape[0], self.width)
        return [torch.randn(shape, generator=generator).to(self.dtype) for shape in shapes]

    def windows(self):
        """Each block's place in the matrix, empty if its coordinates are out of range."""
        height, width = self.block
        for row, col in zip(self.rows, self.cols, strict=True):
            if row < 0 or col < 0:
                yield slice(0), slice(0)
            else:
                yield slice(row * height, (row + 1) * height), slice(col * width, (col + 1) * width)

    def dense(self, blocks, right, left):
        sparse = torch.zeros(self.shape, dtype=blocks.dtype) + blocks[:0].sum()
        product = left @ right.T
        sampled = torch.zeros_like(blocks) + product[:0].sum()
        for i, window in enumerate(self.windows()):
            height, width = sparse[window].shape
            sparse[window] += blocks[i, :height, :width]
            sampled[i, :height, :width] = product[window]
        return sparse @ right, sampled

    def ours(self, blocks, right, left, backend="auto"):
        rows, cols = (torch.tensor(x, dtype=torch.int64).to(left.device) for x in (self.rows, self.cols))
        return (
            block_sparse_matmul(blocks, rows, cols, right, num_rows=self.shape[0], backend=backend),
            sampled_block_matmul(left, right.T, rows, cols, block_size=self.block, backend=backend),
        )

    def results(self, fn, inputs):
        """Both outputs, and the gradients of each for its two operands."""
        blocks, right, left = (x.detach().requires_grad_() for x in inputs)
        product, sampled = fn(blocks, right, left)
        gradients = (
            *torch.autograd.grad(product, (blocks, right), left.detach()),
            *torch.autograd.grad(sampled, (left, right), blocks.detach()),
        )
        return [x.detach().cpu() for x in (product, sampled, *gradients)]

    def check(self, backend="auto", device="cpu", inputs=None):
        """At most twice the error of plain PyTorch in the same dtype, plus a rounding term."""
        inputs = inputs or self.inputs()
        exact = self.results(self.dense, [x.double() for x in inputs])
        plain = self.results(self.dense, inputs)
        ours = self.results(lambda *xs: self.ours(*xs, backend), [x.to(device) for x in inputs])
        for got, usual, wanted in zip(ours, plain, exact, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, self.dtype)
            if wanted.numel():
                rounding = 2 * torch.finfo(self.dtype).eps * wanted.abs().max()
                assert (got - wanted).abs().max() <= 2 * (usual - wanted).abs().max() + rounding


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.mark.release_on_xla
def test_values_and_gradients(backend, device):
    Problem().check(backend, device)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(shape=(17, 18), block=(7, 5), width=3, dtype=torch.bfloat16),
        Problem(shape=(3, 4), block=(1, 1), width=1),
        Problem(shape=(1100, 16), block=(520, 4), width=8, dtype=torch.float16),
    ],
    ids=["overhang in bfloat16", "scalars", "blocks cut into tiles in float16"],
)
def test_odd_shapes_and_half_precision(backend, problem):
    problem.check(backend)


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_random_patterns(data):
    backend = data.draw(st.sampled_from(sorted(BACKENDS)))
    shape, block = (data.draw(st.tuples(st.integers(1, n), st.integers(1, n))) for n in (200, 70))
    places = st.tuples(*(st.integers(0, (n - 1) // side) for n, side in zip(shape, block, strict=True)))
    rows, cols = zip(*data.draw(st.lists(places, min_size=1, max_size=40)), strict=True)
    Problem(shape, block, data.draw(st.integers(1, 200)), rows, cols).check(backend)


def test_long_rows_on_the_xla_backend():
    # Rows of 11 and 6 blocks, which it takes in groups of 8, 2 and 1, and two uneven slabs of columns.
    Problem((32, 1024), (16, 64), 301, (0,) * 11 + (1,) * 6, (*range(11), *range(10, 16))).check("xla")


@pytest.mark.parametrize(
    "problem", [Problem(rows=(), cols=()), Problem(width=0), Problem(shape=(0, 0), rows=(), cols=())]
)
def test_nothing_to_multiply(problem, device):
    problem.check(device=device)


def test_accumulation_is_float32(backend):
    # In bf16, 256 + 1 is 256.
    blocks = torch.tensor([256.0] + [1.0] * 8, dtype=torch.bfloat16).reshape(9, 1, 1)
    zeros = torch.zeros(9, dtype=torch.int32)
    dense = torch.ones(1, 1, dtype=torch.bfloat16)
    assert block_sparse_matmul(blocks, zeros, zeros, dense, num_rows=1, backend=backend).item() == 264


def test_what_no_block_names_is_never_read(backend):
    problem = Problem(
        shape=(17, 18), block=(7, 5), width=3, rows=(2, 0, 2, 0, 2), cols=(3, 1, 1, 2, 3), dtype=torch.bfloat16
    )
    blocks, right, left = inputs = problem.inputs()
    clean = problem.ours(*inputs, backend)
    right[:5] = left[7:14] = blocks[0, 3:] = blocks[0, :, 3:] = torch.nan
    for got, wanted in zip(problem.ours(*inputs, backend), clean, strict=True):
        assert torch.equal(got, wanted)


@pytest.mark.xla
def test_coordinates_out_of_range_have_no_effect_on_a_device(backend):
    # 2**32 would wrap round to block 0 in int32.
    problem = Problem(rows=(2, 3, -1, 2**32, 0), cols=(3, 1, 0, 2, 2**32 + 1))
    problem.check(backend, "xla")
    blocks, right, left = problem.inputs()
    blocks[1:] = torch.nan
    product, _ = problem.ours(*(x.to("xla") for x in (blocks, right, left)), backend)
    assert product.cpu().isfinite().all()


@pytest.mark.parametrize("smem_bytes", [1 << 20, 48], ids=["one launch", "several launches"])
def test_tpu_kernels_in_the_strict_interpreter(smem_bytes, capsys):
    """Little VMEM makes two slabs of 128, the last one ragged; little SMEM splits a row between launches."""
    chip = dataclasses.replace(CHIPS["v4"], vmem_bytes=1 << 17, smem_bytes=smem_bytes)
    problem = Problem(width=200, rows=(2, 0, 2, 7, 2, -1, 1), cols=(3, 1, 0, 2, 3, 0, 4))
    blocks, right, left = inputs = problem.inputs()
    rows, cols = (torch.tensor(x, dtype=torch.int32) for x in (problem.rows, problem.cols))
    static = matmul.Product("pallas_tpu", problem.shape, problem.block)
    with _transports.override_target(strict_target(chip, cores=2)):
        (product,) = _transports.call(matmul.multiply, static, (blocks, rows, cols, right))
        (sampled,) = _transports.call(matmul.sample, static, (left, right, rows, cols))
    for got, wanted in zip((product, sampled), problem.dense(*inputs), strict=True):
        torch.testing.assert_close(got, wanted)
    assert "RACE" not in capsys.readouterr().out


def test_views_give_the_contiguous_result_and_inputs_are_left_alone():
    problem = Problem()
    inputs = problem.inputs()
    views = [x.mT.contiguous().mT for x in inputs]
    for got, wanted in zip(problem.ours(*views), problem.ours(*inputs), strict=True):
        assert torch.equal(got, wanted)
    assert all(map(torch.equal, views, problem.inputs()))


def test_second_derivatives():
    problem = Problem()

    def curvature(fn, inputs):
        inputs = [x.requires_grad_() for x in inputs]
        loss = sum(out.square().sum() for out in fn(*inputs))
        return torch.autograd.grad(sum(g.sum() for g in torch.autograd.grad(loss, inputs, create_graph=True)), inputs)

    exact = curvature(problem.dense, [x.double() for x in problem.inputs()])
    for got, wanted in zip(curvature(problem.ours, problem.inputs()), exact, strict=True):
        assert (got - wanted).abs().max() < 8 * torch.finfo(torch.float32).eps * wanted.abs().max()


@pytest.mark.newest_stack
@pytest.mark.parametrize("compiler", ["inductor", pytest.param("openxla", marks=pytest.mark.xla)])
def test_torch_compile(compiler):
    problem, device = Problem(), "xla" if compiler == "openxla" else "cpu"
    rows, cols = (torch.tensor(x).to(device) for x in (problem.rows, problem.cols))

    def chain(blocks, right, left):
        scores = sampled_block_matmul(left, right.T, rows, cols, block_size=problem.block)
        return block_sparse_matmul(scores, rows, cols, right, num_rows=96)

    def run(fn):
        blocks, right, left = (x.to(device).requires_grad_() for x in problem.inputs())
        out = fn(blocks, right, left)
        return [x.cpu() for x in (out, *torch.autograd.grad(out, (right, left), left.detach()))]

    torch.testing.assert_close(run(torch.compile(chain, fullgraph=True, backend=compiler)), run(chain))


def test_autocast(device):
    problem = Problem()
    blocks, right, left = (x.to(device).requires_grad_() for x in problem.inputs())
    with torch.autocast(device.type, torch.bfloat16):
        got = problem.ours(blocks, right.bfloat16(), left)
    wanted = problem.ours(blocks.bfloat16(), right.bfloat16(), left.bfloat16())
    torch.testing.assert_close([x.cpu() for x in got], [x.cpu() for x in wanted], rtol=0, atol=0)
    assert torch.autograd.grad(got[0].sum(), blocks)[0].dtype == torch.float32


def test_vmap_of_grad():
    problem = Problem()
    blocks, right, left = problem.inputs()

    def loss(right):
        return sum(out.square().sum() for out in problem.ours(blocks, right, left))

    batch = torch.stack([right, right.flip(0)], dim=1)
    wanted = [torch.autograd.grad(loss(x), x)[0] for x in batch.clone().requires_grad_().unbind(1)]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), 1)(batch), torch.stack(wanted))
    assert torch.vmap(lambda x: problem.ours(blocks, x, left)[0], 1)(batch[:, :0]).shape == (0, 96, 40)


def test_meta_tensors():
    problem = Problem()
    product, sampled = problem.ours(*(x.to("meta") for x in problem.inputs()))
    assert (product.shape, sampled.shape) == ((96, 40), (5, 32, 16))


@pytest.mark.xla
def test_new_coordinates_cause_no_recompile_and_no_read_back():
    import torch_xla

    inputs = [x.to("xla") for x in Problem().inputs()]
    for problem in (Problem(), Problem(rows=(1, 1, 0, 0, 1), cols=(0, 1, 2, 3, 2))):
        torch_xla.sync()
        with xla_activity.recorded() as activity:
            outputs = problem.ours(*inputs)
            torch_xla.sync()
    assert activity == {"executions": 1}
    torch.testing.assert_close([x.cpu() for x in outputs], problem.dense(*problem.inputs()))


def multiply(**changes):
    index = torch.tensor([0, 1])
    arguments = {"blocks": torch.ones(2, 4, 4), "rows": index, "cols": index, "dense": torch.ones(8, 3)}
    return block_sparse_matmul(**{**arguments, "num_rows": 8, **changes})


def sample(**changes):
    index = torch.tensor([0, 1])
    arguments = {"left": torch.ones(8, 3), "right": torch.ones(3, 8), "rows": index, "cols": index}
    return sampled_block_matmul(**{**arguments, "block_size": 4, **changes})


def test_other_integer_types_are_accepted():
    rows = torch.tensor([0, 1], dtype=torch.uint8)
    assert torch.equal(multiply(rows=rows, num_rows=np.int64(8)), torch.full((8, 3), 4.0))


@pytest.mark.parametrize(
    ("call", "changes", "error", "message"),
    [
        (
            multiply,
            {"rows": torch.tensor([0, 2])},
            ValueError,
            r"rows\[1\] is 2, but 8 elements make 2 blocks",
        ),
        (multiply, {"cols": torch.tensor([2**32, 0])}, ValueError, r"cols\[0\] is 4294967296"),
        (sample, {"cols": torch.tensor([0, -1])}, ValueError, r"cols\[1\] is -1"),
        (multiply, {"num_rows": 0}, ValueError, "make 0 blocks"),
        (multiply, {"num_rows": -1}, ValueError, "0 or more"),
        (multiply, {"num_rows": 8.0}, TypeError, "pass an int"),
        (multiply, {"num_rows": 2**31}, ValueError, "no side may exceed"),
        (multiply, {"rows": [0, 1]}, TypeError, "rows is a list"),
        (multiply, {"rows": torch.zeros(2)}, TypeError, "int32 or int64"),
        (multiply, {"rows": torch.tensor([0])}, ValueError, "as many of each"),
        (multiply, {"rows": torch.tensor([0, 1], device="meta")}, ValueError, "rows is on meta"),
        (multiply, {"blocks": torch.ones(3, 4, 4)}, ValueError, "3 blocks but 2 coordinates"),
        (multiply, {"blocks": torch.ones(2, 0, 4)}, ValueError, "at least 1"),
        (multiply, {"dense": torch.ones(2, 8, 3)}, ValueError, r"pass \[K, N\]"),
        (multiply, {"dense": torch.ones(8, 3).to_sparse()}, TypeError, "sparse or nested"),
        (multiply, {"dense": torch.ones(8, 3).double()}, TypeError, "float64"),
        (multiply, {"dense": torch.ones(8, 3).half()}, TypeError, "one dtype"),
        (multiply, {"dense": torch.ones(8, 3, device="meta")}, ValueError, "one device"),
        (multiply, {"backend": "triton"}, ValueError, "pallas_tpu"),
        (sample, {"right": torch.ones(8, 3)}, ValueError, "key.T"),
        (sample, {"block_size": 0}, ValueError, "1 or more"),
        (sample, {"block_size": (4, 4, 4)}, ValueError, "a pair"),
        (sample, {"block_size": True}, TypeError, "pass an int"),
    ],
)
def test_bad_input(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


def test_the_example_matches_the_fused_kernel(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/attention_from_matmuls.py"), run_name="__main__")
    assert "dV" in capsys.readouterr().out
