"""Block-sparse matmuls in plain XLA: loops that do the named tiles' work and no other."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.arrays import ceil_div, element, pad_to_multiple
from jax_kernels.backends.sorting import sort_by
from jax_kernels.target import Target

GATHERED_DEPTH = 512  # of one matmul over several of a row's tiles; deeper ones are no faster
SLAB = 256  # columns of one matmul; in cache, it runs at 1.5 times the rate of one over thousands
BATCH_ELEMENTS = 1 << 18  # gathered for one batch of sampled tiles, so that they stay in cache


def tile_side(side: int) -> int:
    return side


def _contract(pattern: str, left: jax.Array, right: jax.Array) -> jax.Array:
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(pattern, left, right, precision=lax.Precision.HIGHEST)


def multiply(
    tiles: jax.Array, rows: jax.Array, cols: jax.Array, dense: jax.Array, num_rows: int, target: Target
) -> jax.Array:
    count, height, depth = tiles.shape
    width = dense.shape[2]
    slabs = ceil_div(width, SLAB)
    dense = pad_to_multiple(dense, slabs)
    rows, cols, order = sort_by(rows, cols, jnp.arange(count, dtype=jnp.int32), target=target)
    starts = jnp.searchsorted(rows, jnp.arange(num_rows + 1, dtype=jnp.int32))
    # A row is taken in wide groups, then in narrower ones, so that no group is padded.
    widest = max(min(GATHERED_DEPTH // depth, count), 1)
    groups = sorted({widest, max(widest // 4, 1), 1}, reverse=True)

    def add_group(group: int, _: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        at, total = state
        left = element(tiles, lax.dynamic_slice_in_dim(order, at, group)).swapaxes(0, 1).reshape(height, -1)
        right = element(dense, lax.dynamic_slice_in_dim(cols, at, group)).reshape(group * depth, slabs, -1)
        product = _contract("smk,skn->smn", jnp.broadcast_to(left, (slabs, *left.shape)), right.swapaxes(0, 1))
        return at + group, total + product

    def one_row(span: tuple[jax.Array, jax.Array]) -> jax.Array:
        at, stop = span
        total = jnp.zeros((slabs, height, dense.shape[2] // slabs), jnp.float32)
        for group in groups:
            at, total = lax.fori_loop(0, (stop - at) // group, functools.partial(add_group, group), (at, total))
        return total.swapaxes(0, 1).reshape(height, -1)[:, :width].astype(dense.dtype)

    return lax.map(one_row, (starts[:-1], starts[1:]))


def sample(left: jax.Array, right: jax.Array, rows: jax.Array, cols: jax.Array, target: Target) -> jax.Array:
    def one_tile(at: tuple[jax.Array, jax.Array]) -> jax.Array:
        row, col = at
        tile = _contract("mk,nk->mn", element(left, jnp.minimum(row, len(left) - 1)), element(right, col))
        return jnp.where(row < len(left), tile, 0).astype(left.dtype)

    batch = min(BATCH_ELEMENTS // (left[0].size + right[0].size), len(rows))
    return lax.map(one_tile, (rows, cols), batch_size=batch if batch > 1 else None)
