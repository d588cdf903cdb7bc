"""A stand-in for a mask with run-time values, so that its work can be priced before they are known.

It sways speed only: the kernels are right for any values at any tiling.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jax_kernels.arrays import ceil_div
from jax_kernels.expr import lookups
from jax_kernels.expr.nodes import FALSE, KV, TRUE, Expr, Q, apply, constant, rewrite
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier

_DOCUMENT_LENGTH = 2700  # the mean length of a token's document, when lengths are even from 200 to 4,000
DENSITY = 0.1  # of a map of blocks
_SAMPLED_TILES = 1 << 19
_RUN = 4  # of rows in a sample: as many as a TPU may take abreast
_SMALLEST_BLOCK = 32  # finer maps, such as dense masks, are taken to be clustered rather than scattered


def typical(mask: Expr, scope: Scope) -> tuple[Expr, Scope]:
    """A static mask, the same for all examples and heads, and its scope."""
    scope = replace(scope, batch=1, heads=1, tables=list(scope.tables))
    return _replace(rewrite(mask, scope.likely.get), scope, TRUE), scope


def sample(mask: Expr, scope: Scope, q_tile: int, kv_tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Of a static mask: (full, not empty) as [rows, tiles], for evenly spaced runs of rows."""
    classifier = Classifier(mask, scope, q_tile, kv_tile)
    rows, tiles = classifier.shape[2:]
    runs = ceil_div(rows, _RUN)
    chosen = np.linspace(0, runs - 1, min(runs, max(8, _SAMPLED_TILES // _RUN // tiles))).astype(int)
    numbers = (_RUN * chosen[:, None] + np.arange(_RUN)).ravel()
    some, full = classifier.classify(numbers[numbers < rows])
    return full[0, 0], some[0, 0]


def scheduled_pairs(mask: Expr, scope: Scope, q_tile: int, kv_tile: int) -> int:
    """About how many pairs the non-empty tiles hold, in all examples and heads."""
    _, some = sample(*typical(mask, scope), q_tile, kv_tile)
    tiles = some.sum() / len(some) * ceil_div(scope.q_len, q_tile)
    return round(tiles * q_tile * kv_tile) * scope.batch * scope.heads


def _replace(node: Expr, scope: Scope, unknown: Expr) -> Expr:
    """`unknown` stands for a test of which nothing can be guessed: it leaves the rest of the mask to decide."""
    if node.is_static:
        return node
    if node.op in ("and", "or"):
        return apply(node.op, *(_replace(arg, scope, TRUE if node.op == "and" else FALSE) for arg in node.args))
    if node.op == "not":
        return apply("not", _replace(node.args[0], scope, apply("not", unknown)))
    unshifted = rewrite(node, lambda part: _without_shift(part, scope))
    if unshifted.is_static:
        return unshifted
    if node.op == "eq" and node.is_pairwise and not any(arg.is_pairwise for arg in node.args):
        return apply("eq", *(apply("floordiv", side, _DOCUMENT_LENGTH) for side in (Q, KV)))
    if lookups.is_lookup(node, scope):
        indices = tuple(index if index.reads & {"q", "kv"} else constant(0) for index in unshifted.args)
        sizes = zip(indices, scope.tables[node.value].shape, strict=True)
        shape = [size if index.reads else 1 for index, size in sizes]
        if all(index.is_static for index in indices) and max(shape) * _SMALLEST_BLOCK <= 2 * scope.kv_len:
            scope.tables.append(np.random.default_rng(0).random(shape, np.float32) < DENSITY)
            return Expr("take_constant", indices, len(scope.tables) - 1)
    return unknown


def _without_shift(node: Expr, scope: Scope) -> Expr | None:
    """Shifted queries are taken to be the last ones."""
    if node.op == "add" and node.args[0] == Q and not node.args[1].is_static:
        return apply("add", Q, max(0, scope.kv_len - scope.q_len))
    return None
