"""The forward kernel: an online softmax over each row's non-empty tiles."""

from __future__ import annotations

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels import softmax
from jax_kernels.predicate import Array
from jax_kernels.softmax import Running, matmul
from jax_kernels.tpu.launch import Launch
from jax_kernels.tpu.steps import Step, for_each_step, for_each_strip, nth, started_early
from jax_kernels.tpu.tiling import CELL

_LOOKAHEAD = 8  # cells


def forward(launch: Launch, query: Array, key: Array, value: Array, sinks: Array | None) -> list[Array]:
    """(out, lse), with all arrays as `launch` lays them out. Over several chunks `out` is float32."""
    width = value.shape[-1]
    out = jax.ShapeDtypeStruct((*query.shape[:3], width), jnp.float32 if launch.is_chunked else query.dtype)
    lse = jax.ShapeDtypeStruct((*query.shape[:2], 1, CELL), jnp.float32)
    inputs = {"query": launch.per_query(query), "key": launch.per_key(key), "value": launch.per_key(value)}
    if sinks is not None or launch.is_chunked:
        first = -jnp.inf if sinks is None else jnp.tile(sinks, launch.scope.batch)[:, None, None, None]
        inputs["lse_before"] = launch.per_query(jnp.full(lse.shape, first, lse.dtype))
    if launch.is_chunked:
        inputs["out_before"] = launch.per_query(jnp.zeros(out.shape, out.dtype))
    scratch = {
        name: launch.per_strip_scratch(height) for name, height in (("row_max", 1), ("row_sum", 1), ("total", width))
    }
    outputs = {"out": launch.per_query(out), "lse": launch.per_query(lse)}
    return launch.run(_kernel, inputs, outputs, scratch, name="bsattn_forward", sums_over_queries=False)


def _kernel(launch: Launch, refs: SimpleNamespace) -> None:
    for_each_strip(launch, partial(_begin_strip, launch, refs))
    for_each_step(launch, refs, partial(_accumulate, launch, refs))
    for_each_strip(launch, partial(_finish_strip, launch, refs))


def _begin_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    lse = refs.lse_before[strip] if hasattr(refs, "lse_before") else jnp.full((1, CELL), -jnp.inf, jnp.float32)
    refs.row_max[strip], refs.row_sum[strip] = softmax.begin(launch.terms, lse)
    if hasattr(refs, "out_before"):
        refs.total[strip] = refs.out_before[strip].T
    else:
        refs.total[strip] = jnp.zeros(refs.total.shape[2:], jnp.float32)


def _accumulate(launch: Launch, refs: SimpleNamespace, steps: list[Step]) -> None:
    strips = {(step, column): strip for step in steps for column, strip in enumerate(step.strips)}
    running = {at: Running(refs.row_max[strip], refs.row_sum[strip]) for at, strip in strips.items()}
    totals = {at: refs.total[strip] for at, strip in strips.items()}  # [v_width, queries]
    queries = {at: refs.query[strip] for at, strip in strips.items()}
    keys, values = (cache(partial(Step.gather, ref=ref)) for ref in (refs.key, refs.value))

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
        totals[at] = decay * totals[at] + matmul(values(step, slots), kept.astype(refs.value.dtype), (0, 0))

    for at, strip in strips.items():
        refs.row_max[strip], refs.row_sum[strip] = running[at]
        refs.total[strip] = totals[at]


def _finish_strip(launch: Launch, refs: SimpleNamespace, strip: Any) -> None:
    factor, refs.lse[strip] = softmax.finish(launch.terms, Running(refs.row_max[strip], refs.row_sum[strip]))
    refs.out[strip] = (refs.total[strip] * factor).astype(refs.out.dtype).T
