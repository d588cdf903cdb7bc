"""A backend on the shards of a call: on all of them under `shard_map`, or on the one that a process holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_kernels.arrays import Array
from jax_kernels.backends import Backend
from jax_kernels.compose import exchanges, reach
from jax_kernels.compose.exchanges import Own
from jax_kernels.compose.view import Slice, View
from jax_kernels.problem import Problem
from jax_kernels.records import AXES, Cotangents, Gradients, Inputs, Saved
from jax_kernels.target import Shards

_OF_SIDES = {"b": "batch", "h": "heads", "q": exchanges.AXIS, "kv": exchanges.AXIS}
_OF_AXES = {"B": "batch", "H": "heads", "Hkv": "heads", "Lq": exchanges.AXIS, "Lkv": exchanges.AXIS}


def _even(problem: Problem, shards: Shards) -> dict[str, Own]:
    return {side: Own(count, problem.scope.sizes[side] // count) for side, count in zip("bhq", shards[:3], strict=True)}


@dataclass(frozen=True)
class OnOneShard(Backend):
    """It takes the whole problem and the shard's arrays, which hold every key. The runtime moves the tensors."""

    backend: Backend
    shards: Shards

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self.backend.forward(View(problem, _even(problem, self.shards)).at(self._numbers), inputs)

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        """The gradients of the keys and of the tables are this shard's terms of their sums."""
        view = View(problem, _even(problem, self.shards))
        gradients = self.backend.backward(view.at(self._numbers), inputs, saved, cotangents)
        return gradients._replace(operands=view.joined(gradients.operands, self._numbers))

    @property
    def _numbers(self) -> dict[str, int]:
        return dict(zip("bhq", self.shards.own, strict=True))


@dataclass(frozen=True)
class OnEachShard(Backend):
    """It takes whole arrays."""

    backend: Backend
    shards: Shards

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self._map(self.backend.forward, problem, [inputs], fetches_anew=False)

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        """Unless it fetches anew, the compiler may keep the forward's keys alive, in every layer."""
        given = [inputs._replace(sinks=None), saved, cotangents]
        return self._map(self.backend.backward, problem, given, fetches_anew=self.shards.sequence > 1)

    def _map(self, function: Callable[..., Any], problem: Problem, given: list[Any], fetches_anew: bool) -> Any:
        shards = self.shards
        queries, keys = reach.choose(problem.terms.mask, problem.scope, shards.sequence)
        view = View(problem, _even(problem, shards) | {"q": queries, "kv": keys})
        given[0] = given[0]._replace(seed=None, operands=())  # the problem has them as tables

        def exchanged(method: str, record: Any, number: Array) -> Any:
            def one(name: str, array: Array) -> Array:
                exchange = keys if "Lkv" in AXES[name] else queries
                return getattr(exchange, method)(array, number) if {"Lq", "Lkv"} & set(AXES[name]) else array

            return _by_slot(one, record)

        def body(shares: Sequence[Any], numbers: Array, own: list[Any]) -> Any:
            own = lax.optimization_barrier(own) if fetches_anew else own
            fetched = [exchanged("fetch", record, numbers[0]) for record in own]
            results, of_tables = function(view.problem(shares, numbers[0]), *fetched), []
            if isinstance(results, Gradients):
                learned = zip(view.learned, results.operands, strict=True)
                of_tables = [_given_back(view, view.slices[n], shares[n], x, numbers[0]) for n, x in learned]
                results = results._replace(operands=())
            return exchanged("give_back", results, numbers[0]), of_tables

        table_specs = list(map(_table_spec, view.slices))
        mapped = jax.shard_map(
            body,
            mesh=AbstractMesh(tuple(shards[n] for n in shards.order), tuple(shards._fields[n] for n in shards.order)),  # type: ignore[misc]
            in_specs=(table_specs, PartitionSpec(exchanges.AXIS), [_by_slot(_spec, record) for record in given]),
            out_specs=(PartitionSpec("batch", "heads", exchanges.AXIS), [table_specs[n] for n in view.learned]),
            check_vma=False,
        )
        results, of_slices = mapped(view.tables(), jnp.arange(shards.sequence, dtype=jnp.int32), given)
        return results._replace(operands=view.joined(of_slices)) if problem.learned else results


def _given_back(view: View, piece: Slice, share: Array, gradient: Array, number: Array) -> Array:
    """From the gradient of what a shard fetched of a table to that of its own share."""
    (own,) = jax.vjp(functools.partial(view.fetched, piece, number=number), share.astype(jnp.float32))[1](gradient)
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
