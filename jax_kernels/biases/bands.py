"""Attention a band of queries at a time, so that the tables of pairs that are made for it stay within a budget."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels import limits
from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.biases import kinds
from jax_kernels.expr.nodes import Expr, Q, apply, constant, rewrite
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


def rows_of_a_band(problem: Problem) -> int | None:
    """None if all the queries fit at once."""
    q_len, per_query = problem.scope.q_len, kinds.bytes_of_a_query(problem)
    if q_len * per_query <= limits.BAND_BYTES:
        return None
    limits.check_table("the values that its score_mod reads for one tile of queries", min(q_len, TILE) * per_query)
    tiles = ceil_div(q_len, TILE)
    count = ceil_div(tiles, max(1, limits.BAND_BYTES // (TILE * per_query)))
    return ceil_div(tiles, count) * TILE if count > 1 else None


def forward(run: Callable[..., Saved], rows: int, problem: Problem, inputs: Inputs) -> Saved:
    def one_band(band: tuple[Array, Array]) -> Saved:
        first, query = band
        return run(_of_band(problem, first, rows), inputs._replace(query=query))

    return _joined(lax.map(one_band, _split(inputs.query, rows, problem)), problem)


def backward(
    run: Callable[..., Gradients], rows: int, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents
) -> Gradients:
    def one_band(totals: Any, band: Any) -> tuple[Any, Array]:
        first, (query, *others) = band
        gradients = run(_of_band(problem, first, rows), inputs._replace(query=query), *others)
        return jax.tree.map(jnp.add, totals, (gradients.key, gradients.value, gradients.operands)), gradients.query

    of_keys = (jnp.zeros((len(inputs.query), *x.shape[1:]), jnp.float32) for x in (inputs.key, inputs.value))
    zeros: Any = *of_keys, tuple(jnp.zeros(problem.scope.tables[n].shape, jnp.float32) for n in problem.learned)
    totals, d_query = lax.scan(one_band, zeros, _split((inputs.query, saved, cotangents), rows, problem))
    d_key, d_value = (x.astype(inputs.key.dtype) for x in totals[:2])
    return Gradients(_joined(d_query, problem), d_key, d_value, operands=totals[2])


def _of_band(whole: Problem, first: Array, rows: int) -> Problem:
    """The queries that pad the last band attend to nothing."""
    start = Expr("take", (constant(0),), len(whole.scope.tables))
    likely = {**whole.scope.likely, start: constant(whole.scope.q_len // rows // 2 * rows)}
    extents = {side: apply("sub", x, start) if side == "q" else x for side, x in whole.scope.extents.items()}
    scope = replace(whole.scope, q_len=rows, tables=[*whole.scope.tables, first], likely=likely, extents=extents)
    position = apply("add", Q, start)
    mask, *others = (rewrite(expr, {Q: position}.get) for expr in whole.terms.exprs)
    if whole.scope.q_len % rows:
        mask = apply("and", mask, apply("lt", position, whole.scope.q_len))
    return replace(whole, terms=whole.terms.with_exprs(mask, *others), scope=scope)


def _split(arrays: Any, rows: int, problem: Problem) -> tuple[Array, Any]:
    """(each band's first query, as [bands, 1]; the arrays of [B, H, Lq, ...], as [bands, B, H, rows, ...])."""

    def split(x: Array) -> Array:
        return jnp.moveaxis(pad_to_multiple(x, rows, 2).reshape(*x.shape[:2], -1, rows, *x.shape[3:]), 2, 0)

    return jnp.arange(0, problem.scope.q_len, rows, dtype=jnp.int32)[:, None], jax.tree.map(split, arrays)


def _joined(arrays: Any, problem: Problem) -> Any:
    def join(x: Array) -> Array:
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, *x.shape[4:])[:, :, : problem.scope.q_len]

    return jax.tree.map(join, arrays)
