"""The TPU backend's entry: picks a tiling, and lays arrays out for the kernels and back."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends.tpu import backward as backward_kernel
from jax_kernels.backends.tpu import cost, decode
from jax_kernels.backends.tpu import forward as forward_kernel
from jax_kernels.backends.tpu.launch import Launch
from jax_kernels.backends.tpu.tiling import CELL, Workload
from jax_kernels.plan import hidden
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

GATHERS = False
decodes = decode.serves


def forward(problem: Problem, inputs: Inputs) -> Saved:
    if decodes(problem, inputs):
        return decode.forward(problem, inputs)
    launch = prepare(problem, inputs, is_backward=False)
    out, row_max, row_sum = forward_kernel.forward(launch, _blocked_inputs(inputs, launch))
    batch, heads, q_len, _ = inputs.query.shape
    out = _unblocked(out, (batch, heads, q_len, inputs.value.shape[3]), problem.result_dtype(inputs.query))
    return Saved(out, *(x.reshape(batch, heads, -1)[..., :q_len] for x in (row_max, row_sum)))


def backward(problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
    launch = prepare(problem, inputs, is_backward=True)
    multiple = launch.tiling.row.q_multiple
    blocked = _blocked_inputs(inputs, launch)
    saved = Saved(
        out=_blocked(saved.out, multiple),
        row_max=_statistic(saved.row_max, multiple, np.inf),  # so that a padded query has no weights
        row_sum=_statistic(saved.row_sum, multiple, 0.0),
    )
    cotangents = Cotangents(_blocked(cotangents.d_out, multiple), _statistic(cotangents.d_lse, multiple, 0.0))
    gradients = backward_kernel.backward(launch, blocked, saved, cotangents)
    pairs = zip(gradients, (inputs.query, inputs.key, inputs.value), strict=False)
    batch = problem.scope.batch
    d_query, d_key, d_value = (_unblocked(d, (batch, *x.shape[1:]), problem.result_dtype(x)) for d, x in pairs)
    d_tables = (layout.gradient(sums) for layout, sums in zip(launch.learned, gradients[3:], strict=True))
    return Gradients(d_query, d_key, d_value, operands=tuple(d_tables))


def _blocked_inputs(inputs: Inputs, launch: Launch) -> Inputs:
    query = _blocked(inputs.query, launch.tiling.row.q_multiple)
    return inputs._replace(query=query, key=_blocked(inputs.key, CELL), value=_blocked(inputs.value, CELL))


def _kernel_dtype(array: Array) -> np.dtype[Any]:
    return np.dtype(np.float32) if array.dtype == np.float16 else array.dtype  # TPUs have no float16


def prepare(problem: Problem, inputs: Inputs, is_backward: bool) -> Launch:
    query, key, value = inputs.query, inputs.key, inputs.value
    problem = hidden.with_visible(problem, CELL)
    group = query.shape[1] // key.shape[1]
    widths = (ceil_div(x.shape[3], CELL) * CELL for x in (key, value))
    load = Workload(is_backward, group, *widths, _kernel_dtype(query).itemsize)  # type: ignore[call-arg]
    return Launch(problem, cost.choose(problem, load), group)


def _blocked(array: Array, tile: int) -> Array:
    """[B, H, L, D] as [B * H, L / 128, 128, D], which is no copy unless it has to be padded with zeros."""
    array = pad_to_multiple(pad_to_multiple(array.astype(_kernel_dtype(array)), tile, axis=2), CELL, axis=3)
    return array.reshape(array.shape[0] * array.shape[1], -1, CELL, array.shape[3])


def _statistic(array: Array, tile: int, padding: float) -> Array:
    array = pad_to_multiple(array, tile, constant_values=padding)
    return jnp.reshape(array, (array.shape[0] * array.shape[1], -1, 1, CELL))


def _unblocked(array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return array.reshape(*shape[:2], -1, array.shape[3])[:, :, : shape[2], : shape[3]].astype(dtype)
