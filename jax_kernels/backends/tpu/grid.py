"""A schedule as a TPU grid: block-COO coordinates to prefetch, and a sheet of tile lists for each."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels import limits
from jax_kernels.arrays import Array, namespace, pad_to_multiple
from jax_kernels.backends.tpu.tiling import CELL, Tiling
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier, widened
from jax_kernels.plan.planner import Schedule, compacted, plan
from jax_kernels.target import Target

FULL, COUNT, TILES = range(3)  # where a row's list has these in its sheet


class Coordinates(NamedTuple):
    """The non-empty (band, chunk) blocks, grouped by chunk. Each chunk is one launch."""

    chunk: Annotated[Array, "chunks 1"]  # int32, as are all these
    steps: Annotated[Array, "chunks"]  # how many bands have work in the chunk, in any example or head; at least 1
    band: Annotated[Array, "chunks bands"]  # these first
    sheet: Annotated[Array, "chunks bands"]  # and the number of each one's sheet
    # If few bands are split between chunks: each one's slot, which the others take from a neighbour; and which it is.
    slot: Annotated[Array | None, "chunks bands"] = None
    is_split: Annotated[Array | None, "chunks bands"] = None


class Grid(NamedTuple):
    coordinates: Coordinates
    sheets: Annotated[Array, "B|1 H|1 sheets 1 band_rows*stride"]  # SMEM holds two at a time
    stride: int  # of the lists. An unused slot has tile 0, which even a short last chunk holds.
    slots: int = 0  # for partial results; 0 if every band has its own


def planned(mask: Expr, scope: Scope, target: Target, tiling: Tiling) -> tuple[Grid, Schedule | None]:
    """A mask with tensors keeps no room for the blocks that its other parts rule out, and then has no schedule."""
    q_tile, sides = tiling.row.q_tile, (tiling.band_rows, tiling.chunk_tiles)
    if not mask.is_static and scope.kv_len > tiling.chunk_tiles * CELL:
        outline = widened(mask, lambda part: part.is_static)
        live = Classifier(outline, scope, sides[0] * q_tile, sides[1] * CELL).classify()[0].any((0, 1)).T
        if live.mean() <= 0.5:
            return _of_blocks(Classifier(mask, scope, q_tile, CELL), target, live, sides), None
    schedule = plan(mask, scope, target, q_tile, CELL, tiling.chunk_tiles)
    return _lay_out(schedule, tiling.band_rows), schedule


def _of_blocks(classifier: Classifier, target: Target, live: np.ndarray, sides: tuple[int, int]) -> Grid:
    coordinates, slots, used = _coordinates(live)
    limits.check_table("its lists of tiles", 4 * len(used) * math.prod((*classifier.shape[:2], *sides)))
    chunks, bands = np.divmod(used, live.shape[1])
    some, full = classifier.classify_blocks(bands, chunks, sides)
    tiles = compacted(target, *(kind.reshape(-1, sides[1]) for kind in (full, some & ~full))).reshape(some.shape)
    return _with_sheets(coordinates, slots, full.sum(-1, jnp.int32), some.sum(-1, jnp.int32), tiles)


def _lay_out(schedule: Schedule, band_rows: int) -> Grid:
    xp = namespace(schedule.count)
    start, full, count = (pad_to_multiple(x, band_rows) for x in (schedule.start, schedule.full, schedule.count))
    batch, heads, chunks, _ = count.shape
    start, full, count = (x.reshape(batch, heads, -1, band_rows) for x in (start, full, count))
    coordinates, slots, used = _coordinates(count.any((0, 1, 3)).reshape(chunks, -1))
    if xp is np:  # keep only the sheets in use
        start, full, count = (x[:, :, used] for x in (start, full, count))
        limits.check_table("its lists of tiles", 4 * count.size * schedule.width)
        slot = np.arange(schedule.width, dtype=np.int32)
        tiles = np.take(schedule.tiles, start[..., None] + slot, mode="clip") * (slot < count[..., None])
    else:  # the lists are evenly spaced already
        tiles = pad_to_multiple(jnp.reshape(schedule.tiles, (*schedule.count.shape, -1)), band_rows, axis=3)
        tiles = tiles.reshape(*count.shape, schedule.width)
    return _with_sheets(coordinates, slots, full, count, tiles)


def _with_sheets(coordinates: Coordinates, slots: int, full: Array, count: Array, tiles: Array) -> Grid:
    sheets = namespace(tiles).concatenate([full[..., None], count[..., None], tiles], axis=-1)
    return Grid(coordinates, sheets.reshape(*sheets.shape[:3], 1, -1), TILES + tiles.shape[-1], slots)


def _coordinates(live: Annotated[Array, "chunks bands"]) -> tuple[Coordinates, int, Any]:
    """(the coordinates; the slots for partial results; on the host, the blocks that have sheets)."""
    xp, chunks = namespace(live), len(live)
    every = xp.arange(live.shape[1], dtype=np.int32)
    # A lone launch must write every band's results. No launch is empty, since it writes its keys' gradients.
    live = xp.ones_like(live) if chunks == 1 else live | ((every == 0) & ~live.any(1, keepdims=True))
    rank = xp.cumsum(live, axis=1, dtype=np.int32)
    band = xp.minimum((rank[:, None, :] <= every[:, None]).sum(-1, dtype=np.int32), every[-1])
    chunk = xp.arange(chunks, dtype=np.int32)[:, None]
    coordinates = Coordinates(chunk, rank[:, -1], band, chunk * len(every) + band)
    if xp is not np:
        return coordinates, 0, None
    used, splits = np.flatnonzero(live), live.sum(0) > 1
    sheet = np.minimum(np.searchsorted(used, coordinates.sheet), len(used) - 1).astype(np.int32)
    if chunks == 1 or splits.mean() > 0.5:
        return coordinates._replace(sheet=sheet), 0, used
    is_split, spare = splits[band] & (every < rank[:, -1:]), int(splits.sum())
    own = np.where(is_split, splits.cumsum()[band] - 1, spare)  # it rises along each launch
    earlier = np.maximum.accumulate(np.where(is_split, own, -1), 1)
    slot = np.where(earlier < 0, own.min(1, keepdims=True), earlier).astype(np.int32)
    return coordinates._replace(sheet=sheet, slot=slot, is_split=is_split.astype(np.int32)), spare + 1, used
