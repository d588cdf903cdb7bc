"""A mask by itself, as the transports call it: `fn(view, target, *operands) -> arrays`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jax_kernels.planner import plan
from jax_kernels.predicate import Array, Expr
from jax_kernels.scope import Scope
from jax_kernels.source import Reader
from jax_kernels.target import Target

_TILE = 256


class View(NamedTuple):
    mask: str
    batch: int
    heads: int
    q_len: int
    kv_len: int

    def read(self, operands: Sequence[Array]) -> tuple[Expr, Scope]:
        scope = Scope(self.batch, self.heads, self.q_len, self.kv_len)
        return Reader(scope, operands).read(self.mask), scope


def dense(view: View, target: Target, *operands: Array) -> tuple[Array]:
    """bool [B or 1, H or 1, q_len, kv_len]."""
    mask, scope = view.read(operands)
    return (scope.pairs(mask, jnp.arange(view.q_len, dtype=jnp.int32)),)


def pair_counts(view: View, target: Target, *operands: Array) -> tuple[Array]:
    """How many pairs attend in each row of tiles, int32 [B or 1, H or 1, rows]. Visits only partial tiles."""
    mask, scope = view.read(operands)
    schedule = plan(mask, scope, target, _TILE, _TILE)
    tiles, start, full, count = (jnp.asarray(array).reshape(-1) for array in schedule[:4])
    batch, heads, _, rows = schedule.count.shape
    offsets = jnp.arange(_TILE, dtype=jnp.int32)

    def in_row(index: Array) -> Array:
        q = (index % rows * _TILE + offsets)[:, None]

        def add_tile(slot: Array, total: Array) -> Array:
            kv = (tiles[start[index] + slot] * _TILE + offsets)[None, :]
            positions = {"b": index // rows // heads, "h": index // rows % heads, "q": q, "kv": kv}
            return total + (scope.at(mask, positions) & (q < view.q_len) & (kv < view.kv_len)).sum(
                dtype=jnp.int32
            )

        in_full_tiles = full[index] * _TILE * (q < view.q_len).sum(dtype=jnp.int32)
        return lax.fori_loop(full[index], count[index], add_tile, in_full_tiles)

    return (lax.map(in_row, jnp.arange(count.size, dtype=jnp.int32)).reshape(batch, heads, rows),)
