"""Holds any score_mod, and the gradients of the tensors that it captures, to dense attention in float64."""

import torch
from torch.overrides import TorchFunctionMode

import torch_bsattn as bsa
from tests.support.reference import assert_as_accurate, dense_attention, with_gradients


class _Indexing(TorchFunctionMode):
    """vmap cannot index by a scalar tensor, and FlexAttention's remedy has no gradient for a whole row."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(item, torch.Tensor) for item in items):
                indices = [None if isinstance(item, slice) else torch.as_tensor(item) for item in items]
                return torch.ops.aten.index(args[0], indices)
        return function(*args, **(kwargs or {}))


def on_scores(score_mod, scores):
    for axis in (4, 3, 2, 1):
        score_mod = torch.vmap(score_mod, tuple(0 if place in (0, axis) else None for place in range(5)))
    with _Indexing():
        return score_mod(scores, *map(torch.arange, scores.shape)).reshape(scores.shape)


def random(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(2)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def check_captures(make, tensors, tables, mask=None, allowed=None, *, device="cpu", wrap=lambda fn: fn, **options):
    """`make(*tables)` is the score_mod. Returns the output, lse, and the gradients of `tensors` and `tables`."""

    def ours(query, key, value, *tables):
        return bsa.block_sparse_attention(query, key, value, mask, score_mod=make(*tables), return_lse=True, **options)

    def dense(query, key, value, *tables):
        used = sum(table.sum() for table in tables) * 0  # so that one with no effect has a gradient of zeros
        return dense_attention(query, key, value, allowed=allowed, modify=lambda s: on_scores(make(*tables), s) + used)

    leaves = [*tensors, *tables]
    got = with_gradients(wrap(ours), [x.to(device) for x in leaves])
    exact, plain = with_gradients(dense, [x.double() for x in leaves]), with_gradients(dense, leaves)
    assert [x.dtype for x in got[2:]] == [x.dtype for x in leaves]
    names = ("out", "lse", "d_query", "d_key", "d_value", *(f"table {number}" for number in range(len(tables))))
    for name, ours, *others in zip(names, got, exact, plain, strict=True):
        assert_as_accurate(name, ours, *others, torch.float32 if ours.dtype == torch.float64 else ours.dtype)
    return got
