"""A tensor that is too short for the position that indexes it: a mistake, unless the function masks the rest."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_kernels.expr import integers, ranges
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.ranges import Interval
from torch_bsattn._mask.flex.script import POSITIONS
from torch_bsattn._mask.operands import Sizes

_COUNTED = {"b": "examples", "h": "heads", "q": "queries", "kv": "keys"}
_RUN = 64  # positions in a row that are tried, so that a period does not hide them all


class Read(NamedTuple):
    """A tensor's axis of `size` is read at `index`, which is `position // block`."""

    position: str
    size: int
    block: int
    index: Expr  # type: ignore[assignment]

    @property
    def covered(self) -> int:
        return self.size * self.block

    def is_guarded(self, limits: Sequence[tuple[str, int | None]]) -> bool:
        """Whether the function compares the position with what may be the tensor's end, as in `kv < length`."""
        own = [limit for position, limit in limits if position == self.position]
        return any(limit is None or self.covered - self.block <= limit <= self.covered for limit in own)


class PairRead(NamedTuple):
    """An axis of `size` is read for each pair, at `index`, to which a negative one has been wrapped."""

    index: Expr  # type: ignore[assignment]
    size: int


def check_pairs(read: PairRead, result: Expr, mask: Expr, sizes: Sizes) -> None:
    """Raises if the positions alone show that a pair which attends reads outside the table.

    It tries the first and the last row and column, which have every distance.
    """
    low, high = integers.ends(read.index)
    is_exact = read.index.is_static and all(node.op != "to_int" for node in read.index.walk())
    if (low >= 0 and high < read.size) or not is_exact or read.index.reads <= {"q"} or read.index.reads <= {"kv"}:
        return
    whole = dict(zip(POSITIONS, (np.arange(size, dtype=np.int32) for size in sizes), strict=True))
    for side in ("q", "kv") if all(sizes) else ():
        axes = [whole[name] if name == side else np.unique(whole[name][[0, -1]]) for name in POSITIONS]
        positions = dict(zip(POSITIONS, np.ix_(*axes), strict=True))
        known = _known(positions)
        index, attends = (ranges.over(x, lambda _: None, known) for x in (read.index, mask))
        if index is None or attends is None:
            return
        is_outside = ((index.high < 0) | (index.low >= read.size)) & attends.low
        if is_outside.any() and (is_outside := is_outside & _may_depend(result, read.index, positions)).any():
            q, kv, at = (np.broadcast_to(x, is_outside.shape)[is_outside][0] for x in (*np.ix_(*axes)[2:], index.low))
            raise ValueError(
                f"the score_mod indexes an axis of size {read.size} at {at - read.size * (at < 0)}, for query {q} and "
                f"key {kv}; capture a table that covers every pair which attends, or clamp the index."
            )


def check(kind: str, read: Read, result: Expr, sizes: Sizes, is_shifted: bool) -> None:
    length, counted = sizes[POSITIONS.index(read.position)], _COUNTED[read.position]
    if read.covered >= length or (read.size == 1 and read.position in ("b", "h")):
        return
    rows = max(sizes.q_len, sizes.kv_len) if is_shifted else sizes.q_len
    if _may_depend(result, read.index, _samples(read, sizes._replace(q_len=rows))).any():
        raise ValueError(
            f"the {kind} indexes a tensor that covers {read.covered} {counted} but the call has {length}; capture "
            f"one for {length} {counted}, or clamp the index."
        )


def _samples(read: Read, sizes: Sizes) -> dict[str, np.ndarray]:
    """A grid of positions that read past the tensor's end: those at the edges, and tokens next to the end."""
    axes = []
    for position, length in zip(POSITIONS, sizes, strict=True):
        first = read.covered if position == read.position else 0
        places = [first, length - 1]
        if position in ("q", "kv"):
            places += [start + step for start in (first, read.covered, length) for step in range(-_RUN, _RUN)]
        axes.append(np.unique(np.clip(places, first, length - 1)).astype(np.int32))
    return dict(zip(POSITIONS, np.ix_(*axes), strict=True))


def _known(positions: dict[str, np.ndarray]) -> dict[Expr, Any]:
    return {Expr(name): Interval(at, at) for name, at in positions.items()}


def _may_depend(result: Expr, index: Expr, positions: dict[str, np.ndarray]) -> Any:
    """False where the positions alone keep what `index` reads from the result, whatever the tensors hold."""
    known = _known(positions)

    @functools.cache
    def depends(node: Expr) -> Any:
        parts, bounds = list(map(depends, node.args)), ranges.over(node, lambda _: None, known)
        if node.op == "where":
            parts = [parts[0], parts[1] & known[node.args[0]].high, parts[2] & ~known[node.args[0]].low]
        found = functools.reduce(np.logical_or, parts, np.bool_(node is index))
        return found & (bounds.low != bounds.high) if bounds and bounds.low.dtype == np.bool_ else found

    return depends(result) if index in result.walk() else np.True_  # else torch reads it, where we cannot look
