"""Block-sparse matmuls on a GPU. A program sums one tile of the result in registers, from named tiles alone."""

from __future__ import annotations

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jax_kernels.arrays import ceil_div
from jax_kernels.backends.gpu.launch import SMALLEST_SIDE, Resources, launch, nth, read, side_for, whole, write
from jax_kernels.backends.softmax import matmul
from jax_kernels.backends.sorting import sort_by
from jax_kernels.target import Target

_WIDEST = 128
_STEP_BYTES = 64  # along the summed axis
_WARP_ELEMENTS = 2048  # of the result: 64 registers for each thread


def tile_side(side: int) -> int:
    """The largest power of two that pads the block by at most a third more than the smallest does."""
    sides = [SMALLEST_SIDE << n for n in range((_WIDEST // SMALLEST_SIDE).bit_length())]
    padded = {tile: ceil_div(side, tile) * tile for tile in sides}
    return max(tile for tile in sides if 3 * padded[tile] <= 4 * padded[SMALLEST_SIDE])


def _step(depth: int, array: jax.Array) -> int:
    return min(side_for(depth), _STEP_BYTES // array.dtype.itemsize)


def _resources(height: int, width: int) -> Resources:
    return Resources(warps=max(height * width // _WARP_ELEMENTS, 4), stages=4)


def multiply(
    tiles: jax.Array, rows: jax.Array, cols: jax.Array, dense: jax.Array, num_rows: int, target: Target
) -> jax.Array:
    count, height, depth = tiles.shape
    width = dense.shape[2]
    slab, step = min(side_for(width), _WIDEST), _step(depth, tiles)
    cuts = np.int32(depth // step)
    rows, cols, order = sort_by(rows, cols, jnp.arange(count, dtype=jnp.int32), target=target)
    starts = jnp.searchsorted(rows, jnp.arange(num_rows + 1, dtype=jnp.int32))

    def kernel(refs: SimpleNamespace) -> None:
        columns, row = nth(pl.program_id(0), slab, width), pl.program_id(1)

        def place(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            slot = jnp.minimum(lax.div(index, cuts), count - 1)
            return refs.order[slot], refs.cols[slot]

        # The coordinates are read a step ahead, which leaves the pipeline's stages to the tiles.
        def accumulate(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            tile, col, total = carry
            inner = nth(lax.rem(index, cuts), step, depth)
            left, right = read(refs.tiles, tile, whole(height), inner), read(refs.dense, col, inner, columns)
            return *place(index + 1), total + matmul(left, right, (1, 0))

        first, stop = refs.starts[row] * cuts, refs.starts[row + 1] * cuts
        *_, total = lax.fori_loop(first, stop, accumulate, (*place(first), jnp.zeros((height, slab), jnp.float32)))
        write(refs.out, total, row, whole(height), columns)

    return launch(
        kernel,
        {"tiles": tiles, "dense": dense, "starts": starts, "cols": cols, "order": order},
        {"out": jax.ShapeDtypeStruct((num_rows, height, width), dense.dtype)},
        name="bsattn_multiply",
        grid=(ceil_div(width, slab), num_rows),
        resources=_resources(height, slab),
        target=target,
        flops=2 * tiles.size * width,
    )[0]


def sample(left: jax.Array, right: jax.Array, rows: jax.Array, cols: jax.Array, target: Target) -> jax.Array:
    (num_rows, height, depth), width = left.shape, right.shape[1]
    step = _step(depth, left)

    def kernel(refs: SimpleNamespace) -> None:
        tile = pl.program_id(0)
        row, col = refs.rows[tile], refs.cols[tile]

        def accumulate(index: jax.Array, total: jax.Array) -> jax.Array:
            inner = nth(index, step, depth)
            pair = read(refs.left, row, whole(height), inner), read(refs.right, col, whole(width), inner)
            return total + matmul(*pair, (1, 1))

        steps = jnp.where(row < num_rows, np.int32(ceil_div(depth, step)), np.int32(0))
        total = lax.fori_loop(0, steps, accumulate, jnp.zeros((height, width), jnp.float32))
        write(refs.out, total, tile, whole(height), whole(width))

    return launch(
        kernel,
        {"left": left, "right": right, "rows": rows, "cols": cols},
        {"out": jax.ShapeDtypeStruct((len(rows), height, width), left.dtype)},
        name="bsattn_sample",
        grid=(len(rows),),
        resources=_resources(height, width),
        target=target,
        flops=2 * len(rows) * height * width * depth,
    )[0]
