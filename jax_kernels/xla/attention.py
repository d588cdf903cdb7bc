"""Sparse attention as plain XLA loops: each step multiplies a row tile with a few gathered key tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_kernels import features, softmax
from jax_kernels.planner import plan
from jax_kernels.predicate import Array, Expr, evaluate
from jax_kernels.problem import Problem
from jax_kernels.scope import ceil_div, pad_to_multiple
from jax_kernels.softmax import matmul

TILE = 128
SLOTS = 4


def _tiles(x: Array) -> Array:
    x = pad_to_multiple(x.astype(jnp.float32), TILE, 2)
    return x.reshape(*x.shape[:2], -1, TILE, *x.shape[3:])


def _untiled(x: Array, like: Array) -> Array:
    return x.reshape(*x.shape[:2], -1, *x.shape[4:])[:, :, : like.shape[2]]


class _Walk:
    def __init__(self, problem: Problem, kv_heads: int) -> None:
        self.scope = scope = problem.scope
        self.group = scope.heads // kv_heads
        self.schedule = plan(problem.terms.mask, scope, problem.target, TILE, TILE)
        self.cut = features.cut(problem.terms.exprs, scope, TILE, TILE)
        self.terms = problem.terms.with_exprs(*self.cut.exprs)
        self.rows = ceil_div(scope.q_len, TILE)

    def each_row(self, visit: Callable[..., Any], state: Any) -> Any:
        def body(i: Array, state: Any) -> Any:
            return visit(
                i // self.rows // self.scope.heads, i // self.rows % self.scope.heads, i % self.rows, state
            )

        return lax.fori_loop(0, self.scope.batch * self.scope.heads * self.rows, body, state)

    def each_step(self, b: Array, h: Array, row: Array, visit: Callable[..., Any], state: Any) -> Any:
        def own(x: Array) -> Array:
            return jnp.asarray(x)[b % x.shape[0], h % x.shape[1]]

        start, count = (own(x)[0, row] for x in (self.schedule.start, self.schedule.count))
        offsets = jnp.arange(TILE, dtype=jnp.int32)
        q = jnp.minimum(row * TILE + offsets, self.scope.q_len - 1)

        def step(i: Array, state: Any) -> Any:
            slots = i * SLOTS + jnp.arange(SLOTS, dtype=jnp.int32)
            tiles = jnp.asarray(self.schedule.tiles)[start + jnp.minimum(slots, count - 1)]
            kv = (tiles[:, None] * TILE + offsets[None]).reshape(-1)
            live = jnp.repeat(slots < count, TILE) & (kv < self.scope.kv_len)

            def leaf(node: Expr, *indices: Array) -> Array:
                if node.is_take:
                    return self.scope.take(node, *indices)
                if node.op == "feature":
                    if node.value.side == "q":
                        return node.value.decode(own(self.cut.q)[node.value.number][q])[:, None]
                    return node.value.decode(own(self.cut.kv)[node.value.number][kv])[None]
                return q[:, None] if node.op == "q" else kv[None]

            return visit(tiles, leaf, evaluate(self.terms.mask, leaf) & live[None], state)

        return lax.fori_loop(0, ceil_div(count, SLOTS), step, state)


def forward(
    problem: Problem, query: Array, key: Array, value: Array, sinks: Array | None
) -> tuple[Array, Array]:
    walk = _Walk(problem, key.shape[1])
    q, k, v = map(_tiles, (query, key, value))

    def row(b: Array, h: Array, r: Array, results: Any) -> Any:
        def step(tiles: Array, leaf: softmax.Leaf, allowed: Array, state: Any) -> Any:
            keys, values = (x[b, h // walk.group, tiles].reshape(-1, x.shape[-1]) for x in (k, v))
            logits = softmax.logits(walk.terms, leaf, matmul(q[b, h, r], keys, (1, 1)), allowed)
            running, weights, decay = softmax.advance(state[0], logits, 1)
            return running, decay * state[1] + matmul(
                *softmax.dropped(walk.terms, leaf, weights), values, (1, 0)
            )

        first = softmax.begin(jnp.full((TILE, 1), -jnp.inf if sinks is None else sinks[h], jnp.float32))
        running, total = walk.each_step(b, h, r, step, (first, jnp.zeros((TILE, v.shape[-1]), jnp.float32)))
        factor, lse = softmax.finish(running)
        return results[0].at[b, h, r].set(total * factor), results[1].at[b, h, r].set(lse[:, 0])

    out, lse = walk.each_row(
        row, (jnp.zeros((*q.shape[:4], v.shape[-1]), jnp.float32), jnp.zeros(q.shape[:4], jnp.float32))
    )
    return _untiled(out, query).astype(query.dtype), _untiled(lse, query)


def backward(
    problem: Problem,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array,
) -> tuple[Array, ...]:
    walk = _Walk(problem, key.shape[1])
    q, k, v, do = map(_tiles, (query, key, value, d_out))
    delta = _tiles((out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1) - d_lse)
    norm = _tiles(softmax.normaliser(pad_to_multiple(lse, TILE, constant_values=-jnp.inf)))

    def row(b: Array, h: Array, r: Array, grads: Any) -> Any:
        def step(tiles: Array, leaf: softmax.Leaf, allowed: Array, state: Any) -> Any:
            where = (b, h // walk.group, tiles)
            keys, values = (x[where].reshape(-1, x.shape[-1]) for x in (k, v))
            products, d_weights = matmul(q[b, h, r], keys, (1, 1)), matmul(do[b, h, r], values, (1, 1))
            stats = (norm[b, h, r][:, None], delta[b, h, r][:, None])
            weights, d_scores = softmax.gradients(walk.terms, leaf, products, allowed, d_weights, *stats)
            return (
                state[0] + matmul(d_scores, keys, (1, 0)),
                state[1].at[where].add(matmul(d_scores, q[b, h, r], (0, 0)).reshape(SLOTS, TILE, -1)),
                state[2].at[where].add(matmul(weights, do[b, h, r], (0, 0)).reshape(SLOTS, TILE, -1)),
            )

        dq, dk, dv = walk.each_step(b, h, r, step, (jnp.zeros(q.shape[3:], jnp.float32), *grads[1:]))
        return grads[0].at[b, h, r].set(dq), dk, dv

    dq, dk, dv = walk.each_row(row, tuple(map(jnp.zeros_like, (q, k, v))))
    grads = (dq * walk.terms.scale, dk * walk.terms.scale, dv)
    return tuple(
        _untiled(grad, x).astype(x.dtype) for grad, x in zip(grads, (query, key, value), strict=True)
    )
