"""The biases' tables as a TPU kernel reads them, and the sums of their gradients.

    kind          layout, after [B or 1, H or 1]
    "q", "kv"     [strips or tiles, 1, 128]; only the sums, since the values are features
    "distance"    [diagonals of cells, 8, 128]: the first 8 keys of a cell on that diagonal. Its other keys have the
                  same values, rolled along the queries, with those of the diagonal before coming in.
    "pair"        [queries, keys], as given

The grid fetches a table of pairs. All else stays in HBM, and each point of the grid copies the *window* that its band
and chunk need, since the windows of a table by distance overlap.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends.tpu.tiling import CELL, Tiling
from jax_kernels.expr.scope import Scope
from jax_kernels.problem import Bias

_SUBLANES = 8


class Place(NamedTuple):
    """A point of the grid."""

    example: Array
    head: Array  # the first of its stack
    band: Array
    chunk: Array


class Layout:
    """One bias. In a kernel's `refs` its table is `name`, and its gradient is `sums`; each may have a `_window`."""

    def __init__(self, bias: Bias, scope: Scope, tiling: Tiling) -> None:
        self.bias, self._scope, self._tiling = bias, scope, tiling
        self.name, self.sums = f"bias{bias.table}", f"d_bias{bias.table}"
        self._given = scope.tables[bias.table]
        self._strips = ceil_div(scope.q_len, tiling.band_strips * CELL) * tiling.band_strips
        self._tiles = ceil_div(scope.kv_len, tiling.chunk_tiles * CELL) * tiling.chunk_tiles
        # Each example and head has sums of its own, so that two cores can share the grid; but not of all pairs.
        self._groups = self._given.shape[:2] if bias.kind == "pair" else (scope.batch, scope.heads)
        self.is_shared = self._groups != (scope.batch, scope.heads)

    @functools.cached_property
    def table(self) -> Array:
        table = self._given
        if table.dtype == np.float16 or (table.dtype == jnp.bfloat16 and self.bias.kind != "pair"):
            table = table.astype(jnp.float32)
        if self.bias.kind == "distance":
            return self._by_diagonal(table)
        # Padding repeats the last query, for which score_mod is defined.
        return pad_to_multiple(pad_to_multiple(table, self._tiling.row.q_multiple, 2, mode="edge"), CELL)

    def _by_diagonal(self, table: Array) -> Array:
        """Element [n, key, query] is that of the distance `(n - tiles) * 128 + query - key`."""
        count = self._strips + self._tiles
        before = self._tiles * CELL + _SUBLANES - self._scope.kv_len
        after = self._strips * CELL - self._scope.q_len
        table = jnp.pad(table, [(0, 0), (0, 0), (before, after)], mode="edge")
        rows = [lax.slice_in_dim(table, first, first + count * CELL, axis=2) for first in range(_SUBLANES)][::-1]
        return jnp.stack([row.reshape(*row.shape[:2], count, CELL) for row in rows], axis=3)

    def zeros(self) -> Array:
        """For the sums, in whole windows."""
        strips, tiles = self._strips, self._tiles
        sides = {
            "q": (strips, 1, CELL),
            "kv": (tiles, 1, CELL),
            "distance": (strips + tiles, _SUBLANES, CELL),
            "pair": (strips * CELL, tiles * CELL),
        }
        return jnp.zeros((*self._groups, *sides[self.bias.kind]), jnp.float32)

    def gradient(self, sums: Array) -> Array:
        """From the sums, in the form of the bias's table."""
        shape = (*self._groups, *self._given.shape[2:])
        if self.bias.kind == "distance":
            return jax.vjp(self._by_diagonal, jnp.zeros(shape, jnp.float32))[1](sums)[0]
        return lax.slice(sums if self.bias.kind == "pair" else sums.reshape(*shape[:2], -1), [0] * len(shape), shape)

    def _spans(self, band: Any, chunk: Any) -> list[tuple[Any, int]]:
        """A window's start and size on each axis after the heads that it does not take whole."""
        strips, tiles = self._tiling.band_strips, self._tiling.chunk_tiles
        if self.bias.kind == "distance":
            return [(band * strips + self._tiles - (chunk + 1) * tiles, strips + tiles)]
        if self.bias.kind == "pair":
            return [(band * (strips * CELL), strips * CELL), (chunk * (tiles * CELL), tiles * CELL)]
        return [(band * strips, strips) if self.bias.kind == "q" else (chunk * tiles, tiles)]

    def window(self, array: Array) -> Any:
        """The scratch for one window of the table or of the sums."""
        sizes = [size for _, size in self._spans(0, 0)]
        heads = self._tiling.row.stack if array.shape[1] > 1 else 1
        return pltpu.VMEM((heads, *sizes, *array.shape[2 + len(sizes) :]), array.dtype)

    def _in_hbm(self, refs: SimpleNamespace, name: str, at: Place) -> tuple[Any, Any]:
        """(a window, its scratch)."""
        whole, window = getattr(refs, name), getattr(refs, f"{name}_window")
        heads = pl.ds(at.head if whole.shape[1] > 1 else 0, window.shape[0])
        aligned = functools.partial(pl.multiple_of, values=CELL) if self.bias.kind == "pair" else lambda start: start
        spans = (pl.ds(aligned(start), size) for start, size in self._spans(at.band, at.chunk))
        return whole.at[(at.example if whole.shape[0] > 1 else 0, heads, *spans)], window

    def fetch(self, refs: SimpleNamespace, name: str, at: Place) -> None:
        pltpu.sync_copy(*self._in_hbm(refs, name, at))

    def store(self, refs: SimpleNamespace, at: Place) -> None:
        pltpu.sync_copy(*reversed(self._in_hbm(refs, self.sums, at)))

    def read(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array) -> Array:
        """A cell's values, in 32 bits."""
        if self.bias.kind == "pair":
            block = getattr(refs, self.name)
            cell = block[head % block.shape[0], _tokens(strip), _tokens(tile)]
            return (cell.astype(jnp.float32) if cell.dtype == jnp.bfloat16 else cell).T
        window, diagonal = getattr(refs, f"{self.name}_window"), self._diagonal(strip, tile)
        own, before = (window[head % window.shape[0], n] for n in (diagonal, diagonal - 1))
        keys = range(_SUBLANES, CELL, _SUBLANES)
        return jnp.concatenate([own, *(pltpu.roll(jnp.where(_stays(key), own, before), key, 1) for key in keys)])

    def add(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array, cell: Array) -> None:
        """Adds a cell's gradient to the window of the sums."""
        window = getattr(refs, f"{self.sums}_window")
        head %= window.shape[0]
        if self.bias.kind == "q":
            window[head, strip] += cell.sum(0, keepdims=True)
        elif self.bias.kind == "kv":
            window[head, tile] += cell.T.sum(0, keepdims=True)
        elif self.bias.kind == "pair":
            window[head, _tokens(strip), _tokens(tile)] += cell.T
        else:
            own, before = cell[:_SUBLANES], jnp.zeros((_SUBLANES, CELL), jnp.float32)
            for key in range(_SUBLANES, CELL, _SUBLANES):
                rolled = pltpu.roll(cell[key : key + _SUBLANES], CELL - key, 1)
                own, before = jnp.where(_stays(key), own + rolled, own), jnp.where(_stays(key), before, before + rolled)
            window[head, self._diagonal(strip, tile)] += own
            window[head, self._diagonal(strip, tile) - 1] += before

    def _diagonal(self, strip: Array, tile: Array) -> Array:
        """In the window."""
        return strip - tile + self._tiling.chunk_tiles


def _tokens(cell: Array) -> Any:
    return pl.ds(pl.multiple_of(cell * CELL, CELL), CELL)


def _stays(key: int) -> Array:
    """The lanes that a roll by so many does not take round the end."""
    return lax.broadcasted_iota(jnp.int32, (_SUBLANES, CELL), 1) < CELL - key
