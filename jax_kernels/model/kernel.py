"""Replays one launch of a Pallas kernel: which of its code runs at each step of the grid, and what is copied.

Only scalars decide that, so only they are worked out, on the real tables. No kernel has to describe itself.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jax_kernels.model import control, copies, graph, scalars
from jax_kernels.model.control import Action
from jax_kernels.model.copies import Stage, Timeline
from jax_kernels.model.graph import Node, Value
from jax_kernels.model.operations import Describer, Operation


@dataclass
class Branch:
    """A kernel's body, one arm of a condition in it, or the body of a loop in it."""

    kind: str  # "kernel", "if" or "loop"
    condition: int = 0  # equal for the arms of one
    stretches: list[int] = field(default_factory=list)  # of its own straight code; the first is empty
    children: list[Branch] = field(default_factory=list)


@dataclass
class KernelRun:
    name: str
    result_shapes: list[tuple[int, ...]]
    steps: int
    has_grid_loop: bool
    body: Branch
    code: list[collections.Counter[Operation]]  # each stretch of straight code
    cores: list[collections.Counter[Stage]]
    vmem_bytes: int  # of its blocks and its scratch
    flops_a_pair: float | None  # where its cost estimate tells


def _space(ref: Value) -> str:
    space = str(getattr(ref.aval, "memory_space", "")).lower()
    return next((name for name in ("smem", "sem", "hbm", "any") if name in space), "vmem")


def _vmem_bytes(ref: Value) -> int:
    *leading, rows, lanes = (1, 1, *ref.shape)
    rows += -rows % copies.SUBLANES if rows > 4 else 0
    return copies.transfer((*leading, rows, lanes), (*leading, rows, lanes), ref.itemsize).moved * (
        _space(ref) == "vmem"
    )


class _Block:
    """An operand or a result, of which the grid holds one block at a time."""

    def __init__(self, mapping: Any, ref: Value, corner: list[Value], whole: Value, is_input: bool) -> None:
        self.ref, self.corner, self.whole, self.is_input = ref, corner, whole, is_input
        self._sizes = [getattr(side, "block_size", None) for side in mapping.block_shape]
        self._strides = [1 if type(side).__name__ == "Element" else size or 1 for side, size in self._sides(mapping)]
        part = tuple(min(size or 1, length) for size, length in zip(self._sizes, whole.shape, strict=True))
        self.transfer = copies.transfer(part, whole.shape, 4 if whole.aval.dtype == bool else whole.itemsize)
        self.is_copied = _space(ref) in ("vmem", "smem")
        self.buffers = getattr(mapping.pipeline_mode, "buffer_count", 2)
        self.at: list[int] | None = None

    def _sides(self, mapping: Any) -> Iterator[tuple[Any, int | None]]:
        return zip(mapping.block_shape, self._sizes, strict=True)

    def show(self, array: np.ndarray | None) -> None:
        """Points the kernel's ref at the present block."""
        starts = (index.now * stride for index, stride in zip(self.corner, self._strides, strict=True))
        places = [at if size is None else slice(at, at + size) for at, size in zip(starts, self._sizes, strict=True)]
        self.ref.now = None if array is None else array[(*places, ...)]


class KernelWalker(control.Walker):
    """`run` replays a launch, on the values that the node's inputs then hold."""

    def __init__(self, node: Node, needed: set[Value], live: set[Value], cores: int) -> None:
        super().__init__(needed)
        self._node, self._live, self._describer = node, live, Describer()
        self._code: list[collections.Counter[Operation]] = []
        self._timeline = Timeline()
        (kernel, maps), layout = node.bodies, node.params["grid_mapping"]
        self._branch = Branch("")
        self._body, self._maps = self.compile(kernel, node), self.compile(maps)
        self._operands = node.inputs[layout.num_dynamic_grid_bounds :]
        tables, corners = layout.num_index_operands, iter(maps.outputs)
        parts = zip(layout.block_mappings, kernel.inputs[tables:], self._operands[tables:] + node.outputs, strict=False)
        self._blocks = [
            _Block(mapping, ref, [next(corners) for _ in mapping.block_shape], whole, number < layout.num_inputs)
            for number, (mapping, ref, whole) in enumerate(parts)
        ]
        self._tables = list(zip(kernel.inputs[:tables], self._operands, strict=False))
        self._scratch = kernel.inputs[tables + len(self._blocks) :]
        # A kernel that remembers nothing does the same wherever these are the same, as for each head.
        decisive = _read_by(kernel)
        remembers = any(x.name.startswith("dma_") or self._is_needed_store(x) for x in kernel.walk())
        self._key = None if remembers else [x for x in (*maps.inputs, *maps.outputs) if x in decisive]
        self._split = _parallel_axis(node) if cores > 1 else None
        self._cores = cores if self._split is not None else 1

    def _is_needed_store(self, node: Node) -> bool:
        return node.name in ("swap", "addupdate") and node.inputs[0] in self.needed

    def compile(self, body: graph.Body, owner: Node | None = None) -> Action:
        if owner is None:
            return super().compile(body)
        kind = {"pallas_call": "kernel", "cond": "if"}.get(owner.name, "loop")
        outer, self._branch = self._branch, Branch(kind, id(owner) if kind == "if" else 0)
        outer.children.append(self._branch)
        count, run = self._counter(collections.Counter()), super().compile(body)
        self._branch = outer

        def counted() -> None:
            count()
            run()

        return counted

    def straight(self, nodes: Sequence[Node]) -> list[Action]:
        """A wait ends a stretch of code, as a branch does."""
        actions: list[Action] = []
        tally: collections.Counter[Operation] = collections.Counter()
        works = False
        for node in nodes:
            if node.name in ("dma_start", "dma_wait"):
                actions += [self._work] * works
                works = False
            if node.name == "dma_wait" and tally:
                actions.append(self._counter(tally))
                tally = collections.Counter()
            if node.name == "allocate":
                actions.append(lambda refs=node.outputs: self._allocate(refs))  # type: ignore[misc]
                continue
            if node.name in ("dma_start", "dma_wait"):
                actions.append(self._copy(node))
            elif self._is_needed_store(node) or not self.needed.isdisjoint(node.outputs):
                actions.append(scalars.action(node))
            if has_effect(node) or any(x in self._live and not x.is_constant for x in node.outputs):
                operation = self._describer.describe(node)
                tally[operation] += 1
                works |= bool(operation.shape)
        return actions + [self._work] * works + ([self._counter(tally)] if tally else [])

    def _work(self) -> None:
        self._timeline.work()

    def _counter(self, tally: collections.Counter[Operation]) -> Action:
        number = len(self._code)
        self._code.append(tally)
        self._branch.stretches.append(number)

        def count() -> None:
            self._timeline.runs[number] += 1

        return count

    def _allocate(self, refs: Sequence[Value]) -> None:
        for ref in refs:
            ref.now = np.zeros(ref.shape, ref.aval.dtype) if ref in self.needed and ref.itemsize else None

    def _copy(self, node: Node) -> Action:
        source, target, semaphore = graph.windows(node)
        places = jax.tree.leaves(semaphore.transforms)
        is_outward = node.name == "dma_start" and _space(target.ref) in ("hbm", "any")
        size = copies.transfer_of(source if node.name == "dma_start" and not is_outward else target)

        def name() -> tuple[Any, ...]:
            return semaphore.ref, *[x.now for x in places]

        def start() -> None:
            self._timeline.start(name(), size())
            if target.ref in self.needed:
                given, taken = scalars.array_of(source), scalars.array_of(target)
                if given is None or taken is None:
                    target.ref.now = None
                else:  # either may overhang its array
                    common = tuple(map(slice, map(min, given.shape, taken.shape)))
                    taken[common] = given[common]

        return start if node.name == "dma_start" else lambda: self._timeline.wait(name(), size().asked)

    def run(self) -> KernelRun:
        node = self._node
        grid = [control.known(size, "a kernel's grid") for size in node.first]
        held = {x: None if x.now is None else np.asarray(x.now) for x in self._operands if x in self.needed}
        aliases = {result: self._operands[operand] for operand, result in node.params["input_output_aliases"]}
        for number, result in enumerate(node.outputs):
            if result in self.needed or self._blocks[number - len(node.outputs)].ref in self.needed:
                first = held.get(aliases[number]) if number in aliases else np.zeros(result.shape, result.aval.dtype)
                held[result] = result.now = None if first is None else first.copy()
        for ref, table in self._tables:
            ref.now = held.get(table)
        self._allocate(self._scratch)
        cores = [self._run_core(grid, core, held) for core in range(self._cores)]

        scratch = self._scratch + [x for own in node.bodies[0].walk() if own.name == "allocate" for x in own.outputs]
        vmem = sum(map(_vmem_bytes, scratch)) + sum(_vmem_bytes(block.ref) * block.buffers for block in self._blocks)
        name = node.params.get("name") or node.params["jaxpr"].debug_info.func_name
        told = node.params["cost_estimate"]
        flops_a_pair = told.flops / told.transcendentals if told and told.transcendentals else None
        shapes, steps, (body,) = [x.shape for x in node.outputs], math.prod(grid), self._branch.children
        has_loop = steps > 1 or not all(size.is_constant for size in node.first)
        return KernelRun(name, shapes, steps, has_loop, body, self._code, cores, vmem, flops_a_pair)

    def _run_core(self, grid: list[int], core: int, held: dict[Value, Any]) -> collections.Counter[Stage]:
        """A block is fetched during the step before its first, and written back during the step after its last."""
        axes = [range(size) for size in grid]
        if self._split is not None:
            share = -(-grid[self._split] // self._cores)
            axes[self._split] = axes[self._split][core * share : (core + 1) * share]
        timeline = self._timeline = Timeline()
        coordinates = self._node.bodies[1].inputs
        memory: dict[tuple[int, ...], dict[int, int]] = {}
        for block in self._blocks:
            block.at = None
        tables = [copies.transfer(table.shape, table.shape, table.itemsize) for _, table in self._tables]
        timeline.stall(tables)
        for step, place in enumerate(itertools.product(*axes)):
            for coordinate, index in zip(coordinates, place, strict=True):
                coordinate.now = index
            self._maps()
            moved = self._move_blocks(held)
            (timeline.overlap if step else timeline.stall)([x.transfer for x in moved if x.is_input and x.buffers > 1])
            timeline.cut()
            timeline.stall([x.transfer for x in moved if x.buffers == 1])
            timeline.overlap(x.transfer for x in moved if step and not x.is_input and x.buffers > 1)
            if self._key is None:
                self._body()
            elif (key := tuple([x.now for x in self._key])) in memory:
                timeline.runs.update(memory[key])
            else:
                self._body()
                memory[key] = dict(timeline.runs)
        timeline.stall([x.transfer for x in self._blocks if x.at is not None and x.is_copied and not x.is_input])
        timeline.cut()
        return timeline.stages

    def _move_blocks(self, held: dict[Value, Any]) -> list[_Block]:
        moved = []
        for block in self._blocks:
            at = [index.now for index in block.corner]
            if at != block.at:
                block.at = [control.known(index, "the place of a kernel's block") for index in block.corner]
                if block.ref in self.needed:
                    block.show(held.get(block.whole))
                if block.is_copied:
                    moved.append(block)
        return moved


def has_effect(node: Node) -> bool:
    return node.name in ("swap", "addupdate") or not node.outputs


def _read_by(kernel: graph.Body) -> set[Value]:
    """What the kernel's own decisions read: coordinates of the grid, and the corners of its tables' blocks."""
    corners = {x for ref in kernel.inputs for x in ref.sources}
    found, waiting = set(), list(control.deciders(kernel))
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += () if value in corners else value.sources
    return found


def _parallel_axis(node: Node) -> int | None:
    """The axis of the grid that two cores share: the first that may be, with an even one preferred."""
    params, layout = node.params["compiler_params"], node.params["grid_mapping"]
    params = params.get("mosaic_tpu") if hasattr(params, "get") else params
    given = iter(getattr(params, "dimension_semantics", None) or ())
    kinds = ["parallel" if axis in layout.vmapped_dims else next(given, "") for axis in range(len(layout.grid))]
    axes = [axis for axis, kind in enumerate(kinds) if "parallel" in str(kind).lower() and layout.grid[axis] != 1]
    even = [axis for axis in axes if isinstance(layout.grid[axis], int) and layout.grid[axis] % 2 == 0]
    return next(iter(even + axes), None)
