"""Seeded random shapes and mask expressions."""

import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jax_kernels.backends.tpu import cost
from jax_kernels.backends.tpu.ladder import Ladder
from jax_kernels.target import CHIPS, Target
from tests.support.mask_strategies import examples, seeded
from tests.support.reference import check, inputs
from torch_bsattn import _transports

pytestmark = pytest.mark.usefixtures("exact_lengths")


def sizes(longest):
    lengths = st.integers(1, longest).map(lambda n: longest + 1 - n)  # hypothesis favours small draws
    return st.tuples(st.sampled_from([2, 1]), st.sampled_from([2, 1, 4]), lengths, lengths)


@seeded(16)
@given(st.data(), sizes(700))
def test_dense_form_and_density(data, shape):
    mask, allowed = data.draw(examples(shape, depth=3))
    assert torch.equal(mask.to_dense(*shape), allowed)
    assert mask.density(*shape) == pytest.approx(allowed.double().mean().item(), rel=1e-12)


@seeded(12)
@given(st.data(), sizes(900))
def test_attention(data, shape):
    check_random_attention("auto", data, shape)


@pytest.mark.parametrize("backend", ["pallas_tpu", "pallas_gpu"])
@seeded(5)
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


@seeded(4)
@given(st.data(), sizes(700))
def test_any_tpu_tiling_gives_the_same_result(data, shape):
    """Small problems never choose the rows, steps and chunks that large ones do."""
    mask, allowed = data.draw(examples(shape))
    chip = data.draw(st.sampled_from(["v6e", "v5e"]))
    rank = data.draw(st.integers(0, 20))
    ladder = data.draw(st.sampled_from([Ladder(2, (3, 1)), Ladder(1, (2,)), Ladder(0, (3, 2))]))
    chunk_tiles = data.draw(st.sampled_from([3, 6]))

    def choose(problem, load):
        tilings = [tiling for _, tiling in cost.candidates(problem, load) if tiling.row.cells == 2]
        tiling = tilings[rank % len(tilings)] if tilings else next(cost.candidates(problem, load))[1]
        return dataclasses.replace(tiling, ladder=ladder, chunk_tiles=min(chunk_tiles, tiling.chunk_tiles))

    with mock.patch.object(cost, "choose", choose), _transports.override_target(Target("cpu", CHIPS[chip])):
        check(inputs(*shape, kv_heads=1), mask, allowed, backend="pallas_tpu")
