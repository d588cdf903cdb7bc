"""One tile's arithmetic, forward and backward, for every backend.

Logits are natural or in base 2, as `Terms.in_base_2` says. A tile may have its keys on either axis: per-query
values have size 1 on the keys' axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.predicate import SCORE, TRUE, Array, evaluate
from jax_kernels.problem import Terms

_LOWEST = float(np.finfo(np.float32).min)  # a finite maximum for a row with no key yet: -inf - -inf is NaN

Leaf = Callable[..., Array]  # a tile's positions and features, as `predicate.evaluate` asks for them


def matmul(left: Array, right: Array, contract: tuple[int, int], batch: int = 0) -> Array:
    """Accumulates in float32, over `batch` leading axes. A TPU rounds float32 operands unless told not to."""
    leading = tuple(range(batch))
    dimensions = (((contract[0],), (contract[1],)), (leading, leading))
    precision = lax.Precision.HIGHEST if left.dtype == np.float32 else lax.Precision.DEFAULT
    return lax.dot_general(left, right, dimensions, precision=precision, preferred_element_type=jnp.float32)


def _unit(terms: Terms) -> float:
    """A natural logit of 1."""
    return math.log2(math.e) if terms.in_base_2 else 1.0


def _exp(terms: Terms, x: Array) -> Array:
    return jnp.exp2(x) if terms.in_base_2 else jnp.exp(x)


class Running(NamedTuple):
    """The online softmax's state for each query."""

    row_max: Array
    row_sum: Array


def begin(terms: Terms, lse: Array) -> Running:
    """The state after keys or a sink of log-sum-exp `lse`; -inf for none."""
    row_sum = jnp.where(lse == -jnp.inf, 0.0, 1.0).astype(jnp.float32)
    return Running(jnp.maximum(lse * _unit(terms), _LOWEST), row_sum)


def advance(
    terms: Terms, state: Running, logits: Array, axis: int, maximum: Callable[..., Array] = jnp.max
) -> tuple[Running, Array, Array]:
    """Takes in a tile: (the new state, the tile's weights, the factor for what was accumulated before)."""
    row_max = jnp.maximum(state.row_max, maximum(logits, axis, keepdims=True))
    decay = _exp(terms, state.row_max - row_max)
    weights = _exp(terms, logits - row_max)
    return Running(row_max, decay * state.row_sum + weights.sum(axis, keepdims=True)), weights, decay


def finish(terms: Terms, state: Running) -> tuple[Array, Array]:
    """(the factor that normalises the output, lse). They are 0 and -inf for a row with no key."""
    empty = state.row_sum == 0
    row_sum = jnp.where(empty, 1.0, state.row_sum)
    lse = state.row_max / _unit(terms) + jnp.log(row_sum)
    return jnp.where(empty, 0.0, 1 / row_sum), jnp.where(empty, -jnp.inf, lse)


def normaliser(terms: Terms, lse: Array) -> Array:
    """What `gradients` subtracts from a row's logits; for a row with no key, enough to leave no weight."""
    return jnp.where(lse == -jnp.inf, jnp.inf, lse * _unit(terms))


def diagonal(square: Array, axis: int) -> Array:
    """Of the last two axes, with size 1 on `axis`.

    In float32, d_out · out is the diagonal of a product like the one that gives d_out · value. The two then round
    alike, and cancel in `gradients` where one key has all of a query's weight, as they do in dense attention.
    """
    rows, columns = (lax.broadcasted_iota(jnp.int32, square.shape, square.ndim - back) for back in (2, 1))
    return jnp.where(rows == columns, square, 0.0).sum(axis, keepdims=True)


def _modified(terms: Terms, leaf: Leaf, score: Array) -> Array:
    return jnp.broadcast_to(evaluate(terms.modify, leaf, known={SCORE: score}), score.shape)


def _where(allowed: Array | None, values: Array, otherwise: float) -> Array:
    return values if allowed is None else jnp.where(allowed, values, otherwise)


def logits(terms: Terms, leaf: Leaf, products: Array, allowed: Array | None) -> Array:
    """From query-key products. `allowed` is the tile's mask, or None for a full tile."""
    if terms.modify == SCORE:
        return _where(allowed, products * (terms.scale * _unit(terms)), -jnp.inf)
    return _where(allowed, _modified(terms, leaf, products * terms.scale) * _unit(terms), -jnp.inf)


def dropped(terms: Terms, leaf: Leaf, *tiles: Array) -> tuple[Array, ...]:
    if terms.keep == TRUE:
        return tiles
    kept = evaluate(terms.keep, leaf)
    return tuple(jnp.where(kept, tile * terms.keep_scale, 0.0) for tile in tiles)


def gradients(
    terms: Terms,
    leaf: Leaf,
    products: Array,
    allowed: Array | None,
    d_weights: Array,
    norm: Array,
    delta: Array,
) -> tuple[Array, Array]:
    """(the weights that met the values, the gradient of the scaled scores).

    `d_weights` is d_out · value, `norm` is `normaliser` of lse, and `delta` is d_out · out - d_lse.
    """
    slope = None
    if terms.modify == SCORE:
        tile = logits(terms, leaf, products, allowed)
    else:
        score = products * terms.scale
        tile, slope = jax.jvp(lambda s: _modified(terms, leaf, s), (score,), (jnp.ones_like(score),))
        tile = _where(allowed, tile * _unit(terms), -jnp.inf)
    weights = _exp(terms, tile - norm)
    used, d_weights = dropped(terms, leaf, weights, d_weights)
    d_scores = weights * (d_weights - delta)
    if slope is not None:  # it may be NaN where the mask keeps score_mod from mattering
        d_scores = jnp.where(weights == 0, 0.0, d_scores * slope)
    return used, d_scores
