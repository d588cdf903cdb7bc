"""Attention to keys that go round the shards, so that none holds more than its own and those in passing.

A step starts its exchanges before its kernel, and no kernel needs what is under way, so the two overlap.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.arrays import Array, changed_if
from jax_kernels.backends import Backend, softmax
from jax_kernels.compose.exchanges import AXIS, Own
from jax_kernels.compose.merge import merged, summed
from jax_kernels.compose.view import View
from jax_kernels.expr import lookups
from jax_kernels.plan.classifier import Classifier, widened
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

_GROUP_BYTES = 1 << 26  # of a group's queries in float32; a ring keeps about six times that


@dataclass(frozen=True)
class Ring(Backend):
    """Its problem has every key, and its inputs the shard's own."""

    backend: Backend
    held: Own
    number: Array

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        view, rows = View(problem, {"kv": self.held}, is_partial=True), inputs.query.shape[:3]

        def step(carry: tuple[Any, Saved], source: Array) -> tuple[Any, None]:
            keys, saved = carry
            following, part = self._passed_on(keys), view.at({"kv": source})

            def take_in(saved: Saved, given: Inputs) -> Saved:
                return merged(problem.terms, saved, self.backend.forward(part, given))

            return (following, changed_if(_has_pairs(part), take_in, saved, Inputs(inputs.query, *keys))), None

        sinks = jnp.full(rows, -jnp.inf if inputs.sinks is None else inputs.sinks[:, None], jnp.float32)
        blank = Saved(jnp.zeros((*rows, inputs.value.shape[3]), jnp.float32), *softmax.begin(problem.terms, sinks))
        saved: Saved = lax.scan(step, (self._keys(inputs), blank), self._sources())[0][1]
        return saved._replace(out=saved.out.astype(problem.result_dtype(inputs.query)))

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        """The keys' gradients follow them round, one step behind."""
        view, keys = View(problem, {"kv": self.held}, is_partial=True), self._keys(inputs)

        def step(carry: Any, source: Array) -> tuple[Any, None]:
            keys, arrived, latest, totals = carry
            following, arrived = self._passed_on((keys, summed(arrived, latest)))
            part = view.at({"kv": source})

            def take_in(state: Any, *given: Any) -> Any:
                own = self.backend.backward(part, *given)
                return summed((own.key, own.value)), summed(
                    state[1], (own.query, view.joined(own.operands, {"kv": source}))
                )

            given = Inputs(inputs.query, *keys), saved, cotangents
            return (following, arrived, *changed_if(_has_pairs(part), take_in, (zeros, totals), *given)), None

        zeros = tuple(jnp.zeros((len(inputs.query), *x.shape[1:]), jnp.float32) for x in keys)
        totals = jnp.zeros(inputs.query.shape, jnp.float32), _zero_tables(problem)
        _, arrived, latest, (d_query, d_tables) = lax.scan(step, (keys, zeros, zeros, totals), self._sources())[0]
        d_query, *of_keys = (x.astype(problem.result_dtype(inputs.query)) for x in (d_query, *summed(arrived, latest)))
        d_key, d_value = (self.held.give_back(x, self.number) for x in self._passed_on(of_keys))
        return Gradients(d_query, d_key, d_value, operands=d_tables)

    def _keys(self, inputs: Inputs) -> tuple[Array, Array]:
        return self.held.fetch(inputs.key, self.number), self.held.fetch(inputs.value, self.number)

    def _sources(self) -> Array:
        return (self.number - jnp.arange(self.held.count, dtype=jnp.int32)) % self.held.count

    def _passed_on(self, arrays: Any) -> Any:
        return lax.ppermute(arrays, AXIS, [(i, (i + 1) % self.held.count) for i in range(self.held.count)])


def _zero_tables(problem: Problem) -> tuple[Array, ...]:
    return tuple(jnp.zeros(problem.scope.tables[n].shape, jnp.float32) for n in problem.learned)


def _has_pairs(problem: Problem) -> Array:
    outline = widened(problem.terms.mask, lambda part: not lookups.is_irregular(part, problem.scope))
    return jnp.any(Classifier(outline, problem.scope, TILE, TILE).classify()[0])


@dataclass(frozen=True)
class InGroupsOfHeads(Backend):
    """A few key heads at a time, so that a ring's float32 sums take a fraction of what the call's arrays do."""

    backend: Backend

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self._each(self.backend.forward, problem, inputs)  # type: ignore[no-any-return]

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        return self._each(self.backend.backward, problem, inputs, saved, cotangents)  # type: ignore[no-any-return]

    @staticmethod
    def _each(function: Any, problem: Problem, *given: Any) -> Any:
        key_heads, size = given[0].key.shape[1], 4 * given[0].query.size
        count = next((n for n in range(1, key_heads) if key_heads % n == 0 and size <= n * _GROUP_BYTES), key_heads)
        if count == 1:
            return function(problem, *given)
        view = View(problem, {"h": Own(count, problem.scope.heads // count)})

        def one_group(totals: Any, number: Array) -> tuple[Any, Any]:
            def own(x: Array) -> Array:
                axis = min(x.ndim - 1, 1)
                return Own(count, x.shape[axis] // count).cut(x, number, axis, 1)

            results = function(view.at({"h": number}), *jax.tree.map(own, given))
            if not problem.learned:
                return totals, results
            return summed(totals, view.joined(results.operands, {"h": number})), results._replace(operands=())

        totals, results = lax.scan(one_group, _zero_tables(problem), jnp.arange(count, dtype=jnp.int32))
        results = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1).reshape(x.shape[1], -1, *x.shape[3:]), results)
        return results._replace(operands=totals) if problem.learned else results
