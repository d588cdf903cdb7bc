"""A jaxpr as one graph: calls are inlined, repeated work is merged, and each value names those it is made from."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jax_kernels.compat import scan_parts

_CALLS = ("jit", "pjit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")
CONTROL = ("cond", "while", "scan", "pallas_call")


@dataclass(eq=False, slots=True)
class Value:
    aval: Any
    now: Any = None  # what it holds at this point of a replay; None if that is not known
    is_constant: bool = False
    maker: Node | None = None
    sources: list[Value] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_ref(self) -> bool:
        return hasattr(self.aval, "inner_aval")

    @property
    def itemsize(self) -> int:
        """Semaphores and random keys have none."""
        return self.aval.dtype.itemsize if isinstance(self.aval.dtype, np.dtype) else 0


@dataclass(eq=False, slots=True)
class Body:
    """A function, an arm of a condition, or a loop's test or turn. It reads outer values directly."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


@dataclass(eq=False, slots=True)
class Node:
    """A kernel's bodies are its code, and its index maps as one function of the grid's coordinates."""

    name: str
    inputs: list[Value]
    outputs: list[Value]
    eqn: Any = None
    bodies: Sequence[Body] = ()
    first: Sequence[Value] = ()  # a loop's first carry, and then what a scan takes slices of

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params if self.eqn is not None else {}


class Window(NamedTuple):
    """A part of a kernel's memory. The transforms are Pallas's slices, reshapes and casts, with `Value`s in them."""

    ref: Value
    transforms: tuple[Any, ...]


def windows(node: Node) -> list[Window]:
    """What a load or a store touches; or a copy's source, destination and semaphore."""
    if not node.name.startswith("dma_"):
        return [Window(node.inputs[0], node.params["tree"].unflatten(node.inputs[1 + (node.name != "get") :]))]
    parts = node.params["tree"].unflatten(node.inputs)
    if isinstance(parts[1], tuple):  # older JAX lists each ref beside its transforms
        return [Window(*parts[at : at + 2]) for at in (0, 2, 4)]
    return [Window(x, ()) if isinstance(x, Value) else Window(x.ref, x.transforms) for x in parts[:3]]


def ancestors(roots: Iterable[Value]) -> set[Value]:
    """The roots, and all that they are made from."""
    found = set(roots)
    waiting = list(found)
    while waiting:
        new = set(waiting.pop().sources) - found
        found |= new
        waiting += new
    return found


def read(traced: Any) -> Body:
    """From a closed jaxpr."""
    inputs = [Value(aval) for aval in traced.in_avals]
    return _Reader(ChainMap(), None).body(traced, inputs, inputs)


def _open(traced: Any) -> tuple[Any, list[Any]]:
    return getattr(traced, "jaxpr", traced), list(getattr(traced, "consts", ()))


def _link(values: Iterable[Value], *sources: Iterable[Value]) -> None:
    for value, *own in zip(values, *sources, strict=False):
        value.sources += own


class _Reader:
    def __init__(self, seen: ChainMap[Any, list[Value]], grid: dict[str, list[Value]] | None) -> None:
        self._seen, self._grid = seen, grid  # inside a kernel, what `program_id` and `num_programs` give
        self._nodes: list[Node] = []

    def body(self, traced: Any, arguments: Sequence[Value], inputs: Sequence[Value]) -> Body:
        inner = _Reader(self._seen.new_child(), self._grid)
        return Body(list(inputs), inner._nodes, inner._inline(traced, arguments))

    def _constant(self, aval: Any, held: Any) -> Value:
        if aval.shape or not isinstance(aval.dtype, np.dtype):
            return self._seen.setdefault(id(held), [Value(aval, held, True)])[0]
        number = np.asarray(held, aval.dtype).item()
        return self._seen.setdefault((aval.dtype, number), [Value(aval, number, True)])[0]

    def _inline(self, traced: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, consts = _open(traced)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        own = zip(variables[: len(variables) - len(arguments)], consts, strict=False)
        known = dict(zip(variables, [*(self._constant(v.aval, held) for v, held in own), *arguments], strict=True))

        def find(atoms: Sequence[Any]) -> list[Value]:
            return [self._constant(x.aval, x.val) if hasattr(x, "val") else known[x] for x in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._add(eqn, find(eqn.invars)), strict=True))
        return find(jaxpr.outvars)

    def _add(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self._inline(params.get("jaxpr", params.get("call_jaxpr")), inputs)
        if name == "run_scoped":  # its operands are its constants, and its arguments are new memory
            scratch = [Value(v.aval) for v in params["jaxpr"].invars]
            self._nodes.append(Node("allocate", [], scratch))
            return self._inline(params["jaxpr"], inputs + scratch)
        if self._grid is not None and name in self._grid:
            return [self._grid[name][params["axis"]]]
        if name == "platform_index":
            is_ours = [names is None or "tpu" in names for names in params["platforms"]]
            return [self._constant(eqn.outvars[0].aval, is_ours.index(True))]
        if name == "multiple_of" or (name == "convert_element_type" and inputs[0].aval.dtype == params["new_dtype"]):
            return inputs[:1]
        if name == "scan" and self._grid is not None and params["unroll"] in (0, params["length"]):
            consts, carry, _ = scan_parts(params, inputs)
            for _ in range(params["length"]):
                carry = self._inline(params["jaxpr"], consts + carry)
            return carry
        is_pure = name not in CONTROL and not eqn.effects and not any(x.is_ref for x in inputs)
        key = (name, *inputs, *params.items()) if is_pure and not name.startswith("prng") else None
        if key in self._seen:
            return self._seen[key]
        node = Node(name, inputs, [Value(v.aval) for v in eqn.outvars], eqn)
        for output in node.outputs:
            output.maker = node
        if name in CONTROL:
            getattr(self, f"_{name}")(node)
        else:
            _link_plain(node, is_foldable=key is not None)
        if key is not None:
            self._seen[key] = node.outputs
        self._nodes.append(node)
        return node.outputs

    def _cond(self, node: Node) -> None:
        node.bodies = [self.body(arm, node.inputs[1:], ()) for arm in node.params["branches"]]
        _link(node.outputs, *(arm.outputs for arm in node.bodies))

    def _while(self, node: Node) -> None:
        of_test, of_turn = node.params["cond_nconsts"], node.params["body_nconsts"]
        node.first = node.inputs[of_test + of_turn :]
        carry = [Value(x.aval) for x in node.first]
        test = self.body(node.params["cond_jaxpr"], node.inputs[:of_test] + carry, carry)
        turn = self.body(node.params["body_jaxpr"], node.inputs[of_test : of_test + of_turn] + carry, carry)
        node.bodies = test, turn
        _link(carry, node.first, turn.outputs)
        _link(node.outputs, carry)

    def _scan(self, node: Node) -> None:
        consts, carry, sliced = scan_parts(node.params, node.inputs)
        node.first = carry + sliced
        inputs = [Value(aval) for aval in node.params["jaxpr"].in_avals[len(consts) :]]
        turn = self.body(node.params["jaxpr"], consts + inputs, inputs)
        node.bodies = (turn,)
        _link(inputs, node.first)
        _link(inputs[: len(carry)], turn.outputs)
        _link(node.outputs, inputs[: len(carry)] + turn.outputs[len(carry) :])

    def _pallas_call(self, node: Node) -> None:
        layout, code = node.params["grid_mapping"], _open(node.params["jaxpr"])[0]
        operands = iter(node.inputs)
        sizes = [Value(None, size, True) if isinstance(size, int) else next(operands) for size in layout.grid]
        place = [Value(None) for _ in sizes]
        own = [axis for axis in range(len(sizes)) if axis not in layout.vmapped_dims]
        refs = [Value(v.aval) for v in code.invars]
        tables, blocks = refs[: layout.num_index_operands], refs[layout.num_index_operands :]
        maps = _Reader(ChainMap(), {})
        corners = [maps._inline(block.index_map_jaxpr, place + tables) for block in layout.block_mappings]
        kernel = _Reader(ChainMap(), {"program_id": [place[a] for a in own], "num_programs": [sizes[a] for a in own]})
        node.first = sizes
        node.bodies = kernel.body(code, refs, refs), Body(place, maps._nodes, [i for each in corners for i in each])
        _link(refs, operands)
        results = blocks[layout.num_inputs :]
        _link(node.outputs, results)
        for operand, result in node.params["input_output_aliases"]:
            results[result].sources.append(refs[operand])
        for block, corner in zip(blocks, corners, strict=False):
            block.sources += corner


def carried(scan: Node) -> int:
    """How many of a scan's results are its carry."""
    return len(scan_parts(scan.params, scan.inputs)[1])


def _link_plain(node: Node, is_foldable: bool) -> None:
    """The compiler works out ahead what follows from constants and is no larger than they are."""
    from_constants = is_foldable and all(x.is_constant for x in node.inputs)
    for output in node.outputs:
        output.sources += node.inputs
        output.is_constant = from_constants and output.size <= sum(x.size for x in node.inputs)
    if node.name in ("swap", "addupdate"):
        node.inputs[0].sources += node.inputs[1:]
    elif node.name == "dma_start":
        windows(node)[1].ref.sources += [x for x in node.inputs if x is not windows(node)[2].ref]
