"""From the gradient of a table that `replay` fills to those of the tensors that it was filled from.

Autograd is off inside an operator. So it runs once, on meta tensors, and the operator makes the calls that it made.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_bsattn._mask.flex import graph, rules, script
from torch_bsattn._mask.flex.replay import Replay
from torch_bsattn._mask.flex.translate import Table


def traced(blank: Replay, table: Table, learned: Sequence[int]) -> fx.Graph:
    """A graph from the table's gradient and the operands to the gradients of those with the numbers `learned`."""

    def pull_back(gradient: Tensor, operands: list[Tensor]) -> Any:
        def fill(*tensors: Tensor) -> Tensor:
            given = dict(zip(learned, tensors, strict=True))
            return blank._replace(operands=[given.get(*pair) for pair in enumerate(operands)]).values(table).float()

        return torch.func.vjp(fill, *[operands[number] for number in learned])[1](gradient)

    gradient = torch.empty(blank.values(table).shape, dtype=torch.float32, device=script.META)
    calls = graph.trace(pull_back, {}, gradient, list(blank.operands))
    calls.eliminate_dead_code()
    return calls


def run(calls: fx.Graph, gradient: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    *nodes, output = calls.nodes
    values: dict[fx.Node, Any] = dict(zip(nodes, [gradient, *operands], strict=False))
    for node in nodes[len(values) :]:
        if rules.name_of(node) in ("index_put", "unsafe_index_put"):
            values[node] = _scattered(*fx.map_arg(node.args, values.__getitem__))
        elif rules.name_of(node) == "to_copy" and not isinstance(node.args[0], fx.Node):  # vmap casts Python numbers
            values[node] = gradient.new_full((), node.args[0], dtype=graph.example(node).dtype)
        else:
            values[node] = graph.call(node, values.__getitem__, gradient.device)
    return [values[node] for node in output.args[0]]


def _scattered(target: Tensor, indices: Sequence[Tensor | None], terms: Tensor, accumulate: bool = False) -> Tensor:
    """The backward of an index. A CPU adds float32 terms in the order in which its threads come, but not float64."""
    wide = torch.float64 if target.device.type == "cpu" or target.dtype == torch.float64 else torch.float32
    return torch.ops.aten.index_put(target.to(wide), indices, terms.to(wide), accumulate).to(target.dtype)
