"""The backward kernel: dQ, dK and dV in one pass of five products, with dK and dV summed in VMEM."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import matmul
from jax_kernels.backends.tpu.launch import Launch, like
from jax_kernels.backends.tpu.steps import Step, for_each_step, for_each_strip, nth, repeat, started_early
from jax_kernels.backends.tpu.tiling import CELL
from jax_kernels.expr.nodes import TRUE
from jax_kernels.records import Cotangents, Inputs, Saved

_TILES_AT_ONCE = 2  # fills a matrix unit of width 256; wider products schedule badly at odd sizes
_LOOKAHEAD = 2


def backward(launch: Launch, given: Inputs, saved: Saved, cotangents: Cotangents) -> list[Array]:
    """(d_query, d_key, d_value, *the learned biases' sums), as `launch` lays arrays out.

    Over several chunks `d_query` is float32.
    """
    query, key, value = given.query, given.key, given.value
    per_query = {"query": query, **saved._asdict(), **cotangents._asdict()}
    inputs = {name: launch.per_query(array) for name, array in per_query.items()}
    inputs |= {"key": launch.per_key(key), "value": launch.per_key(value)}
    key_heads = len(query) // launch.group  # of all examples, also where they share their keys
    d_key, d_value = (jax.ShapeDtypeStruct((key_heads, *x.shape[1:]), launch.result_dtype(x)) for x in (key, value))
    outputs = {
        "d_query": launch.per_query(like(query, jnp.float32 if launch.is_chunked else launch.result_dtype(query))),
        "d_key": launch.per_key(d_key),
        "d_value": launch.per_key(d_value),
    }
    if launch.is_chunked:
        inputs["d_query_before"] = launch.per_query(jnp.zeros(query.shape, jnp.float32))
        # These two are never read: each launch writes its own chunk.
        for name, array in (("d_key", d_key), ("d_value", d_value)):
            inputs[f"{name}_before"] = launch.in_hbm(jnp.zeros(array.shape, array.dtype))
    scratch = {
        "factor": launch.per_strip_scratch(1),
        "delta": launch.per_strip_scratch(1),
        "query_sum": launch.per_strip_scratch(query.shape[-1]),
        "key_sum": pltpu.VMEM((launch.tiling.chunk_tiles, *key.shape[2:]), jnp.float32),
        "value_sum": pltpu.VMEM((launch.tiling.chunk_tiles, *value.shape[2:]), jnp.float32),
    }
    for layout in launch.learned:
        zeros = layout.zeros()
        inputs[f"{layout.sums}_before"], outputs[layout.sums] = layout.block(zeros), layout.block(like(zeros))
        scratch |= layout.scratch(layout.sums)
    widths = 3 * key.shape[-1] + 2 * value.shape[-1]
    return launch.run(
        _kernel, inputs, outputs, scratch, name="bsattn_backward", sums_over_queries=True, summed_widths=widths
    )


def _kernel(launch: Launch, refs: SimpleNamespace) -> None:
    stack, step = pl.program_id(1), pl.program_id(2)
    is_first = (stack == 0) & (step == 0)
    is_last = (stack == pl.num_programs(1) - 1) & (step == pl.num_programs(2) - 1)
    pl.when(is_first)(lambda: repeat(launch.tiling.chunk_tiles, partial(_begin_tile, refs)))
    for_each_strip(launch, partial(_begin_strip, refs))
    for layout in launch.learned:
        layout.resume_sums(refs, launch.point(refs))
    for_each_step(launch, refs, partial(_accumulate, launch, refs))
    for layout in launch.learned:
        layout.store_sums(refs, launch.point(refs))
    for_each_strip(launch, partial(_finish_strip, launch, refs))
    pl.when(is_last)(lambda: repeat(launch.tiling.chunk_tiles, partial(_finish_tile, launch, refs)))


def _begin_tile(refs: SimpleNamespace, tile: Array) -> None:
    for ref in (refs.key_sum, refs.value_sum):
        ref[tile] = jnp.zeros(ref.shape[1:], jnp.float32)


def _begin_strip(refs: SimpleNamespace, strip: Any) -> None:
    products = matmul(refs.out[strip], refs.d_out[strip], (1, 1))  # the matrix unit is idle, and saves a transpose
    refs.delta[strip] = softmax.diagonal(products, axis=0) - refs.d_lse[strip]
    refs.factor[strip] = softmax.normaliser(refs.row_sum[strip])
    refs.query_sum[strip] = jnp.zeros(refs.query_sum.shape[2:], jnp.float32)


def _accumulate(launch: Launch, refs: SimpleNamespace, steps: list[Step]) -> None:
    queries = {step: jnp.concatenate([refs.query[strip] for strip in step.strips]) for step in steps}
    d_out = {step: jnp.concatenate([refs.d_out[strip] for strip in step.strips]) for step in steps}
    per_query = refs.row_max, refs.factor, refs.delta
    statistics = {step: [[ref[strip] for ref in per_query] for strip in step.strips] for step in steps}
    # A hidden value must not reach d_scores. To zero it takes transposes, which a narrow matrix unit's schedule has no
    # room for; to select in each cell takes the vector unit, which a wide one has to wait for.
    zeroes_values = launch.target.chip.mxu_width > CELL
    terms = replace(launch.terms, visible=TRUE) if zeroes_values else launch.terms
    d_queries: dict[Step, list[Array]] = {step: [] for step in steps}  # [width, queries]

    def multiply(step: Step, slots: range) -> tuple[Array, Array, Array]:
        keys, values = step.gather(slots, refs.key), step.gather(slots, refs.value)
        values = step.visible_rows(slots, values) if zeroes_values else values
        return keys, matmul(keys, queries[step], (1, 1)), matmul(values, d_out[step], (1, 1))

    def differentiate(step: Step, slot: int, column: int, *scores: Array) -> list[Array]:
        products, d_weights = (x[nth(slot % _TILES_AT_ONCE), nth(column)] for x in scores)
        leaf, allowed = step.leaf(slot, column), step.allowed(slot, column)
        cell = softmax.gradients(terms, leaf, products, allowed, d_weights, *statistics[step][column])
        for bias, pairs in cell.d_biases.items():
            launch.biases[bias].add(refs, *step.strips[column], step.tiles[slot], pairs)
        return [x.astype(refs.key.dtype) for x in (cell.weights, cell.d_scores)]

    columns = range(len(steps[0].strips))
    parts = [(step, slots) for step in steps for slots in step.slots_by(_TILES_AT_ONCE)]
    for (step, slots), (keys, *scores) in started_early(parts, multiply, _LOOKAHEAD):
        cells = [[differentiate(step, slot, column, *scores) for column in columns] for slot in slots]
        weights, d_scores = (jnp.block([[both[i] for both in row] for row in cells]) for i in (0, 1))
        d_values, d_keys = matmul(weights, d_out[step], (1, 0)), matmul(d_scores, queries[step], (1, 0))
        d_queries[step].append(matmul(step.visible_columns(slots, keys), d_scores, (1, 0)))
        for i, slot in enumerate(slots):
            refs.value_sum[step.tiles[slot]] += d_values[nth(i)]
            refs.key_sum[step.tiles[slot]] += d_keys[nth(i)]

    for step in steps:
        d_query = reduce(jnp.add, d_queries[step])
        for column, strip in enumerate(step.strips):
            refs.query_sum[strip] += d_query[:, nth(column)]


def _finish_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    d_query = (refs.query_sum[strip] * launch.terms.scale).astype(refs.d_query.dtype).T
    refs.d_query[strip] = d_query + refs.d_query_before[strip] if launch.is_chunked else d_query


def _finish_tile(launch: Launch, refs: SimpleNamespace, tile: Array) -> None:
    refs.d_key[tile] = (refs.key_sum[tile] * launch.terms.scale).astype(refs.d_key.dtype)
    refs.d_value[tile] = refs.value_sum[tile].astype(refs.d_value.dtype)
