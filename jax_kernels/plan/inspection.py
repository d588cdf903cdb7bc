"""A mask by itself, as the transports call it: `fn(view, target, *operands) -> arrays`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, pad_to_multiple
from jax_kernels.expr import block_maps
from jax_kernels.expr.nodes import Expr, constant, evaluate
from jax_kernels.expr.parse import ARGUMENTS, Reader
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier
from jax_kernels.plan.planner import plan
from jax_kernels.target import Target

_TILE = 256
_TILES_AT_ONCE = 1 << 20  # bounds the host's memory


class View(NamedTuple):
    mask: str
    batch: int
    heads: int
    q_len: int
    kv_len: int
    details: tuple[int, ...] = ()  # whatever else the function asks for

    def read(self, operands: Sequence[Array], arguments: Mapping[str, Expr] = ARGUMENTS) -> tuple[Expr, Scope]:
        scope = Scope(self.batch, self.heads, self.q_len, self.kv_len)
        mask = Reader(scope, operands).read(self.mask, arguments)
        block_maps.check(mask, scope)
        return mask, scope


def dense(view: View, target: Target, *operands: Array) -> tuple[Array]:
    """bool [B or 1, H or 1, q_len, kv_len]."""
    mask, scope = view.read(operands)
    return (scope.pairs(mask, jnp.arange(view.q_len, dtype=jnp.int32)),)


def dense_on_host(view: View, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The same for a tiny mask, in NumPy, with no compile. Its axes broadcast to [B, H, q_len, kv_len]."""
    mask, scope = view.read(operands)
    grid = np.indices((view.batch, view.heads, view.q_len, view.kv_len), np.int32, sparse=True)
    positions = dict(zip(("b", "h", "q", "kv"), grid, strict=True))
    return evaluate(mask, lambda node, *at: scope.take(node, *at) if node.is_take else positions[node.op], np)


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
            return total + (scope.at(mask, positions) & (q < view.q_len) & (kv < view.kv_len)).sum(dtype=jnp.int32)

        in_full_tiles = full[index] * _TILE * (q < view.q_len).sum(dtype=jnp.int32)
        return lax.fori_loop(full[index], count[index], add_tile, in_full_tiles)

    return (lax.map(in_row, jnp.arange(count.size, dtype=jnp.int32)).reshape(batch, heads, rows),)


def picture(view: View, target: Target, *operands: Array) -> tuple[Array, Array, Array]:
    """One head, in pixels that each cover `stride` tokens or `span` tiles a side.

    Gives whether one pair in each pixel of tokens attends, whether any tile in each pixel of tiles is not
    empty, and whether all are full. The details are (example, head, tile, span, stride).
    """
    example, head, tile, span, stride = view.details
    mask, scope = view.read(operands, {**ARGUMENTS, "b": constant(example), "h": constant(head)})

    q, kv = np.ogrid[0 : view.q_len : stride, 0 : view.kv_len : stride]
    # Scattered within the pixel: at its corner, a mask with a period that divides the stride would be solid.
    within = np.random.default_rng(0).integers(stride, size=(2, q.size, kv.size))
    places = {
        "q": np.minimum(q + within[0], view.q_len - 1),
        "kv": np.minimum(kv + within[1], view.kv_len - 1),
    }
    pairs = scope.at(mask, {side: jnp.asarray(place, jnp.int32) for side, place in places.items()})

    classifier = Classifier(mask, scope, tile, tile)
    rows, columns = classifier.shape[2:]
    band = span * max(1, _TILES_AT_ONCE // (span * columns)) if mask.is_static else rows

    def pixels(tiles: Array) -> Array:
        tiles = pad_to_multiple(pad_to_multiple(tiles[0, 0], span, 0, mode="edge"), span, 1, mode="edge")
        return tiles.reshape(-1, span, tiles.shape[1] // span, span)

    bands = (classifier.classify(slice(first, first + band)) for first in range(0, rows, band))
    some, full = zip(*((pixels(some).any((1, 3)), pixels(full).all((1, 3))) for some, full in bands), strict=True)
    return jnp.broadcast_to(pairs, within.shape[1:]), jnp.concatenate(some), jnp.concatenate(full)
