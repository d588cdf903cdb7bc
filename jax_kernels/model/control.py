"""Runs a graph's conditions and loops, working out only the values that decide them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jax_kernels.model import graph
from jax_kernels.model.graph import Body, Node, Value

Action = Callable[[], None]


def deciders(body: Body) -> Iterator[Value]:
    """The values that decide which code runs, how often, and what is copied."""
    for node in body.walk():
        if node.name == "cond":
            yield node.inputs[0]
        elif node.name == "while":
            yield from node.bodies[0].outputs
        elif node.name == "pallas_call":
            yield from (*node.first, *node.bodies[1].outputs)
        elif node.name in ("dma_start", "dma_wait"):
            *ends, semaphore = graph.windows(node)
            yield from jax.tree.leaves(semaphore.transforms)
            indices = (i for end in ends for transform in end.transforms for i in getattr(transform, "indices", ()))
            yield from (
                i.size for i in indices if not isinstance(i, Value) and isinstance(getattr(i, "size", 0), Value)
            )


def known(value: Value, what: str) -> int:
    if value.now is None:
        raise ValueError(f"{what} depends on an array whose values were not given")
    return int(value.now)


class Walker:
    """Turns a body into a function that runs it. A subclass says what happens between the branches."""

    def __init__(self, needed: set[Value]) -> None:
        self.needed = needed

    def straight(self, nodes: Sequence[Node]) -> list[Action]:
        """For nodes that run one after another."""
        raise NotImplementedError

    def launch(self, node: Node) -> Action:
        raise NotImplementedError

    def compile(self, body: Body, owner: Node | None = None) -> Action:
        """`owner` is the node of which the body is an arm or a turn."""
        actions: list[Action] = []
        for is_control, nodes in itertools.groupby(body.nodes, lambda node: node.name in graph.CONTROL):
            if is_control:
                kinds = {"cond": self.cond, "while": self._while, "scan": self._scan, "pallas_call": self.launch}
                actions += [kinds[node.name](node) for node in nodes]
            else:
                actions += self.straight(list(nodes))

        def run() -> None:
            for action in actions:
                action()

        return run

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> Action:
        pairs = [(target, source) for target, source in zip(targets, sources, strict=False) if target in self.needed]

        def copy() -> None:
            for (target, _), held in zip(pairs, [source.now for _, source in pairs], strict=False):
                target.now = held

        return copy

    def cond(self, node: Node) -> Action:
        index = node.inputs[0]
        arms = [(self.compile(arm, node), self.assign(node.outputs, arm.outputs)) for arm in node.bodies]

        def choose() -> None:
            if index.now is None:  # every arm is charged
                for run, _ in arms:
                    run()
                for output in node.outputs:
                    output.now = None
            else:
                run, give = arms[int(index.now)]
                run()
                give()

        return choose

    def _while(self, node: Node) -> Action:
        carry, (more,) = node.bodies[0].inputs, node.bodies[0].outputs
        test, turn = self.compile(node.bodies[0]), self.compile(node.bodies[1], node)
        begin, finish = self.assign(carry, node.first), self.assign(node.outputs, carry)
        advance = self.assign(carry, node.bodies[1].outputs)

        def loop() -> None:
            begin()
            test()
            while known(more, "a loop's length"):
                turn()
                advance()
                test()
            finish()

        return loop

    def _scan(self, node: Node) -> Action:
        (body,), count = node.bodies, graph.carried(node)
        carry, turn = body.inputs[:count], self.compile(body, node)
        begin, advance = self.assign(carry, node.first), self.assign(carry, body.outputs)
        finish = self.assign(node.outputs, carry)
        sliced = [pair for pair in zip(body.inputs[count:], node.first[count:], strict=True) if pair[0] in self.needed]
        stacked = [x for x in zip(node.outputs[count:], body.outputs[count:], strict=True) if x[0] in self.needed]
        trips = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]

        def loop() -> None:
            begin()
            for whole, _ in stacked:
                whole.now = np.empty(whole.shape, whole.aval.dtype)
            for trip in trips:
                for part, whole in sliced:
                    part.now = None if whole.now is None else np.asarray(whole.now)[trip]
                turn()
                for whole, part in stacked:
                    if part.now is None or whole.now is None:
                        whole.now = None
                    else:
                        whole.now[trip] = part.now
                advance()
            finish()

        return loop
