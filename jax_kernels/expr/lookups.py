"""Pairwise table reads: maps of blocks and dense masks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, ceil_div, namespace, pad_to_multiple
from jax_kernels.expr.nodes import KV, Expr, apply, constant, rewrite
from jax_kernels.expr.scope import Scope


@dataclass(frozen=True)
class Lookup:
    """`table[b, h, row(q), column(kv)]`: a take with one axis for each side."""

    table: Annotated[Array, "B|1 H|1 rows columns"]
    row: Expr  # in range
    column: Expr


def _token_axes(node: Expr) -> list[list[int]]:
    return [[axis for axis, index in enumerate(node.args) if side in index.reads] for side in ("q", "kv")]


def _has_an_axis_a_side(node: Expr) -> bool:
    if not (node.is_take and node.is_pairwise):
        return False
    rows, columns = _token_axes(node)
    return len(rows) == len(columns) == 1 and rows != columns


def is_lookup(node: Expr, scope: Scope) -> bool:
    """Whether it is a `Lookup` of booleans, which can be summed up by tiles."""
    return _has_an_axis_a_side(node) and scope.tables[node.value].dtype == np.bool_ and not scope.reads_lists(node)


def is_irregular(expr: Expr, scope: Scope) -> bool:
    """Whether it holds a pairwise take that is no boolean `Lookup`, which only evaluating each pair can resolve."""
    return any(node.is_take and node.is_pairwise and not is_lookup(node, scope) for node in expr.walk())


def as_lookup(node: Expr, scope: Scope) -> Lookup:
    (row_axis,), (column_axis,) = _token_axes(node)
    table = scope.tables[node.value]
    xp = np if node.is_static else jnp
    others = [index for axis, index in enumerate(node.args) if axis not in (row_axis, column_axis)]
    table = xp.moveaxis(table, (row_axis, column_axis), (-2, -1))
    bare = zip(others, table.shape, strict=False)
    if len(others) == 2 and all(
        size == 1 or (index.op, size) == wanted
        for (index, size), wanted in zip(bare, (("b", scope.batch), ("h", scope.heads)), strict=True)
    ):
        pass  # already [B or 1, H or 1, ...]: spare the gather
    elif others:
        picks = [scope.per_token(index, xp)[..., 0] for index in others]
        table = table[tuple(xp.clip(p, 0, size - 1) for p, size in zip(picks, table.shape, strict=False))]
    else:
        table = table[None, None]

    def clamped(axis: int, size: int) -> Expr:
        return apply("min", apply("max", node.args[axis], 0), size - 1)

    return Lookup(table, clamped(row_axis, table.shape[-2]), clamped(column_axis, table.shape[-1]))


def tiled(expr: Expr, scope: Scope, tile: int) -> Array:
    """A per-token expression as [B or 1, H or 1, tiles, tile]; the last token fills the last tile."""
    values = scope.per_token(expr, np if expr.is_static else jnp)
    return pad_to_multiple(values, tile, mode="edge").reshape(*values.shape[:2], -1, tile)


def is_even(index: Expr, scope: Scope, tile: int) -> bool:
    """Whether a per-token index is known to be the same for all the tokens of each tile."""
    return index.is_static and not np.ptp(tiled(index, scope, tile), axis=-1).any()


def of_key_tiles(expr: Expr, tile: int) -> Expr | None:
    """With "kv" as the number of a tile, if it reads no query, and the keys only in blocks of whole tiles."""

    def by_blocks(node: Expr, new: Callable[[int], Expr]) -> Expr | None:
        is_block = node.op == "floordiv" and node.args[0] == KV and node.args[1].op == "int"
        return new(node.args[1].value // tile) if is_block and node.args[1].value % tile == 0 else None

    if tile == 1 or "kv" not in expr.reads or rewrite(expr, lambda x: by_blocks(x, constant)).reads & {"q", "kv"}:
        return None
    return rewrite(expr, lambda x: by_blocks(x, lambda tiles: KV if tiles == 1 else apply("floordiv", KV, tiles)))


def take_along(table: Array, indices: Array, axis: int) -> Array:
    """Whole rows (axis 2) or columns (axis 3) of [B, H, R, C], at `indices` [B or 1, H or 1, n]."""
    xp = namespace(table, indices)
    if indices.shape[:2] == (1, 1):
        if xp is not namespace(indices):
            count, repeats = indices.shape[2], max(1, int(np.count_nonzero(indices == 0)))
            if np.array_equal(indices[0, 0], np.arange(count) // repeats):
                return lax.slice_in_dim(jnp.repeat(table, repeats, axis), 0, count, axis=axis)
        return xp.take(table, indices[0, 0], axis=axis, mode="clip")
    groups = np.broadcast_shapes(table.shape[:2], indices.shape[:2])
    table = xp.broadcast_to(xp.moveaxis(table, axis, 2), (*groups, table.shape[axis], table.shape[5 - axis]))
    b, h = np.ogrid[: groups[0], : groups[1]]
    return xp.moveaxis(table[b[..., None], h[..., None], indices], 2, axis)


def any_in_ranges(table: Array, first: Array, last: Array, axis: int) -> Array:
    """For each range of rows (axis 2) or columns (axis 3), whether `table` has a True in it."""
    xp: Any = namespace(table, first)
    if namespace(first) is np:
        if np.array_equal(first, last):
            return take_along(table, first, axis)
        size, span = table.shape[axis], int((last - first).max()) + 1
        starts = np.arange(0, size, span)[None, None]
        if np.array_equal(first, starts) and np.array_equal(last, np.minimum(starts + span, size) - 1):
            table = pad_to_multiple(table, span, axis)
            return table.reshape(*table.shape[:axis], -1, span, *table.shape[axis + 1 :]).any(axis + 1)
    running = xp.cumsum(table, axis=axis, dtype=np.int32)
    return (take_along(running, last, axis) > take_along(running, first, axis)) | take_along(table, first, axis)


def map_row_tiles(expr: Expr, scope: Scope, q_tile: int, summarise: Callable[[Array], Any]) -> Any:
    """Evaluates every pair, one row of tiles [B or 1, H or 1, q_tile, kv_len] at a time, and stacks summaries.

    Per-token values are worked out once and lookups read whole rows, which spares a TPU most element gathers.
    """
    inner = [node for node in expr.walk() if node.is_pairwise]
    lookups = {node: as_lookup(node, scope) for node in inner if _has_an_axis_a_side(node)}
    tokens = [arg for node in inner if node not in lookups for arg in node.args if not arg.is_pairwise]
    tokens += [lookup.row for lookup in lookups.values()]
    values = {node: scope.per_token(node, jnp) for node in tokens if node.reads}
    columns = {
        node: scope.per_token(lookup.column, np if lookup.column.is_static else jnp) for node, lookup in lookups.items()
    }

    def one_row(row: Array) -> Any:
        positions = jnp.minimum(row * q_tile + jnp.arange(q_tile, dtype=jnp.int32), scope.q_len - 1)
        known = {
            node: value[:, :, positions, None] if node.side == "q" else value[:, :, None, :]
            for node, value in values.items()
        }
        for node, lookup in lookups.items():
            known[node] = take_along(take_along(lookup.table, known[lookup.row][..., 0], 2), columns[node], 3)
        return summarise(scope.pairs(expr, positions, known))

    return lax.map(one_row, jnp.arange(ceil_div(scope.q_len, q_tile), dtype=jnp.int32))
