"""Tensors of typed values: a short one as a NumPy array, and one of any size as a function of its indices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_kernels.expr import arithmetic
from jax_kernels.expr.integers import narrow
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

    def gathered(self, indices: Sequence[np.ndarray | None]) -> Any:
        """At arrays of indices, as in `table[rows, :, columns]`."""
        axes = [axis for axis, index in enumerate(indices) if index is not None]
        arrays = np.broadcast_arrays(*(index for index in indices if index is not None))
        if not arrays[0].ndim:
            return self.at([None if index is None else index.item() for index in indices])
        if len(axes) == len(self.shape):
            return each(lambda *place: self.element(place), *arrays)
        # The axes of the indices stand in the place of those that they index if these are adjacent, and else first.
        start, count = axes[0] if axes[-1] - axes[0] < len(axes) else 0, arrays[0].ndim
        others = [size for axis, size in enumerate(self.shape) if axis not in axes]

        def element(at: Sequence[Expr]) -> Typed:
            def known(fixed: Sequence[Expr]) -> Typed:
                given = {axis: x[_clamped(fixed, x.shape)] for axis, x in zip(axes, arrays, strict=True)}
                return self.at(list(map(given.get, range(len(self.shape))))).element(
                    [*at[:start], *at[start + count :]]
                )

            return _chosen(known, at[start : start + count], arrays[0].shape)

        return Indexed(element, (*others[:start], *arrays[0].shape, *others[start:]))

    def flattened(self) -> Indexed:
        def element(at: Sequence[Expr]) -> Typed:
            steps = [max(math.prod(self.shape[axis + 1 :]), 1) for axis in range(len(self.shape))]
            whole = [narrow("floordiv", at[0], step) for step in steps]
            return self.element([*whole[:1], *map(narrow, itertools.repeat("mod"), whole[1:], self.shape[1:])])

        return self if len(self.shape) == 1 else Indexed(element, (math.prod(self.shape),))

    def spelled_out(self) -> np.ndarray:
        if math.prod(self.shape) > SHORT:
            raise Unsupported(f"an axis of over {SHORT} elements")
        values = [self.element(list(map(constant, place))) for place in np.ndindex(*self.shape)]
        return np.array(values, dtype=object).reshape(self.shape)


def each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    with np.errstate(all="ignore"):  # NumPy would report the flags that work on infinite bounds leaves set
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def folded(fold: Callable[[Any], Typed], array: np.ndarray, dim: Any) -> np.ndarray:
    """Each row along the axes `dim`, or with none along all, made one value."""
    axes = np.ravel(dim).tolist() if dim not in (None, []) and array.ndim else list(range(array.ndim))
    rows = np.moveaxis(array, axes, range(-len(axes), 0))
    shape = rows.shape[: array.ndim - len(axes)]
    return np.array([fold(row) for row in rows.reshape(math.prod(shape), -1)], dtype=object).reshape(shape)


def selected(element: Element, indices: Sequence[Expr], shape: Sequence[int], axes: Sequence[int]) -> Typed:
    """`element(indices)`, from calls in which `axes` have constant indices."""
    if not axes:
        return element(indices)
    axis = axes[0]
    fixed = ([*indices[:axis], constant(number), *indices[axis + 1 :]] for number in range(shape[axis]))
    return arithmetic.select(indices[axis], [selected(element, choice, shape, axes[1:]) for choice in fixed])


def _clamped(fixed: Sequence[Expr], shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(min(max(index.value, 0), size - 1) for index, size in zip(fixed, shape, strict=True))


def _chosen(known: Element, indices: Sequence[Expr], shape: Sequence[int]) -> Typed:
    """`known` takes only constant indices."""
    return selected(known, indices, shape, [axis for axis, index in enumerate(indices) if index.op != "int"])


def indexed(array: np.ndarray) -> Indexed:
    return Indexed(lambda at: _chosen(lambda fixed: array[_clamped(fixed, array.shape)], at, array.shape), array.shape)
