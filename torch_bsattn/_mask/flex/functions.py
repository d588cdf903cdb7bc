"""More of ATen's elementwise operators, for what depends on the score or on both positions in a score_mod.

These are right to float32's rounding, but need not have torch's last bit. So wherever torch can make the call itself,
for each token or for the bits of a mask, it does. The slope on a kink is torch's.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp

from jax_kernels.expr import special
from jax_kernels.expr.arithmetic import Arithmetic, constant, where
from jax_kernels.expr.floats import with_slope
from jax_kernels.expr.typed import BOOL, FLOAT32, FLOAT64, FLOATS, Typed, of
from torch_bsattn._mask.flex.rules import ELEMENTWISE as BASIC
from torch_bsattn._mask.flex.rules import Rule

_abs, _sign = BASIC["abs"], BASIC["sign"]
_FLAT = 20  # past this, the gate of gelu or mish is 1 in float32


def choose(condition: Typed, left: Any, right: Any) -> Typed:
    """`where`, of which one side may be a Python number."""
    dtype = (left if isinstance(left, Typed) else right).dtype
    return where(condition, *(x if isinstance(x, Typed) else constant(x, dtype) for x in (left, right)))


def _special(op: str) -> Rule:
    return lambda do, *operands: do(op, *operands)


def _periodic(op: str) -> Rule:
    """A float64 angle loses its whole turns before it is narrowed."""

    def rule(do: Arithmetic, x: Typed) -> Typed:
        return do(op, do("mod", x, 2 * math.pi) if x.dtype == FLOAT64 and len(x.limbs) > 1 else x)

    return rule


def _hypot(do: Arithmetic, x: Typed, y: Typed) -> Typed:
    return root(do, do("add", do("mul", x, x), do("mul", y, y))) if do.is_at_edge else do("hypot", x, y)


def root(do: Arithmetic, x: Typed, degree: float = 2) -> Typed:
    """With the slope 0 at 0, as a norm has."""
    is_zero = do("eq", x, 0)
    x = choose(is_zero, 1, x)
    return choose(is_zero, 0, do("sqrt", x) if degree == 2 else do("pow", x, 1 / degree))


def _round(do: Arithmetic, x: Typed, decimals: int = 0) -> Typed:
    """At a tie, to the even number."""
    if x.dtype not in FLOATS:
        return x
    if decimals:
        there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
        return do(back, _round(do, do(there, x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))
    below = do("floor", x)
    rest, is_odd = do("sub", x, below), do("ne", below, do("mul", do("floor", do("mul", below, 0.5)), 2))
    return where(do("or", do("gt", rest, 0.5), do("and", do("eq", rest, 0.5), is_odd)), do("add", below, 1), below)


def _is_nan(do: Arithmetic, x: Typed) -> Typed:
    return of(BOOL, "ne", x.expr, x.expr) if x.dtype in FLOATS else constant(False, BOOL)


def _is_infinite(*ends: float) -> Rule:
    def rule(do: Arithmetic, x: Typed) -> Typed:
        return do.fold("or", [of(BOOL, "eq", x.expr, end) for end in ends]) if x.dtype in FLOATS else _is_nan(do, x)

    return rule


def _sign_bit(do: Arithmetic, x: Typed) -> Typed:
    return of(BOOL, "is_negative", x.expr) if x.dtype in FLOATS else do("lt", x, 0)


def _nan_to_num(do: Arithmetic, x: Typed, nan: Any = None, high: Any = None, low: Any = None, *, dtype: Any) -> Typed:
    if x.dtype not in FLOATS:
        return x
    largest = float(jnp.finfo(FLOAT32 if dtype == FLOAT64 else dtype).max)
    for end, given in ((math.inf, high), (-math.inf, low)):
        x = choose(_is_infinite(end)(do, x), given or math.copysign(largest, end), x)
    return choose(_is_nan(do, x), nan or 0, x)


def _unless_nan(test: str) -> Rule:
    return lambda do, x, y: where(do("or", do(test, x, y), _is_nan(do, y)), x, y)


def _lerp(do: Arithmetic, start: Typed, end: Typed, weight: Typed) -> Typed:
    """From the nearer end, so that a weight of 0 or 1 gives that end."""
    is_near_start = do("lt", do("abs", weight), 0.5)
    step = do("mul", where(is_near_start, weight, do("sub", weight, 1)), do("sub", end, start))
    return do("add", where(is_near_start, start, end), step)


def _added(op: str) -> Rule:
    return lambda do, x, y, z, value=1: do("add", x, do(op, do("mul", y, value), z))


def _log_add_exp(do: Arithmetic, x: Typed, y: Typed, log_of_base: float = 1) -> Typed:
    gap = choose(do("eq", x, y), 0, do("abs", do("sub", x, y)))  # of two infinities too
    return do("add", do("max", x, y), do("div", do("log1p", do("exp", do("mul", gap, -log_of_base))), log_of_base))


def _logit(do: Arithmetic, x: Typed, eps: Typed | None = None) -> Typed:
    if eps is not None:
        x = where(do("lt", x, eps), eps, choose(do("gt", x, 1 - eps.number), 1 - eps.number, x))
    return do("log", do("div", x, do("sub", 1, x)))


def _times_log(op: str, neutral: float) -> Rule:
    """0 where x is, even if the logarithm is not finite."""

    def rule(do: Arithmetic, x: Typed, y: Typed) -> Typed:
        is_outside = do("or", do("le", y, neutral - 1), do("eq", y, math.inf))
        return do("mul", x, do(op, choose(do("and", do("eq", x, 0), is_outside), neutral, y)))

    return rule


def _gelu(do: Arithmetic, x: Typed, approximate: str = "none") -> Typed:
    if approximate == "none":
        return do("mul", do("mul", x, 0.5), do("erfc", do("mul", x, -math.sqrt(0.5))))
    near = _hardtanh(do, x, -_FLAT, _FLAT)
    cubic = do("add", near, do("mul", do.fold("mul", [near] * 3), 0.044715))
    return do("mul", x, BASIC["sigmoid"](do, do("mul", cubic, math.sqrt(8 / math.pi))))  # a tanh's slope is rough


def _mish(do: Arithmetic, x: Typed) -> Typed:
    power = do("exp", choose(do("gt", x, _FLAT), _FLAT, x))
    rise = do("mul", power, do("add", power, 2))
    gate = where(do("lt", x, 0), do("div", rise, do("add", rise, 2)), do("sub", 1, do("div", 2, do("add", rise, 2))))
    return do("mul", x, gate)


def _elu(do: Arithmetic, x: Typed, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Typed:
    is_positive = do("gt", x, 0)
    below = do("mul", do("expm1", do("mul", choose(is_positive, 0, x), input_scale)), alpha)
    return do("mul", where(is_positive, x, below), scale)


def _hardtanh(do: Arithmetic, x: Typed, low: Any = -1, high: Any = 1) -> Typed:
    return choose(do("le", x, low), low, choose(do("ge", x, high), high, x))


def _hardsigmoid(do: Arithmetic, x: Typed) -> Typed:
    return do("div", do("add", _hardtanh(do, x, -3, 3), 3), 6)


def _softshrink(do: Arithmetic, x: Typed, size: Any = 0.5) -> Typed:
    return choose(do("le", do("abs", x), size), 0, do("sub", x, do("mul", _sign(do, x), size)))


PERIODIC = ("sin", "cos", "tan")
# These give a bool, of an argument of any dtype.
PREDICATES: dict[str, Rule] = {
    "isnan": _is_nan,
    "isinf": _is_infinite(math.inf, -math.inf),
    "isposinf": _is_infinite(math.inf),
    "isneginf": _is_infinite(-math.inf),
    "signbit": _sign_bit,
}
ELEMENTWISE: dict[str, Rule] = {
    **{prefix + op: _special(op) for op in special.FUNCTIONS for prefix in ("", "special_")},
    **{op: _periodic(op) for op in PERIODIC},
    **PREDICATES,
    "hypot": _hypot,
    "atan": lambda do, x: do("atan2", x, 1),
    "angle": lambda do, x: choose(do("lt", x, 0), math.pi, choose(_is_nan(do, x), with_slope(x), 0)),
    "deg2rad": lambda do, x: do("mul", x, math.pi / 180),
    "rad2deg": lambda do, x: do("mul", x, 180 / math.pi),
    "round": _round,
    "frac": lambda do, x: do("sub", x, BASIC["trunc"](do, x)),
    "sgn": _sign,
    "copysign": lambda do, x, y: where(_sign_bit(do, y), do("neg", _abs(do, x)), _abs(do, x)),
    "heaviside": lambda do, x, at_zero: where(do("eq", x, 0), at_zero, do.cast(do("gt", x, 0), x.dtype)),
    "nan_to_num": _nan_to_num,
    "fmax": _unless_nan("ge"),
    "fmin": _unless_nan("le"),
    "lerp": _lerp,
    "addcmul": _added("mul"),
    "addcdiv": _added("div"),
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda do, x, y: _log_add_exp(do, x, y, math.log(2)),
    "logit": _logit,
    "xlogy": _times_log("log", 1),
    "special_xlog1py": _times_log("log1p", 0),
    "special_entr": lambda do, x: choose(do("lt", x, 0), -math.inf, do("neg", _times_log("log", 1)(do, x, x))),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda do, x, alpha=None: _elu(do, x, alpha, 1, 1 / alpha.number) if alpha else _elu(do, x),
    "mish": _mish,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda do, x: do("mul", x, _hardsigmoid(do, x)),
    "hardshrink": lambda do, x, size=0.5: choose(do("le", do("abs", x), size), 0, x),
    "softshrink": _softshrink,
    "threshold": lambda do, x, limit, value: where(do("le", x, limit), value, x),
    "prelu_kernel": lambda do, x, weight: where(do("gt", x, 0), x, do("mul", x, weight)),
}
STEPPED = {"round", "frac", "sgn", "copysign", "heaviside", "hardshrink", "threshold"}
