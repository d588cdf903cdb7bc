"""A backend on the shards of a call: on all of them under `shard_map`, or on the one that a process holds.

Both run one program, which gets its shard's number at run time, and exchanges tokens by JAX's collectives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends import Backend
from jax_kernels.compose import exchanges, lists, reach
from jax_kernels.compose.exchanges import Own
from jax_kernels.compose.nearby import WithNearbyKeys
from jax_kernels.compose.ring import InGroupsOfHeads, Ring
from jax_kernels.compose.view import Slice, View
from jax_kernels.expr import block_maps
from jax_kernels.plan.faulty import WithFaults
from jax_kernels.problem import Problem
from jax_kernels.records import AXES, Cotangents, Gradients, Inputs, Saved
from jax_kernels.target import Shards

_OF_SIDES = {"b": "batch", "h": "heads", "q": exchanges.AXIS, "kv": exchanges.AXIS}
_OF_AXES = {"B": "batch", "H": "heads", "Hkv": "heads", "Lq": exchanges.AXIS, "Lkv": exchanges.AXIS}


@dataclass(frozen=True)
class _Exchanging(Backend):
    """It takes the view's problem and the shard's own arrays, and gives the shard's own results."""

    backend: Backend
    plan: reach.Plan
    number: Array

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self._moved("give_back", self.backend.forward(problem, self._moved("fetch", inputs)))  # type: ignore[no-any-return]

    def backward(self, problem: Problem, inputs: Inputs, *others: Any) -> Gradients:  # type: ignore[override]
        fetched = (self._moved("fetch", record) for record in (inputs, *others))
        return self._moved("give_back", self.backend.backward(problem, *fetched))  # type: ignore[no-any-return]

    def _moved(self, method: str, record: Any) -> Any:
        def one(name: str, array: Array) -> Array:
            exchange = self.plan.keys if "Lkv" in AXES[name] else self.plan.queries
            return getattr(exchange, method)(array, self.number) if _has_tokens(name) else array

        return _by_slot(one, record)


@dataclass(frozen=True)
class _Sharded(Backend):
    backend: Backend
    shards: Shards

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self._run("forward", problem, [inputs])  # type: ignore[no-any-return]

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        return self._run("backward", problem, [inputs._replace(sinks=None), saved, cotangents])  # type: ignore[no-any-return]

    def _run(self, method: str, problem: Problem, given: list[Any]) -> Any:
        raise NotImplementedError

    def _planned(self, problem: Problem, has_every_key: bool = False) -> tuple[View, Callable[[Array], Backend]]:
        """(the view; from a shard's number along the sequence, its backend). Only lists that can be walked stay."""
        mask, scope = problem.terms.mask, problem.scope
        kept = lists.of_queries(mask, scope)
        scope = block_maps.mapped(scope, *(x for x in mask.walk() if scope.reads_lists(x) and x not in kept))
        problem = replace(problem, scope=scope)
        plan = reach.choose(problem, self.shards.sequence, has_every_key)
        even = {
            side: Own(count, ceil_div(scope.sizes[side], count))
            for side, count in zip("bh", self.shards[:2], strict=True)
        }

        def of_shard(number: Array) -> Backend:
            backend = self.backend
            if plan.nearby:
                backend = WithNearbyKeys(backend, plan.nearby, self.shards.sequence, number)
            if plan.ring:
                return InGroupsOfHeads(_Exchanging(WithFaults(Ring(backend, plan.ring, number)), plan, number))
            return _Exchanging(WithFaults(backend), plan, number)

        return View(problem, even | {"q": plan.queries, "kv": plan.keys}), of_shard


class OnOneShard(_Sharded):
    """It takes the whole problem and the shard's arrays, of which the keys may be all there are.

    The gradients of the tables, and of such keys, are this shard's terms of their sums.
    """

    def _run(self, method: str, problem: Problem, given: list[Any]) -> Any:
        view, of_shard = self._planned(problem, has_every_key=given[0].key.shape[2] == problem.scope.kv_len)
        numbers = {side: given[0].shard[min(axis, 2)] for axis, side in enumerate(_OF_SIDES)}
        given[0] = Inputs(*given[0][:4])  # the problem has the others as tables
        results = getattr(of_shard(numbers["q"]), method)(view.at(numbers), *given)
        return results._replace(operands=view.joined(results.operands, numbers)) if problem.learned else results


class OnEachShard(_Sharded):
    """It takes whole arrays."""

    def _run(self, method: str, problem: Problem, given: list[Any]) -> Any:
        shards, (view, of_shard) = self.shards, self._planned(problem)
        lengths = {"Lq": problem.scope.q_len, "Lkv": problem.scope.kv_len}

        def body(shares: Sequence[Any], numbers: Array, own: list[Any]) -> Any:
            if method == "backward" and shards.sequence > 1:  # or the forward's fetched keys may stay alive
                own = lax.optimization_barrier(own)
            fetchers = [functools.partial(view.fetched, piece, numbers[0]) for piece in view.slices]
            tables = [fetch(share) for fetch, share in zip(fetchers, shares, strict=True)]
            results, of_tables = getattr(of_shard(numbers[0]), method)(view.problem(tables), *own), []
            if isinstance(results, Gradients):
                learned = zip(view.learned, results.operands, strict=True)
                of_tables = [_given_back(fetchers[n], view.slices[n], shares[n], x) for n, x in learned]
                results = results._replace(operands=())
            return results, of_tables

        def padded(name: str, array: Array) -> Array:
            return pad_to_multiple(array, shards.sequence, 2) if _has_tokens(name) else array

        given = [_by_slot(padded, record) for record in (Inputs(*given[0][:4]), *given[1:])]
        table_specs = list(map(_table_spec, view.slices))
        mapped = jax.shard_map(
            body,
            mesh=AbstractMesh(tuple(shards[n] for n in shards.order), tuple(shards._fields[n] for n in shards.order)),  # type: ignore[misc]
            in_specs=(table_specs, PartitionSpec(exchanges.AXIS), [_by_slot(_spec, record) for record in given]),
            out_specs=(PartitionSpec("batch", "heads", exchanges.AXIS), [table_specs[n] for n in view.learned]),
            check_vma=False,
        )
        results, of_slices = mapped(view.tables(), jnp.arange(shards.sequence, dtype=jnp.int32), given)
        results = _by_slot(lambda name, x: x[:, :, : lengths[AXES[name][2]]], results)
        return results._replace(operands=view.joined(of_slices)) if problem.learned else results


def _has_tokens(name: str) -> bool:
    return not {"Lq", "Lkv"}.isdisjoint(AXES[name])


def _given_back(fetch: Callable[[Array], Array], piece: Slice, share: Array, gradient: Array) -> Array:
    """From the gradient of what a shard fetched of a table to that of its own share."""
    (own,) = jax.vjp(fetch, share.astype(jnp.float32))[1](gradient)
    return lax.psum(own, tuple(sorted(set(_OF_SIDES.values()) - set(_table_spec(piece)))))


def _table_spec(piece: Slice) -> PartitionSpec:
    names = {axis.number: _OF_SIDES[axis.side] for axis in piece.divided}
    return PartitionSpec(*map(names.get, range(max(names, default=-1) + 1)))


def _spec(name: str, array: Array) -> PartitionSpec:
    """A key that the examples share is not divided among them."""
    axes = zip(AXES[name], array.shape, strict=True)
    return PartitionSpec(
        *(None if (axis, size) == ("B", 1) and "Lkv" in AXES[name] else _OF_AXES.get(axis) for axis, size in axes)
    )


def _by_slot(change: Callable[[str, Array], Any], record: Any) -> Any:
    return jax.tree.map_with_path(lambda path, array: change(path[0].name, array), record)
