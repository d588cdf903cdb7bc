"""Lists that count their blocks from the start of each document, which lies anywhere in a row.

The keys are laid out anew, so that each of a document's blocks lies within one block of the row. At most one of the
blocks that start in a stretch of the row reaches the stretch's end, and gets a block to itself. The others are short,
and share a second one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from jax_kernels.addressing.contiguous import Contiguous
from jax_kernels.arrays import Array, ceil_div
from jax_kernels.backends import Backend
from jax_kernels.compose.reordered import Order, reordered
from jax_kernels.expr.nodes import KV, apply
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


@dataclass(frozen=True)
class InDocuments(Backend):
    backend: Backend

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self.backend.forward(*_laid_out(problem, inputs)[:2])

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        problem, inputs, slots = _laid_out(problem, inputs)
        gradients = self.backend.backward(problem, inputs, saved, cotangents)
        return gradients._replace(key=_rows(gradients.key, slots), value=_rows(gradients.value, slots))


def _rows(array: Array, rows: Array) -> Array:
    """Of [B or 1, H, L, width], at [B or 1, n]. One past the end gives zeros."""
    return jnp.take_along_axis(array, rows[:, None, :, None], 2, mode="fill", fill_value=0)


def _laid_out(problem: Problem, inputs: Inputs) -> tuple[Problem, Inputs, Array]:
    """With each key's slot."""
    scope, lists, documents = problem.scope, problem.lists, problem.scope.documents
    assert lists is not None
    assert documents is not None
    size, stretches = lists.block_size, ceil_div(scope.kv_len, lists.block_size)
    room = stretches * size * min(size, 2)
    kv_start = documents.kv_start
    if "kv" in scope.extents:
        kv_start = apply("where", apply("lt", KV, scope.extents["kv"]), kv_start, -1)
    of_tokens = (scope.per_token(x, jnp)[:, 0] for x in (documents.kv, kv_start, documents.q_start))
    position, start, q_start = (jnp.broadcast_to(x, (scope.batch, x.shape[1])) for x in of_tokens)
    examples, start = np.arange(scope.batch)[:, None], jnp.where(start < 0, scope.kv_len, start)
    ends = jnp.zeros_like(start).at[examples, start].max(start + position + 1, mode="drop")  # by a document's start

    def block_of(first: Array, end: Array) -> Array:
        return jnp.where(end >= (first // size + 1) * size, 0, stretches) + first // size

    block = block_of(start + position - position % size, ends[examples, start])
    slots = block * size + jnp.where(block < stretches, position, start + position) % size
    slots = jnp.where(start < scope.kv_len, slots, room)
    keys = jnp.full((scope.batch, room), scope.kv_len, jnp.int32)
    keys = keys.at[examples, slots].set(jnp.arange(scope.kv_len, dtype=jnp.int32), mode="drop")

    blocks = lists.blocks.reshape(scope.batch, -1, *lists.blocks.shape[1:])
    q_start, q_end = (x[:, None, :, None] for x in (q_start, ends[examples, q_start]))
    first = q_start + jnp.minimum(blocks, stretches) * size
    blocks = jnp.where((blocks >= 0) & (q_start >= 0) & (first < q_end), block_of(first, q_end), -1)

    moved = reordered(problem, {"kv": Order(jnp.where(keys < scope.kv_len, keys, 0), keys < scope.kv_len)})
    moved = replace(moved, lists=lists._replace(blocks=blocks.reshape(lists.blocks.shape)), address=Contiguous)
    key, value = (_rows(problem.address(x, inputs.pages).in_order(x), keys) for x in (inputs.key, inputs.value))
    return moved, inputs._replace(key=key, value=value), slots
