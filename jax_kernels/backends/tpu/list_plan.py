"""How a TPU walks lists of keys: the sizes, the cost, and the sheets that tell the kernels what to gather.

A *unit* is the rows that share a list: one query, or one block of queries, in an owner's heads. A *cell* is some units
against some keys. By block, it is one *piece* of a block and some of the units that chose it. By query, it is one unit
and some of its keys. As for tiles, a *band* of units and a *chunk* of keys are in VMEM together.

A band's sheet has an entry for each choice. An entry is `major * stride + minor`: by block a piece and a unit, and by
query a unit's chunk and a key in it. The entries are in order, so a cell is a few consecutive ones with one major.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends.sorting import sorted_rows
from jax_kernels.backends.tpu import budget
from jax_kernels.backends.tpu.layouts import kernel_dtype
from jax_kernels.backends.tpu.tiling import CELL, Workload, filled_width, stored_width
from jax_kernels.expr import features
from jax_kernels.plan.lists import distinct
from jax_kernels.plan.typical import DENSITY
from jax_kernels.problem import Lists, Problem
from jax_kernels.records import Inputs
from jax_kernels.target import Target

FIELD = 8  # lanes, for each number that a row has beside its vectors
_MOST_FIELDS, _STATISTICS = CELL // FIELD, 3
_MOST_ENTRIES = (
    26_000  # of a band, or half as many again of a map's; with their cells, two sheets then take under half of SMEM
)
_MOST_PIECE, _MOST_MAPPED = 256, 256  # keys in a piece; pieces in a chunk of a map
_STEP_UNITS, _STEP_ROWS, _INTERPRETED_STEP_ROWS = 64, 4096, 256
_NO_ENTRY = 1 << 30
_MOST_QUERIES = 64  # in a band by query, so that its entries stay within int32

# Cycles of a forward and a backward on v5e, from `estimate`. They only choose the way.
_TILE_PAIR, _PAIR = 0.019, 0.012  # at width 128 in bfloat16
_ROW, _KEY = 1.1, 3.0  # to gather one and add its results back
_EDGE, _VISIT = 11.0, 2.0  # to lay a row out in HBM and back, and to fetch it for a chunk
_OWNER = 60_000  # to start an owner's operations
_WIDE_UNIT = 1.25  # a wider matrix unit speeds tiles up more than lists


class ListSizes(NamedTuple):
    rows: int  # of a unit
    units: int  # in a cell
    keys: int  # likewise
    pieces: int  # in a block; by query a piece is one key
    cells: int  # in a step
    band: int
    chunk: int  # pieces
    bands: int
    chunks: int
    is_by_query: bool

    @property
    def turn(self) -> int:
        """The units that a kernel copies at once."""
        return max(1, 2 * CELL // self.rows) if self.band > 32 else 1

    @property
    def held(self) -> int:
        """Units in VMEM. By block, the first after the band is spare, and fills the cells that are short."""
        return int(ceil_div(self.band + (not self.is_by_query), self.turn) * self.turn)

    @property
    def spare(self) -> int:
        """The minor that names nothing."""
        return self.chunk if self.is_by_query else self.band

    @property
    def stride(self) -> int:
        return 1 << self.spare.bit_length()


def _share(total: int, most: int) -> int:
    return int(ceil_div(total, ceil_div(total, most))) if most > 0 else 0


def sizes(problem: Problem, inputs: Inputs, is_backward: bool) -> ListSizes | None:
    """None if the chip has no room. A band is buffered twice, and a chunk once."""
    lists, scope, chip = problem.lists, problem.scope, problem.target.chip
    assert lists is not None
    itemsize, (_, units, count) = kernel_dtype(inputs.query).itemsize, lists.blocks.shape
    width, v_width = (filled_width(x.shape[3]) for x in (inputs.key, inputs.value))
    rows = ceil_div(lists.group * lists.queries, 32 // itemsize) * (32 // itemsize)
    of_keys, blocks = sum(map(features.count, problem.terms.exprs)), ceil_div(scope.kv_len, lists.block_size)
    if is_backward:
        row_bytes = 2 * ((width + v_width) * itemsize + 4 * CELL + 8 * width)
    else:
        row_bytes = 2 * (width * itemsize + 8 * CELL + 8 * v_width)
    if lists.is_by_query:
        pieces, keys = lists.block_size, CELL
        words = (width + v_width) * itemsize // 4 + CELL * (1 + of_keys)
        piece_bytes = 4096 * (ceil_div(words, 8 * CELL) + is_backward * ceil_div(width + v_width, 8 * CELL))
    else:
        pieces = ceil_div(lists.block_size, _MOST_PIECE)
        keys = stored_width(ceil_div(lists.block_size, pieces))
        piece_bytes = keys * ((width + v_width) * (itemsize + 4 * is_backward) + 4 * CELL * of_keys)

    room = int(0.85 * budget.vmem_limit(chip))
    count = min(count, _MOST_MAPPED) if lists.is_map else count * pieces
    most = min(
        int((0.12 if lists.is_by_query else 0.7) * room) // (rows * row_bytes)
        - 16 * (rows < 64 and not lists.is_by_query),
        _MOST_ENTRIES * (2 + lists.is_map) // 2 // count,
    )
    if not (
        band := _share(units, min(max(most, 1), _MOST_QUERIES, _MOST_ENTRIES // count) if lists.is_by_query else most)
    ):
        return None
    choosers = band * (DENSITY if lists.is_map else min(1, lists.blocks.shape[2] / blocks))
    cell_rows = 2 * CELL if choosers * rows >= 4 * CELL and problem.target.platform == "tpu" else CELL
    in_cell = 1 if lists.is_by_query else 1 << max(1, cell_rows // rows).bit_length() >> 1
    step_rows = min(_STEP_ROWS * 2 * CELL // (width + v_width), _STEP_UNITS * rows, chip.vmem_bytes >> 15)
    step_rows = step_rows if problem.target.platform == "tpu" else _INTERPRETED_STEP_ROWS
    cells = 2 if lists.is_by_query else max(1, step_rows // filled_width(in_cell * rows))
    found = ListSizes(rows, in_cell, keys, pieces, cells, band, 0, ceil_div(units, band), 0, lists.is_by_query)
    most = (room - found.held * rows * row_bytes) // piece_bytes - 1
    if lists.is_by_query:
        chunk = _share(blocks, most // pieces) * pieces
    else:
        chunk = _share(blocks * pieces, min(most, _MOST_MAPPED) if lists.is_map else most)
    if not chunk:
        return None
    bands, chunks = ceil_div(found.bands, chip.cores) * chip.cores, ceil_div(blocks * pieces, chunk)
    found = found._replace(chunk=chunk, chunks=chunks, bands=bands)
    fits = _layout(found, lists).end * 2 * 4 < chip.smem_bytes // 2
    return found if fits and (lists.is_by_query or chunks * chunk * found.stride < _NO_ENTRY) else None


def cost(problem: Problem, inputs: Inputs) -> float:
    """A kernel cannot gather by a vector of positions, so it reads no table by pair, and learns none."""
    lists, scope, exprs = problem.lists, problem.scope, problem.terms.exprs
    assert lists is not None
    nodes = [node for expr in exprs for node in expr.walk()]
    reads_tables = any(x.is_take if x.is_pairwise else {"h", "kv"} <= x.reads for x in nodes) or problem.learned
    if reads_tables or sum(map(features.count, exprs)) + 1 + _STATISTICS > _MOST_FIELDS or problem.address.is_pool:
        return math.inf
    if (lists.is_map and lists.block_size > _MOST_PIECE) or None in (
        sizes(problem, inputs, is_backward=False),
        size := sizes(problem, inputs, is_backward=True),
    ):
        return math.inf
    assert size is not None
    widths, itemsize = [x.shape[3] for x in (inputs.key, inputs.value)], kernel_dtype(inputs.query).itemsize
    of_tiles, work = (
        Workload(True, 1, x(widths[0]), x(widths[1]), itemsize).work for x in (stored_width, filled_width)
    )
    moved = sum(map(filled_width, widths)) / (2 * CELL)
    (_, units, count), reach = lists.blocks.shape, 1 - min(scope.q_len, scope.kv_len) / 2 / scope.kv_len
    count, reach = (count * DENSITY, 1) if lists.is_map else (count, reach)
    pieces, visits = count * size.pieces, min(count, 1 + (size.chunks - 1) * reach)
    if lists.is_by_query:
        cycles = (pieces + visits * CELL / 2) * (_KEY + _PAIR * work * filled_width(size.rows))
    else:
        short = min(size.chunk * size.chunks * reach / size.band, pieces) * (size.units - 1) / 2
        cycles = (
            (pieces + short)
            * filled_width(size.units * size.rows)
            / size.units
            * (_ROW * moved + _PAIR * work * size.keys)
        )
    cycles += moved * (size.rows * (_EDGE + _VISIT * visits) + _EDGE * scope.kv_len / units) + _OWNER / units
    pairs = count * lists.block_size * lists.group * lists.queries
    return float(cycles / (pairs * _TILE_PAIR * of_tiles) * (_WIDE_UNIT if problem.target.chip.mxu_width > CELL else 1))


class _Layout(NamedTuple):
    """Of a sheet. It starts with each chunk's first cell, and then has each cell's first entry."""

    places: int
    entries: int
    end: int


def _layout(size: ListSizes, lists: Lists) -> _Layout:
    count = size.chunk if lists.is_map else lists.blocks.shape[2] * size.pieces
    members = size.keys if size.is_by_query else size.units
    runs = size.band * size.chunks if size.is_by_query else size.chunk * (1 if lists.is_map else size.chunks)
    cells = min(size.band * count, size.band * count // members + runs) + size.cells
    return _Layout(size.chunks + 1, size.chunks + 1 + cells, size.chunks + 1 + cells + size.band * count + members)


class Cell(NamedTuple):
    """Inside a kernel. In one past the last, every minor is the spare one."""

    major: Array
    minor: Callable[[Any], Array]  # of its nth entry


class Sheets:
    """A map has a *section* of sheets for each chunk, and lists have one for all. No choice can overflow them."""

    def __init__(self, lists: Lists, size: ListSizes, kv_len: int, target: Target) -> None:
        self._size, self._layout, self._target = size, _layout(size, lists), target
        chosen = pad_to_multiple(lists.blocks, size.bands * size.band, 1, constant_values=-1)
        if lists.is_map:
            chosen = pad_to_multiple(chosen, size.chunk, constant_values=-1)
        chosen = chosen.reshape(len(chosen), size.bands, size.band, size.chunks if lists.is_map else 1, -1)
        chosen, blocks = jnp.moveaxis(chosen, 3, 1), ceil_div(kv_len, lists.block_size)
        chosen = jnp.where((chosen >= 0) & (chosen < blocks), chosen, size.chunks * size.chunk // size.pieces + 1)
        if lists.is_map:
            entries, places, counts = self._of_map(chosen < blocks)
        elif size.is_by_query:
            entries, places, counts = self._by_query(chosen)
        else:
            entries, places, counts = self._by_block(distinct(chosen, blocks, target), blocks)

        def fitted(x: Array, length: int, filler: int) -> Array:
            return pad_to_multiple(x[..., :length], length, constant_values=filler)

        firsts = jnp.cumsum(jnp.pad(counts, [(0, 0)] * 3 + [(1, 0)]), 3)
        places = fitted(places, self._layout.entries - self._layout.places, 0) % entries.shape[3]
        entries = fitted(entries, self._layout.end - self._layout.entries, _NO_ENTRY)
        self.sheets: Annotated[Array, "owners sections bands words"] = jnp.concatenate([firsts, places, entries], 3)
        self.has_work: Annotated[Array, "owners chunks bands"] = counts.any(1).mT

    def _of_map(self, is_chosen: Array) -> tuple[Array, Array, Array]:
        """(the entries, each cell's place among them, each chunk's cells). A piece has room for every unit."""
        size, own = self._size, np.eye(self._size.chunks, dtype=np.int32)[:, None]
        units = sorted_rows(jnp.where(is_chosen.mT, np.arange(size.band, dtype=np.int32), size.spare), self._target)
        pieces = np.arange(size.chunks * size.chunk, dtype=np.int32).reshape(-1, 1, size.chunk, 1)
        cells = ceil_div(is_chosen.sum(3, dtype=jnp.int32), size.units)
        ends, numbers = jnp.cumsum(cells, 3), np.arange(size.chunk * ceil_div(size.band, size.units), dtype=np.int32)
        skipped = jnp.where(ends[..., None] <= numbers, (size.band - cells * size.units)[..., None], 0).sum(3)
        entries = (pieces * size.stride + units).reshape(*units.shape[:3], -1)
        return entries, numbers * size.units + skipped, ends[..., -1:] * own

    def _by_block(self, chosen: Array, blocks: int) -> tuple[Array, Array, Array]:
        size, unit = self._size, np.arange(self._size.band, dtype=np.int32)[:, None, None]
        pieces = chosen[..., None] * size.pieces + np.arange(size.pieces, dtype=np.int32)
        entries = jnp.where(chosen[..., None] < blocks, pieces * size.stride + unit, _NO_ENTRY)
        entries = sorted_rows(entries.reshape(*chosen.shape[:3], -1), self._target)
        piece, place = entries >> size.spare.bit_length(), jnp.arange(entries.shape[3], dtype=jnp.int32)
        first = lax.cummax(jnp.where(piece != jnp.roll(piece, 1, 3), place, 0), 3)
        opens = (entries < _NO_ENTRY) & ((place - first) & (size.units - 1) == 0)
        edges = np.arange(size.chunks + 1, dtype=np.int32)[:, None] * size.chunk
        counts = jnp.diff((opens[..., None, :] & (piece[..., None, :] < edges)).sum(4, dtype=jnp.int32))
        return entries, sorted_rows(jnp.where(opens, place, len(place)), self._target), counts

    def _by_query(self, chosen: Array) -> tuple[Array, Array, Array]:
        """A repeat keeps its place, with the spare key."""
        size, in_chunk = self._size, self._size.chunk // self._size.pieces
        count, unit = chosen.shape[4] * size.pieces, np.arange(size.band, dtype=np.int32)[:, None]
        edges = np.arange(size.chunks + 1, dtype=np.int32)[:, None, None] * in_chunk
        bounds = (chosen[..., None, :, :] < edges).sum(5, dtype=jnp.int32)[..., None] * size.pieces
        ordered = sorted_rows(chosen, self._target)
        is_repeat = ordered == jnp.pad(ordered[..., :-1], [(0, 0)] * 4 + [(1, 0)], constant_values=-1)
        chunk = lax.div(ordered, in_chunk)
        keys = (ordered - chunk * in_chunk)[..., None] * size.pieces + np.arange(size.pieces, dtype=np.int32)
        major = unit * (size.chunks + 1) + jnp.minimum(chunk, size.chunks)
        entries = major[..., None] * size.stride + jnp.where(is_repeat[..., None], size.spare, keys)
        starts = bounds[..., :-1, :, :] + np.arange(0, count, size.keys, dtype=np.int32)  # [..., chunks, band, slots]
        opens, chunks = starts < bounds[..., 1:, :, :], np.arange(size.chunks, dtype=np.int32)[:, None, None]
        places = jnp.where(opens, (chunks * size.band + unit) * count + starts, size.chunks * size.band * count)
        shape = (*chosen.shape[:3], -1)
        return (
            entries.reshape(shape),
            sorted_rows(places.reshape(shape), self._target),
            opens.sum((4, 5), dtype=jnp.int32),
        )

    def each_step(self, sheet: Any, chunk: Array, accumulate: Callable[[list[Cell]], None]) -> None:
        """Inside a kernel."""
        size, layout = self._size, self._layout
        first, end = sheet[0, 0, 0, chunk], sheet[0, 0, 0, chunk + 1]

        def cell(number: Array) -> Cell:
            place = layout.entries + sheet[0, 0, 0, layout.places + number]
            major = lax.div(sheet[0, 0, 0, place], size.stride)
            base = jnp.where(number < end, major, -1) * size.stride
            return Cell(major, lambda n: lax.min(sheet[0, 0, 0, place + n] - base, size.spare))

        def step(number: Array, _: None) -> None:
            accumulate([cell(first + number * size.cells + n) for n in range(size.cells)])

        lax.fori_loop(0, lax.div(end - first + (size.cells - 1), size.cells), step, None)
