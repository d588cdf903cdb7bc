"""The walk over the keys that each query lists. A row is a few of `plan.lists`' cells, and has a single step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.addressing import Address
from jax_kernels.addressing.listed import Listed
from jax_kernels.arrays import Array, element
from jax_kernels.backends.xla.steps import Row, State, Step, Walk
from jax_kernels.expr.nodes import evaluate
from jax_kernels.plan.lists import ByBlock, ByQuery
from jax_kernels.problem import Problem


class ListWalk(Walk):
    """Arrays of the queries' side are held as [owners * q_len, group, width]."""

    revisits = True

    def __init__(self, problem: Problem, address: Address, width: int) -> None:
        assert problem.lists is not None
        self.problem, self.address, self.lists = problem, address, problem.lists
        self.terms = replace(problem.terms, in_base_2=problem.terms.scales_first)  # as in the tiles' walk
        if self.lists.blocks.size >= 2**31:
            raise ValueError("a call's lists must number under 2**31 blocks; pass fewer examples at a time.")
        way = ByQuery if self.lists.is_by_query else ByBlock
        self.schedule = way(self.lists, problem.scope.kv_len, width, problem.target)

    def to_rows(self, x: Array, padding: float = 0) -> Array:
        x = x.reshape(-1, self.lists.group, self.problem.scope.q_len, math.prod(x.shape[3:]))
        return x.swapaxes(1, 2).reshape(-1, self.lists.group, x.shape[3])

    def from_rows(self, x: Array) -> Array:
        scope = self.problem.scope
        return (
            x.reshape(-1, scope.q_len, *x.shape[1:]).swapaxes(1, 2).reshape(scope.batch, scope.heads, scope.q_len, -1)
        )

    def each_row(self, visit: Callable[[Row, State], State], state: State) -> State:
        steps = jnp.int32(self.schedule.steps)
        return lax.fori_loop(np.int32(0), steps, lambda number, state: visit(_Cells(self, number), state), state)  # type: ignore[no-any-return]


class _Cells(Step, Row):
    """Its pairs are [cells, queries, group, keys]."""

    def __init__(self, walk: ListWalk, number: Array) -> None:
        self.walk, self._cells, self._group = walk, walk.schedule.at(number), walk.lists.group
        scope, cells = walk.problem.scope, self._cells
        self._first = cells.owner * self._group  # of its heads, counted on through the examples
        self._rows = cells.owner[:, None] * scope.q_len + cells.q
        self.address = listed = Listed(walk.address, cells.blocks, walk.lists.block_size)
        self.heads, self.slots = (self._first // (scope.heads // walk.address.shape[1]))[:, None], slice(None)
        exists = cells.has_query[:, :, None, None] & listed.exists[:, None, None]
        self.allowed = exists & evaluate(walk.terms.mask, self.leaf)
        self.visible = self.allowed.any((1, 2))[..., None]

    @property
    def positions(self) -> Mapping[str, Array]:
        first, heads = self._first[:, None, None, None], self.walk.problem.scope.heads
        return {
            "b": first // heads,
            "h": first % heads + np.arange(self._group, dtype=np.int32)[:, None],
            "q": self._cells.q[:, :, None, None],
            "kv": self.address.positions(self.slots)[:, None, None],
        }

    def read(self, array: Array) -> Array:
        """The queries' side has a group of heads in each element."""
        return super().read(array) if array.ndim == 2 else self.stacked(element(array, self._rows).astype(jnp.float32))

    def write(self, rows: Array, own: Array) -> Array:
        return rows.at[jnp.where(self._cells.has_query, self._rows, len(rows))].set(self.by_head(own), mode="drop")

    def stacked(self, x: Array) -> Array:
        return x.reshape(len(x), -1, x.shape[-1])

    def by_head(self, x: Array) -> Array:
        return x.reshape(len(x), -1, self._group, x.shape[-1])

    def each_step(self, visit: Callable[[Step, State], State], state: State) -> State:
        return visit(self, state)
