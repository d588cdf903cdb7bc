"""The operations around the kernels, grouped as XLA fuses them, with the bytes that each group moves."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field

from jax_kernels.model import graph
from jax_kernels.model.copies import LANES, SUBLANES
from jax_kernels.model.graph import Body, Node, Value
from jax_kernels.model.operations import Describer, Operation

_UPDATES = ("dynamic_update_slice", "scatter")  # in place
_ENDS = ("reduce", "arg", "dot_general", *_UPDATES)  # they take in what makes their operands, and store their result
COLLECTIVES = ("ppermute", "all_to_all", "all_gather", "reduce_scatter", "psum")
_ALONE = ("gather", "sort", "top_k", "cum", *COLLECTIVES, *graph.CONTROL)
_PARTS = ("slice", "dynamic_slice", "gather")


@dataclass
class Fusion:
    name: str
    moved: float  # bytes, read and written
    code: collections.Counter[Operation] = field(default_factory=collections.Counter)
    is_layout: bool = False  # it only transposes one of the program's inputs or results


def stored_bytes(shape: tuple[int, ...], itemsize: int) -> int:
    """With the padding of its tiles."""
    *leading, rows, lanes = (1, 1, *shape)
    rows = rows + -rows % SUBLANES if rows > 4 else rows + (rows == 3)
    return math.prod(leading) * rows * (lanes + -lanes % LANES if shape else 1) * itemsize


def _bytes(value: Value) -> int:
    return stored_bytes(value.shape, value.itemsize)


def _turned(shape: tuple[int, ...], itemsize: int) -> tuple[int, int] | None:
    """(bytes, the length on the lanes), if an input or a result lies transposed. XLA does that to save padding."""
    orders = [(*shape[:axis], *shape[axis + 1 :], shape[axis]) for axis in range(len(shape) - 1)]
    least = min(((stored_bytes(order, itemsize), order[-1]) for order in orders), default=None)
    return least if least and shape[-1] % LANES and least[0] < stored_bytes(shape, itemsize) else None


def _is_view(node: Node) -> bool:
    """Whether its result is the very memory of its operand."""
    if not node.inputs or not node.outputs:
        return False
    before, after = (1, 1, *node.inputs[0].shape), (1, 1, *node.outputs[0].shape)
    if node.name in ("slice", "pad"):  # a slice may cut off what the tiles have as padding anyway
        starts_first = not any(node.params.get("start_indices", ())) and not node.params.get("strides")
        is_same = _bytes(node.inputs[0]) == _bytes(node.outputs[0])
        return before == after or (node.name == "slice" and starts_first and is_same)
    if node.name == "transpose":
        order = [axis for axis in node.params["permutation"] if node.inputs[0].shape[axis] > 1]
        return order == sorted(order) and before[-1] == after[-1]
    if node.name in ("reshape", "squeeze", "broadcast_in_dim") and math.prod(before) == math.prod(after):
        rows = [[1, 1, *(size for size in shape[:-1] if size > 1)][-1] for shape in (before, after)]
        return before[-1] == after[-1] and (rows[0] == rows[1] or not any(size % SUBLANES for size in rows))
    return node.name in ("copy", "stop_gradient", "optimization_barrier") and len(node.inputs) == 1


def _base(value: Value) -> Value:
    while value.maker is not None and _is_view(value.maker):
        value = value.maker.inputs[0]
    return value


class _Grouping:
    def __init__(self, body: Body, live: set[Value], is_program: bool) -> None:
        self._nodes = [x for x in body.nodes if x.bodies or any(y in live and not y.is_constant for y in x.outputs)]
        describer = Describer()
        self._uncharged = {node: describer.describe(node) for node in self._nodes if not node.bodies}
        self._own = set(self._nodes)
        self._inputs = set(body.inputs) if is_program else set()
        self._results = {_base(x): x for x in body.outputs} if is_program else {}
        self._handed = {_base(x) for node in self._nodes if node.bodies for x in node.inputs if x in live}
        self.stored = self._handed | {_base(x) for x in body.outputs if x in live}
        readers = collections.defaultdict(list)
        for node in self._nodes:
            for value in node.inputs:
                readers[value].append(node.name)
        for node in self._nodes:
            is_only_rounded = [readers[x] for x in node.outputs] == [["convert_element_type"]]
            if node.name.startswith((*_ALONE, *_UPDATES)) or (node.name.startswith(_ENDS) and not is_only_rounded):
                self.stored.update(node.outputs)
            if node.name.startswith(_ALONE):
                self.stored.update(_base(x) for x in node.inputs if x in live)
            elif node.name.startswith(_UPDATES):
                self.stored.add(_base(node.inputs[0]))
        self._to_turn = self._handed & self._inputs
        self.fusions: list[Fusion] = []
        updated: set[Value] = set()
        for node in self._nodes:
            if node.bodies:
                self._copy_updated(node, updated, live)
            elif not self.stored.isdisjoint(node.outputs) and any(x.shape for x in (*node.inputs, *node.outputs)):
                self._fuse(node)
        from_kernels = [x for base, x in self._results.items() if base.maker is not None and base.maker.bodies]
        for value in (*(x for x in body.inputs if x in self._to_turn), *from_kernels):
            if turned := _turned(value.shape, value.itemsize):
                self.fusions.append(Fusion("transpose", turned[0] + _bytes(value), is_layout=True))

    def _size(self, value: Value) -> int:
        """Kernels and loops take and give arrays in their own order. XLA lays the others out as it likes."""
        is_fixed = value in self._handed or value in self._to_turn or (value.maker is not None and value.maker.bodies)
        turned = None if is_fixed else _turned(value.shape, value.itemsize)
        return turned[0] if turned else _bytes(value)

    def _copy_updated(self, node: Node, updated: set[Value], live: set[Value]) -> None:
        """A kernel or a loop works in place, so it needs a copy of what is not its own."""
        if node.name == "pallas_call":
            operands = node.inputs[node.params["grid_mapping"].num_dynamic_grid_bounds :]
            changed = [operands[number] for number, _ in node.params["input_output_aliases"]]
        elif node.name == "cond":
            changed = []
        else:
            turn, count = node.bodies[-1], graph.carried(node) if node.name == "scan" else len(node.first)
            carries = zip(node.first[:count], turn.inputs, turn.outputs, strict=False)
            changed = [first for first, before, after in carries if after is not before and before in live]
        for value in map(_base, changed):
            if value.shape and (value in self._inputs or value in updated):
                self.fusions.append(Fusion("copy", 2 * _bytes(value)))
            updated.add(value)

    def _fuse(self, root: Node) -> None:
        """With all that makes its operands, back to what is stored."""
        members: dict[Node, None] = {}
        reads: dict[Value, float] = {}  # the share of each array
        is_update = root.name.startswith(_UPDATES)

        def take(node: Node, share: float) -> None:
            members[node] = None
            for number, value in enumerate(node.inputs[node is root and is_update :]):
                part = share * (node.outputs[0].size / max(value.size, 1) if node.name in _PARTS and not number else 1)
                value, part = (_base(value), part) if _base(value) in self.stored else (value, part)
                maker = value.maker
                if value in self.stored or maker not in self._own:
                    reads[value] = max(reads.get(value, 0), part)
                elif maker is not None and maker not in members:
                    waiting.append((maker, share if _is_view(node) else part))

        waiting = [(root, 1.0)]
        while waiting:
            take(*waiting.pop())
        names = {node.name for node in members if not _is_view(node)}
        result = self._results.get(root.outputs[0], root.outputs[0])
        is_result = root.outputs[0] in self._results and root.outputs[0] not in self._handed
        if "transpose" not in names and root.outputs[0] in self._handed:
            self._to_turn |= self._inputs & set(reads)
        written = [root.inputs[1 + root.name.startswith("scatter")]] if is_update else root.outputs
        arrays = ((value, share) for value, share in reads.items() if value.shape or not value.is_constant)
        moved = sum(map(self._size, written)) + sum(share * self._size(value) for value, share in arrays)
        is_layout = names <= {"transpose", "reshape"} and "transpose" in names
        is_layout &= is_result or not self._inputs.isdisjoint(reads)
        if is_layout and self._undoes_turn(result, next(iter(reads), result), is_result):
            return
        code = collections.Counter(self._uncharged.pop(node) for node in members if node in self._uncharged)
        name = root.name if root.name.startswith((*_ALONE, *_ENDS)) or len(names) == 1 else "fusion"
        self.fusions.append(Fusion(name, moved, code, is_layout))

    def _undoes_turn(self, result: Value, operand: Value, is_result: bool) -> bool:
        """A transpose is free where the array at the program's edge lies that way already."""
        edge, inner = (result, operand) if is_result else (operand, result)
        turned = _turned(edge.shape, edge.itemsize)
        return turned is not None and turned[1] == inner.shape[-1]


def fusions(body: Body, live: set[Value], is_program: bool) -> list[Fusion]:
    """Of one run of a body, without those of the bodies inside it."""
    return _Grouping(body, live, is_program).fusions


def stored(body: Body, live: set[Value]) -> set[Value]:
    """The arrays that XLA would write to HBM, rather than fuse into their readers."""
    return _Grouping(body, live, is_program=False).stored


def transposition(shape: tuple[int, ...], itemsize: int) -> Fusion:
    """Of an array on its way into or out of a program. If it lies turned, the program's own transpose serves too."""
    moved = 0 if _turned(shape, itemsize) else 2 * stored_bytes(shape, itemsize)
    return Fusion("transpose", moved, is_layout=True)
