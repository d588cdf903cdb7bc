"""The biases' tables as a TPU kernel reads them, and the sums of their gradients.

    kind          layout, for each example and head, or for all that share it
    "q", "kv"     [strips or tiles, 1, 128]; only the sums, since the values are features
    "distance"    [diagonals of cells * 8, 128]: the first 8 keys of a cell on each diagonal. Its other keys have the
                  same values, rolled along the queries, with those of the diagonal before coming in.
    "pair"        [queries, keys], as given

The grid fetches a table of pairs, and the sums by token. All else stays in HBM, since several points of the grid
share it, and each copies the *window* that its band and chunk need. The copies are of one head, in float32 and of
rank 2, and the rolls are of int32, because those are the forms that a TPU is known to compile.
"""

from __future__ import annotations

import functools
import math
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
        self._is_of_integers = jnp.issubdtype(self._given.dtype, jnp.integer)
        self.is_by_token = bias.kind in ("q", "kv")

    @functools.cached_property
    def table(self) -> Array:
        """Integers go as the float32 that has their bits."""
        table = self._given
        if table.dtype == np.float16 or (table.dtype == jnp.bfloat16 and self.bias.kind != "pair"):
            table = table.astype(jnp.float32)
        if self.bias.kind == "distance":
            table = self._by_diagonal(table)
        else:  # padding repeats the last query, for which score_mod is defined
            table = pad_to_multiple(pad_to_multiple(table, self._tiling.row.q_multiple, 2, mode="edge"), CELL)
        return lax.bitcast_convert_type(table, jnp.float32) if self._is_of_integers else table

    def _by_diagonal(self, table: Array) -> Array:
        """Element [group, 8 * n + key, query] is that of the distance `(n - tiles) * 128 + query - key`."""
        count = self._strips + self._tiles
        before = self._tiles * CELL + _SUBLANES - self._scope.kv_len
        after = self._strips * CELL - self._scope.q_len
        table = jnp.pad(table, [(0, 0), (0, 0), (before, after)], mode="edge")
        rows = [lax.slice_in_dim(table, first, first + count * CELL, axis=2) for first in range(_SUBLANES)][::-1]
        return jnp.stack([row.reshape(-1, count, CELL) for row in rows], axis=2).reshape(-1, count * _SUBLANES, CELL)

    def zeros(self) -> Array:
        """For the sums, in whole windows."""
        strips, tiles = self._strips, self._tiles
        sides = {
            "q": (strips, 1, CELL),
            "kv": (tiles, 1, CELL),
            "distance": ((strips + tiles) * _SUBLANES, CELL),
            "pair": (strips * CELL, tiles * CELL),
        }
        return jnp.zeros((math.prod(self._groups), *sides[self.bias.kind]), jnp.float32)

    def gradient(self, sums: Array) -> Array:
        """From the sums, in the form of the bias's table."""
        shape = (*self._groups, *self._given.shape[2:])
        if self.bias.kind == "distance":
            return jax.vjp(self._by_diagonal, jnp.zeros(shape, jnp.float32))[1](sums)[0]
        sums = sums.reshape(*self._groups, *([-1] if self.is_by_token else sums.shape[1:]))
        return lax.slice(sums, [0] * len(shape), shape)

    def _spans(self, band: Any, chunk: Any) -> list[tuple[Any, int]]:
        """A window's start and size, in rows and then in lanes."""
        strips, tiles = self._tiling.band_strips, self._tiling.chunk_tiles
        if self.bias.kind == "pair":
            return [(band * strips * CELL, strips * CELL), (chunk * tiles * CELL, tiles * CELL)]
        first = band * strips + self._tiles - (chunk + 1) * tiles
        return [(first * _SUBLANES, (strips + tiles) * _SUBLANES), (0, CELL)]

    def _groups_of(self, name: str) -> tuple[int, ...]:
        return self._groups if name == self.sums else self._given.shape[:2]

    def scratch(self, name: str) -> dict[str, Any]:
        """For one window of the table or of the sums."""
        heads = self._tiling.row.stack if self._groups_of(name)[1] > 1 else 1
        window = pltpu.VMEM((heads, *(size for _, size in self._spans(0, 0))), jnp.float32)
        return {f"{name}_window": window, f"{name}_copied": pltpu.SemaphoreType.DMA}

    def _copy(self, refs: SimpleNamespace, name: str, at: Place, is_back: bool) -> None:
        whole, window, copied = (getattr(refs, name + part) for part in ("", "_window", "_copied"))
        examples, heads = self._groups_of(name)
        first = (at.example if examples > 1 else 0) * heads + (at.head if heads > 1 else 0)
        spans = [pl.ds(start, size) for start, size in self._spans(at.band, at.chunk)]
        ends = [(whole.at[(first + head, *spans)], window.at[head]) for head in range(window.shape[0])]
        copies = [pltpu.async_copy(*(pair[::-1] if is_back else pair), copied) for pair in ends]
        for copy in copies:
            copy.wait()

    def fetch(self, refs: SimpleNamespace, at: Place) -> None:
        """The window of a table by distance."""
        self._copy(refs, self.name, at, is_back=False)

    def resume_sums(self, refs: SimpleNamespace, at: Place) -> None:
        if not self.is_by_token:
            self._copy(refs, self.sums, at, is_back=False)
            return

        @pl.when(self.bias.kind == "q" or pl.program_id(2) == 0)  # the keys' block stays through a head's bands
        def begin() -> None:
            getattr(refs, self.sums)[...] = getattr(refs, f"{self.sums}_before")[...]

    def store_sums(self, refs: SimpleNamespace, at: Place) -> None:
        if not self.is_by_token:
            self._copy(refs, self.sums, at, is_back=True)

    def read(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array) -> Array:
        """A cell's values, in 32 bits."""
        cell = self._floats(refs, head, strip, tile)
        return pltpu.bitcast(cell, jnp.int32) if self._is_of_integers else cell

    def _floats(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array) -> Array:
        if self.bias.kind == "pair":
            block = getattr(refs, self.name)
            cell = block[head % block.shape[0], _nth(strip, CELL), _nth(tile, CELL)]
            return (cell.astype(jnp.float32) if cell.dtype == jnp.bfloat16 else cell).T
        window, diagonal = getattr(refs, f"{self.name}_window"), self._diagonal(strip, tile)
        own, before = (window[head % window.shape[0], _nth(n, _SUBLANES)] for n in (diagonal, diagonal - 1))
        keys = range(_SUBLANES, CELL, _SUBLANES)
        return jnp.concatenate([own, *(_rolled(jnp.where(_stays(key), own, before), key) for key in keys)])

    def add(self, refs: SimpleNamespace, head: int, strip: Array, tile: Array, cell: Array) -> None:
        """Adds a cell's gradient to the sums."""
        sums = getattr(refs, self.sums if self.is_by_token else f"{self.sums}_window")
        head %= sums.shape[0]
        if self.bias.kind == "q":
            sums[head, strip] += cell.sum(0, keepdims=True)
        elif self.bias.kind == "kv":
            sums[head, tile] += cell.T.sum(0, keepdims=True)
        elif self.bias.kind == "pair":
            sums[head, _nth(strip, CELL), _nth(tile, CELL)] += cell.T
        else:
            own, before = cell[:_SUBLANES], jnp.zeros((_SUBLANES, CELL), jnp.float32)
            for key in range(_SUBLANES, CELL, _SUBLANES):
                rolled = _rolled(cell[key : key + _SUBLANES], CELL - key)
                own, before = jnp.where(_stays(key), own + rolled, own), jnp.where(_stays(key), before, before + rolled)
            sums[head, _nth(self._diagonal(strip, tile), _SUBLANES)] += own
            sums[head, _nth(self._diagonal(strip, tile) - 1, _SUBLANES)] += before

    def _diagonal(self, strip: Array, tile: Array) -> Array:
        """In the window."""
        return strip - tile + self._tiling.chunk_tiles


def _nth(number: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(number * size, size), size)


def _rolled(rows: Array, lanes: int) -> Array:
    return pltpu.bitcast(pltpu.roll(pltpu.bitcast(rows, jnp.int32), lanes, 1), jnp.float32)


def _stays(key: int) -> Array:
    """The lanes that a roll by so many does not take round the end."""
    return lax.broadcasted_iota(jnp.int32, (_SUBLANES, CELL), 1) < CELL - key
