"""How much of a problem fits in a chip's VMEM and SMEM at once."""

from __future__ import annotations

from jax_kernels.arrays import ceil_div
from jax_kernels.backends.tpu import biases
from jax_kernels.backends.tpu.pair_tables import Needs
from jax_kernels.backends.tpu.tiling import CELL, RowShape, Workload
from jax_kernels.expr import features
from jax_kernels.problem import Problem
from jax_kernels.target import MIB, Chip

_MOST_CHUNK_TILES = 512  # planning in the graph takes time in proportion to it
_MOST_BAND_STRIPS = 32  # enough work to hide the fetch of the next head's keys
_REGISTER = 8 * CELL * 4  # the least that any block takes


def vmem_limit(chip: Chip) -> int:
    return chip.vmem_bytes if chip.vmem_bytes <= 16 * MIB else chip.vmem_bytes - 2 * MIB


def most_cells(chip: Chip, load: Workload) -> int:
    """In one step. Larger steps gain little, compile slowly and spill into VMEM."""
    cells = 40 if chip.vmem_bytes > 16 * MIB else 20
    if chip.mxu_width > CELL and not load.backward:  # the shortest cells, on the longest pipeline
        cells = 64
    return max(4, int(cells / load.work**0.75))


def fit(problem: Problem, load: Workload, needs: Needs, row: RowShape) -> tuple[int, int]:
    """(rows in a band, tiles in a chunk), as large as will fit. Every block is buffered twice.

    The chunk is 0 if a row of this shape leaves no room for a tile. A row of one cell is the last resort, and gets one.
    """
    scope, chip = problem.scope, problem.target.chip
    row_groups, tiles = ceil_div(scope.q_len, row.q_multiple), ceil_div(scope.kv_len, CELL)
    widths = load.width + load.v_width
    feature_count = sum(map(features.count, problem.terms.exprs)) + len(needs.lookups)
    feature_bytes = 2 * _REGISTER * ceil_div(feature_count, 8)
    # The backward also holds dK and dV, and their float32 sums.
    result = 4 if problem.is_partial else load.itemsize
    tile_bytes = feature_bytes + CELL * widths * (2 * load.itemsize + (2 * result + 4) * load.backward)
    spills = most_cells(chip, load) * CELL * widths * 2 * load.itemsize**2
    of_biases = [biases.LAYOUTS[bias.kind].bytes(bias.is_learned and load.backward) for bias in problem.terms.biases]
    of_token, of_cell = (row.stack * sum(sizes[n] for sizes in of_biases) for n in (0, 1))
    tile_bytes += of_token
    room = vmem_limit(chip) - spills - chip.vmem_bytes // 32

    def sizes(is_chunked: bool) -> tuple[int, int]:
        read_width = load.width + (2 * load.v_width if load.backward else 0)
        result_width = load.width if load.backward else load.v_width
        result_bytes = 4 + (16 if is_chunked else 2 * result)  # chunks read and write it in float32
        strip_bytes = CELL * (2 * load.itemsize * read_width + result_bytes * result_width)
        strip_bytes += feature_bytes + 6 * _REGISTER + of_token // row.stack
        strips = 1 if needs.bits or of_cell else min(_MOST_BAND_STRIPS, room // 8 // strip_bytes)
        band_rows = row.abreast * _even_share(row_groups, strips // row.cells)
        band_strips = band_rows * row.strips
        pair_bytes = band_strips * (of_cell + (2 * _REGISTER if needs.bits else 0))
        in_vmem = (room - row.stack * band_strips * strip_bytes) // (tile_bytes + pair_bytes)
        if in_vmem < 1 and row.cells > 1:
            return band_rows, 0
        in_smem = chip.smem_bytes // 2 // (2 * 4 * (band_rows + band_strips * needs.words))
        return band_rows, _even_share(tiles, min(in_vmem, in_smem, _MOST_CHUNK_TILES))

    band_rows, chunk_tiles = sizes(is_chunked=False)
    return (band_rows, chunk_tiles) if chunk_tiles == tiles else sizes(is_chunked=True)


def _even_share(total: int, most: int) -> int:
    """The size of a few equal parts of at most `most`, or 1; one that divides `total`, if there is one near."""
    size = int(ceil_div(total, ceil_div(total, max(1, most))))
    return next((near for near in range(size, size * 3 // 4, -1) if total % near == 0), size)
