"""Brings a shard the keys that a pattern for each document reaches: its first ones, and a window of real tokens.

Only run-time values say which shards hold those. But a key's position gives it a *slot*, and what a shard needs in
each slot is the nearest key of that slot outside itself. So the shards pass their slots on by 1, 2, 4 and so on, and
fill their empty ones from what arrives.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends import Backend
from jax_kernels.compose.exchanges import Own, passed_on
from jax_kernels.compose.reach import Nearby
from jax_kernels.compose.reordered import Order, reordered
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


class _Slots:
    """Of the keys that go one way: 1 towards later shards, -1 towards earlier ones."""

    def __init__(self, slots: Array, size: int, way: int, shards: int, held: Own, first: Array) -> None:
        """`slots` has that of each of the shard's own keys, or `size`. `shards` says how far a needed key may lie."""
        self._count, self._way, self._filled = held.count, way, list[tuple[int, Array]]()
        nearness = jnp.arange(1, held.span + 1, dtype=jnp.int32)[::way]
        best = (
            jnp.zeros((len(slots), size), jnp.int32)
            .at[np.arange(len(slots))[:, None], slots]
            .max(nearness, mode="drop")
        )
        self._rows = jnp.where(best == 0, held.span, best - 1 if way == 1 else held.span - best)
        numbers = jnp.where(best == 0, 0, first + self._rows + 1)  # of the keys, from 1
        for distance in (1 << bit for bit in range((shards - 1).bit_length())):
            self._filled.append((distance, numbers == 0))
            numbers = jnp.where(numbers == 0, passed_on(held.count, numbers, way * distance), numbers)
        self.keys = passed_on(held.count, numbers, way) - 1

    def fetch(self, own: Array) -> Array:
        found = jnp.take_along_axis(own, self._rows[:, None, :, None], 2, mode="fill", fill_value=0)
        for distance, is_empty in self._filled:
            found = jnp.where(is_empty[:, None, :, None], passed_on(self._count, found, self._way * distance), found)
        return passed_on(self._count, found, self._way)


@dataclass(frozen=True)
class WithNearbyKeys(Backend):
    """Its problem has every key, and its inputs the shard's own."""

    backend: Backend
    nearby: Nearby
    count: int
    number: Array

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        problem, fetch = self._view(problem, inputs)
        return self.backend.forward(problem, inputs._replace(key=fetch(inputs.key), value=fetch(inputs.value)))

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        problem, fetch = self._view(problem, inputs)
        fetched = inputs._replace(key=fetch(inputs.key), value=fetch(inputs.value))
        gradients = self.backend.backward(problem, fetched, saved, cotangents)

        def given_back(x: Array) -> Array:
            own = jax.ShapeDtypeStruct((*x.shape[:2], inputs.key.shape[2], x.shape[3]), jnp.float32)
            return jax.linear_transpose(fetch, own)(x.astype(jnp.float32))[0]

        return gradients._replace(key=given_back(gradients.key), value=given_back(gradients.value))

    def _view(self, problem: Problem, inputs: Inputs) -> tuple[Problem, Any]:
        scope, documents, (leading, before, after) = problem.scope, problem.scope.documents, self.nearby
        assert documents is not None
        held = Own(self.count, inputs.key.shape[2])
        whole = (
            pad_to_multiple(scope.per_token(x, jnp)[:, 0], held.count * held.span, constant_values=-1)
            for x in (documents.kv, documents.kv_start)
        )
        position, start = jnp.broadcast_arrays(*(held.cut(x, self.number, 1, 1) for x in whole))
        first = self.number * held.span

        def slots(is_in: Array, size: int, way: int, has_any_distance: bool = False) -> _Slots:
            is_near = documents.layout == "adjacent" and not has_any_distance
            shards = min(ceil_div(size, held.span) if is_near else held.count, held.count - 1)
            return _Slots(jnp.where(is_in & (start >= 0), position % size, size), size, way, shards, held, first)

        earlier = [slots(position < leading, leading, 1, has_any_distance=True)] if leading else []
        earlier.append(slots(position >= leading, before, 1))
        later = [slots(position >= 0, after, -1)] if after else []
        own = jnp.where(start < 0, -1, first + jnp.arange(held.span, dtype=jnp.int32))
        keys = jnp.concatenate([*(x.keys for x in earlier), own, *(x.keys for x in later)], 1)
        order = Order(jnp.where(keys < 0, jnp.minimum(first, scope.kv_len - 1), keys), keys >= 0)
        return reordered(problem, {"kv": order}), functools.partial(_fetched, earlier, later, keys >= 0)


def _fetched(earlier: list[_Slots], later: list[_Slots], is_used: Array, own: Array) -> Array:
    own = jnp.broadcast_to(own, (max(len(own), len(is_used)), *own.shape[1:]))
    found = jnp.concatenate([*(x.fetch(own) for x in earlier), own, *(x.fetch(own) for x in later)], 2)
    return jnp.where(is_used[:, None, :, None], found, 0)
