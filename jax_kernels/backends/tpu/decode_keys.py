"""How the decoding kernel reads a cache where it lies: the blocks of one tile, and each head's keys out of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array, ceil_div
from jax_kernels.backends.tpu.layouts import filled
from jax_kernels.backends.tpu.tiling import CELL


class Cache:
    """Of the keys or the values, as [B or 1, Hkv, Lkv, width]. A step takes `heads` of the key heads."""

    pieces = 1  # blocks in a tile
    is_turned = False  # `each_head` gives [width, keys]

    def __init__(self, array: Array, heads: int) -> None:
        self.heads, self.width, self._groups = heads, array.shape[3], len(array) * array.shape[1] // heads
        self.array, self.block = array.reshape(-1, *array.shape[2:]), (heads, CELL, self.width)

    def index(self, unit: Array, tile: Array, piece: int, page_of: Any) -> tuple[Any, ...]:
        """`unit` counts the steps' groups of heads on through the examples."""
        return lax.rem(unit, self._groups), tile, 0

    def scratch(self, tiles: int) -> list[Any]:
        return []

    def each_head(self, blocks: Sequence[Any], scratch: Sequence[Any]) -> Iterator[Array]:
        """[keys, width], with zeros up to a width of whole registers."""
        return (jnp.concatenate([block[head] for block in blocks]) for head in range(self.heads))


class Turned(Cache):
    """XLA stores narrow heads with the keys on the lanes, so this transpose moves nothing."""

    is_turned = True

    def __init__(self, array: Array, heads: int) -> None:
        super().__init__(array, heads)
        self.array, self.block = array.mT.reshape(-1, self.width, array.shape[2]), (heads, self.width, CELL)

    def index(self, unit: Array, tile: Array, piece: int, page_of: Any) -> tuple[Any, ...]:
        return lax.rem(unit, self._groups), 0, tile

    def each_head(self, blocks: Sequence[Any], scratch: Sequence[Any]) -> Iterator[Array]:
        return (filled(jnp.concatenate([block[head] for block in blocks], 1)) for head in range(self.heads))


class Pool(Cache):
    """[pages, page size, Hkv, width], with a token's heads side by side on the lanes. A piece lies within a page."""

    is_turned = True

    def __init__(self, array: Array) -> None:
        _, self._page, self.heads, self.width = array.shape
        self._tokens = math.gcd(self._page, CELL)
        self.pieces, lanes = CELL // self._tokens, self.heads * self.width
        self.array, self.block = array.reshape(-1, self._tokens, lanes), (1, self._tokens, ceil_div(lanes, CELL) * CELL)

    def index(self, unit: Array, tile: Array, piece: int, page_of: Any) -> tuple[Any, ...]:
        number, in_a_page = tile * self.pieces + piece, self._page // self._tokens
        return page_of(lax.div(number, in_a_page)) * in_a_page + lax.rem(number, in_a_page), 0, 0

    def each_head(self, blocks: Sequence[Any], scratch: Sequence[Any]) -> Iterator[Array]:
        columns = jnp.concatenate([block[0] for block in blocks]).T
        words = lax.bitcast_convert_type(pltpu.bitcast(columns, jnp.int32), jnp.float32)  # v4 slices only these
        rows = self.width * columns.dtype.itemsize // 4
        for head in range(self.heads):
            own = lax.bitcast_convert_type(words[head * rows : (head + 1) * rows], jnp.int32)
            yield filled(pltpu.bitcast(own, columns.dtype))


class InterleavedPool(Pool):
    """Heads of whole registers lie one under another, and a strided load takes one out. Two in bfloat16 share words."""

    is_turned = False

    def __init__(self, array: Array) -> None:
        super().__init__(array)
        self.block = (1, self._tokens * self.heads, self.width)
        self.array, self._stride = array.reshape(-1, *self.block[1:]), self.heads * array.dtype.itemsize // 4

    def scratch(self, tiles: int) -> list[Any]:
        return [pltpu.VMEM((tiles * CELL * self._stride, CELL), jnp.int32)] * (self.width // CELL)

    def each_head(self, blocks: Sequence[Any], scratch: Sequence[Any]) -> Iterator[Array]:
        rows, keys = self._tokens * self._stride, len(blocks) * self._tokens
        for column, ref in enumerate(scratch):
            for number, block in enumerate(blocks):
                ref[pl.ds(number * rows, rows), :] = pltpu.bitcast(block[0, :, pl.ds(column * CELL, CELL)], jnp.int32)
        for first in range(self._stride):
            words = jnp.concatenate([ref[pl.ds(first, keys, stride=self._stride), :] for ref in scratch], 1)
            for half in (words,) if self._stride == self.heads else (words << 16, words & -(1 << 16)):
                yield lax.bitcast_convert_type(half, jnp.float32).astype(self.array.dtype)


def of(array: Array, heads: int, is_pool: bool) -> Cache:
    is_whole = array.shape[3] % CELL == 0
    if not is_pool:
        return (Cache if is_whole else Turned)(array, heads)
    return (InterleavedPool if is_whole and heads > 1 and heads * array.dtype.itemsize % 4 == 0 else Pool)(array)
