"""Functions that Pallas does not lower for every chip, from those that it does, to a few units in the last place.

Each has its own slope, so that no branch which a `where` discards can put a NaN into a gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array

Function = Callable[..., Array]

FUNCTIONS: dict[str, Function] = {"sin": jnp.sin, "cos": jnp.cos, "tan": jnp.tan}

# Polynomials, lowest power first, that interpolate at Chebyshev's points to within 2e-7.
# fmt: off
_ATAN = (1.0, -0.33333308, 0.19998182, -0.14239514, 0.10569685, -0.06025935)  # atan(x) / x by x * x, to tan(pi / 8)
_ERF = (  # erf(x) / x by x * x, to 1
    1.1283791, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643, 7.875875e-05,
)
_ERFCX = (  # erfcx(x) / t by t - 0.5, where t = 2 / (2 + x)
    0.51079136, 0.6871606, 0.5589438, 0.14577399, -0.17205298, -0.103799455, 0.09816621, 0.05517312, -0.078008085,
    -0.018823354, 0.045351338,
)
_ERFINV = (  # erfinv(x) / x by w - 2.5, where w = -log(1 - x * x) is under 5
    1.5014094, 0.24664028, -0.004177393, -0.0012527264, 0.00021834939, -4.97242e-06, -3.4639852e-06, 4.6813136e-07,
    2.3335968e-08, -8.931926e-09,
)
_ERFINV_TAIL = (  # r * erfinv(x) / x by r - 0.25, where r = 1 / sqrt(w)
    0.959946, -0.19818805, 0.08060671, 0.5650531, -0.5670063, 6.164451, 37.03661, 30.915188, -872.5322, -1077.0538,
    8478.274,
)
_LGAMMA = (  # lgamma(2 + x) / x by x, to 1
    0.42278433, 0.32246685, -0.067348234, 0.02054719, -0.0072457725, 0.0025625397, -0.00073376956, 0.00011405059,
)
# fmt: on
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_STIRLING_FROM = 4
_EIGHTH_TURN = 0.78515625  # pi / 4 in 8 bits, so that its small multiples are exact
_HUGE = 2.0**24  # beside which 1 is lost
_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)


def _with_slopes(*slopes: Function) -> Callable[[Function], Function]:
    """Files a function. Each slope takes its result and then its arguments."""

    def file(plain: Function) -> Function:
        function = jax.custom_jvp(plain)

        @function.defjvp
        def differentiate(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            result = function(*args)
            terms = [slope(result, *args) * tangent for slope, tangent in zip(slopes, tangents, strict=True)]
            return result, functools.reduce(jnp.add, terms)

        FUNCTIONS[plain.__name__] = function
        return function

    return file


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    return functools.reduce(lambda total, c: total * x + c, map(np.float32, coefficients[::-1]))


def _signed_like(x: Array, size: Array) -> Array:
    return jnp.where(x < 0, -size, size)


def _ratio(x: Array, y: Array) -> Array:
    """0 where x is."""
    return jnp.where(x == 0, 0.0, x / y)


def _cathetus(x: Array) -> Array:
    return jnp.sqrt((1 - x) * (1 + x))


def is_negative(x: Array) -> Array:
    """True of -0.0 too."""
    return (x < 0) | (1 / x < 0)


@_with_slopes(lambda y, x: jnp.exp(x))
def expm1(x: Array) -> Array:
    series = x * _polynomial([1 / math.factorial(n) for n in range(1, 9)], x)
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.exp(x) - 1)


def _half_exp(x: Array) -> Array:
    """exp(|x|) / 2, which is finite a little further than exp is."""
    is_large = jnp.abs(x) > 64
    return jnp.exp(jnp.abs(x) - jnp.where(is_large, 1.0, 0.0)) * jnp.where(is_large, math.e / 2, 0.5)


@_with_slopes(lambda y, x: cosh(x))
def sinh(x: Array) -> Array:
    series, half = x * _polynomial([1 / math.factorial(n) for n in range(1, 11, 2)], x * x), _half_exp(x)
    return jnp.where(jnp.abs(x) < 1, series, _signed_like(x, half - 0.25 / half))


@_with_slopes(lambda y, x: sinh(x))
def cosh(x: Array) -> Array:
    half = _half_exp(x)
    return half + 0.25 / half


@_with_slopes(lambda r, x, y: _ratio(x, r), lambda r, x, y: _ratio(y, r))
def hypot(x: Array, y: Array) -> Array:
    """Scaled by a power of 2, so that whole numbers give a whole number where they should."""
    large = jnp.maximum(jnp.abs(x), jnp.abs(y))
    scale = jnp.where(large > 2.0**60, 2.0**-70, jnp.where(large < 2.0**-40, 2.0**80, 1.0))
    length = jnp.sqrt((x * scale) * (x * scale) + (y * scale) * (y * scale)) / scale
    return jnp.where((jnp.abs(x) == np.inf) | (jnp.abs(y) == np.inf), np.inf, length)


@_with_slopes(lambda y, x: 1 / hypot(x, np.float32(1)))
def asinh(x: Array) -> Array:
    size = jnp.abs(x)
    near = jnp.log1p(size + x * x / (1 + jnp.sqrt(1 + x * x)))
    return _signed_like(x, jnp.where(size > _HUGE, jnp.log(size) + math.log(2), near))


@_with_slopes(lambda y, x: 1 / jnp.sqrt((x - 1) * (x + 1)))
def acosh(x: Array) -> Array:
    near = jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))
    return jnp.where(x > _HUGE, jnp.log(x) + math.log(2), near)


@_with_slopes(lambda y, x: 1 / ((1 - x) * (1 + x)))
def atanh(x: Array) -> Array:
    size = jnp.abs(x)
    return _signed_like(x, 0.5 * jnp.log1p(2 * size / (1 - size)))


@_with_slopes(lambda a, y, x: _ratio(x, x * x + y * y), lambda a, y, x: _ratio(-y, x * x + y * y))
def atan2(y: Array, x: Array) -> Array:
    """Whole eighths of a turn, and a rest. So the axes and the diagonals, where buckets end, are rounded correctly."""
    small, large = jnp.minimum(jnp.abs(x), jnp.abs(y)), jnp.maximum(jnp.abs(x), jnp.abs(y))
    tangent = jnp.where((small == large) & (large > 0), 1.0, _ratio(small, large))
    is_far = tangent > _ROOT_2 - 1
    tangent = jnp.where(is_far, (tangent - 1) / (tangent + 1), tangent)
    eighths, rest = jnp.where(is_far, 1.0, 0.0), tangent * _polynomial(_ATAN, tangent * tangent)
    for is_mirrored, mirror in ((jnp.abs(y) > jnp.abs(x), 2), (is_negative(x), 4)):
        eighths, rest = jnp.where(is_mirrored, mirror - eighths, eighths), jnp.where(is_mirrored, -rest, rest)
    angle = eighths * _EIGHTH_TURN + (eighths * (math.pi / 4 - _EIGHTH_TURN) + rest)
    return jnp.where(is_negative(y), -angle, angle)


@_with_slopes(lambda y, x: 1 / _cathetus(x))
def asin(x: Array) -> Array:
    return atan2(x, _cathetus(x))


@_with_slopes(lambda y, x: -1 / _cathetus(x))
def acos(x: Array) -> Array:
    return atan2(_cathetus(x), x)


def _sinc_slope(y: Array, x: Array) -> Array:
    series = _polynomial([(-1) ** (n // 2) * n * math.pi**n / math.factorial(n + 1) for n in range(2, 12, 2)], x * x)
    return jnp.where(jnp.abs(x) < 0.25, x * series, (jnp.cos(math.pi * x) - y) / x)


@_with_slopes(_sinc_slope)
def sinc(x: Array) -> Array:
    return jnp.where(x == 0, 1.0, jnp.sin(math.pi * x) / (math.pi * x))


def _bell(x: Array) -> Array:
    return (2 / _ROOT_PI) * jnp.exp(-x * x)


def _scaled_tail(x: Array) -> Array:
    """erfcx(|x|)."""
    t = 2 / (2 + jnp.abs(x))
    return t * _polynomial(_ERFCX, t - 0.5)


@_with_slopes(lambda y, x: -_bell(x))
def erfc(x: Array) -> Array:
    tail = jnp.exp(-x * x) * _scaled_tail(x)
    return jnp.where(x == 0, 1.0, jnp.where(x < 0, 2 - tail, tail))


@_with_slopes(lambda y, x: _bell(x))
def erf(x: Array) -> Array:
    far = _signed_like(x, 1 - jnp.exp(-x * x) * _scaled_tail(x))
    return jnp.where(jnp.abs(x) < 1, x * _polynomial(_ERF, x * x), far)


@_with_slopes(lambda y, x: 2 * x * y - 2 / _ROOT_PI)
def erfcx(x: Array) -> Array:
    tail = _scaled_tail(x)
    return jnp.where(x < 0, 2 * jnp.exp(x * x) - tail, tail)


@_with_slopes(lambda y, x: (_ROOT_2 / _ROOT_PI) / erfcx(-x / _ROOT_2))
def log_ndtr(x: Array) -> Array:
    tail = 0.5 * _scaled_tail(x / _ROOT_2)
    return jnp.where(x < 0, jnp.log(tail) - 0.5 * x * x, jnp.log1p(-tail * jnp.exp(-0.5 * x * x)))


def _inverse_erf(x: Array, gap: Array) -> Array:
    """`gap` is 1 - x * x."""
    w = -jnp.log(gap)
    root = jnp.sqrt(w)
    tail = root * _polynomial(_ERFINV_TAIL, jnp.maximum(1 / root, 0.1) - 0.25)
    return x * jnp.where(w < 5, _polynomial(_ERFINV, w - 2.5), tail)


@_with_slopes(lambda y, x: 1 / _bell(y))
def erfinv(x: Array) -> Array:
    return _inverse_erf(x, (1 - x) * (1 + x))


@_with_slopes(lambda y, p: _ROOT_2 * _ROOT_PI * jnp.exp(0.5 * y * y))
def ndtri(p: Array) -> Array:
    return _ROOT_2 * _inverse_erf(2 * p - 1, 4 * p * (1 - p))


def _for_stirling(x: Array) -> tuple[Array, Array, list[Array]]:
    """(whether x is small, a number large enough for Stirling's series, the steps up to that from a small x).

    A negative x is first reflected to 1 - x.
    """
    x = jnp.where(x < 0, 1 - x, x)
    is_small = x < _STIRLING_FROM
    return is_small, jnp.where(is_small, x + _STIRLING_FROM, x), [x + step for step in range(_STIRLING_FROM)]


def _half_turns(x: Array) -> Array:
    """pi * x, less whole multiples of pi."""
    return math.pi * (x - jnp.floor(x + 0.5))


def _trigamma(x: Array) -> Array:
    is_small, z, steps = _for_stirling(x)
    series = (0.5 / z + _polynomial([1, *_BERNOULLI.values()], 1 / (z * z))) / z
    value = series + jnp.where(is_small, sum(1 / (step * step) for step in steps), 0.0)
    sine = jnp.sin(_half_turns(x))
    return jnp.where(x < 0, math.pi**2 / (sine * sine) - value, value)


@_with_slopes(lambda y, x: _trigamma(x))
def digamma(x: Array) -> Array:
    is_small, z, steps = _for_stirling(x)
    series = jnp.log(z) - 0.5 / z - _polynomial([0, *(b / n for n, b in _BERNOULLI.items())], 1 / (z * z))
    value, angle = series - jnp.where(is_small, sum(1 / step for step in steps), 0.0), _half_turns(x)
    return jnp.where(x < 0, jnp.where(angle == 0, np.nan, value - math.pi / jnp.tan(angle)), value)


@_with_slopes(lambda y, x: digamma(x))
def lgamma(x: Array) -> Array:
    is_small, z, steps = _for_stirling(x)
    series = _polynomial([b / (n * (n - 1)) for n, b in _BERNOULLI.items()], 1 / (z * z)) / z
    value = (z - 0.5) * (jnp.log(z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + series
    size, part = steps[0], steps[0] - jnp.floor(steps[0])
    below = jnp.where(size < 1, size * (size + 1), jnp.where(size < 2, size, 1.0))
    from_2 = jnp.where(size < 3, -jnp.log(below), jnp.log(size - 1))
    value = jnp.where(is_small, part * _polynomial(_LGAMMA, part) + from_2, value)
    reflected = math.log(math.pi) - jnp.log(jnp.abs(jnp.sin(_half_turns(x)))) - value
    return jnp.where(x == -np.inf, np.inf, jnp.where(x < 0, reflected, value))
