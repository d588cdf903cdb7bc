"""Tensors of typed values: a short one as a NumPy array, and one of any size as a function of its indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_kernels.expr import arithmetic
from jax_kernels.expr.nodes import Expr, constant
from jax_kernels.expr.typed import Typed, Unsupported
from torch_bsattn._mask.flex.script import SHORT

Element = Callable[[Sequence[Expr]], Typed]


class Indexed(NamedTuple):
    element: Element
    shape: tuple[int, ...]

    def at(self, indices: Sequence[Expr | None]) -> Indexed:
        """With the axes that have an index taken out."""
        indices = [*indices, *[None] * (len(self.shape) - len(indices))]

        def element(others: Sequence[Expr]) -> Typed:
            rest = iter(others)
            return self.element([next(rest) if index is None else index for index in indices])

        return Indexed(element, tuple(size for size, index in zip(self.shape, indices, strict=True) if index is None))

    def spelled_out(self) -> np.ndarray:
        if math.prod(self.shape) > SHORT:
            raise Unsupported(f"an axis of over {SHORT} elements")
        values = [self.element(list(map(constant, place))) for place in np.ndindex(*self.shape)]
        return np.array(values, dtype=object).reshape(self.shape)


def each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    with np.errstate(all="ignore"):  # NumPy would report the flags that work on infinite bounds leaves set
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def selected(element: Element, indices: Sequence[Expr], shape: Sequence[int], axes: Sequence[int]) -> Typed:
    """`element(indices)`, from calls in which `axes` have constant indices."""
    if not axes:
        return element(indices)
    axis = axes[0]
    fixed = ([*indices[:axis], constant(number), *indices[axis + 1 :]] for number in range(shape[axis]))
    return arithmetic.select(indices[axis], [selected(element, choice, shape, axes[1:]) for choice in fixed])


def indexed(array: np.ndarray) -> Indexed:
    def known(fixed: Sequence[Expr]) -> Typed:
        return array[tuple(min(max(index.value, 0), size - 1) for index, size in zip(fixed, array.shape, strict=True))]

    def element(indices: Sequence[Expr]) -> Typed:
        return selected(known, indices, array.shape, [axis for axis, index in enumerate(indices) if index.op != "int"])

    return Indexed(element, array.shape)
