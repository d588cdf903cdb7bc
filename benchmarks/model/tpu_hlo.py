"""Prices the XLA work around the kernels: every op of the optimised program that is not a Pallas call.

An op costs its cycles, or its bytes at HBM bandwidth if that is more. Cycles are counted from the op's own
schedule. The compiler's `estimated_cycles` is only the fallback: it steers fusion, and is up to eight times
the schedule for a reduction. Every array is taken to be in HBM, here as in the kernels, so the compiler's
own moves of small arrays to and from VMEM are left out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmarks.model.tpu_cycles import Region
from jax_kernels.model.rates import CORES

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](?:\{([\d,]*)(?::T\(([\d,]+)\))?)?")
_FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|opt-barrier|[\w-]+-(start|done)")
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")


@dataclass
class Instruction:
    name: str
    result: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,)]+)", self.arguments)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [_integers(array[2]) for array in _ARRAY.findall(self.result)]

    @property
    def nbytes(self) -> int:
        """Of the result, with the padding of its tiled layout."""
        total = 0
        for _, bits, shape, order, tile in _ARRAY.findall(self.result):
            dims = _integers(shape)
            minor_first = [dims[axis] for axis in _integers(order)] or list(dims)
            for axis, size in enumerate(_integers(tile)[::-1][: len(dims)]):
                minor_first[axis] += -minor_first[axis] % size
            total += math.prod(minor_first) * int(bits or 8) // 8
        return total

    def attribute(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match[1] if match else None


Computation = dict[str, Instruction]


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def parse(hlo: str) -> dict[str, Computation]:
    """Computations by name; the program's own is "ENTRY"."""
    module: dict[str, Computation] = {}
    current: Computation = {}
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            current = module["ENTRY" if header[1] else header[2]] = {}
        elif match := _INSTRUCTION.match(line):
            current[match[1]] = Instruction(*match.groups(""))
    return module


def _traffic(op: Instruction, scope: Computation, module: Mapping[str, Computation]) -> int:
    """Bytes read and written. A slice reads only what it returns, and an update writes only the update."""
    if op.opcode == "fusion":
        scope = module[op.attribute(r"calls=%([^\s,]+)") or ""]
        body = list(scope.values())
        inputs = [i for i in body if i.opcode == "parameter"]
    else:
        body, inputs = [op], [scope[name] for name in op.operands]
    total = op.nbytes
    for array in inputs:
        users = [i for i in body if array.name in i.operands]
        whole = any(i.operands[0] != array.name for i in users)
        updates = [i for i in users if i.opcode == "dynamic-update-slice"]
        if updates and not whole and array.nbytes <= total:
            total += sum(scope[i.operands[1]].nbytes for i in updates) - array.nbytes
        elif not whole and all(i.opcode in _PARTIAL_READS for i in users):
            total += min(array.nbytes, sum(i.nbytes for i in users))
        else:
            total += array.nbytes
    return total


def scheduled_cycles(region: Region) -> int:
    """Every branch is taken, and a loop with a run-time bound makes one trip."""
    inner = sum(map(scheduled_cycles, region.children))
    trips = region.trips or 1
    return trips * region.cycles + max(trips - region.stages + 1, 1) * inner


def _trip_count(loop: Instruction, module: Mapping[str, Computation]) -> int:
    if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    test = module[loop.attribute(r"condition=%([^\s,]+)") or ""].values()
    bounds = [int(i.arguments) for i in test if i.opcode == "constant" and i.arguments.isdigit()]
    if len(bounds) != 1:
        raise ValueError(f"the model cannot tell how often the XLA loop {loop.name} runs")
    return bounds[0]


def _likeness(op: Instruction, scope: Computation) -> tuple:
    operands = (scope[name].shapes for name in op.operands)
    return op.opcode, op.result, str(list(operands)), op.attribute(r"dimensions=(\{[^}]*\})")


def price(
    module: Mapping[str, Computation], schedules: Mapping[str, Region], chip: str, name: str = "ENTRY"
) -> Iterator[tuple[str, float]]:
    """Yields each op's name and seconds."""
    spec, scope = CORES[chip], module[name]
    # The compiler schedules only one of several equal ops, and names that one only for fusions.
    equals = {_likeness(op, scope): op.name for op in scope.values() if op.name in schedules and op.opcode != "fusion"}
    for op in scope.values():
        if op.opcode == "while":
            trips = _trip_count(op, module)
            body = price(module, schedules, chip, op.attribute(r"body=%([^\s,]+)") or "")
            yield from ((inner, trips * seconds) for inner, seconds in body)
        elif op.opcode in ("conditional", "call"):
            callees = [c for c in re.findall(r"%([^\s,}]+)", op.attributes) if c in module]
            arms = [list(price(module, schedules, chip, callee)) for callee in callees]
            yield from max(arms, key=lambda arm: sum(seconds for _, seconds in arm))
        elif op.opcode != "custom-call" and not _FREE.fullmatch(op.opcode):
            twin = op.attribute(r'deduplicated_name="([^"]+)"') or equals.get(_likeness(op, scope))
            schedule = schedules.get(op.name) or schedules.get(twin or "")
            guess = int(op.attribute(r'"estimated_cycles":"(\d{1,15})"') or 0)
            cycles = scheduled_cycles(schedule) if schedule else guess
            moving = _traffic(op, scope, module) / spec.hbm_bytes_per_s
            yield op.name, max(cycles / spec.clock_hz, moving)
