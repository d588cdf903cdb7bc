"""A backend that walks a mask's lists of keys for each query, where those cost less than its tiles.

Such a mask is cut in two: the pairs that attend whatever the lists hold go to the tiles, and the others to the lists.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp

from jax_kernels import limits
from jax_kernels.arrays import Array
from jax_kernels.backends import Backend
from jax_kernels.compose.merge import merged, summed
from jax_kernels.compose.view import View
from jax_kernels.expr import block_maps
from jax_kernels.expr.nodes import FALSE, KV, TRUE, Expr, apply, rewrite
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
class WithLists(Backend):
    of_tiles: Backend
    of_lists: Backend
    is_xla: bool  # the costs are known only beside that backend's tiles; the others' are kept up to their limits

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        if (parts := self._parts(problem, inputs)) is None:
            return self.of_tiles.forward(problem, inputs)
        saved, *others = (backend.forward(part, inputs._replace(sinks=sinks)) for backend, _, part, sinks in parts)
        return merged(problem.terms, saved, *others) if others else saved

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        if (parts := self._parts(problem, inputs)) is None:
            return self.of_tiles.backward(problem, inputs, saved, cotangents)
        found = [(view, backend.backward(part, inputs, saved, cotangents)) for backend, view, part, _ in parts]
        return summed(*(own._replace(operands=view.joined(own.operands)) for view, own in found))  # type: ignore[no-any-return]

    def _parts(self, problem: Problem, inputs: Inputs) -> list[tuple[Backend, View, Problem, Array | None]] | None:
        """Each with its sinks. None if all goes by tiles."""
        mask, scope, kv_heads = problem.terms.mask, problem.scope, problem.address(inputs.key, inputs.pages).shape[1]
        choices = [_choice(take, scope, kv_heads) for take in _lists_of_queries(mask, scope)]
        best = min(choices, key=lambda choice: choice.cost, default=None)
        if best is None or not ((self.is_xla and best.cost < 1) or _is_too_large(best.take, scope, not self.is_xla)):
            block_maps.check(mask, scope)
            return None
        always, if_listed = (rewrite(mask, {best.take: value}.get) for value in (FALSE, TRUE))
        only_if_listed = apply("and", if_listed, apply("not", always))
        block_maps.check(only_if_listed, scope)
        listed, rest = (View(problem, {}, part, is_partial=always != FALSE) for part in (only_if_listed, always))
        first = self.of_lists, listed, replace(listed.at({}), lists=_lists(best, scope)), inputs.sinks
        return [first] if always == FALSE else [first, (self, rest, rest.at({}), None)]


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


def _choice(take: Expr, scope: Scope, kv_heads: int) -> _Choice:
    """The costs are those of one query in one head, under a uniform choice."""
    indices, block_size = scope.listed[take.value]
    group, count = math.gcd(scope.heads_alike(*take.args[:-1]), scope.heads // kv_heads), indices.shape[-1]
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
