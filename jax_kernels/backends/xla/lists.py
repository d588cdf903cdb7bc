"""Attention to the keys that each query lists, in plain XLA. A step gathers its queries and keys, and scatters back."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.backends.xla.attention import folded_max
from jax_kernels.biases import sums
from jax_kernels.expr.nodes import Expr, evaluate
from jax_kernels.plan.lists import ByBlock, ByQuery
from jax_kernels.problem import Bias, Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

GATHERS = True


class _Call:
    """Arrays of the queries' side are held as [owners * q_len, group, width], and of the keys' as [all, width]."""

    def __init__(self, problem: Problem, key: Array, value: Array) -> None:
        assert problem.lists is not None
        self.scope, self.platform, lists = problem.scope, problem.target.platform, problem.lists
        self.terms = replace(problem.terms, in_base_2=problem.terms.scales_first)  # as in the tiles' walk
        self.group, self.kv_heads, self.key_count = lists.group, key.shape[1], math.prod(key.shape[:3])
        if max(lists.blocks.size, self.scope.batch * self.kv_heads * self.scope.kv_len) >= 2**31:
            raise ValueError("a call's lists and its keys must each number under 2**31; pass fewer examples at a time.")
        width = max(key.shape[3], value.shape[3])
        kind = ByQuery if lists.is_by_query else ByBlock
        self.schedule = kind(lists.blocks, lists.block_size, self.scope.kv_len, self.group, width)

    def to_rows(self, x: Array) -> Array:
        x = x.reshape(-1, self.group, self.scope.q_len, math.prod(x.shape[3:]))
        return x.swapaxes(1, 2).reshape(-1, self.group, x.shape[3])

    def from_rows(self, x: Array) -> Array:
        x = x.reshape(-1, self.scope.q_len, *x.shape[1:]).swapaxes(1, 2)
        return x.reshape(self.scope.batch, self.scope.heads, self.scope.q_len, -1)


class _Step:
    """Its pairs are [cells, queries, group, keys]."""

    def __init__(self, call: _Call, number: Array) -> None:
        self._call, scope, cells = call, call.scope, call.schedule.at(number)
        first = cells.owner * call.group  # of its heads, counted on through the examples
        self._positions = {
            "b": (first // scope.heads)[:, None, None, None],
            "h": (first % scope.heads)[:, None, None, None] + np.arange(call.group, dtype=np.int32)[:, None],
            "q": cells.q[:, :, None, None],
            "kv": cells.kv[:, None, None],
        }
        exists = cells.has_query[:, :, None, None] & cells.has_key[:, None, None]
        self.allowed = exists & evaluate(call.terms.mask, self.leaf)
        self._rows, self._has_query = cells.owner[:, None] * scope.q_len + cells.q, cells.has_query
        self._keys = (first // (scope.heads // call.kv_heads))[:, None] * scope.kv_len + cells.kv

    def leaf(self, node: Expr, *indices: Array) -> Array:
        if isinstance(node.value, Bias):
            return self._call.scope.take(Expr("take", value=node.value.table), *self._indices(node.value))
        return self._call.scope.take(node, *indices) if node.is_take else self._positions[node.op]

    def rows(self, array: Array) -> Array:
        return array.at[self._rows].get(mode="promise_in_bounds", wrap_negative_indices=False).astype(jnp.float32)

    def of_rows(self, array: Array) -> Any:
        """Where to set or add, with `mode="drop"`."""
        return array.at[jnp.where(self._has_query, self._rows, len(array))]

    def keys(self, array: Array) -> Array:
        """With zeros for those that none of the cell's queries attends to, which may hold anything."""
        found = array.at[self._keys % self._call.key_count].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(self.allowed.any((1, 2))[..., None], found.astype(jnp.float32), 0.0)

    def add_to_keys(self, total: Array, rows: Array, pairs: Array) -> Array:
        update = matmul(_stacked(pairs), _stacked(rows), (1, 1), batch=1)
        return total.at[self._keys].add(update, mode="promise_in_bounds", wrap_negative_indices=False)

    def add_to_bias(self, total: Array, bias: Bias, pairs: Array) -> Array:
        given = zip(self._indices(bias), total.shape, strict=True)
        indices = tuple(jnp.broadcast_to(jnp.clip(index, 0, size - 1), pairs.shape) for index, size in given)
        if self._call.platform == "cuda":
            return total + sums.by_index(total.shape, indices, pairs)
        return total.at[indices].add(pairs)

    def _indices(self, bias: Bias) -> tuple[Array, ...]:
        if bias.kind == "any":
            return tuple(evaluate(index, self.leaf) for index in self._call.terms.biases[bias].args)
        b, h, q, kv = self._positions.values()
        sides = {"q": (q,), "kv": (kv,), "pair": (q, kv), "distance": (q - kv + (self._call.scope.kv_len - 1),)}
        return b, h, *sides[bias.kind]


def _stacked(x: Array) -> Array:
    return x.reshape(len(x), -1, x.shape[3])


def _product(left: Array, keys: Array, axis: int) -> Array:
    """Of [cells, queries, group, n] and [cells, keys, width], over that axis of the keys."""
    return matmul(_stacked(left), keys, (2, axis), batch=1).reshape(*left.shape[:3], -1)


def forward(problem: Problem, inputs: Inputs) -> Saved:
    call = _Call(problem, inputs.key, inputs.value)
    terms, queries = call.terms, call.to_rows(inputs.query)
    keys, values = (x.reshape(-1, x.shape[3]) for x in (inputs.key, inputs.value))

    def accumulate(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        step = _Step(call, number)
        total, *statistics = map(step.rows, state)
        logits = softmax.logits(terms, step.leaf, _product(step.rows(queries), step.keys(keys), 2), step.allowed)
        running, weights, decay = softmax.advance(terms, Running(*statistics), logits, -1, folded_max)
        (weights,) = softmax.dropped(terms, step.leaf, weights)
        total = decay * total + _product(weights, step.keys(values), 1)
        return tuple(step.of_rows(old).set(new, mode="drop") for old, new in zip(state, (total, *running), strict=True))

    sinks = -jnp.inf if inputs.sinks is None else inputs.sinks[:, None]
    running = softmax.begin(terms, call.to_rows(jnp.full(inputs.query.shape[:3], sinks, jnp.float32)))
    blank = jnp.zeros((*queries.shape[:2], values.shape[1]), jnp.float32), *running
    total, row_max, row_sum = lax.fori_loop(np.int32(0), jnp.int32(call.schedule.steps), accumulate, blank)
    out = (total * softmax.normaliser(row_sum)).astype(inputs.query.dtype)
    return Saved(call.from_rows(out), call.from_rows(row_max)[..., 0], call.from_rows(row_sum)[..., 0])


def backward(problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
    call = _Call(problem, inputs.key, inputs.value)
    terms, queries, d_outs = call.terms, call.to_rows(inputs.query), call.to_rows(cotangents.d_out)
    keys, values = (x.reshape(-1, x.shape[3]) for x in (inputs.key, inputs.value))
    delta = (saved.out.astype(jnp.float32) * cotangents.d_out.astype(jnp.float32)).sum(-1) - cotangents.d_lse
    statistics = [call.to_rows(x) for x in (saved.row_max, softmax.normaliser(saved.row_sum), delta)]

    def accumulate(number: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, (d_queries, d_keys, d_values, d_tables) = _Step(call, number), state
        q, do, k = step.rows(queries), step.rows(d_outs), step.keys(keys)
        products, d_weights = _product(q, k, 2), _product(do, step.keys(values), 2)
        tile = softmax.gradients(terms, step.leaf, products, step.allowed, d_weights, *map(step.rows, statistics))
        d_products = tile.d_scores * terms.scale
        return (
            step.of_rows(d_queries).add(_product(d_products, k, 1), mode="drop"),
            step.add_to_keys(d_keys, q, d_products),
            step.add_to_keys(d_values, do, tile.weights),
            [step.add_to_bias(x, bias, tile.d_biases[bias]) for x, bias in zip(d_tables, terms.learned, strict=True)],
        )

    tokens = (call.scope.batch, *inputs.key.shape[1:3])
    blank = (
        jnp.zeros(queries.shape, jnp.float32),
        *(jnp.zeros((math.prod(tokens), x.shape[1]), jnp.float32) for x in (keys, values)),
        [jnp.zeros(call.scope.tables[bias.table].shape, jnp.float32) for bias in terms.learned],
    )
    d_queries, d_keys, d_values, d_tables = lax.fori_loop(
        np.int32(0), jnp.int32(call.schedule.steps), accumulate, blank
    )
    return Gradients(
        call.from_rows(d_queries.astype(queries.dtype)),
        d_keys.reshape(*tokens, -1).astype(keys.dtype),
        d_values.reshape(*tokens, -1).astype(values.dtype),
        operands=tuple(d_tables),
    )
