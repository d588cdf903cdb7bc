"""ATen's elementwise operators and reductions, in the kernels' arithmetic. A rule has its operator's signature."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jax_kernels.expr.arithmetic import Arithmetic, constant, where
from jax_kernels.expr.integers import ends
from jax_kernels.expr.typed import BOOL, COMPARISONS, FLOATS, Typed, Unsupported

Rule = Callable[..., Typed]

# ATen's own decompositions of these have torch's gradients, on their kinks too. Not every one has.
DECOMPOSED = [
    getattr(torch.ops.aten, name)
    for name in ("relu", "leaky_relu", "softplus", "silu", "log_sigmoid_forward", "masked_fill")
]


def name_of(node: fx.Node) -> str:
    """Its operator's, with no overload and no underscores round it."""
    return "" if isinstance(node.target, str) else node.target.__name__.partition(".")[0].strip("_")


def _same(op: str) -> Rule:
    return lambda do, *operands: do(op, *operands)


def _sum(op: str) -> Rule:
    return lambda do, x, y, alpha=None: do(op, x, y if alpha is None else do("mul", y, alpha))


def _signed_like(do: Arithmetic, sign: Typed, size: Typed) -> Typed:
    return where(do("lt", sign, 0), do("neg", size), size)


def _floors_away_from_zero(do: Arithmetic, x: Typed, y: Typed) -> Typed:
    return do("and", do("xor", do("lt", x, 0), do("lt", y, 0)), do("ne", do("mod", x, y), 0))


def _divide(do: Arithmetic, x: Typed, y: Typed, rounding_mode: str | None = None) -> Typed:
    if rounding_mode == "trunc" and x.dtype in FLOATS:  # of the rounded quotient, where "floor" goes by the remainder
        return _trunc(do, do("div", x, y))
    quotient = do("floordiv" if rounding_mode else "div", x, y)
    if rounding_mode != "trunc":
        return quotient
    return do("add", quotient, do.cast(_floors_away_from_zero(do, x, y), x.dtype))


def _fmod(do: Arithmetic, x: Typed, y: Typed) -> Typed:
    if x.dtype in FLOATS:
        return _signed_like(do, x, do("mod", _signed_like(do, x, x), do("abs", y)))
    rest = do("mod", x, y)  # not of `abs`, which wraps at the most negative integer
    return where(_floors_away_from_zero(do, x, y), do("sub", rest, y), rest)


def _power(do: Arithmetic, x: Typed, exponent: Typed) -> Typed:
    """Before an edge it keeps to torch's own special cases, since each rounds in its own way."""
    number, as_in_torch = exponent.number, do.is_at_edge and x.dtype in FLOATS
    if number in ((1, 2, 3) if as_in_torch else range(1, 9)):
        # An even power of |x| has sharper bounds than one of x.
        return do.fold("mul", [x if number % 2 else do("abs", x)] * int(number))
    if as_in_torch and number in (-1, -2, -0.5):
        return do("div", 1, _power(do, x, constant(-number, x.dtype)))
    if _has_slope(x) and number in (None, 0):  # x ** 0 has no slope, even at 0
        return where(do("eq", exponent, 0), constant(1, x.dtype), do("pow", x, exponent))
    if x.dtype in FLOATS:
        return do("sqrt", x) if number == 0.5 else do("pow", x, exponent)
    if x.number == 2 and 0 <= ends(exponent)[0] <= ends(exponent)[1] < 31:
        return do("shl", 1, exponent)
    raise Unsupported("an integer power")


def _has_slope(x: Typed) -> bool:
    return x.dtype in FLOATS and x.expr.has_slope


def _abs(do: Arithmetic, x: Typed) -> Typed:
    """Its slope at 0 is 0."""
    return where(do("eq", x, 0), constant(0, x.dtype), do("abs", x)) if _has_slope(x) else do("abs", x)


@functools.cache
def _slope_at_bound(by_tensor: bool) -> float:
    """Of `clamp`: 1 in torch 2.9, and in 2.15 0 for a number and a half for a tensor."""
    zero = torch.zeros((), requires_grad=True)
    return torch.autograd.grad(zero.clamp(min=zero.detach() if by_tensor else 0), zero)[0].item()


def _clamp(do: Arithmetic, x: Typed, low: Any = None, high: Any = None, *, by_tensor: bool) -> Typed:
    for op, inside, outside, bound in (("max", "ge", "le", low), ("min", "le", "ge", high)):
        if bound is not None:
            clamped = do(op, x, bound)  # which at a tie gives each half of the slope
            slope = _slope_at_bound(by_tensor) if _has_slope(x) or _has_slope(bound) else 0.5
            test, winner = (inside, x) if slope == 1 else (outside, bound)
            x = clamped if slope == 0.5 else where(do(test, x, bound), winner, clamped)
    return x


def _floor(do: Arithmetic, x: Typed) -> Typed:
    return do("floor", x) if x.dtype in FLOATS else x


def _trunc(do: Arithmetic, x: Typed) -> Typed:
    return _signed_like(do, x, _floor(do, do("abs", x)))


def _sign(do: Arithmetic, x: Typed) -> Typed:
    return x if x.dtype == BOOL else do("sub", *(do.cast(do(op, x, 0), x.dtype) for op in ("gt", "lt")))


def _sigmoid(do: Arithmetic, x: Typed) -> Typed:
    """Of -|x|, so that neither it nor its slope overflows; but before an edge, in torch's own order."""
    if do.is_at_edge:
        return do("div", 1, do("add", do("exp", do("neg", x)), 1))
    is_negative = do("lt", x, 0)
    small = do("exp", where(is_negative, x, do("neg", x)))
    return do("div", where(is_negative, small, constant(1, x.dtype)), do("add", small, 1))


ELEMENTWISE: dict[str, Rule] = {
    **{op: _same(op) for op in (*COMPARISONS, "mul", "neg", "exp", "log", "log2", "log10", "log1p", "tanh", "sqrt")},
    **{f"{kind}_{op}": _same(op) for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not")},
    **dict.fromkeys(("lshift", "bitwise_left_shift"), _same("shl")),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), _same("shr")),
    "floor_divide": _same("floordiv"),
    "remainder": _same("mod"),
    "minimum": _same("min"),
    "maximum": _same("max"),
    "add": _sum("add"),
    "sub": _sum("sub"),
    "div": _divide,
    "fmod": _fmod,
    "pow": _power,
    "abs": _abs,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "floor": _floor,
    "sign": _sign,
    "sigmoid": _sigmoid,
    "rsub": lambda do, x, y, alpha=None: _sum("sub")(do, y, x, alpha),
    "clamp_max": lambda do, x, high, by_tensor: _clamp(do, x, None, high, by_tensor=by_tensor),
    "where": lambda do, *operands: where(*operands),
    "ceil": lambda do, x: do("neg", _floor(do, do("neg", x))),
    "trunc": _trunc,
    "reciprocal": lambda do, x: do("div", 1, x),
    "rsqrt": lambda do, x: do("div", 1, do("sqrt", x)),
    "exp2": lambda do, x: do("pow", 2, x),
}
STEPPED = {"floor", "ceil", "trunc", "sign", "floor_divide", "remainder", "fmod"}  # of those that give floats
SUMS = {"add", "sub", "rsub", "sum", "mean"}

# Each folds its elements by this operation. "mean" then divides.
REDUCTIONS = {"any": "or", "all": "and", "sum": "add", "mean": "add", "prod": "mul"}
REDUCTIONS |= {"min": "min", "amin": "min", "max": "max", "amax": "max"}
# Beside the views, these only move elements about.
REARRANGEMENTS = {"cat", "stack", "flip", "roll", "repeat", "unsafe_view", "select_scatter", "slice_scatter"}
FILLS = {"new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like"}
