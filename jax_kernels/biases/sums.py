"""Sums of gradients that give the same bits on every run."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array


def by_diagonal(tiles: Array) -> Array:
    """From [..., queries, keys] to [..., queries + keys - 1], by `q - kv` from the least to the greatest."""
    *leading, rows, columns = tiles.shape
    padded = jnp.pad(tiles[..., ::-1], [(0, 0)] * (tiles.ndim - 1) + [(0, rows)])
    skewed = padded.reshape(*leading, -1)[..., :-rows].reshape(*leading, rows, rows + columns - 1)
    return skewed.sum(-2)


def by_index(shape: tuple[int, ...], indices: tuple[Array, ...], values: Array) -> Array:
    """A scatter that sorts and sums first, since a GPU adds to one element in no fixed order."""
    *keys, values = (x.reshape(-1) for x in jnp.broadcast_arrays(*indices, values))
    *keys, values = lax.sort((*keys, values), num_keys=len(keys), is_stable=True)
    differs = functools.reduce(jnp.logical_or, [key[1:] != key[:-1] for key in keys])

    def within_runs(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
        return before[0] | after[0], jnp.where(after[0], after[1], before[1] + after[1])

    _, totals = lax.associative_scan(within_runs, (jnp.concatenate([np.ones(1, bool), differs]), values))
    is_last = jnp.concatenate([differs, np.ones(1, bool)])
    places = jnp.where(is_last, keys[0], shape[0]), *keys[1:]
    return jnp.zeros(shape, values.dtype).at[places].set(totals, mode="drop")


def take_in_order(table: Array, indices: tuple[Array, ...]) -> Array:
    """`table[indices]`, whose gradient is summed by `by_index`."""
    take = jax.custom_vjp(lambda table, indices: table[indices])
    take.defvjp(
        lambda table, indices: (table[indices], indices),
        lambda indices, gradient: (by_index(table.shape, indices, gradient), None),
    )
    return take(table, indices)
