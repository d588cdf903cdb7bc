"""The loops over a schedule: a program for each run of one side's tokens, stepping through its non-empty tiles.

Scores are [own tokens, a step's tokens], whichever side is the program's own.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jax_kernels.arrays import Array, ceil_div, namespace
from jax_kernels.backends.gpu import gathers, tiling
from jax_kernels.backends.gpu.launch import Span, launch, nth, read
from jax_kernels.backends.softmax import Leaf
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr import features
from jax_kernels.expr.nodes import KV, TRUE, Expr, Q, apply, evaluate, rewrite
from jax_kernels.plan import hidden, typical
from jax_kernels.plan.planner import Schedule, plan
from jax_kernels.problem import Problem, Terms

State = TypeVar("State")


class Step(NamedTuple):
    tokens: Span
    leaf: Leaf
    allowed: Array | None  # None in a full tile

    def visible(self, terms: Terms, tile: Array) -> Array:
        """The step's keys or values, with zeros for those that no query attends to."""
        if self.allowed is None or terms.visible == TRUE:
            return tile
        return jnp.where(evaluate(terms.visible, functools.partial(self.leaf, as_column=True)), tile, 0)


def _without_booleans(expr: Expr) -> Expr:
    """Pallas 0.7 lowers no boolean constant to Triton. A bare `TRUE` is never worked out."""
    if expr == TRUE:
        return expr
    return rewrite(expr, lambda node: apply("ne", int(node.value), 0) if node.op == "bool" else None)


class Walk:
    """One kernel's plan. Its programs own tokens of `side`, "q" or "kv"."""

    def __init__(self, problem: Problem, kernel: str, side: str, key: Array, value: Array) -> None:
        self.scope = scope = problem.scope
        self.side, self.other = side, "kv" if side == "q" else "q"
        self.group = scope.heads // key.shape[1]
        self._name, self._target = f"bsattn_{kernel}", problem.target
        self.tile = tiling.tile_sides(problem.terms.mask, scope)
        mask, *others = hidden.with_visible(problem, self.tile["kv"]).terms.exprs
        self.pairs = typical.scheduled_pairs(mask, scope, self.tile["q"], self.tile["kv"])
        inner_mask = gathers.flatten(gathers.within_tiles(mask, scope, self.tile), scope)
        cut = features.cut([inner_mask, *others], scope, self.tile["q"], self.tile["kv"])
        self.terms = problem.terms.with_exprs(*map(_without_booleans, cut.exprs))
        self.size = tiling.choose(kernel, key, value, self.tile[side], self.tile[self.other], cut.exprs)
        self._programs = ceil_div(scope.length(side), self.size.own)

        schedule = self._plan(mask)
        start, full, count = (x[:, :, 0] for x in (schedule.start, schedule.full, schedule.count))
        self.is_ragged = scope.length(self.other) % self.tile[self.other] != 0
        self.has_full = scope.length(self.other) >= self.tile[self.other]
        self.has_partial = self.is_ragged or inner_mask != TRUE
        if not self.has_partial:
            full = count
        self._lists = {
            "tiles": schedule.tiles,
            "lists": namespace(count).stack([start, start + full, start + count], -1),
        }
        read_by_pair = [bias.table for bias in self.terms.biases if not bias.kind.side]
        self.tables = {  # what `Stretch` reads
            **{f"{side}_features": table for side, table in (("q", cut.q), ("kv", cut.kv)) if table is not None},
            **{f"table{n.value}": scope.tables[n.value].reshape(-1) for n in self.terms.mask.walk() if n.is_take},
            **{f"table{number}": scope.tables[number] for number in read_by_pair},
        }
        if isinstance(count, np.ndarray):
            self.has_full, self.has_partial = bool(full.any()), bool((count > full).any())
            # The longest lists start first, so that the GPU does not end up waiting for one of them.
            work = count.sum((0, 1)).repeat(self.tile[side] // self.size.own)[: self._programs]
            self._lists["order"] = np.argsort(-work, kind="stable").astype(np.int32)

    def _plan(self, mask: Expr) -> Schedule:
        scope = self.scope
        if self.side == "kv":  # a column's list is a row's list in the transposed mask
            mask = rewrite(mask, {Q: KV, KV: Q}.get)
            scope = dataclasses.replace(scope, q_len=scope.kv_len, kv_len=scope.q_len)
        return plan(mask, scope, self._target, self.tile[self.side], self.tile[self.other])

    def run(
        self,
        kernel: Callable[[Program, SimpleNamespace], None],
        inputs: Mapping[str, Array],
        outputs: Mapping[str, jax.ShapeDtypeStruct],
        summed_widths: int,
    ) -> list[Array]:
        """`summed_widths` is that of all the products that the kernel takes for a pair."""
        heads = self.scope.heads if self.side == "q" else self.scope.heads // self.group
        return launch(
            lambda refs: kernel(Program(self, refs), refs),
            {**inputs, **self._lists, **self.tables},
            outputs,
            name=self._name,
            grid=(self._programs, heads, self.scope.batch),
            resources=self.size.resources,
            target=self._target,
            flops=2 * self.pairs * summed_widths,
            transcendentals=self.pairs,
        )


class Stretch:
    """One run of an example's tokens, on the walk's own side, and their steps against the other side's."""

    def __init__(self, walk: Walk, refs: SimpleNamespace, example: Array, tokens: Span) -> None:
        self._walk, self._refs, self.example, self.tokens = walk, refs, example, tokens

    def _full_step(self, head: Array, number: Array) -> Step:
        size = self._walk.size.step
        tokens = Span(number * size, size, may_overhang=False)  # a ragged tile is never full
        return Step(tokens, functools.partial(self._leaf, head, tokens), None)

    def partial_step(self, head: Array, number: Array) -> Step:
        walk = self._walk
        tokens = Span(number * walk.size.step, walk.size.step, walk.is_ragged)
        leaf = functools.partial(self._leaf, head, tokens)
        allowed = None if walk.terms.mask == TRUE else evaluate(walk.terms.mask, leaf)
        if walk.is_ragged:
            exists = tokens.indices(1, 2) < walk.scope.length(walk.other)
            allowed = exists if allowed is None else exists & allowed
        return Step(tokens, leaf, allowed)

    def _leaf(self, head: Array, step_tokens: Span, node: Expr, *indices: Array, as_column: bool = False) -> Array:
        if node.is_take:
            return getattr(self._refs, f"table{node.value}")[indices]
        if isinstance(node.value, Bias):
            return self._bias(head, step_tokens, node.value)
        side = node.value.side if node.op == "feature" else node.op
        axis, tokens = (0, self.tokens) if side == self._walk.side else (1, step_tokens)
        if node.op != "feature":
            return tokens.indices(axis, 2)
        table = getattr(self._refs, f"{side}_features")  # padded to whole tiles
        words = read(table, *self._owners(table, head), node.value.number, tokens._replace(may_overhang=False))
        return jnp.expand_dims(node.value.decode(words), 1 if as_column else 1 - axis)

    def _bias(self, head: Array, step_tokens: Span, bias: Bias) -> Array:
        table, walk = getattr(self._refs, f"table{bias.table}"), self._walk
        tokens = {walk.side: self.tokens, walk.other: step_tokens}
        if bias.kind.axes == 2:  # a block, which loads faster than its elements
            tile = read(table, *self._owners(table, head), tokens["q"], tokens["kv"])
            return tile if walk.side == "q" else tile.T
        q, kv = (tokens[side].indices(int(side == walk.other), 2) for side in ("q", "kv"))
        column = bias.kind.place(q, kv, walk.scope.kv_len)[1]
        return table[(*self._owners(table, head), jnp.clip(column, 0, table.shape[2] - 1))]

    def _owners(self, table: Any, head: Array) -> tuple[Any, Any]:
        """The first two indices of a table of [B or 1, H or 1, ...]."""
        return self.example if table.shape[0] > 1 else 0, head if table.shape[1] > 1 else 0


class Program(Stretch):
    """Owns `tokens` of one head of one example: a query head if they are queries, else a key head."""

    def __init__(self, walk: Walk, refs: SimpleNamespace) -> None:
        self.terms, self.group = walk.terms, walk.group
        number, self.head, example = (pl.program_id(axis) for axis in range(3))
        if hasattr(refs, "order"):
            number = refs.order[number]
        super().__init__(walk, refs, example, nth(number, walk.size.own, walk.scope.length(walk.side)))
        self._row = lax.div(number, np.int32(walk.tile[walk.side] // walk.size.own))

    def each_step(self, head: Array, visit: Callable[[Step, State], State], state: State) -> State:
        """Visits the tiles of one query head. Two loops, since Triton pipelines no load around a branch."""
        lists = self._refs.lists
        first, middle, stop = (lists[(*self._owners(lists, head), self._row, n)] for n in range(3))
        if self._walk.has_full:
            state = self._loop(first, middle, functools.partial(self._full_step, head), visit, state)
        if self._walk.has_partial:
            state = self._loop(middle, stop, functools.partial(self.partial_step, head), visit, state)
        return state

    def _loop(
        self, first: Array, stop: Array, step_at: Callable[[Array], Step], visit: Callable[..., State], state: State
    ) -> State:
        walk, tiles = self._walk, self._refs.tiles
        cuts = np.int32(walk.tile[walk.other] // walk.size.step)

        def number_of(index: Array) -> Array:
            slot = jnp.minimum(lax.div(index, cuts), tiles.shape[0] - 1)
            return tiles[slot] * cuts + lax.rem(index, cuts)

        # The list is read a step ahead. Else Triton would spend half of the pipeline's stages on that read.
        def body(index: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
            return number_of(index + 1), visit(step_at(carry[0]), carry[1])

        return lax.fori_loop(first * cuts, stop * cuts, body, (number_of(first * cuts), state))[1]
