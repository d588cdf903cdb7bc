"""Replays a JAX function as a TPU would run it. It works out the planning for real, and runs no kernel."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jax_kernels import compat
from jax_kernels.model import control, graph
from jax_kernels.model.control import Action
from jax_kernels.model.fusions import Fusion, fusions
from jax_kernels.model.graph import Body, Node, Value
from jax_kernels.model.kernel import KernelRun, KernelWalker, has_effect
from jax_kernels.target import Chip, Target


@dataclass
class Replayed:
    kernels: list[KernelRun] = field(default_factory=list)  # one for each launch
    fusions: list[tuple[Fusion, int]] = field(default_factory=list)  # each with how often it runs
    read: list[int] = field(default_factory=list)  # the numbers of the arguments whose values mattered


def replay(traced: Any, argument: Callable[[int], Any], chip: Chip) -> Replayed:
    """Of a closed jaxpr. `argument(n)` gives an array, or None, and is asked only for what decides the schedule."""
    body = graph.read(traced)
    walker = _ProgramWalker(body, chip)
    for number, value in enumerate(body.inputs):
        if value in walker.needed:
            value.now = argument(number)
            walker.found.read.append(number)
    walker.compile(body)()
    for inner, runs in walker.runs.items():
        walker.found.fusions += [(fusion, runs) for fusion in fusions(inner, walker.live, is_program=inner is body)]
    return walker.found


class _ProgramWalker(control.Walker):
    def __init__(self, body: Body, chip: Chip) -> None:
        deciders = list(control.deciders(body))
        super().__init__(graph.ancestors(deciders))
        kept = (x for node in body.walk() if has_effect(node) or node.name == "pallas_call" for x in node.inputs)
        self.live = graph.ancestors([*body.outputs, *deciders, *kept])
        self.runs: collections.Counter[Body] = collections.Counter()
        self.found, self._chip = Replayed(), chip
        self._users: dict[Value, set[Node | None]] = collections.defaultdict(set)
        for node in body.walk():
            for value in node.inputs:
                self._users[value].add(node)
            for value in (x for inner in node.bodies for x in inner.outputs):
                self._users[value].add(None)

    def compile(self, body: Body, owner: Node | None = None) -> Action:
        run = super().compile(body)

        def counted() -> None:
            self.runs[body] += 1
            run()

        return counted

    def cond(self, node: Node) -> Action:
        """Where each platform has code of its own, the TPU's is priced, and the host's gives the values."""
        platforms = node.params.get("branches_platforms") or ()
        if None not in platforms or any(inner.bodies for arm in node.bodies for inner in arm.walk()):
            return super().cond(node)
        priced, of_host = node.bodies[node.inputs[0].now], node.bodies[platforms.index(None)]
        evaluate, give = super().compile(of_host), self.assign(node.outputs, of_host.outputs)

        def run() -> None:
            self.runs[priced] += 1
            evaluate()
            give()

        return run

    def launch(self, node: Node) -> Action:
        kernel = KernelWalker(node, self.needed, self.live, self._chip.cores)
        return lambda: self.found.kernels.append(kernel.run())

    def straight(self, nodes: Sequence[Node]) -> list[Action]:
        """The needed ones run on the host, as one compiled function."""
        nodes = [node for node in nodes if not self.needed.isdisjoint(node.outputs)]
        made, members = {x: None for node in nodes for x in node.outputs}, set(nodes)
        given = list({x: None for node in nodes for x in node.inputs if x not in made})
        wanted = [x for x in made if x in self.needed and not self._users[x] <= members]

        def evaluate(arrays: list[Any]) -> list[Any]:
            held = dict(zip(given, arrays, strict=True))
            for node in nodes:
                inputs = [held[x] for x in node.inputs]
                if any(x is None for x in inputs):
                    results = [None] * len(node.outputs)
                else:
                    results = node.eqn.primitive.bind(*inputs, **node.params)
                    results = results if node.eqn.primitive.multiple_results else [results]
                held.update(zip(node.outputs, results, strict=True))
            return [held[x] for x in wanted]

        compiled = jax.jit(evaluate, compiler_options=compat.compiler_options(Target("cpu")))

        def run() -> None:
            arrays = [np.asarray(x.now, x.aval.dtype) if np.isscalar(x.now) else x.now for x in given]
            for value, array in zip(wanted, compiled(arrays), strict=True):
                value.now = array

        return [run] if nodes else []
