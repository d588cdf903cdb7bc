"""From a mask to its schedule: on the host if the mask has no run-time values, else in the graph."""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels import limits
from jax_kernels.arrays import Array, namespace, pad_to_multiple
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier
from jax_kernels.target import Target

_TILES_AT_ONCE = 1 << 20  # bounds the host's memory
_WORD = 32
TILE, _FINE_TILE = 128, 64
_FINE_LENGTH = 1 << 16  # past it, tables of fine tiles grow too large


class Schedule(NamedTuple):
    """For each row of tiles, the list of its non-empty key tiles, with the full ones first. The arrays are int32.

    The keys may be cut into chunks of equally many tiles. There is then a list for each chunk of each row,
    and it numbers tiles from the start of its chunk. The arrays are numpy's if the host made the plan.
    """

    tiles: Annotated[Array, "slots"]  # whatever lies between or after the lists is a valid tile number too
    start: Annotated[Array, "B|1 H|1 chunks rows"]  # where a list begins in `tiles`
    full: Annotated[Array, "B|1 H|1 chunks rows"]  # how many of its tiles need no mask
    count: Annotated[Array, "B|1 H|1 chunks rows"]
    width: int  # no list is longer


def tile_side(mask: Expr, scope: Scope) -> int:
    """For a backend that has a choice: smaller for a map whose blocks would leave most of a whole tile masked."""
    divisors = (node.args[1] for node in mask.walk() if node.op == "floordiv" and "kv" in node.reads)
    has_small_blocks = any(divisor.op == "int" and 1 < divisor.value < TILE for divisor in divisors)
    return (
        _FINE_TILE if has_small_blocks and not scope.grid and max(scope.q_len, scope.kv_len) <= _FINE_LENGTH else TILE
    )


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
    start = jnp.arange(count.size, dtype=jnp.int32).reshape(count.shape) * chunk_tiles
    tiles = compacted(target, full.reshape(-1, chunk_tiles), partial.reshape(-1, chunk_tiles))
    return Schedule(tiles.reshape(-1), start, full_count, count, chunk_tiles)


def compacted(target: Target, *kinds: Array) -> Array:
    """From flags [lists, width] to the numbers of each list's tiles of the first kind, then the next, then zeros."""
    return _compact_by_bits(*kinds) if target.platform == "tpu" else _compact_by_scatter(*kinds)


def _compact_by_scatter(*kinds: Array) -> Array:
    lists, width = kinds[0].shape
    slot: Array = width
    before: Array = -1
    for kind in kinds:
        ranks = before + jnp.cumsum(kind, axis=1, dtype=jnp.int32)
        slot, before = jnp.where(kind, ranks, slot), ranks[:, -1:]
    owner, tile = jnp.indices((lists, width), jnp.int32)
    return jnp.zeros_like(slot).at[owner, slot].set(tile, mode="drop")


def _compact_by_bits(*kinds: Array) -> Array:
    """For a TPU, which scatters one element at a time: slot n takes the nth set bit of packed flags.

    The lists are on the last axis throughout, so that no step crosses lanes.
    """
    lists, width = kinds[0].shape
    flags = jnp.concatenate([pad_to_multiple(kind.T, _WORD, 0) for kind in kinds])
    bits = flags.reshape(-1, _WORD, lists).astype(jnp.int32) << jnp.arange(_WORD, dtype=jnp.int32)[:, None]
    words = bits.sum(1, keepdims=True, dtype=jnp.int32)  # [words, 1, lists]
    counts, number = lax.population_count(words), jnp.arange(len(words), dtype=jnp.int32)[:, None, None]
    before = jnp.cumsum(counts, 0) - counts

    ranks = jnp.arange(width, dtype=jnp.int32)[:, None] - before  # of each slot's bit, were it in that word
    holds = (ranks >= 0) & (ranks < counts)
    first_tile = number % (len(words) // len(kinds)) * _WORD
    word, place = (jnp.where(holds, x, 0).sum(0, dtype=jnp.int32) for x in (words, first_tile + ranks))
    rank = place & (_WORD - 1)
    tile, is_used = place - rank, word != 0
    for half in (16, 8, 4, 2, 1):
        below = lax.population_count(word & ((1 << half) - 1))
        is_above = rank >= below
        word, rank = jnp.where(is_above, word >> half, word), jnp.where(is_above, rank - below, rank)
        tile = jnp.where(is_above, tile + half, tile)
    return jnp.where(is_used, tile, 0).T
