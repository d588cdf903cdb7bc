"""exp and log to float32's accuracy, for the chips whose own are rough."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from jax_kernels.arrays import Array

_BIAS, _FRACTION_BITS = 127, 23  # of a float32
# Of x**4 down to x**0 in (2**x - 1) / x, fitted on [0, 1] so that 2**x is within 1.4 units in the last place.
_COEFFICIENTS = (0.00186713, 0.009017031, 0.055799913, 0.24016444, 0.6931513)


def exp(x: Array) -> Array:
    """By products and sums alone, for x up to 88. It is exactly 1 at 0, and 0 at -inf."""
    power = jnp.maximum(x * math.log2(math.e), -_BIAS)
    whole = jnp.floor(power)
    fraction = power - whole
    slope: Array = _COEFFICIENTS[0]
    for coefficient in _COEFFICIENTS[1:]:
        slope = slope * fraction + coefficient
    scale = lax.bitcast_convert_type((whole.astype(jnp.int32) + _BIAS) << _FRACTION_BITS, jnp.float32)
    return (slope * fraction + 1) * scale


def log(x: Array) -> Array:
    """The device's own, and one step of Newton's method, which squares its error."""
    rough = jnp.log(x)
    return rough + (x * exp(-rough) - 1)
