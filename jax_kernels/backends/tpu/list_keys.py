"""How the kernels for lists hold a chunk of keys, take a cell's keys out of it, and add their gradients back.

A kernel can index only a leading axis at run time, so whatever it gathers is a whole number of registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends.tpu.list_plan import Cell, ListSizes
from jax_kernels.backends.tpu.tiling import CELL, filled_width
from jax_kernels.problem import Problem


class CellKeys(NamedTuple):
    """The last three are the same in all 128 lanes."""

    key: Annotated[Array, "keys D"]
    value: Annotated[Array, "keys Dv"]
    position: Annotated[Array, "keys 128"]
    feature: Callable[[int], Array]
    is_real: Annotated[Array | None, "keys 128"]  # int32, and negative for padding; None if there is none


class InPieces:
    """For the walk by block: [pieces, keys, width]."""

    def __init__(self, problem: Problem, size: ListSizes, key: Array, value: Array, features: Array | None) -> None:
        """The key and the value are [heads, Lkv, width], and the features [heads, count, Lkv]."""
        assert problem.lists is not None
        self._size, self._block_size, self._length = size, problem.lists.block_size, key.shape[1]
        self._widths, self._features = (key.shape[2], value.shape[2]), 0 if features is None else features.shape[1]
        self._is_unrolled = problem.target.platform == "tpu"
        self.scratch: dict[str, Any] = {}
        self.arrays, self.sums = self._stored(pad_to_multiple(key, CELL), pad_to_multiple(value, CELL), features)

    def _stored(self, key: Array, value: Array, features: Array | None) -> tuple[dict[str, Array], dict[str, Any]]:
        """(arrays of [heads * chunks, ...], the shapes of one chunk's gradients)."""
        size = self._size

        def in_pieces(x: Array) -> Array:
            x = pad_to_multiple(x, self._block_size, 1).reshape(len(x), -1, self._block_size, x.shape[2])
            x = pad_to_multiple(x, size.pieces * size.keys, 2).reshape(len(x), -1, size.keys, x.shape[3])
            return pad_to_multiple(x, size.chunk, 1).reshape(-1, size.chunk, *x.shape[2:])

        arrays = {"key": in_pieces(key), "value": in_pieces(value)}
        sums = {f"d_{name}": x.shape[1:] for name, x in arrays.items()}
        if features is not None:
            words = in_pieces(features.mT).mT.reshape(len(arrays["key"]), -1, size.keys, 1)
            arrays["features"] = jnp.broadcast_to(words, (*words.shape[:3], CELL))
        return arrays, sums

    def restored(self, sums: Sequence[Array]) -> list[Array]:
        """From [chunks, ...] to the gradients of the key and the value, [Lkv, width]."""
        blocks, room = ceil_div(self._length, self._block_size), self._size.pieces * self._size.keys
        in_blocks = (x.reshape(-1, x.shape[-1])[: blocks * room].reshape(blocks, room, -1) for x in sums)
        in_order = (x[:, : self._block_size].reshape(-1, x.shape[2]) for x in in_blocks)
        return [x[: self._length, :width] for x, width in zip(in_order, self._widths, strict=True)]

    def units(self, cell: Cell) -> list[Array]:
        return [cell.minor(n) for n in range(self._size.units)]

    def _piece(self, refs: SimpleNamespace, cell: Cell) -> Array:
        return jnp.clip(cell.major - refs.chunk * self._size.chunk, 0, self._size.chunk - 1)

    def read(self, refs: SimpleNamespace, cell: Cell, number: int) -> CellKeys:
        """`number` is the cell's, in its step."""
        size, piece = self._size, self._piece(refs, cell)
        overall = refs.chunk * size.chunk + piece
        start = lax.div(overall, size.pieces) * self._block_size
        position = (
            start + lax.rem(overall, size.pieces) * size.keys + lax.broadcasted_iota(jnp.int32, (size.keys, CELL), 0)
        )
        is_padded = self._length % self._block_size or self._block_size != size.pieces * size.keys
        is_real = (jnp.minimum(start + self._block_size, self._length) - 1) - position if is_padded else None
        return CellKeys(
            refs.key[piece], refs.value[piece], position, lambda n: refs.features[piece * self._features + n], is_real
        )

    def add(self, refs: SimpleNamespace, cell: Cell, number: int, d_key: Array, d_value: Array) -> None:
        piece = self._piece(refs, cell)
        refs.d_key[piece] += d_key
        refs.d_value[piece] += d_value


class InRecords(InPieces):
    """For the walk by query. All that a key has is one record of a few rows of 128 words, with bfloat16 in pairs.

    A cell's records are copied one under another, and a strided load then takes the same row out of each.
    """

    def _stored(self, key: Array, value: Array, features: Array | None) -> tuple[dict[str, Array], dict[str, Any]]:
        size, both = self._size, jnp.concatenate([key, value], 2).reshape(*key.shape[:2], -1, CELL)
        self._dtype, self._rows = key.dtype, both.shape[2]
        if key.dtype == jnp.float32:
            words = lax.bitcast_convert_type(both, jnp.int32)
        else:
            halves = lax.bitcast_convert_type(pad_to_multiple(both, 2, 2), jnp.uint16).astype(jnp.int32)
            low, high = jnp.split(halves, 2, 2)
            words = low | high << 16
        self._words = words.shape[2]
        numbers = jnp.broadcast_to(jnp.arange(1, self._length + 1, dtype=jnp.int32), (len(key), 1, self._length))
        numbers = (numbers if features is None else jnp.concatenate([numbers, features], 1)).mT[..., None]
        records = jnp.concatenate([words, jnp.broadcast_to(numbers, (*numbers.shape[:3], CELL))], 2)
        records = pad_to_multiple(pad_to_multiple(records, 8, 2), size.chunk, 1)
        records = records.reshape(-1, size.chunk, *records.shape[2:])
        records = lax.bitcast_convert_type(jnp.pad(records, [(0, 0), (0, 1), (0, 0), (0, 0)]), jnp.float32)
        height = self._rows + -self._rows % 8
        self.scratch = {"gathered": pltpu.VMEM((size.cells * size.keys * records.shape[2], CELL), jnp.float32)}
        self.scratch["scattered"] = pltpu.VMEM((size.cells * size.keys * height, CELL), jnp.float32)
        return {"records": records}, {"d_records": (size.chunk + 1, height, CELL)}

    def restored(self, sums: Sequence[Array]) -> list[Array]:
        both = sums[0][:, :-1, : self._rows].reshape(-1, self._rows * CELL)[: self._length]
        return [both[:, : self._widths[0]], both[:, filled_width(self._widths[0]) :][:, : self._widths[1]]]

    def units(self, cell: Cell) -> list[Array]:
        return [jnp.minimum(lax.div(cell.major, self._size.chunks + 1), self._size.band - 1)]

    def _each_key(self, visit: Callable[[Array], None]) -> None:
        lax.fori_loop(0, self._size.keys, lambda n, _: visit(n), None, unroll=self._is_unrolled)

    def read(self, refs: SimpleNamespace, cell: Cell, number: int) -> CellKeys:
        keys, height = self._size.keys, refs.records.shape[1]

        def copy(n: Array) -> None:
            refs.gathered[pl.ds((number * keys + n) * height, height), :] = refs.records[cell.minor(n)]

        def row(n: int) -> Array:
            words = refs.gathered[pl.ds(number * keys * height + n, keys, stride=height), :]
            return lax.bitcast_convert_type(words, jnp.int32)

        self._each_key(copy)
        words = [row(n) for n in range(self._words)]
        if self._dtype != jnp.float32:
            words = [x << 16 for x in words] + [x & -(1 << 16) for x in words[: self._rows - self._words]]
        rows = [lax.bitcast_convert_type(x, jnp.float32).astype(self._dtype) for x in words]
        count, position = ceil_div(self._widths[0], CELL), row(self._words) - 1
        key, value = jnp.concatenate(rows[:count], 1), jnp.concatenate(rows[count:], 1)
        return CellKeys(key, value, position, lambda n: row(self._words + 1 + n), position)

    def add(self, refs: SimpleNamespace, cell: Cell, number: int, d_key: Array, d_value: Array) -> None:
        keys, height = self._size.keys, refs.d_records.shape[1]
        rows = [x[:, first : first + CELL] for x in (d_key, d_value) for first in range(0, x.shape[1], CELL)]
        for n, row in enumerate(rows):  # a record's other rows sum garbage, which nothing reads
            refs.scattered[pl.ds((number * height + n) * keys, keys), :] = row

        def add(n: Array) -> None:
            refs.d_records[cell.minor(n)] += refs.scattered[pl.ds(number * height * keys + n, height, stride=keys), :]

        self._each_key(add)
