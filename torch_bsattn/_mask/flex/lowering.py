"""Replaces the recorded functions in a call's source by plain source, and their tensors by tables.

It waits for the call because the lengths decide which integers fit in 32 bits, and a shift which queries are read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from jax_kernels.expr import nodes, ranges
from jax_kernels.expr.ranges import Interval
from jax_kernels.expr.typed import Unsupported
from jax_kernels.limits import MAX_LENGTH, MAX_POSITION, MAX_SHIFT
from torch_bsattn import _compat
from torch_bsattn._mask import coverage, syntax
from torch_bsattn._mask.flex import graph, pullback, record, script
from torch_bsattn._mask.flex.overruns import Overruns
from torch_bsattn._mask.flex.replay import Replay
from torch_bsattn._mask.flex.translate import Table, Translation
from torch_bsattn._mask.operands import Sizes
from torch_bsattn._mask.syntax import Move

_CARRIED = (torch.bool, torch.int32, torch.float32)


class Lowered(NamedTuple):
    sources: Sequence[str]
    operands: list[Tensor]
    learned: tuple[int, ...]  # the numbers, in `operands`, of the float tables whose gradients the kernels must give
    pull_back: Callable[[Sequence[Tensor]], list[Tensor]]  # from those to the gradients that were asked for


@dataclass(frozen=True, eq=False)
class _Wanted:
    table: Table
    graph: graph.Graph
    first_operand: int
    moves: Sequence[Move]
    learned: tuple[int, ...]  # the operands that its gradient goes to

    def replay(self, operands: Sequence[Tensor], sizes: Sizes, device: torch.device) -> Replay:
        return Replay(self.graph, operands, self.first_operand, self.moves, sizes, device)


class _Plan(NamedTuple):
    sources: Sequence[str]
    tables: list[_Wanted]
    captured: set[int]  # the operands that belong to a function


def lower(
    sources: Sequence[str], operands: list[Tensor], sizes: Sizes, device: torch.device
) -> tuple[Sequence[str], list[Tensor]]:
    """The sources share the operands. Those keep their numbers, and the tables follow them. Masks come first."""
    return lower_with_gradients(sources, operands, (), sizes, device)[:2]


def lower_with_gradients(
    sources: Sequence[str], operands: list[Tensor], learned: Sequence[int], sizes: Sizes, device: torch.device
) -> Lowered:
    """As `lower`, with the same values, for a backward that gives gradients to the operands numbered `learned`.

    An operand that a source names itself, outside any function, is its own table.
    """
    shapes = tuple(operand.shape for operand in operands)
    sources = [coverage.with_checks(sources[0], shapes, sizes.kv_len), *sources[1:]]
    if not any(map(syntax.has_functions, sources)):
        return Lowered(sources, operands, tuple(learned), list)
    forms = tuple((tuple(operand.shape), operand.dtype) for operand in operands)
    plan = _planned(tuple(sources), forms, tuple(learned), sizes, torch.get_default_dtype())
    with _compat.vmap_on_and_autocast_off():  # autocast is off in the backward, which must get the forward's tables
        tables = [x.replay(operands, sizes, device).table(x.table) for x in plan.tables]
    # No source names a captured tensor any more, and a transport would refuse an int64 one.
    kept = [
        x if x.dtype in _CARRIED or number not in plan.captured else torch.zeros(1, dtype=torch.int32, device=device)
        for number, x in enumerate(operands)
    ]
    own = [number for number in learned if number not in plan.captured]
    filled = {number: x for number, x in enumerate(plan.tables, len(operands)) if x.learned}

    def pull_back(gradients: Sequence[Tensor]) -> list[Tensor]:
        parts = list(zip(own, gradients, strict=False))
        with _compat.vmap_on_and_autocast_off():
            for wanted, gradient in zip(filled.values(), gradients[len(own) :], strict=True):
                parts += zip(wanted.learned, _pulled_back(wanted, gradient, operands, forms, sizes), strict=True)
        return [_total([part for owner, part in parts if owner == number], operands[number]) for number in learned]

    return Lowered(plan.sources, [*kept, *tables], (*own, *filled), pull_back)


def _pulled_back(
    wanted: _Wanted, gradient: Tensor, operands: Sequence[Tensor], forms: tuple[script.Form, ...], sizes: Sizes
) -> list[Tensor]:
    if graph.example(wanted.table.node).dtype == torch.float64:  # in limbs
        gradient = gradient[0]
    if wanted.table.node in wanted.graph.arguments:
        return [gradient]
    return pullback.run(_backward_calls(wanted, forms, sizes), gradient.float(), operands)


@functools.lru_cache(256)
def _backward_calls(wanted: _Wanted, forms: tuple[script.Form, ...], sizes: Sizes) -> fx.Graph:
    def trace() -> fx.Graph:
        blanks = [torch.empty(shape, dtype=dtype, device=script.META) for shape, dtype in forms]
        return pullback.traced(wanted.replay(blanks, sizes, script.META), wanted.table, wanted.learned)

    return script.apart(trace)


def _total(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    if not parts:
        return like.new_zeros(like.shape)
    wide = torch.float64 if like.dtype == torch.float64 else torch.float32
    total = functools.reduce(lambda total, part: total.to(wide) + part, parts)
    return total.to(like.dtype).reshape(like.shape).contiguous()


@functools.lru_cache(256)
def _planned(
    sources: tuple[str, ...],
    forms: tuple[script.Form, ...],
    learned: tuple[int, ...],
    sizes: Sizes,
    default: torch.dtype,
) -> _Plan:
    wanted: list[_Wanted] = []
    captured: set[int] = set()

    def function(kind: str, text: str, first: int, moves: Sequence[Move]) -> str:
        own = forms[first : first + len(script.ranks(text))]
        captured.update(range(first, first + len(own)))
        record.check_result(kind, *script.form_of_result(text, own, default))
        traced, found = _traced(text, own, default, any(move.side == "surplus" for move in moves))
        numbers = {f"t{number - first}": number for number in learned}
        flowing = traced.differentiated(numbers)
        translation = _translated(kind, traced, sizes, moves, flowing)

        @functools.cache
        def number_of(table: Any) -> int:
            names = [traced.arguments.get(node) for node in traced.needed(table.node) if node in flowing]
            owners = tuple(numbers[name] for name in names if name) if table.node in flowing else ()
            wanted.append(_Wanted(table, traced, first, moves, owners))
            return len(forms) + len(wanted) - 1

        result, undefined = translation.result, translation.condition(found.of_positions)
        if (of_scores := translation.condition(found.of_scores)) != nodes.FALSE:
            result = nodes.apply("where", of_scores, math.nan, result)
        source = syntax.written(result, number_of)
        if undefined != nodes.FALSE:
            causes = {check: cause for check in found.checks if (cause := translation.condition(check)) != nodes.FALSE}
            conditions = undefined, functools.reduce(functools.partial(nodes.apply, "or"), causes.values())
            axes = " or ".join(dict.fromkeys(str(found.checks[check]) for check in causes))
            message = (
                f"the {kind} indexes an axis of size {axes} out of range; capture a tensor that covers every pair "
                "which attends, hide the other pairs, or clamp the index."
            )
            where, why = (syntax.written(condition, number_of) for condition in conditions)
            source = syntax.checked(source, where, why, message)
        if kind == "mask_mod" and translation.rows and any(move.side == "q" for move in moves):
            return syntax.spans(_span(min(translation.rows), undefined, sizes, moves), source)
        return source

    return _Plan([script.apart(syntax.without_functions, source, function) for source in sources], wanted, captured)


@functools.lru_cache(256)
def _traced(
    text: str, forms: Sequence[script.Form], default: torch.dtype, has_surplus: bool
) -> tuple[graph.Graph, Overruns]:
    traced = graph.Graph(text, forms, has_surplus)
    return traced, Overruns(traced)


def _span(covered: int, undefined: nodes.Expr, sizes: Sizes, moves: Sequence[Move]) -> int:
    """As for a built-in mask, a shifted query that lies past both the last key and the tensors attends to nothing."""
    if covered < sizes.kv_len or covered > MAX_POSITION or not all(move.is_relative for move in moves):
        return syntax.ANY_LENGTH
    ends = {nodes.Q: (covered, covered), nodes.KV: (0, sizes.kv_len - 1)}
    bounds = ranges.over(undefined, lambda _: None, {x: Interval(*map(np.int32, ends[x])) for x in ends})
    return covered if bounds and bounds.low else syntax.ANY_LENGTH


def _translated(
    kind: str, traced: graph.Graph, sizes: Sizes, moves: Sequence[Move], flowing: set[fx.Node]
) -> Translation:
    ends, moves_b = _ends(sizes, moves), any(move.side == "b" for move in moves)
    try:
        frozen = Translation(traced, kind == "mask_mod", ends, moves_b=moves_b)
    except Unsupported as cause:
        raise ValueError(
            f"the {kind} needs {cause} for each pair of query and key, which the kernels cannot do. Apply it "
            "to the query's and the key's side apart, as in `f(a[q_idx]) * g(b[kv_idx])`, or index a table "
            "that is computed outside, as in `table[q_idx - kv_idx]`; `.int()` or `.float()` narrows an int64."
        ) from None
    return Translation(traced, False, ends, flowing, frozen.too_deep, moves_b) if flowing else frozen


def _ends(sizes: Sizes, moves: Sequence[Move]) -> dict[str, tuple[int, int]]:
    """The least and the greatest value of each position."""
    ends = {name: (0, size - 1) for name, size in zip(script.POSITIONS, sizes, strict=True)}
    reach = MAX_SHIFT + 1
    for side, _, is_relative in moves:
        low, high = (ends[side][0] - reach, ends[side][1] + reach) if is_relative else (-MAX_LENGTH, MAX_LENGTH)
        ends[side] = max(low, -MAX_POSITION), min(high, MAX_POSITION)
    ends[script.ROW] = ends["q"][0], ends["q"][1] + MAX_LENGTH
    return ends
