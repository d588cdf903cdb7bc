"""What a TPU demands of a kernel, and Mosaic's layout passes do not enforce."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from kernel_proof.lowering import Kernel
from kernel_proof.module import LANES, Finding, Op, Type

_VIEWS = ("tpu.memref_slice", "tpu.memref_squeeze", "tpu.memref_reshape", "tpu.memref_bitcast")
# operation: which of its operands is the memory. The indices follow it.
_READS = {"vector.load": 0, "tpu.vector_load": 0, "tpu.strided_load": 0, "memref.load": 0, "tpu.enqueue_dma": 0}
_WRITES = {"vector.store": 1, "tpu.vector_store": 1, "tpu.strided_store": 1, "memref.store": 1, "tpu.enqueue_dma": 1}
_OF_WORDS = (
    *("arith.cmpf", "arith.cmpi", "arith.shli", "arith.shrsi", "arith.shrui", "arith.select"),
    *("math.floor", "math.ceil", "math.round", "math.roundeven"),
)


def check(kernel: Kernel) -> Iterator[Finding]:
    for rule, broken in RULES.items():
        for op, text in broken(kernel):
            yield Finding(rule, text, kernel.module.where(op) or kernel.first_line)


def _views(memory: Op) -> list[Op]:
    """From this view back to the argument or the allocation that it is of."""
    return [memory, *_views(memory.operands[0])] if memory.name in _VIEWS else [memory]


def _divisor(value: Op) -> int:
    """The largest number of which the compiler can tell that this integer is a multiple; 0 for zero itself."""
    match value.name:
        case "arith.constant":
            return abs(value.numbers("value")[0])
        case "tpu.assume_multiple":
            return math.lcm(value.numbers("multiple")[0], _divisor(value.operands[0]))
        case "arith.index_cast" | "arith.muli":
            return math.prod(map(_divisor, value.operands))
        case "arith.addi" | "arith.subi":
            return math.gcd(*map(_divisor, value.operands))
    return 1


def _tiled_axes(memory: Type, indices: Sequence[Op]) -> Iterator[tuple[int, int, Op]]:
    """(axis, tile, index) for the last two axes."""
    if memory.space in ("hbm", "vmem"):
        first = len(memory.shape) - len(memory.tile)
        yield from zip(range(first, len(memory.shape)), memory.tile, indices[first:], strict=False)


def _partial_copies(kernel: Kernel) -> Iterator[tuple[Op, str]]:
    for copy in (op for op in kernel.module.ops if op.name == "tpu.enqueue_dma"):
        for view in (view for end in copy.operands[:2] for view in _views(end) if view.name == "tpu.memref_slice"):
            whole, part = view.inputs[0], view.results[0]
            for axis, tile, start in _tiled_axes(whole, view.operands[1:]):
                if part.shape[axis] % tile or _divisor(start) % tile:
                    yield copy, f"it copies {part} of {whole}, which on axis {axis} is not whole tiles of {tile}"


def _unaligned_indices(kernel: Kernel) -> Iterator[tuple[Op, str]]:
    for op in kernel.module.ops:
        at = 0 if op.name == "tpu.memref_slice" else _READS.get(op.name, _WRITES.get(op.name))
        if at is None or op.name == "tpu.enqueue_dma" or "strided" in op.name:
            continue
        for axis, tile, index in _tiled_axes(op.inputs[at], op.operands[at + 1 :]):
            if _divisor(index) % tile and not index.is_constant:
                yield op, f"a run-time index on axis {axis} of {op.inputs[at]} needs pl.multiple_of(index, {tile})"


def _odd_strides(kernel: Kernel) -> Iterator[tuple[Op, str]]:
    for op in kernel.module.ops:
        if op.name in ("tpu.strided_load", "tpu.strided_store"):
            memory = op.inputs[op.name == "tpu.strided_store"]
            if memory.bits != 32 or memory.shape[-1] != LANES or op.numbers("strides")[-1] != 1:
                yield op, f"a stride over {memory} must skip whole rows of {LANES} 32-bit values"


def _narrow_arithmetic(kernel: Kernel) -> Iterator[tuple[Op, str]]:
    for op in kernel.module.ops:
        if op.name in _OF_WORDS and op.inputs[-1].is_narrow:
            yield op, f"{op.name} of {op.inputs[-1]} must be done in 32 bits"


def _unwritten_outputs(kernel: Kernel) -> Iterator[tuple[Op, str]]:
    """The chip fetches no output block, whatever it is aliased to. Here a write under `pl.when` counts as a write."""
    module = kernel.module
    outputs = module.blocks()[-len(kernel.launch["out_type"]) :]
    unwritten = {block: number for number, block in enumerate(outputs) if block.results[0].space != "hbm"}
    for op in module.ops:
        if op.name in _READS and (block := _views(op.operands[_READS[op.name]])[-1]) in unwritten:
            yield op, f"it reads the block of output {unwritten.pop(block)} before it has written it"
        if op.name in _WRITES and (block := _views(op.operands[_WRITES[op.name]])[-1]) in unwritten:
            number = unwritten.pop(block)
            if "add = true" in op.attributes:
                yield op, f"it adds to the block of output {number} before it has written it"
    for number in unwritten.values():
        yield module.main, f"it never writes the block of output {number}"


RULES = {
    "whole tiles": _partial_copies,
    "aligned index": _unaligned_indices,
    "stride": _odd_strides,
    "32 bits": _narrow_arithmetic,
    "write first": _unwritten_outputs,
}
