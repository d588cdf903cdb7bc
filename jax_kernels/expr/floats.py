"""Floats with torch's bits: float64 in three limbs, the rounding of 16 bits, denormals, and casts to integers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_kernels.expr import integers, nodes, precise, ranges
from jax_kernels.expr.integers import LIMB
from jax_kernels.expr.nodes import Expr, within
from jax_kernels.expr.precise import MAGNIFIED
from jax_kernels.expr.typed import BOOL, COMPARISONS, FLOAT32, FLOAT64, INT32, INT64, Typed, Unsupported, node, of

SELECTIONS = ("neg", "abs", "min", "max", "where")  # these never round

_TINY = float(np.finfo(np.float32).tiny)
_ZERO = nodes.constant(0.0)


def constant(value: float, dtype: np.dtype[Any]) -> Typed:
    if dtype == FLOAT64:
        return Typed(dtype, tuple(nodes.constant(float(limb)) for limb in precise.limbs_of(value)), value)
    with np.errstate(over="ignore"):
        value = float(np.float32(value).astype(dtype))
    return Typed(dtype, (nodes.constant(value),), value)


def with_slope(value: Typed, carrier: Expr = _ZERO) -> Typed:
    """`value`, with the gradient of `carrier`; by default, with none."""
    if not value.expr.has_slope:
        return value
    return Typed(value.dtype, (node("with_slope", value.expr, carrier), *value.limbs[1:]))


def to_16_bits(x: Expr, dtype: np.dtype[Any]) -> Typed:
    info = jnp.finfo(dtype)
    return with_slope(of(dtype, "narrowed", x, *map(float, (info.eps, info.tiny, info.max))), x)


def where(condition: Expr, left: Typed, right: Typed) -> Typed:
    count = max(len(left.limbs), len(right.limbs))
    pairs = list(zip(_three(left), _three(right), strict=True))[:count]
    return Typed(left.dtype, tuple(a if a is b else node("where", condition, a, b) for a, b in pairs))


def _three(x: Typed) -> tuple[Expr, ...]:
    return (*x.limbs, _ZERO, _ZERO)[:3]


def in_float64(op: str, *args: Typed) -> Typed:
    x, plain = args[0], node(op, *(arg.expr for arg in args))
    if op in COMPARISONS:
        *higher, last = zip(*map(_three, args), strict=True)
        result = node(op, *last)
        for pair in reversed(higher):
            result = node("where", node("eq", *pair), result, node(op, *pair))
        return Typed(BOOL, (result,))
    if op == "neg":
        return Typed(FLOAT64, tuple(node("neg", limb) for limb in x.limbs))
    if op == "abs":
        return where(node("lt", x.expr, 0.0), in_float64("neg", x), x)
    if op in ("min", "max"):
        return Typed(FLOAT64, (plain, *where(in_float64("lt" if op == "min" else "gt", *args).expr, *args).limbs[1:]))
    limbs = node(f"float64_{op}", *(limb for arg in args for limb in _three(arg)))
    return with_slope(Typed(FLOAT64, tuple(node(f"limb{place}", limbs) for place in range(3))), plain)


def from_integer(x: Typed, dtype: np.dtype[Any], is_exact: bool) -> Typed:
    limbs = integers.wrapped(x).limbs
    if dtype != FLOAT64 or not is_exact or integers.size(x) <= 1 << 24:
        parts = [node("to_float", limb) for limb in reversed(limbs)]
        return Typed(
            dtype, (functools.reduce(lambda high, low: node("add", node("mul", high, 1.0 * LIMB), low), parts),)
        )
    terms = []
    for place, limb in enumerate(limbs):
        for piece in [limb] if integers.size(limb) <= 1 << 24 else [node("and", limb, 255), node("and", limb, -256)]:
            terms.append(of(FLOAT64, "mul", node("to_float", piece), float(LIMB**place)))
    return functools.reduce(functools.partial(in_float64, "add"), terms)


def to_integer(x: Typed, dtype: np.dtype[Any], beyond: Sequence[int]) -> Typed:
    """`beyond` is what torch makes of a float under the dtype's range, of one over it, and of NaN."""
    whole, is_negative, info = x, node("lt", x.expr, 0.0), np.iinfo(dtype)
    if len(x.limbs) > 1:  # each limb of a whole number is whole
        whole = in_float64("floor", in_float64("abs", x))
        whole = where(is_negative, in_float64("neg", whole), whole)
    if (bounds := ranges.promised(x.expr)) is not None:
        slack = max(abs(float(end)) for end in bounds) / 16 + len(x.limbs) - 1  # for roundings that ranges ignore
        low, high = float(bounds.low) - slack, float(bounds.high) + slack
        if max(info.min - 0.5, -(2**30)) <= low <= high <= min(info.max, 2**30):
            total = functools.reduce(functools.partial(node, "add"), [node("to_int", limb) for limb in whole.limbs])
            return Typed(dtype, (within(total, int(low), int(high)),))
    if dtype not in (INT32, INT64):
        raise Unsupported(f"a cast to {dtype}")
    if dtype == INT32 and len(x.limbs) == 1:
        inside = Typed(dtype, (within(node("to_int", x.expr), *integers.WHOLE_RANGE),))
    else:
        inside = functools.reduce(functools.partial(integers.compute, "add"), map(_as_int64, whole.limbs))
        inside = inside if dtype == INT64 else integers.cast(inside, dtype)
    below, above, neither = (integers.constant(end, dtype) for end in beyond)
    outside = integers.where(is_negative, below, integers.where(node("gt", x.expr, 0.0), above, neither))
    return integers.where(node("lt", node("abs", x.expr), -float(info.min)), inside, outside)


def _as_int64(x: Expr) -> Typed:
    limbs = []
    for place in (2, 1, 0):
        limbs.append(within(node("to_int", node("mul", x, float(LIMB**-place))), -LIMB, LIMB))
        x = node("sub", x, node("mul", node("to_float", limbs[-1]), float(LIMB**place)))
    return integers.wide(limbs[::-1])


def compared(op: str, left: Typed, right: Typed) -> Typed:
    """A device takes a denormal for 0, so where both sides are that small they are compared magnified."""
    plain, sides = node(op, left.expr, right.expr), (left, right)
    if min(_least(side.expr) for side in sides) >= _TINY or any(abs(side.number or 0) >= _TINY for side in sides):
        return Typed(BOOL, (plain,))
    large = [_magnified(side.expr) for side in sides]
    are_small = node("and", *(node("lt", node("abs", side), 2.0**-60) for side in large))
    return of(BOOL, "where", are_small, node(op, *large), plain)


def balanced(left: Typed, right: Typed) -> tuple[Typed, Typed]:
    """Factors of the same product. A huge constant would bring a denormal back into sight, had it not become 0."""
    for x, factor in ((left, right), (right, left)):
        is_huge = x.dtype == FLOAT32 and abs(factor.number or 0) >= MAGNIFIED
        if is_huge and _plain(x.expr).op in ("take", "mul", "kept") and _least(x.expr) < _TINY:
            large = Typed(FLOAT32, (_magnified(x.expr),))
            if "learned" in x.reads:
                large = of(FLOAT32, "with_slope", large.expr, node("mul", x.expr, MAGNIFIED))
            return large, constant(factor.number / MAGNIFIED, FLOAT32)
    return left, right


def _plain(x: Expr) -> Expr:
    """Without the nodes round it that change only its slope, so that the forward and the backward choose alike."""
    return _plain(x.args[0]) if x.op in ("learned", "with_slope", "flat_with") else x


@functools.lru_cache(4096)
def _least(x: Expr) -> float:
    """A size under which it is never, unless it is 0."""
    x = _plain(x)
    if x.op == "float":
        return abs(x.value) or math.inf
    if x.op == "mul":
        factors = list(map(_least, x.args))
        return math.inf if math.inf in factors else math.prod(factors)
    if x.op in ("add", "sub", "kept", *SELECTIONS):
        return min(map(_least, x.args[x.op == "where" :])) / (MAGNIFIED if x.op in ("add", "sub") else 1)
    if x.op == "div":
        return _least(x.args[0]) / abs((x.args[1].op == "float" and x.args[1].value) or 1)
    return _TINY / MAGNIFIED if x.op == "take" else 1.0


@functools.lru_cache(4096)
def _magnified(x: Expr) -> Expr:
    """x * MAGNIFIED, with the factor brought in before anything can underflow."""
    if "score" not in x.reads:
        x = _plain(x)
    if x.op == "float":
        return constant(x.value * MAGNIFIED, FLOAT32).expr
    if x.op in ("mul", "div"):
        first, second = x.args
        is_first = x.op == "div" or _least(first) <= _least(second)
        return node(x.op, _magnified(first), second) if is_first else node(x.op, first, _magnified(second))
    if x.op in ("add", "sub", "kept", *SELECTIONS):
        conditions = int(x.op == "where")
        return node(x.op, *x.args[:conditions], *map(_magnified, x.args[conditions:]))
    return node("magnified", x) if x.op == "take" else node("mul", x, MAGNIFIED)
