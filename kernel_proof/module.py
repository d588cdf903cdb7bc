"""A Mosaic module's generic text, read into operations. The text has one grammar in every version of JAX."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
LANES, SUBLANES = 128, 8

_START = re.compile(r'\s*(?:(%\w+)(?::\d+)? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_TYPE = re.compile(r"(?:vector|memref)<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>|!?[\w.]+")
_SHAPED = re.compile(r"(vector|memref)<((?:[\d?]+x)*)([^,>]+)(?:.*memory_space<(\w+))?")
_PLACE = re.compile(r'(?:(?<=")([^"]+\.py)"|(?<= )(\S+\.py)):(\d+)|#loc\d*')


class Type(NamedTuple):
    kind: str  # "vector", "memref" or "scalar"
    shape: tuple[int, ...]  # 0 for a size that is known only at run time
    dtype: str
    space: str = ""  # of a memref: "hbm", "vmem", "smem" or "semaphore_mem"

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 32

    @property
    def is_narrow(self) -> bool:
        """Whether several of its values share a word. Booleans have registers of their own."""
        return 1 < self.bits < 32

    @property
    def tile(self) -> tuple[int, ...]:
        """The piece of its last axes in which memory is laid out. A short array has a short tile."""
        packing = 32 // self.bits if self.is_narrow else 1
        if len(self.shape) < 2:
            return (LANES * packing,)[: len(self.shape)]
        rows = 1 << ((self.shape[-2] or SUBLANES) - 1).bit_length()
        return max(packing, min(rows, SUBLANES)), LANES

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


@dataclass(eq=False)
class Op:
    """An operation. The argument of a function or of a loop's body is one too, with the name "argument"."""

    name: str
    operands: list[Op] = field(default_factory=list)
    attributes: str = ""
    inputs: tuple[Type, ...] = ()
    results: tuple[Type, ...] = ()
    location: str = ""

    @functools.cached_property
    def is_constant(self) -> bool:
        """Whether the compiler works it out."""
        is_pure = self.name.startswith(("arith.", "math.", "vector.broadcast", "tpu.assume_multiple"))
        return is_pure and all(operand.is_constant for operand in self.operands)

    def numbers(self, attribute: str) -> list[int]:
        """Those of an attribute that is an integer or an array of them; none if it is absent."""
        found = re.search(rf"\b{attribute} = (?:array<i\d+:?([^>]*)>|\[([^\]]*)\]|(-?\d+) : i)", self.attributes)
        return [int(number) for number in re.findall(r"-?\d+", "".join(found.groups("")))] if found else []


class Finding(NamedTuple):
    rule: str
    text: str
    where: str  # a file and a line


class Module:
    """`ops` are in the order of the text, nested ones included.

    `main` is the kernel's own function, and `arguments` are its arguments. The other functions are index maps.
    """

    def __init__(self, text: str) -> None:
        self.ops: list[Op] = []
        self.arguments: list[Op] = []
        self._locations: dict[str, str] = {}
        values: dict[str, Op] = {}
        enclosing: list[Op] = []
        for line in text.splitlines():
            if start := _START.match(line):
                result, name, names, rest = start.groups()
                op = Op(name, [values[x.partition("#")[0]] for x in names.split(", ") if x])
                self.ops.append(op)
                values[result] = op
                if rest.endswith("({"):
                    op.attributes = rest
                    enclosing.append(op)
                else:
                    _finish(op, rest)
            elif line.startswith("#loc"):
                alias, _, self._locations[alias] = line.partition(" = ")
            elif line.lstrip().startswith("^"):
                found = re.findall(rf"(%\w+): ({_TYPE.pattern})", line)
                arguments = {name: Op("argument", results=_types(kind)) for name, kind in found}
                values |= arguments
                if enclosing[-1].name == "func.func" and not self.arguments:
                    self.arguments = list(arguments.values())
            elif line.lstrip().startswith("})"):
                _finish(enclosing.pop(), line)
        self.ops = _live(self.ops)
        self.main = next(op for op in self.ops if op.name == "func.func")

    def where(self, op: Op) -> str:
        return source_line(op.location, self._locations)

    def blocks(self) -> list[Op]:
        """The arguments that the grid fetches or writes back: the inputs, and then the outputs."""
        (prefetched,), (scratch,) = (self.main.numbers(name) for name in ("scalar_prefetch", "scratch_operands"))
        return self.arguments[len(self.main.numbers("iteration_bounds")) + prefetched : len(self.arguments) - scratch]


def source_line(location: str, aliases: dict[str, str] | None = None) -> str:
    """The innermost frame of a location that lies in this repository, or "" if there is none."""
    for found in _PLACE.finditer(location):
        if not (path := found[1] or found[2]):
            if line := source_line((aliases or {}).get(found[0], ""), aliases):
                return line
        elif Path(path).is_relative_to(ROOT) and "site-packages" not in path:
            return f"{Path(path).relative_to(ROOT)}:{found[3]}"
    return ""


def _live(ops: list[Op]) -> list[Op]:
    """Without those that the compiler drops, such as the load that Pallas puts before each store."""
    needed: set[Op] = set()
    for op in reversed(ops):
        if op in needed or not op.results or "({" in op.attributes:
            needed.update((op, *op.operands))
    return [op for op in ops if op in needed]


def _finish(op: Op, rest: str) -> None:
    rest, _, op.location = rest.rpartition(" loc(")
    attributes, _, signature = rest.rpartition(" : (")
    op.attributes += attributes
    op.inputs, op.results = map(_types, signature.split(") -> "))


@functools.cache
def _types(text: str) -> tuple[Type, ...]:
    return tuple(map(_type, _TYPE.findall(text)))


def _type(text: str) -> Type:
    if not (shaped := _SHAPED.match(text)):
        return Type("scalar", (), text)
    kind, sizes, dtype, space = shaped.groups("")
    shape = tuple(int(size.replace("?", "0")) for size in sizes.split("x")[:-1])
    return Type(kind, shape, dtype, "hbm" if space == "any" else space)
