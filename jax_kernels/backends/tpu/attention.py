"""The TPU backend's entry: picks a tiling, and lays arrays out for the kernels and back."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array, pad_to_multiple
from jax_kernels.backends.tpu import backward as backward_kernel
from jax_kernels.backends.tpu import cost, decode, list_plan, lists
from jax_kernels.backends.tpu import forward as forward_kernel
from jax_kernels.backends.tpu.launch import Launch
from jax_kernels.backends.tpu.layouts import kernel_dtype
from jax_kernels.backends.tpu.tiling import CELL, Workload, stored_width
from jax_kernels.expr.nodes import B, Expr, H, apply, rewrite
from jax_kernels.expr.scope import in_blocks
from jax_kernels.plan import hidden
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

GATHERS = False
decodes, list_cost = decode.serves, list_plan.cost


def forward(problem: Problem, inputs: Inputs) -> Saved:
    if problem.lists:
        return lists.forward(problem, inputs)
    if decodes(problem, inputs):
        return decode.forward(problem, inputs)
    launch, batch = prepare(problem, inputs, is_backward=False), problem.scope.batch
    out, *statistics = forward_kernel.forward(launch, _stored(inputs, launch))
    out = launch.outs.restored(out, batch).astype(problem.result_dtype(inputs.query))
    return Saved(out, *(x.reshape(*out.shape[:2], -1)[..., : out.shape[2]] for x in statistics))


def backward(problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
    if problem.lists:
        return lists.backward(problem, inputs, saved, cotangents)
    launch, batch = prepare(problem, inputs, is_backward=True), problem.scope.batch
    multiple = launch.tiling.row.q_multiple
    saved = Saved(
        out=launch.outs.stored(saved.out),
        row_max=_statistic(saved.row_max, multiple, np.inf),  # so that a padded query has no weights
        row_sum=_statistic(saved.row_sum, multiple, 0.0),
    )
    cotangents = Cotangents(launch.outs.stored(cotangents.d_out), _statistic(cotangents.d_lse, multiple, 0.0))
    gradients = backward_kernel.backward(launch, _stored(inputs, launch), saved, cotangents)
    pairs = zip(gradients, (launch.queries, launch.keys, launch.values), strict=False)
    d_query, d_key, d_value = (
        layout.restored(x, batch).astype(problem.result_dtype(inputs.query)) for x, layout in pairs
    )
    d_tables = (layout.gradient(sums) for layout, sums in zip(launch.learned, gradients[3:], strict=True))
    return Gradients(d_query, d_key, d_value, operands=tuple(d_tables))


def prepare(problem: Problem, inputs: Inputs, is_backward: bool) -> Launch:
    query, key, value = inputs.query, inputs.key, inputs.value
    group, widths = query.shape[1] // key.shape[1], (key.shape[3], value.shape[3])
    problem = hidden.with_visible(_by_key_head(problem, group), CELL)
    load = Workload(is_backward, group, stored_width(widths[0]), stored_width(widths[1]), kernel_dtype(query).itemsize)
    return Launch(problem, cost.choose(problem, load), group, widths)


def _by_key_head(problem: Problem, group: int) -> Problem:
    """If the mask tells only key heads apart, each becomes an example. Its heads then share a plan, and a step."""
    terms, scope = problem.terms, problem.scope
    if group == 1 or "h" not in terms.mask.reads or scope.heads_alike(terms.mask) % group or terms.biases:
        return problem
    count = scope.heads // group
    key_head = apply("mod", B, count)
    moves = {B: apply("floordiv", B, count), H: apply("add", apply("mul", key_head, group), H)}

    def moved(node: Expr) -> Expr | None:
        index, block = in_blocks(node)
        return apply("floordiv", key_head, block // group) if index == H and block % group == 0 else moves.get(node)

    terms = terms.with_exprs(*(rewrite(expr, moved) for expr in terms.exprs))
    return replace(problem, terms=terms, scope=replace(scope, batch=scope.batch * count, heads=group))


def _stored(inputs: Inputs, launch: Launch) -> Inputs:
    key, value = launch.keys.stored(inputs.key), launch.values.stored(inputs.value)
    return inputs._replace(query=launch.queries.stored(inputs.query), key=key, value=value)


def _statistic(array: Array, tile: int, padding: float) -> Array:
    array = pad_to_multiple(array, tile, constant_values=padding)
    return jnp.reshape(array, (array.shape[0] * array.shape[1], -1, 1, CELL))
