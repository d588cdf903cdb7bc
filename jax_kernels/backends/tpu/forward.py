"""The forward kernel: an online softmax over each row's non-empty tiles."""

from __future__ import annotations

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.arrays import Array, ceil_div
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.backends.tpu.launch import Launch
from jax_kernels.backends.tpu.steps import Step, copy_if_split, for_each_step, for_each_strip, nth, started_early
from jax_kernels.backends.tpu.tiling import CELL, filled_width, stored_width
from jax_kernels.records import Inputs

_LOOKAHEAD = 8  # cells


def forward(launch: Launch, given: Inputs) -> list[Array]:
    """(out, row_max, row_sum), with all arrays as `launch` lays them out. Over several chunks `out` may be float32."""
    query, key, value, sinks = given.query, given.key, given.value, given.sinks
    strips = ceil_div(launch.scope.q_len, launch.tiling.row.q_multiple) * launch.tiling.row.q_multiple // CELL
    statistic = jax.ShapeDtypeStruct((len(query), strips, 1, CELL), jnp.float32)
    inputs = {"query": launch.per_query(query, launch.queries), "key": launch.per_key(key, launch.keys)}
    inputs["value"] = launch.per_key(value, launch.values)
    if sinks is not None or launch.is_chunked:
        first = -jnp.inf if sinks is None else jnp.tile(sinks, len(query) // len(sinks))[:, None, None, None]
        state = softmax.begin(launch.terms, jnp.full(statistic.shape, first, statistic.dtype))
        inputs["row_max_before"], inputs["row_sum_before"] = map(launch.per_query, state)
    before, out, others = launch.summed_over_chunks("out", launch.outs, launch.result_dtype(query))
    scratch = {"total": launch.per_strip_scratch(stored_width(launch.outs.width))}
    outputs = out | dict.fromkeys(Running._fields, launch.per_query(statistic)) | others
    widths = filled_width(launch.keys.width) + stored_width(launch.values.width)
    return launch.run(
        _kernel, inputs | before, outputs, scratch, name="bsattn_forward", sums_over_queries=False, summed_widths=widths
    )[:3]


def _kernel(launch: Launch, refs: SimpleNamespace) -> None:
    launch.queries.clean(refs.query, refs.band)
    launch.keys.clean(refs.key, refs.chunk)
    launch.values.clean(refs.value, refs.chunk)
    for_each_strip(launch, partial(_begin_strip, launch, refs))
    copy_if_split(launch, refs, source="partial_before", target="total")
    for_each_step(launch, refs, partial(_accumulate, launch, refs))
    copy_if_split(launch, refs, source="total", target="partial")
    for_each_strip(launch, partial(_finish_strip, launch, refs))


def _begin_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    if hasattr(refs, "row_max_before"):
        state = Running(refs.row_max_before[strip], refs.row_sum_before[strip])
    else:
        state = softmax.begin(launch.terms, jnp.full((1, CELL), -jnp.inf, jnp.float32))
    refs.row_max[strip], refs.row_sum[strip] = state
    if launch.is_chunked and not launch.slots:
        refs.total[strip] = launch.outs.columns(refs.out_before[launch.outs.at(*strip)]) * state.row_sum
    else:
        refs.total[strip] = jnp.zeros(refs.total.shape[2:], jnp.float32)


def _accumulate(launch: Launch, refs: SimpleNamespace, steps: list[Step]) -> None:
    strips = {(step, column): strip for step in steps for column, strip in enumerate(step.strips)}
    running = {at: Running(refs.row_max[strip], refs.row_sum[strip]) for at, strip in strips.items()}
    totals = {at: refs.total[strip] for at, strip in strips.items()}  # [v_width, queries]
    queries = {at: refs.query[launch.queries.at(*strip)] for at, strip in strips.items()}
    keys = cache(lambda step, slots: launch.keys.rows(step.gather(slots, refs.key, launch.keys)))

    @cache
    def values(step: Step, slots: range) -> Array:
        return step.visible_columns(slots, step.gather(slots, refs.value, launch.values), launch.values)

    def multiply(step: Step, slots: range, column: int) -> Array:
        return launch.queries.products(keys(step, slots), queries[step, column])

    at_once = launch.target.chip.mxu_width // CELL  # tiles that fill the matrix unit, and share one rescaling
    parts = [(step, slots, column) for slots in steps[0].slots_by(at_once) for step, column in strips]
    for (step, slots, column), products in started_early(parts, multiply, _LOOKAHEAD // at_once):
        at, leaves = (step, column), [step.leaf(slot, column) for slot in slots]
        logits = [
            softmax.logits(launch.terms, leaves[i], products[nth(i)], step.allowed(slot, column))
            for i, slot in enumerate(slots)
        ]
        running[at], weights, decay = softmax.advance(launch.terms, running[at], jnp.concatenate(logits), axis=0)
        kept = jnp.concatenate(
            [softmax.dropped(launch.terms, leaf, weights[nth(i)])[0] for i, leaf in enumerate(leaves)]
        )
        totals[at] = decay * totals[at] + matmul(values(step, slots), kept.astype(refs.value.dtype), (1, 0))

    for at, strip in strips.items():
        refs.row_max[strip], refs.row_sum[strip] = running[at]
        refs.total[strip] = totals[at]


def _finish_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    out = (refs.total[strip] * softmax.normaliser(refs.row_sum[strip])).astype(refs.out.dtype)
    refs.out[launch.outs.at(*strip)] = launch.outs.columns(out)
