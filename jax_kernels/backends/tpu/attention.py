"""The TPU backend's entry: picks a tiling, and lays arrays out for the kernels and back."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_kernels.backends.tpu import backward as backward_kernel
from jax_kernels.backends.tpu import cost
from jax_kernels.backends.tpu import forward as forward_kernel
from jax_kernels.backends.tpu.launch import Launch
from jax_kernels.backends.tpu.tiling import CELL, Workload
from jax_kernels.expr.nodes import Array
from jax_kernels.expr.scope import ceil_div, pad_to_multiple
from jax_kernels.plan import hidden
from jax_kernels.problem import Problem


def forward(problem: Problem, query: Array, key: Array, value: Array, sinks: Array | None) -> tuple[Array, ...]:
    launch = _prepare(problem, query, key, value, is_backward=False)
    arrays = (_blocked(query, launch.tiling.row.q_multiple), _blocked(key, CELL), _blocked(value, CELL))
    out, *state = forward_kernel.forward(launch, *arrays, sinks)
    batch, heads, q_len, _ = query.shape
    out = _unblocked(out, (batch, heads, q_len, value.shape[3]), query.dtype)
    return out, *(x.reshape(batch, heads, -1)[..., :q_len] for x in state)


def backward(
    problem: Problem,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    row_max: Array,
    row_sum: Array,
    d_out: Array,
    d_lse: Array,
) -> tuple[Array, ...]:
    launch = _prepare(problem, query, key, value, is_backward=True)
    multiple = launch.tiling.row.q_multiple
    grads = backward_kernel.backward(
        launch,
        _blocked(query, multiple),
        _blocked(key, CELL),
        _blocked(value, CELL),
        _blocked(out, multiple),
        _statistic(row_max, multiple, np.inf),  # so that a padded query has no weights
        _statistic(row_sum, multiple, 0.0),
        _blocked(d_out, multiple),
        _statistic(d_lse, multiple, 0.0),
    )
    return tuple(_unblocked(grad, x.shape, x.dtype) for grad, x in zip(grads, (query, key, value), strict=True))


def _kernel_dtype(array: Array) -> np.dtype[Any]:
    return np.dtype(np.float32) if array.dtype == np.float16 else array.dtype  # TPUs have no float16


def _prepare(problem: Problem, query: Array, key: Array, value: Array, is_backward: bool) -> Launch:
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
