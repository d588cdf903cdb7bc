"""Inside the kernels for lists: one step of the forward, and one of the backward.

As in a tile, the keys are on the sublanes and the queries' rows on the lanes. A row's statistics and features are
gathered like its vectors, as *fields* of one register's width, and one transpose puts them all on the lanes.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.backends.tpu.layouts import filled
from jax_kernels.backends.tpu.list_keys import InPieces
from jax_kernels.backends.tpu.list_plan import FIELD, Cell
from jax_kernels.backends.tpu.tiling import CELL
from jax_kernels.expr.nodes import SCORE, TRUE, Expr, evaluate
from jax_kernels.problem import Terms


class _Gathered:
    """One cell. Its fields are the statistics, the query's position, and then its features."""

    def __init__(self, store: InPieces, refs: SimpleNamespace, cell: Cell, number: int, statistics: int) -> None:
        self._units, self._statistics = store.units(cell), statistics
        self.keys, self.query = store.read(refs, cell, number), self.rows(refs.query)
        self.products = matmul(self.keys.key, self.query, (1, 1))
        self._fields = refs.fields
        self.leaf = functools.cache(self._leaf)

    def rows(self, ref: Any) -> Array:
        return filled(jnp.concatenate([ref[unit] for unit in self._units]))

    def write(self, ref: Any, rows: Array) -> None:
        """No unit but the spare one is in a cell twice."""
        for n, unit in enumerate(self._units):
            ref[unit] = rows[n * ref.shape[1] : (n + 1) * ref.shape[1]]

    @functools.cached_property
    def fields(self) -> Array:
        """It is read only when it is needed, since an earlier cell of the step may write to the same units."""
        return self.rows(self._fields).T

    def field(self, number: int) -> Array:
        return self.fields[number * FIELD : (number + 1) * FIELD]

    def _of_keys(self, words: Array) -> Array:
        return jnp.concatenate([words] * (self.products.shape[1] // CELL), 1)

    def _leaf(self, node: Expr) -> Array:
        if node.op == "kv":
            return self._of_keys(self.keys.position)
        if node.op == "feature" and node.value.side == "kv":
            return node.value.decode(self._of_keys(self.keys.feature(node.value.number)))
        field = self.field(self._statistics + (0 if node.op == "q" else 1 + node.value.number))
        is_float = node.op == "feature" and node.value.is_float
        return _spread(field if is_float else lax.bitcast_convert_type(field, jnp.int32), self.products)

    def allowed(self, terms: Terms, *others: Array) -> Array | None:
        tests = [*others, *([] if terms.mask == TRUE else [evaluate(terms.mask, self.leaf)])]
        tests += [] if self.keys.is_real is None else [self._of_keys(self.keys.is_real) >= 0]
        return functools.reduce(jnp.logical_and, tests) if tests else None


def _spread(field: Array, over: Array) -> Array:
    return jnp.concatenate([field] * (len(over) // FIELD))


def _by_row(weights: Array, vectors: Array) -> Array:
    """For each of the queries' rows, the weighted sum of the keys' vectors."""
    return matmul(filled(weights).T, filled(vectors), (1, 0))


def forward(terms: Terms, store: InPieces, refs: SimpleNamespace, cells: list[Cell]) -> None:
    """The compiler keeps products in program order, so all scores are asked for before the first softmax."""
    for cell in [_Gathered(store, refs, cell, number, 2) for number, cell in enumerate(cells)]:
        logits = softmax.logits(terms, cell.leaf, cell.products, cell.allowed(terms))
        state, weights, decay = softmax.advance(terms, Running(cell.field(0), cell.field(1)), logits, 0, spread=_spread)
        cell.write(refs.fields, jnp.concatenate([*state, cell.fields[2 * FIELD :]]).T)
        (weights,) = softmax.dropped(terms, cell.leaf, weights)
        update = _by_row(weights.astype(cell.query.dtype), cell.keys.value)
        decay = jnp.concatenate([_spread(decay, cell.fields).T] * (update.shape[1] // CELL), 1)
        cell.write(refs.total, decay * cell.rows(refs.total) + update)


def backward(terms: Terms, store: InPieces, refs: SimpleNamespace, cells: list[Cell]) -> None:
    """A padded row has a factor of 0."""
    gathered = [_Gathered(store, refs, cell, number, 3) for number, cell in enumerate(cells)]
    d_outs = [cell.rows(refs.d_out) for cell in gathered]
    d_weights = [matmul(cell.keys.value, d_out, (1, 1)) for cell, d_out in zip(gathered, d_outs, strict=True)]
    for number, cell in enumerate(gathered):
        row_max, factor, delta = (_spread(cell.field(n), cell.products) for n in range(3))
        allowed = cell.allowed(terms, *([] if terms.modify == SCORE else [factor != 0]))  # it may be undefined there
        found = softmax.gradients(terms, cell.leaf, cell.products, allowed, d_weights[number], row_max, factor, delta)
        weights, d_scores = (x.astype(cell.query.dtype) for x in (found.weights, found.d_scores))
        d_key, d_value = matmul(d_scores, cell.query, (1, 0)), matmul(weights, d_outs[number], (1, 0))
        store.add(refs, cells[number], number, d_key, d_value)
        cell.write(refs.total, cell.rows(refs.total) + _by_row(d_scores, cell.keys.key))
