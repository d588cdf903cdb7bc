"""Score functions that capture tensors of every kind, and a check of those tensors' gradients against float64."""

import torch

import torch_bsattn as bsa
from tests.support.reference import assert_as_accurate, dense_attention, with_gradients


def _by_distance(score, b, h, q, kv, table):
    return score + table[h, (q - kv).clamp(-100, 100) + 100]


def _by_group(score, b, h, q, kv, table):
    return score + table[(q * 7 + kv * 3) % 50]


# name: (the shape of its table from the call's sizes, the score_mod with that table as its last argument)
KINDS = {
    "head": (lambda b, h, q, kv: (h,), lambda score, b, h, q, kv, gate: score * gate[h].sigmoid()),
    "query": (lambda b, h, q, kv: (b, q), lambda score, b, h, q, kv, scale: score * scale[b, q].tanh()),
    "key": (lambda b, h, q, kv: (h, kv), lambda score, b, h, q, kv, table: score + table[h, kv]),
    "distance": (lambda b, h, q, kv: (h, 201), _by_distance),
    "pair": (lambda b, h, q, kv: (q, kv), lambda score, b, h, q, kv, table: score + table[q, kv]),
    "pair of each head": (lambda b, h, q, kv: (h, kv, q), lambda score, b, h, q, kv, table: score - table[h, kv, q]),
    "any": (lambda b, h, q, kv: (50,), _by_group),
}


def tables_of(kinds, tensors):
    sizes = *tensors[0].shape[:3], tensors[1].shape[2]
    return [torch.randn(KINDS[kind][0](*sizes), generator=torch.manual_seed(n)) for n, kind in enumerate(kinds)]


def score_mod_of(kinds, tables):
    def score_mod(score, *positions):
        for kind, table in zip(kinds, tables, strict=True):
            score = KINDS[kind][1](score, *positions, table)
        return score

    return score_mod


def check_biases(kinds, tensors, mask, allowed, *, device="cpu", attend=bsa.block_sparse_attention, **options):
    """Holds the output, lse and the gradients of query, key, value and each table. Returns them."""
    dtype, tables = tensors[0].dtype, tables_of(kinds, tensors)

    def ours(query, key, value, *tables):
        modify = score_mod_of(kinds, tables)
        return attend(query, key, value, mask, score_mod=modify, enable_gqa=True, return_lse=True, **options)

    def dense(query, key, value, *tables):
        def modify(scores):
            return score_mod_of(kinds, tables)(scores, *torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij"))

        return dense_attention(query, key, value, allowed=allowed, modify=modify)

    got = with_gradients(ours, [x.to(device) for x in (*tensors, *tables)])
    exact = with_gradients(dense, [x.double() for x in (*tensors, *tables)])
    plain = with_gradients(dense, [*tensors, *tables])
    for name, *results in zip(("out", "lse", "d_query", "d_key", "d_value", *kinds), got, exact, plain, strict=True):
        assert_as_accurate(name, *results, dtype)
    return got
