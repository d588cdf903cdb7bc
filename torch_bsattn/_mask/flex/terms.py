"""Scalar expressions with torch's dtypes, in the kernels' bool, int32 and float32.

Every integer carries bounds. An int64 that may not fit in 32 bits is held exactly as three limbs, which is
enough to add, compare and select. Whatever would not give torch's answer raises `Unsupported`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from jax_kernels.expr import precise

LIMB_BITS = 22
LIMB = 1 << LIMB_BITS
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_INT32 = torch.iinfo(torch.int32)
_TOP = 2**63 // LIMB**2  # the third limb of the least number that wraps
_DIGIT_BITS = LIMB_BITS // 2
_MAX_DEPTH = 150  # the kernels walk an expression recursively
_SATURATED = 1 << 28  # `saturated` is exact up to here


class Unsupported(Exception):
    """The kernels cannot work this out. The message names it."""


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is an operation of the source or "take", else it is "leaf" and `value` is source itself."""

    op: str
    args: tuple[Term, ...]
    dtype: torch.dtype
    low: int = 0  # of an integer
    high: int = 0
    value: Any = None  # a take's table
    reads: frozenset[str] = frozenset()
    depth: int = 0
    rest: tuple[Term, ...] = ()  # of a float64: two float32 limbs that, added to this one's value, make it exact

    @property
    def number(self) -> Any:
        """The value of a constant, else None."""
        return self.value if self.op == "leaf" and not isinstance(self.value, str) else None


@dataclass(frozen=True, eq=False)
class Wide:
    """The int64 `limbs[0] + limbs[1] * LIMB + limbs[2] * LIMB**2`. Nothing carries from one limb to the next."""

    limbs: tuple[Term, ...]
    low: int
    high: int
    canonical: bool = False  # as `split` gives them, so that equal values have equal limbs
    dtype = torch.int64
    number = None


Scalar = Term | Wide


def is_integer(dtype: torch.dtype) -> bool:
    return dtype != torch.bool and not dtype.is_floating_point


def split(value: Any) -> list[Any]:
    """The limbs of an int or an int64 tensor. They are signed, so a small negative number needs only one."""
    # On the xla device `//` rounds to float32, and `>>` towards zero.
    shift_right: Any = operator.rshift if isinstance(value, int) else torch.bitwise_right_shift
    limbs = []
    for _ in range(2):
        rest = shift_right(value, LIMB_BITS)
        limb = value - rest * LIMB
        carry = shift_right(limb, LIMB_BITS - 1)
        limbs.append(limb - carry * LIMB)
        value = rest + carry
    return [*limbs, value]


def node(op: str, args: Sequence[Term], dtype: torch.dtype, low: int = 0, high: int = 0, value: Any = None) -> Term:
    depth = 1 + max((arg.depth for arg in args), default=0)
    if depth > _MAX_DEPTH:
        raise Unsupported(f"a chain of over {_MAX_DEPTH} operations")
    return Term(op, tuple(args), dtype, low, high, value, frozenset().union(*(a.reads for a in args)), depth)


def walk(term: Term) -> list[Term]:
    """Each term that it is made of, after that term's own arguments."""
    found, stack = {term}, [term]
    while stack:
        fresh = set(stack.pop().args) - found
        found |= fresh
        stack += fresh
    return sorted(found, key=lambda part: part.depth)


def lower_limbs(x: Term) -> tuple[Any, ...]:
    return x.rest or (constant(0, torch.float32),) * 2


def argument(name: str, dtype: torch.dtype, low: int = 0, high: int = 0) -> Term:
    return Term("leaf", (), dtype, low, high, name, frozenset([name]))


def constant(value: Any, dtype: torch.dtype) -> Scalar:
    if dtype == torch.float64:
        rest: Any = tuple(constant(limb, torch.float32) for limb in precise.limbs_of(float(value))[1:])
        return Term("leaf", (), dtype, value=float(value), rest=rest)
    if not is_integer(dtype):
        return Term("leaf", (), dtype, value=bool(value) if dtype == torch.bool else float(value))
    value = int(value)
    if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise Unsupported(f"{value} as {dtype}")
    if _INT32.min <= value <= _INT32.max:
        return Term("leaf", (), dtype, value, value, value)
    return _widened_constant(value)


def take(table: Any, indices: Sequence[Term], dtype: torch.dtype) -> Scalar:
    """An element of a table. One of 64 bits has its limbs on one more axis, the first."""
    if dtype == torch.float64:
        first, *rest = (node("take", (_int(n), *indices), torch.float32, value=table) for n in range(3))
        return replace(first, dtype=dtype, rest=tuple(rest))
    if dtype == torch.int64:
        limbs = [node("take", (_int(n), *indices), dtype, -LIMB // 2, LIMB // 2, table) for n in range(3)]
        return Wide(tuple(limbs), -(2**63), 2**63 - 1, canonical=True)
    if dtype.is_complex or (is_integer(dtype) and torch.iinfo(dtype).max > _INT32.max):
        raise Unsupported(f"a {dtype} tensor")
    bounds = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if is_integer(dtype) else (0, 0)
    return node("take", indices, dtype, *bounds, value=table)


def cast(x: Scalar, dtype: torch.dtype) -> Scalar:
    """`floats.cast` also takes a float to an integer, and rounds to 16 bits."""
    if x.dtype == dtype:
        return x
    if x.number is not None and x.dtype == torch.bool:
        return constant(x.number, dtype)
    if dtype == torch.bool:
        return compute("ne", x, 0)
    if isinstance(x, Wide):
        if dtype.is_floating_point:
            low, middle, high = (cast(limb, dtype) for limb in wrapped(x).limbs)
            return compute("add", compute("mul", compute("add", compute("mul", high, LIMB), middle), LIMB), low)
        low, middle = (cast(limb, torch.int32) for limb in x.limbs[:2])
        return cast(compute("add", low, compute("mul", middle, LIMB)), dtype)
    if dtype.is_floating_point:
        if x.dtype.is_floating_point:
            return replace(x, dtype=dtype, rest=())
        return node("to_float", [x], dtype) if x.number is None else constant(x.number, dtype)
    if x.dtype == torch.bool:
        return node("to_int", [x], dtype, 0, 1)
    if not torch.iinfo(dtype).min <= x.low <= x.high <= torch.iinfo(dtype).max:
        raise Unsupported(f"a cast to {dtype}")
    return replace(x, dtype=dtype)


def compute(op: str, *operands: Any) -> Any:
    """An operation of the source, on scalars of one dtype and Python numbers."""
    dtype = next(x.dtype for x in operands if isinstance(x, Scalar))
    args = [x if isinstance(x, Scalar) else constant(x, dtype) for x in operands]
    if all(isinstance(arg, Term) for arg in args):
        narrow: list[Any] = args
        if op in COMPARISONS:
            return node(op, narrow, torch.bool)
        if dtype == torch.bool:
            return node({"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op), narrow, dtype)
        if dtype.is_floating_point:
            return node(op, narrow, dtype)
        try:
            return _narrow(op, *narrow)
        except Unsupported:
            if dtype != torch.int64:
                raise
    return _wide(op, *(args if op in ("add", "sub", "neg", "mul") else map(wrapped, args)))


def where(condition: Any, left: Scalar, right: Scalar) -> Scalar:
    low, high = min(left.low, right.low), max(left.high, right.high)
    if isinstance(left, Term) and isinstance(right, Term):
        same = left.number is not None and left.number == right.number
        pairs = zip(lower_limbs(left), lower_limbs(right), strict=True) if left.rest or right.rest else ()
        rest: Any = tuple(where(condition, *pair) for pair in pairs)
        return left if same else replace(node("where", (condition, left, right), left.dtype, low, high), rest=rest)
    left, right = _widened(left), _widened(right)
    limbs: Any = tuple(where(condition, *pair) for pair in zip(left.limbs, right.limbs, strict=True))
    return Wide(limbs, low, high, left.canonical and right.canonical)


def fold(op: str, items: Sequence[Scalar]) -> Scalar:
    """Reduces as a balanced tree, which takes three items in their order."""
    half = (len(items) + 1) // 2
    return compute(op, fold(op, items[:half]), fold(op, items[half:])) if len(items) > 1 else items[0]


def select(index: Term, choices: Sequence[Scalar], first: int = 0) -> Scalar:
    """`choices[index - first]`, clamped, by bisection."""
    half = len(choices) // 2
    if not half:
        return choices[0]
    lower, upper = select(index, choices[:half], first), select(index, choices[half:], first + half)
    return where(compute("lt", index, first + half), lower, upper)


def wrapped(x: Any) -> Any:
    """Modulo 2**64, as torch has it. Sums and products leave this to whatever reads their size."""
    if not isinstance(x, Wide) or -(2**63) <= x.low <= x.high < 2**63:
        return x
    low, middle, high = x.limbs
    carry = compute("shr", compute("add", middle, compute("shr", low, LIMB_BITS)), LIMB_BITS)
    turns = compute("shr", compute("add", compute("add", high, carry), _TOP), _TOP.bit_length())
    reach = _TOP + max(-carry.low, carry.high)
    high = node("sub", (high, node("mul", (turns, _int(2 * _TOP)), torch.int64)), torch.int64, -reach, reach)
    return Wide((low, middle, high), -(2**63), 2**63 - 1)


def saturated(x: Scalar) -> Term:
    """An int32 of the same sign, and of the same value unless both are past `_SATURATED`."""
    if isinstance(x, Term):
        return x
    total = x.limbs[2]
    for limb in (x.limbs[1], x.limbs[0]):
        reach = max(-limb.low, limb.high) // LIMB + 1
        bound = 500 - reach  # 512 LIMBs overflow
        if (bound - reach) * LIMB < _SATURATED:
            raise Unsupported("int64 arithmetic that may pass 32 bits")
        if max(-total.low, total.high) > bound:
            total = _narrow("min", _narrow("max", total, _int(-bound)), _int(bound))
        total = _narrow("add", _narrow("mul", total, _int(LIMB)), limb)
    return replace(total, low=max(total.low, x.low), high=min(total.high, x.high))


def _int(value: int) -> Term:
    return Term("leaf", (), torch.int64, value, value, value)


def _corners(fn: Callable[..., int], *args: Scalar) -> tuple[int, int]:
    values = [fn(*corner) for corner in itertools.product(*((arg.low, arg.high) for arg in args))]
    return min(values), max(values)


def _bounds(op: str, *args: Scalar) -> tuple[int, int]:
    x, y = args[0], args[-1]
    size = max(-x.low, x.high)
    if op in ("add", "sub", "mul", "neg", "not", "shl", "shr"):
        name = {"not": "invert", "shl": "lshift", "shr": "rshift"}.get(op, op)
        return _corners(getattr(operator, name), *args)
    if op in ("min", "max"):
        return _corners(min if op == "min" else max, *args)
    if op == "abs":
        return max(x.low, -x.high, 0), size
    if op == "floordiv":
        return _corners(operator.floordiv, *args) if y.low > 0 or y.high < 0 else (-size, size)
    if op == "mod":
        return min(y.low + 1, 0), max(y.high - 1, 0)
    if op == "and" and max(x.low, y.low) >= 0:
        return 0, min(arg.high for arg in args if arg.low >= 0)
    span = 1 << max(max(arg.high, ~arg.low).bit_length() for arg in args)  # of "and", "or" and "xor"
    return 0 if min(x.low, y.low) >= 0 else -span, span - 1


def _narrow(op: str, *args: Term) -> Term:
    x, y = args[0], args[-1]
    if (op in ("add", "sub") and y.number == 0) or (op == "mul" and (y.number == 1 or x.number == 0)):
        return x
    if op == "add" and x.number == 0:
        return y
    if op in ("shl", "shr") and not 0 <= y.low <= y.high <= 31:
        # torch shifts every bit out; a chip may take the count modulo 32.
        if op == "shl" and x.dtype != torch.int32:
            raise Unsupported("int64 arithmetic that may pass 32 bits")
        inside = compute("and", compute("ge", y, 0), compute("le", y, 31))
        count = replace(where(inside, y, _int(31)), low=0, high=31)
        shifted: Any = _narrow(op, x, count)  # type: ignore[arg-type]
        return shifted if op == "shr" else where(inside, shifted, _int(0))  # type: ignore[return-value]
    low, high = _bounds(op, *args)
    limits = torch.iinfo(x.dtype)
    if low < max(limits.min, _INT32.min) or high > min(limits.max, _INT32.max):
        if x.dtype != torch.int32:  # which wraps in the kernels as it does in torch
            raise Unsupported(f"{str(x.dtype).removeprefix('torch.')} arithmetic that may overflow")
        low, high = _INT32.min, _INT32.max
        # XLA in jax 0.7 takes `abs(x)` and `x * x` never to be negative, which they are once they wrap.
        if op == "abs":
            return _narrow("max", x, _narrow("neg", x))
        if op == "mul" and x.number is None and y.number is None:
            return _narrow("neg", node("mul", (_narrow("neg", x), y), x.dtype, low, high))
    if low == high and all(arg.number is not None for arg in args):
        return Term("leaf", (), x.dtype, low, low, low)
    return node(op, args, x.dtype, low, high)


def _widened_constant(value: int) -> Wide:
    return Wide(tuple(map(_int, split(value))), value, value, canonical=True)


def _widened(x: Scalar) -> Wide:
    if isinstance(x, Wide):
        return x
    if x.number is not None:
        return _widened_constant(x.number)
    if max(-x.low, x.high) <= 2 * _SATURATED:
        return Wide((x, _int(0), _int(0)), x.low, x.high, canonical=max(-x.low, x.high) < LIMB // 2)
    limbs = _narrow("and", x, _int(LIMB - 1)), _narrow("shr", x, _int(LIMB_BITS)), _int(0)
    return Wide(limbs, x.low, x.high)


def _is_pairwise(*args: Wide) -> bool:
    """What belongs to one token is cheaper left to torch."""
    reads = frozenset().union(*(limb.reads for arg in args for limb in arg.limbs))
    return "score" in reads or {"q", "kv"} <= reads


def _carried(x: Wide) -> list[Term]:
    """Its limbs in two's complement: only the last has a sign."""
    limbs = list(x.limbs)
    for place in (0, 1):
        limbs[place + 1] = _narrow("add", limbs[place + 1], _narrow("shr", limbs[place], _int(LIMB_BITS)))
        limbs[place] = _narrow("and", limbs[place], _int(LIMB - 1))
    return limbs


def _divided(x: Wide, divisor: Term) -> tuple[Scalar, Scalar]:
    """(quotient, remainder), by long division in half limbs."""
    if divisor.low < 1:
        raise Unsupported("int64 arithmetic that may pass 32 bits")
    *lower, top = _carried(x)
    limbs, rest, base = [_narrow("floordiv", top, divisor)], _narrow("mod", top, divisor), _int(1 << _DIGIT_BITS)
    for limb in reversed(lower):
        quotient = _int(0)
        for digit in (_narrow("shr", limb, _int(_DIGIT_BITS)), _narrow("and", limb, _int(base.value - 1))):
            part = _narrow("add", _narrow("mul", rest, base), digit)
            found = replace(_narrow("floordiv", part, divisor), low=0, high=base.value - 1)
            quotient, rest = _narrow("add", _narrow("mul", quotient, base), found), _narrow("mod", part, divisor)
        limbs.append(quotient)
    return Wide(tuple(reversed(limbs)), *_bounds("floordiv", x, divisor)), rest


def _wide(op: str, *args: Scalar) -> Scalar:
    x, y = _widened(args[0]), _widened(args[-1])
    pairs = list(zip(x.limbs, y.limbs, strict=True))
    if op in ("eq", "ne") and x.canonical and y.canonical:
        return fold("and" if op == "eq" else "or", [compute(op, *pair) for pair in pairs])
    if op in COMPARISONS:
        return compute(op, saturated(_wide("sub", x, y)), 0)

    factor = next((arg.number for arg in args if arg.number is not None), None)
    if op in ("add", "sub"):
        result = Wide(tuple(_narrow(op, *pair) for pair in pairs), 0, 0)
    elif op == "neg":
        result = Wide(tuple(_narrow(op, limb) for limb in x.limbs), 0, 0)
    elif op == "mul" and factor is not None:
        other = y if args[0].number is not None else x
        result = Wide(tuple(_narrow(op, limb, _int(factor)) for limb in other.limbs), 0, 0)
    elif op == "abs":
        result = _widened(where(compute("lt", x, 0), compute("neg", x), x))
    elif op in ("min", "max"):
        result = _widened(where(compute("lt" if op == "min" else "gt", x, y), x, y))
    elif op == "mod" and args[1].number:
        modulus = _int(args[1].number)
        parts = [
            _narrow("mul", _narrow("mod", limb, modulus), _int(LIMB**place % modulus.value))
            for place, limb in enumerate(x.limbs)
        ]
        return _narrow("mod", functools.reduce(functools.partial(_narrow, "add"), parts), modulus)
    elif op in ("and", "or", "xor", "not") and _is_pairwise(x, y):
        limbs = [_narrow(op, *group) for group in zip(*(_carried(_widened(arg)) for arg in args), strict=True)]
        result = Wide((*(_narrow("and", limb, _int(LIMB - 1)) for limb in limbs[:2]), limbs[2]), 0, 0)
    elif op == "shr" and args[1].number in range(1, 64) and _is_pairwise(x):
        step = min(args[1].number, _DIGIT_BITS)
        return compute("shr", _divided(x, _int(1 << step))[0], args[1].number - step)
    elif op == "shr" and args[1].number == 0:
        return x
    elif op in ("floordiv", "mod") and isinstance(args[1], Term) and _is_pairwise(x, y):
        return _divided(x, args[1])[op == "mod"]
    else:
        raise Unsupported("int64 arithmetic that may pass 32 bits")
    low, high = _bounds(op, *args)
    result = replace(result, low=low, high=high)
    return saturated(result) if max(-low, high) < _SATURATED else result
