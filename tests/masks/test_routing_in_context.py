"""`topk_blocks` chooses among the blocks that the rest of its mask shows, by the keys that it shows."""

import itertools

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels import limits
from tests.support.reference import inputs, positions
from torch_bsattn import masks

pytestmark = [pytest.mark.release_on_xla, pytest.mark.newest_stack]

L, N, K = 75, 8, 2
Q, KV = positions(L)
QUERY, KEY, VALUE = inputs(2, 2, L, width=8, kv_heads=1)
IDS = torch.stack([torch.arange(L) // 29, torch.tensor([4, 7, 4, 1])[torch.arange(L) // 21]])
VALID = torch.rand(2, L, generator=torch.Generator().manual_seed(0)) < torch.tensor([[0.8], [0.3]])
SAME = IDS[:, None, :, None] == IDS[:, None, None]
CONTEXTS = {
    "documents and padding": (masks.documents(IDS) & masks.key_padding(VALID), SAME & VALID[:, None, None]),
    "a window for each head": (
        masks.from_mask_mod(lambda b, h, q, kv: (q - kv).abs() < 25 + 9 * h),
        ((Q - KV).abs() < 25 + 9 * torch.arange(2)[:, None, None]).expand(2, 2, L, L),
    ),
}


def by_token(visible, causal, pool):
    """The documented rule, one query at a time."""
    allowed = torch.zeros(2, 2, L, L, dtype=torch.bool)
    for b, h, q in itertools.product(range(2), range(2), range(L)):
        seen, products = visible.expand(2, 2, L, L)[b, h, q], KEY[b, 0].double() @ QUERY[b, h, q].double()
        blocks = [x[shown] for x, shown in zip(products.split(N), seen.split(N), strict=True)]
        others = [n for n, x in enumerate(blocks) if len(x) and (n < q // N if causal else n != q // N)]
        others.sort(key=lambda n: -getattr(blocks[n], pool)())
        allowed[b, h, q] = seen & torch.isin(torch.arange(L) // N, torch.tensor([q // N, *others[:K]]))
    return allowed


@pytest.mark.parametrize(
    ("name", "causal", "pool", "band_bytes"),
    [
        ("documents and padding", True, "mean", 2**20),
        ("documents and padding", False, "max", 20000),
        ("a window for each head", False, "mean", 5000),
    ],
)
def test_each_token_chooses_by_the_keys_that_it_sees(name, causal, pool, band_bytes, monkeypatch):
    monkeypatch.setattr(limits, "BAND_BYTES", band_bytes)
    context, visible = CONTEXTS[name]
    mask = context & masks.topk_blocks(QUERY, KEY, K, block_size=(1, N), causal=causal, pool=pool)
    assert torch.equal(mask.to_dense(2, 2, L, L), by_token(visible, causal, pool))


@pytest.mark.parametrize("causal", [True, False])
def test_a_block_of_queries_chooses_as_its_document_would_alone(causal):
    """The documents here start on a block, and the last ends inside one, before some padding."""
    ids, valid = (torch.arange(L) >= 32).long(), torch.arange(L) < 68
    route = masks.topk_blocks(QUERY, KEY, K, block_size=N, causal=causal)
    allowed = (route & masks.documents(ids) & masks.key_padding(valid)).to_dense(2, 2, L, L)
    for first, last in ((0, 32), (32, 68)):
        own = masks.topk_blocks(QUERY[:, :, first:last], KEY[:, :, first:last], K, block_size=N, causal=causal)
        assert torch.equal(allowed[:, :, first:last, first:last], own.to_dense(2, 2, last - first, last - first))


def test_both_documents_in_a_block_of_queries_get_their_choice():
    ids = (torch.arange(72) >= 36).long()
    mask = masks.topk_blocks(QUERY[:, :, :72], KEY[:, :, :72], K, block_size=N, causal=False) & masks.documents(ids)
    assert (mask.to_dense(2, 2, 72, 72)[:, :, 32:40].sum(-1) == K * N + 4).all()


@pytest.mark.parametrize(("block_size", "causal"), [(N, True), (N, False), ((1, N), True)])
def test_no_document_or_padding_changes_another(block_size, causal):
    def attend(query, key, value):
        module = bsa.BlockSparseAttention(CONTEXTS["documents and padding"][0], is_causal=causal, enable_gqa=True)
        return module(query, key, value, masks.topk_blocks(query, key, K, block_size=block_size, causal=causal))

    out = attend(QUERY, KEY, VALUE)
    for id_ in IDS.unique():
        is_kept = ((id_ == IDS) & VALID)[:, None, :, None]
        changed = attend(*(torch.where(is_kept, x, 9 * torch.randn_like(x)) for x in (QUERY, KEY, VALUE)))
        assert torch.equal(changed * is_kept, out * is_kept)


@pytest.mark.parametrize("block_size", [N, (1, N)])
def test_decoding_chooses_what_training_chose(block_size, device):
    query, key = QUERY.to(device), KEY.to(device)
    rest, start = masks.causal() & masks.documents(IDS) & masks.key_padding(VALID), 64 if block_size == N else 69
    whole = masks.topk_blocks(QUERY, KEY, K, block_size=block_size)
    expected = (whole & rest).to_dense(2, 2, L, L)[:, :, start:]
    last = masks.topk_blocks(query[:, :, start:], key, K, block_size=block_size)
    for mask in [last & rest.shift(start), (last & rest).shift(start), (whole & rest).shift(start)][
        : 3 if device.type == "cpu" else 1
    ]:
        assert torch.equal(mask.to_dense(2, 2, L - start, L).cpu(), expected)


def test_a_growing_cache_takes_few_shapes():
    expected = (masks.topk_blocks(QUERY, KEY, K, block_size=(1, N)) & masks.causal()).to_dense(2, 2, L, L)
    out = bsa.block_sparse_attention(QUERY, KEY, VALUE, expected, enable_gqa=True)
    for q in (17, 18, 40, 74):
        query, key, value = QUERY[:, :, q : q + 1], KEY[:, :, : q + 1], VALUE[:, :, : q + 1]
        mask = masks.topk_blocks(query, key, K, block_size=(1, N)) & masks.causal().shift(q)
        step = bsa.block_sparse_attention(query, key, value, mask, enable_gqa=True)
        torch.testing.assert_close(step, out[:, :, q : q + 1])


def test_a_block_of_queries_cannot_start_in_the_middle():
    mask = masks.topk_blocks(QUERY[:, :, 67:], KEY, K, block_size=N) & masks.causal().shift(67)
    with pytest.raises(ValueError, match="needs the first query of each block"):
        bsa.block_sparse_attention(QUERY[:, :, 67:], KEY, VALUE, mask, enable_gqa=True)


def test_in_packed_sequences_it_chooses_among_each_ones_keys():
    route, ends = masks.topk_blocks(QUERY, KEY, K, block_size=(1, N), causal=False), torch.tensor([0, 30, 30 + L])
    packed = [torch.cat([x[0, :, :30], x[1]], 1).transpose(0, 1) for x in (QUERY, KEY, VALUE)]
    out = bsa.varlen_attn(*packed, ends, ends, L, L, attn_mask=route, enable_gqa=True)
    visible = (torch.arange(L) < torch.tensor([[30], [L]]))[:, None, None]
    expected = bsa.block_sparse_attention(QUERY, KEY, VALUE, by_token(visible, False, "mean"), enable_gqa=True)
    torch.testing.assert_close(out, torch.cat([expected[0, :, :30], expected[1]], 1).transpose(0, 1))
