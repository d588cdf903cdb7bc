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
from jax_kernels.tpu.steps import Step, for_each_step, for_each_strip
from jax_kernels.tpu.tiling import CELL

# The compiler keeps matrix products in program order. Issuing a cell's scores this many cells before its
# softmax keeps the matrix units busy meanwhile.
_LOOKAHEAD = 8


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
        name: launch.per_strip_scratch(height)
        for name, height in (("row_max", 1), ("row_sum", 1), ("total", width))
    }
    outputs = {"out": launch.per_query(out), "lse": launch.per_query(lse)}
    return launch.run(_kernel, inputs, outputs, scratch, name="bsattn_forward", sums_over_queries=False)


def _kernel(launch: Launch, refs: SimpleNamespace) -> None:
    for_each_strip(launch, partial(_begin_strip, refs))
    for_each_step(launch, refs, partial(_accumulate, launch, refs))
    for_each_strip(launch, partial(_finish_strip, refs))


def _begin_strip(refs: SimpleNamespace, strip: Any) -> None:
    lse = (
        refs.lse_before[strip] if hasattr(refs, "lse_before") else jnp.full((1, CELL), -jnp.inf, jnp.float32)
    )
    refs.row_max[strip], refs.row_sum[strip] = softmax.begin(lse)
    if hasattr(refs, "out_before"):
        refs.total[strip] = refs.out_before[strip].T
    else:
        refs.total[strip] = jnp.zeros(refs.total.shape[2:], jnp.float32)


def _accumulate(launch: Launch, refs: SimpleNamespace, step: Step) -> None:
    cells = [(slot, column) for slot in range(len(step.tiles)) for column in range(len(step.strips))]
    running = [Running(refs.row_max[strip], refs.row_sum[strip]) for strip in step.strips]
    totals = [refs.total[strip] for strip in step.strips]  # [v_width, queries]
    queries = [refs.query[strip] for strip in step.strips]
    keys, values = (cache(lambda slot, ref=ref: ref[step.tiles[slot]]) for ref in (refs.key, refs.value))
    products: list[Array] = []

    for i, (slot, column) in enumerate(cells):
        for ahead in cells[len(products) : i + _LOOKAHEAD + 1]:
            products.append(matmul(keys(ahead[0]), queries[ahead[1]], (1, 1)))
        leaf = step.leaf(slot, column)
        logits = softmax.logits(launch.terms, leaf, products[i], step.allowed(slot, column))
        running[column], weights, decay = softmax.advance(running[column], logits, axis=0)
        (weights,) = softmax.dropped(launch.terms, leaf, weights)
        totals[column] = decay * totals[column] + matmul(
            values(slot), weights.astype(refs.value.dtype), (0, 0)
        )

    for strip, state, total in zip(step.strips, running, totals, strict=True):
        refs.row_max[strip], refs.row_sum[strip] = state
        refs.total[strip] = total


def _finish_strip(refs: SimpleNamespace, strip: Any) -> None:
    factor, refs.lse[strip] = softmax.finish(Running(refs.row_max[strip], refs.row_sum[strip]))
    refs.out[strip] = (refs.total[strip] * factor).astype(refs.out.dtype).T
