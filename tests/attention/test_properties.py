"""Seeded random shapes and mask expressions."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jax_kernels.backends.tpu import cost
from jax_kernels.backends.tpu.ladder import Ladder
from jax_kernels.backends.tpu.tiling import RowShape
from jax_kernels.target import CHIPS, Target
from tests.support.mask_strategies import examples, seeded
from tests.support.reference import check, inputs, positions
from torch_bsattn import _transports, masks

pytestmark = [pytest.mark.usefixtures("exact_lengths"), pytest.mark.default_stack]


def sizes(longest):
    lengths = st.integers(1, longest).map(lambda n: longest + 1 - n)  # hypothesis favours small draws
    return st.tuples(st.sampled_from([2, 1]), st.sampled_from([2, 1, 4]), lengths, lengths)


@seeded(8)
@given(st.data(), sizes(700))
@pytest.mark.release
def test_dense_form_and_density(data, shape):
    mask, allowed = data.draw(examples(shape, depth=3))
    assert torch.equal(mask.to_dense(*shape), allowed)
    assert mask.density(*shape) == pytest.approx(allowed.double().mean().item(), rel=1e-12)


@seeded(5)
@given(st.data(), sizes(900))
@pytest.mark.release
def test_attention(data, shape):
    check_random_attention("auto", data, shape)


@pytest.mark.parametrize("backend", ["pallas_tpu", "pallas_gpu"])
@seeded(2)
@given(st.data(), sizes(400))
def test_attention_in_the_interpreter(backend, data, shape):
    check_random_attention(backend, data, shape)


def check_random_attention(backend, data, shape):
    mask, allowed = data.draw(examples(shape))
    width, v_width = (data.draw(st.sampled_from([16, 24, 80, 136])) for _ in range(2))
    kv_heads = data.draw(st.sampled_from([1, shape[1]]))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    tensors = inputs(*shape, width, kv_heads=kv_heads, v_width=v_width, dtype=dtype)
    check(tensors, mask, allowed, backend=backend)


@pytest.mark.newest_stack
@pytest.mark.parametrize(
    ("chip", "row", "ladder"),
    [("v6e", RowShape(1, 1, abreast=2), Ladder(1, (2, 1))), ("v5e", RowShape(1, 2, abreast=1), Ladder(0, (3,)))],
    ids=["rows abreast", "two strips"],
)
def test_any_tpu_tiling_gives_the_same_result(monkeypatch, chip, row, ladder):
    """Small problems never choose the rows, steps and chunks that large ones do. New values compile nothing."""

    def choose(problem, load):
        tiling = next(tiling for _, tiling in cost.candidates(problem, load) if tiling.row == row)
        return dataclasses.replace(tiling, ladder=ladder, chunk_tiles=min(4, tiling.chunk_tiles))

    monkeypatch.setattr(cost, "choose", choose)
    tensors, (q, kv) = inputs(2, 1, 400, 700, 8), positions(400, 700)
    for share, offset in ((0.1, 300), (0.6, 0), (0.9, 170), (1.0, -130), (0.9, 700)):
        layout = torch.rand(2, 1, 7, 11) < share
        mask = masks.from_blocks(layout, 64) & masks.causal().shift(offset)
        with _transports.override_target(Target("cpu", CHIPS[chip])):
            check(tensors, mask, layout[:, :, q // 64, kv // 64] & (kv <= q + offset), backend="pallas_tpu")
