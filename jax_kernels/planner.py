"""From a mask to its schedule: on the host if the mask has no run-time values, else in the graph."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from jax_kernels import limits
from jax_kernels.classifier import Classifier
from jax_kernels.predicate import Array, Expr, namespace
from jax_kernels.schedule import Schedule
from jax_kernels.scope import Scope, pad_to_multiple
from jax_kernels.target import Target

_TILES_AT_ONCE = 1 << 20  # bounds the host's memory


def plan(mask: Expr, scope: Scope, target: Target, q_tile: int, kv_tile: int, chunk_tiles: int = 0) -> Schedule:
    """`chunk_tiles` cuts the keys into chunks of that many tiles; 0 leaves them whole."""
    classifier = Classifier(mask, scope, q_tile, kv_tile)
    chunk_tiles = chunk_tiles or classifier.shape[3]
    if mask.is_static:
        return _plan_on_host(classifier, chunk_tiles)
    limits.check_table("its lists of tiles", 4 * math.prod(classifier.shape))
    return _plan_in_graph(classifier, chunk_tiles, target)


def _kinds(some: Array, full: Array, chunk_tiles: int) -> tuple[Array, Array]:
    """(full, partial), each as [B, H, rows, chunks, chunk_tiles]."""
    kinds = (pad_to_multiple(kind, chunk_tiles) for kind in (full, some & ~full))
    full, partial = (kind.reshape(*kind.shape[:3], -1, chunk_tiles) for kind in kinds)
    return full, partial


def _by_chunk(per_list: Array) -> Array:
    return namespace(per_list).swapaxes(per_list, 2, 3).astype(np.int32)


def _plan_on_host(classifier: Classifier, chunk_tiles: int) -> Schedule:
    batch, heads, rows, columns = classifier.shape
    band = max(1, _TILES_AT_ONCE // (batch * heads * columns))
    tiles, starts, fulls, counts = [], [], [], []
    slots = 0
    for first in range(0, rows, band):
        full, partial = _kinds(*classifier.classify(slice(first, first + band)), chunk_tiles)
        found = np.flatnonzero(np.concatenate([full, partial], axis=-1))
        tiles.append((found % chunk_tiles).astype(np.int32))
        halves = np.bincount(found // chunk_tiles, minlength=2 * full[..., 0].size).reshape(*full.shape[:-1], 2)
        count = halves.sum(-1)
        starts.append(slots + count.cumsum().reshape(count.shape) - count)
        fulls.append(halves[..., 0])
        counts.append(count)
        slots += len(found)
        limits.check_table("its lists of tiles", 4 * slots)
    start, full, count = (_by_chunk(np.concatenate(bands, axis=2)) for bands in (starts, fulls, counts))
    return Schedule(np.concatenate([*tiles, np.zeros(1, np.int32)]), start, full, count, max(1, int(count.max())))


def _plan_in_graph(classifier: Classifier, chunk_tiles: int, target: Target) -> Schedule:
    """Each list has room for every tile of its chunk, so no value of the mask can overflow it."""
    full, partial = (jnp.swapaxes(kind, 2, 3) for kind in _kinds(*classifier.classify(), chunk_tiles))
    full_count = full.sum(-1, dtype=jnp.int32)
    count = full_count + partial.sum(-1, dtype=jnp.int32)
    ranks = [_running_count(kind, target) for kind in (full, partial)]
    slot = jnp.where(full, ranks[0] - 1, jnp.where(partial, full_count[..., None] + ranks[1] - 1, chunk_tiles))
    start = jnp.arange(count.size, dtype=jnp.int32).reshape(count.shape) * chunk_tiles
    tiles = _invert(slot.reshape(-1, chunk_tiles), target)
    return Schedule(tiles.reshape(-1), start, full_count, count, chunk_tiles)


def _running_count(flags: Array, target: Target) -> Array:
    if target.platform != "tpu":
        return jnp.cumsum(flags, axis=-1, dtype=jnp.int32)
    # A product with a triangle of ones is exact, and the matrix unit does it far faster than a scan.
    triangle = jnp.tri(flags.shape[-1], dtype=jnp.float32).T
    return jnp.dot(flags.astype(jnp.float32), triangle, precision="highest").astype(jnp.int32)


def _invert(slot: Array, target: Target) -> Array:
    """From the slot of each tile to the tile of each slot, [lists, width]. An unused slot gets tile 0."""
    lists, width = slot.shape
    tile = jnp.arange(width, dtype=jnp.int32)
    if target.platform == "tpu":  # it scatters one element at a time, and compares thousands at once
        return jnp.where(slot[:, :, None] == tile, tile[:, None], 0).sum(1, dtype=jnp.int32)
    owner = jnp.arange(lists, dtype=jnp.int32)[:, None]
    return jnp.zeros_like(slot).at[owner, slot].set(jnp.broadcast_to(tile, slot.shape), mode="drop")
