"""Bad input gets an error that names the cause, before any kernel is built."""

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import torch_bsattn as bsa
from jax_kernels import limits
from torch_bsattn import _transports, masks


def x(*shape, **options):
    return torch.zeros((), **options).expand(shape or (2, 4, 8, 16))


def flags(*shape):
    return x(*shape, dtype=torch.bool)


def ids(*shape, **options):
    return x(*shape, dtype=torch.int64, **options)


LONG = {"query": x(1, 1, 3000, 16), "key": x(1, 1, 3000, 16), "value": x(1, 1, 3000, 16)}
CALLS = [
    ({"query": [1.0]}, TypeError, "query is a list"),
    ({"key": x(16)}, ValueError, r"key has shape \[16\]; pass 2 axes or more"),
    ({"query": x(5, 3, 4, 8, 16)}, ValueError, "key has batch size 2 but query has 3 on axis -4"),
    ({"value": x(2, 2, 8, 16)}, ValueError, r"and value \[2, 2, 8, 16\]"),
    ({"key": x().contiguous().to_sparse()}, TypeError, "nested or sparse"),
    ({"query": x(dtype=torch.float64)}, TypeError, "float64; convert it to float32"),
    ({"value": x(dtype=torch.bfloat16)}, TypeError, "bfloat16 but query has torch.float32"),
    ({"key": x(device="meta")}, ValueError, "key is on meta but query is on cpu"),
    ({"value": x(2, 4, 9, 16)}, ValueError, "same heads and length"),
    ({"query": x(3, 4, 8, 16)}, ValueError, "batch size 2 but query has 3"),
    ({"query": x(2, 4, 8, 32)}, ValueError, "head width 16 but query has 32"),
    ({"value": x(2, 4, 8, 577)}, ValueError, "head width 577; pass 1 to 576"),
    ({"query": x(2, 6, 8, 16), "enable_gqa": True}, ValueError, "does not divide query's 6.*1, 2, 3, 6"),
    ({"query": x(2, 8, 8, 16)}, ValueError, "pass enable_gqa=True"),
    ({"query": x(2, 4, limits.MAX_LENGTH + 1, 16)}, ValueError, "past the limit"),
    ({"attn_mask": x(8, 8, dtype=torch.float64)}, TypeError, "attn_mask has dtype torch.float64.*to float32"),
    ({"attn_mask": x(8, 8, dtype=torch.bfloat16)}, TypeError, "attn_mask has dtype torch.bfloat16 but query"),
    ({"attn_mask": x(2, 8)}, ValueError, r"shape \[2, 8\]; pass one that broadcasts to \[2, 4, 8, 8\]"),
    ({"attn_mask": x(8, 8, device="meta")}, ValueError, "attn_mask is on meta"),
    ({"attn_mask": flags(3, 2, 1, 8, 8)}, ValueError, r"broadcasts to \[2, H, Lq, Lkv\]"),
    ({"attn_mask": causal_lower_right(4, 8)}, ValueError, "causal_lower_right covers 4 queries but the call has 8"),
    ({"attn_mask": ids(8, 8)}, TypeError, r"int64 but must be bool; convert it with `.bool\(\)`"),
    ({"attn_mask": flags(2, 8)}, ValueError, r"2 queries but the call has 8.*masks.key_padding"),
    ({"attn_mask": "causal"}, TypeError, "attn_mask is a str"),
    ({"attn_mask": flags(8, 9)}, ValueError, "9 keys but the call has 8"),
    ({**LONG, "attn_mask": masks.documents(ids(4096))}, ValueError, "4096 keys but the call has 3000"),
    ({**LONG, "attn_mask": masks.from_blocks(flags(32, 32), 128)}, ValueError, "4096 queries.*3000.*24 blocks"),
    ({"attn_mask": masks.documents(ids(9), ids(8))}, ValueError, r"9 queries but the call has 8.*shift"),
    ({"attn_mask": masks.key_padding(flags(3, 8))}, ValueError, "batch size 3 but the query has 2"),
    ({"attn_mask": masks.from_blocks(flags(3, 1, 1), 8)}, ValueError, "3 heads but the query has 4"),
    ({"attn_mask": masks.causal().shift(ids(3))}, ValueError, "q_offset has batch size 3"),
    ({"attn_mask": masks.documents(ids(8, device="meta"))}, ValueError, "on meta but the query is on cpu"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": torch.ones(())}, TypeError, "scale is a Tensor"),
    ({"scale": 10**400}, ValueError, "at most 1e30"),
    ({"softcap": torch.finfo().max}, ValueError, "softcap is 3.4.*at most 1e30"),
    ({"dropout_p": 1.5}, ValueError, "from 0 to 1"),
    ({"softcap": 0}, ValueError, "positive"),
    ({"is_causal": masks.causal()}, TypeError, "is_causal is a Mask"),
    ({"sinks": x(3)}, ValueError, r"one logit a query head, \[4\]"),
    ({"backend": "flash"}, ValueError, "'flash'; pass one of"),
]


@pytest.mark.parametrize(("changes", "error", "message"), CALLS, ids=[call[2] for call in CALLS])
def test_calls(monkeypatch, changes, error, message):
    monkeypatch.delattr(_transports, "call")
    with pytest.raises(error, match=message):
        bsa.block_sparse_attention(**{"query": x(), "key": x(), "value": x()} | changes)


BUILDS = [
    (lambda: masks.sliding_window(left=-1), ValueError, "left is -1; pass 0 or more"),
    (lambda: masks.sliding_window(left=3, right=0.5), TypeError, "right is a float"),
    (lambda: masks.global_tokens(ids(8)), TypeError, "must be bool.*a count as an int, and positions as"),
    (lambda: masks.documents(x(8)), TypeError, "must be integer"),
    (lambda: masks.documents(ids(1, 1, 8)), ValueError, r"\[length\] or \[batch, length\]"),
    (lambda: masks.from_blocks(flags(2, 2), 0), ValueError, "block_size is 0"),
    (
        lambda: masks.bigbird(block_size=8, window_blocks=3, global_blocks=-1, random_blocks=1),
        ValueError,
        "global_",
    ),
    (lambda: masks.causal().shift(1.0), TypeError, "q_offset is a float"),
    (lambda: masks.causal().shift(np.arange(2)), TypeError, "q_offset is a ndarray"),
    (lambda: masks.causal().shift(2**40), ValueError, "q_offset is 1099511627776"),
    (lambda: masks.causal() and masks.causal(), TypeError, "no truth value"),
    (lambda: masks.causal() & 3, TypeError, "int"),
    (lambda: masks.causal().to_dense(1, 1, -1, 4), ValueError, "q_len is -1"),
    (lambda: bsa.BlockSparseAttention(backend="tpu"), ValueError, "'tpu'; pass one of"),
    (lambda: bsa.BlockSparseAttention(x(8, 8, requires_grad=True)), ValueError, "pass it to `forward`"),
    (lambda: bsa.BlockSparseAttention(x(8, 8, dtype=torch.float64)), TypeError, "float64; convert it"),
    (lambda: bsa.BlockSparseAttention(score_mod=3.0), TypeError, "score_mod is a float"),
]


@pytest.mark.parametrize(("build", "error", "message"), BUILDS, ids=[build[2] for build in BUILDS])
def test_builders(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_mask_may_nest_up_to_the_limit():
    mask, dense = masks.causal(), torch.ones(8, 8, dtype=torch.bool).tril()
    for count in range(limits.MAX_DEPTH // 2):
        part = masks.sliding_window(left=count % 5)
        mask, dense = ~(mask & part), ~(dense & torch.ones_like(dense).tril().triu(-(count % 5)))
    assert torch.equal(mask.to_dense(1, 1, 8, 8)[0, 0], dense)
    with pytest.raises(ValueError, match="nests more than 128 operators"):
        mask.shift(1)


@pytest.mark.parametrize(
    ("length", "mask", "message"),
    [
        (1 << 22, lambda n: masks.documents(ids(4, n)), "its lists of tiles"),
        (1 << 17, lambda n: masks.from_blocks(flags(n // 32, n // 2), (32, 2)), "a bit for each pair"),
    ],
)
def test_tables_past_their_budget(length, mask, message):
    tensor = x(4, 1, length, 1, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=f"GiB for {message}.*over the limit"):
        bsa.block_sparse_attention(tensor, tensor, tensor, mask(length), backend="pallas_tpu")
