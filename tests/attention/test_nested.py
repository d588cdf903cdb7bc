"""Jagged nested tensors, against `scaled_dot_product_attention` on each sequence."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_bsattn as bsa
from tests.support.reference import positions
from tests.support.sdpa import assert_matches, sdpa
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.newest_stack

QUERIES, KEYS = torch.tensor([0, 5, 5, 140, 150, 153]), torch.tensor([0, 9, 12, 112, 112, 130])


def packed():
    return [torch.randn(153, 2, 8), torch.randn(130, 2, 8), torch.randn(130, 2, 4)]


def nested(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


def on_values(attend):
    def run(query, key, value, *others):
        query = nested(query, QUERIES)
        out = attend(query, nested(key, KEYS), nested(value, KEYS), *others)
        assert out.shape[:3] == query.shape[:3]
        assert out.transpose(1, 2).is_contiguous()
        return out.transpose(1, 2).values()

    return run


def by_sequence(mask_of):
    def run(query, key, value, *others):
        parts = [x.split(ends.diff().tolist()) for x, ends in ((query, QUERIES), (key, KEYS), (value, KEYS))]
        outs = [
            sdpa(*(x.transpose(0, 1) for x in three), mask_of(b, *positions(len(three[0]), len(three[1])), *others))
            for b, three in enumerate(zip(*parts, strict=True))
        ]
        return torch.cat(outs, 1).transpose(0, 1)

    return run


@pytest.mark.release
def test_causal_sequences_of_unequal_lengths_compiled_and_checkpointed():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(*tensors):
        return checkpoint(bsa.block_sparse_attention, *tensors, None, 0.0, True, use_reentrant=False)

    assert_matches(on_values(attend), by_sequence(lambda b, q, kv: kv <= q), packed())


def test_masks_and_a_learned_score_mod_see_each_sequences_own_positions():
    ahead = KEYS.diff() - QUERIES.diff()
    mask = masks.from_mask_mod(lambda b, h, q, kv: (q + kv + b) % 3 != 1) & masks.causal().shift(ahead)

    def attend(query, key, value, slopes):
        return bsa.block_sparse_attention(query, key, value, mask, score_mod=lambda s, b, h, q, kv: s + slopes[b] * kv)

    def dense(b, q, kv, slopes):
        return torch.where(((q + kv + b) % 3 != 1) & (kv <= q + ahead[b]), slopes[b] * kv, -torch.inf)

    assert_matches(on_values(attend), by_sequence(dense), [*packed(), torch.rand(5) / 50])


def test_gaps_between_sequences_may_hold_anything():
    values = torch.randn(20, 2, 8)
    values[0], values[6:9], values[17:] = torch.nan, torch.inf, torch.nan
    x = nested(values.requires_grad_(), torch.tensor([1, 9, 20]), torch.tensor([5, 8]))
    out, lse = bsa.block_sparse_attention(x, x, x, return_lse=True)
    for got, got_lse, own in zip(out.unbind(), lse.unbind(), x.unbind(), strict=True):
        torch.testing.assert_close(got, sdpa(own, own, own))
        torch.testing.assert_close(got_lse, (own @ own.mT * 8**-0.5).logsumexp(-1))
    assert torch.autograd.grad(out.values().sum(), values)[0].isfinite().all()


def test_a_ragged_batch_axis():
    x = torch.nested.nested_tensor([torch.randn(count, 2, 6, 8) for count in (3, 1)], layout=torch.jagged)
    for got, own in zip(bsa.block_sparse_attention(x, x, x, is_causal=True).unbind(), x.unbind(), strict=True):
        torch.testing.assert_close(got, sdpa(own, own, own, is_causal=True))


def jagged(*offsets, lengths=None):
    return nested(torch.zeros(8, 2, 4), torch.tensor(offsets), lengths)


REFUSED = [
    (lambda: {"key": torch.zeros(2, 2, 4, 4)}, TypeError, "key is not a nested tensor"),
    (lambda: {"query": torch.nested.nested_tensor([torch.zeros(2, 3, 4)])}, TypeError, "layout=torch.jagged"),
    (lambda: {"key": jagged(0, 8)}, ValueError, "key has 1 sequences but query has 2"),
    (lambda: {"key": jagged(0, 3, 8).transpose(1, 2)}, ValueError, "ragged on axis 1, unlike query"),
    (lambda: {"value": jagged(0, 4, 8)}, ValueError, "other offsets or lengths than key's"),
    (lambda: {"query": jagged(0, 3, 8, lengths=torch.tensor([4, 2]))}, ValueError, "overlap"),
    (lambda: {"attn_mask": torch.zeros(8, 8)}, TypeError, "a float attn_mask has one length"),
    (lambda: {"attn_mask": masks.documents(torch.arange(8))}, ValueError, "ids is made for one length"),
    (lambda: {"attn_mask": masks.causal().shift(torch.arange(3))}, ValueError, "q_offset has batch size 3"),
]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("changes", "error", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals(monkeypatch, changes, error, message):
    monkeypatch.delattr(_transports, "call")
    with pytest.raises(error, match=message):
        bsa.block_sparse_attention(**dict.fromkeys(("query", "key", "value"), jagged(0, 3, 8)) | changes())


@pytest.mark.xla
def test_the_xla_device_is_refused_with_a_remedy():
    x = jagged(0, 3, 8).to("xla")
    with pytest.raises(ValueError, match="varlen_attn"):
        bsa.block_sparse_attention(x, x, x)
