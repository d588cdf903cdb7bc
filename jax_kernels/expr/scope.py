"""The sizes and tables that give an expression its values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array, namespace
from jax_kernels.expr.neighborhoods import Neighborhood
from jax_kernels.expr.nodes import B, Expr, H, apply, constant, evaluate, rewrite
from jax_kernels.expr.typed import HALVES


def _widened(elements: Array) -> Array:
    """A table may hold 16-bit floats, and an expression cannot."""
    return elements.astype(np.float32) if elements.dtype in HALVES else elements


def in_blocks(index: Expr) -> tuple[Expr, int]:
    """(x, n) if it is `x // n`, or else (itself, 1)."""
    is_divided = index.op == "floordiv" and index.args[1].op == "int" and index.args[1].value > 0
    return (index.args[0], index.args[1].value) if is_divided else (index, 1)


@dataclass(frozen=True, eq=False)
class BlockLists:
    """A table that stands for a bool map of [..., q_blocks, blocks], which `block_maps.mapped` makes at need."""

    indices: Annotated[Array, "... q_blocks k"]  # int32; a number that is no block's names nothing
    block_size: int  # in keys
    blocks: int
    dtype = np.dtype(bool)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.indices.shape[:-1], self.blocks

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.indices.size else 0


class Documents(NamedTuple):
    """What a mask knows of the documents in which it counts positions. Only tokens with the same start attend.

    A key's start and position add up to a number of its own, under `kv_len`. One that is no token starts at -1.
    """

    q: Expr  # the positions
    kv: Expr
    q_start: Expr
    kv_start: Expr
    # "scattered"; "in order" if those numbers rise along the keys, and no other pair attends anywhere in the mask; or
    # "adjacent" if all keys are tokens too.
    layout: str


@dataclass
class Scope:
    batch: int
    heads: int  # of the query
    q_len: int
    kv_len: int
    tables: list[Array] = field(default_factory=list)
    likely: dict[Expr, Expr] = field(default_factory=dict)  # constants to tune for, for run-time values
    extents: dict[str, Expr] = field(default_factory=dict)  # how many of "q" and "kv" are real, if some are padding
    documents: Documents | None = None
    grid: Neighborhood | None = None  # on which the tokens may lie; it only sways their order in the kernels

    @property
    def sizes(self) -> dict[str, int]:
        return {"b": self.batch, "h": self.heads, "q": self.q_len, "kv": self.kv_len}

    def length(self, side: str) -> int:
        return self.q_len if side == "q" else self.kv_len

    def unpadded(self, expr: Expr, side: str) -> Expr:
        """With the side's last real token in the place of its padding, for which the expression may be undefined."""
        if side not in self.extents:
            return expr
        return rewrite(expr, {Expr(side): apply("min", Expr(side), apply("sub", self.extents[side], 1))}.get)

    def groups(self, *exprs: Expr) -> tuple[int, int]:
        """How many examples and heads the expressions tell apart."""
        reads = frozenset().union(*(expr.reads for expr in exprs))
        return self.batch if "b" in reads else 1, self.heads if "h" in reads else 1

    def heads_alike(self, *exprs: Expr) -> int:
        """How many consecutive heads the expressions surely cannot tell apart."""
        readers = [node for expr in exprs for node in expr.walk() if H in node.args] + [H] * (H in exprs)
        return math.gcd(self.heads, *(in_blocks(node)[1] for node in readers))

    def reads_lists(self, node: Expr) -> bool:
        return node.is_take and isinstance(self.tables[node.value], BlockLists)

    def take(self, node: Expr, *indices: Array) -> Array:
        table = self.tables[node.value]
        xp = namespace(getattr(table, "indices", table), *indices)
        clamped = tuple(xp.clip(i, 0, size - 1) for i, size in zip(indices, table.shape, strict=True))
        if isinstance(table, BlockLists):
            return (xp.asarray(table.indices)[clamped[:-1]] == xp.asarray(clamped[-1])[..., None]).any(-1)
        return _widened(xp.asarray(table)[clamped])

    def file(self, values: Array, side: str) -> Expr:
        """Makes a table of [B or 1, H or 1, that side's tokens], and gives the expression that reads it."""
        self.tables.append(values)
        groups = (axis if size > 1 else constant(0) for axis, size in zip((B, H), values.shape, strict=False))
        return Expr("take", (*groups, Expr(side)), len(self.tables) - 1)

    def at(
        self, expr: Expr, positions: Mapping[str, Array], known: dict[Any, Array] | None = None, xp: Any = jnp
    ) -> Array:
        """The values at `positions`, arrays for "b", "h", "q" and "kv" that broadcast together."""

        def leaf(node: Expr, *indices: Array) -> Array:
            return self.take(node, *indices) if node.is_take else positions[node.op]

        return evaluate(expr, leaf, xp, known)

    def per_token(self, expr: Expr, xp: Any) -> Array:
        """The values of an expression that is not pairwise: [B or 1, H or 1, its side's length]."""
        side = expr.side
        sizes = {"b": self.batch, "h": self.heads, side: self.length(side)}

        def leaf(node: Expr, *indices: Array) -> Array:
            if not node.is_take:
                return xp.arange(sizes[node.op], dtype=np.int32).reshape([-1 if a == node.op else 1 for a in sizes])
            view = self._view(node, sizes)
            return self.take(node, *indices) if view is None else view

        return xp.broadcast_to(evaluate(expr, leaf, xp), (*self.groups(expr), sizes[side]))

    def pairs(self, expr: Expr, rows: Array, known: dict[Any, Array] | None = None) -> Array:
        """The values for the queries `rows` and every key: [B or 1, H or 1, len(rows), kv_len]."""
        batch, heads = self.groups(expr)
        positions = {
            "b": jnp.arange(batch, dtype=jnp.int32)[:, None, None, None],
            "h": jnp.arange(heads, dtype=jnp.int32)[None, :, None, None],
            "q": rows[None, None, :, None],
            "kv": jnp.arange(self.kv_len, dtype=jnp.int32)[None, None, None, :],
        }
        return jnp.broadcast_to(self.at(expr, positions, known), (batch, heads, len(rows), self.kv_len))

    def _view(self, node: Expr, sizes: Mapping[str, int]) -> Array | None:
        """A take at positions or their blocks as a slice of its table, since a TPU gathers one element at a time."""
        table, indices = self.tables[node.value], list(map(in_blocks, node.args))
        axes = [index.op for index, _ in indices if index.op != "int"]
        if axes != [axis for axis in sizes if axis in axes] or self.reads_lists(node):
            return None
        for axis, ((index, block), size) in reversed(list(enumerate(zip(indices, table.shape, strict=True)))):
            before = (slice(None),) * axis
            if index.op == "int":
                table = table[(*before, min(max(index.value // block, 0), size - 1))]
            elif size * block < (length := sizes[index.op]) or block > length:
                return None
            else:
                table = table[(*before, slice(-(-length // block)))]
                table = table.repeat(block, axis)[(*before, slice(length))] if block > 1 else table
        return _widened(table).reshape([size if axis in axes else 1 for axis, size in sizes.items()])
