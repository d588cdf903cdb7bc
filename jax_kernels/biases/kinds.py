"""The kinds of bias. Each says how its table is made, which element a pair reads, and how its gradient is summed.

A table is [B or 1, H or 1, ...]. Its gradient is summed in rows and columns, to which each tile adds one *window*.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.biases import sums
from jax_kernels.expr import distances
from jax_kernels.expr.nodes import Expr, bare
from jax_kernels.expr.scope import Scope


class Kind:
    """By any index: the user's own table, of any shape. Only a backend that gathers gets this kind."""

    side = ""  # of a value for each token, which the kernels read as a feature
    axes = 0  # of its table, after the examples and the heads; 0 if it has no windows

    def table(self, node: Expr, scope: Scope) -> Array:
        return scope.tables[node.value]

    def indices(self, at: Mapping[str, Array], kv_len: int, given: tuple[Array, ...]) -> tuple[Array, ...]:
        """Of the elements at these positions. `given` are the values of the node's arguments."""
        return (at["b"], at["h"], *self.place(at["q"], at["kv"], kv_len)[2 - self.axes :]) if self.axes else given

    def place(self, q: Any, kv: Any, kv_len: int) -> tuple[Any, Any]:
        """A pair's row and column."""
        raise NotImplementedError

    def pairs(self, table: Array, q_len: int) -> Array:
        """[B or 1, H or 1, q_len, kv_len], for a few queries. It gathers nothing."""
        return table

    def window(self, tiles: Array) -> Array:
        """From [..., queries, keys] to [..., rows, columns]."""
        raise NotImplementedError

    def corner(self, q: Any, kv: Any, keys: int, kv_len: int) -> tuple[Any, Any]:
        """Of the window of a tile that starts at this pair, and has so many keys."""
        return self.place(q, kv, kv_len)

    def sides(self, q_len: int, kv_len: int) -> tuple[int, int]:
        row, column = self.place(q_len - 1, kv_len - 1, kv_len)
        return row + 1, column + 1

    def lines(self, tiles: Array, xp: Any) -> Array:
        """From the tiles' numbers [rows, columns], those that share a window, as [windows, slots]; -1 is none."""
        raise NotImplementedError


class _ByToken(Kind):
    axes = 1

    def __init__(self, side: str) -> None:
        self.side = side

    def table(self, node: Expr, scope: Scope) -> Array:
        return scope.per_token(scope.unpadded(node, self.side), jnp)

    def place(self, q: Any, kv: Any, kv_len: int) -> tuple[Any, Any]:
        return 0, q if self.side == "q" else kv

    def window(self, tiles: Array) -> Array:
        return tiles.sum(-1 if self.side == "q" else -2)[..., None, :]

    def lines(self, tiles: Array, xp: Any) -> Array:
        return tiles if self.side == "q" else tiles.T


class _ByDistance(Kind):
    axes = 1

    def table(self, node: Expr, scope: Scope) -> Array:
        return distances.tabulated(node, scope, jnp)

    def place(self, q: Any, kv: Any, kv_len: int) -> tuple[Any, Any]:
        return 0, q - kv + (kv_len - 1)

    def pairs(self, table: Array, q_len: int) -> Array:
        kv_len = table.shape[2] - q_len + 1
        return jnp.stack([table[:, :, q : q + kv_len] for q in range(q_len)], 2)[..., ::-1]

    def window(self, tiles: Array) -> Array:
        return sums.by_diagonal(tiles)[..., None, :]

    def corner(self, q: Any, kv: Any, keys: int, kv_len: int) -> tuple[Any, Any]:
        return self.place(q, kv + (keys - 1), kv_len)

    def sides(self, q_len: int, kv_len: int) -> tuple[int, int]:
        return 1, q_len + kv_len - 1

    def lines(self, tiles: Array, xp: Any) -> Array:
        rows, columns = tiles.shape
        diagonal, slot = xp.arange(1 - columns, rows)[:, None], xp.arange(min(rows, columns))
        row, column = slot + xp.maximum(diagonal, 0), slot + xp.maximum(-diagonal, 0)
        return xp.where((row < rows) & (column < columns), row * columns + column, -1)


class _ByPair(Kind):
    axes = 2

    def table(self, node: Expr, scope: Scope) -> Array:
        """No copy of a table that is [B or 1, H or 1, q_len, kv_len] already."""
        if not is_a_view(node, scope):
            return scope.pairs(node, jnp.arange(scope.q_len, dtype=jnp.int32))
        table, indices = jnp.asarray(scope.tables[node.value]), [bare(index) for index in node.args]
        lengths = dict(zip(scope.sizes, (*scope.groups(node), scope.q_len, scope.kv_len), strict=True))
        axes = zip(indices, table.shape, strict=True)
        table = table[tuple(min(max(i.value, 0), n - 1) if i.op == "int" else slice(lengths[i.op]) for i, n in axes)]
        order = np.argsort([list(lengths).index(index.op) for index in indices if index.op != "int"])
        return table.transpose(*order).reshape(*lengths.values())

    def place(self, q: Any, kv: Any, kv_len: int) -> tuple[Any, Any]:
        return q, kv

    def window(self, tiles: Array) -> Array:
        return tiles

    def lines(self, tiles: Array, xp: Any) -> Array:
        return tiles.reshape(-1, 1)


BY_INDEX, BY_DISTANCE, BY_PAIR = Kind(), _ByDistance(), _ByPair()
BY_TOKEN = {side: _ByToken(side) for side in ("q", "kv")}


class Bias(NamedTuple):
    """The `value` of a "pair" node. Its argument is a token's value, or its indices if it is read by any index."""

    kind: Kind
    table: int  # of the scope
    is_learned: bool


def is_a_view(take: Expr, scope: Scope) -> bool:
    """Whether each index is a constant, or a position of its own that stays within its axis."""
    lengths, indices = scope.sizes, zip(map(bare, take.args), scope.tables[take.value].shape, strict=True)
    return all(index.op == "int" or lengths.pop(index.op, math.inf) <= size for index, size in indices)
