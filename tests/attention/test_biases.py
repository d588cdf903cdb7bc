"""The tables that a `score_mod` reads, and their gradients, on every backend and under PyTorch's transforms."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_bsattn as bsa
from jax_kernels import limits
from jax_kernels.biases import sums
from tests.support.biases import KINDS, check_biases, score_mod_of, tables_of
from tests.support.reference import BACKENDS, check, inputs, positions
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_kind_at_once_with_ragged_lengths_and_skipped_tiles(backend):
    q, kv = positions(140, 270)
    mask, allowed = masks.sliding_window(left=30, right=60), (q - kv <= 30) & (kv - q <= 60)
    check_biases(list(KINDS), inputs(2, 2, 140, 270, 16, kv_heads=1), mask, allowed, backend=backend)


@pytest.mark.release_on_xla
def test_in_16_bits_under_documents(device):
    ids = torch.arange(200) // 70
    tensors = inputs(2, 4, 200, width=16, kv_heads=2, dtype=torch.bfloat16)
    check_biases(["head", "key", "distance", "pair"], tensors, masks.documents(ids), ids[:, None] == ids, device=device)


@pytest.mark.parametrize("backend", ["pallas_tpu", "pallas_gpu"])
@pytest.mark.release_on_gpu
def test_a_table_by_any_index_is_read_a_band_of_queries_at_a_time(monkeypatch, backend):
    monkeypatch.setattr(limits, "BAND_BYTES", 4 * 128 * 150)
    q, kv = positions(290, 150)
    check_biases(["any", "query"], inputs(1, 1, 290, 150, 8), masks.causal(), kv <= q, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.release_on_gpu
def test_keys_that_all_examples_share(backend):
    query, key, value = inputs(3, 2, 130, 260, 8, kv_heads=1)
    valid = torch.arange(260) < torch.tensor([[260], [100], [7]])
    check([query, key[:1], value[:1]], masks.key_padding(valid), valid[:, None, None], backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.release
def test_heads_512_wide(backend):
    q, kv = positions(40)
    check(inputs(1, 1, 40, width=576, v_width=512), masks.causal(), kv <= q, backend=backend)


def test_the_sums_have_the_same_bits_on_every_run():
    tensors = inputs(2, 2, 400, width=8)
    first, second = (check_biases(["key", "distance", "any"], tensors, None, None) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.release
def test_the_ordered_sum_that_a_gpu_uses_is_a_scatter():
    rows, columns, values = torch.randint(3, (50, 1)), torch.randint(5, (50, 40)), torch.randn(50, 40)
    got = sums.by_index((4, 5), (rows.int().numpy(), columns.int().numpy()), values.numpy())
    wanted = torch.zeros(4, 5).index_put((rows, columns), values, accumulate=True)
    torch.testing.assert_close(torch.tensor(got.tolist()), wanted)


class Layer(torch.nn.Module):
    KINDS = ("head", "distance")

    def __init__(self, tensors):
        super().__init__()
        self.gate, self.table = map(torch.nn.Parameter, tables_of(self.KINDS, tensors))

    def forward(self, query, key, value):
        score_mod = score_mod_of(self.KINDS, (self.gate, self.table.cumsum(1) / 10))
        return bsa.block_sparse_attention(query, key, value, is_causal=True, score_mod=score_mod)


def compiled_with_a_checkpoint(layer, tensors):
    run = torch.compile(lambda *x: checkpoint(layer, *x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    return torch.autograd.grad(run(*tensors).square().sum(), list(layer.parameters()))


def exported(layer, tensors):
    program = torch.export.export(layer, tuple(tensors)).module()
    return torch.autograd.grad(program(*tensors).square().sum(), [program.gate, program.table])


def for_each_example(layer, tensors):
    def loss(parameters, *example):
        return torch.func.functional_call(layer, parameters, tuple(x[None] for x in example)).square().sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(dict(layer.named_parameters()), *tensors)
    return tuple(gradient.sum(0) for gradient in each.values())


@pytest.mark.both_stacks
@pytest.mark.parametrize("transform", [compiled_with_a_checkpoint, exported, for_each_example])
def test_only_the_tables_need_gradients_under(transform):
    tensors = inputs(2, 2, 40, width=8)
    layer = Layer(tensors)
    wanted = torch.autograd.grad(layer(*tensors).square().sum(), list(layer.parameters()))
    assert all(gradient.abs().max() > 0.1 for gradient in wanted)
    torch.testing.assert_close(transform(layer, tensors), wanted)
