"""Attention a band of queries at a time, so that the tables of pairs that are made for it stay within a budget."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels import limits
from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends import Backend
from jax_kernels.biases import separation
from jax_kernels.compose.exchanges import Own
from jax_kernels.compose.merge import summed
from jax_kernels.compose.view import View
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


@dataclass(frozen=True)
class InBands(Backend):
    backend: Backend

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        if (bands := _bands(problem)).count == 1:
            return self.backend.forward(problem, inputs)
        view = View(problem, {"q": bands})

        def one_band(band: tuple[Array, Array]) -> Saved:
            number, query = band
            return self.backend.forward(view.at({"q": number}), inputs._replace(query=query))

        return _joined(lax.map(one_band, _split(inputs.query, bands)), problem)  # type: ignore[no-any-return]

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        if (bands := _bands(problem)).count == 1:
            return self.backend.backward(problem, inputs, saved, cotangents)
        view = View(problem, {"q": bands}, is_partial=True)

        def one_band(totals: Any, band: Any) -> tuple[Any, Array]:
            number, (query, *others) = band
            own = self.backend.backward(view.at({"q": number}), inputs._replace(query=query), *others)
            terms = own.key, own.value, view.joined(own.operands, {"q": number})
            return summed(totals, terms), own.query.astype(problem.result_dtype(query))

        of_keys = (jnp.zeros((len(inputs.query), *x.shape[1:]), jnp.float32) for x in (inputs.key, inputs.value))
        zeros: Any = *of_keys, tuple(jnp.zeros(problem.scope.tables[n].shape, jnp.float32) for n in problem.learned)
        totals, d_query = lax.scan(one_band, zeros, _split((inputs.query, saved, cotangents), bands))
        return Gradients(_joined(d_query, problem), totals[0], totals[1], operands=totals[2])


def _bands(problem: Problem) -> Own:
    q_len, per_query = problem.scope.q_len, separation.bytes_of_a_query(problem)
    if q_len * per_query <= limits.BAND_BYTES:
        return Own(1, q_len)
    limits.check_table("the values that its score_mod reads for one tile of queries", min(q_len, TILE) * per_query)
    tiles = ceil_div(q_len, TILE)
    count = ceil_div(tiles, max(1, limits.BAND_BYTES // (TILE * per_query)))
    return Own(count, ceil_div(tiles, count) * TILE)


def _split(arrays: Any, bands: Own) -> tuple[Array, Any]:
    """(each band's number; the arrays of [B, H, Lq, ...], as [bands, B, H, rows, ...])."""

    def split(x: Array) -> Array:
        x = pad_to_multiple(x, bands.count * bands.span, 2)
        return jnp.moveaxis(x.reshape(*x.shape[:2], bands.count, bands.span, *x.shape[3:]), 2, 0)

    return jnp.arange(bands.count, dtype=jnp.int32), jax.tree.map(split, arrays)


def _joined(arrays: Any, problem: Problem) -> Any:
    def join(x: Array) -> Array:
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, *x.shape[4:])[:, :, : problem.scope.q_len]

    return jax.tree.map(join, arrays)
