"""torch's integer arithmetic in int32.

An int64 that may not fit is `limbs[0] + limbs[1] * LIMB + limbs[2] * LIMB**2`. Nothing carries from one limb to the
next until a result needs it, so that the range analysis sees through a difference of two timestamps.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_kernels.expr import nodes, ranges
from jax_kernels.expr.nodes import Expr, within
from jax_kernels.expr.ranges import Interval
from jax_kernels.expr.typed import BOOL, COMPARISONS, INT32, INT64, Typed, Unsupported, node, of

LIMB_BITS = 22
LIMB = 1 << LIMB_BITS
WHOLE_RANGE = (-(2**31), 2**31 - 1)

_INT64_RANGE = (-(2**63), 2**63 - 1)
_TOP = 2**63 // LIMB**2  # the third limb of the least number that wraps
_DIGIT_BITS = LIMB_BITS // 2
_SATURATED = 1 << 28  # `saturated` is exact up to here
_ZERO = nodes.constant(0)
_TOO_WIDE = "int64 arithmetic that may pass 32 bits"


def split(value: Any, shift_right: Callable[[Any, int], Any] = operator.rshift) -> list[Any]:
    """The canonical limbs of an int or a tensor. They are signed, so a small negative number needs only one."""
    limbs = []
    for _ in range(2):
        rest = shift_right(value, LIMB_BITS)
        limb = value - rest * LIMB
        carry = shift_right(limb, LIMB_BITS - 1)
        limbs.append(limb - carry * LIMB)
        value = rest + carry
    return [*limbs, value]


def ends(x: Expr | Typed) -> tuple[int, int]:
    if isinstance(x, Typed):
        return (x.span.low[0], x.span.high[0]) if x.span else ends(x.expr)
    bounds = ranges.promised(x)
    return WHOLE_RANGE if bounds is None else (int(bounds.low), int(bounds.high))


def size(x: Expr | Typed) -> int:
    return max(map(abs, ends(x)))


def wide(limbs: Sequence[Expr], bounds: tuple[int, int] = _INT64_RANGE, is_canonical: bool = False) -> Typed:
    return Typed(INT64, tuple(limbs), None, Interval(*(np.array([end], object) for end in bounds)), is_canonical)


def constant(value: int, dtype: np.dtype[Any]) -> Typed:
    if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise Unsupported(f"{value} as {dtype}")
    if WHOLE_RANGE[0] <= value <= WHOLE_RANGE[1]:
        return Typed(dtype, (nodes.constant(value),), value)
    return wide(list(map(nodes.constant, split(value))), (value, value), is_canonical=True)


def widened(x: Typed) -> Typed:
    if x.span:
        return x
    if x.number is not None:
        return wide(list(map(nodes.constant, split(x.number))), ends(x), is_canonical=True)
    if size(x) <= 2 * _SATURATED:
        return wide((x.expr, _ZERO, _ZERO), ends(x), is_canonical=size(x) < LIMB // 2)
    return wide((narrow("and", x.expr, LIMB - 1), narrow("shr", x.expr, LIMB_BITS), _ZERO), ends(x))


def wrapped(x: Typed) -> Typed:
    """Modulo 2**64, as torch has it. Sums and products leave this to whatever reads their size."""
    if _INT64_RANGE[0] <= ends(x)[0] <= ends(x)[1] <= _INT64_RANGE[1]:
        return x
    low, middle, high = x.limbs
    carry = narrow("shr", narrow("add", middle, narrow("shr", low, LIMB_BITS)), LIMB_BITS)
    turns = narrow("shr", narrow("add", narrow("add", high, carry), _TOP), _TOP.bit_length())
    reach = _TOP + size(carry)
    return wide((low, middle, within(node("sub", high, node("mul", turns, 2 * _TOP)), -reach, reach)))


def saturated(x: Typed) -> Expr:
    """An int32 of the same sign, and of the same value unless both are past `_SATURATED`."""
    total = x.limbs[-1]
    for limb in x.limbs[-2::-1]:
        reach = size(limb) // LIMB + 1
        bound = 500 - reach  # 512 LIMBs overflow
        if (bound - reach) * LIMB < _SATURATED:
            raise Unsupported(_TOO_WIDE)
        if size(total) > bound:
            total = narrow("min", narrow("max", total, -bound), bound)
        total = narrow("add", narrow("mul", total, LIMB), limb)
    return within(total, *ends(x)) if x.span and size(x) < _SATURATED else total


def cast(x: Typed, dtype: np.dtype[Any]) -> Typed:
    if x.span:
        x = Typed(INT32, (narrow("add", x.expr, narrow("mul", x.limbs[1], LIMB, dtype=INT32), dtype=INT32),))
    if not np.iinfo(dtype).min <= ends(x)[0] <= ends(x)[1] <= np.iinfo(dtype).max:
        raise Unsupported(f"a cast to {dtype}")
    return Typed(dtype, x.limbs, x.number)


def where(condition: Expr, left: Typed, right: Typed) -> Typed:
    if not (left.span or right.span):
        return of(left.dtype, "where", condition, left.expr, right.expr)
    left, right = widened(left), widened(right)
    limbs = [a if a is b else node("where", condition, a, b) for a, b in zip(left.limbs, right.limbs, strict=True)]
    span = ranges.bound(np, "where", ranges.MAYBE, left.span, right.span)
    return Typed(INT64, tuple(limbs), None, span, left.is_canonical and right.is_canonical)


def compute(op: str, *args: Typed) -> Typed:
    dtype = args[0].dtype
    if not any(arg.span for arg in args):
        if op in COMPARISONS:
            return of(BOOL, op, *(arg.expr for arg in args))
        try:
            result = narrow(op, *(arg.expr for arg in args), dtype=dtype)
            return Typed(dtype, (result,), _number(result))
        except Unsupported:
            if dtype != INT64:
                raise
    return _in_limbs(op, *(args if op in ("add", "sub", "neg", "mul") else map(wrapped, args)))


def narrow(op: str, *operands: Expr | int, dtype: np.dtype[Any] = INT64) -> Expr:
    """One operation in one word. Only int32 may wrap, since it does so in the kernels as in torch."""
    result = node(op, *operands)
    x, y = result.args[0], result.args[-1]
    if (op in ("add", "sub") and _number(y) == 0) or (op == "mul" and (_number(y) == 1 or _number(x) == 0)):
        return x
    if op == "add" and _number(x) == 0:
        return y
    if op in ("shl", "shr") and not 0 <= ends(y)[0] <= ends(y)[1] <= 31:
        # torch shifts every bit out; a chip may take the count modulo 32.
        inside = node("and", node("ge", y, 0), node("le", y, 31))
        shifted = narrow(op, x, within(node("where", inside, y, 31), 0, 31), dtype=dtype)
        return shifted if op == "shr" else node("where", inside, shifted, 0)
    low, high = ends(result)
    may_grow = op in ("add", "sub", "mul", "neg", "abs", "shl") or (op == "floordiv" and ends(y)[0] < 0)
    may_wrap = may_grow and (low, high) == WHOLE_RANGE
    if dtype != INT32 and (may_wrap or low < np.iinfo(dtype).min or high > np.iinfo(dtype).max):
        raise Unsupported(f"{dtype} arithmetic that may overflow")
    # XLA in jax 0.7 takes `abs(x)` and `x * x` never to be negative, which they are once they wrap.
    if may_wrap and op == "abs":
        return node("max", x, node("neg", x))
    if may_wrap and op == "mul" and _number(x) is None and _number(y) is None:
        return node("neg", node("mul", node("neg", x), y))
    return nodes.constant(low) if low == high and not result.reads else result


def _number(x: Expr) -> int | None:
    return x.value if x.op == "int" else None


def _carried(x: Typed) -> list[Expr]:
    """Its limbs in two's complement: only the last has a sign."""
    limbs = list(widened(x).limbs)
    for place in (0, 1):
        limbs[place + 1] = narrow("add", limbs[place + 1], narrow("shr", limbs[place], LIMB_BITS))
        limbs[place] = narrow("and", limbs[place], LIMB - 1)
    return limbs


def _divided(x: Typed, divisor: Typed) -> tuple[list[Expr], Expr]:
    """(the quotient's limbs, the remainder), by long division in half limbs."""
    if divisor.span or ends(divisor)[0] < 1:
        raise Unsupported(_TOO_WIDE)
    *lower, top = _carried(x)
    limbs, rest, base = [narrow("floordiv", top, divisor.expr)], narrow("mod", top, divisor.expr), 1 << _DIGIT_BITS
    for limb in reversed(lower):
        quotient = _ZERO
        for digit in (narrow("shr", limb, _DIGIT_BITS), narrow("and", limb, base - 1)):
            part = narrow("add", narrow("mul", rest, base), digit)
            found = within(narrow("floordiv", part, divisor.expr), 0, base - 1)
            quotient, rest = narrow("add", narrow("mul", quotient, base), found), narrow("mod", part, divisor.expr)
        limbs.append(quotient)
    return limbs[::-1], rest


def _in_limbs(op: str, *args: Typed) -> Typed:
    x, y, number = widened(args[0]), widened(args[-1]), args[-1].number
    pairs = list(zip(x.limbs, y.limbs, strict=True))
    if op in ("eq", "ne") and x.is_canonical and y.is_canonical:
        join = functools.partial(node, "and" if op == "eq" else "or")
        return Typed(BOOL, (functools.reduce(join, [node(op, *pair) for pair in pairs]),))
    if op in COMPARISONS:
        return of(BOOL, op, saturated(_in_limbs("sub", x, y)), 0)

    # What belongs to one token is cheaper left to torch than worked out bit by bit.
    is_pairwise = node("add", *x.limbs, *y.limbs).is_pairwise
    limbs: Sequence[Expr]
    if op in ("add", "sub", "neg"):
        limbs = [narrow(op, *pair[: len(args)]) for pair in pairs]
    elif op == "mul" and (number is not None or args[0].number is not None):
        other, factor = (x, number) if number is not None else (y, args[0].number)
        limbs = [narrow(op, limb, factor) for limb in other.limbs]
    elif op == "abs":
        limbs = widened(where(compute("lt", x, constant(0, INT64)).expr, compute("neg", x), x)).limbs
    elif op in ("min", "max"):
        limbs = where(compute("lt" if op == "min" else "gt", x, y).expr, x, y).limbs
    elif op == "mod" and number:
        parts = [narrow("mul", narrow("mod", limb, number), LIMB**at % number) for at, limb in enumerate(x.limbs)]
        return Typed(INT64, (narrow("mod", functools.reduce(functools.partial(narrow, "add"), parts), number),))
    elif op in ("and", "or", "xor", "not") and is_pairwise:
        limbs = [narrow(op, *group) for group in zip(*map(_carried, args), strict=True)]
        limbs = [*(narrow("and", limb, LIMB - 1) for limb in limbs[:2]), limbs[2]]
        least, most = (sum(ends(limb)[end] * LIMB**at for at, limb in enumerate(limbs)) for end in (0, 1))
        return _narrowed(wide(limbs, (max(least, _INT64_RANGE[0]), min(most, _INT64_RANGE[1]))))
    elif op == "shr" and number in range(64) and (is_pairwise or not number):
        step = min(number, _DIGIT_BITS)
        return (
            compute("shr", compute("floordiv", x, constant(1 << step, INT64)), constant(number - step, INT64))
            if step
            else x
        )
    elif op in ("floordiv", "mod") and is_pairwise:
        limbs, rest = _divided(x, args[1])
        if op == "mod":
            return Typed(INT64, (rest,))
    else:
        raise Unsupported(_TOO_WIDE)
    return _narrowed(Typed(INT64, tuple(limbs), None, ranges.bound(np, op, *(x.span, y.span)[: len(args)])))


def _narrowed(x: Typed) -> Typed:
    return Typed(INT64, (saturated(x),)) if size(x) < _SATURATED else x
