"""The backward kernel: dQ, dK and dV in one pass of five products, with a chunk's dK and dV summed in VMEM."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels import softmax
from jax_kernels.predicate import Array
from jax_kernels.softmax import matmul
from jax_kernels.tpu.launch import Block, Launch, like
from jax_kernels.tpu.steps import Step, for_each_step, for_each_strip, repeat
from jax_kernels.tpu.tiling import CELL


def backward(
    launch: Launch, query: Array, key: Array, value: Array, out: Array, lse: Array, d_out: Array, d_lse: Array
) -> list[Array]:
    """(d_query, d_key, d_value), as `launch` lays arrays out. Over several chunks `d_query` is float32."""
    per_query = {"query": query, "out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
    inputs = {name: launch.per_query(array) for name, array in per_query.items()}
    inputs |= {"key": launch.per_key(key), "value": launch.per_key(value)}
    outputs = {
        "d_query": launch.per_query(like(query, jnp.float32 if launch.is_chunked else None)),
        "d_key": launch.per_key(like(key)),
        "d_value": launch.per_key(like(value)),
    }
    if launch.is_chunked:
        inputs["d_query_before"] = launch.per_query(jnp.zeros(query.shape, jnp.float32))
        for name, array in (
            ("d_key", key),
            ("d_value", value),
        ):  # never read: each launch writes its own chunk
            inputs[f"{name}_before"] = Block(jnp.zeros_like(array), pl.BlockSpec(memory_space=pl.ANY))
    scratch = {
        "norm": launch.per_strip_scratch(1),
        "delta": launch.per_strip_scratch(1),
        "query_sum": launch.per_strip_scratch(query.shape[-1]),
        "key_sum": pltpu.VMEM((launch.tiling.chunk_tiles, *key.shape[2:]), jnp.float32),
        "value_sum": pltpu.VMEM((launch.tiling.chunk_tiles, *value.shape[2:]), jnp.float32),
    }
    return launch.run(_kernel, inputs, outputs, scratch, name="bsattn_backward", sums_over_queries=True)


def _kernel(launch: Launch, refs: SimpleNamespace) -> None:
    stack, step = pl.program_id(1), pl.program_id(2)
    is_first = (stack == 0) & (step == 0)
    is_last = (stack == pl.num_programs(1) - 1) & (step == pl.num_programs(2) - 1)
    pl.when(is_first)(lambda: repeat(launch.tiling.chunk_tiles, partial(_begin_tile, refs)))
    for_each_strip(launch, partial(_begin_strip, refs))
    for_each_step(launch, refs, partial(_accumulate, launch, refs))
    for_each_strip(launch, partial(_finish_strip, launch, refs))
    pl.when(is_last)(lambda: repeat(launch.tiling.chunk_tiles, partial(_finish_tile, launch, refs)))


def _begin_tile(refs: SimpleNamespace, tile: Array) -> None:
    for ref in (refs.key_sum, refs.value_sum):
        ref[tile] = jnp.zeros(ref.shape[1:], jnp.float32)


def _begin_strip(refs: SimpleNamespace, strip: Any) -> None:
    products = refs.out[strip].astype(jnp.float32) * refs.d_out[strip].astype(jnp.float32)
    refs.delta[strip] = products.T.sum(0, keepdims=True) - refs.d_lse[strip]
    refs.norm[strip] = softmax.normaliser(refs.lse[strip])
    refs.query_sum[strip] = jnp.zeros(refs.query_sum.shape[2:], jnp.float32)


def _accumulate(launch: Launch, refs: SimpleNamespace, step: Step) -> None:
    keys, values = (jnp.concatenate([ref[tile] for tile in step.tiles]) for ref in (refs.key, refs.value))
    queries, d_out = (
        jnp.concatenate([ref[strip] for strip in step.strips]) for ref in (refs.query, refs.d_out)
    )
    products, d_weights = matmul(keys, queries, (1, 1)), matmul(values, d_out, (1, 1))  # [keys, queries]
    statistics = [(refs.norm[strip], refs.delta[strip]) for strip in step.strips]

    def cell(slot: int, column: int) -> list[Array]:
        where = (_nth(slot), _nth(column))
        leaf, allowed = step.leaf(slot, column), step.allowed(slot, column)
        both = softmax.gradients(
            launch.terms, leaf, products[where], allowed, d_weights[where], *statistics[column]
        )
        return [x.astype(keys.dtype) for x in both]

    cells = [[cell(slot, column) for column in range(len(step.strips))] for slot in range(len(step.tiles))]
    weights, d_scores = (jnp.block([[both[i] for both in row] for row in cells]) for i in (0, 1))
    d_values, d_keys = matmul(weights, d_out, (1, 0)), matmul(d_scores, queries, (1, 0))
    d_queries = matmul(keys, d_scores, (0, 0))  # [width, queries]

    for column, strip in enumerate(step.strips):
        refs.query_sum[strip] += d_queries[:, _nth(column)]
    for slot, tile in enumerate(step.tiles):
        refs.value_sum[tile] += d_values[_nth(slot)]
        refs.key_sum[tile] += d_keys[_nth(slot)]


def _nth(cell: int) -> slice:
    return slice(cell * CELL, (cell + 1) * CELL)


def _finish_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    d_query = (refs.query_sum[strip] * launch.terms.scale).astype(refs.d_query.dtype).T
    refs.d_query[strip] = d_query + refs.d_query_before[strip] if launch.is_chunked else d_query


def _finish_tile(launch: Launch, refs: SimpleNamespace, tile: Array) -> None:
    refs.d_key[tile] = (refs.key_sum[tile] * launch.terms.scale).astype(refs.d_key.dtype)
    refs.d_value[tile] = refs.value_sum[tile].astype(refs.d_value.dtype)
