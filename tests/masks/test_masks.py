"""The built-in masks, and the tiles that the planner makes of them."""

import hashlib
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import torch_bsattn as bsa
from jax_kernels import attention
from jax_kernels.backends.tpu import cost
from jax_kernels.plan import planner
from jax_kernels.plan.inspection import Question
from jax_kernels.records import Inputs, flatten
from jax_kernels.target import CHIPS, Target
from tests.support.inside import expression, lowered
from tests.support.reference import inputs, positions
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack

LENGTH = 1000


def operands_of(mask, sizes):
    return [jnp.asarray(x.numpy()) for x in lowered(mask, sizes)[1]]


def planned(mask, sizes, platform):
    """(scheduled, full): bool [B, H, rows, tiles] at tiles of 128."""

    def schedule(*operands):
        expr, scope = Question(lowered(mask, sizes)[0], *sizes).read(operands)
        return planner.plan(expr, scope, Target(platform), 128, 128)[:4]

    tiles, *lists = map(np.asarray, jax.jit(schedule)(*operands_of(mask, sizes)))
    shape = (*sizes[:2], -(-sizes[2] // 128))
    start, full, count = (np.broadcast_to(x[:, :, 0], shape) for x in lists)
    result = np.zeros((2, *shape, -(-sizes[3] // 128)), bool)
    for row in np.ndindex(shape):
        listed = tiles[start[row] : start[row] + count[row]]
        assert len(set(listed)) == len(listed)
        result[0][row][listed] = result[1][row][listed[: full[row]]] = True
    return result


def _unsorted_ids():
    lengths = torch.tensor([[300, 90, 400, 210], [129, 500, 256, 115]])
    labels = torch.tensor([2**40 + 5, -77, 2**20, 5])
    return torch.stack([labels.repeat_interleave(row) for row in lengths])


SHARP = {
    "window or global": (masks.sliding_window(left=200) | masks.global_tokens(10)) & masks.causal(),
    "unsorted documents": masks.documents(_unsorted_ids()),
    "padding": masks.key_padding(torch.arange(LENGTH) < torch.tensor([[300], [900]])),
    "blocks per head": masks.from_blocks(torch.rand(2, 10, 10, generator=torch.manual_seed(0)) < 0.2, 100),
    "shift per example": masks.sliding_window(left=300).shift(torch.tensor([-200, 513])),
}


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("name", SHARP)
def test_just_the_non_empty_tiles_are_scheduled(name, platform):
    sizes = (2, 2, LENGTH, LENGTH)
    dense = SHARP[name].to_dense(*sizes).numpy()
    by_tile = np.pad(dense, [(0, 0), (0, 0), (0, 24), (0, 0)], mode="edge")
    by_tile = np.pad(by_tile, [(0, 0), (0, 0), (0, 0), (0, 24)]).reshape(2, 2, 8, 128, 8, 128)
    scheduled, full = planned(SHARP[name], sizes, platform)
    np.testing.assert_array_equal(scheduled, by_tile.any((3, 5)))
    np.testing.assert_array_equal(full, by_tile.all((3, 5)))


def test_a_row_outside_a_shifted_mask_is_empty_even_under_not():
    ids = torch.tensor([0, 0, 1, 1])
    wanted = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
    for mask in (~masks.documents(ids).shift(-1), (~masks.documents(ids)).shift(-1)):
        assert torch.equal(mask.to_dense(1, 1, 6, 4)[0, 0], wanted.bool())


def test_shifts_add_up_and_leave_the_rest_alone():
    q, kv = positions(5, 12)
    mask = masks.causal().shift(torch.tensor(9)).shift(-2) & ~masks.causal()
    assert torch.equal(mask.to_dense(1, 1, 5, 12)[0, 0], (kv <= q + 7) & (kv > q))


@pytest.mark.both_stacks
def test_a_compiled_decoding_loop_takes_its_offset_as_an_int():
    query, key, value = inputs(1, 1, 1, 16, width=8)

    def attend(offset):
        return bsa.block_sparse_attention(query, key, value, masks.causal().shift(offset))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)
    assert torch.equal(compiled(2), attend(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(torch.equal(compiled(offset), attend(offset)) for offset in (3, 15, 0))


def test_a_module_may_be_given_a_bool_tensor_later():
    tensors, module = inputs(q_len=16, width=8), bsa.BlockSparseAttention(is_causal=np.True_)
    module.attn_mask = valid = torch.arange(16) % 3 == 0
    expected = bsa.block_sparse_attention(*tensors, masks.key_padding(valid), is_causal=True)
    assert torch.equal(module(*tensors, masks.causal()), expected)
    assert torch.equal(module.to("cpu")(*tensors, masks.causal()), expected)


def test_a_huge_window_does_not_overflow():
    assert masks.sliding_window(left=2**70, right=2**31 - 1).to_dense(1, 1, 9, 9).all()


def test_ids_of_mixed_dtypes_and_on_any_device_are_compared_exactly(device):
    ids = torch.tensor([-3, 2**32 - 3, 2**63 - 1, 2**63 - 2, -(2**63), 0, 2**53 + 1, 2**53, 2**60, 2**60 + 2**32])
    for kv_ids in (ids, torch.tensor([-3, 0, -1], dtype=torch.int8)):
        dense = masks.documents(ids.to(device), kv_ids.to(device)).to_dense(1, 1, len(ids), len(kv_ids))
        assert torch.equal(dense.cpu()[0, 0], ids[:, None] == kv_ids)


def test_bigbird_has_its_three_parts_and_never_changes():
    def layout(**changes):
        pattern = {"block_size": 2, "window_blocks": 3, "global_blocks": 2, "random_blocks": 4, "seed": 1}
        return masks.bigbird(**pattern | changes).to_dense(1, 1, 63, 63)[0, 0, ::2, ::2]

    q, kv = positions(32)
    fixed = ((q - kv).abs() <= 1) | (q < 2) | (kv < 2)
    assert torch.equal(layout(random_blocks=0), fixed)
    assert layout(random_blocks=99).all()
    drawn = layout()
    assert (drawn & ~fixed).sum(1).tolist() == [0, 0] + [4] * 30
    assert not torch.equal(drawn, layout(seed=2))
    assert hashlib.sha256(bytes(drawn.flatten().tolist())).hexdigest()[:16] == "d9dbde2820e5f2be"


def test_a_mask_reads_its_tensors_when_it_is_used_and_survives_pickle():
    valid = torch.ones(1, 4, dtype=torch.bool)
    mask = masks.key_padding(valid) & masks.causal()
    valid[0, 0] = False
    assert pickle.loads(pickle.dumps(mask)).density(1, 1, 4, 4) == 6 / 16


def _long_masks(length):
    return {
        "static": (masks.sliding_window(left=1023) | masks.global_tokens(128)) & masks.causal(),
        "bigbird": masks.bigbird(block_size=64, window_blocks=3, global_blocks=2, random_blocks=3),
        "tensors": masks.documents(torch.arange(length) // 3000)
        & masks.key_padding(torch.ones(1, length, dtype=torch.bool))
        & (
            masks.global_tokens(torch.arange(length) % 9999 == 0)
            | masks.from_blocks(torch.eye(length // 96, dtype=torch.bool), 96)
        ).shift(0),
    }


@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
@pytest.mark.parametrize("name", ["static", "bigbird", "tensors"])
@pytest.mark.release
def test_nothing_is_quadratic_in_tokens(name, backend, monkeypatch):
    """At 96,000 tokens even a bit for each pair would take 1.1 GB."""
    monkeypatch.setattr(cost, "_CODE_CYCLES", 1e12)  # the least code: the most tiles to plan, and the least to trace
    length = 96_000
    mask = _long_masks(length)[name]
    x, sizes = jax.ShapeDtypeStruct((1, 1, length, 16), jnp.bfloat16), (1, 1, length, length)
    slots, arrays = flatten(Inputs(x, x, x, operands=operands_of(mask, sizes)))
    options, target = attention.Options(slots, lowered(mask, sizes)[0], backend=backend), Target("tpu", CHIPS["v5e"])
    tracemalloc.start()
    try:
        target = target if backend == "pallas_tpu" else Target("cpu")
        traced = jax.make_jaxpr(lambda *arrays: attention.forward(options, target, *arrays))(*arrays)
        on_host = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert on_host < length**2 / 64
    assert max(_largest_array(traced.jaxpr), *(c.size for c in traced.consts), 0) < length**2 / 16


def _largest_array(jaxpr):
    inner = (getattr(value, "jaxpr", value) for eqn in jaxpr.eqns for value in eqn.params.values())
    nested = [_largest_array(value) for value in inner if hasattr(value, "eqns")]
    return max([0, *nested, *(getattr(var.aval, "size", 0) for eqn in jaxpr.eqns for var in eqn.outvars)])


def test_a_tpu_lists_tiles_as_a_cpu_does():
    """Over several words of flags, in lists from empty to full."""
    rng = np.random.default_rng(0)
    some = rng.random((40, 70)) < np.linspace(0, 1, 40)[:, None]
    full = some & (rng.random(some.shape) < rng.choice([0, 0.5, 1], (40, 1)))
    pairs = torch.from_numpy(np.stack([some, full], -1).reshape(40, 140))
    for platform in ("cpu", "tpu"):
        found = planned(masks.from_blocks(pairs, (128, 64)), (1, 1, 40 * 128, 70 * 128), platform)
        np.testing.assert_array_equal([kind[0, 0] for kind in found], [some, full])


def test_a_plan_that_the_host_makes_in_several_bands_lists_each_rows_own_tiles():
    tiles = 1500  # a side, so that there are over two million
    expr, scope = expression(masks.sliding_window(left=127), (1, 1, 128 * tiles, 128 * tiles))
    schedule = planner.plan(expr, scope, Target("cpu"), 128, 128)
    rows, start = np.arange(1, tiles), schedule.start[0, 0, 0, 1:]
    np.testing.assert_array_equal([schedule.tiles[start], schedule.tiles[start + 1]], [rows - 1, rows])
