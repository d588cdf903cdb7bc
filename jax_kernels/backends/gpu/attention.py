"""Attention on a GPU, in FlashAttention-2's arrangement, over non-empty tiles alone.

The backward is two kernels, one for each side. That works the scores out twice, but no two programs write
one element, so it needs no atomics and gives the same bits on every run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.addressing import Address
from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.gpu import biases
from jax_kernels.backends.gpu.launch import Span, gathered, read, side_for, vectors, whole, write
from jax_kernels.backends.gpu.walk import Program, Step, Walk
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

GATHERS = False  # it could, but not add up a gradient by any index without atomics


def decodes(problem: Problem, inputs: Inputs) -> bool:
    return problem.address.is_pool and max(inputs.key.size, inputs.value.size) < 2**31  # its offsets are int32


def list_cost(problem: Problem, inputs: Inputs) -> float:
    return float("inf")


def forward(problem: Problem, inputs: Inputs) -> Saved:
    query, key, value = inputs.query, inputs.key, inputs.value
    arrays = {"query": query, "key": key, "value": value} | ({} if inputs.sinks is None else {"sinks": inputs.sinks})
    statistic = jax.ShapeDtypeStruct(query.shape[:3], jnp.float32)
    out = jax.ShapeDtypeStruct((*query.shape[:3], value.shape[3]), problem.result_dtype(query))
    outputs = Saved(out, statistic, statistic)
    address_of = functools.partial(problem.address, key)
    if problem.address.is_pool:
        arrays |= {
            "pages": inputs.pages,
            "key": key.reshape(-1, key.shape[3]),
            "value": value.reshape(-1, value.shape[3]),
        }
        key, value = (
            jax.ShapeDtypeStruct((*address_of(inputs.pages).shape, x.shape[3]), x.dtype) for x in (key, value)
        )
    walk = Walk(problem, "forward", "q", key, value)
    return Saved(
        *walk.run(
            functools.partial(_forward_kernel, address_of), arrays, outputs._asdict(), key.shape[3] + value.shape[3]
        )
    )


def backward(problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
    def like(array: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((problem.scope.batch, *array.shape[1:]), problem.result_dtype(array))

    query, key, value = inputs.query, inputs.key, inputs.value
    arrays = {"query": query, "key": key, "value": value, "d_out": cotangents.d_out, "row_max": saved.row_max}
    d_query, factor, delta = Walk(problem, "d_query", "q", key, value).run(
        _d_query_kernel,
        arrays | {"out": saved.out, "row_sum": saved.row_sum, "d_lse": cotangents.d_lse},
        {"d_query": like(query), "factor": like(saved.row_sum), "delta": like(saved.row_sum)},
        2 * key.shape[3] + value.shape[3],
    )
    d_key, d_value = Walk(problem, "d_key_value", "kv", key, value).run(
        _d_key_value_kernel,
        arrays := arrays | {"factor": factor, "delta": delta},
        {"d_key": like(key), "d_value": like(value)},
        2 * key.shape[3] + 2 * value.shape[3],
    )
    d_tables = tuple(biases.gradient(problem, bias, arrays) for bias in problem.terms.learned)
    return Gradients(d_query, d_key, d_value, operands=d_tables)


def _forward_kernel(address_of: Callable[[Any], Address], program: Program, refs: SimpleNamespace) -> None:
    terms, own = program.terms, (program.example, program.head, program.tokens)
    kv_head = lax.div(program.head, np.int32(program.group))
    query = vectors(refs.query, *own)

    def fetch(tokens: Span) -> list[Array]:
        if not hasattr(refs, "pages"):
            return [vectors(ref, program.example, kv_head, tokens) for ref in (refs.key, refs.value)]
        address = address_of(refs.pages)
        slots = jnp.minimum(tokens.indices(0, 2), address.shape[2] - 1)
        rows = address.rows(program.example * address.shape[1] + kv_head, slots)
        exists = tokens.indices(0, 2) < address.shape[2]
        return [gathered(ref, rows, exists) for ref in (refs.key, refs.value)]

    def accumulate(step: Step, state: tuple[Running, Array]) -> tuple[Running, Array]:
        (running, total), (key, value) = state, fetch(step.tokens)
        logits = softmax.logits(terms, step.leaf, matmul(query, key, (1, 1)), step.allowed)
        running, weights, decay = softmax.advance(terms, running, logits, axis=1)
        (weights,) = softmax.dropped(terms, step.leaf, weights)
        return running, decay * total + matmul(weights.astype(value.dtype), step.visible(terms, value), (1, 0))

    sink = refs.sinks[program.head] if hasattr(refs, "sinks") else -jnp.inf
    running = softmax.begin(terms, jnp.full((program.tokens.size, 1), sink, jnp.float32))
    running, total = program.each_step(program.head, accumulate, (running, _zeros(program, refs.out)))
    _write_vectors(refs.out, total * softmax.normaliser(running.row_sum), *own)
    write(refs.row_max, running.row_max.sum(1), *own)
    write(refs.row_sum, running.row_sum.sum(1), *own)


def _d_query_kernel(program: Program, refs: SimpleNamespace) -> None:
    """It also leaves each query's `factor` and `delta` for the keys' kernel."""
    terms, own = program.terms, (program.example, program.head, program.tokens)
    kv_head = lax.div(program.head, np.int32(program.group))
    query, out, d_out = (vectors(ref, *own) for ref in (refs.query, refs.out, refs.d_out))
    row_max, factor = read(refs.row_max, *own), softmax.normaliser(read(refs.row_sum, *own))
    if out.dtype == jnp.float32:
        delta = softmax.diagonal(matmul(d_out, out, (1, 1)), axis=1).sum(1)
    else:
        delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(1)
    delta -= read(refs.d_lse, *own)
    write(refs.factor, factor, *own)
    write(refs.delta, delta, *own)

    def accumulate(step: Step, total: Array) -> Array:
        key, value = (vectors(ref, program.example, kv_head, step.tokens) for ref in (refs.key, refs.value))
        products, d_weights = matmul(query, key, (1, 1)), matmul(d_out, value, (1, 1))
        d_scores = softmax.gradients(
            terms, step.leaf, products, step.allowed, d_weights, row_max[:, None], factor[:, None], delta[:, None]
        ).d_scores
        return total + matmul(d_scores.astype(key.dtype), step.visible(terms, key), (1, 0))

    total = program.each_step(program.head, accumulate, _zeros(program, refs.d_query))
    _write_vectors(refs.d_query, total * terms.scale, *own)


def _d_key_value_kernel(program: Program, refs: SimpleNamespace) -> None:
    terms, own = program.terms, (program.example, program.head, program.tokens)
    key, value = vectors(refs.key, *own), vectors(refs.value, *own)

    def accumulate(head: Array, step: Step, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        at = (program.example, head, step.tokens)
        query, d_out = vectors(refs.query, *at), vectors(refs.d_out, *at)
        statistics = [read(ref, *at)[None] for ref in (refs.row_max, refs.factor, refs.delta)]
        products, d_weights = matmul(key, query, (1, 1)), matmul(value, d_out, (1, 1))
        weights, d_scores, _ = softmax.gradients(terms, step.leaf, products, step.allowed, d_weights, *statistics)
        return (
            totals[0] + matmul(d_scores.astype(query.dtype), query, (1, 0)),
            totals[1] + matmul(weights.astype(d_out.dtype), d_out, (1, 0)),
        )

    def add_head(member: Any, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        head = program.head * program.group + member
        return program.each_step(head, functools.partial(accumulate, head), totals)

    zeros = _zeros(program, refs.d_key), _zeros(program, refs.d_value)
    d_key, d_value = add_head(0, zeros) if program.group == 1 else lax.fori_loop(0, program.group, add_head, zeros)
    _write_vectors(refs.d_key, d_key * terms.scale, *own)
    _write_vectors(refs.d_value, d_value, *own)


def _zeros(program: Program, ref: Any) -> Array:
    return jnp.zeros((program.tokens.size, side_for(ref.shape[3])), jnp.float32)


def _write_vectors(ref: Any, tile: Array, example: Array, head: Array, tokens: Span) -> None:
    write(ref, tile, example, head, tokens, whole(ref.shape[3]))
