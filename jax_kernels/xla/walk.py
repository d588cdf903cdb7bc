"""The loops over a schedule: each row of tiles, and in it the steps that gather a few key tiles.

A row's arrays are [kv heads, group * q_tile, width], and a step's are [kv heads, keys, width]. Every
operation here becomes a kernel that LLVM must compile, scalar ones too, so there are as few as can be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels import features
from jax_kernels.planner import plan
from jax_kernels.predicate import Array, Expr, evaluate
from jax_kernels.problem import Problem
from jax_kernels.scope import ceil_div, pad_to_multiple
from jax_kernels.xla import blocking

State = TypeVar("State")


def _range(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)


def _at(array: Array, *indices: Array) -> Array:
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Walk:
    """One call's plan, and the loop over its rows."""

    def __init__(self, problem: Problem, kv_heads: int) -> None:
        self.scope = scope = problem.scope
        terms = problem.terms
        self.group = scope.heads // kv_heads
        self.size = size = blocking.choose(terms.mask, scope, kv_heads)
        self.schedule = None  # for rows of a single step, where there is nothing to skip
        if scope.kv_len > size.keys:
            self.schedule = plan(terms.mask, scope, problem.target, size.q_tile, size.kv_tile)
            self.size = blocking.widen(size, self.schedule)
        # Cut apart, so that the mask's features stay shared by heads that differ in dropout or score_mod.
        self.mask_cut = features.cut([terms.mask], scope, 1, 1)
        self.score_cut = features.cut([terms.modify, terms.keep], scope, 1, 1)
        self.terms = terms.with_exprs(*self.mask_cut.exprs, *self.score_cut.exprs)
        self.shape = (scope.batch * scope.heads // size.heads, ceil_div(scope.q_len, size.q_tile))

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

    def owners(self, table: Array, heads: Array) -> tuple[Array, Array]:
        """The indices of `heads` in a table of [B or 1, H or 1, ...]."""
        count = np.int32(self.walk.scope.heads)
        return (
            lax.div(heads, count) if table.shape[0] > 1 else np.int32(0),
            lax.rem(heads, count) if table.shape[1] > 1 else np.int32(0),
        )

    def each_step(self, visit: Callable[[Step, State], State], state: State) -> State:
        schedule, size, kv_len = self.walk.schedule, self.size, self.walk.scope.kv_len
        if schedule is None:
            return visit(Step(self, _range(kv_len), np.True_, None), state)
        where = (*self.owners(schedule.count, self.heads[0]), 0, self.number)
        start, full, count = (_at(x, *where) for x in (schedule.start, schedule.full, schedule.count))
        slot_of_key, offset = np.divmod(_range(size.keys), np.int32(size.kv_tile))

        def body(carry: tuple[Array, State]) -> tuple[Array, State]:
            first, state = carry
            slots = first + slot_of_key
            # Padding repeats the list's last tile, and a ragged tile's last key: nothing else is ever read.
            kv = _at(schedule.tiles, start + jnp.minimum(slots, count - 1)) * size.kv_tile + offset
            live = (slots < count) & (kv < kv_len)
            step = Step(self, jnp.minimum(kv, kv_len - 1), live, first + size.slots <= full)
            return first + size.slots, visit(step, state)

        return lax.while_loop(lambda carry: carry[0] < count, body, (np.int32(0), state))[1]


class Step:
    """A row's queries against the keys at positions `kv`, of which those not `live` are padding."""

    def __init__(self, row: Row, kv: Array, live: Array, is_full: Array | None) -> None:
        self._row, self._kv, self._is_whole = row, kv, is_full is None
        walk, size = row.walk, row.size
        self._kv_heads = lax.div(row.heads[:: size.group], np.int32(walk.group))[:, None]
        self.leaf = functools.partial(self._leaf, walk.score_cut, row.heads)

        def masked() -> Array:
            allowed = evaluate(walk.terms.mask, functools.partial(self._leaf, walk.mask_cut, row.heads[:1]))
            return jnp.broadcast_to(allowed & live, (1, size.q_tile, size.keys))

        # The branch also keeps XLA from fusing the mask into its readers, who would work it out for each head.
        self.allowed = (
            masked()
            if is_full is None
            else lax.cond(is_full, lambda: jnp.ones((1, size.q_tile, size.keys), bool), masked)
        )

    def read(self, tokens: Array) -> Array:
        """From [B * Hkv, Lkv, width]."""
        if self._is_whole:
            return self._heads_of(tokens).astype(jnp.float32)
        return _at(tokens, self._kv_heads, self._kv).astype(jnp.float32)

    def add(self, tokens: Array, values: Array) -> Array:
        if self._is_whole:
            total = self._heads_of(tokens) + values
            return lax.dynamic_update_slice_in_dim(
                tokens, total, self._kv_heads[0, 0], 0, allow_negative_indices=False
            )
        place = tokens.at[self._kv_heads, self._kv]
        return place.add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    def _heads_of(self, tokens: Array) -> Array:
        first, count = self._kv_heads[0, 0], len(self._kv_heads)
        return lax.dynamic_slice_in_dim(tokens, first, count, allow_negative_indices=False)

    def _leaf(self, cut: features.Cut, heads: Array, node: Expr, *indices: Array) -> Array:
        row = self._row
        if node.is_take:
            return row.walk.scope.take(node, *indices)
        q = row.number * row.size.q_tile + _range(row.size.q_tile)
        positions = {"q": jnp.minimum(q, row.walk.scope.q_len - 1)[:, None], "kv": self._kv[None]}
        if node.op != "feature":
            return positions[node.op]
        table = getattr(cut, node.value.side)
        owners = row.owners(table, heads[:, None, None])
        return node.value.decode(_at(table, *owners, node.value.number, positions[node.value.side]))
