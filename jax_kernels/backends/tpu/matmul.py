"""Block-sparse matmuls on TPU. Prefetched coordinates steer every fetch, so only named tiles are touched."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import bytes_of
from jax_kernels.backends.sorting import sort_by
from jax_kernels.target import MIB, Chip, Target

LANES = 128
SUBLANES = 16  # of a register of bf16
MAX_TILE = 512
# A grid step costs about 300 cycles, and its body is unrolled: this is about 8,000 cycles of a v5e.
STEP_MULTIPLIES = 512 * 512 * 2048
MAX_VMEM = 48 * MIB
NO_TILE = -1


def tile_side(side: int) -> int:
    cuts = pl.cdiv(side, MAX_TILE)
    return _round_up(pl.cdiv(side, cuts), SUBLANES if cuts == 1 else LANES)


def _round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def _widen(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype == jnp.float16 else array  # TPUs have no float16


def _dot(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((1,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right, axes, precision=precision, preferred_element_type=jnp.float32)


def _vmem_limit(chip: Chip) -> int:
    return min(chip.vmem_bytes, MAX_VMEM)


def _slab_width(length: int, tile_shape: tuple[int, ...], itemsize: int, chip: Chip, parts: int) -> int:
    """How much of the dense axis one step takes: equal slabs, as wide as VMEM and a step's size allow."""
    first, second = tile_shape
    passes = 1 if itemsize == 2 else 6  # full float32 precision, in bf16 matmuls
    by_work = STEP_MULTIPLIES // (max(first, LANES) * max(second, LANES) * passes)
    # Two buffers of each operand, and the accumulator, its carry and the compiler's own temporaries.
    column_bytes = (first + second) * (2 * itemsize + 12)
    by_memory = (_vmem_limit(chip) - first * second * (2 * itemsize + 12)) // column_bytes
    widest = max(min(by_work, by_memory) // LANES, 1) * LANES
    slabs = _round_up(pl.cdiv(length, widest), parts)
    return min(_round_up(pl.cdiv(length, slabs), LANES), length)


def _block_sides(
    length: int, tile_shape: tuple[int, int], itemsize: int, chip: Chip, is_summed: bool
) -> tuple[int, int]:
    """(a tile's side on the lanes, the slab's width) as the kernel sees them. `is_summed` is said of the dense axis.

    A TPU is known to compile a product with both of them ragged, unless it has a ragged result from bf16 tiles; and in
    bf16 one with a ragged tile alone. Any other block overhangs its array up to whole lanes, as the matrix unit would.
    """
    (height, side), parts = tile_shape, 1 if is_summed else chip.cores
    slab = _slab_width(length, tile_shape, itemsize, chip, parts)
    if side % LANES and slab % LANES and slab > 1 and (is_summed or itemsize == 4):
        return side, slab
    side = _round_up(side, LANES) if itemsize == 4 else side
    return side, _round_up(_slab_width(length, (height, side), itemsize, chip, parts), LANES)


def _load(ref: Any, axis: int, length: int, step: Any = 0) -> jax.Array:
    """Block number `step` of an axis of this length, with zeros in place of the garbage past its end."""
    size = ref.shape[axis]
    if length % size == 0:
        return ref[...]
    inside = step * size + lax.broadcasted_iota(jnp.int32, ref.shape, axis) < length
    return jnp.where(inside, ref[...].astype(jnp.float32), 0).astype(ref.dtype)


def _steps_per_launch(chip: Chip, tables: int) -> int:
    """Half of SMEM is left to the compiler."""
    return max(chip.smem_bytes // 2 // (4 * tables), 1)


def _estimate(multiplies: int, moved: int, launches: int) -> pl.CostEstimate:
    """Of one of the launches, so that XLA can hide collectives behind it."""
    return pl.CostEstimate(flops=2 * multiplies // launches, transcendentals=0, bytes_accessed=moved // launches)


def _chunks(table: jax.Array, size: int, fill: Any) -> jax.Array:
    return jnp.pad(table, (0, -len(table) % size), constant_values=fill).reshape(-1, size)


class _Visits(NamedTuple):
    """One launch's steps, sorted by row. One with `NO_TILE` adds nothing, but still writes its row."""

    header: Any  # [2]: how many steps, and the row on which the launch before ended
    rows: Any
    cols: Any
    tiles: Any


def _plan(rows: jax.Array, cols: jax.Array, num_rows: int, target: Target) -> _Visits:
    """Each table has a leading axis of launches."""
    # An output block that no step visits is never written. So every row gets a last step without a tile,
    # and those of rows that have other steps are then sorted to the end, and never run.
    tiles = jnp.where(rows < num_rows, jnp.arange(len(rows), dtype=jnp.int32), NO_TILE)
    rows, cols, tiles = sort_by(
        jnp.append(rows, jnp.arange(num_rows, dtype=jnp.int32)),
        jnp.pad(cols, (0, num_rows)),
        jnp.pad(tiles, (0, num_rows), constant_values=NO_TILE),
        target=target,
    )
    spare = (tiles == NO_TILE) & (rows == jnp.pad(rows[:-1], (1, 0), constant_values=-1))
    rows, cols, tiles = sort_by(jnp.where(spare, num_rows, rows), cols, tiles, target=target)
    needed = rows < num_rows

    size = min(len(rows), _steps_per_launch(target.chip, tables=3))
    rows = _chunks(jnp.minimum(rows, num_rows - 1), size, num_rows - 1)
    # A launch past the last needed step takes one step, which writes the last row again.
    counts = jnp.maximum(_chunks(needed, size, False).sum(axis=1, dtype=jnp.int32), 1)
    header = jnp.stack([counts, jnp.pad(rows[:-1, -1], (1, 0), constant_values=-1)], axis=1)
    return _Visits(header, rows, _chunks(cols, size, 0), _chunks(tiles, size, NO_TILE))


def _multiply_kernel(header: Any, rows: Any, _: Any, tiles: Any, tile: Any, dense: Any, *refs: Any, depth: int) -> None:
    *carried, out, total = refs
    step = pl.program_id(1)
    if carried:

        @pl.when(step == 0)
        def resume_row() -> None:
            total[...] = carried[-1][...]

    continues_row = rows[step] == jnp.where(step == 0, header[1], rows[jnp.maximum(step - 1, 0)])

    def accumulate(product: Any) -> None:
        # Starting and finishing a row here, where the matmul hides them, is faster than branches of their
        # own. `out` is in VMEM, and goes to HBM once, when the row changes.
        total[...] = so_far = jnp.where(continues_row, total[...], 0) + product
        out[...] = so_far.astype(out.dtype)

    pl.when(tiles[step] != NO_TILE)(lambda: accumulate(_dot(_load(tile, 1, depth), _load(dense, 0, depth), 0)))
    pl.when(tiles[step] == NO_TILE)(lambda: accumulate(0))


def multiply(
    tiles: jax.Array, rows: jax.Array, cols: jax.Array, dense: jax.Array, num_rows: int, target: Target
) -> jax.Array:
    dtype, chip = dense.dtype, target.chip
    tiles, dense = _widen(tiles), _widen(dense)
    (_, height, depth), width = tiles.shape, dense.shape[2]
    side, slab = _block_sides(width, (height, depth), dense.dtype.itemsize, chip, is_summed=False)
    plan = _plan(rows, cols, num_rows, target)
    # JAX's checking interpreter cannot write an edge block of an aliased output.
    out_width = width if len(plan.rows) == 1 else _round_up(width, slab)
    out_shape = jax.ShapeDtypeStruct((num_rows, height, out_width), dense.dtype)
    total_shape = jax.ShapeDtypeStruct((height, out_width), jnp.float32)

    tile_spec = pl.BlockSpec((None, height, side), lambda j, s, *t: (jnp.maximum(_Visits(*t).tiles[s], 0), 0, 0))
    dense_spec = pl.BlockSpec((None, side, slab), lambda j, s, *t: (_Visits(*t).cols[s], 0, j))
    out_spec = pl.BlockSpec((None, height, slab), lambda j, s, *t: (_Visits(*t).rows[s], 0, j))
    total_spec = pl.BlockSpec((height, slab), lambda j, s, *t: (0, j))
    # Each tile is fetched for each slab, and a block of `dense` for each tile.
    moved = bytes_of(out_shape) + bytes_of(tiles) * pl.cdiv(width, slab) + len(tiles) * bytes_of(dense) // len(dense)
    estimate = _estimate(tiles.size * width, moved, launches=len(plan.rows))

    def launch(steps: _Visits, *carried: jax.Array) -> Any:
        """Several launches share the output, and hand on the float32 total of the row that they split."""
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(steps),
            grid=(pl.cdiv(width, slab), steps.header[0]),
            in_specs=[
                tile_spec,
                dense_spec,
                *([pl.BlockSpec(memory_space=pl.ANY), total_spec] * bool(carried)),
            ],
            out_specs=[out_spec, total_spec] if carried else [out_spec],
            scratch_shapes=[] if carried else [pltpu.VMEM((height, slab), jnp.float32)],
        )
        return pl.pallas_call(
            functools.partial(_multiply_kernel, depth=depth),
            out_shape=[out_shape, total_shape] if carried else [out_shape],
            grid_spec=grid_spec,
            input_output_aliases={len(steps) + 2: 0} if carried else {},
            compiler_params=pltpu.CompilerParams(("parallel", "arbitrary"), vmem_limit_bytes=_vmem_limit(chip)),
            interpret=target.interpret("tpu"),
            cost_estimate=estimate,
            name="block_sparse_matmul",
        )(*steps, tiles, dense, *carried)

    if len(plan.rows) == 1:
        (out,) = launch(_Visits(*(table[0] for table in plan)))
    else:
        start = [jnp.zeros_like(out_shape), jnp.zeros_like(total_shape)]
        out = lax.scan(lambda carried, steps: (list(launch(steps, *carried)), None), start, plan)[0][0]
    return out[:, :, :width].astype(dtype)


def _sample_kernel(
    rows: Any, _: Any, left: Any, right: Any, out: Any, total: Any, *, num_rows: int, depth: int
) -> None:
    step, slab = pl.program_id(1), left.shape[1]
    product = _dot(_load(left, 1, depth, step), _load(right, 1, depth, step), right_axis=1)
    if slab < depth:
        total[...] = product = jnp.where(step > 0, total[...], 0) + product
    out[...] = jnp.where(rows[pl.program_id(0)] < num_rows, product, 0).astype(out.dtype)


def sample(left: jax.Array, right: jax.Array, rows: jax.Array, cols: jax.Array, target: Target) -> jax.Array:
    dtype, chip = left.dtype, target.chip
    left, right = _widen(left), _widen(right)
    (num_rows, height, depth), width = left.shape, right.shape[1]
    side, slab = _block_sides(depth, (height, width), left.dtype.itemsize, chip, is_summed=True)
    launches = pl.cdiv(len(rows), _steps_per_launch(chip, tables=2))
    size = pl.cdiv(len(rows), launches)
    moved = len(rows) * ((height + width) * depth + height * width) * left.dtype.itemsize

    launch = pl.pallas_call(
        functools.partial(_sample_kernel, num_rows=num_rows, depth=depth),
        out_shape=jax.ShapeDtypeStruct((size, height, width), left.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(size, pl.cdiv(depth, slab)),
            in_specs=[
                pl.BlockSpec((None, height, slab), lambda n, k, r, c: (jnp.minimum(r[n], num_rows - 1), 0, k)),
                pl.BlockSpec((None, side, slab), lambda n, k, r, c: (c[n], 0, k)),
            ],
            out_specs=pl.BlockSpec((None, height, side), lambda n, k, r, c: (n, 0, 0)),
            scratch_shapes=[pltpu.VMEM((height, side), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(("parallel", "arbitrary"), vmem_limit_bytes=_vmem_limit(chip)),
        interpret=target.interpret("tpu"),
        cost_estimate=_estimate(len(rows) * height * width * depth, moved, launches),
        name="sampled_block_matmul",
    )
    if launches == 1:
        return launch(rows, cols, left, right).astype(dtype)
    tiles = lax.map(lambda at: launch(*at, left, right), (_chunks(rows, size, 0), _chunks(cols, size, 0)))
    return tiles.reshape(-1, height, width)[: len(rows)].astype(dtype)
