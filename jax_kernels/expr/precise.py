"""Correctly rounded float32 functions, and float64 arithmetic, from float32 sums and products.

A compiler divides by a reciprocal and a chip's `log` is inexact, so a value that should be a whole number may come
out just under it. Here a number is a list of float32 limbs, largest first, that add up to it. Two limbs hold a
float32 function's result until it is rounded, and three hold a float64.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array

Limbs = Sequence[Array]
Part = tuple[int, Array]  # of a sum, with the place of the limb whose size it has

MAGNIFIED = 2.0**24  # times this, no float32 is denormal
_ONE = np.float32(1)


def limbs_of(number: float, count: int = 3) -> list[np.float32]:
    limbs = []
    with np.errstate(over="ignore"):
        for _ in range(count):
            limbs.append(np.float32(number))
            number = number - float(limbs[-1]) if np.isfinite(limbs[-1]) else 0.0
    return limbs


def kept(xp: Any, x: Array) -> Array:
    """x, in a form that keeps a compiler from fusing or regrouping its rounding with the next."""
    return xp.maximum(x, xp.floor(x))


def magnified(xp: Any, x: Array) -> Array:
    """x * MAGNIFIED, also for a denormal x, which a device's arithmetic takes for 0."""
    bits = _bits(x)
    size = bits & np.int32(0x7FFFFFFF)
    denormal = xp.where(bits < 0, -size, size).astype(np.float32) * np.float32(2.0**-125)
    return xp.where(size < 1 << 23, denormal, x * np.float32(MAGNIFIED))


def narrowed(x: Array, eps: Array, tiny: Array, largest: Array) -> Array:
    """x rounded to the 16-bit type of which `finfo` gives these."""
    power = jnp.maximum(jnp.maximum(_exponent(x), _exponent(tiny)) + _exponent(eps), -126)
    rounded = _even(x * _two_to(-power)) * _two_to(power)
    return jnp.where(jnp.abs(rounded) > largest, x * np.inf, rounded)


def _bitcast(x: Array, dtype: Any) -> Array:
    """Mosaic casts the bits of no scalar, so those of a constant are cast on the host."""
    return x.view(dtype) if isinstance(x, (np.ndarray, np.generic)) else lax.bitcast_convert_type(x, dtype)


def _bits(x: Array) -> Array:
    return _bitcast(x, np.int32)


def _at_one_shape(numbers: Sequence[Limbs]) -> list[Limbs]:
    """So that no scalar comes of work on a constant argument alone."""
    shape = jnp.broadcast_shapes(*(x.shape for limbs in numbers for x in limbs))
    return [[jnp.broadcast_to(x, shape) for x in limbs] for limbs in numbers]


def _exponent(x: Array) -> Array:
    return ((_bits(x) >> 23) & 255) - 127


def _two_to(power: Array) -> Array:
    return _bitcast((power + 127) << 23, np.float32)


def _even(x: Array) -> Array:
    """The nearest whole number, and at a tie the even one."""
    below = jnp.floor(x)
    is_odd = below != 2 * jnp.floor(below * 0.5)
    return jnp.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


def _two_sum(a: Array, b: Array) -> list[Array]:
    total = kept(jnp, a + b)
    share = total - a
    return [total, (a - (total - share)) + (b - share)]


def _two_product(a: Array, b: Array) -> list[Array]:
    """The halves have 12 bits, so their products are exact whether or not they are fused."""
    a1, b1 = (_bitcast(_bits(x) & np.int32(-4096), np.float32) for x in (a, b))
    a2, b2, product = a - a1, b - b1, kept(jnp, a * b)
    return [product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2]


def _sum(count: int, *addends: Iterable[Part]) -> list[Array]:
    """In up to `count` limbs, of which the first is the nearest float32."""
    parts = [part for addend in addends for part in addend]
    limbs: list[Array] = []
    errors: list[Array] = []
    for place in range(count):
        group, errors = errors + [x for order, x in parts if min(order, count - 1) == place], []
        limbs += group[:1]
        for x in group[1:]:
            limbs[-1], *error = _two_sum(limbs[-1], x) if place < count - 1 else [limbs[-1] + x]
            errors += error
    for place in [*range(len(limbs) - 1)] * (len(limbs) - 1):
        limbs[place : place + 2] = _two_sum(*limbs[place : place + 2])
    return limbs


def _products(a: Limbs, b: Limbs, count: int = 2) -> list[Part]:
    """The parts of a * b that matter to `count` limbs."""
    parts: list[Part] = []
    for (i, x), (j, y) in itertools.product(enumerate(a), enumerate(b)):
        if i + j < count:
            parts += enumerate(_two_product(x, y) if i + j < count - 1 else [x * y], i + j)
    return parts


def _negative(a: Limbs) -> list[Array]:
    return [-x for x in a]


def _add(a: Limbs, b: Limbs, count: int = 2) -> list[Array]:
    return _sum(count, enumerate(a), enumerate(b))


def _times(a: Limbs, b: Limbs, count: int = 2) -> list[Array]:
    return _sum(count, _products(a, b, count))


def _solve(a: Limbs, guess: Array, factor: Limbs | None, count: int) -> list[Array]:
    """The y for which y * factor is `a`; with no factor, y * y. Each turn adds a limb."""
    y = [kept(jnp, guess)]
    for known in range(1, count):
        (_, first), *rest = _products(y, factor or y, known + 1)
        left = [(0, kept(jnp, a[0] - first)), *enumerate(a[1:])]
        missing = _sum(known, left, [(order - 1, -x) for order, x in rest])[0]
        y.append(kept(jnp, missing / (factor[0] if factor else 2 * y[0])))
    return _sum(count, enumerate(y))


def _divide(a: Limbs, b: Limbs, count: int = 2) -> list[Array]:
    return _solve(a, a[0] / b[0], b, count)


def _floor(a: Limbs) -> list[Array]:
    floors, is_whole = [jnp.floor(a[0])], True
    for above, limb in itertools.pairwise(a):
        is_whole &= jnp.floor(above) == above
        floors.append(jnp.where(is_whole, jnp.floor(limb), 0.0))
    return _sum(3, enumerate(floors))


def _floor_and_remainder(a: Limbs, b: Limbs) -> tuple[list[Array], list[Array]]:
    whole = _floor(_to_53_bits(_divide(a, b, 3)))
    rest = _sum(4, enumerate(a), _products(_negative(whole[:2]), b, 4))[:3]
    over = jnp.where((rest[0] != 0) & ((rest[0] < 0) ^ (b[0] < 0)), 1.0, 0.0)
    return _add(whole, [-over], 3), _add(rest, [over * x for x in b], 3)


def _series(x: Limbs, coefficients: Sequence[float], precise: int) -> Limbs:
    """By Horner's rule. Only the first `precise` terms are large enough to need two limbs."""
    total = [functools.reduce(lambda total, c: total * x[0] + c, map(np.float32, coefficients[: precise - 1 : -1]))]
    for coefficient in coefficients[precise - 1 :: -1]:
        total = _sum(2, enumerate(_present(limbs_of(coefficient, 2))), _products(total, x))
    return total


def _exp(a: Limbs) -> list[Array]:
    power = jnp.floor(a[0] * (1 / math.log(2)) + 0.5)
    rest = _sum(2, enumerate(a), _products([-power], limbs_of(math.log(2), 2)))
    scale = jnp.where(jnp.abs(power) < 126, _two_to(power.astype(jnp.int32)), np.nan)
    return [x * scale for x in _series(rest, [1 / math.factorial(n) for n in range(10)], 4)]


def _log(a: Limbs, base: float = math.e) -> list[Array]:
    power = _exponent(a[0] * math.sqrt(2))
    near_1 = [x * jnp.where((a[0] > 0) & (power < 127), _two_to(-power), np.nan) for x in a[:2]]
    z = _divide(_sum(2, enumerate([near_1[0] - 1, *near_1[1:]])), _add(near_1, [_ONE]))
    series = _series(_times(z, z), [2 / n / math.log(base) for n in range(1, 15, 2)], 2)
    whole = _products([power.astype(jnp.float32)], _present(limbs_of(math.log(2, base), 2)))
    return _sum(2, whole, _products(z, series))


def _power(a: Limbs, b: Limbs) -> list[Array]:
    size = _exp(_times(b, _log([jnp.where(a[0] < 0, -x, x) for x in a])))
    usual = jnp.power(a[0], b[0])
    return [jnp.where(usual > 0, x, jnp.where(usual < 0, -x, np.nan)) for x in size]


def _tanh(a: Limbs) -> list[Array]:
    square = _exp([2 * x for x in a])
    ratio = _divide(_add(square, [-_ONE]), _add(square, [_ONE]))
    return [jnp.where(jnp.abs(a[0]) < 2.0**-12, x, y) for x, y in zip([*a, 0.0], ratio, strict=False)]


def _to_53_bits(a: Limbs) -> Limbs:
    if len(a) < 3:
        a = [*a, *[jnp.zeros_like(a[0])] * 2]
    is_under = (a[1] != 0) & ((a[1] < 0) ^ (a[0] < 0))  # which tells only at a power of 2
    power = jnp.maximum(_exponent(jnp.where(is_under, a[0] * (1 - 2.0**-24), a[0])), -70) - 52
    middle, low = (x * _two_to(-power) for x in a[1:3])
    whole = _even(middle)
    high, middle, low = _sum(3, enumerate([a[0], *(x * _two_to(power) for x in (whole, _even(middle - whole + low)))]))
    # Where the middle limb is half a unit of the first, the last one decides which float32 is nearest.
    is_past_tie = (kept(jnp, high + 2 * middle) - high == 2 * middle) & (low != 0) & ~((low < 0) ^ (middle < 0))
    step = jnp.where(is_past_tie, 2 * middle, 0.0)
    return [high + step, *_two_sum(middle - step, low)]


def _present(limbs: Limbs) -> list[Array]:
    """Without the lower limbs that are known to be 0."""
    return [limbs[0], *(x for x in limbs[1:] if not (isinstance(x, np.float32) and x == 0))]


# Each takes how many limbs are wanted, then its arguments. From "exp" on, the result has some 33 good bits.
FUNCTIONS: dict[str, Callable[..., Limbs]] = {
    "add": lambda count, a, b: _add(a, b, count),
    "sub": lambda count, a, b: _add(a, _negative(b), count),
    "mul": lambda count, a, b: _times(a, b, count),
    "div": lambda count, a, b: _divide(a, b, count),
    "sqrt": lambda count, a: _solve(a, jnp.sqrt(a[0]), None, count),
    "floor": lambda count, a: _floor(a),
    "floordiv": lambda count, a, b: _floor_and_remainder(a, b)[0],
    "mod": lambda count, a, b: _floor_and_remainder(a, b)[1],
    "exp": lambda count, a: _exp(a),
    "log": lambda count, a: _log(a),
    "log2": lambda count, a: _log(a, 2),
    "log10": lambda count, a: _log(a, 10),
    "log1p": lambda count, a: _log(_add(a, [_ONE])),
    "pow": lambda count, a, b: _power(a, b),
    "tanh": lambda count, a: _tanh(a),
}


def rounded(name: str, usual: Callable[..., Array], xp: Any, *args: Array) -> Array:
    """The float32 nearest to the function's value. `usual` is its plain form, for where that is not finite."""
    result = FUNCTIONS[name](2, *_at_one_shape([[x] for x in args]))[0]
    return jnp.where(jnp.abs(result) < np.inf, result, usual(xp, *args))


def in_float64(name: str, usual: Callable[..., Array], xp: Any, *limbs: Array) -> tuple[Array, ...]:
    """Three limbs, from three for each argument. It gives no gradient."""
    limbs = tuple(x if isinstance(x, np.float32) else lax.stop_gradient(x) for x in limbs)
    args = _at_one_shape([_present(limbs[at : at + 3]) for at in range(0, len(limbs), 3)])
    result = _to_53_bits(FUNCTIONS[name](3, *args))
    is_finite = jnp.abs(result[0]) < np.inf
    return tuple(jnp.where(is_finite, *pair) for pair in zip(result, (usual(xp, *limbs[::3]), 0.0, 0.0), strict=True))
