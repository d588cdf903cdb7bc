"""Tensors of scalars: a short one as an array, and one of any size as a function of its indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torch_bsattn._mask.flex import terms
from torch_bsattn._mask.flex.program import SHORT
from torch_bsattn._mask.flex.terms import Scalar, Term, Unsupported


@dataclass(frozen=True)
class Indexed:
    """A tensor of any size, of which `indices` has fixed some axes."""

    element: Callable[[Sequence[Term]], Scalar]
    sizes: tuple[int, ...]
    indices: tuple[Term | None, ...]

    @property
    def open_axes(self) -> list[int]:
        return [axis for axis, index in enumerate(self.indices) if index is None]

    def at(self, indices: Sequence[Term | None]) -> Indexed:
        given = iter(indices)
        return replace(self, indices=tuple(next(given) if index is None else index for index in self.indices))


def integer(value: int) -> Any:
    return terms.constant(value, torch.int64)


def array(scalar: Scalar) -> np.ndarray:
    return np.array(scalar, dtype=object)


def each(fn: Callable[..., Scalar], *values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # NumPy would report the flags that work on infinite bounds leaves set
        return np.asarray(np.frompyfunc(fn, len(values), 1)(*values), dtype=object)


def spelled_out(tensor: Indexed) -> np.ndarray:
    shape = [tensor.sizes[axis] for axis in tensor.open_axes]
    if math.prod(shape) > SHORT:
        raise Unsupported(f"an axis of over {SHORT} elements")
    places: list[Any] = [tensor.at(list(map(integer, place))).indices for place in np.ndindex(*shape)]
    return np.array(list(map(tensor.element, places)), dtype=object).reshape(shape)


def selected(
    element: Callable[[Sequence[Term]], Scalar],
    indices: Sequence[Term],
    shape: Sequence[int],
    axes: Sequence[int],
) -> Scalar:
    """`element(indices)`, from calls in which `axes` have constant indices."""
    if not axes:
        return element(indices)
    axis = axes[0]
    fixed = ([*indices[:axis], integer(number), *indices[axis + 1 :]] for number in range(shape[axis]))
    return terms.select(indices[axis], [selected(element, choice, shape, axes[1:]) for choice in fixed])


def select_element(scalars: np.ndarray, indices: Sequence[Term]) -> Scalar:
    def element(fixed: Sequence[Term]) -> Scalar:
        return scalars[tuple(min(max(i.number, 0), n - 1) for i, n in zip(fixed, scalars.shape, strict=True))]

    return selected(element, indices, scalars.shape, [a for a, index in enumerate(indices) if index.number is None])
