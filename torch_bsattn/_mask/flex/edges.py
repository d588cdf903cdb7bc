"""Finds the steps of a score_mod in which more than float32's rounding is at stake."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_bsattn._mask.flex import program, rules
from torch_bsattn._mask.flex.program import Program


def find(source: Program, examples: dict[str, Any]) -> tuple[set[str], set[str]]:
    """(the edges and the steps that lead to them, the float64 sums and the float64 steps that lead to those).

    At an edge, such as a comparison, a last bit can change the result by a whole step. One that reads the score
    does not count, since the score's own last bits are not torch's.
    """

    def dtypes(*names: str) -> set[torch.dtype]:
        return {x.dtype for x in program.leaves([examples[name] for name in names]) if isinstance(x, Tensor)}

    def is_float32_score(name: str) -> bool:
        return "score" in source.reads[name] and torch.float64 not in dtypes(name)

    at_edges, in_sums = set(), set()
    for name in reversed(source.needed(source.result.name)):
        step = source.steps[name]
        op, inputs = rules.operation(step.function), step.inputs()
        is_stepped = op in rules.STEPPED or step.kwargs.get("rounding_mode")
        is_edge = is_stepped or not any(dtype.is_floating_point for dtype in dtypes(name))
        may_cancel = op in rules.SUMS and not any(map(is_float32_score, inputs))
        if (is_edge and "score" not in source.reads[name]) or name in at_edges:
            at_edges.update([name, *inputs])
        elif name in in_sums or ((is_edge or may_cancel) and torch.float64 in dtypes(name, *inputs)):
            in_sums.update([name, *(used for used in inputs if torch.float64 in dtypes(used))])
    return at_edges, in_sums
