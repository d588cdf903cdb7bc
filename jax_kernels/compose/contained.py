"""Keeps a NaN or an infinity to the pairs that attend to it.

A kernel multiplies whole tiles, and 0 * NaN is NaN, so one such number spoils every row of its tiles. Results that hold
a NaN are therefore worked out a second time, with zeros for those numbers and a mark on their tokens. The kernel itself
carries a mark along the pairs that attend, and along no others. What it reaches keeps its first result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array, changed_if
from jax_kernels.backends import Backend
from jax_kernels.expr.nodes import SCORE, apply
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

Result = TypeVar("Result", Saved, Gradients)


@dataclass(frozen=True)
class Contained(Backend):
    backend: Backend
    stride: int  # so many consecutive rows are always spoilt together, so one of them is enough to look at

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        def again(inputs: Inputs) -> Saved:
            """The mark is a key of NaN, since a score that does not attend is replaced, and not multiplied."""
            key = jnp.where(_is_finite(inputs.value)[..., None], inputs.key, jnp.nan)
            terms = problem.terms
            if terms.modify != SCORE:  # which might drop the mark
                terms = replace(terms, modify=apply("where", apply("ne", SCORE, SCORE), SCORE, terms.modify))
            marked = inputs._replace(key=key, value=_zeroed(inputs.value))
            return self.backend.forward(replace(problem, terms=terms), marked)

        first = self.backend.forward(problem, inputs)
        return self._mended(first, [first.out], again, inputs)

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        def again(inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
            """The mark is the lowest maximum, which makes a query's weights infinite, and leaves the masked ones 0."""
            of_queries = (inputs.query, saved.out, cotangents.d_out, saved.row_max, saved.row_sum, cotangents.d_lse)
            is_sound = functools.reduce(jnp.logical_and, map(_is_finite, of_queries))
            lowest = np.finfo(np.float32).min
            row_max, row_sum = jnp.where(is_sound, saved.row_max, lowest), jnp.where(is_sound, saved.row_sum, 1.0)
            query, key, value = map(_zeroed, (inputs.query, inputs.key, inputs.value))
            terms = replace(problem.terms, has_rough_functions=False)  # the refined exp does not overflow
            return self.backend.backward(
                replace(problem, terms=terms),
                inputs._replace(query=query, key=key, value=value),
                Saved(_zeroed(saved.out), row_max, row_sum),
                Cotangents(*map(_zeroed, cotangents)),
            )

        first = self.backend.backward(problem, inputs, saved, cotangents)
        return self._mended(first, [first.query, first.key, first.value], again, inputs, saved, cotangents)

    def _mended(self, first: Result, watched: list[Array], again: Callable[..., Result], *given: Any) -> Result:
        def mend(first: Result, *given: Any) -> Result:
            return jax.tree.map(lambda x, y: jnp.where(jnp.isnan(x) & ~jnp.isnan(y), y, x), first, again(*given))  # type: ignore[no-any-return]

        is_spoilt = functools.reduce(jnp.logical_or, [jnp.isnan(x[:, :, :: self.stride]).any() for x in watched])
        return changed_if(is_spoilt, mend, first, *given)  # type: ignore[no-any-return]


def _is_finite(x: Array) -> Array:
    """For each token."""
    return jnp.isfinite(x).all(-1) if x.ndim > 3 else jnp.isfinite(x)


def _zeroed(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)
