"""The order of an array's axes, as a value that one kernel takes. No layout pads or copies an array in HBM.

A kernel reads 128 tokens at a time, in the array's own orientation. It then asks for them as *rows*, [tokens, width],
or as *columns*, [width, tokens].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array, ceil_div
from jax_kernels.backends.softmax import matmul
from jax_kernels.backends.tpu.tiling import CELL, stored_width


class TokensDown:
    """[heads, L / 128, 128, D], for whole registers. A block holds `count` times 128 tokens."""

    axis = 0  # of the tokens, in what a kernel reads

    def __init__(self, length: int, width: int, count: int, multiple: int) -> None:
        """The kernel reads tokens up to a `multiple`, past the array's end."""
        self.length, self.width, self.count = length, width, count
        self._read = ceil_div(length, multiple) * multiple
        self.tile: tuple[int, int] = CELL, width

    def shape(self, heads: int) -> tuple[int, ...]:
        return heads, self.length // CELL, CELL, self.width

    def block(self) -> tuple[int, ...]:
        return self.count, *self.tile

    def index(self, block: Array) -> tuple[Any, ...]:
        return block, 0, 0

    def at(self, *place: Any) -> tuple[Any, ...]:
        """In a block, from (the head, if it has several; the number of the 128 tokens)."""
        return place

    def stored(self, array: Array) -> Array:
        """From [B, H, L, D]."""
        return array.astype(kernel_dtype(array)).reshape(self.shape(len(array) * array.shape[1]))

    def restored(self, array: Array, batch: int) -> Array:
        return array.reshape(batch, -1, self.length, self.width)

    def like(self, heads: int, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape(heads), dtype)

    def joined(self, tiles: Sequence[Array]) -> Array:
        return jnp.concatenate(tiles, self.axis)

    def nth(self, tiles: Array, number: int) -> Array:
        return tiles[(*[slice(None)] * self.axis, slice(number * CELL, (number + 1) * CELL))]

    def rows(self, tokens: Array) -> Array:
        return tokens

    def columns(self, tokens: Array) -> Array:
        """It is its own inverse."""
        return tokens.T

    def products(self, rows: Array, tokens: Array) -> Array:
        """[rows, tokens]."""
        return matmul(rows, tokens, (1, 1))

    def weighted(self, weights: Array, tokens: Array) -> Array:
        """For each row of [rows, tokens], the tokens' weighted sum, in this orientation."""
        return matmul(weights, tokens, (1, 0))

    def clean(self, ref: Any, block: Array) -> None:
        """Zeroes what a block holds past the array's ends, which is garbage, as far as the kernel reads it."""
        is_narrow = self.tile[1 - self.axis] > self.width
        if self._read == self.length and not is_narrow:
            return
        first, stop = (jnp.clip(n // CELL - block * self.count, 0, self.count) for n in (self.length, self._read))
        heads = [(head,) for head in range(ref.shape[0])] if len(ref.shape) > len(self.block()) else [()]

        def one(number: Array, _: None) -> None:
            tokens, across = (lax.broadcasted_iota(jnp.int32, self.tile, axis) for axis in (self.axis, 1 - self.axis))
            exists = (tokens < self.length - (block * self.count + number) * CELL) & (across < self.width)
            for at in (self.at(*head, number) for head in heads):
                ref[at] = jnp.where(exists, ref[at].astype(jnp.float32), 0.0).astype(ref.dtype)

        lax.fori_loop(0 if is_narrow else first, stop, one, None)


class RaggedTokensDown(TokensDown):
    """[heads, L, D]."""

    def shape(self, heads: int) -> tuple[int, ...]:
        return heads, self.length, self.width

    def block(self) -> tuple[int, ...]:
        return self.count * CELL, self.width

    def index(self, block: Array) -> tuple[Any, ...]:
        return block, 0

    def at(self, *place: Any) -> tuple[Any, ...]:
        return *place[:-1], _tokens(place[-1]), slice(None)


class TokensAcross(TokensDown):
    """[heads, D, L], which is how XLA stores a width that would not fill the lanes.

    A product then streams the narrow side through the matrix unit wherever it can, and so takes fewer passes.
    """

    axis = 1

    def __init__(self, length: int, width: int, count: int, multiple: int) -> None:
        super().__init__(length, width, count, multiple)
        self.tile = stored_width(width), CELL

    def shape(self, heads: int) -> tuple[int, ...]:
        return heads, self.width, self.length

    def block(self) -> tuple[int, ...]:
        return self.tile[0], self.count * CELL

    def index(self, block: Array) -> tuple[Any, ...]:
        return 0, block

    def at(self, *place: Any) -> tuple[Any, ...]:
        return *place[:-1], slice(None), _tokens(place[-1])

    def stored(self, array: Array) -> Array:
        return super().stored(array.mT)

    def restored(self, array: Array, batch: int) -> Array:
        return array.reshape(batch, -1, self.width, self.length).mT

    def rows(self, tokens: Array) -> Array:
        return filled(tokens).T

    def columns(self, tokens: Array) -> Array:
        return tokens

    def products(self, rows: Array, tokens: Array) -> Array:
        return matmul(rows, filled(tokens), (1, 0))

    def weighted(self, weights: Array, tokens: Array) -> Array:
        return matmul(tokens, weights, (1, 1))


def of(length: int, width: int, count: int, multiple: int) -> TokensDown:
    kind = TokensAcross if width % CELL else RaggedTokensDown if length % CELL else TokensDown
    return kind(length, width, count, multiple)


def kernel_dtype(array: Array) -> np.dtype[Any]:
    return np.dtype(np.float32) if array.dtype == np.float16 else array.dtype  # TPUs have no float16


def filled(columns: Array) -> Array:
    """With zeros up to a width of whole registers. They exist only there."""
    missing = -len(columns) % CELL
    if not missing:
        return columns
    zeros = jnp.zeros((missing * columns.dtype.itemsize // 4, columns.shape[1]), jnp.int32)
    return pltpu.bitcast(jnp.concatenate([pltpu.bitcast(columns, jnp.int32), zeros]), columns.dtype)


def _tokens(number: Any) -> Any:
    return pl.ds(number * CELL if isinstance(number, int) else pl.multiple_of(number * CELL, CELL), CELL)
