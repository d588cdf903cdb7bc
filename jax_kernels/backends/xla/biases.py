"""The gradients of the biases' tables. A step adds whole windows, since XLA:CPU scatters one index at a time."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.backends.xla.walk import Step, Walk
from jax_kernels.biases import sums
from jax_kernels.expr.nodes import evaluate
from jax_kernels.problem import Bias

_WINDOWS = lax.ScatterDimensionNumbers((2, 3), (0, 1), (0, 1, 2, 3))


def _padded(walk: Walk) -> tuple[int, int]:
    """The queries and the keys, in whole tiles."""
    kv_len = walk.scope.kv_len
    return walk.shape[1] * walk.size.q_tile, kv_len + (0 if walk.schedule is None else -kv_len % walk.size.kv_tile)


def blank(walk: Walk, bias: Bias) -> Array:
    """Zeros for `add`: [B or 1, H or 1, rows, columns], unless the kind is "any"."""
    shape, (rows, columns) = walk.scope.tables[bias.table].shape, _padded(walk)
    sides = {"q": (1, rows), "kv": (1, columns), "distance": (1, rows + columns - 1), "pair": (rows, columns)}
    return jnp.zeros(shape if bias.kind == "any" else (*shape[:2], *sides[bias.kind]), jnp.float32)


def add(step: Step, bias: Bias, total: Array, pairs: Array) -> Array:
    """`pairs` is [heads, q_tile, keys], and 0 for all padding."""
    row = step.row
    if bias.kind == "any":
        return _add_by_index(step, bias, total, pairs)
    heads = row.heads
    if total.shape[:2] == (1, 1):
        heads, pairs = heads[:1], pairs.sum(0, keepdims=True)
    tiles = jnp.moveaxis(pairs.reshape(*pairs.shape[:2], step.slots, -1), 2, 1)  # [heads, slots, queries, keys]
    q, kv = row.number * row.size.q_tile, step.kv[:: tiles.shape[3]]
    if bias.kind == "q":
        windows, corner = pairs.sum(2)[:, None, None], (0, q)
    elif bias.kind == "kv":
        windows, corner = tiles.sum(2, keepdims=True), (0, kv)
    elif bias.kind == "distance":
        windows, corner = sums.by_diagonal(tiles)[:, :, None], (0, q - kv + (_padded(row.walk)[1] - tiles.shape[3]))
    else:
        windows, corner = tiles, (q, kv)
    corners = [jnp.broadcast_to(jnp.int32(x), windows.shape[:2]) for x in (*row.owners(total, heads[:, None]), *corner)]
    return lax.scatter_add(total, jnp.stack(corners, -1), windows, _WINDOWS, mode="promise_in_bounds")


def _add_by_index(step: Step, bias: Bias, total: Array, pairs: Array) -> Array:
    walk = step.row.walk
    given = zip(walk.terms.biases[bias].args, total.shape, strict=True)
    indices = tuple(jnp.clip(evaluate(index, step.leaf), 0, size - 1) for index, size in given)
    if walk.platform == "cuda":
        return total + sums.by_index(total.shape, indices, pairs)
    shape = np.broadcast_shapes((1, 1, 1), *(index.shape for index in indices))
    shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return total.at[tuple(jnp.broadcast_to(i, shape) for i in indices)].add(pairs.sum(shared, keepdims=True))


def trimmed(walk: Walk, bias: Bias, total: Array) -> Array:
    """In the shape of the bias's table."""
    scope = walk.scope
    if bias.kind in ("any", "pair"):
        return total if bias.kind == "any" else total[:, :, : scope.q_len, : scope.kv_len]
    first = _padded(walk)[1] - scope.kv_len if bias.kind == "distance" else 0
    return total[:, :, 0, first : first + scope.tables[bias.table].shape[2]]
