"""Attention in plain XLA: an online softmax over each row's non-empty tiles, and a one-pass backward."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.backends.xla import biases
from jax_kernels.backends.xla.walk import Row, Step, Walk
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

GATHERS = True
_FOLDS = 8


def folded_max(logits: Array, axis: int, keepdims: bool) -> Array:
    """Folds the keys first, since XLA:CPU vectorises a select and not a reduction. A NaN may get lost here,
    and still reaches the result through its own weight."""
    if logits.shape[axis] % _FOLDS == 0:
        logits = functools.reduce(lambda a, b: jnp.where(a > b, a, b), jnp.split(logits, _FOLDS, axis))
    return logits.max(axis, keepdims=keepdims)


def _by_token(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def forward(problem: Problem, inputs: Inputs) -> Saved:
    query, key, value, sinks = inputs.query, inputs.key, inputs.value, inputs.sinks
    walk = Walk(problem, key, inputs.pages)
    terms, size = walk.terms, walk.size
    queries, keys, values = walk.to_rows(query), _by_token(key), _by_token(value)

    def one_row(row: Row, results: tuple[Array, ...]) -> tuple[Array, ...]:
        q = row.read(queries)

        def accumulate(step: Step, state: tuple[Running, Array]) -> tuple[Running, Array]:
            running, total = state
            products = row.by_head(matmul(q, step.read(keys), (2, 2), batch=1))
            logits = softmax.logits(terms, step.leaf, products, step.allowed)
            running, weights, decay = softmax.advance(terms, running, logits, -1, folded_max)
            (weights,) = softmax.dropped(terms, step.leaf, weights)
            update = matmul(row.stacked(weights), step.read_visible(values), (2, 1), batch=1)
            return running, row.stacked(decay) * total + update

        sink = -jnp.inf if sinks is None else sinks[row.heads % len(sinks), None, None]
        running = softmax.begin(terms, jnp.full((size.heads, size.q_tile, 1), sink, jnp.float32))
        total = jnp.zeros((*q.shape[:2], value.shape[3]), jnp.float32)
        running, total = row.each_step(accumulate, (running, total))
        return tuple(map(row.write, results, (total * row.stacked(softmax.normaliser(running.row_sum)), *running)))

    statistic = walk.blank_rows(1, np.dtype(np.float32))
    blank = walk.blank_rows(value.shape[3], query.dtype), statistic, statistic
    out, row_max, row_sum = map(walk.from_rows, walk.each_row(one_row, blank))
    return Saved(out, row_max[..., 0], row_sum[..., 0])


def backward(problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
    query, key, value = inputs.query, inputs.key, inputs.value
    walk = Walk(problem, key)
    terms = walk.terms
    keys, values = _by_token(key), _by_token(value)
    queries, outs, d_outs, d_lses = map(walk.to_rows, (query, saved.out, cotangents.d_out, cotangents.d_lse))
    maxima = walk.to_rows(saved.row_max, np.inf)  # so that a padded query has no weights
    factors = walk.to_rows(softmax.normaliser(saved.row_sum))

    def one_row(row: Row, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        q, do = row.read(queries), row.read(d_outs)
        q_columns, do_columns = q.mT, do.mT  # Eigen is far slower if it must transpose the scores
        own_products = matmul(row.by_head(do), row.by_head(row.read(outs)), (2, 2), batch=1)
        delta = softmax.diagonal(own_products, axis=2) - row.by_head(row.read(d_lses))
        statistics = row.by_head(row.read(maxima)), row.by_head(row.read(factors)), delta

        def accumulate(step: Step, state: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, d_keys, d_values, d_tables = state
            k, v = step.read_visible(keys), step.read(values)
            products, d_weights = (row.by_head(matmul(a, b, (2, 2), batch=1)) for a, b in ((q, k), (do, v)))
            tile = softmax.gradients(terms, step.leaf, products, step.allowed, d_weights, *statistics)
            weights, d_products = row.stacked(tile.weights), row.stacked(tile.d_scores * terms.scale)
            return (
                dq + matmul(d_products, k, (2, 1), batch=1),
                step.add(d_keys, matmul(q_columns, d_products, (2, 1), batch=1)),
                step.add(d_values, matmul(do_columns, weights, (2, 1), batch=1)),
                {bias: biases.add(step, bias, total, tile.d_biases[bias]) for bias, total in d_tables.items()},
            )

        dq, *others = row.each_step(accumulate, (jnp.zeros_like(q), *grads[1:]))
        return row.write(grads[0], dq), *others

    tokens = (len(query), *key.shape[1:3])
    sums = (jnp.zeros((math.prod(tokens), x.shape[3]), jnp.float32) for x in (key, value))
    blank: tuple[Any, ...] = jnp.zeros_like(queries), *sums, {bias: biases.blank(walk, bias) for bias in terms.learned}
    d_queries, d_keys, d_values, d_tables = walk.each_row(one_row, blank)
    return Gradients(
        walk.from_rows(d_queries),
        d_keys.reshape(*tokens, -1).astype(key.dtype),
        d_values.reshape(*tokens, -1).astype(value.dtype),
        operands=tuple(biases.trimmed(walk, bias, d_tables[bias]) for bias in terms.learned),
    )
