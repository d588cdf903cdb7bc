"""Replaces the recorded functions in a call's source by plain source, and their tensors by tables.

It waits for the call because the lengths decide which integers fit in 32 bits, and a shift which queries are read.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_kernels.expr.typed import Unsupported
from jax_kernels.limits import MAX_LENGTH, MAX_POSITION, MAX_SHIFT
from torch_bsattn import _compat
from torch_bsattn._mask import syntax
from torch_bsattn._mask.flex import graph, overruns, record, script
from torch_bsattn._mask.flex.replay import Replay
from torch_bsattn._mask.flex.translate import Table, Translation
from torch_bsattn._mask.operands import Sizes
from torch_bsattn._mask.syntax import Move

_CARRIED = (torch.bool, torch.int32, torch.float32)
_ANY_LENGTH = 2**31 - 1


class _Wanted(NamedTuple):
    table: Table
    graph: graph.Graph
    first_operand: int
    moves: Sequence[Move]


def lower(
    sources: Sequence[str], operands: list[Tensor], sizes: Sizes, device: torch.device
) -> tuple[Sequence[str], list[Tensor]]:
    """The sources share the operands. Those keep their numbers, and the tables follow them."""
    if not any(map(syntax.has_functions, sources)):
        return sources, operands
    forms = tuple((tuple(operand.shape), operand.dtype) for operand in operands)
    sources, wanted = _lowered(tuple(sources), forms, sizes, torch.get_default_dtype())
    with _compat.vmap_on_and_autocast_off():  # autocast is off in the backward, which must get the forward's tables
        tables = [Replay(x.graph, operands, x.first_operand, x.moves, sizes, device).table(x.table) for x in wanted]
    # No source names a captured tensor any more, and a transport would refuse an int64 one.
    kept = [x if x.dtype in _CARRIED else torch.zeros(1, dtype=torch.int32, device=device) for x in operands]
    return sources, [*kept, *tables]


@functools.lru_cache(256)
def _lowered(
    sources: tuple[str, ...], forms: tuple[script.Form, ...], sizes: Sizes, default: torch.dtype
) -> tuple[list[str], list[_Wanted]]:
    wanted: list[_Wanted] = []

    def function(kind: str, text: str, first: int, moves: Sequence[Move]) -> str:
        own = forms[first : first + len(script.ranks(text))]
        record.check_result(kind, *script.form_of_result(text, own, default))
        traced = graph.traced(text, own, default)
        try:
            translation = Translation(traced, kind == "mask_mod", _ends(sizes, moves))
        except Unsupported as cause:
            raise ValueError(
                f"the {kind} needs {cause} for each pair of query and key, which the kernels cannot do. Apply it "
                "to the query's and the key's side apart, as in `f(a[q_idx]) * g(b[kv_idx])`, or use arithmetic, "
                "comparisons, where, clamp, exp, log, pow, sqrt and tanh; `.int()` or `.float()` narrows an int64."
            ) from None

        @functools.cache
        def number_of(table: Any) -> int:
            wanted.append(_Wanted(table, traced, first, moves))
            return len(forms) + len(wanted) - 1

        source, moved = syntax.written(translation.result, number_of), {move.side for move in moves}
        for read in translation.reads:
            is_guarded = read.is_guarded(translation.limits)
            if read.position == "q" and "q" in moved:  # of a guarded tensor, only the rows before the first are outside
                source = syntax.spans(_ANY_LENGTH if is_guarded else min(read.covered, _ANY_LENGTH), source)
            elif read.position not in moved and not is_guarded:
                overruns.check(kind, read, translation.result, sizes, "q" in moved)
        return source

    return [script.apart(syntax.without_functions, source, function) for source in sources], wanted


def _ends(sizes: Sizes, moves: Sequence[Move]) -> dict[str, tuple[int, int]]:
    """The least and the greatest value of each position."""
    ends = {name: (0, size - 1) for name, size in zip(script.POSITIONS, sizes, strict=True)}
    for side, _, is_relative in moves:
        low, high = (ends[side][0] - MAX_SHIFT, ends[side][1] + MAX_SHIFT) if is_relative else (-MAX_LENGTH, MAX_LENGTH)
        ends[side] = max(low, -MAX_POSITION), min(high, MAX_POSITION)
    return ends
