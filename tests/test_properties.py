"""Seeded random shapes and mask expressions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.mask_strategies import examples, seeded
from tests.reference import BACKENDS, check, inputs


def sizes(longest):
    lengths = st.integers(1, longest).map(lambda n: longest + 1 - n)  # hypothesis favours small draws
    return st.tuples(st.sampled_from([2, 1]), st.sampled_from([2, 1, 4]), lengths, lengths)


@seeded(30)
@given(st.data(), sizes(700))
def test_dense_form_and_density(data, shape):
    mask, allowed = data.draw(examples(shape, depth=3))
    assert torch.equal(mask.to_dense(*shape), allowed)
    assert mask.density(*shape) == pytest.approx(allowed.double().mean().item(), rel=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@seeded(8)
@given(st.data(), sizes(400))
def test_attention(backend, data, shape):
    mask, allowed = data.draw(examples(shape))
    width, v_width = (data.draw(st.sampled_from([16, 24, 80, 136])) for _ in range(2))
    kv_heads = data.draw(st.sampled_from([1, shape[1]]))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    tensors = inputs(*shape, width, kv_heads=kv_heads, v_width=v_width, dtype=dtype)
    check(tensors, mask, allowed, backend=backend)
