"""Keys that no query attends to reach neither the output nor a gradient, whatever they hold."""

import jax
import jax.numpy as jnp
import pytest
import torch

import torch_bsattn as bsa
from jax_kernels import attention
from jax_kernels.backends.tpu import cost
from jax_kernels.backends.tpu.ladder import Ladder
from jax_kernels.backends.tpu.tiling import RowShape, Tiling
from jax_kernels.expr.nodes import TRUE
from jax_kernels.plan import hidden
from jax_kernels.records import Inputs
from jax_kernels.target import CHIPS, Target
from tests.support.inside import lowered
from tests.support.reference import BACKENDS, check, inputs, positions
from torch_bsattn import _transports, masks

pytestmark = [pytest.mark.release_on_xla, pytest.mark.newest_stack, pytest.mark.release_on_gpu]

BF16 = torch.bfloat16


def first(counts, length):
    return torch.arange(length) < torch.tensor(counts)[:, None]


def padding_in_a_tile():
    valid = first([48, 0], 128)
    return inputs(2, 1, 1, 128), masks.key_padding(valid), valid[:, None, None]


def padding_on_the_left_under_a_negated_shift():
    q, kv = positions(130, 700)
    valid = ~first([300, 129], 700)
    mask = ~(~masks.key_padding(valid) | ~masks.causal()).shift(400)
    return inputs(2, 2, 130, 700, kv_heads=1, dtype=BF16), mask, valid[:, None, None] & (kv <= q + 400)


def a_cache_past_a_window():
    offsets = torch.tensor([5, 601]).view(2, 1, 1, 1)
    q, kv = positions(3, 640)
    mask = masks.sliding_window(left=200).shift(offsets.flatten())
    return inputs(2, 1, 3, 640, dtype=torch.float16), mask, (kv <= q + offsets) & (kv >= q + offsets - 200)


def causal_on_more_keys():
    q, kv = positions(100, 300)
    return inputs(1, 1, 100, 300), masks.causal(), kv <= q


def a_dense_mask_for_each_head():
    allowed = (torch.rand(1, 2, 140, 300) < 0.5) & (torch.rand(1, 2, 1, 300) < 0.7)
    return inputs(1, 2, 140, 300), allowed, allowed


def ids_of_no_query():
    ids = torch.arange(260) // 100
    kv_ids = torch.where(torch.arange(260) % 50 < 40, ids, -1)
    return inputs(q_len=260), masks.documents(ids, kv_ids), ids[:, None] == kv_ids


def whole_tiles_and_a_row_with_none():
    q, kv = positions(256, 384)
    layout = torch.tensor([[False, False, False], [False, True, False]])
    return inputs(1, 1, 256, 384), masks.from_blocks(layout, 128), layout[q // 128, kv // 128]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", [padding_in_a_tile, a_cache_past_a_window, a_dense_mask_for_each_head])
def test_they_may_hold_anything_and_need_no_second_pass(case, backend, monkeypatch):
    monkeypatch.setattr(attention, "Contained", None)
    check(*case(), spoil=True, backend=backend)


@pytest.mark.parametrize(
    "case",
    [padding_on_the_left_under_a_negated_shift, causal_on_more_keys, ids_of_no_query, whole_tiles_and_a_row_with_none],
)
def test_other_ways_to_hide_them(case, device):
    """One piece of code finds them for every backend."""
    check(*case(), spoil=True, device=device)


def test_on_a_chip_whose_backward_zeroes_the_values():
    with _transports.override_target(Target("cpu", CHIPS["v6e"])):
        check(*padding_in_a_tile(), spoil=True, backend="pallas_tpu")
        check(*a_cache_past_a_window(), spoil=True, backend="pallas_tpu")


def test_under_a_softcap():
    options = {"softcap": 2.0, "modify": lambda score: 2 * torch.tanh(score / 2)}
    check(*padding_in_a_tile(), spoil=True, **options)


@pytest.mark.parametrize("empty", [0, 1])
def test_a_row_with_no_tile_abreast_of_another(monkeypatch, empty):
    tiling = Tiling(RowShape(stack=1, strips=1, abreast=2), Ladder(0, (2,)), band_rows=2, chunk_tiles=2)
    monkeypatch.setattr(cost, "choose", lambda problem, load: tiling)
    layout = torch.tensor([[False, True, False, True]] * 2)
    layout[empty] = False
    q, kv = positions(256, 512)
    with _transports.override_target(Target("cpu", CHIPS["tpu7x"])):  # under which no other test has compiled it
        mask, allowed = masks.from_blocks(layout, 128), layout[q // 128, kv // 128]
        check(inputs(1, 1, 256, 512), mask, allowed, spoil=True, backend="pallas_tpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_that_is_attended_to_still_shows(backend):
    (query, key, value), mask, _ = padding_in_a_tile()
    value[0, 0, 47, 3] = torch.nan
    out = bsa.block_sparse_attention(query, key, value, mask, backend=backend)
    assert out.isnan().nonzero().tolist() == [[0, 0, 0, 3]]


def test_masks_that_hide_no_key_in_a_listed_tile_pay_nothing():
    def pays(mask):
        source, operands = lowered(mask, (1, 1, 512, 512))
        x, found = jax.ShapeDtypeStruct((1, 1, 512, 16), jnp.float32), []

        def pose(*arrays):
            problem = attention.pose(attention.Options(mask=source), Target("cpu"), Inputs(x, x, x, operands=arrays))
            found.append(hidden.with_visible(problem, 128))

        jax.eval_shape(pose, *(operand.numpy() for operand in operands))
        return found[0].terms.visible != TRUE

    flags, layout = torch.ones(512, dtype=torch.bool), torch.ones(4, 4, dtype=torch.bool)
    assert pays(masks.causal() & masks.key_padding(flags))
    assert not pays(masks.causal() & masks.documents(flags.long()))
    assert not pays(masks.sliding_window(left=9) | masks.global_tokens(flags))
    assert not pays(masks.from_blocks(layout, 128) & masks.causal())
    assert not pays(masks.global_tokens(3))
