"""Attention in plain XLA: an online softmax over each row's steps, and a one-pass backward."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.backends.xla.lists import ListWalk
from jax_kernels.backends.xla.steps import Row, Step, Walk
from jax_kernels.backends.xla.tiles import TileWalk
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

GATHERS = True
_FOLDS = 8
_QUERY_MOVE, _KEY_MOVE = 40, 40  # what a CPU pays, in pairs, to move one head's query, or a key


def decodes(problem: Problem, inputs: Inputs) -> bool:
    return problem.address.is_pool


def list_cost(problem: Problem, inputs: Inputs) -> float:
    lists, scope = problem.lists, problem.scope
    if lists is None or lists.is_map:
        return math.inf
    listed, fetch = lists.blocks.shape[2] * lists.block_size, _KEY_MOVE / lists.group
    by_block = _QUERY_MOVE / lists.block_size + fetch * min(scope.kv_len / scope.q_len / listed, 1)
    stacked = min(scope.q_len, TILE) * (lists.group if lists.blocks.shape[0] == scope.batch else 1)
    return float((1 + (fetch if lists.is_by_query else by_block)) / (1 + _KEY_MOVE / stacked))


def _folded_max(logits: Array, axis: int, keepdims: bool) -> Array:
    """Folds the keys first, since XLA:CPU vectorises a select and not a reduction. A NaN may get lost here,
    and still reaches the result through its own weight."""
    if logits.shape[axis] % _FOLDS == 0:
        logits = functools.reduce(lambda a, b: jnp.where(a > b, a, b), jnp.split(logits, _FOLDS, axis))
    return logits.max(axis, keepdims=keepdims)


def _prepared(problem: Problem, inputs: Inputs) -> tuple[Walk, Array, Array]:
    """With the keys and the values as [all of them, width]."""
    address = problem.address(inputs.key, inputs.pages)
    count = max(
        math.prod(inputs.key.shape[:-1]), 0 if address.is_pool else len(inputs.query) * math.prod(address.shape[1:])
    )
    if count >= 2**31:
        raise ValueError(
            f"the xla backend takes under 2**31 keys in a call, and got {count} in all examples and heads; "
            "pass fewer examples at a time."
        )
    keys, values = (x.reshape(-1, x.shape[-1]) for x in (inputs.key, inputs.value))
    width = max(keys.shape[1], values.shape[1])
    return ListWalk(problem, address, width) if problem.lists else TileWalk(problem, address), keys, values


def forward(problem: Problem, inputs: Inputs) -> Saved:
    walk, keys, values = _prepared(problem, inputs)
    terms, queries = walk.terms, walk.to_rows(inputs.query)

    def one_row(row: Row, results: tuple[Array, ...]) -> tuple[Array, ...]:
        q = row.read(queries)

        def accumulate(step: Step, state: tuple[Running, Array]) -> tuple[Running, Array]:
            running, total = state
            products = row.by_head(matmul(q, step.read(keys), (2, 2), batch=1))
            logits = softmax.logits(terms, step.leaf, products, step.allowed)
            running, weights, decay = softmax.advance(terms, running, logits, -1, _folded_max)
            (weights,) = softmax.dropped(terms, step.leaf, weights)
            update = matmul(row.stacked(weights), step.read_visible(values), (2, 1), batch=1)
            return running, row.stacked(decay) * total + update

        running = Running(*(row.by_head(row.read(x)) for x in results[1:]))
        total = jnp.zeros((*q.shape[:2], values.shape[1]), jnp.float32)
        total = row.read(results[0]) * row.stacked(running.row_sum) if walk.revisits else total
        running, total = row.each_step(accumulate, (running, total))
        return tuple(map(row.write, results, (total * row.stacked(softmax.normaliser(running.row_sum)), *running)))

    sinks = -jnp.inf if inputs.sinks is None else inputs.sinks[:, None]
    begun = softmax.begin(terms, walk.to_rows(jnp.full(inputs.query.shape[:3], sinks, jnp.float32)))
    dtype = jnp.float32 if walk.revisits else problem.result_dtype(queries)
    blank = jnp.zeros((*queries.shape[:-1], values.shape[1]), dtype)
    out, row_max, row_sum = map(walk.from_rows, walk.each_row(one_row, (blank, *begun)))
    return Saved(out, row_max[..., 0], row_sum[..., 0])


def backward(problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
    walk, keys, values = _prepared(problem, inputs)
    terms, known = walk.terms, -cotangents.d_lse
    if walk.revisits:  # then a row does not work d_out · out out anew
        known += (saved.out.astype(jnp.float32) * cotangents.d_out.astype(jnp.float32)).sum(-1)
    queries, outs, d_outs, deltas = map(walk.to_rows, (inputs.query, saved.out, cotangents.d_out, known))
    maxima = walk.to_rows(saved.row_max, np.inf)  # so that a padded query has no weights
    factors = walk.to_rows(softmax.normaliser(saved.row_sum))

    def one_row(row: Row, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        q, do = row.read(queries), row.read(d_outs)
        q_columns, do_columns = q.mT, do.mT  # Eigen is far slower if it must transpose the scores
        row_max, factor, delta = (row.by_head(row.read(x)) for x in (maxima, factors, deltas))
        if not walk.revisits:
            delta += softmax.diagonal(matmul(row.by_head(do), row.by_head(row.read(outs)), (2, 2), batch=1), axis=2)

        def accumulate(step: Step, state: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, d_keys, d_values, d_tables = state
            k, v = step.read_visible(keys), (step.read_visible if walk.revisits else step.read)(values)
            products, d_weights = (row.by_head(matmul(a, b, (2, 2), batch=1)) for a, b in ((q, k), (do, v)))
            tile = softmax.gradients(terms, step.leaf, products, step.allowed, d_weights, row_max, factor, delta)
            weights, d_products = row.stacked(tile.weights), row.stacked(tile.d_scores * terms.scale)
            return (
                dq + matmul(d_products, k, (2, 1), batch=1),
                step.add(d_keys, matmul(q_columns, d_products, (2, 1), batch=1)),
                step.add(d_values, matmul(do_columns, weights, (2, 1), batch=1)),
                [
                    step.add_to_bias(x, bias, tile.d_biases[bias])
                    for x, bias in zip(d_tables, terms.learned, strict=True)
                ],
            )

        dq, *others = row.each_step(
            accumulate, (row.read(grads[0]) if walk.revisits else jnp.zeros_like(q), *grads[1:])
        )
        return row.write(grads[0], dq), *others

    tokens = (len(inputs.query), *problem.address(inputs.key, inputs.pages).shape[1:])
    blank: tuple[Any, ...] = (
        jnp.zeros(queries.shape, jnp.float32 if walk.revisits else problem.result_dtype(queries)),
        *(jnp.zeros((math.prod(tokens), x.shape[1]), jnp.float32) for x in (keys, values)),
        list(map(walk.blank_sums, terms.learned)),
    )
    d_queries, d_keys, d_values, d_tables = walk.each_row(one_row, blank)
    d_key, d_value = (x.reshape(*tokens, -1).astype(problem.result_dtype(keys)) for x in (d_keys, d_values))
    return Gradients(
        walk.from_rows(d_queries), d_key, d_value, operands=tuple(map(walk.gradient, terms.learned, d_tables))
    )
