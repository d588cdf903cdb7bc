"""Sorts that compile quickly at any length.

The TPU compiler unrolls its own sort, and takes minutes over some tens of thousands of elements.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.target import Target

LONGEST_UNROLLED = 4096


def sort_by(key: jax.Array, *values: jax.Array, target: Target) -> tuple[jax.Array, ...]:
    """`key` and `values`, all int32 [n], in the order of `key`. It is stable."""
    if target.platform != "tpu" or len(key) <= LONGEST_UNROLLED:
        return lax.sort((key, *values), num_keys=1)
    return bitonic_sort_by(key, *values)


def sorted_rows(rows: jax.Array, target: Target) -> jax.Array:
    """Of int32, along the last axis."""
    if target.platform != "tpu" or rows.shape[-1] <= LONGEST_UNROLLED:
        return _sorted(rows)
    return lax.platform_dependent(rows, tpu=merged_pieces, default=_sorted)  # the host works out `estimate`'s plans


def _sorted(rows: jax.Array) -> jax.Array:
    return lax.sort(rows, is_stable=False)


def merged_pieces(rows: jax.Array, piece: int = LONGEST_UNROLLED) -> jax.Array:
    """A bitonic network makes the exchanges between pieces, and XLA's sort all those within one."""
    length, size = rows.shape[-1], 1 << (rows.shape[-1] - 1).bit_length()
    x = jnp.pad(rows.reshape(-1, length), [(0, 0), (0, size - length)], constant_values=np.iinfo(np.int32).max)
    x = _sorted(x.reshape(-1, piece))
    for level in range((size // piece).bit_length() - 1):
        for bit in range(level, -1, -1):
            low, high = jnp.unstack(x.reshape(-1, 2, 1 << bit, piece), axis=1)
            high = high[:, ::-1, ::-1] if bit == level else high
            x = jnp.stack([jnp.minimum(low, high), jnp.maximum(low, high)], 1)
        x = _sorted(x.reshape(-1, piece))
    return x.reshape(*rows.shape[:-1], size)[..., :length]


def bitonic_sort_by(key: jax.Array, *values: jax.Array) -> tuple[jax.Array, ...]:
    """The sorting network as one loop over its passes."""
    count, levels = len(key), max(len(key) - 1, 1).bit_length()
    position = jnp.arange(1 << levels, dtype=jnp.int32)
    padding = (0, len(position) - count)
    # Ties go by position, which also keeps the padding last.
    arrays = [jnp.pad(key, padding, constant_values=np.iinfo(np.int32).max), position]
    arrays += [jnp.pad(value, padding) for value in values]

    def exchange(arrays: list[jax.Array], step: jax.Array) -> tuple[list[jax.Array], None]:
        run, distance = step
        is_upper = position & distance != 0
        others = [jnp.where(is_upper, jnp.roll(x, distance), jnp.roll(x, -distance)) for x in arrays]
        is_greater = (arrays[0] > others[0]) | ((arrays[0] == others[0]) & (arrays[1] > others[1]))
        wants_greater = is_upper == (position & run == 0)
        return [jnp.where(is_greater == wants_greater, *pair) for pair in zip(arrays, others, strict=True)], None

    passes = [(2 << level, 1 << bit) for level in range(levels) for bit in range(level, -1, -1)]
    (key, _, *rest), _ = lax.scan(exchange, arrays, jnp.array(passes, jnp.int32))
    return tuple(x[:count] for x in (key, *rest))
