"""Where a mask is read at other positions than the call's own, its tensors may end too soon. This adds the checks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jax_kernels.limits import MAX_SHIFT
from torch_bsattn._mask import syntax
from torch_bsattn._mask.syntax import Move, TableRead

_SHORT = (
    "the mask's tensors end before the position of that query or of one of its keys; build the mask for every "
    "position of the sequence, or hide those pairs."
)
_FAR = f"the mask is shifted by more than {MAX_SHIFT}; pass a q_offset between -{MAX_SHIFT} and {MAX_SHIFT}."


def with_checks(source: str, shapes: tuple[Sequence[int], ...], kv_len: int) -> str:
    """A tensor that covers every key needs none: a query past its end is no token, and attends to nothing."""
    if kv_len > 1 and all(size == 1 or size >= kv_len for shape in shapes for size in shape):  # so a cache may grow
        shapes, kv_len = tuple(tuple(min(size, 2) for size in shape) for shape in shapes), 2
    return _with_checks(source, shapes, kv_len)


@functools.lru_cache(256)
def _with_checks(source: str, shapes: tuple[Sequence[int], ...], kv_len: int) -> str:
    def of_read(read: TableRead, moves: Sequence[Move]) -> tuple[str, str] | None:
        size = shapes[read.operand][read.axis]
        is_unbounded = read.side == "q" and any(move.side == "b" for move in moves)  # in packed sequences, it is one
        if size * read.block == 1 or (size * read.block >= kv_len and not is_unbounded):
            return None
        return syntax.apply("ge", read.index, read.size), _SHORT

    def of_offset(operand: int, own_number: int) -> tuple[str, str]:
        offset = syntax.take(own_number, *[syntax.B] * len(shapes[operand]))
        return syntax.apply("gt", syntax.apply("abs", offset), MAX_SHIFT), _FAR

    return syntax.with_checks(source, of_read, of_offset)
