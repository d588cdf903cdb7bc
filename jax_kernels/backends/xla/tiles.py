"""The walk over a schedule: each row of tiles, and in it the steps that gather a few key tiles.

Every operation here becomes a kernel that LLVM must compile, scalar ones too, so there are as few as can be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.addressing import Address
from jax_kernels.addressing.contiguous import Contiguous
from jax_kernels.arrays import Array, ceil_div, element, pad_to_multiple
from jax_kernels.backends.xla import blocking
from jax_kernels.backends.xla.steps import Row, State, Step, Walk
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr import features
from jax_kernels.expr.nodes import TRUE, Expr, evaluate
from jax_kernels.plan import hidden
from jax_kernels.plan.planner import plan
from jax_kernels.problem import Problem

_WINDOWS = lax.ScatterDimensionNumbers((2, 3), (0, 1), (0, 1, 2, 3))


def _range(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)


class TileWalk(Walk):
    """Arrays of the queries' side are held as [blocks of heads, heads, rows, q_tile, width]."""

    revisits = False

    def __init__(self, problem: Problem, address: Address) -> None:
        self.problem, self.address, self.scope = problem, address, problem.scope
        mask, scope, scores = problem.terms.mask, problem.scope, blocking.step_scores(problem.target)
        self.size = size = blocking.choose(mask, scope, address.shape[1], scores)
        self.schedule = None  # for rows of a single step, where there is nothing to skip
        if scope.kv_len > size.keys:
            self.schedule = plan(mask, scope, problem.target, size.q_tile, size.kv_tile)
            self.size = size = blocking.widen(size, self.schedule, scores)
        terms = hidden.with_visible(problem, None if self.schedule is None else size.kv_tile).terms
        # XLA:CPU vectorises exp. Its exp2, where it has one, is a call to libm for each element.
        terms = replace(terms, in_base_2=False)
        # Cut apart, so that the mask's features stay shared by heads that differ in dropout or score_mod.
        self.mask_cut = features.cut([mask, terms.visible], scope, 1, 1)
        self.score_cut = features.cut([terms.modify, terms.keep], scope, 1, 1)
        self.terms = terms.with_exprs(*self.mask_cut.exprs, *self.score_cut.exprs)
        self.shape = (scope.batch * scope.heads // size.heads, ceil_div(scope.q_len, size.q_tile))
        self.padded = self.shape[1] * size.q_tile, ceil_div(scope.kv_len, size.kv_tile) * size.kv_tile

    def to_rows(self, x: Array, padding: float = 0) -> Array:
        x = pad_to_multiple(x, self.size.q_tile, 2, constant_values=padding)
        return x.reshape(self.shape[0], self.size.heads, self.shape[1], self.size.q_tile, -1)

    def from_rows(self, x: Array) -> Array:
        return x.reshape(self.scope.batch, self.scope.heads, -1, x.shape[-1])[:, :, : self.scope.q_len]

    def each_row(self, visit: Callable[[Row, State], State], state: State) -> State:
        blocks, rows = self.shape
        if blocks == rows == 1:
            return visit(_Row(self, np.int32(0), np.int32(0)), state)

        def body(index: Array, state: State) -> State:
            block = lax.div(index, rows) if blocks > 1 else np.int32(0)
            return visit(_Row(self, block, lax.rem(index, rows) if blocks > 1 else index), state)

        return lax.fori_loop(0, blocks * rows, body, state)

    def blank_sums(self, bias: Bias) -> Array:
        """In whole tiles, since a step adds whole windows: XLA:CPU scatters one index at a time."""
        zeros = super().blank_sums(bias)
        return jnp.zeros((*zeros.shape[:2], *bias.kind.sides(*self.padded)), jnp.float32) if bias.kind.axes else zeros

    def gradient(self, bias: Bias, total: Array) -> Array:
        if not bias.kind.axes:
            return total
        rows, columns = bias.kind.sides(self.scope.q_len, self.scope.kv_len)
        first = bias.kind.place(0, 0, self.padded[1])[1] - bias.kind.place(0, 0, self.scope.kv_len)[1]
        return total[:, :, :rows, first : first + columns].reshape(self.scope.tables[bias.table].shape)


class _Row(Row):
    """One tile of queries, in a block of heads that share a list of key tiles. Its pairs are [heads, q_tile, keys]."""

    def __init__(self, walk: TileWalk, block: Array, number: Array) -> None:
        self.walk, self.size, self.number = walk, walk.size, number
        self.heads = block * self.size.heads + _range(self.size.heads)  # counted on through the examples
        self._corner = (block, np.int32(0), number, np.int32(0), np.int32(0))

    def read(self, rows: Array) -> Array:
        sizes = (1, self.size.heads, 1, *rows.shape[3:])
        tile = lax.dynamic_slice(rows, self._corner, sizes, allow_negative_indices=False)
        return self.stacked(tile).astype(jnp.float32)

    def write(self, rows: Array, own: Array) -> Array:
        tile = own.reshape(1, self.size.heads, 1, *rows.shape[3:]).astype(rows.dtype)
        return lax.dynamic_update_slice(rows, tile, self._corner, allow_negative_indices=False)

    def stacked(self, x: Array) -> Array:
        return x.reshape(self.size.kv_heads, -1, x.shape[-1])

    def by_head(self, x: Array) -> Array:
        return x.reshape(self.size.heads, self.size.q_tile, x.shape[-1])

    def each_step(self, visit: Callable[[Step, State], State], state: State) -> State:
        schedule, size, kv_len = self.walk.schedule, self.size, self.walk.scope.kv_len
        if schedule is None:
            return visit(_Step(self, _range(kv_len), self._mask(_range(kv_len), np.True_)), state)
        where = (*self.owners(schedule.count, self.heads[0]), 0, self.number)
        start, full, count = (element(x, *where) for x in (schedule.start, schedule.full, schedule.count))
        slot_of_key, offset = np.divmod(_range(size.keys), np.int32(size.kv_tile))

        def body(turn: Array, state: State) -> State:
            first = turn * size.slots
            # Padding repeats the list's last tile, and a ragged tile's last key: nothing else is ever read.
            tiles = element(schedule.tiles, start + jnp.minimum(first + slot_of_key, count - 1))

            def positions() -> Array:
                return jnp.minimum(tiles * size.kv_tile + offset, kv_len - 1)

            def partial_mask() -> Array:
                live = (first + slot_of_key < count) & (tiles * size.kv_tile + offset < kv_len)
                return self._mask(positions(), live)

            # The branch also keeps XLA from fusing the mask into its readers, and so working it out per head.
            allowed = lax.cond(
                first + size.slots <= full, lambda: jnp.ones((1, size.q_tile, size.keys), bool), partial_mask
            )
            return visit(_Step(self, positions(), allowed), state)

        # Counted by ones: XLA:CPU in jax 0.7.1 deletes a loop from 0 to a constant 1 whose stride is longer.
        return lax.fori_loop(np.int32(0), lax.div(count + (size.slots - 1), np.int32(size.slots)), body, state)

    def queries(self) -> Array:
        q = self.number * self.size.q_tile + _range(self.size.q_tile)
        return jnp.minimum(q, self.walk.scope.q_len - 1)[:, None]

    def leaf(self, cut: features.Cut, heads: Array, kv: Array, node: Expr, *indices: Array) -> Array:
        if node.is_take:
            return self.walk.scope.take(node, *indices)
        side = node.value.side if node.op == "feature" else node.op
        position = self.queries() if side == "q" else kv[None]
        if node.op != "feature":
            return position
        table = getattr(cut, side)
        return node.value.decode(element(table, *self.owners(table, heads[:, None, None]), node.value.number, position))

    def of_mask(self, expr: Expr, kv: Array) -> Array:
        return evaluate(expr, functools.partial(self.leaf, self.walk.mask_cut, self.heads[:1], kv))

    def _mask(self, kv: Array, live: Array) -> Array:
        return jnp.broadcast_to(self.of_mask(self.walk.terms.mask, kv) & live, (1, self.size.q_tile, len(kv)))

    def owners(self, table: Array, heads: Array) -> tuple[Array, Array]:
        """The indices of `heads` in a table of [B or 1, H or 1, ...]."""
        count = np.int32(self.walk.scope.heads)
        return (
            lax.div(heads, count) if table.shape[0] > 1 else np.int32(0),
            lax.rem(heads, count) if table.shape[1] > 1 else np.int32(0),
        )


class _Step(Step):
    walk: TileWalk

    def __init__(self, row: _Row, kv: Array, allowed: Array) -> None:
        self._row, self.walk, self.address, self.slots, self.allowed = row, row.walk, row.walk.address, kv, allowed
        walk, (examples, kv_heads, _) = row.walk, row.walk.address.shape
        self.heads = lax.div(row.heads[:: row.size.group], np.int32(walk.scope.heads // kv_heads))[:, None]
        self.tiles = row.size.slots
        self.visible = None if walk.terms.visible == TRUE else row.of_mask(walk.terms.visible, kv).mT
        self._has_all_keys = walk.schedule is None
        self._is_a_slice = self._has_all_keys and type(walk.address) is Contiguous and examples == walk.scope.batch

    @property
    def positions(self) -> Mapping[str, Array]:
        heads, count = self._row.heads[:, None, None], np.int32(self.walk.scope.heads)
        return {
            "b": lax.div(heads, count),
            "h": lax.rem(heads, count),
            "q": self._row.queries(),
            "kv": self.slots[None],
        }

    def leaf(self, node: Expr, *indices: Array) -> Array:
        if isinstance(node.value, Bias):
            return super().leaf(node, *indices)
        return self._row.leaf(self.walk.score_cut, self._row.heads, self.slots, node, *indices)

    def read(self, array: Array) -> Array:
        if not self._is_a_slice:
            return super().read(array)
        return self._slice(array).reshape(len(self.heads), len(self.slots), -1).astype(jnp.float32)

    def _add(self, total: Array, terms: Array) -> Array:
        if not self._has_all_keys:
            return super()._add(total, terms)
        first = self.heads[0, 0] * len(self.slots)
        return lax.dynamic_update_slice_in_dim(
            total, self._slice(total) + terms, first, 0, allow_negative_indices=False
        )

    def _slice(self, array: Array) -> Array:
        first, count = self.heads[0, 0] * len(self.slots), len(self.heads) * len(self.slots)
        return lax.dynamic_slice_in_dim(array, first, count, allow_negative_indices=False)

    def add_to_bias(self, total: Array, bias: Bias, pairs: Array) -> Array:
        if not bias.kind.axes:
            return super().add_to_bias(total, bias, pairs)
        row, heads = self._row, self._row.heads
        if total.shape[:2] == (1, 1):
            heads, pairs = heads[:1], pairs.sum(0, keepdims=True)
        tiles = jnp.moveaxis(pairs.reshape(*pairs.shape[:2], self.tiles, -1), 2, 1)  # [heads, tiles, queries, keys]
        keys = tiles.shape[3]
        corner = bias.kind.corner(row.number * row.size.q_tile, self.slots[::keys], keys, self.walk.padded[1])
        corners = [
            jnp.broadcast_to(jnp.int32(x), tiles.shape[:2]) for x in (*row.owners(total, heads[:, None]), *corner)
        ]
        return lax.scatter_add(
            total, jnp.stack(corners, -1), bias.kind.window(tiles), _WINDOWS, mode="promise_in_bounds"
        )
