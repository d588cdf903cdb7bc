"""A part of a problem: the same expressions at positions of its own, over its slices of the tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.compose import reach
from jax_kernels.compose.exchanges import Gathered, Halo, Own
from jax_kernels.expr.faults import Fault
from jax_kernels.expr.nodes import KV, Expr, Q, apply, constant, rewrite
from jax_kernels.expr.scope import Scope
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
        self._number["kv"] = self._number["q"]

        queries, keys = self._divisions["q"], self._divisions["kv"]
        exists = keys.exists(KV, self._number["kv"])
        if queries.count * queries.span > scope.q_len:
            exists = apply("and", exists, apply("lt", self._own(Q), scope.q_len))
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
        return [None if self._is_constant(piece) else self._tables[piece.table] for piece in self.slices]

    def problem(self, shares: Sequence[Array | None], number: Array) -> Problem:
        """From one part's shares of `tables()`, and its number along the sequence."""
        tables = [
            self._tables[piece.table] if share is None else self.fetched(piece, share, number)
            for piece, share in zip(self.slices, shares, strict=True)
        ]
        listed = self._problem.scope.listed
        kept = {
            n: listed[piece.table] for n, piece in enumerate(self.slices) if piece.table in listed and not piece.axes
        }
        batch, heads, q_len, kv_len = (division.length for division in self._divisions.values())
        scope = Scope(batch, heads, q_len, kv_len, tables, self._likely, self._extents, kept)
        return replace(self._problem, scope=scope, learned=self.learned)

    def at(self, numbers: Numbers) -> Problem:
        """That of one part, where it needs nothing of the others'."""
        shares = [
            lax.dynamic_slice(table, *self._window(piece, numbers)) if piece.axes else table
            for piece, table in zip(self.slices, self.tables(), strict=True)
        ]
        return self.problem(shares, numbers.get("q"))

    def joined(self, gradients: Sequence[Array], numbers: Numbers | None = None) -> tuple[Array, ...]:
        """From the gradients of whole slices, or of one part's shares, to those of the whole problem's tables."""
        totals = {table: jnp.zeros(self._tables[table].shape, jnp.float32) for table in self._problem.learned}
        for piece, gradient in zip((self.slices[n] for n in self.learned), gradients, strict=True):
            if numbers is not None:
                corner = self._window(piece, numbers)[0]
                gradient = lax.dynamic_update_slice(jnp.zeros_like(totals[piece.table]), gradient, corner)
            totals[piece.table] += gradient
        return tuple(totals.values())

    def fetched(self, piece: Slice, share: Array, number: Array) -> Array:
        """With what the part needs of its neighbours' shares."""
        for axis in piece.axes:
            division = self._divisions[axis.side]
            if axis not in piece.divided:
                assert isinstance(division, Halo)
                share = division.cut(share, number, axis.number, axis.block)
            elif axis.block:
                share = division.fetch(share, number, axis.number, axis.block)
        return share

    def _window(self, piece: Slice, numbers: Numbers) -> tuple[list[Any], list[int]]:
        """The corner and the sides of a part's share."""
        sides = list(self._tables[piece.table].shape)
        corner: list[Any] = [0] * len(sides)
        for axis in piece.divided:
            sides[axis.number] //= self._divisions[axis.side].count
            corner[axis.number] = numbers[axis.side] * sides[axis.number]
        return corner, sides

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
            if not node.is_take:
                return None
            axes = tuple(axis for side in self._divisions if (axis := self._sliced_axis(node, side)))
            sliced = {axis.number for axis in axes}
            indices = (index if axis in sliced else self._own(index) for axis, index in enumerate(node.args))
            return self._take(Slice(node.value, axes), tuple(indices))

        return rewrite(expr, moved)

    def _sliced_axis(self, take: Expr, side: str) -> _Axis | None:
        division = self._divisions[side]
        if division.count == 1 or isinstance(division, Gathered):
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
