"""The gradient of a bias's table, by a kernel of its own, so that it too needs no atomics.

The tiles that add to the same elements form a *line*: a row, a column, a diagonal, or for a table of pairs a single
tile. A program sums one part of each non-empty tile of a line, and XLA adds up what is left.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jax_kernels import limits
from jax_kernels.arrays import Array, ceil_div, namespace
from jax_kernels.backends import softmax
from jax_kernels.backends.gpu.launch import Span, launch, nth, read, vectors, write
from jax_kernels.backends.gpu.walk import Stretch, Walk
from jax_kernels.backends.softmax import matmul
from jax_kernels.biases.kinds import Bias, Kind
from jax_kernels.plan.classifier import Classifier
from jax_kernels.problem import Problem


def gradient(problem: Problem, bias: Bias, arrays: Mapping[str, Array]) -> Array:
    """`arrays` are those of the keys' kernel."""
    scope, key, value = problem.scope, arrays["key"], arrays["value"]
    walk = Walk(problem, "d_bias", "q", key, value)
    tiles, counts = _lines(bias.kind, Classifier(problem.terms.mask, scope, walk.tile["q"], walk.tile["kv"]))
    lines, tile = counts.shape[2], (walk.tile["q"], walk.tile["kv"])
    shape = scope.tables[bias.table].shape if bias.kind.axes == 2 else (scope.batch, scope.heads, lines, *tile)
    (totals,) = launch(
        functools.partial(_kernel, walk, bias),
        {**arrays, "tiles": tiles, "counts": counts, **walk.tables},
        {"totals": jax.ShapeDtypeStruct(shape, jnp.float32)},
        name="bsattn_d_bias",
        grid=(lines * math.prod(_parts(walk)), shape[1], shape[0]),
        resources=walk.size.resources,
        target=problem.target,
        flops=2 * walk.pairs * (key.shape[3] + value.shape[3]),
        transcendentals=walk.pairs,
    )
    return totals if bias.kind.axes == 2 else _added_up(bias.kind, totals, walk)


def _lines(kind: Kind, classifier: Classifier) -> tuple[Array, Array]:
    """(each line's tiles, the non-empty ones first: [B or 1, H or 1, lines, slots]; how many those are).

    A tile's number is `row * columns + column`.
    """
    limits.check_table("its lists of tiles", 8 * math.prod(classifier.shape))
    some, (rows, columns) = classifier.classify()[0], classifier.shape[2:]
    xp = namespace(some)
    numbers = kind.lines(xp.arange(rows * columns).reshape(rows, columns), xp)
    is_live = some.reshape(*some.shape[:2], -1)[:, :, numbers] & (numbers >= 0)
    counts = is_live.sum(-1, dtype=np.int32)
    tiles = xp.take_along_axis(numbers[None, None], xp.argsort(~is_live, axis=-1, stable=True), -1).astype(np.int32)
    return tiles[..., : max(1, counts.max())] if xp is np else tiles, counts


def _parts(walk: Walk) -> tuple[int, int]:
    """Into how many a tile's queries and its keys are cut."""
    return walk.tile["q"] // walk.size.own, walk.tile["kv"] // walk.size.step


def _divided(number: Any, divisor: int) -> tuple[Array, Array]:
    return lax.div(number, np.int32(divisor)), lax.rem(number, np.int32(divisor))


def _kernel(walk: Walk, bias: Bias, refs: SimpleNamespace) -> None:
    scope, size, parts = walk.scope, walk.size, _parts(walk)
    number, own_head, own_example = (pl.program_id(axis) for axis in range(3))
    line, part = _divided(number, math.prod(parts))
    q_part, kv_part = _divided(part, parts[1])
    examples, heads = scope.batch // refs.totals.shape[0], scope.heads // refs.totals.shape[1]  # that share the sums

    def runs_of(tile: Array) -> tuple[Array, Array]:
        row, column = _divided(tile, ceil_div(scope.kv_len, walk.tile["kv"]))
        return row * parts[0] + q_part, column * parts[1] + kv_part

    def add_member(member: Array, total: Array) -> Array:
        example, head = _divided(member, heads)
        example, head = example + own_example, head + own_head
        of_line = (example if refs.counts.shape[0] > 1 else 0, head if refs.counts.shape[1] > 1 else 0, line)

        def add_tile(slot: Array, total: Array) -> Array:
            return total + _of_pairs(walk, refs, example, head, *runs_of(refs.tiles[(*of_line, slot)]))[bias]

        return lax.fori_loop(0, refs.counts[of_line], add_tile, total)

    total = lax.fori_loop(0, examples * heads, add_member, jnp.zeros((size.own, size.step), jnp.float32))
    if bias.kind.axes == 2:
        q_run, kv_run = runs_of(line)
        keys = Span(kv_run * size.step, size.step, walk.is_ragged)
        write(refs.totals, total, own_example, own_head, _queries(walk, q_run), keys)
    else:
        where = nth(q_part, size.own, walk.tile["q"]), nth(kv_part, size.step, walk.tile["kv"])
        write(refs.totals, total, own_example, own_head, line, *where)


def _queries(walk: Walk, run: Array) -> Span:
    """A run may lie wholly past the end, in the last tile."""
    return Span(run * walk.size.own, walk.size.own, walk.scope.q_len % walk.tile["q"] != 0)


def _of_pairs(
    walk: Walk, refs: SimpleNamespace, example: Array, head: Array, q_run: Array, kv_run: Array
) -> dict[Bias, Array]:
    queries = _queries(walk, q_run)
    step = Stretch(walk, refs, example, queries).partial_step(head, kv_run)
    query, d_out = (vectors(ref, example, head, queries) for ref in (refs.query, refs.d_out))
    kv_head = lax.div(head, np.int32(walk.group))
    key, value = (vectors(ref, example, kv_head, step.tokens) for ref in (refs.key, refs.value))
    statistics = [read(ref, example, head, queries)[:, None] for ref in (refs.row_max, refs.factor, refs.delta)]
    exists = queries.indices(0, 2) < walk.scope.q_len
    allowed = exists if step.allowed is None else exists & step.allowed
    products, d_weights = matmul(query, key, (1, 1)), matmul(d_out, value, (1, 1))
    return softmax.gradients(walk.terms, step.leaf, products, allowed, d_weights, *statistics).d_biases


def _added_up(kind: Kind, totals: Array, walk: Walk) -> Array:
    """No element lies on more than two lines, so the order of this scatter does not matter."""
    scope, (q_tile, kv_tile), windows = walk.scope, totals.shape[3:], kind.window(totals)[..., 0, :]
    rows, columns = ceil_div(scope.q_len, q_tile), ceil_div(scope.kv_len, kv_tile)
    row, column = jnp.divmod(kind.lines(jnp.arange(rows * columns).reshape(rows, columns), jnp)[:, :1], columns)
    places = kind.corner(row * q_tile, column * kv_tile, kv_tile, scope.kv_len)[1] + jnp.arange(windows.shape[3])
    zeros = jnp.zeros((*totals.shape[:2], kind.sides(scope.q_len, scope.kv_len)[1]), jnp.float32)
    return zeros.at[:, :, places].add(windows, mode="drop", wrap_negative_indices=False)
