"""The biases' tables as a TPU kernel reads them, and the sums of their gradients.

The grid fetches a table of pairs, and the sums by token. All else stays in HBM, since several points of the grid
share it, and each copies the *window* that its band and chunk need. The copies are of one head, in float32 and of
rank 2, and the rolls are of int32, because those are the forms that a TPU is known to compile.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends.tpu.tiling import CELL
from jax_kernels.biases.kinds import BY_DISTANCE, BY_PAIR, BY_TOKEN, Bias, Kind

if TYPE_CHECKING:
    from jax_kernels.backends.tpu.launch import Block, Launch, Point

_SUBLANES = 8
_REGISTER = _SUBLANES * CELL * 4


class Layout:
    """One bias. In a kernel's `refs` its table is `name`, and its gradient is `sums`; each may have a `_window`."""

    def __init__(self, bias: Bias, launch: Launch) -> None:
        scope, tiling = launch.scope, launch.tiling
        self._kind, self._launch, self._given = bias.kind, launch, scope.tables[bias.table]
        self.name, self.sums = f"bias{bias.table}", f"d_bias{bias.table}"
        self._strips = ceil_div(scope.q_len, tiling.band_strips * CELL) * tiling.band_strips
        self._tiles = ceil_div(scope.kv_len, tiling.chunk_tiles * CELL) * tiling.chunk_tiles
        # Each example and head has sums of its own, so that two cores can share the grid; but not of all pairs.
        self._groups = self._given.shape[:2] if bias.kind.axes == 2 else (scope.batch, scope.heads)
        self.is_shared = self._groups != (scope.batch, scope.heads)
        self._is_of_integers = jnp.issubdtype(self._given.dtype, jnp.integer)

    @staticmethod
    def bytes(is_summed: bool) -> tuple[int, int]:
        """What one head takes of VMEM for each strip or tile, and for each cell."""
        raise NotImplementedError

    def tables(self) -> dict[str, Block]:
        return {}

    def scratch(self, name: str) -> dict[str, Any]:
        """For one window of the table or of the sums."""
        return {}

    def fetch(self, refs: SimpleNamespace, at: Point) -> None:
        """The window of the table."""

    def read(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array) -> Array:
        """A cell's values, in 32 bits."""
        cell = self._floats(refs, head, strip, tile)
        return pltpu.bitcast(cell, jnp.int32) if self._is_of_integers else cell

    def zeros(self) -> Array:
        """For the sums, in whole windows."""
        return jnp.zeros((math.prod(self._groups), *self._sides()), jnp.float32)

    def block(self, sums: Array) -> Block:
        return self._launch.in_hbm(sums)

    def resume_sums(self, refs: SimpleNamespace, at: Point) -> None:
        self._copy(refs, self.sums, at, is_back=False)

    def add(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array, cell: Array) -> None:
        """Adds a cell's gradient to the sums."""
        raise NotImplementedError

    def store_sums(self, refs: SimpleNamespace, at: Point) -> None:
        self._copy(refs, self.sums, at, is_back=True)

    def gradient(self, sums: Array) -> Array:
        """From the sums, in the form of the bias's table."""
        shape = (*self._groups, *self._given.shape[2:])
        return lax.slice(sums.reshape(*self._groups, *sums.shape[1 : self._kind.axes], -1), [0] * len(shape), shape)

    def _sides(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _floats(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array) -> Array:
        raise NotImplementedError

    def _spans(self, band: Any, chunk: Any) -> list[tuple[Any, int]]:
        """A window's start and size, in rows and then in lanes."""
        raise NotImplementedError

    def _as_floats(self, table: Array) -> Array:
        """Integers go as the float32 that has their bits."""
        return lax.bitcast_convert_type(table, jnp.float32) if self._is_of_integers else table.astype(jnp.float32)

    def _groups_of(self, name: str) -> tuple[int, ...]:
        return self._groups if name == self.sums else self._given.shape[:2]

    def _window(self, name: str) -> dict[str, Any]:
        heads = self._launch.tiling.row.stack if self._groups_of(name)[1] > 1 else 1
        window = pltpu.VMEM((heads, *(size for _, size in self._spans(0, 0))), jnp.float32)
        return {f"{name}_window": window, f"{name}_copied": pltpu.SemaphoreType.DMA}

    def _copy(self, refs: SimpleNamespace, name: str, at: Point, is_back: bool) -> None:
        whole, window, copied = (getattr(refs, name + part) for part in ("", "_window", "_copied"))
        (examples, heads), count = self._groups_of(name), self._launch.scope.heads
        own = at.stack * self._launch.tiling.row.stack  # its first head, counted on through the examples
        first = (lax.div(own, count) if examples > 1 else 0) * heads + (lax.rem(own, count) if heads > 1 else 0)
        spans = [pl.ds(start, size) for start, size in self._spans(at.band, at.chunk)]
        ends = [(whole.at[(first + head, *spans)], window.at[head]) for head in range(window.shape[0])]
        copies = [pltpu.async_copy(*(pair[::-1] if is_back else pair), copied) for pair in ends]
        for copy in copies:
            copy.wait()


class _ByToken(Layout):
    """[strips or tiles, 1, 128]. It has only sums, since its values are features."""

    @staticmethod
    def bytes(is_summed: bool) -> tuple[int, int]:
        return is_summed * _REGISTER, 0

    def _sides(self) -> tuple[int, ...]:
        return self._strips if self._kind.side == "q" else self._tiles, 1, CELL

    def block(self, sums: Array) -> Block:
        return self._launch.per_query(sums) if self._kind.side == "q" else self._launch.per_head_key(sums)

    def resume_sums(self, refs: SimpleNamespace, at: Point) -> None:
        @pl.when(self._kind.side == "q" or pl.program_id(2) == 0)  # the keys' block stays through a head's bands
        def begin() -> None:
            getattr(refs, self.sums)[...] = getattr(refs, f"{self.sums}_before")[...]

    def add(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array, cell: Array) -> None:
        place, lanes = (strip, cell) if self._kind.side == "q" else (tile, cell.T)
        getattr(refs, self.sums)[head, place] += lanes.sum(0, keepdims=True)

    def store_sums(self, refs: SimpleNamespace, at: Point) -> None:
        """The grid does."""


class _ByPair(Layout):
    """[queries, keys], as given."""

    @staticmethod
    def bytes(is_summed: bool) -> tuple[int, int]:
        return 0, (2 + is_summed) * 4 * CELL * CELL

    def tables(self) -> dict[str, Block]:
        """Padding repeats the last query, for which score_mod is defined."""
        table = self._given if self._given.dtype == jnp.bfloat16 else self._as_floats(self._given)
        table = pad_to_multiple(table, self._launch.tiling.row.q_multiple, 2, mode="edge")
        return {self.name: self._launch.per_pair(pad_to_multiple(table, CELL))}

    def scratch(self, name: str) -> dict[str, Any]:
        return self._window(name) if name == self.sums else {}

    def _sides(self) -> tuple[int, ...]:
        return self._strips * CELL, self._tiles * CELL

    def _spans(self, band: Any, chunk: Any) -> list[tuple[Any, int]]:
        rows, lanes = self._launch.tiling.band_strips * CELL, self._launch.tiling.chunk_tiles * CELL
        return [(band * rows, rows), (chunk * lanes, lanes)]

    def _floats(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array) -> Array:
        block = getattr(refs, self.name)
        return block[head % block.shape[0], _nth(strip, CELL), _nth(tile, CELL)].astype(jnp.float32).T

    def add(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array, cell: Array) -> None:
        sums = getattr(refs, f"{self.sums}_window")
        sums[head % sums.shape[0], _nth(strip, CELL), _nth(tile, CELL)] += cell.T


class _ByDistance(Layout):
    """[diagonals of cells * 8, 128]: the first 8 keys of a cell on each diagonal.

    Its other keys have the same values, rolled along the queries, with those of the diagonal before coming in.
    """

    @staticmethod
    def bytes(is_summed: bool) -> tuple[int, int]:
        return (1 + is_summed) * _REGISTER, 0

    def tables(self) -> dict[str, Block]:
        return {self.name: self._launch.in_hbm(self._by_diagonal(self._as_floats(self._given)))}

    def scratch(self, name: str) -> dict[str, Any]:
        return self._window(name)

    def fetch(self, refs: SimpleNamespace, at: Point) -> None:
        self._copy(refs, self.name, at, is_back=False)

    def gradient(self, sums: Array) -> Array:
        return jax.vjp(self._by_diagonal, jnp.zeros((*self._groups, self._given.shape[2]), jnp.float32))[1](sums)[0]

    def _by_diagonal(self, table: Array) -> Array:
        """Element [group, 8 * n + key, query] is that of the distance `(n - tiles) * 128 + query - key`."""
        scope, count = self._launch.scope, self._strips + self._tiles
        ends = self._tiles * CELL + _SUBLANES - scope.kv_len, self._strips * CELL - scope.q_len
        table = jnp.pad(table, [(0, 0), (0, 0), ends], mode="edge")
        rows = [lax.slice_in_dim(table, first, first + count * CELL, axis=2) for first in range(_SUBLANES)][::-1]
        return jnp.stack([row.reshape(-1, count, CELL) for row in rows], axis=2).reshape(-1, count * _SUBLANES, CELL)

    def _sides(self) -> tuple[int, ...]:
        return (self._strips + self._tiles) * _SUBLANES, CELL

    def _spans(self, band: Any, chunk: Any) -> list[tuple[Any, int]]:
        strips, tiles = self._launch.tiling.band_strips, self._launch.tiling.chunk_tiles
        first = band * strips + self._tiles - (chunk + 1) * tiles
        return [(first * _SUBLANES, (strips + tiles) * _SUBLANES), (0, CELL)]

    def _rows(self, strip: Array, tile: Array) -> list[Any]:
        """In the window, those of the cell's own diagonal and of the one before."""
        diagonal = strip - tile + self._launch.tiling.chunk_tiles
        return [_nth(diagonal, _SUBLANES), _nth(diagonal - 1, _SUBLANES)]

    def _floats(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array) -> Array:
        window = getattr(refs, f"{self.name}_window")
        own, before = (window[head % window.shape[0], rows] for rows in self._rows(strip, tile))
        keys = range(_SUBLANES, CELL, _SUBLANES)
        return jnp.concatenate([own, *(_rolled(jnp.where(_stays(key), own, before), key) for key in keys)])

    def add(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array, cell: Array) -> None:
        own, before = cell[:_SUBLANES], jnp.zeros((_SUBLANES, CELL), jnp.float32)
        for key in range(_SUBLANES, CELL, _SUBLANES):
            rolled = _rolled(cell[key : key + _SUBLANES], CELL - key)
            own, before = jnp.where(_stays(key), own + rolled, own), jnp.where(_stays(key), before, before + rolled)
        for rows, terms in zip(self._rows(strip, tile), (own, before), strict=True):
            getattr(refs, f"{self.sums}_window")[head, rows] += terms


LAYOUTS: dict[Kind, type[Layout]] = {
    **dict.fromkeys(BY_TOKEN.values(), _ByToken),
    BY_PAIR: _ByPair,
    BY_DISTANCE: _ByDistance,
}


def _nth(number: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(number * size, size), size)


def _rolled(rows: Array, lanes: int) -> Array:
    return pltpu.bitcast(pltpu.roll(pltpu.bitcast(rows, jnp.int32), lanes, 1), jnp.float32)


def _stays(key: int) -> Array:
    """The lanes that a roll by so many does not take round the end."""
    return lax.broadcasted_iota(jnp.int32, (_SUBLANES, CELL), 1) < CELL - key
