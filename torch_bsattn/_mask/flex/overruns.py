"""Adds to a function's graph the calls that say where its result rests on an index out of range.

torch would raise there. The kernels clamp the index, which is harmless where another part of the function decides the
result, as in `(kv < 100) & table[kv]`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_bsattn._mask.flex import rules
from torch_bsattn._mask.flex.graph import LOOKUPS, Graph, example, outside

aten = torch.ops.aten
_ANDS, _ORS = ("logical_and", "bitwise_and", "mul", "minimum"), ("logical_or", "bitwise_or", "add", "maximum")
_Flag = fx.Node | None  # a bool that broadcasts to its node's shape; None is false


class Overruns:
    """Those of an index that depends on the score can only be found in the kernel, and all others outside it."""

    def __init__(self, graph: Graph) -> None:
        self._graph, nodes = graph, graph.needed(graph.result)
        self._own = {node: list(self._checks(node)) for node in nodes}
        every = [check for checks in self._own.values() for check in checks]
        # For each read: whether it is out of range anywhere, and the size of its axis.
        self.checks = {self._any(check): check.args[2] for check in every if not self._reads_score(check)}
        self.of_positions = self._undefined(nodes, lambda node: not self._reads_score(node))
        self.of_scores = self._undefined(nodes, lambda _: True) if len(self.checks) < len(every) else None

    def _reads_score(self, node: fx.Node) -> bool:
        return "score" in self._graph.reads[node]

    def _checks(self, node: fx.Node) -> Any:
        for index, size, may_be_negative in _indices(node):
            reads = self._graph.reads[index]
            broadcasts = size == 1 and reads and reads <= {"b", "h"}
            if example(index).dtype != torch.bool and not broadcasts:
                yield self._graph.add(outside, index, -size * may_be_negative, size)

    def _undefined(self, nodes: Sequence[fx.Node], is_known: Callable[[fx.Node], bool]) -> _Flag:
        flags: dict[Any, _Flag] = {}

        def where(condition: Any, flag: _Flag, wanted: bool = True) -> _Flag:
            if flag is None or not isinstance(condition, fx.Node) or not is_known(condition):
                return flag
            condition = condition if wanted else self._graph.add(aten.logical_not.default, condition)
            return self._graph.add(aten.logical_and.default, condition, flag)

        for node in nodes:
            op, like = rules.name_of(node), example(node)
            parts = [flags[used] for used in node.all_input_nodes] + list(filter(is_known, self._own[node]))
            if not any(parts) or op in rules.FILLS:
                parts = []
            elif op == "where":
                condition, left, right = map(flags.get, node.args)
                parts = [condition, where(node.args[0], left), where(node.args[0], right, False)]
            elif op in _ANDS + _ORS and all(getattr(example(x), "dtype", None) == torch.bool for x in node.args):
                left, right = map(flags.get, node.args)
                both = left and right and self._graph.add(aten.logical_and.default, left, right)
                parts = [both, where(node.args[1], left, op in _ANDS), where(node.args[0], right, op in _ANDS)]
            elif not _keeps_places(node, like, flags):
                parts = [self._any(part) for part in parts if part]
            present = [part for part in parts if part]
            flags[node] = functools.reduce(self._either, present) if present else None
        return flags[self._graph.result]

    def _any(self, flag: fx.Node) -> fx.Node:
        return self._graph.add(aten.any.default, flag) if example(flag).dim() else flag

    def _either(self, left: fx.Node, right: fx.Node) -> fx.Node:
        return self._graph.add(aten.logical_or.default, left, right)


def _indices(node: Any) -> list[tuple[fx.Node, int, bool]]:
    """(the index, the size of its axis, whether it may count from the end)."""
    op = rules.name_of(node)
    if op not in LOOKUPS:
        return []
    shape = example(node.args[0]).shape or torch.Size([1])
    if op == "index":
        return [(index, size, True) for index, size in zip(node.args[1], shape, strict=False) if index is not None]
    if op in ("embedding", "take"):
        return [(node.args[1], shape.numel() if op == "take" else shape[0], op == "take")]
    return [(node.args[2], shape[node.args[1]], False)]


def _keeps_places(node: Any, like: Any, flags: dict[Any, _Flag]) -> bool:
    """Whether each element of its result comes from the same elements of its flagged inputs, as they broadcast."""
    if not isinstance(like, Tensor):
        return False
    if rules.name_of(node) == "index":
        indices = [index for index in node.args[1] if index is not None]
        return len(indices) == example(node.args[0]).dim() and flags[node.args[0]] is None
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or rules.name_of(node) in (
        "to_copy",
        "detach",
        "alias",
    )
