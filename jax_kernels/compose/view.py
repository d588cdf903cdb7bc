"""A part of a problem: the same expressions at positions of its own, over its slices of the tables."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.compose import reach
from jax_kernels.compose.exchanges import Gathered, Own
from jax_kernels.expr.faults import Fault
from jax_kernels.expr.neighborhoods import Neighborhood
from jax_kernels.expr.nodes import TRUE, Expr, H, apply, constant, rewrite
from jax_kernels.expr.scope import BlockLists, Documents, Scope, in_blocks
from jax_kernels.plan import hidden
from jax_kernels.problem import Problem

Numbers = Mapping[str, Any]  # of one part, along each side that is divided


class _Axis(NamedTuple):
    side: str
    number: int
    block: int  # positions in one element; 0 if there is one element for each part


class Slice(NamedTuple):
    """A table of which a part needs, along some axes, only what goes with its own tokens."""

    table: int
    axes: tuple[_Axis, ...]

    @property
    def divided(self) -> tuple[_Axis, ...]:
        """One number stands for both sides, so a table of pairs comes with every key."""
        has_queries = any(axis.side == "q" for axis in self.axes)
        return tuple(axis for axis in self.axes if not (has_queries and axis.side == "kv"))


def _is_whole(division: Own) -> bool:
    return division.count == 1 or isinstance(division, Gathered)


class View:
    """Made from the whole problem, so that sizes, derived tables and dropout are those of an undivided call.

    `divisions` says how any of "b", "h", "q" and "kv" is cut, and `mask` which of the pairs count. A table that is read
    at a part's own positions is sliced, which costs no gather, and no collective if it is sharded like the queries.
    Any other is read whole, at the whole problem's positions.
    """

    def __init__(
        self, whole: Problem, divisions: Mapping[str, Own], mask: Expr | None = None, is_partial: bool = False
    ) -> None:
        scope = whole.scope
        self._divisions = {side: divisions.get(side, Own(1, size)) for side, size in scope.sizes.items()}
        self._tables = list(scope.tables)
        self.slices: list[Slice] = []
        self._likely: dict[Expr, Expr] = {}
        self._number = {side: self._own_number(side) for side in ("b", "h", "q")}
        self._number["kv"] = self._number["q"] if self._divisions["q"].count > 1 else self._own_number("kv")

        exists = TRUE
        for side, division in self._divisions.items():
            exists = apply("and", exists, division.exists(Expr(side), self._number[side]))
            if division.count * division.span > scope.sizes[side]:
                exists = apply("and", exists, apply("lt", self._own(Expr(side)), scope.sizes[side]))
        self._grid = scope.grid
        if scope.grid and not all(_is_whole(self._divisions[side]) for side in ("q", "kv")):  # it starts anywhere
            outer = scope.grid.axes[0]
            self._grid = Neighborhood(
                0,
                (outer._replace(size=outer.size + scope.kv_len * outer.size // scope.grid.size), *scope.grid.axes[1:]),
            )
        self._documents = None
        if scope.documents and _is_whole(self._divisions["kv"]):
            self._documents = Documents(*map(self._own, scope.documents[:4]), scope.documents.layout)  # type: ignore[call-arg, arg-type]
        own_mask, *others = map(self._own, (whole.terms.mask if mask is None else mask, *whole.terms.exprs[1:]))
        first = {side: self._divisions[side].position(constant(0), self._number[side]) for side in scope.extents}
        self._extents = {side: apply("sub", self._own(x), first[side]) for side, x in scope.extents.items()}
        self._likely |= {self._own(x): value for x, value in scope.likely.items()}
        self._problem = replace(
            whole,
            terms=whole.terms.with_exprs(apply("and", own_mask, exists), *others),
            faults=tuple(
                Fault(apply("and", self._own(pairs), exists), self._own(cause), messages)
                for pairs, cause, messages in whole.faults
            ),
            hides_no_key=whole.hides_no_key or hidden.holds_on_the_diagonal(whole.terms.mask, scope),
            is_partial=whole.is_partial or is_partial,
        )
        self.learned = tuple(number for number, piece in enumerate(self.slices) if piece.table in whole.learned)

    def tables(self) -> list[Array]:
        """The whole of each slice. A constant that no part divides stays on the host, and has None."""
        tables = (None if self._is_constant(piece) else self._tables[piece.table] for piece in self.slices)
        return [table.indices if isinstance(table, BlockLists) else table for table in tables]

    def problem(self, own: Sequence[Array | None]) -> Problem:
        """From what one part has of `tables()`."""
        tables = [
            whole if x is None else replace(whole, indices=x) if isinstance(whole, BlockLists) else x
            for whole, x in zip((self._tables[piece.table] for piece in self.slices), own, strict=True)
        ]
        batch, heads, q_len, kv_len = (division.length for division in self._divisions.values())
        scope = Scope(batch, heads, q_len, kv_len, tables, self._likely, self._extents, self._documents, self._grid)
        return replace(self._problem, scope=scope, learned=self.learned)

    def at(self, numbers: Numbers) -> Problem:
        """That of one part, cut from the whole tables."""
        return self.problem([self._cut(piece, numbers, x) for piece, x in zip(self.slices, self.tables(), strict=True)])

    def joined(self, gradients: Sequence[Array], numbers: Numbers | None = None) -> tuple[Array, ...]:
        """From the gradients of whole slices, or of what `at` cut, to those of the whole problem's tables."""
        totals = {table: jnp.zeros(self._tables[table].shape, jnp.float32) for table in self._problem.learned}
        for piece, gradient in zip((self.slices[n] for n in self.learned), gradients, strict=True):
            if numbers is not None:
                (gradient,) = jax.vjp(functools.partial(self._cut, piece, numbers), totals[piece.table])[1](gradient)
            totals[piece.table] += gradient
        return tuple(totals.values())

    def fetched(self, piece: Slice, number: Array, share: Array) -> Array:
        """From a shard's share of a slice, with what it needs of the others' shares."""
        for axis in piece.axes:
            division = self._divisions[axis.side]
            if axis not in piece.divided:
                share = division.cut(share, number, axis.number, axis.block)
            elif axis.block:
                share = division.fetch(share, number, axis.number, axis.block)
        return share

    def _cut(self, piece: Slice, numbers: Numbers, table: Array) -> Array:
        for side, axis, block in piece.axes:
            cut = self._divisions[side].cut if block else Own(self._divisions[side].count, 1).cut
            table = cut(table, numbers[side], axis, block or 1)
        return table

    def _own_number(self, side: str) -> Expr:
        """A divided count, since `axis_index` would tie the program to the order of the devices."""
        if (count := self._divisions[side].count) == 1:
            return constant(0)
        self._tables.append(np.arange(count, dtype=np.int32))
        number = self._take(Slice(len(self._tables) - 1, (_Axis(side, 0, 0),)), (constant(0),))
        self._likely[number] = constant(count - 1)
        return number

    def _own(self, expr: Expr) -> Expr:
        def moved(node: Expr) -> Expr | None:
            if node.op in self._divisions:
                return self._divisions[node.op].position(node, self._number[node.op])
            index, block = in_blocks(node)
            if index == H and self._divisions["h"].count > 1 and block % self._divisions["h"].span == 0:
                return apply("floordiv", self._number["h"], block // self._divisions["h"].span)  # one for all its heads
            if not node.is_take:
                return None
            axes = tuple(axis for side in self._divisions if (axis := self._sliced_axis(node, side)))
            sliced = {axis.number for axis in axes}
            indices = (index if axis in sliced else self._own(index) for axis, index in enumerate(node.args))
            return self._take(Slice(node.value, axes), tuple(indices))

        return rewrite(expr, moved)

    def _sliced_axis(self, take: Expr, side: str) -> _Axis | None:
        division = self._divisions[side]
        if _is_whole(division):
            return None
        for axis, (index, size) in enumerate(zip(take.args, self._tables[take.value].shape, strict=True)):
            block = reach.block_of(index, size, side, division.count * division.span)
            if block and division.keeps_whole(block):
                return _Axis(side, axis, block)
        return None

    def _take(self, piece: Slice, indices: tuple[Expr, ...]) -> Expr:
        if piece not in self.slices:
            self.slices.append(piece)
        return Expr("take_constant" if self._is_constant(piece) else "take", indices, self.slices.index(piece))

    def _is_constant(self, piece: Slice) -> bool:
        return isinstance(self._tables[piece.table], np.ndarray) and not piece.axes
