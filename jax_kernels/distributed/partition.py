"""One shard's part of a problem: the same expressions at its own positions, over its slices of the tables."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_kernels.arrays import Array
from jax_kernels.distributed import exchanges, reach
from jax_kernels.distributed.exchanges import Gathered, Halo, Own
from jax_kernels.expr.faults import Fault
from jax_kernels.expr.nodes import KV, Expr, apply, constant, rewrite
from jax_kernels.expr.scope import Scope
from jax_kernels.plan import hidden
from jax_kernels.problem import Problem

MESH_AXIS = {"b": "batch", "h": "heads", "q": exchanges.AXIS, "kv": exchanges.AXIS}


class Shards(NamedTuple):
    """The mesh, by what its axes divide. Devices are numbered along it in row-major order, with the axes in `order`."""

    batch: int
    heads: int
    sequence: int
    copies: int
    order: tuple[int, ...] = (0, 1, 2, 3)

    def mesh(self) -> AbstractMesh:
        sizes = self.batch, self.heads, self.sequence, self.copies
        return AbstractMesh(tuple(sizes[n] for n in self.order), tuple(self._fields[n] for n in self.order))


class _Axis(NamedTuple):
    side: str
    number: int
    block: int  # positions in one element; 0 if there is one element for each shard


class _Slice(NamedTuple):
    """A table of which a shard needs, along some axes, only what goes with its view."""

    table: int
    axes: tuple[_Axis, ...]

    @property
    def sharded(self) -> tuple[_Axis, ...]:
        """The mesh has one axis for both sides, so a table of pairs comes with every key."""
        has_queries = any(axis.side == "q" for axis in self.axes)
        return tuple(axis for axis in self.axes if not (has_queries and axis.side == "kv"))


class Partition:
    """Made from the whole problem, so that sizes, derived tables and dropout are those of an unsharded call.

    A table that is read at a shard's own positions is sliced, which costs no collective if it is sharded like
    the queries, and no gather. Any other is read whole, at global positions.
    """

    def __init__(self, whole: Problem, shards: Shards, chosen: tuple[Own, Own] | None = None) -> None:
        self._target, scope = whole.target, whole.scope
        self.queries, self.keys = chosen or reach.choose(whole.terms.mask, scope, shards.sequence)
        self._exchanges = {
            "b": Own(shards.batch, scope.batch // shards.batch),
            "h": Own(shards.heads, scope.heads // shards.heads),
            "q": self.queries,
            "kv": self.keys,
        }
        self._tables = list(scope.tables)
        self._slices: list[_Slice] = []
        self._likely: dict[Expr, Expr] = {}
        self._shard = {side: self._shard_number(side) for side in ("b", "h", "q")}
        self._shard["kv"] = self._shard["q"]
        mask, *others = (rewrite(expr, self._on_shard) for expr in whole.terms.exprs)
        exists = self.keys.exists(KV, self._shard["kv"])
        self._terms = whole.terms.with_exprs(apply("and", mask, exists), *others)
        self._faults = tuple(
            Fault(apply("and", rewrite(pairs, self._on_shard), exists), rewrite(cause, self._on_shard), messages)
            for pairs, cause, messages in whole.faults
        )
        self._hides_no_key = hidden.holds_on_the_diagonal(whole.terms.mask, scope)
        self._learned_tables = whole.learned
        self.learned = tuple(number for number, piece in enumerate(self._slices) if piece.table in whole.learned)

    def inputs(self) -> tuple[list[Array | None], list[PartitionSpec]]:
        """The tables to hand to `shard_map`, and how. A constant that is needed whole stays on the host."""
        tables, specs = [], []
        for piece in self._slices:
            table = self._tables[piece.table]
            names = {axis.number: MESH_AXIS[axis.side] for axis in piece.sharded}
            tables.append(None if self._is_constant(piece) else table)
            specs.append(PartitionSpec(*map(names.get, range(table.ndim))))
        return tables, specs

    def problem(self, inputs: Sequence[Array | None], shard: Array) -> Problem:
        """Inside `shard_map`, from its share of `inputs()` and its number along the sequence."""
        tables = [
            self._tables[piece.table] if table is None else self._view(piece, table, shard)
            for piece, table in zip(self._slices, inputs, strict=True)
        ]
        batch, heads, q_len, kv_len = (exchange.length for exchange in self._exchanges.values())
        scope = Scope(batch, heads, q_len, kv_len, tables, self._likely)
        return Problem(self._terms, scope, self._target, self._hides_no_key, self.learned, self._faults)

    def problem_of(self, numbers: Sequence[int]) -> Problem:
        """That of the shard with these numbers along the batch, the heads and the sequence, if it fetches nothing."""
        tables = zip(self._slices, self.inputs()[0], strict=True)
        shares = [None if table is None else jnp.asarray(table)[self._share(x, numbers)] for x, table in tables]
        return self.problem(shares, np.int32(numbers[2]))

    def _share(self, piece: _Slice, numbers: Sequence[int]) -> tuple[slice, ...]:
        shape = self._tables[piece.table].shape
        where = [slice(None)] * len(shape)
        for axis in piece.sharded:
            span, number = shape[axis.number] // self._exchanges[axis.side].count, numbers["bhq".index(axis.side)]
            where[axis.number] = slice(number * span, (number + 1) * span)
        return tuple(where)

    def give_back(self, inputs: Sequence[Any], gradients: Sequence[Array], shard: Array) -> list[Array]:
        """Inside `shard_map`, from the gradients of the learned tables to those of its share of `inputs()`."""
        results = []
        for number, gradient in zip(self.learned, gradients, strict=True):
            piece, like = self._slices[number], inputs[number].astype(jnp.float32)
            (own,) = jax.vjp(functools.partial(self._view, piece, shard=shard), like)[1](gradient)
            dividing = {MESH_AXIS[axis.side] for axis in piece.sharded}
            results.append(lax.psum(own, tuple(sorted(set(MESH_AXIS.values()) - dividing))))
        return results

    def joined(self, gradients: Sequence[Array], numbers: Sequence[int] | None = None) -> tuple[Array, ...]:
        """From what `give_back` gave, or the one shard of these `numbers`, to the gradients of the whole tables."""
        totals = {table: jnp.zeros(self._tables[table].shape, jnp.float32) for table in self._learned_tables}
        for number, gradient in zip(self.learned, gradients, strict=True):
            piece = self._slices[number]
            total = totals[piece.table]
            totals[piece.table] = total.at[self._share(piece, numbers)].add(gradient) if numbers else total + gradient
        return tuple(totals.values())

    def _view(self, piece: _Slice, table: Array, shard: Array) -> Array:
        for axis in piece.axes:
            exchange = self._exchanges[axis.side]
            if axis not in piece.sharded:
                assert isinstance(exchange, Halo)
                table = exchange.cut(table, shard, axis.number, axis.block)
            elif axis.block:
                table = exchange.fetch(table, shard, axis.number, axis.block)
        return table

    def _shard_number(self, side: str) -> Expr:
        """A sharded count, since `axis_index` would tie the program to the order of the devices."""
        count = self._exchanges[side].count
        self._tables.append(np.arange(count, dtype=np.int32))
        number = self._take(_Slice(len(self._tables) - 1, (_Axis(side, 0, 0),)), (constant(0),))
        self._likely[number] = constant(count - 1)
        return number

    def _on_shard(self, node: Expr) -> Expr | None:
        if node.op in self._exchanges:
            return self._exchanges[node.op].position(node, self._shard[node.op])
        if not node.is_take:
            return None
        axes = tuple(axis for side in self._exchanges if (axis := self._sliced_axis(node, side)))
        own = {axis.number for axis in axes}
        indices = (arg if axis in own else rewrite(arg, self._on_shard) for axis, arg in enumerate(node.args))
        return self._take(_Slice(node.value, axes), tuple(indices))

    def _sliced_axis(self, take: Expr, side: str) -> _Axis | None:
        exchange = self._exchanges[side]
        if exchange.count == 1 or isinstance(exchange, Gathered):
            return None
        for axis, (index, size) in enumerate(zip(take.args, self._tables[take.value].shape, strict=True)):
            block = reach.block_of(index, size, side, exchange.count * exchange.span)
            if block and exchange.keeps_whole(block):
                return _Axis(side, axis, block)
        return None

    def _take(self, piece: _Slice, indices: tuple[Expr, ...]) -> Expr:
        if piece not in self._slices:
            self._slices.append(piece)
        return Expr("take_constant" if self._is_constant(piece) else "take", indices, self._slices.index(piece))

    def _is_constant(self, piece: _Slice) -> bool:
        return isinstance(self._tables[piece.table], np.ndarray) and not piece.axes
