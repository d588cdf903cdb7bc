"""One tile's arithmetic, forward and backward, for every backend.

A tile may have its keys on either axis: per-query values have size 1 on the keys' axis.

The factors that logits need, the scale and that of base 2, are applied after the row's maximum is subtracted. So equal
logits get equal weights however large they are, even where a compiler fuses a product with a sum, and none overflows.
`Terms.scales_first` is the one exception.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.backends import refined
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr.nodes import SCORE, TRUE, Expr, dependents, evaluate
from jax_kernels.problem import Terms

LOWEST = float(np.finfo(np.float32).min)  # a finite maximum for a row with no key yet: -inf - -inf is NaN
_WIDEST_SCALE = 2.0**32  # that a sink is divided by, with no risk of overflow

Leaf = Callable[..., Array]  # a tile's positions and features, as `nodes.evaluate` asks for them


def matmul(left: Array, right: Array, contract: tuple[int, int], batch: int = 0) -> Array:
    """Accumulates in float32, over `batch` leading axes. A TPU rounds float32 operands unless told not to."""
    leading = tuple(range(batch))
    dimensions = (((contract[0],), (contract[1],)), (leading, leading))
    precision = lax.Precision.HIGHEST if left.dtype == np.float32 else lax.Precision.DEFAULT
    return lax.dot_general(left, right, dimensions, precision=precision, preferred_element_type=jnp.float32)


def _is_plain(terms: Terms) -> bool:
    """Whether the logits are a multiple of the query-key products."""
    return terms.modify == SCORE and 1 / _WIDEST_SCALE < terms.scale < _WIDEST_SCALE


def _log_of_base(terms: Terms) -> float:
    return math.log(2) if terms.in_base_2 else 1.0


def unit(terms: Terms) -> float:
    """The score that a logit of 1 stands for."""
    if not _is_plain(terms):
        return 1.0
    return _log_of_base(terms) if terms.scales_first else terms.scale


def _times(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def ratio(terms: Terms, difference: Array) -> Array:
    """Of two weights, from the difference of their logits."""
    exponent = _times(difference, unit(terms) / _log_of_base(terms))
    if terms.in_base_2:
        return jnp.exp2(exponent)
    return refined.exp(exponent) if terms.has_rough_functions else jnp.exp(exponent)


class Running(NamedTuple):
    """The online softmax's state for each query. The backward takes both parts: in lse, a large maximum would round
    the sum away."""

    row_max: Array  # a logit
    row_sum: Array


def begin(terms: Terms, sink: Array) -> Running:
    """The state before any key, with a sink of this score; -inf for none."""
    row_sum = jnp.where(sink == -jnp.inf, 0.0, 1.0).astype(jnp.float32)
    return Running(jnp.maximum(sink / unit(terms), LOWEST), row_sum)


def advance(
    terms: Terms, state: Running, logits: Array, axis: int, maximum: Callable[..., Array] = jnp.max,
    spread: Callable[[Array, Array], Array] = lambda statistic, over: statistic,
) -> tuple[Running, Array, Array]:  # fmt: skip
    """Takes in a tile: (the new state, the tile's weights, the factor for what was accumulated before).

    `spread` is for a state that does not broadcast over the tile by itself.
    """
    row_max = jnp.maximum(state.row_max, maximum(logits, axis, keepdims=True))
    decay = ratio(terms, state.row_max - row_max)
    weights = ratio(terms, logits - spread(row_max, logits))
    return Running(row_max, decay * state.row_sum + weights.sum(axis, keepdims=True)), weights, decay


def normaliser(row_sum: Array) -> Array:
    """The factor that makes a row's weights add up to 1; 0 for a row with no key."""
    empty = row_sum == 0
    return jnp.where(empty, 0.0, 1 / jnp.where(empty, 1.0, row_sum))


def log_sum_exp(terms: Terms, state: Running) -> Array:
    """Of the scores, as a natural logarithm; -inf for a row with no key."""
    log = refined.log if terms.has_rough_functions else jnp.log
    return jnp.where(state.row_sum == 0, -jnp.inf, state.row_max * unit(terms) + log(state.row_sum))


def sink_weight(terms: Terms, state: Running, sink: Array) -> Array:
    first = begin(terms, sink)
    return first.row_sum * ratio(terms, first.row_max - state.row_max) * normaliser(state.row_sum)


def diagonal(square: Array, axis: int) -> Array:
    """Of the last two axes, with size 1 on `axis`.

    In float32, d_out · out is the diagonal of a product like the one that gives d_out · value. The two then round
    alike, and cancel in `gradients` where one key has all of a query's weight, as they do in dense attention.
    """
    rows, columns = (lax.broadcasted_iota(jnp.int32, square.shape, square.ndim - back) for back in (2, 1))
    return jnp.where(rows == columns, square, 0.0).sum(axis, keepdims=True)


def _with_biases(leaf: Leaf, node: Expr, *args: Array) -> Array:
    """A backend reads no bias of a token, which is a feature, and reads the others in their tables' dtype."""
    if not isinstance(node.value, Bias):
        return leaf(node, *args)
    values = args[0] if node.value.kind.side else leaf(node, *args)
    return values.astype(jnp.float32) if jnp.issubdtype(values.dtype, jnp.floating) else values


def _modified(terms: Terms, leaf: Leaf, known: Mapping[Any, Array]) -> Array:
    values = evaluate(terms.modify, partial(_with_biases, leaf), known={**known})
    return jnp.broadcast_to(values, known[SCORE].shape)


def _with_slope(terms: Terms, leaf: Leaf, known: Mapping[Any, Array], node: Expr) -> tuple[Array, Array]:
    """The modified scores, and their slope in one of the known nodes."""
    return jax.jvp(lambda x: _modified(terms, leaf, {**known, node: x}), (known[node],), (jnp.ones_like(known[node]),))


def _where(allowed: Array | None, values: Array, otherwise: float) -> Array:
    return values if allowed is None else jnp.where(allowed, values, otherwise)


def logits(terms: Terms, leaf: Leaf, products: Array, allowed: Array | None) -> Array:
    """From query-key products. `allowed` is the tile's mask, or None for a full tile."""
    if _is_plain(terms):
        return _where(allowed, _times(products, terms.scale / unit(terms)), -jnp.inf)
    return _where(allowed, _modified(terms, leaf, {SCORE: products * terms.scale}), -jnp.inf)


def dropped(terms: Terms, leaf: Leaf, *tiles: Array) -> tuple[Array, ...]:
    if terms.keep == TRUE:
        return tiles
    kept = evaluate(terms.keep, leaf)
    return tuple(jnp.where(kept, tile * terms.keep_scale, 0.0) for tile in tiles)


class TileGradients(NamedTuple):
    weights: Array  # those that met the values
    d_scores: Array  # of the scaled scores
    d_biases: dict[Bias, Array]  # of each learned one, for each pair


def gradients(
    terms: Terms,
    leaf: Leaf,
    products: Array,
    allowed: Array | None,
    d_weights: Array,
    row_max: Array,
    factor: Array,
    delta: Array,
) -> TileGradients:
    """`d_weights` is d_out · value, `factor` is the row's `normaliser`, and `delta` is d_out · out - d_lse."""
    slopes: dict[Expr, Array] = {}
    if terms.modify == SCORE:
        tile = logits(terms, leaf, products, allowed)
    else:
        known: dict[Any, Array] = {SCORE: products * terms.scale}
        known |= {node: evaluate(node, partial(_with_biases, leaf)) for node in terms.biases.values()}
        tile, slopes[SCORE] = _with_slope(terms, leaf, known, SCORE)
        if terms.learned:  # each slope traces only the path from its bias, since a dot product has a hundred
            evaluate(terms.modify, partial(_with_biases, leaf), known=known)
        for node in (terms.biases[bias] for bias in terms.learned):
            path = dependents(terms.modify, node) - {node}
            slopes[node] = _with_slope(terms, leaf, {x: known[x] for x in known if x not in path}, node)[1]
        tile = _where(allowed, tile, -jnp.inf)
    weights = ratio(terms, tile - row_max) * factor
    used, d_weights = dropped(terms, leaf, weights, d_weights)
    d_scores = weights * (d_weights - delta)
    if slopes:  # one may be NaN where the mask keeps score_mod from mattering
        chained = {node: jnp.where(weights == 0, 0.0, d_scores * slope) for node, slope in slopes.items()}
        return TileGradients(used, chained.pop(SCORE), {node.value: tile for node, tile in chained.items()})
    if terms.visible != TRUE:  # `d_weights` may be NaN at a hidden key
        d_scores = _where(allowed, d_scores, 0.0)
    return TileGradients(used, d_scores, {})
