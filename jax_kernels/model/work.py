"""How much work a stretch of code gives each unit of a chip. These are counts: no rate enters them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import ceil_div
from jax_kernels.model.copies import LANES, SUBLANES
from jax_kernels.model.operations import Operation, Shape
from jax_kernels.target import Chip


class Work(NamedTuple):
    """A register holds 8 rows of 128 words. Each field is a number, or an array of them."""

    passes: Any = 0  # of 8 rows through one matrix unit
    weights: Any = 0  # passes that load a matrix unit, 16 rows at a time, beside the others
    vector: Any = 0  # operations on one register
    selects: Any = 0  # those of them that apply a mask
    special: Any = 0  # likewise, of exp, log, reciprocals and their kin
    shuffles: Any = 0  # registers that are transposed, rotated, summed or spread across the lanes
    memory: Any = 0  # registers that are loaded or stored
    scalar: Any = 0
    copies: Any = 0  # that a kernel starts by hand
    lookups: Any = 0  # slices that XLA gathers or scatters, which it does one at a time
    products: Any = 0
    flops: Any = 0


_FREE = (
    "reshape", "squeeze", "slice", "concatenate", "stack", "split", "tile", "repeat", "bitcast", "copy", "iota",
    "bitcast_convert_type", "stop_gradient", "pad", "dynamic_slice", "dynamic_update_slice",
)  # fmt: skip
# name: (vector operations, special ones)
_COMPOSITE = {
    **dict.fromkeys(("exp2", "tanh", "rsqrt", "reciprocal"), (0, 1)),
    **dict.fromkeys(("exp", "log", "div", "sqrt"), (1, 1)),
    **dict.fromkeys(("logistic", "pow", "log1p", "expm1"), (3, 2)),
    **dict.fromkeys(("sin", "cos", "tan", "erf", "atan2", "rem"), (20, 0)),
    "clamp": (2, 0),
}
_OF_INTEGERS = {"div": (20, 0), "rem": (20, 0), "mul": (4, 0)}  # the vector unit has none of these


def _itemsize(dtype: str) -> int:
    return 4 if dtype == "bool" else int(jnp.dtype(dtype).itemsize)


def _registers(shape: Shape, itemsize: int = 4) -> int:
    *leading, rows, lanes = (1, 1, *shape)
    return int(math.prod(leading) * ceil_div(rows, SUBLANES * max(4 // itemsize, 1)) * ceil_div(lanes, LANES))


def _product(operation: Operation, chip: Chip) -> Work:
    """The right operand stays in the unit, a tile at a time, while the rows of the left one stream through."""
    (left, left_type), (right, right_type) = operation.operands
    (summed, _), (batched, _) = operation.detail
    batch, depth = (math.prod(left[axis] for axis in axes) for axes in (batched, summed))
    rows, columns = (math.prod(shape) // max(batch * depth, 1) for shape in (left, right))
    if rows == columns == 1:  # the compiler multiplies and sums instead
        return Work(vector=2 * _registers(left))
    width = chip.mxu_width
    tiles: float = batch * ceil_div(depth, width) * ceil_div(columns, width)
    if 2 * max(depth, columns) <= width:  # two such tiles share the unit
        tiles /= 2
    tiles *= 6 if operation.is_precise and "float32" in (left_type, right_type) else 1
    is_turned = left and summed == (len(batched),) and len(left) > len(batched) + 1
    return Work(
        passes=tiles * ceil_div(rows, SUBLANES),
        weights=tiles * width / 16,
        vector=(ceil_div(depth, width) - 1) * _registers(operation.shape),
        shuffles=_registers(left, _itemsize(left_type)) if is_turned else 0,
        products=1,
        flops=2 * batch * rows * depth * columns,
    )


def _reduction(operation: Operation, registers: int) -> Work:
    """Registers are combined first. Then those that remain are summed along the lanes, or along their 8 rows."""
    shape = operation.operands[0][0]
    axes = operation.detail if isinstance(operation.detail, tuple) else ()
    left = _registers(tuple(1 if axis in axes else size for axis, size in enumerate(shape)))
    if len(shape) - 1 in axes:
        return Work(vector=max(registers - left, 0), shuffles=left)
    return Work(vector=max(registers - left, 0) + 6 * left * (len(shape) - 2 in axes))


def of_operation(operation: Operation, chip: Chip) -> Work:
    name, shape, dtype, operands, detail, _ = operation
    if name == "dma_start":
        return Work(copies=1)
    if not shape and not operands:
        return Work(scalar=1)
    if name == "dot_general":
        return _product(operation, chip)
    if name in ("get", "swap", "addupdate"):
        moved = _registers(shape, _itemsize(dtype))
        return Work(vector=moved, memory=2 * moved) if name == "addupdate" else Work(memory=moved)
    widest = max(_itemsize(x) for x in (dtype, *(x for _, x in operands)))
    itemsize = widest if chip.mxu_width > LANES else 4  # the older chips compute in 32 bits only
    own = _registers(shape, itemsize)
    given = _registers(operands[0][0], itemsize) if operands else 0
    if name in _FREE or name.startswith("prng_seed"):
        return Work()
    if name == "broadcast_in_dim":
        is_column = bool(operands) and shape[-1] == 1 and math.prod(shape) > 1
        return Work(shuffles=own * is_column)
    if name in ("transpose", "roll", "rev"):
        stays = name == "transpose" and detail[-1] == len(shape) - 1
        return Work(shuffles=0 if stays else _registers(shape, _itemsize(dtype)))
    if name == "convert_element_type":  # one operation packs or unpacks one register of the result
        return Work(vector=_registers(shape, _itemsize(dtype)))
    if name.startswith(("reduce", "arg")):
        return _reduction(operation, given)
    if name == "gather":
        return Work(lookups=math.prod(shape) / max(math.prod(detail), 1))
    if name.startswith("scatter"):  # each place is read and written
        return Work(lookups=2 * math.prod(operands[1][0][:-1]) if len(operands) > 1 else 2)
    if name in ("sort", "top_k") or name.startswith("cum"):
        depth = math.ceil(math.log2(max(operands[0][0][-1 if detail is None else detail], 2)))
        if name.startswith("cum"):
            return Work(vector=given * depth, shuffles=given * depth)
        rounds = given * depth * (depth + 1) / 2  # of a bitonic network
        return Work(vector=rounds * (1 + len(operands)), shuffles=rounds * len(operands))
    is_integer = dtype.startswith(("int", "uint"))
    vector, special = (_OF_INTEGERS if is_integer else _COMPOSITE).get(name, (1, 0))
    return Work(vector=vector * own, special=special * own, selects=own * (name == "select_n"))


def of_code(code: Iterable[tuple[Operation, int]], chip: Chip) -> Work:
    return Work(*sum((np.multiply(of_operation(x, chip), count) for x, count in code), np.zeros(len(Work()))))


def packed(operation: Operation) -> Operation:
    """Outside a kernel, XLA chooses the layouts, so registers are full and a sum goes along whichever axis suits."""
    if operation.name.startswith(("dot", "gather", "scatter", "sort", "top_k", "cum")) or not operation.operands:
        return operation
    if operation.name in ("transpose", "broadcast_in_dim", *_FREE):
        return operation._replace(name="copy")
    size = max(map(math.prod, (operation.shape, *(shape for shape, _ in operation.operands))))
    name = "add" if operation.name.startswith(("reduce", "arg")) else operation.name
    return Operation(name, (ceil_div(size, LANES), LANES), operation.dtype)
