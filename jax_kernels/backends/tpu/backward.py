"""The backward kernel: dQ, dK and dV in one pass of five products, with dK and dV summed in VMEM."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import matmul
from jax_kernels.backends.tpu.launch import Launch, like
from jax_kernels.backends.tpu.layouts import TokensDown
from jax_kernels.backends.tpu.steps import (
    Step,
    copy_if_split,
    for_each_step,
    for_each_strip,
    nth,
    repeat,
    started_early,
)
from jax_kernels.backends.tpu.tiling import CELL, filled_width, stored_width
from jax_kernels.expr.nodes import TRUE
from jax_kernels.records import Cotangents, Inputs, Saved

_TILES_AT_ONCE = 2  # fills a matrix unit of width 256; wider products schedule badly at odd sizes
_LOOKAHEAD = 2


def backward(launch: Launch, given: Inputs, saved: Saved, cotangents: Cotangents) -> list[Array]:
    """(d_query, d_key, d_value, *the learned biases' sums), as `launch` lays arrays out.

    Over several chunks `d_query` may be float32.
    """
    query, key, value = given.query, given.key, given.value
    of_queries = {"query": launch.queries, "out": launch.outs, "d_out": launch.outs}
    per_query = {"query": query, **saved._asdict(), **cotangents._asdict()}
    inputs = {name: launch.per_query(array, of_queries.get(name)) for name, array in per_query.items()}
    inputs |= {"key": launch.per_key(key, launch.keys), "value": launch.per_key(value, launch.values)}
    before, outputs, others = launch.summed_over_chunks("d_query", launch.queries, launch.result_dtype(query))
    inputs |= before
    scratch = {name: launch.per_strip_scratch(1) for name in ("factor", "delta")}
    scratch["query_sum"] = launch.per_strip_scratch(stored_width(launch.queries.width))
    for name, keys in (("key", launch.keys), ("value", launch.values)):
        gradient = keys.like(
            len(query) // launch.group, launch.result_dtype(key)
        )  # each example's, also of shared keys
        outputs[f"d_{name}"] = launch.per_key(gradient, keys)
        scratch[f"{name}_sum"] = pltpu.VMEM((launch.tiling.chunk_tiles, *keys.tile), jnp.float32)
        if launch.is_chunked:  # it is never read: each launch writes its own chunk
            inputs[f"d_{name}_before"] = launch.in_hbm(jnp.zeros(gradient.shape, gradient.dtype))
    for layout in launch.learned:
        zeros = layout.zeros()
        inputs[f"{layout.sums}_before"], outputs[layout.sums] = layout.block(zeros), layout.block(like(zeros))
        scratch |= layout.scratch(layout.sums)
    width, v_width = launch.keys.width, launch.values.width
    widths = filled_width(width) + filled_width(v_width) + 2 * stored_width(width) + stored_width(v_width)
    return launch.run(
        _kernel, inputs, outputs | others, scratch, name="bsattn_backward", sums_over_queries=True, summed_widths=widths
    )[: len(outputs)]


def _kernel(launch: Launch, refs: SimpleNamespace) -> None:
    stack, step = pl.program_id(1), pl.program_id(2)
    is_first = (stack == 0) & (step == 0)
    is_last = (stack == pl.num_programs(1) - 1) & (step == pl.num_programs(2) - 1)
    pl.when(is_first)(lambda: repeat(launch.tiling.chunk_tiles, partial(_begin_tile, refs)))
    for layout, ref in ((launch.queries, refs.query), (launch.outs, refs.out), (launch.outs, refs.d_out)):
        layout.clean(ref, refs.band)
    launch.keys.clean(refs.key, refs.chunk)
    launch.values.clean(refs.value, refs.chunk)
    for_each_strip(launch, partial(_begin_strip, launch, refs))
    copy_if_split(launch, refs, source="partial_before", target="query_sum")
    for bias in launch.learned:
        bias.resume_sums(refs, launch.point(refs))
    for_each_step(launch, refs, partial(_accumulate, launch, refs))
    for bias in launch.learned:
        bias.store_sums(refs, launch.point(refs))
    copy_if_split(launch, refs, source="query_sum", target="partial")
    for_each_strip(launch, partial(_finish_strip, launch, refs))
    pl.when(is_last)(lambda: repeat(launch.tiling.chunk_tiles, partial(_finish_tile, launch, refs)))


def _begin_tile(refs: SimpleNamespace, tile: Array) -> None:
    for ref in (refs.key_sum, refs.value_sum):
        ref[tile] = jnp.zeros(ref.shape[1:], jnp.float32)


def _begin_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    layout, at = launch.outs, launch.outs.at(*strip)
    if layout.axis == 1 and refs.out.dtype != jnp.float32:
        delta = (refs.out[at].astype(jnp.float32) * refs.d_out[at].astype(jnp.float32)).sum(0, keepdims=True)
    else:  # the matrix unit is idle, and saves a transpose
        delta = softmax.diagonal(layout.products(layout.rows(refs.out[at]), refs.d_out[at]), axis=0)
    refs.delta[strip] = delta - refs.d_lse[strip]
    refs.factor[strip] = softmax.normaliser(refs.row_sum[strip])
    refs.query_sum[strip] = jnp.zeros(refs.query_sum.shape[2:], jnp.float32)


def _accumulate(launch: Launch, refs: SimpleNamespace, steps: list[Step]) -> None:
    def of_rows(ref: Any, layout: TokensDown) -> dict[Step, Array]:
        return {step: layout.joined([ref[layout.at(*strip)] for strip in step.strips]) for step in steps}

    queries, d_out = of_rows(refs.query, launch.queries), of_rows(refs.d_out, launch.outs)
    per_query = refs.row_max, refs.factor, refs.delta
    statistics = {step: [[ref[strip] for ref in per_query] for strip in step.strips] for step in steps}
    # A hidden value must not reach d_scores. To zero it takes transposes, which a narrow matrix unit's schedule has no
    # room for; to select in each cell takes the vector unit, which a wide one has to wait for.
    zeroes_values = launch.target.chip.mxu_width > CELL
    terms = replace(launch.terms, visible=TRUE) if zeroes_values else launch.terms
    d_queries: dict[Step, list[Array]] = {step: [] for step in steps}  # [width, queries]

    def multiply(step: Step, slots: range) -> tuple[Array, Array, Array]:
        keys, values = step.gather(slots, refs.key, launch.keys), step.gather(slots, refs.value, launch.values)
        values = step.visible_rows(slots, values, launch.values) if zeroes_values else launch.values.rows(values)
        products = launch.queries.products(launch.keys.rows(keys), queries[step])
        return keys, products, launch.outs.products(values, d_out[step])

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
        d_values, d_keys = launch.outs.weighted(weights, d_out[step]), launch.queries.weighted(d_scores, queries[step])
        d_queries[step].append(matmul(step.visible_columns(slots, keys, launch.keys), d_scores, (1, 0)))
        for i, slot in enumerate(slots):
            refs.value_sum[step.tiles[slot]] += launch.values.nth(d_values, i)
            refs.key_sum[step.tiles[slot]] += launch.keys.nth(d_keys, i)

    for step in steps:
        d_query = reduce(jnp.add, d_queries[step])
        for column, strip in enumerate(step.strips):
            refs.query_sum[strip] += d_query[:, nth(column)]


def _finish_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    d_query = launch.queries.columns((refs.query_sum[strip] * launch.terms.scale).astype(refs.d_query.dtype))
    at = launch.queries.at(*strip)
    refs.d_query[at] = d_query + refs.d_query_before[at] if launch.is_chunked and not launch.slots else d_query


def _finish_tile(launch: Launch, refs: SimpleNamespace, tile: Array) -> None:
    refs.d_key[launch.keys.at(tile)] = (refs.key_sum[tile] * launch.terms.scale).astype(refs.d_key.dtype)
    refs.d_value[launch.values.at(tile)] = refs.value_sum[tile].astype(refs.d_value.dtype)
