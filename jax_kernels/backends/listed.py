"""A backend that walks a mask's lists of keys for each query, where those cost less than its tiles.

Such a mask is cut in two: the pairs that attend whatever the lists hold go to the tiles, and the others to the lists.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_kernels import limits
from jax_kernels.backends import softmax
from jax_kernels.expr import block_maps
from jax_kernels.expr.nodes import FALSE, KV, TRUE, Expr, H, apply, rewrite
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Lists, Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

# What a CPU pays, in pairs of a masked tile: for a listed pair, and for each head of a query or each key that it moves.
_PAIR, _QUERY_MOVE, _KEY_MOVE = 1.0, 40, 40


class _Choice(NamedTuple):
    take: Expr
    group: int
    is_by_query: bool
    cost: float  # over that of the tiles


@dataclass(frozen=True)
class WithLists:
    """It has a backend's two functions."""

    of_tiles: Any
    of_lists: Any
    is_xla: bool  # the costs are known only beside that backend's tiles; the others' are kept up to their limits

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        (first, part), *others = self._parts(problem, inputs)
        saved: Saved = first.forward(part, inputs)
        for backend, part in others:
            saved = softmax.merged(problem.terms, saved, backend.forward(part, inputs._replace(sinks=None)))
        return saved

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        first, *others = (x.backward(part, inputs, saved, cotangents) for x, part in self._parts(problem, inputs))
        return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), first, *others)  # type: ignore[no-any-return]

    def _parts(self, problem: Problem, inputs: Inputs) -> Iterator[tuple[Any, Problem]]:
        mask, scope = problem.terms.mask, problem.scope
        choices = [_choice(take, scope, inputs.key.shape[1]) for take in _lists_of_queries(mask, scope)]
        best = min(choices, key=lambda choice: choice.cost, default=None)
        if best is None or not ((self.is_xla and best.cost < 1) or _is_too_large(best.take, scope, not self.is_xla)):
            block_maps.check(mask, scope)
            yield self.of_tiles, problem
            return
        always, if_listed = (rewrite(mask, {best.take: value}.get) for value in (FALSE, TRUE))
        only_if_listed = apply("and", if_listed, apply("not", always))
        block_maps.check(only_if_listed, scope)
        yield self.of_lists, replace(_with_mask(problem, only_if_listed), lists=_lists(best, scope))
        if always != FALSE:
            yield from self._parts(_with_mask(problem, always), inputs)


def _with_mask(problem: Problem, mask: Expr) -> Problem:
    return replace(problem, terms=replace(problem.terms, mask=mask))


def _is_too_large(take: Expr, scope: Scope, reads_bits: bool) -> bool:
    """For tiles, which read a map of the blocks, and on an accelerator a bit for each pair."""
    bits = math.prod(scope.groups(take)) * scope.q_len * scope.kv_len
    return bool(max(scope.tables[take.value].size, bits // 8 if reads_bits else 0) > limits.TABLE_BYTES)


def _lists_of_queries(mask: Expr, scope: Scope) -> list[Expr]:
    """The reads of listed blocks that have a row for each query, at the call's own keys, and that only add pairs."""
    under_others = {
        part for node in mask.walk() if node.op not in ("and", "or") for arg in node.args for part in arg.walk()
    }
    return [
        node
        for node in mask.walk()
        if node.is_take and node.value in scope.listed and node not in under_others
        if node.args[-1] == apply("floordiv", KV, scope.listed[node.value].block_size)
        if scope.tables[node.value].shape[-2] >= scope.q_len and scope.listed[node.value].indices.size
        if not any("kv" in index.reads for index in node.args[:-1])
    ]


def _heads_on_a_list(take: Expr, scope: Scope) -> int:
    """How many consecutive ones surely share it."""

    def run(index: Expr) -> int:
        is_grouped = index.op == "floordiv" and index.args[0] == H and index.args[1].op == "int"
        return index.args[1].value if is_grouped else 1 if "h" in index.reads else scope.heads

    return math.gcd(scope.heads, *map(run, take.args[:-1]))


def _choice(take: Expr, scope: Scope, kv_heads: int) -> _Choice:
    """The costs are those of one query in one head, under a uniform choice."""
    indices, block_size = scope.listed[take.value]
    group, count = math.gcd(_heads_on_a_list(take, scope), scope.heads // kv_heads), indices.shape[-1]
    by_query = count * block_size * (_PAIR + _KEY_MOVE / group)
    fetches = min(scope.kv_len / scope.q_len, count * block_size) * _KEY_MOVE / group
    by_block = count * (block_size * _PAIR + _QUERY_MOVE) + fetches
    # With as many queries as keys, a mask is usually causal.
    rows, reach = min(scope.q_len, TILE), scope.kv_len - min(scope.q_len, scope.kv_len) / 2
    stacked = rows * (1 if "h" in take.reads else group)
    tiles = min(reach, rows * count * max(block_size, TILE)) * (1 + _KEY_MOVE / stacked)
    return _Choice(take, group, by_query <= by_block, min(by_query, by_block) / tiles)


def _lists(choice: _Choice, scope: Scope) -> Lists:
    indices, block_size = scope.listed[choice.take.value]
    shape = scope.batch, scope.heads // choice.group, scope.q_len
    b, owner, q = jnp.indices(shape, jnp.int32, sparse=True)
    rows = zip(choice.take.args[:-1], indices.shape, strict=False)
    places = [jnp.clip(scope.at(x, {"b": b, "h": owner * choice.group, "q": q}), 0, size - 1) for x, size in rows]
    blocks = jnp.broadcast_to(jnp.asarray(indices)[tuple(places)], (*shape, indices.shape[-1]))
    return Lists(blocks.reshape(-1, *blocks.shape[2:]), block_size, choice.group, choice.is_by_query)
