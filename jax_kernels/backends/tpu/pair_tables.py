"""A mask's pairwise tables in forms that a TPU kernel can read, since it cannot gather.

A map of blocks becomes a few words for each cell, in SMEM, with a bit for each block that the cell overlaps.
If that takes too many words, or a take is no plain lookup, the whole mask is packed at a bit for each pair.
"""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels import limits
from jax_kernels.arrays import Array, ceil_div, namespace, pad_to_multiple
from jax_kernels.backends.tpu.tiling import CELL
from jax_kernels.expr import lookups
from jax_kernels.expr.nodes import TRUE, Expr, apply, rewrite
from jax_kernels.expr.scope import Scope

WORD = 32
_MOST_WORDS = 4  # for one lookup: blocks of 16 at any alignment fit


class Needs(NamedTuple):
    mask: Expr  # without what the schedule already ensures
    lookups: dict[Expr, tuple[int, int]]  # the rows and columns of each that one cell may overlap
    bits: bool

    @property
    def words(self) -> int:
        return sum(ceil_div(math.prod(spans), WORD) for spans in self.lookups.values())


class Tables(NamedTuple):
    """`mask` has "pair" nodes in place of pairwise takes.

    One whose value is a range stands for bit `args[0]` (0 if there is no argument) of those of the cell's
    words. One with no value stands for the pair's own bit.
    """

    mask: Expr
    words: Annotated[Array | None, "B|1 H|1 strips words tiles"]  # int32
    bits: Annotated[Array | None, "B|1 H|1 strips tiles 4 128"]  # word w has keys 32 w and up


def needs(mask: Expr, scope: Scope, q_tile: int) -> Needs:
    if lookups.is_irregular(mask, scope):
        return Needs(mask, {}, bits=True)
    mask = without_whole_tiles(mask, scope, q_tile)
    spans = {node: _spans(node, scope, CELL) for node in mask.walk() if lookups.is_lookup(node, scope)}
    if any(math.prod(span) > _MOST_WORDS * WORD for span in spans.values()):
        return Needs(mask, {}, bits=True)
    return Needs(mask, spans, bits=False)


def build(mask: Expr, scope: Scope, q_tile: int) -> Tables:
    wanted = needs(mask, scope, q_tile)
    cells = ceil_div(scope.q_len, CELL) * ceil_div(scope.kv_len, CELL)
    if wanted.bits:
        groups = math.prod(scope.groups(wanted.mask))
        limits.check_table("a bit for each pair of tokens", groups * cells * CELL * CELL // 8)
        return Tables(Expr("pair"), None, _pack_pairs(wanted.mask, scope))
    if not wanted.lookups:
        return Tables(wanted.mask, None, None)
    limits.check_table("its blocks in each tile", 4 * math.prod(scope.groups(*wanted.lookups)) * cells * wanted.words)
    words: list[Array] = []
    readers = {}
    for node, spans in wanted.lookups.items():
        packed, bit = _pack_blocks(lookups.as_lookup(node, scope), scope, *spans)
        readers[node] = Expr("pair", bit, range(len(words), len(words) + len(packed)))
        words += packed
    xp = namespace(*words)
    return Tables(rewrite(wanted.mask, readers.get), xp.stack(xp.broadcast_arrays(*words), axis=3), None)


def without_whole_tiles(mask: Expr, scope: Scope, q_tile: int) -> Expr:
    """A required map whose blocks are made of whole tiles holds in every tile that is scheduled."""
    if mask.op == "and":
        return apply("and", *(without_whole_tiles(arg, scope, q_tile) for arg in mask.args))
    is_whole = lookups.is_lookup(mask, scope) and _spans(mask, scope, q_tile) == (1, 1)
    return TRUE if is_whole or (mask.is_take and lookups.of_key_tiles(mask, CELL) is not None) else mask


def _spans(node: Expr, scope: Scope, q_tile: int) -> tuple[int, int]:
    def span(side: str, tile: int) -> int:
        axis = next(axis for axis, index in enumerate(node.args) if side in index.reads)
        index, size = node.args[axis], scope.tables[node.value].shape[axis]
        spread = np.ptp(lookups.tiled(index, scope, tile), axis=-1).max() if index.is_static else _spread(index, tile)
        return int(min(spread + 1, size))

    return span("q", q_tile), span("kv", CELL)


def _spread(index: Expr, tile: int) -> float:
    """A bound on how far apart the index's values lie within one tile, whatever the run-time values."""
    if not index.reads & {"q", "kv"}:
        return 0
    if index.op in ("q", "kv"):
        return tile - 1
    spreads = [_spread(arg, tile) for arg in index.args]
    if index.op in ("add", "sub"):
        return sum(spreads)
    if index.op in ("min", "max"):
        return max(spreads)
    if index.op == "floordiv" and index.args[1].op == "int" and index.args[1].value > 0:
        return float(np.ceil(spreads[0] / index.args[1].value))
    return math.inf


def _pack_blocks(lookup: lookups.Lookup, scope: Scope, rows: int, columns: int) -> tuple[list[Array], tuple[Expr, ...]]:
    """(words [B or 1, H or 1, strips, tiles], the number of a pair's bit in them unless there is only one)."""
    row_of, column_of = (lookups.tiled(index, scope, CELL) for index in (lookup.row, lookup.column))
    first_row, first_column = row_of.min(-1), column_of.min(-1)
    words: list[Array] = [0] * ceil_div(rows * columns, WORD)

    def nth(table: Array, first: Array, offset: int, axis: int) -> Array:
        return lookups.take_along(table, namespace(first).minimum(first + offset, table.shape[axis] - 1), axis)

    for column in range(columns):
        by_tile = nth(lookup.table, first_column, column, 3)
        for row in range(rows):
            word, bit = divmod(row * columns + column, WORD)
            words[word] = words[word] | nth(by_tile, first_row, row, 2).astype(np.int32) << bit
    if rows * columns == 1:
        return words, ()
    row_part = _per_token((row_of - first_row[..., None]) * columns, "q", scope)
    return words, (apply("add", row_part, _per_token(column_of - first_column[..., None], "kv", scope)),)


def _per_token(tiled: Array, side: str, scope: Scope) -> Expr:
    return scope.file(tiled.reshape(*tiled.shape[:2], -1), side)


def _pack_pairs(mask: Expr, scope: Scope) -> Array:
    def pack(pairs: Array) -> Array:
        keys = pad_to_multiple(jnp.swapaxes(pairs, 2, 3), CELL, axis=2).astype(jnp.int32)
        keys = keys.reshape(*pairs.shape[:2], -1, CELL // WORD, WORD, CELL)
        return (keys << jnp.arange(WORD, dtype=jnp.int32).reshape(1, 1, 1, 1, WORD, 1)).sum(4, dtype=jnp.int32)

    return jnp.moveaxis(lookups.map_row_tiles(mask, scope, CELL, pack), 0, 2)
