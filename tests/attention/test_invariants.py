"""What must hold for every combination of mask, call and runtime. Each example is drawn from its seed.

Set BSATTN_EXAMPLES=100 to run a hundred times as many.
"""

import os
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import torch_bsattn as bsa
from tests.conftest import INSTALLED
from torch_bsattn import masks

pytestmark = pytest.mark.newest_stack

L, H, D, PAGE = 96, 2, 8, 16
SCALE = int(os.environ.get("BSATTN_EXAMPLES", "1"))


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * SCALE))


class Pattern(NamedTuple):
    """`build(to)` gives the mask, with its tensors moved by `to`. `rule(q, kv)` is the same without the library."""

    build: object
    rule: object


def pattern(draw, depth=2):
    """A mask of positions within a sequence of up to L tokens."""
    kinds = ["window", "global", "flags", "blocks", "listed", "function", "ids", "padding"]
    kind = draw.choice(["&", "|", "|", "~", "leaf"][: 5 if depth else 0] or ["leaf"])
    if kind == "~":
        inner = pattern(draw, depth - 1)
        return Pattern(lambda to: ~inner.build(to), lambda q, kv: ~inner.rule(q, kv))
    if kind != "leaf":
        a, b = pattern(draw, depth - 1), pattern(draw, depth - 1)
        join = torch.Tensor.__and__ if kind == "&" else torch.Tensor.__or__
        return Pattern(
            lambda to: a.build(to) & b.build(to) if kind == "&" else a.build(to) | b.build(to),
            lambda q, kv: join(a.rule(q, kv), b.rule(q, kv)),
        )
    flags, ids, size = torch.rand(L) < 0.6, torch.randint(3, (L,)), draw.choice([4, 16])
    layout, listed = torch.rand(L // size, L // size) < 0.5, torch.randint(-1, L // size, (L, 2))
    return {
        "window": Pattern(lambda to: masks.sliding_window(left=size), lambda q, kv: (kv <= q) & (q - kv <= size)),
        "global": Pattern(lambda to: masks.global_tokens(size), lambda q, kv: (q < size) | (kv < size)),
        "flags": Pattern(lambda to: masks.global_tokens(to(flags)), lambda q, kv: flags[q] | flags[kv]),
        "padding": Pattern(lambda to: masks.key_padding(to(flags)), lambda q, kv: flags[kv] & (q >= 0)),
        "ids": Pattern(lambda to: masks.documents(to(ids)), lambda q, kv: ids[q] == ids[kv]),
        "blocks": Pattern(lambda to: masks.from_blocks(to(layout), size), lambda q, kv: layout[q // size, kv // size]),
        "listed": Pattern(
            lambda to: masks.from_block_indices(to(listed), (1, size)),
            lambda q, kv: (listed[q] == (kv // size)[..., None]).any(-1),
        ),
        "function": Pattern(
            lambda to: function_of(to(flags), to(ids)), lambda q, kv: flags[(q - kv).abs()] | (ids[q] > ids[kv])
        ),
    }[draw.choice(kinds)]


def function_of(flags, ids):
    return masks.from_mask_mod(lambda b, h, q, kv: flags[(q - kv).abs()] | (ids[q] > ids[kv]))


class Setting(NamedTuple):
    device: str
    options: dict

    def to(self, tensor):
        return tensor.to(self.device)


def setting(seed):
    """With the draw of the rest."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    device = draw.choice(["cpu", "cpu", "xla" if INSTALLED["xla"] else "cpu"])
    backend = draw.choice(["xla"] * 6 + ["pallas_tpu", "pallas_gpu" if device == "cpu" else "xla"])
    return draw, Setting(device, {"backend": backend, "softcap": draw.choice([None, None, 2.0]), "enable_gqa": True})


def tensors():
    return torch.randn(1, H, L, D), torch.randn(1, 1, L, D), torch.randn(1, 1, L, D)


def documents(draw):
    """Three lengths, and each token's id."""
    first, second = sorted(draw.sample(range(1, L), 2))
    lengths = torch.tensor([first, second - first, L - second])
    return lengths, torch.repeat_interleave(lengths)


def routed(draw, query, key, causal):
    block_size = draw.choice([8, (1, 8)])
    return masks.topk_blocks(query, key, 2, block_size=block_size, causal=causal, pool=draw.choice(["mean", "max"]))


@seeds(4)
def test_a_key_that_a_query_may_not_see_changes_nothing_in_its_output(seed):
    draw, where = setting(seed)
    drawn, (_, ids), valid, causal = pattern(draw, 1), documents(draw), torch.rand(L) < 0.8, draw.random() < 0.5
    q, kv = torch.arange(L)[:, None], torch.arange(L)
    visible = drawn.rule(q, kv) & (ids[q] == ids[kv]) & valid & ((kv <= q) | (not causal))
    mask = drawn.build(where.to) & masks.documents(where.to(ids)) & masks.key_padding(where.to(valid))
    has_router, state = draw.random() < 0.6, draw.getstate()

    def attend(*three):
        draw.setstate(state)
        query, key, value = map(where.to, three)
        whole = mask & routed(draw, query, key, causal) if has_router else mask
        return bsa.block_sparse_attention(query, key, value, whole, is_causal=causal, **where.options).cpu()

    query, key, value = tensors()
    out = attend(query, key, value)
    for row, garbage in zip(torch.randint(L, (4,)), (9.0, -9.0, torch.nan, torch.inf), strict=True):
        spoilt = (torch.where(visible[row, :, None], x, x * garbage) for x in (key, value))
        torch.testing.assert_close(attend(query, *spoilt)[:, :, row], out[:, :, row], atol=1e-6, rtol=0)


def ways(where, mask, lengths, ids, query, key, value):
    """Each gives the output of the middle sequence's last queries, [H, some, D]."""
    to, options, ends = where.to, where.options, F.pad(lengths.cumsum(0), (1, 0))
    first, last, length = int(ends[1]), int(ends[2]), int(lengths[1])
    own = [F.pad(x[:, :, first:last], (0, 0, 0, L - length), value=torch.nan) for x in (query, key, value)]

    def padded():
        valid = masks.key_padding(to(torch.arange(L) < length))
        return bsa.block_sparse_attention(*map(to, own), mask & valid, **options)[0, :, :length]

    def in_one_row():
        return bsa.block_sparse_attention(*map(to, (query, key, value)), mask.per_document(to(ids)), **options)[
            0, :, first:last
        ]

    def cached_in_one_row():
        shifted = mask.per_document(to(ids)).shift(to(torch.tensor(last - 1)))
        return bsa.block_sparse_attention(*map(to, (query[:, :, last - 1 : last], key, value)), shifted, **options)[0]

    def cached():
        shifted = mask.shift(length - 1) & masks.key_padding(to(torch.arange(L) < length))
        return bsa.block_sparse_attention(to(own[0][:, :, length - 1 : length]), *map(to, own[1:]), shifted, **options)[
            0
        ]

    def packed():
        three = (to(x[0].transpose(0, 1)) for x in (query, key, value))
        return bsa.varlen_attn(*three, to(ends), to(ends), L, L, attn_mask=mask, **options)[first:last].transpose(0, 1)

    def paged():
        table, count = torch.randperm(L // PAGE), min(length, 3)
        pools = (to(x[0, 0].view(-1, PAGE, 1, D)[table.argsort()]) for x in own[1:])
        new = to(own[0][0, :, length - count : length].transpose(0, 1))
        given = {"seqused_k": to(lengths[1:2]), "block_table": to(table[None]), **options, "backend": "xla"}
        return bsa.varlen_attn(
            new, *pools, to(torch.tensor([0, count])), None, L, L, attn_mask=mask, **given
        ).transpose(0, 1)

    return [padded, in_one_row, cached_in_one_row, cached, packed, paged]


@seeds(6)
def test_a_sequence_gives_the_same_alone_packed_padded_cached_and_paged(seed):
    draw, where = setting(seed)
    drawn, (lengths, ids), three = pattern(draw), documents(draw), tensors()
    query, key, value = (x[0, :, ids == 1].double() for x in three)
    at, cap = torch.arange(lengths[1]), where.options["softcap"]
    scores = query @ key.mT * D**-0.5
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~drawn.rule(at[:, None], at), -torch.inf)
    alone = (scores.softmax(-1).nan_to_num() @ value).float()
    way = ways(where, drawn.build(where.to), lengths, ids, *three)[seed % 6]
    out = way().cpu()
    torch.testing.assert_close(out, alone[:, -out.shape[1] :], msg=lambda text: f"{way.__name__}: {text}")


@seeds(2)
def test_compiled_equals_eager(seed):
    draw, where = setting(seed)
    mask, (_, ids) = pattern(draw, 1).build(where.to), documents(draw)
    block_size, is_by_document = draw.choice([None, 8, (1, 8)]), draw.random() < 0.5

    def model(query, key, value, ids):
        shared = mask.per_document(ids) if is_by_document else mask & masks.documents(ids)
        for _ in range(2):
            whole = shared & masks.topk_blocks(key, key, 2, block_size=block_size) if block_size else shared
            query = bsa.block_sparse_attention(query, key, value, whole, **where.options)
        return query

    def results(model):
        leaves = [where.to(x).requires_grad_() for x in three]
        out = model(*leaves, where.to(ids))
        return [x.cpu() for x in (out, *torch.autograd.grad(out.square().sum(), leaves))]

    torch.compiler.reset()
    three, backend = tensors(), "openxla" if where.device == "xla" else "aot_eager"
    torch.testing.assert_close(results(torch.compile(model, fullgraph=True, backend=backend)), results(model))
