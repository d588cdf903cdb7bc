"""Sorts a mask's tiles into empty, partial and full without visiting their pairs.

The verdicts are safe, not sharp: a tile called partial may turn out empty or full.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, ceil_div, namespace, pad_to_multiple
from jax_kernels.expr import lookups, ranges
from jax_kernels.expr.nodes import Expr, apply, constant
from jax_kernels.expr.ranges import Interval
from jax_kernels.expr.scope import Scope

Select = Callable[[Array], Array]  # the tiles that are asked about, from [B or 1, H or 1, rows or 1, tiles or 1]
_SIGNATURE_SHIFTS = np.arange(27, 0, -5, dtype=np.int32).reshape(-1, 1, 1, 1, 1)  # 5 bits of a hash for each word


class Classifier:
    """Works on the host for a mask without run-time values, else in the graph."""

    def __init__(self, mask: Expr, scope: Scope, q_tile: int, kv_tile: int) -> None:
        self._mask = mask
        self._scope = scope
        self._tile = {"q": q_tile, "kv": kv_tile}
        self._xp: Any = np if mask.is_static else jnp
        self._whole: dict[Expr, Interval] = {}  # what is worked out once, for all rows
        self.shape = (*scope.groups(mask), ceil_div(scope.q_len, q_tile), ceil_div(scope.kv_len, kv_tile))

    def classify(self, rows: slice | np.ndarray = slice(None)) -> tuple[Array, Array]:
        """(not empty, full) for the given rows of tiles: bool [B or 1, H or 1, rows, key tiles]."""
        full, some = self._truth(self._mask, lambda x: x if x.shape[2] == 1 else x[:, :, rows], {})
        batch, heads, row_count, columns = self.shape
        if self._scope.kv_len % self._tile["kv"]:
            full = full & (np.arange(columns) < columns - 1)  # its padding must be masked
        shape = (batch, heads, len(np.arange(row_count)[rows]), columns)
        return self._xp.broadcast_to(some, shape), self._xp.broadcast_to(full, shape)

    def classify_blocks(self, bands: np.ndarray, chunks: np.ndarray, sides: tuple[int, int]) -> tuple[Array, Array]:
        """The same for some blocks of tiles with these sides: bool [B or 1, H or 1, blocks, *sides]."""

        def select(x: Array) -> Array:
            x = pad_to_multiple(x, sides[0], 2) if x.shape[2] > 1 else x
            x = pad_to_multiple(x, sides[1], 3) if x.shape[3] > 1 else x
            rows, columns = min(x.shape[2], sides[0]), min(x.shape[3], sides[1])
            x = x.reshape(*x.shape[:2], -1, rows, x.shape[3] // columns, columns).swapaxes(3, 4)
            return x[:, :, np.minimum(bands, x.shape[2] - 1), np.minimum(chunks, x.shape[3] - 1)]

        full, some = self._truth(self._mask, select, {})
        row, column = (at[:, None] * side + np.arange(side) for at, side in zip((bands, chunks), sides, strict=True))
        has_row, column = jnp.asarray(row < self.shape[2])[..., None], jnp.asarray(column, jnp.int32)[:, None]
        some &= has_row & (column < self.shape[3])
        full &= has_row & (column < self._scope.kv_len // self._tile["kv"])
        shape = (*self.shape[:2], len(bands), *sides)
        return jnp.broadcast_to(some, shape), jnp.broadcast_to(full, shape)

    def _truth(self, node: Expr, select: Select, known: dict[Expr, Interval | None]) -> Interval:
        if node.is_pairwise and node.op in ("and", "or", "not"):
            result = ranges.bound(self._xp, node.op, *(self._truth(arg, select, known) for arg in node.args))
        elif node.op == "quick":
            result = self._truth(node.args[1], select, known)
        elif lookups.is_irregular(node, self._scope):
            result = _select(self._by_evaluation(node), select)
        else:
            result = self._bound(node, select, known)
        assert result is not None
        return result

    def _bound(self, node: Expr, select: Select, known: dict[Expr, Interval | None]) -> Interval | None:
        if node not in known:
            if node.is_pairwise and not node.is_take:
                result = ranges.bound(self._xp, node.op, *(self._bound(arg, select, known) for arg in node.args))
                if result is not None and self._matches_labels(node):
                    result = Interval(result.low, result.high & self._may_share_a_label(node, select))
                known[node] = result
            else:
                if node not in self._whole:
                    self._whole[node] = self._of_lookup(node) if node.is_pairwise else self._of_tokens(node)
                known[node] = _select(self._whole[node], select)
        return known[node]

    def _tiled(self, node: Expr) -> Array:
        return lookups.tiled(node, self._scope, self._tile[node.side])

    def _of_tokens(self, node: Expr) -> Interval:
        if (coarse := lookups.of_key_tiles(node, self._tile["kv"])) is not None:
            values = replace(self._scope, kv_len=self.shape[3]).per_token(coarse, np if node.is_static else jnp)
            return Interval(*[values[:, :, None]] * 2)
        values = self._tiled(node)
        if not node.reads & {"q", "kv"}:
            values = values[:, :, :1, :1]
        return Interval(*(_oriented(end, node.side) for end in (values.min(-1), values.max(-1))))

    def _of_lookup(self, node: Expr) -> Interval:
        lookup = lookups.as_lookup(node, self._scope)
        ranges = [(values.min(-1), values.max(-1)) for values in map(self._tiled, (lookup.row, lookup.column))]

        def any_in_tiles(table: Array) -> Array:
            return lookups.any_in_ranges(lookups.any_in_ranges(table, *ranges[0], 2), *ranges[1], 3)

        return Interval(~any_in_tiles(~lookup.table), any_in_tiles(lookup.table))

    def _by_evaluation(self, node: Expr) -> Interval:
        """Exact, in time quadratic in tokens and in memory for one row of tiles."""

        def summarise(pairs: Array) -> Interval:
            tiles = pad_to_multiple(pairs, self._tile["kv"], mode="edge")
            tiles = tiles.reshape(*pairs.shape[:3], -1, self._tile["kv"])
            return Interval(tiles.all((2, 4)), tiles.any((2, 4)))

        by_row = lookups.map_row_tiles(node, self._scope, self._tile["q"], summarise)
        return Interval(*(jnp.moveaxis(end, 0, 2) for end in by_row))

    @staticmethod
    def _matches_labels(node: Expr) -> bool:
        """Whether it tests a run-time label of the query for equality with one of the key."""
        return node.op == "eq" and not any(arg.is_pairwise or arg.is_static for arg in node.args)

    def _may_share_a_label(self, node: Expr, select: Select) -> Array:
        """Bloom filters of each tile's labels. Ranges alone keep most tiles of unsorted document ids."""
        sides = []
        for arg in node.args:
            labels = self._tiled(arg)
            if labels.dtype != np.int32:
                return np.True_
            mixed = labels * np.int32(-1640531535)
            mixed = (mixed ^ (mixed >> 15)) * np.int32(-2048144777)
            words = lax.reduce(1 << ((mixed[None] >> _SIGNATURE_SHIFTS) & 31), np.int32(0), lax.bitwise_or, (4,))
            sides.append([select(_oriented(word, arg.side)) for word in words])
        return functools.reduce(jnp.logical_and, (left & right != 0 for left, right in zip(*sides, strict=True)))


def widened(mask: Expr, is_known: Callable[[Expr], bool], unknown: bool = True) -> Expr:
    """A mask of the known parts that holds wherever `mask` can; with `unknown=False`, only where it must."""
    if mask.op in ("and", "or"):
        return apply(mask.op, *(widened(arg, is_known, unknown) for arg in mask.args))
    if mask.op == "not":
        return apply("not", widened(mask.args[0], is_known, not unknown))
    return mask if is_known(mask) else constant(unknown)


def _oriented(per_tile: Array, side: str) -> Array:
    return namespace(per_tile).expand_dims(per_tile, 3 if side == "q" else 2)


def _select(bounds: Interval, select: Select) -> Interval:
    return Interval(*map(select, bounds))
