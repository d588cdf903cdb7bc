"""Small tools for arrays that may be NumPy's, on the host, or JAX's, in the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = Any  # NumPy's, JAX's or a kernel's reference; in a record, torch's too


def namespace(*arrays: Array) -> Any:
    """numpy where every array is on the host, else jax.numpy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def pad_to_multiple(x: Array, multiple: int, axis: int = -1, **mode: Any) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return namespace(x).pad(x, widths, **mode) if widths[axis][1] else x


def element(array: Array, *indices: Array) -> Array:
    """At indices that are known to be in range."""
    if hasattr(getattr(array, "aval", None), "inner_aval"):  # a kernel's reference
        return array[indices]
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def bytes_of(*arrays: Any) -> int:
    """Of arrays, or of their shapes and dtypes."""
    return sum(int(array.size) * array.dtype.itemsize for array in arrays)


def ceil_div(size: Any, step: int) -> Any:
    return (size + step - 1) // step


def changed_if(condition: Array, change: Callable[..., Any], state: Any, *others: Any) -> Any:
    """`change(state, *others) if condition else state`, for a condition that is rare.

    It is a loop of one turn or none, because XLA may copy what a `cond` passes through. The barrier keeps the compiler
    from lifting the work out of that loop.
    """

    def turn(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        is_due, given = lax.optimization_barrier((carry[0], others))
        return ~is_due, change(carry[1], *given)

    return lax.while_loop(lambda carry: carry[0], turn, (condition, state))[1]
