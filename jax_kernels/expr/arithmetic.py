"""Operations on typed values that give torch's answer, or raise `Unsupported`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_kernels.expr import floats, integers, nodes, special
from jax_kernels.expr.integers import LIMB
from jax_kernels.expr.nodes import Expr, within
from jax_kernels.expr.typed import (
    BOOL,
    COMPARISONS,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT64,
    Typed,
    Unsupported,
    of,
)

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
# Their slope is infinite somewhere.
_STEEP = ("sqrt", "pow", "div", "log", "log2", "log10", "log1p", "asin", "acos", "acosh", "atanh", "erfinv", "ndtri")
_APPROXIMATE = ("exp", "log", "log2", "log10", "log1p", "pow", "tanh", *special.FUNCTIONS)  # in float64


def constant(value: Any, dtype: np.dtype[Any]) -> Typed:
    if dtype == BOOL:
        return Typed(BOOL, (nodes.constant(bool(value)),), bool(value))
    return floats.constant(float(value), dtype) if dtype in FLOATS else integers.constant(int(value), dtype)


def take(table: Hashable, indices: Sequence[Expr], dtype: np.dtype[Any]) -> Typed:
    """An element of a table. One of 64 bits has its limbs on one more axis, the first."""
    if dtype in (INT64, FLOAT64):
        limbs = tuple(Expr("take", (nodes.constant(place), *indices), table) for place in range(3))
        if dtype == FLOAT64:
            return Typed(dtype, limbs)
        return integers.wide([within(limb, -LIMB // 2, LIMB // 2) for limb in limbs], is_canonical=True)
    element = Expr("take", tuple(indices), table)
    if dtype not in FLOATS:
        element = within(element, *((False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)))
    return Typed(dtype, (element,))


def learned(element: Typed) -> Typed:
    """An element of a table that needs a gradient. That of a float64 is the gradient of its first limb."""
    return Typed(element.dtype, (Expr("learned", (element.expr,)), *element.limbs[1:]))


def where(condition: Typed, left: Typed, right: Typed) -> Typed:
    if left.number is not None and left.limbs == right.limbs:
        return left
    return (floats if left.dtype in FLOATS else integers).where(condition.expr, left, right)


def select(index: Expr, choices: Sequence[Typed], first: int = 0) -> Typed:
    """`choices[index - first]`, clamped, by bisection."""
    half = len(choices) // 2
    if not half:
        return choices[0]
    lower, upper = select(index, choices[:half], first), select(index, choices[half:], first + half)
    return where(of(BOOL, "lt", index, first + half), lower, upper)


@dataclass
class Arithmetic:
    """Works out one element of one torch call. Integers are always exact, and floats as these fields say."""

    beyond: Callable[[np.dtype[Any]], Sequence[int]]  # for `floats.to_integer`
    is_exact: bool = False  # floats must have torch's bits, unless they come of the score
    is_at_edge: bool = False  # even the last one, in float64 too
    is_replayable: bool = False  # torch can take the call over, which is cheaper than the precise functions
    _roundings: int = 0

    def __call__(self, op: str, *operands: Any) -> Typed:
        """An operation of `nodes.OPERATIONS`, on values of one dtype and Python numbers."""
        dtype = next(x.dtype for x in operands if isinstance(x, Typed))
        args = [x if isinstance(x, Typed) else constant(x, dtype) for x in operands]
        if dtype == BOOL:
            return of(BOOL, _ON_BOOLS.get(op, op), *(arg.expr for arg in args))
        if dtype not in FLOATS:
            return integers.compute(op, *args)
        args = list(floats.balanced(*args)) if op == "mul" else args
        plain = of(BOOL if op in COMPARISONS else dtype, op, *(arg.expr for arg in args))
        result = self._exactly(op, args, plain) if self.is_exact else plain
        if dtype == FLOAT32 and op not in COMPARISONS and result.expr is not plain.expr:  # its slope is not the op's
            result = floats.with_slope(result, plain.expr)
        causes = [arg.expr for arg in args if arg.expr.has_slope]
        # As in `s.relu().sqrt()`. What belongs to one token is differentiated in reverse, and needs no such care.
        if op in _STEEP and args[-1 if op == "div" else 0].expr.has_slope and plain.expr.is_pairwise:
            return Typed(dtype, (Expr("flat_with", (result.expr, *causes)), *result.limbs[1:]))
        return result

    def _exactly(self, op: str, args: list[Typed], plain: Typed) -> Typed:
        dtype = args[0].dtype
        if op in special.FUNCTIONS and not (dtype == FLOAT64 and self.is_at_edge):  # they have no precise form
            return plain
        if dtype == FLOAT64 and not self.is_replayable and not (self.is_at_edge and op in _APPROXIMATE):
            return floats.in_float64(op, *args)
        if dtype != FLOAT32:
            raise Unsupported(f"{op} in {dtype}" + ", exact to the last bit," * self.is_at_edge)
        is_scaling = op == "div" and args[1].number and abs(math.frexp(args[1].number)[0]) == 0.5
        if "score" in plain.reads or op in (*floats.SELECTIONS, "floor") or is_scaling:
            return plain
        if op in COMPARISONS:
            return floats.compared(op, *args)
        self._roundings += 1
        if self.is_replayable and (self._roundings > 1 or op not in ("add", "sub", "mul")):
            raise Unsupported(op)
        if op in ("add", "sub", "mul"):
            return of(dtype, "kept", plain.expr)
        return plain if op in ("floordiv", "mod") else of(dtype, f"rounded_{op}", *plain.expr.args)

    def fold(self, op: str, items: Sequence[Typed]) -> Typed:
        """Reduces as a balanced tree, which takes three items in their order."""
        half = (len(items) + 1) // 2
        return self(op, self.fold(op, items[:half]), self.fold(op, items[half:])) if len(items) > 1 else items[0]

    def cast(self, x: Typed, dtype: np.dtype[Any]) -> Typed:
        if x.dtype == dtype:
            return x
        if self.is_exact and self.is_replayable:  # a float may be past int32, and limbs round more than once
            is_costly = (x.dtype in FLOATS and dtype == INT64) or (x.span and dtype == FLOAT32)
            if is_costly or dtype in (*HALVES, FLOAT64):
                raise Unsupported(f"{dtype}")
        if x.number is not None and (x.dtype == BOOL or dtype in FLOATS):
            return constant(x.number, dtype)
        if dtype == BOOL:
            return self("ne", self.cast(x, FLOAT32) if x.dtype in HALVES else x, 0)
        if dtype in HALVES:
            return floats.to_16_bits(self.cast(x, FLOAT32).expr, dtype)
        if x.dtype == BOOL:
            return of(dtype, "to_float" if dtype in FLOATS else "to_int", x.expr)
        if x.dtype in FLOATS:
            return Typed(dtype, (x.expr,)) if dtype in FLOATS else floats.to_integer(x, dtype, self.beyond(dtype))
        return floats.from_integer(x, dtype, self.is_exact) if dtype in FLOATS else integers.cast(x, dtype)
