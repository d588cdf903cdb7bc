"""Finds or counts the pairs at which a condition holds, and visits only the tiles that may have one."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.expr import distances, lookups, ranges
from jax_kernels.expr.nodes import FALSE, Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier, widened
from jax_kernels.plan.planner import plan
from jax_kernels.target import Target

_TILE = 256
_TILES_AT_ONCE = 1 << 20  # bounds the host's memory


def counts(condition: Expr, scope: Scope, target: Target) -> Array:
    """How many each query has: int32 [B or 1, H or 1, q_len]."""
    outline = widened(condition, lambda part: ranges.is_exact(part) and not lookups.is_irregular(part, scope))
    schedule = plan(outline, scope, target, _TILE, _TILE)
    shape = (*scope.groups(condition), 1, schedule.count.shape[3])
    start, full, count = (jnp.broadcast_to(x, shape).ravel() for x in schedule[1:4])
    full = full if outline == condition else jnp.zeros_like(full)
    tiles, offsets = jnp.asarray(schedule.tiles), jnp.arange(_TILE, dtype=jnp.int32)

    def in_row(index: Array) -> Array:
        b, h, _, row = jnp.unravel_index(index, shape)

        def add_tile(slot: Array, total: Array) -> Array:
            kv = tiles[start[index] + slot] * _TILE + offsets
            holds = scope.at(condition, {"b": b, "h": h, "q": (row * _TILE + offsets)[:, None], "kv": kv[None]})
            return total + (holds & (kv[None] < scope.kv_len)).sum(1, dtype=jnp.int32)

        return lax.fori_loop(full[index], count[index], add_tile, jnp.full(_TILE, full[index] * _TILE))

    return lax.map(in_row, jnp.arange(count.size, dtype=jnp.int32)).reshape(*shape[:2], -1)[..., : scope.q_len]


def first_query(condition: Expr, scope: Scope) -> int | None:
    """A query that has such a pair, if any does. The host works it out, so the condition is static and exact."""
    if condition == FALSE:
        return None
    if distances.goes_by_distance(condition):
        found = np.flatnonzero(distances.tabulated(condition, scope, np).any((0, 1)))
        return max(0, int(found[0]) - scope.kv_len + 1) if found.size else None
    classifier = Classifier(condition, scope, _TILE, _TILE)
    batch, heads, rows, columns = classifier.shape
    band, offsets = max(1, _TILES_AT_ONCE // (batch * heads * columns)), np.arange(_TILE, dtype=np.int32)
    for first in range(0, rows, band):
        for b, h, row, column in np.argwhere(classifier.classify(slice(first, first + band))[0]).astype(np.int32):
            q = np.minimum((first + row) * _TILE + offsets, scope.q_len - 1)
            kv = np.minimum(column * _TILE + offsets, scope.kv_len - 1)
            holds = scope.at(condition, {"b": b, "h": h, "q": q[:, None], "kv": kv[None]}, xp=np)
            if (of_queries := np.broadcast_to(holds, (_TILE, _TILE)).any(1)).any():
                return int(q[of_queries][0])
    return None
