"""Replaces the recorded functions in a call's source by plain source, and their tensors by tables.

A recorded function is ["mask_mod" or "score_mod", program], and its captured tensors are its operands. Lowering
waits for the call because the lengths decide which integers fit in 32 bits, and a shift which queries are read.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bsattn._mask.flex import overruns, program, record
from torch_bsattn._mask.flex.program import Layout, Program
from torch_bsattn._mask.flex.replay import Replay
from torch_bsattn._mask.flex.terms import Term, Unsupported
from torch_bsattn._mask.flex.translate import Table, Translation
from torch_bsattn._mask.operands import Sizes

_CARRIED = (torch.bool, torch.int32, torch.float32)
_ANY_LENGTH = 2**31 - 1


class _Function(NamedTuple):
    program: Program
    examples: dict[str, Any]
    first_operand: int
    offsets: tuple[int, ...]  # the operands that shift it
    tables: list[Table]


def lower(
    sources: Sequence[str], operands: Sequence[Tensor], sizes: Sizes, device: torch.device
) -> tuple[Sequence[str], Sequence[Tensor]]:
    """The sources share the operands. Those keep their numbers, and the tables follow them."""
    if not any('_mod", ' in source for source in sources):
        return sources, operands
    layouts = tuple((tuple(operand.shape), operand.dtype) for operand in operands)
    tables: list[Tensor] = []
    with torch._C._DisableAutocast():  # it is off in the backward, which must get the forward's tables
        lowering = _lowering(tuple(sources), layouts, sizes, torch.get_default_dtype())
        for function in lowering.functions:
            offsets = [operands[number] for number in function.offsets]
            captured = operands[function.first_operand :]
            replay = Replay(function.program, function.examples, captured, sizes, offsets, device)
            tables += map(replay.table, function.tables)
    # No source names a captured tensor any more, and a transport would refuse an int64 one.
    kept = [x if x.dtype in _CARRIED else torch.zeros(1, dtype=torch.int32, device=device) for x in operands]
    return lowering.sources, [*kept, *tables]


class _Lowering:
    def __init__(self, sources: tuple[str, ...], layouts: tuple[Layout, ...], sizes: Sizes) -> None:
        self._layouts = layouts
        self._sizes = sizes
        self.functions: list[_Function] = []
        self.sources = [json.dumps(self._visit(json.loads(source), 0, ())) for source in sources]

    def _visit(self, node: Any, first: int, shifts: tuple[list[Any], ...]) -> Any:
        """`shifts` has the offset of each enclosing shift, with its operand numbered from 0."""
        match node:
            case ["from", count, inner]:
                return ["from", count, self._visit(inner, first + count, shifts)]
            case ["shift", ["take", operand, *index] as offset, inner]:
                return ["shift", offset, self._visit(inner, first, (*shifts, ["take", first + operand, *index]))]
            case ["mask_mod" | "score_mod" as kind, recorded]:
                return ["from", -first, self._function(kind, program.parse(json.dumps(recorded)), first, shifts)]
            case list():
                return [self._visit(part, first, shifts) for part in node]
        return node

    def _function(self, kind: str, source: Program, first: int, shifts: tuple[list[Any], ...]) -> Any:
        layouts = self._layouts[first : first + len(source.ranks)]
        record.check_result(kind, *source.layout_of_result(layouts))
        try:
            translation = Translation(kind, source, layouts, self._sizes, len(shifts))
        except Unsupported as cause:
            raise ValueError(
                f"the {kind} needs {cause} for each pair of query and key, which the kernels cannot do. Apply it "
                "to the query's and the key's side apart, as in `f(a[q_idx]) * g(b[kv_idx])`, or use arithmetic, "
                "comparisons, where, clamp, exp, log, pow, sqrt and tanh; `.int()` or `.float()` narrows an int64."
            ) from None
        first_table = len(self._layouts) + sum(len(function.tables) for function in self.functions)
        definitions, result, tables = _written(translation.result, first_table)
        offsets = tuple(offset[1] for offset in shifts)
        self.functions.append(_Function(source, translation.examples, first, offsets, tables))

        row: Any = "q"
        for offset in reversed(shifts):
            row = ["sub", row, offset]
        lowered = ["let", {"row": row, **definitions}, result]
        for reach in translation.reaches:
            if reach.position == "q" and shifts:
                lowered = ["spans", min(reach.covered, _ANY_LENGTH), lowered]
            else:
                overruns.check(kind, reach, translation.result, self._sizes, bool(shifts))
        if shifts and any(reach.position == "q" for reach in translation.guarded):
            lowered = ["spans", _ANY_LENGTH, lowered]  # only the rows before the first are outside
        return lowered


@functools.lru_cache(256)
def _lowering(sources: tuple[str, ...], layouts: tuple[Layout, ...], sizes: Sizes, default: torch.dtype) -> _Lowering:
    """The default dtype is that of `q / 2`."""
    return _Lowering(sources, layouts, sizes)


def _written(result: Term, first_table: int) -> tuple[dict[str, Any], Any, list[Table]]:
    """(a definition of each distinct term, the source of the result, the tables that they read, in order)."""
    definitions: dict[str, Any] = {}
    names: dict[str, str] = {}
    tables: list[Table] = []

    @functools.cache
    def write(term: Term) -> Any:
        if term.op == "leaf":
            return term.value
        if term.op == "take" and term.value not in tables:
            tables.append(term.value)
        table = [first_table + tables.index(term.value)] if term.op == "take" else []
        source = [term.op, *table, *map(write, term.args)]
        name = names.setdefault(json.dumps(source), f"x{len(names)}")
        definitions[name] = source
        return name

    return definitions, write(result), tables
