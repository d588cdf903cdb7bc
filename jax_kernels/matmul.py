"""Block-sparse matmuls, reduced to whole tiles of a size that the backend likes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_kernels import backends
from jax_kernels.arrays import ceil_div
from jax_kernels.target import Target


class Product(NamedTuple):
    backend: str
    shape: tuple[int, int]  # of the sparse matrix
    block: tuple[int, int]


@dataclass(frozen=True)
class _Axis:
    """One axis of the sparse matrix: `length` elements, in blocks, each padded to whole tiles."""

    length: int
    block: int
    tile: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.length, self.block)

    @property
    def cuts(self) -> int:
        return ceil_div(self.block, self.tile)

    @property
    def tiles(self) -> int:
        return self.blocks * self.cuts

    def split(self, matrix: jax.Array) -> jax.Array:
        """[length, width] to [tiles, tile, width]."""
        width = matrix.shape[1]
        blocks = _pad(matrix, (self.blocks * self.block, width)).reshape(self.blocks, self.block, width)
        return _pad(blocks, (self.blocks, self.cuts * self.tile, width)).reshape(-1, self.tile, width)

    def join(self, tiles: jax.Array) -> jax.Array:
        width = tiles.shape[2]
        return tiles.reshape(self.blocks, -1, width)[:, : self.block].reshape(-1, width)[: self.length]

    def inside(self, coordinates: jax.Array) -> jax.Array:
        """bool [nnz, block]: false where the last block overhangs the matrix."""
        return coordinates[:, None] * self.block + jnp.arange(self.block) < self.length


def _pad(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(array, [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)])


def _axes(product: Product, target: Target) -> list[_Axis]:
    tile_side = backends.matmuls(product.backend, target).tile_side
    return [_Axis(n, side, tile_side(side)) for n, side in zip(product.shape, product.block, strict=True)]


def _tile_coordinates(rows: jax.Array, cols: jax.Array, down: _Axis, across: _Axis) -> tuple[jax.Array, jax.Array]:
    valid = ((rows >= 0) & (rows < down.blocks) & (cols >= 0) & (cols < across.blocks))[:, None, None]
    i, j = jnp.indices((down.cuts, across.cuts), jnp.int32)
    tile_rows = jnp.where(valid, rows[:, None, None] * down.cuts + i, down.tiles)
    tile_cols = jnp.where(valid, cols[:, None, None] * across.cuts + j, 0)
    return tile_rows.ravel(), tile_cols.ravel()


def _zero_overhang(blocks: jax.Array, rows: jax.Array, cols: jax.Array, down: _Axis, across: _Axis) -> jax.Array:
    """Zeros in the dense operand's padding are not enough: 0 * inf is NaN."""
    if down.length % down.block == 0 and across.length % across.block == 0:
        return blocks
    return jnp.where(down.inside(rows)[:, :, None] & across.inside(cols)[:, None, :], blocks, 0)


def multiply(
    product: Product, target: Target, blocks: jax.Array, rows: jax.Array, cols: jax.Array, dense: jax.Array
) -> tuple[jax.Array]:
    """The sparse matrix of `blocks` [nnz, bm, bk], times `dense` [K, N]."""
    down, across = _axes(product, target)
    blocks = _zero_overhang(blocks, rows, cols, down, across)
    blocks = _pad(blocks, (len(rows), down.cuts * down.tile, across.cuts * across.tile))
    tiles = blocks.reshape(-1, down.cuts, down.tile, across.cuts, across.tile).swapaxes(2, 3)
    tiles = backends.matmuls(product.backend, target).multiply(
        tiles.reshape(-1, down.tile, across.tile),
        *_tile_coordinates(rows, cols, down, across),
        across.split(dense),
        down.tiles,
        target,
    )
    return (down.join(tiles),)


def sample(
    product: Product, target: Target, left: jax.Array, right: jax.Array, rows: jax.Array, cols: jax.Array
) -> tuple[jax.Array]:
    """The named blocks of `left` [M, K] times the transpose of `right` [N, K]."""
    down, across = _axes(product, target)
    tiles = backends.matmuls(product.backend, target).sample(
        down.split(left), across.split(right), *_tile_coordinates(rows, cols, down, across), target
    )
    blocks = tiles.reshape(-1, down.cuts, across.cuts, down.tile, across.tile).swapaxes(2, 3)
    blocks = blocks.reshape(len(rows), down.cuts * down.tile, -1)[:, : down.block, : across.block]
    return (_zero_overhang(blocks, rows, cols, down, across),)
