"""The forward kernel: an online softmax over each row's non-empty tiles."""

from __future__ import annotations

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.backends.tpu.launch import Launch
from jax_kernels.backends.tpu.steps import Step, for_each_step, for_each_strip, nth, started_early
from jax_kernels.backends.tpu.tiling import CELL
from jax_kernels.records import Inputs

_LOOKAHEAD = 8  # cells


def forward(launch: Launch, given: Inputs) -> list[Array]:
    """(out, row_max, row_sum), with all arrays as `launch` lays them out. Over several chunks `out` is float32."""
    query, key, value, sinks = given.query, given.key, given.value, given.sinks
    width = value.shape[-1]
    out = jax.ShapeDtypeStruct(
        (*query.shape[:3], width), jnp.float32 if launch.is_chunked else launch.result_dtype(query)
    )
    statistic = jax.ShapeDtypeStruct((*query.shape[:2], 1, CELL), jnp.float32)
    inputs = {"query": launch.per_query(query), "key": launch.per_key(key), "value": launch.per_key(value)}
    if sinks is not None or launch.is_chunked:
        first = -jnp.inf if sinks is None else jnp.tile(sinks, launch.scope.batch)[:, None, None, None]
        state = softmax.begin(launch.terms, jnp.full(statistic.shape, first, statistic.dtype))
        inputs["row_max_before"], inputs["row_sum_before"] = map(launch.per_query, state)
    if launch.is_chunked:
        inputs["out_before"] = launch.per_query(jnp.zeros(out.shape, out.dtype))
    scratch = {"total": launch.per_strip_scratch(width)}
    outputs = {"out": launch.per_query(out)} | dict.fromkeys(Running._fields, launch.per_query(statistic))
    widths = key.shape[-1] + width
    return launch.run(
        _kernel, inputs, outputs, scratch, name="bsattn_forward", sums_over_queries=False, summed_widths=widths
    )


def _kernel(launch: Launch, refs: SimpleNamespace) -> None:
    for_each_strip(launch, partial(_begin_strip, launch, refs))
    for_each_step(launch, refs, partial(_accumulate, launch, refs))
    for_each_strip(launch, partial(_finish_strip, refs))


def _begin_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    if hasattr(refs, "row_max_before"):
        state = Running(refs.row_max_before[strip], refs.row_sum_before[strip])
    else:
        state = softmax.begin(launch.terms, jnp.full((1, CELL), -jnp.inf, jnp.float32))
    refs.row_max[strip], refs.row_sum[strip] = state
    if hasattr(refs, "out_before"):
        refs.total[strip] = refs.out_before[strip].T * state.row_sum
    else:
        refs.total[strip] = jnp.zeros(refs.total.shape[2:], jnp.float32)


def _accumulate(launch: Launch, refs: SimpleNamespace, steps: list[Step]) -> None:
    strips = {(step, column): strip for step in steps for column, strip in enumerate(step.strips)}
    running = {at: Running(refs.row_max[strip], refs.row_sum[strip]) for at, strip in strips.items()}
    totals = {at: refs.total[strip] for at, strip in strips.items()}  # [v_width, queries]
    queries = {at: refs.query[strip] for at, strip in strips.items()}
    keys = cache(partial(Step.gather, ref=refs.key))
    values = cache(lambda step, slots: step.visible_columns(slots, step.gather(slots, refs.value)))

    def multiply(step: Step, slots: range, column: int) -> Array:
        return matmul(keys(step, slots), queries[step, column], (1, 1))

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


def _finish_strip(refs: SimpleNamespace, strip: Any) -> None:
    refs.out[strip] = (refs.total[strip] * softmax.normaliser(refs.row_sum[strip])).astype(refs.out.dtype).T
