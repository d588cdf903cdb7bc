"""The loops over a schedule: each row of tiles, and in it the steps that gather a few key tiles.

A row's arrays are [kv heads, group * q_tile, width], and a step's are [kv heads, keys, width]. Every
operation here becomes a kernel that LLVM must compile, scalar ones too, so there are as few as can be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends.xla import blocking
from jax_kernels.expr import features
from jax_kernels.expr.nodes import TRUE, Expr, evaluate
from jax_kernels.plan import hidden
from jax_kernels.plan.planner import plan
from jax_kernels.problem import Bias, Problem

State = TypeVar("State")


def _range(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)


def _at(array: Array, *indices: Array) -> Array:
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Walk:
    """One call's plan, and the loop over its rows."""

    def __init__(self, problem: Problem, key: Array, pages: Array | None = None) -> None:
        self.scope = scope = problem.scope
        self.platform = problem.target.platform
        mask, kv_heads = problem.terms.mask, key.shape[1 if pages is None else 2]
        self.pages, self.page_size = pages, key.shape[1]
        is_shared = pages is None and len(key) < scope.batch
        self.shared_keys = kv_heads * scope.kv_len if is_shared else 0  # that all examples share
        count = scope.batch * kv_heads * scope.kv_len if pages is None else math.prod(key.shape[:3])
        if count >= 2**31:
            raise ValueError(
                f"the xla backend takes under 2**31 keys in a call, and got {count} in all examples and heads; "
                "pass fewer examples at a time."
            )
        self.group = scope.heads // kv_heads
        self.size = size = blocking.choose(mask, scope, kv_heads)
        self.schedule = None  # for rows of a single step, where there is nothing to skip
        if scope.kv_len > size.keys:
            self.schedule = plan(mask, scope, problem.target, size.q_tile, size.kv_tile)
            self.size = size = blocking.widen(size, self.schedule)
        terms = hidden.with_visible(problem, None if self.schedule is None else size.kv_tile).terms
        # XLA:CPU vectorises exp. Its exp2, where it has one, is a call to libm for each element.
        terms = replace(terms, in_base_2=False)
        # Cut apart, so that the mask's features stay shared by heads that differ in dropout or score_mod.
        self.mask_cut = features.cut([mask, terms.visible], scope, 1, 1)
        self.score_cut = features.cut([terms.modify, terms.keep], scope, 1, 1)
        self.terms = terms.with_exprs(*self.mask_cut.exprs, *self.score_cut.exprs)
        self.shape = (scope.batch * scope.heads // size.heads, ceil_div(scope.q_len, size.q_tile))

    def address(self, kv_heads: Array, kv: Array) -> Array:
        """Where these keys lie among all. The heads are counted on through the examples."""
        if self.pages is None:
            return kv_heads * self.scope.kv_len + kv
        count, size = np.int32(self.scope.heads // self.group), np.int32(self.page_size)
        page = _at(self.pages, lax.div(kv_heads, count), lax.div(kv, size))
        return (page * size + lax.rem(kv, size)) * count + lax.rem(kv_heads, count)

    def to_rows(self, x: Array, padding: float = 0) -> Array:
        """From [B, H, Lq, ...] to [blocks of heads, heads, rows, q_tile, width]."""
        x = pad_to_multiple(x, self.size.q_tile, 2, constant_values=padding)
        return x.reshape(self.shape[0], self.size.heads, self.shape[1], self.size.q_tile, -1)

    def blank_rows(self, width: int, dtype: np.dtype) -> Array:
        return jnp.zeros((self.shape[0], self.size.heads, self.shape[1], self.size.q_tile, width), dtype)

    def from_rows(self, x: Array) -> Array:
        return x.reshape(self.scope.batch, self.scope.heads, -1, x.shape[-1])[:, :, : self.scope.q_len]

    def each_row(self, visit: Callable[[Row, State], State], state: State) -> State:
        blocks, rows = self.shape
        if blocks == rows == 1:
            return visit(Row(self, np.int32(0), np.int32(0)), state)

        def body(index: Array, state: State) -> State:
            block = lax.div(index, rows) if blocks > 1 else np.int32(0)
            return visit(Row(self, block, lax.rem(index, rows) if blocks > 1 else index), state)

        return lax.fori_loop(0, blocks * rows, body, state)


class Row:
    """One tile of queries, in a block of heads that share a list of key tiles."""

    def __init__(self, walk: Walk, block: Array, number: Array) -> None:
        self.walk, self.size, self.number = walk, walk.size, number
        self.heads = block * self.size.heads + _range(self.size.heads)  # counted on through the examples
        self._corner = (block, np.int32(0), number, np.int32(0), np.int32(0))

    def read(self, rows: Array) -> Array:
        sizes = (1, self.size.heads, 1, *rows.shape[3:])
        tile = lax.dynamic_slice(rows, self._corner, sizes, allow_negative_indices=False)
        return self.stacked(tile).astype(jnp.float32)

    def write(self, rows: Array, tile: Array) -> Array:
        tile = tile.reshape(1, self.size.heads, 1, *rows.shape[3:]).astype(rows.dtype)
        return lax.dynamic_update_slice(rows, tile, self._corner, allow_negative_indices=False)

    def stacked(self, x: Array) -> Array:
        """As the matmuls take it, with a group's query heads in one matrix."""
        return x.reshape(self.size.kv_heads, -1, x.shape[-1])

    def by_head(self, x: Array) -> Array:
        """As masks and features broadcast against it: [heads, q_tile, width]."""
        return x.reshape(self.size.heads, self.size.q_tile, x.shape[-1])

    def each_step(self, visit: Callable[[Step, State], State], state: State) -> State:
        schedule, size, kv_len = self.walk.schedule, self.size, self.walk.scope.kv_len
        if schedule is None:
            return visit(Step(self, _range(kv_len), self._mask(_range(kv_len), np.True_)), state)
        where = (*self.owners(schedule.count, self.heads[0]), 0, self.number)
        start, full, count = (_at(x, *where) for x in (schedule.start, schedule.full, schedule.count))
        slot_of_key, offset = np.divmod(_range(size.keys), np.int32(size.kv_tile))

        def body(turn: Array, state: State) -> State:
            first = turn * size.slots
            # Padding repeats the list's last tile, and a ragged tile's last key: nothing else is ever read.
            tiles = _at(schedule.tiles, start + jnp.minimum(first + slot_of_key, count - 1))

            def positions() -> Array:
                return jnp.minimum(tiles * size.kv_tile + offset, kv_len - 1)

            def partial_mask() -> Array:
                live = (first + slot_of_key < count) & (tiles * size.kv_tile + offset < kv_len)
                return self._mask(positions(), live)

            # The branch also keeps XLA from fusing the mask into its readers, and so working it out per head.
            allowed = lax.cond(
                first + size.slots <= full, lambda: jnp.ones((1, size.q_tile, size.keys), bool), partial_mask
            )
            return visit(Step(self, positions(), allowed), state)

        # Counted by ones: XLA:CPU in jax 0.7.1 deletes a loop from 0 to a constant 1 whose stride is longer.
        return lax.fori_loop(np.int32(0), lax.div(count + (size.slots - 1), np.int32(size.slots)), body, state)

    def leaf(self, cut: features.Cut, heads: Array, kv: Array, node: Expr, *indices: Array) -> Array:
        """What `nodes.evaluate` asks for, broadcasting to [heads, q_tile, keys]."""
        if node.is_take:
            return self.walk.scope.take(node, *indices)
        q = self.number * self.size.q_tile + _range(self.size.q_tile)
        positions = {"q": jnp.minimum(q, self.walk.scope.q_len - 1)[:, None], "kv": kv[None]}
        if isinstance(node.value, Bias):
            return self._bias(node.value, heads[:, None, None], positions["q"], positions["kv"], indices)
        if node.op != "feature":
            return positions[node.op]
        table = getattr(cut, node.value.side)
        owners = self.owners(table, heads[:, None, None])
        return node.value.decode(_at(table, *owners, node.value.number, positions[node.value.side]))

    def _bias(self, bias: Bias, heads: Array, q: Array, kv: Array, indices: tuple[Array, ...]) -> Array:
        scope = self.walk.scope
        if bias.kind == "any":
            return scope.take(Expr("take", value=bias.table), *indices)
        table = scope.tables[bias.table]
        where = (q, kv) if bias.kind == "pair" else (q - kv + (scope.kv_len - 1),)
        return _at(table, *self.owners(table, heads), *where)

    def _mask(self, kv: Array, live: Array) -> Array:
        leaf = functools.partial(self.leaf, self.walk.mask_cut, self.heads[:1], kv)
        return jnp.broadcast_to(evaluate(self.walk.terms.mask, leaf) & live, (1, self.size.q_tile, len(kv)))

    def owners(self, table: Array, heads: Array) -> tuple[Array, Array]:
        """The indices of `heads` in a table of [B or 1, H or 1, ...]."""
        count = np.int32(self.walk.scope.heads)
        return (
            lax.div(heads, count) if table.shape[0] > 1 else np.int32(0),
            lax.rem(heads, count) if table.shape[1] > 1 else np.int32(0),
        )


class Step:
    """A row's queries against the keys at positions `kv`. Keys and values come as [all of them, width]."""

    def __init__(self, row: Row, kv: Array, allowed: Array) -> None:
        walk = row.walk
        self.row, self.kv, self.allowed = row, kv, allowed
        self.leaf = functools.partial(row.leaf, walk.score_cut, row.heads, kv)
        kv_heads = lax.div(row.heads[:: row.size.group], np.int32(walk.group))
        self._tokens = walk.address(kv_heads[:, None], kv)
        self._of_mask = functools.partial(row.leaf, walk.mask_cut, row.heads[:1], kv)
        self._visible = walk.terms.visible
        self._is_contiguous = walk.schedule is None and walk.pages is None
        self.slots = 1 if walk.schedule is None else row.size.slots

    def read(self, array: Array) -> Array:
        if shared := self.row.walk.shared_keys:
            tile = _at(array, lax.rem(self._tokens.reshape(-1), np.int32(shared)))
        else:
            tile = self._slice(array) if self._is_contiguous else _at(array, self._tokens.reshape(-1))
        return tile.reshape(*self._tokens.shape, -1).astype(jnp.float32)

    def read_visible(self, array: Array) -> Array:
        """With zeros for the keys that no query attends to."""
        if self._visible == TRUE:
            return self.read(array)
        return jnp.where(evaluate(self._visible, self._of_mask).mT, self.read(array), 0.0)

    def add(self, array: Array, columns: Array) -> Array:
        """`columns` is [kv heads, width, keys]. XLA would fold a plain transpose back into its product."""
        heads, width, _ = columns.shape
        tile = jnp.moveaxis(columns.reshape(heads, width, self.slots, -1), 1, 3).reshape(-1, width)
        if self._is_contiguous:
            total, first = self._slice(array) + tile, self._tokens[0, 0]
            return lax.dynamic_update_slice_in_dim(array, total, first, 0, allow_negative_indices=False)
        place = array.at[self._tokens.reshape(-1)]
        return place.add(tile, mode="promise_in_bounds", wrap_negative_indices=False)

    def _slice(self, array: Array) -> Array:
        first, count = self._tokens[0, 0], self._tokens.size
        return lax.dynamic_slice_in_dim(array, first, count, allow_negative_indices=False)
