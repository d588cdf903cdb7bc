"""A kernel's scalar operations, and its loads and stores of scalars, on Python's numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_kernels.model import graph
from jax_kernels.model.control import Action
from jax_kernels.model.graph import Node, Value, Window


def _int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _divide(a: int, b: int) -> int:
    """Towards zero."""
    return -1 if b == 0 else a // b if (a < 0) == (b < 0) else -(-a // b)


_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "neg", "abs", "xor", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "mul": lambda a, b: _int32(a * b),
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "min": min,
    "max": max,
    "clamp": lambda low, a, high: min(max(a, low), high),
    "sign": lambda a: (a > 0) - (a < 0),
    "select_n": lambda which, *cases: cases[which],
    "shift_left": lambda a, b: _int32(a << b % 32),
    "shift_right_arithmetic": lambda a, b: a >> b % 32,
    "shift_right_logical": lambda a, b: _int32(a % 2**32 >> b % 32),
}


def action(node: Node) -> Action:
    """Gives the node's result its value. That of a vector is never known."""
    if node.name in ("get", "swap", "addupdate"):
        return _load(node) if node.name == "get" else _store(node)
    inputs, output = node.inputs, node.outputs[0]
    if any(x.shape for x in (*inputs, *node.outputs)) or not inputs or node.eqn.effects:
        return lambda: None
    function = _function(node)
    if len(inputs) == 2:  # most are, and this way is twice as fast
        left, right = inputs

        def of_two() -> None:
            a, b = left.now, right.now
            output.now = None if a is None or b is None else function(a, b)

        return of_two

    def of_any() -> None:
        held = [x.now for x in inputs]
        output.now = None if None in held else function(*held)

    return of_any


def _function(node: Node) -> Callable[..., Any]:
    """The grid's coordinates have no type, and are int32."""
    dtypes = [np.dtype(np.int32) if x.aval is None else x.aval.dtype for x in node.inputs]
    if all(dtype.kind in "bi" for dtype in dtypes):
        if node.name in _OF_INTEGERS:
            return _OF_INTEGERS[node.name]
        if node.name == "convert_element_type" and node.params["new_dtype"] == np.int32:
            return int

    @functools.cache
    def by_jax(*numbers: Any) -> Any:
        arrays = [np.asarray(number).astype(dtype) for number, dtype in zip(numbers, dtypes, strict=True)]
        return node.eqn.primitive.bind(*arrays, **node.params).item()

    return by_jax


def _now(index: Any) -> Any:
    return index.now if isinstance(index, Value) else index


def array_of(window: Window) -> np.ndarray | None:
    """A view of what the window holds now, if that is known."""
    array = window.ref.now
    for transform in window.transforms:
        if array is None or not hasattr(transform, "indices"):
            return None
        places: list[Any] = []
        for index, length in zip(transform.indices, array.shape, strict=True):
            start = _now(getattr(index, "start", index))
            if start is None or not length:
                return None
            if hasattr(index, "start"):
                places.append(slice(start, start + _now(index.size) * index.stride, index.stride))
            else:  # a kernel may read past a table's end, and not use what it gets
                places.append(start if 0 <= start < length else 0)
        array = array[(*places, ...)]
    return array  # type: ignore[no-any-return]


def _load(node: Node) -> Action:
    (window,), (output,) = graph.windows(node), node.outputs

    def load() -> None:
        held = None if output.shape else array_of(window)
        output.now = None if held is None else held.item()

    return load


def _store(node: Node) -> Action:
    (window,), stored = graph.windows(node), node.inputs[1]

    def store() -> None:
        held = array_of(window)
        if held is None or stored.now is None:
            window.ref.now = None
        else:
            held[...] = np.asarray(stored.now + (held if node.name == "addupdate" else 0)).astype(held.dtype)

    return store
