"""The one range analysis: bounds on an operation's result from bounds on its arguments.

The planner asks it of each tile, and the front end of a whole call. Integers are int32, and where one may wrap it gets
the whole range. Arrays of Python's ints, which never wrap, serve for the values that take several limbs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.expr.nodes import CONSTANTS, OPERATIONS, Expr

_INT = np.iinfo(np.int32)
_INEXACT = ("sqrt", "exp", "log", "log2", "log10", "log1p", "tanh")  # so they are in no mask
_SAFE = np.float32(0.999 * _INT.max)


class Interval(NamedTuple):
    """For booleans, `low` says that all are true and `high` that some may be."""

    low: Array
    high: Array


MAYBE = Interval(np.False_, np.True_)


def _less(xp: Any, a: Interval, b: Interval) -> Interval:
    # Each bound is a comparison that NaN fails, so a NaN gives MAYBE.
    return Interval(OPERATIONS["lt"](xp, a.high, b.low), ~OPERATIONS["ge"](xp, a.low, b.high))


def _at_most(xp: Any, a: Interval, b: Interval) -> Interval:
    return Interval(OPERATIONS["le"](xp, a.high, b.low), ~OPERATIONS["gt"](xp, a.low, b.high))


def _equal(xp: Any, a: Interval, b: Interval) -> Interval:
    below, above = _at_most(xp, a, b), _at_most(xp, b, a)
    return Interval(below.low & above.low, below.high & above.high)


def _not(xp: Any, a: Interval) -> Interval:
    return Interval(~a.high, ~a.low)


def _extremes(xp: Any, op: str, a: Interval, b: Interval) -> Interval:
    if op == "add":
        return Interval(xp.add(a.low, b.low), xp.add(a.high, b.high))
    if op == "sub":
        return Interval(xp.subtract(a.low, b.high), xp.subtract(a.high, b.low))
    w, x, y, z = (OPERATIONS[op](xp, left, right) for left in a for right in b)
    return Interval(xp.minimum(xp.minimum(w, x), xp.minimum(y, z)), xp.maximum(xp.maximum(w, x), xp.maximum(y, z)))


def _only_if(xp: Any, valid: Array, bounds: Interval) -> Interval:
    """`bounds` where they are valid, and no knowledge elsewhere."""
    low, high = (_INT.min, _INT.max) if bounds.low.dtype == np.int32 else (np.nan, np.nan)
    kind = bounds.low.dtype.type
    return Interval(xp.where(valid, bounds.low, kind(low)), xp.where(valid, bounds.high, kind(high)))


def _arithmetic(op: str) -> Callable[..., Interval]:
    def bound(xp: Any, a: Interval, b: Interval) -> Interval:
        exact = _extremes(xp, op, a, b)
        if exact.low.dtype == object:
            return exact
        if exact.low.dtype != np.int32:  # an infinity may hide a NaN between the ends
            return _only_if(xp, xp.isfinite(exact.low) & xp.isfinite(exact.high), exact)
        rough = _extremes(xp, op, *(Interval(*(end.astype(np.float32) for end in x)) for x in (a, b)))
        return _only_if(xp, (rough.low > -_SAFE) & (rough.high < _SAFE), exact)  # else it may have wrapped

    return bound


def _negative(xp: Any, a: Interval) -> Interval:
    zero = a.low.dtype.type(0)
    return _arithmetic("sub")(xp, Interval(zero, zero), a)


def _absolute(xp: Any, a: Interval) -> Interval:
    flipped = _negative(xp, a)
    low = xp.maximum(xp.maximum(a.low, flipped.low), a.low.dtype.type(0))
    bounds = Interval(low, xp.maximum(a.high, flipped.high))
    return _only_if(xp, a.low > _INT.min, bounds) if low.dtype == np.int32 else bounds  # that one stays negative


def _quotient(op: str) -> Callable[..., Interval]:
    def bound(xp: Any, a: Interval, b: Interval) -> Interval:
        corners = _extremes(xp, op, a, b)
        if a.low.dtype != np.int32:
            return _only_if(xp, b.low > 0, corners)
        size, has_one_sign = _absolute(xp, a).high, (b.low > 0) | (b.high < 0)
        bounds = Interval(xp.where(has_one_sign, corners.low, -size), xp.where(has_one_sign, corners.high, size))
        return _only_if(xp, (b.low > 0) | (a.low > _INT.min), bounds)

    return bound


def _remainder(xp: Any, a: Interval, b: Interval) -> Interval | None:
    if a.low.dtype != np.int32:
        return None
    turns = _extremes(xp, "floordiv", a, b)
    unbroken = (b.low > 0) & (b.low == b.high) & (turns.low == turns.high)
    low, high = (OPERATIONS["mod"](xp, end, b.low) for end in a)
    least, most = xp.minimum(b.low, np.int32(-1)) + 1, xp.maximum(b.high, np.int32(1)) - 1
    return Interval(xp.where(unbroken, low, least), xp.where(unbroken, high, most))


def _shift_left(xp: Any, a: Interval, b: Interval) -> Interval:
    factor = Interval(*(xp.left_shift(np.int32(1), end & 31) for end in b))
    return _only_if(xp, (b.low >= 0) & (b.high < 31), _arithmetic("mul")(xp, a, factor))


def _shift_right(xp: Any, a: Interval, b: Interval) -> Interval:
    return _only_if(xp, (b.low >= 0) & (b.high < 32), _extremes(xp, "shr", a, b))


def _where(xp: Any, condition: Interval, a: Interval, b: Interval) -> Interval:
    def choose(left: Array, right: Array, either: Array) -> Array:
        return xp.where(condition.low, left, xp.where(condition.high, either, right))

    return Interval(choose(a.low, b.low, xp.minimum(a.low, b.low)), choose(a.high, b.high, xp.maximum(a.high, b.high)))


def _rising(op: str) -> Callable[..., Interval]:
    return lambda xp, *args: Interval(*(OPERATIONS[op](xp, *ends) for ends in zip(*args, strict=True)))


def _bitwise(op: str, on_bools: Callable[..., Interval]) -> Callable[..., Interval]:
    def bound(xp: Any, a: Interval, b: Interval) -> Interval:
        if a.low.dtype == np.bool_:
            return on_bools(xp, a, b)
        ones = xp.maximum(xp.maximum(a.high, ~a.low), xp.maximum(b.high, ~b.low))
        for count in (1, 2, 4, 8, 16):  # every bit that either may use
            ones = ones | ones >> count
        if op != "and":
            return Interval(xp.where((a.low >= 0) & (b.low >= 0), np.int32(0), ~ones), ones)
        high = xp.minimum(*(xp.where(x.low >= 0, x.high, ones) for x in (a, b)))
        return Interval(xp.where((a.low >= 0) | (b.low >= 0), np.int32(0), ~ones), high)

    return bound


def _to_int(xp: Any, a: Interval) -> Interval:
    cast = _rising("to_int")(xp, a)
    return _only_if(xp, (a.low > -_SAFE) & (a.high < _SAFE), cast) if a.low.dtype == np.float32 else cast


def _at_most_of_size(size: float) -> Callable[..., Interval]:
    def bound(xp: Any, *args: Interval) -> Interval:
        is_finite = functools.reduce(xp.logical_and, [xp.isfinite(end) for arg in args for end in arg])
        return _only_if(xp, is_finite, Interval(np.float32(-size), np.float32(size)))

    return bound


def _unequal(xp: Any, a: Interval, b: Interval) -> Interval:
    return _not(xp, _equal(xp, a, b))


_TESTS: dict[str, Callable[..., Interval]] = {
    "lt": _less,
    "le": _at_most,
    "gt": lambda xp, a, b: _less(xp, b, a),
    "ge": lambda xp, a, b: _at_most(xp, b, a),
    "eq": _equal,
    "ne": _unequal,
}
_RULES: dict[str, Callable[..., Interval | None]] = {
    **_TESTS,
    **{op: _arithmetic(op) for op in ("add", "sub", "mul")},
    **{op: _quotient(op) for op in ("div", "floordiv")},
    **{op: _rising(op) for op in ("min", "max", "floor", "to_float", "kept")},
    **{op: _rising(op) for op in _INEXACT},
    **{op: _bitwise(op, _rising(op)) for op in ("and", "or")},
    **dict.fromkeys(("sin", "cos", "erf"), _at_most_of_size(1)),
    "atan2": _at_most_of_size(np.pi),
    "xor": _bitwise("xor", _unequal),
    "shl": _shift_left,
    "not": _not,
    "neg": _negative,
    "abs": _absolute,
    "mod": _remainder,
    "shr": _shift_right,
    "where": _where,
    "to_int": _to_int,
}


def is_exact(expr: Expr) -> bool:
    """Whether its bounds are sure to the last bit, and NumPy gives the values that a device does."""
    exact = _RULES.keys() - {*_INEXACT, "sin", "cos", "erf", "atan2", "kept"} | {"within", "quick"}
    return all(node.op in exact or node.op not in OPERATIONS for node in expr.walk())


def bound(xp: Any, op: str, *args: Interval | None) -> Interval | None:
    """Bounds on the result, or None for a number of which nothing is known. A boolean always has bounds."""
    if op == "within":
        x, low, high = (args[0] or Interval(args[1].low, args[2].high), *args[1:])  # type: ignore[union-attr]
        return Interval(xp.maximum(x.low, low.low), xp.minimum(x.high, high.high))  # type: ignore[union-attr]
    if op in ("limb0", "learned", "with_slope", "flat_with", "narrowed"):  # to within a rounding
        return args[0]
    if op == "quick":
        return args[1]
    if op == "is_negative":
        return MAYBE
    op, args = (op[len("float64_") :], args[::3]) if op.startswith("float64_") else (op.removeprefix("rounded_"), args)
    if any(arg is None for arg in args):
        return MAYBE if op in _TESTS else None
    with np.errstate(all="ignore"):
        return _RULES[op](xp, *args) if op in _RULES else None


def over(
    expr: Expr, leaf: Callable[[Expr], Interval | None], known: MutableMapping[Expr, Interval | None]
) -> Interval | None:
    """Bounds on a whole expression, on the host. `leaf` bounds each argument and take; `known` keeps the results."""
    if expr not in known:
        if expr.op in CONSTANTS:
            known[expr] = Interval(*[CONSTANTS[expr.op](expr.value)] * 2)
        elif expr.op in OPERATIONS:
            known[expr] = bound(np, expr.op, *(over(arg, leaf, known) for arg in expr.args))
        else:
            known[expr] = leaf(expr)
    return known[expr]


_promised: MutableMapping[Expr, Interval | None] = weakref.WeakKeyDictionary()


def promised(expr: Expr) -> Interval | None:
    """The bounds that follow from its constants and its "within" nodes alone."""
    return over(expr, lambda _: None, _promised)
