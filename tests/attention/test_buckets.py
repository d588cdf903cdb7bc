"""Calls whose lengths change are padded to a few shapes, and give the same results."""

import collections
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_bsattn as bsa
from tests.support.biases import KINDS, check_biases
from tests.support.captures import check_captures
from tests.support.inside import jax_compiles
from tests.support.mask_strategies import examples, seeded
from tests.support.reference import BACKENDS, check, inputs, positions
from torch_bsattn import _transports, masks
from torch_bsattn._geometry import buckets
from torch_bsattn._operator import on_host

pytestmark = pytest.mark.default_stack


class _AllChanged(buckets._History):
    def __init__(self):
        super().__init__()
        self._first = collections.defaultdict(int, Lq=0)


@pytest.fixture(scope="class")
def all_padded():
    """As if every axis had already changed, those of examples and heads too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "_History", _AllChanged)
        yield


@pytest.fixture
def shapes(monkeypatch):
    """Those of each call's tensors, with blank results in the place of a kernel's."""
    seen = []

    def record(function, options, tensors, devices):
        seen.append((options, *(x.shape for x in tensors)))
        return tensors[0].clone(), *[tensors[0][..., 0].clone() for _ in range(3)]

    monkeypatch.setattr(_transports, "call", record)
    monkeypatch.setattr(on_host, "_MOST_QUERIES", 0)
    return seen


MASKS = {
    "a window": lambda n: masks.sliding_window(left=99),
    "documents": lambda n: masks.documents(torch.arange(n) // 70) & masks.causal(),
    "blocks": lambda n: masks.from_blocks(torch.ones(2, -(-n // 128), -(-n // 128), dtype=torch.bool), 128),
}


@pytest.mark.parametrize("name", MASKS)
def test_200_lengths_up_to_8k_make_at_most_16_shapes(shapes, name):
    for length in random.Random(0).sample(range(1, 8193), 200):
        x = torch.zeros(1, 2, length, 4)
        assert bsa.block_sparse_attention(x, x, x, MASKS[name](length)).shape == x.shape
    assert len(shapes) == 200
    assert len(set(shapes)) <= 16


def test_only_what_changes_is_padded(shapes):
    for length in (300, 300, 301):
        bsa.block_sparse_attention(*inputs(1, 1, 5, length, 4), masks.causal().shift(length - 5))
    assert [(call[1][2], call[2][2]) for call in shapes] == [(5, 300), (5, 300), (5, 384)]


def test_bigbird_whose_pattern_depends_on_the_length_is_never_padded(shapes):
    mask = masks.bigbird(block_size=16, window_blocks=3, global_blocks=1, random_blocks=2)
    for length in (200, 300):
        bsa.block_sparse_attention(*inputs(1, 1, length, width=4), mask)
    assert [call[2][2] for call in shapes] == [200, 300]


def test_a_new_length_in_a_known_bucket_compiles_nothing():
    counts = []
    for length in (130, 140, 256, 129):
        q, kv = positions(length)
        ids, before = torch.arange(length) // 70, jax_compiles()
        mask = masks.from_mask_mod(lambda b, h, q, kv, ids=ids: ids[q] == ids[kv]) & masks.causal()
        check(inputs(2, 2, length, width=8), mask, (kv <= q) & (ids[q] == ids[kv]))
        counts.append(jax_compiles() - before)
    assert counts == [2, 2, 0, 0]


@pytest.mark.usefixtures("all_padded")
class TestResults:
    @seeded(3)
    @given(st.data(), st.tuples(st.sampled_from([5, 1]), st.sampled_from([2, 1]), *[st.integers(2, 700)] * 2))
    def test_any_mask(self, data, shape):
        mask, allowed = data.draw(examples(shape))
        check([*inputs(*shape, 8, kv_heads=1), torch.randn(shape[1])], mask, allowed)

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_a_key_that_only_a_padded_query_would_see_may_hold_anything(self, backend):
        q, kv = positions(20, 150)
        check(inputs(1, 1, 20, 150, 8), masks.causal(), kv <= q, spoil=True, backend=backend)

    def test_a_shifted_query_past_a_tables_true_end_attends_to_nothing(self):
        ids, (q, kv) = torch.arange(150) // 40, positions(30, 150)
        allowed = (q + 135 < 150) & (ids[(q + 135).clamp(max=149)] == ids[kv])
        check(inputs(1, 1, 30, 150, 8), masks.documents(ids).shift(135), allowed)

    def test_a_product_that_overflows_only_in_the_padding(self):
        q, kv = positions(530)
        check(
            inputs(1, 1, 530, width=8), masks.from_mask_mod(lambda b, h, q, kv: q * kv * 7600 > 2**30), q * kv > 141281
        )

    def test_every_kind_of_bias(self):
        q, kv = positions(70, 150)
        check_biases(list(KINDS), inputs(2, 5, 70, 150, 8), masks.causal().shift(80), kv <= q + 80)

    def test_a_learned_term_that_is_undefined_in_the_padding(self):
        end = torch.tensor(40)

        def make(t):
            return lambda s, b, h, q, kv: s + t * torch.log(end - kv) + 60 * t

        check_captures(make, inputs(1, 1, 40, width=8), [torch.tensor(2.0)])


def test_dropout_drops_the_same_pairs_when_padded():
    def dropped(length):
        torch.manual_seed(0)
        return bsa.block_sparse_attention(*inputs(1, 1, length, width=8), dropout_p=0.5)

    exact = dropped(40)
    buckets.history.cache_clear()
    dropped(50)
    torch.testing.assert_close(dropped(40), exact)
