"""Puts the tokens of a grid into *bricks*, small boxes of one tile each, so that a neighbourhood touches fewer tiles.

In row-major order a tile is a strip, most of which lies outside any one query's window. Any order is exact, since the
mask and the scores keep each token's own position. So a shard, which may begin anywhere in the grid, makes bricks too.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jax_kernels.addressing.contiguous import Contiguous
from jax_kernels.arrays import Array, ceil_div, namespace, pad_to_multiple
from jax_kernels.backends import Backend
from jax_kernels.compose.reordered import Order, reordered
from jax_kernels.expr.neighborhoods import Axis, Neighborhood
from jax_kernels.expr.nodes import Q
from jax_kernels.expr.scope import Scope
from jax_kernels.plan import typical
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

_MOVE = {"cpu": 100, "tpu": 900, "cuda": 900}  # what it costs to move a token there and back, in pairs
_WORTH = 0.9  # the share of the cost that may remain


@dataclass(frozen=True)
class InBricks(Backend):
    backend: Backend
    gathers: bool  # it reads a score's tables at any positions

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        if (found := _chosen(problem, self.gathers)) is None:
            return self.backend.forward(problem, inputs)
        bricked, queries, keys = found
        return Saved(*map(queries.restored, self.backend.forward(bricked, _laid_out(problem, inputs, queries, keys))))

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        if (found := _chosen(problem, self.gathers)) is None:
            return self.backend.backward(problem, inputs, saved, cotangents)
        bricked, queries, keys = found
        row_max = queries.laid_out(saved.row_max, constant_values=np.finfo(np.float32).max)  # padding has no weights
        saved = Saved(queries.laid_out(saved.out), row_max, queries.laid_out(saved.row_sum))
        given = _laid_out(problem, inputs, queries, keys), saved, Cotangents(*map(queries.laid_out, cotangents))
        own = self.backend.backward(bricked, *given)
        return own._replace(
            query=queries.restored(own.query), key=keys.restored(own.key), value=keys.restored(own.value)
        )


class _Layout:
    """Of one side's tokens, on axis 2: the bricks, and then those before the grid and after it."""

    def __init__(self, grid: Neighborhood, brick: tuple[int, ...], length: int) -> None:
        self._start, self._stop, self._length = grid.start, min(grid.start + grid.size, length), length
        self._frame = grid.size // grid.axes[0].size
        self._sizes = ceil_div(self._stop - self._start, self._frame), *(axis.size for axis in grid.axes[1:])
        steps = zip(self._sizes, brick, grid.axes, strict=True)
        self._split = [
            n for size, side, axis in steps for n in (ceil_div(size, side * axis.dilation), side, axis.dilation)
        ]
        self._order = [3 * axis + part for part in (2, 0, 1) for axis in range(len(brick))]  # classes, bricks, tokens
        self._volume = math.prod(brick)

    def laid_out(self, x: Array, **padding: Any) -> Array:
        lead, tail = x.shape[:2], x.shape[3:]
        grid = pad_to_multiple(x[:, :, self._start : self._stop], self._frame, 2, **padding).reshape(
            *lead, *self._sizes, *tail
        )
        for axis in range(len(self._sizes)):
            grid = pad_to_multiple(grid, math.prod(self._split[3 * axis : 3 * axis + 3]), 2 + axis, **padding)
        grid = _moved(grid.reshape(*lead, *self._split, *tail), self._order).reshape(*lead, -1, self._volume, *tail)
        parts = [
            pad_to_multiple(grid, TILE, 3, **padding).reshape(*lead, -1, *tail),
            x[:, :, : self._start],
            x[:, :, self._stop :],
        ]
        return namespace(x).concatenate([part for part in parts if part.size], 2)

    def restored(self, x: Array) -> Array:
        lead, tail, slots = x.shape[:2], x.shape[3:], math.prod(self._split) // self._volume * TILE
        grid = x[:, :, :slots].reshape(*lead, -1, TILE, *tail)[:, :, :, : self._volume]
        grid = _moved(
            grid.reshape(*lead, *(self._split[n] for n in self._order), *tail), np.argsort(self._order).tolist()
        )
        grid = grid.reshape(*lead, *np.reshape(self._split, (-1, 3)).prod(1), *tail)[:, :, *map(slice, self._sizes)]
        grid = grid.reshape(*lead, -1, *tail)[:, :, : self._stop - self._start]
        parts = [x[:, :, slots : slots + self._start], grid, x[:, :, slots + self._start :]]
        return namespace(x).concatenate([part for part in parts if part.size], 2)

    def order(self, masks_padding: bool) -> Order:
        tokens = np.arange(self._length, dtype=np.int32)[None, None]
        is_used = self.laid_out(tokens + 1)[0] > 0
        return Order(self.laid_out(tokens, mode="edge")[0], is_used if masks_padding and not is_used.all() else None)


def _moved(x: Array, order: list[int]) -> Array:
    return x.transpose(0, 1, *(2 + n for n in order), *range(2 + len(order), x.ndim))


def _laid_out(problem: Problem, inputs: Inputs, queries: _Layout, keys: _Layout) -> Inputs:
    key, value = (keys.laid_out(problem.address(x, inputs.pages).in_order(x)) for x in (inputs.key, inputs.value))
    return inputs._replace(query=queries.laid_out(inputs.query), key=key, value=value)


@functools.lru_cache(256)
def brick_of(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    """The sides that leave the fewest pairs of bricks to visit. Of equals, the longest rows move fastest."""

    def visits(axis: Axis, side: int) -> int:
        one_class = axis._replace(size=axis.longest, dilation=1)
        low, high = (Scope(1, 1, axis.longest, 1).per_token(end, np)[0, 0] // side for end in one_class.ends(Q))
        return int((pad_to_multiple(high, side, mode="edge")[side - 1 :: side] - low[::side] + 1).sum())

    counts = [{side: visits(axis, side) for side in range(1, min(axis.longest, TILE) + 1)} for axis in axes]
    outer = (sides for sides in itertools.product(*counts[:-1]) if math.prod(sides) <= TILE)
    bricks = ((*sides, last) for sides in outer for last in counts[-1] if math.prod(sides) * last <= TILE)
    return min(
        bricks,
        key=lambda x: (math.prod(of_axis[n] for of_axis, n in zip(counts, x, strict=True)), [-n for n in x[::-1]]),
    )


def _chosen(problem: Problem, gathers: bool) -> tuple[Problem, _Layout, _Layout] | None:
    """None where bricks do not pay. They would turn a map of blocks, or a table by distance, into a table by pair."""
    scope, terms, grid = problem.scope, problem.terms, problem.scope.grid
    if grid is None or scope.extents or problem.address.is_pool or min(scope.q_len, scope.kv_len) < grid.start + TILE:
        return None
    if any(x.is_take and x.is_pairwise for expr in (terms.mask, *[terms.modify] * (not gathers)) for x in expr.walk()):
        return None
    queries, keys = (_Layout(grid, brick_of(grid.axes), length) for length in (scope.q_len, scope.kv_len))
    bricked = reordered(problem, {"q": queries.order(masks_padding=False), "kv": keys.order(masks_padding=True)})
    before, after = (typical.scheduled_pairs(x.terms.mask, x.scope, TILE, TILE) for x in (problem, bricked))
    after += _MOVE[problem.target.platform] * scope.batch * scope.heads * (scope.q_len + scope.kv_len) // 2
    return (replace(bricked, address=Contiguous), queries, keys) if after < _WORTH * before else None
