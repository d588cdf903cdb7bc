"""A script as a `torch.fx` graph of ATen's operators, with no write in place and no call made twice."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch_bsattn import _compat, _transports
from torch_bsattn._mask.flex import rules, script

aten = torch.ops.aten
LOOKUPS = ("index", "embedding", "take", "index_select", "gather")
_lock = threading.Lock()  # the tracer's state belongs to the process


class Graph:
    def __init__(self, text: str, forms: Sequence[script.Form], has_surplus: bool) -> None:
        blanks = script.blank_arguments(text, forms)
        script.run(text, {**blanks, "score": blanks["score"].clone().requires_grad_()})  # for what it refuses
        pure = torch.func.functionalize(lambda arguments: script.run(text, arguments))
        decompositions: Any = _compat.get_decompositions(rules.DECOMPOSED)
        decompositions[aten.copy.default] = lambda target, source, *_: source.to(target.dtype).expand(target.shape)
        graph = trace(pure, decompositions, blanks)
        calls: dict[str, fx.Node] = {}
        for node in graph.nodes:
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):  # as in dropout
                script.refuse_draw(rules.name_of(node))
            if (first := calls.setdefault(f"{node.target} {node.args} {node.kwargs}", node)) is not node:
                node.replace_all_uses_with(first)
        graph.eliminate_dead_code()
        *self.nodes, output = graph.nodes
        self.result: fx.Node = output.all_input_nodes[0]
        self.arguments: dict[fx.Node, str] = dict(zip(graph.find_nodes(op="placeholder"), blanks, strict=True))
        # The arguments that each node depends on, and "captured" if it reads a captured tensor.
        self.reads = {
            node: frozenset(["captured" if name[0] == "t" else "q" if name == script.ROW else name])
            for node, name in self.arguments.items()
        }
        calls_in_order, self.nodes = self.nodes[len(blanks) :], self.nodes[: len(blanks)]
        named = {name: node for node, name in self.arguments.items()}
        at_rows = {named["q"]: named[script.ROW]}
        for node in calls_in_order:
            if has_surplus and rules.name_of(node) in LOOKUPS:
                node.args = node.args[0], *fx.map_arg(node.args[1:], lambda index: self._at_row(index, at_rows))
            self._append(node)

    def _append(self, node: fx.Node) -> fx.Node:
        self.reads[node] = frozenset().union(*(self.reads[used] for used in node.all_input_nodes))
        self.nodes.append(node)
        return node

    def _at_row(self, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        """An index of the query alone, with "row" in the place of "q"."""
        if node not in copies and node not in self.arguments and "q" in self.reads[node] and not self.is_pairwise(node):
            copies[node] = self._append(node.graph.node_copy(node, lambda used: self._at_row(used, copies)))
        return copies.get(node, node)

    def add(self, op: Callable[..., Tensor], *args: Any) -> fx.Node:
        """One more call, after all the others."""
        node = self.result.graph.call_function(op, args)
        blanks = fx.map_arg(args, lambda x: torch.empty(example(x).shape, dtype=example(x).dtype, device=script.META))
        node.meta["val"] = op(*blanks)
        return self._append(node)

    def is_pairwise(self, node: fx.Node) -> bool:
        return "score" in self.reads[node] or {"q", "kv"} <= self.reads[node]

    def needed(self, last: fx.Node) -> list[fx.Node]:
        """The nodes that this one takes, in order, and itself."""
        wanted = {last}
        for node in reversed(self.nodes):
            wanted.update(node.all_input_nodes if node in wanted else ())
        return [node for node in self.nodes if node in wanted]

    def differentiated(self, learned: Collection[str]) -> set[fx.Node]:
        """The nodes through which a gradient flows from the result to the arguments with these names."""
        reached = {node for node, name in self.arguments.items() if name in learned}
        for node in self.nodes[len(self.arguments) :]:
            is_float = any(x.is_floating_point() for x in _compat.tree_leaves(example(node)) if isinstance(x, Tensor))
            is_cut = rules.name_of(node) in ("detach", *rules.FILLS)
            if is_float and not is_cut and not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        flowing = reached & {self.result}
        for node in reversed(self.nodes):
            flowing.update(reached.intersection(node.all_input_nodes) if node in flowing else ())
        return flowing

    def run(self, last: fx.Node, arguments: Mapping[str, Tensor], device: torch.device) -> Any:
        values: dict[fx.Node, Any] = {}
        for node in self.needed(last):
            if node in self.arguments:
                values[node] = arguments[self.arguments[node]].reshape(example(node).shape)
            else:
                values[node] = call(node, values.__getitem__, device)
        return values[last]


def outside(index: Tensor, low: int, high: int) -> Tensor:
    index = index.long()
    return (index < low) | (index >= high)


def trace(function: Callable[..., Any], decompositions: Any, *blanks: Any) -> fx.Graph:
    with _lock:
        return make_fx(function, decompositions)(*blanks).graph  # type: ignore[no-any-return]


def example(node: Any) -> Any:
    """A tensor, or several, with the node's shape and dtype. A Python number is its own example."""
    return node.meta["val"] if isinstance(node, fx.Node) else node


def call(node: Any, value_of: Any, device: torch.device) -> Any:
    """Makes one node's call on this device, perhaps under vmap."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    kwargs = {**kwargs, "device": device} if "device" in kwargs else dict(kwargs)
    if node.target is aten.index.Tensor:
        return _clamped_index(*args)
    if node.target is aten.embedding.default:  # without its wish for a sparse gradient
        args = args[:3]
    if rules.name_of(node) in ("view", "unsafe_view") and isinstance(args[1], list):  # vmap changes strides
        return args[0].reshape(args[1])
    if not isinstance(example(node), Tensor) or rules.name_of(node) in ("getitem", "outside"):
        return node.target(*args, **kwargs)
    return _transports.call_aten(node.target, args, kwargs, example(node).dtype, device)


def _clamped_index(table: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    clamped: list[Any] = list(indices)
    for axis in axes:
        index, size = clamped[axis].long(), table.shape[axis]
        clamped[axis] = torch.where(index < 0, index + size, index).clamp(0, size - 1)
    if any(clamped[axis].dim() for axis in axes):
        return aten.index(table, clamped)
    # A device would have the host read an index that has no axis.
    return aten.index(table.movedim(axes, list(range(len(axes)))), [clamped[axis][None] for axis in axes]).squeeze(0)
