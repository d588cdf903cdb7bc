"""Puts the results of views together. They stay in float32, so that a result is rounded once however it was cut."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.backends import softmax
from jax_kernels.problem import Terms
from jax_kernels.records import Saved


def merged(terms: Terms, first: Saved, second: Saved) -> Saved:
    """The result for the pairs of both, which share none. At most one of them has the sink."""
    row_max = jnp.maximum(first.row_max, second.row_max)
    sums = [part.row_sum * softmax.ratio(terms, part.row_max - row_max) for part in (first, second)]
    shares = [(row_sum * softmax.normaliser(sums[0] + sums[1]))[..., None] for row_sum in sums]
    return Saved(first.out * shares[0] + second.out * shares[1], row_max, sums[0] + sums[1])


def summed(*gradients: Any) -> Any:
    """Of arrays, or of records of them."""
    return jax.tree.map(lambda first, *others: sum(others, first.astype(jnp.float32)), *gradients)
