"""A program's peak of HBM, counted from its live arrays. It needs no compiler."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_kernels.model import fusions, graph
from jax_kernels.model.graph import Body, Value
from jax_kernels.target import CHIPS, Target
from torch_bsattn._transports import isolation


def peak_bytes(fn: Any, args: Sequence[Any], chip: str) -> int:
    """Inputs and results live throughout. Another array lives from where XLA would store it to its last use."""
    return peak_of(traced(fn, args, chip, ()))


def traced(fn: Any, args: Sequence[Any], chip: str, axes: Sequence[tuple[str, int]]) -> Body:
    """`axes` are the names and sizes that its collectives use."""
    with isolation.tracing(Target("tpu", CHIPS[chip])):
        return graph.read(jax.make_jaxpr(fn, axis_env=axes)(*args))


def peak_of(body: Body) -> int:
    kept = [x for node in body.walk() if node.name == "pallas_call" for x in node.inputs]
    return sum(map(_bytes, body.inputs)) + _peak(body, graph.ancestors([*body.outputs, *kept]))


def _bytes(value: Value) -> int:
    return value.size * value.itemsize


def _peak(body: Body, live: set[Value]) -> int:
    """Of the arrays that it makes. A loop's or a kernel's result takes the room of an operand that it updates."""
    nodes = [node for node in body.nodes if not live.isdisjoint(node.outputs)]
    stored = fusions.stored(body, live) | {x for node in nodes if node.bodies for x in node.outputs}
    own = set(nodes)

    @functools.cache
    def reads(value: Value) -> frozenset[Value]:
        if value in stored or value.maker not in own:
            return frozenset([value])
        return frozenset().union(*map(reads, value.maker.inputs))

    makers = [node for node in nodes if not stored.isdisjoint(node.outputs)]
    last = {x: number for number, node in enumerate(makers) for value in node.inputs for x in reads(value)}
    last |= {x: len(makers) for value in body.outputs for x in reads(value)}
    held: dict[Value, int] = {}
    peak = 0
    for number, node in enumerate(makers):
        updated = list(node.first)
        if node.name == "pallas_call":
            operands = node.inputs[node.params["grid_mapping"].num_dynamic_grid_bounds :]
            updated = [operands[place] for place, _ in node.params["input_output_aliases"]]
        for value in (x for given in updated for x in reads(given) if last.get(x) == number or x in body.inputs):
            held[value] = 0 if value in held else -_bytes(value)
        inner = 0 if node.name == "pallas_call" else max((_peak(x, live) for x in node.bodies), default=0)
        held |= {x: _bytes(x) for x in node.outputs if x in stored and x in live}
        peak = max(peak, sum(held.values()) + inner)
        held = {x: size for x, size in held.items() if last.get(x, 0) > number or size < 0}
    return peak
