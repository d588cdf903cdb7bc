"""Maps of blocks that are derived rather than given."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels import limits
from jax_kernels.arrays import Array
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope


def listed(indices: Array, kv_blocks: int) -> Array:
    """[..., q_blocks, k] block numbers as a bool [..., q_blocks, kv_blocks]. Others than these name nothing."""

    def compared(indices: Array) -> Array:
        """With 32 blocks in a word, so that a number meets a 32nd as many."""
        shift = ((kv_blocks - 1) // 32).bit_length()
        bits = jnp.where((indices >= 0) & (indices < kv_blocks), 1 << (indices >> shift & 31), 0)
        is_own = (indices & (1 << shift) - 1)[..., None] == jnp.arange(1 << shift, dtype=jnp.int32)
        words = lax.reduce(jnp.where(is_own, bits[..., None], 0), np.int32(0), lax.bitwise_or, (indices.ndim - 1,))
        blocks = words[..., None, :] >> jnp.arange(32, dtype=jnp.int32)[:, None] & 1
        return blocks.reshape(*indices.shape[:-1], 32 << shift)[..., :kv_blocks] == 1

    def scattered(indices: Array) -> Array:
        blocks = jnp.zeros((*indices.shape[:-1], kv_blocks), bool)
        rows = jnp.indices(indices.shape, jnp.int32, sparse=True)[:-1]
        return blocks.at[(*rows, indices)].set(True, mode="drop", wrap_negative_indices=False)

    # A TPU scatters one element at a time. A CPU would store the comparisons, cubic in a BlockMask's blocks.
    return lax.platform_dependent(indices, tpu=compared, default=scattered)


def mapped(scope: Scope, *exprs: Expr) -> Scope:
    """With maps in the place of the lists that these read."""
    tables = list(scope.tables)
    for number in sorted({node.value for expr in exprs for node in expr.walk() if scope.reads_lists(node)}):
        limits.check_table("a map of blocks", tables[number].size)
        tables[number] = listed(tables[number].indices, tables[number].blocks)
    return replace(scope, tables=tables)


def _mix(x: np.ndarray) -> np.ndarray:
    """One output of SplitMix64 for each state. Trained models depend on these bits: never change them."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def bigbird(
    q_blocks: int, kv_blocks: int, window_blocks: int, global_blocks: int, random_blocks: int, seed: int
) -> np.ndarray:
    """bool [q_blocks, kv_blocks]. A row's random blocks are distinct, and outside its window and the globals."""
    limits.check_table("BigBird's map of blocks", q_blocks * kv_blocks)
    rows, columns = np.arange(q_blocks), np.arange(kv_blocks)
    first = rows[:, None] - window_blocks // 2
    blocks = (columns >= first) & (columns < first + window_blocks)
    blocks[:global_blocks] = True
    blocks[:, :global_blocks] = True

    missing = np.minimum(random_blocks, kv_blocks - blocks.sum(1))
    state = _mix(_mix(np.array([seed % 2**64], np.uint64)) + rows.astype(np.uint64))
    while missing.any():
        state = _mix(state)
        drawn = (state % np.uint64(kv_blocks)).astype(np.int64)
        accepted = (missing > 0) & ~blocks[rows, drawn]
        blocks[rows[accepted], drawn[accepted]] = True
        missing -= accepted
    return blocks
