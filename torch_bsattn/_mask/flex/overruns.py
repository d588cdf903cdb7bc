"""A tensor that is too short for the position that indexes it: a mistake, unless the function masks the rest."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from jax_kernels.expr import ranges
from jax_kernels.expr.ranges import Interval
from torch_bsattn._mask.flex.program import POSITIONS
from torch_bsattn._mask.flex.terms import Term
from torch_bsattn._mask.operands import Sizes

_COUNTED = {"b": "examples", "h": "heads", "q": "queries", "kv": "keys"}
_RUN = 64  # positions in a row that are tried, so that a period does not hide them all


class Reach(NamedTuple):
    """A tensor's axis of `size` is read at `term`, which is `position // block`."""

    position: str
    size: int
    block: int
    term: Term

    @property
    def covered(self) -> int:
        return self.size * self.block


def check(kind: str, reach: Reach, result: Term, sizes: Sizes, is_shifted: bool) -> None:
    length, counted = sizes[POSITIONS.index(reach.position)], _COUNTED[reach.position]
    if reach.covered >= length or (reach.size == 1 and reach.position in ("b", "h")):
        return
    rows = max(sizes.q_len, sizes.kv_len) if is_shifted else sizes.q_len
    if _may_depend(result, reach.term, _samples(reach, sizes._replace(q_len=rows))):
        raise ValueError(
            f"the {kind} indexes a tensor that covers {reach.covered} {counted} but the call has {length}; capture "
            f"one for {length} {counted}, or clamp the index."
        )


def _samples(reach: Reach, sizes: Sizes) -> dict[str, np.ndarray]:
    """A grid of positions that read past the tensor's end: those at the edges, and tokens next to the end."""
    axes = []
    for position, length in zip(POSITIONS, sizes, strict=True):
        first = reach.covered if position == reach.position else 0
        places = [first, length - 1]
        if position in ("q", "kv"):
            places += [start + step for start in (first, reach.covered, length) for step in range(-_RUN, _RUN)]
        axes.append(np.unique(np.clip(places, first, length - 1)).astype(np.int32))
    return dict(zip(POSITIONS, np.ix_(*axes), strict=True))


def _may_depend(result: Term, index: Term, positions: dict[str, np.ndarray]) -> bool:
    """False where the positions alone keep what `index` reads from the result, whatever the tensors hold."""

    @functools.cache
    def bounds(term: Term) -> Any:
        if term is index or term.op == "take" or (term.op == "leaf" and term.value in ("score", "row")):
            return ranges.MAYBE if term.dtype == torch.bool else None
        if term.op != "leaf":
            return ranges.bound(np, term.op, *map(bounds, term.args))
        dtype = np.bool_ if term.dtype == torch.bool else np.float32 if term.dtype.is_floating_point else np.int32
        value = positions[term.value] if term.number is None else dtype(term.number)
        return Interval(value, value)

    @functools.cache
    def depends(term: Term) -> Any:
        parts = list(map(depends, term.args))
        if term.op == "where":
            condition = bounds(term.args[0])
            parts = [parts[0], parts[1] & condition.high, parts[2] & ~condition.low]
        found = functools.reduce(np.logical_or, parts, np.bool_(term is index))
        return found & (bounds(term).low != bounds(term).high) if term.dtype == torch.bool else found

    @functools.cache
    def holds_index(term: Term) -> bool:
        return term is index or any(map(holds_index, term.args))

    return not holds_index(result) or bool(depends(result).any())  # else torch reads it, where we cannot look
