"""What is kept of each operation: enough to count its work on any chip."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jax_kernels.model.graph import Node, Value

Shape = tuple[int, ...]

_DETAILS = ("axes", "axis", "dimension", "permutation", "dimension_numbers", "slice_sizes", "broadcast_dimensions")
_MIXING = ("get", "swap", "dot_general", "roll", "rev", "gather", "sort", "cumsum", "cummax", "cummin")


class Operation(NamedTuple):
    name: str
    shape: Shape  # of the result, or of what is stored, with 1 on each axis along which it only repeats
    dtype: str
    operands: tuple[tuple[Shape, str], ...] = ()  # the arrays among them, likewise
    detail: Any = None  # such as the axes that it works along
    is_precise: bool = False  # a product that asks for float32's precision


def _dtype(value: Value) -> str:
    return value.aval.dtype.name if isinstance(getattr(value.aval, "dtype", None), np.dtype) else "int32"


class Describer:
    """Takes nodes in their order. One register serves all the repeats of a broadcast, and of what is made from it."""

    def __init__(self) -> None:
        self._distinct: dict[Value, Shape] = {}

    def describe(self, node: Node) -> Operation:
        if not node.outputs and node.name != "addupdate":
            return Operation(node.name, (), "int32")
        result = node.inputs[1] if node.name in ("swap", "addupdate") else node.outputs[0]
        arrays = [x for x in node.inputs if x.shape and not x.is_ref]
        if not result.shape and not arrays:
            return Operation(node.name, (), _dtype(result))
        own = [self._distinct.get(x, x.shape) for x in arrays]
        shape = self._shape(node, result, arrays, own)
        if result.maker is node:
            self._distinct[result] = shape
        is_whole = node.name in ("dot_general", "gather") or node.name.startswith(("reduce", "scatter"))
        operands = tuple((x.shape if is_whole else its, _dtype(x)) for x, its in zip(arrays, own, strict=True))
        details = [node.params[name] for name in _DETAILS if name in node.params]
        detail = details[-1] if details and not node.name.startswith("scatter") else None
        return Operation(
            node.name, shape, _dtype(result), operands, detail, "HIGHEST" in str(node.params.get("precision"))
        )

    def _shape(self, node: Node, result: Value, arrays: list[Value], own: list[Shape]) -> Shape:
        axes = range(len(result.shape))
        if node.name == "iota":
            return tuple(result.shape[axis] if axis == node.params["dimension"] else 1 for axis in axes)
        if node.name == "broadcast_in_dim":
            sizes = dict(zip(node.params["broadcast_dimensions"], own[0] if own else (), strict=True))
            return tuple(sizes.get(axis, 1) for axis in axes)
        if node.name == "transpose":
            return tuple(own[0][axis] for axis in node.params["permutation"])
        if node.name in ("tile", "repeat") and len(own[0]) == len(axes):
            return own[0]
        is_elementwise = arrays and node.name not in _MIXING and all(len(x.shape) == len(axes) for x in arrays)
        if is_elementwise and all(n in (1, m) for x in arrays for n, m in zip(x.shape, result.shape, strict=True)):
            return result.shape if node.name == "concatenate" else tuple(map(max, zip(*own, strict=True)))
        return result.shape
