"""A schedule as a TPU grid: block-COO coordinates to prefetch, and a sheet of tile lists for each."""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels import limits
from jax_kernels.arrays import Array, namespace, pad_to_multiple
from jax_kernels.plan.planner import Schedule

FULL, COUNT, TILES = range(3)  # where a row's list has these in its sheet


class Coordinates(NamedTuple):
    """The non-empty (band, chunk) blocks, grouped by chunk. Each chunk is one launch."""

    chunk: Annotated[Array, "chunks 1"]  # int32, as are all these
    steps: Annotated[Array, "chunks"]  # how many bands have work in the chunk, in any example or head; at least 1
    band: Annotated[Array, "chunks bands"]  # these first
    sheet: Annotated[Array, "chunks bands"]  # and the number of each one's sheet


class Grid(NamedTuple):
    coordinates: Coordinates
    sheets: Annotated[Array, "B|1 H|1 sheets 1 band_rows*stride"]  # SMEM holds two at a time
    stride: int  # of the lists. An unused slot has tile 0, which even a short last chunk holds.


def lay_out(schedule: Schedule, band_rows: int) -> Grid:
    xp = namespace(schedule.count)
    start, full, count = (pad_to_multiple(x, band_rows) for x in (schedule.start, schedule.full, schedule.count))
    batch, heads, chunks, _ = count.shape
    start, full, count = (x.reshape(batch, heads, -1, band_rows) for x in (start, full, count))
    live = count.any((0, 1, 3)).reshape(chunks, -1)
    every = xp.arange(live.shape[1], dtype=np.int32)
    # A lone launch must write every band's results. No launch is empty, since it writes its keys' gradients.
    live = xp.ones_like(live) if chunks == 1 else live | ((every == 0) & ~live.any(1, keepdims=True))
    rank = xp.cumsum(live, axis=1, dtype=np.int32)
    band = xp.minimum((rank[:, None, :] <= every[:, None]).sum(-1, dtype=np.int32), every[-1])
    chunk = xp.arange(chunks, dtype=np.int32)[:, None]
    sheet = chunk * len(every) + band

    if xp is np:  # keep only the sheets in use
        used = np.flatnonzero(live)
        sheet = np.minimum(np.searchsorted(used, sheet), len(used) - 1).astype(np.int32)
        start, full, count = (x[:, :, used] for x in (start, full, count))
        limits.check_table("its lists of tiles", 4 * count.size * schedule.width)
        slot = np.arange(schedule.width, dtype=np.int32)
        tiles = np.take(schedule.tiles, start[..., None] + slot, mode="clip") * (slot < count[..., None])
    else:  # the lists are evenly spaced already
        tiles = pad_to_multiple(jnp.reshape(schedule.tiles, (*schedule.count.shape, -1)), band_rows, axis=3)
        tiles = tiles.reshape(*count.shape, schedule.width)
    sheets = xp.concatenate([full[..., None], count[..., None], tiles], axis=-1)
    sheets = sheets.reshape(*sheets.shape[:3], 1, math.prod(sheets.shape[3:]))
    return Grid(Coordinates(chunk, rank[:, -1], band, sheet), sheets, TILES + schedule.width)
