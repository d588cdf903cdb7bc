"""A backend over a mesh: it runs once on each shard, under `shard_map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_kernels.arrays import Array
from jax_kernels.distributed import exchanges
from jax_kernels.distributed.partition import Partition, Shards
from jax_kernels.problem import Problem
from jax_kernels.records import AXES, Cotangents, Gradients, Inputs, Saved

_MESH_AXES = {"B": "batch", "H": "heads", "Hkv": "heads", "Lq": exchanges.AXIS, "Lkv": exchanges.AXIS}


@dataclass(frozen=True)
class OnEachShard:
    """It has a backend's two functions, for whole arrays."""

    backend: Any
    shards: Shards

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self._map(self.backend.forward, problem, [inputs], fetches_anew=False)

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        """Unless it fetches anew, the compiler may keep the forward's views alive, in every layer."""
        given = [inputs._replace(sinks=None), saved, cotangents]
        return self._map(self.backend.backward, problem, given, fetches_anew=self.shards.sequence > 1)

    def _map(self, function: Callable[..., Any], problem: Problem, given: list[Any], fetches_anew: bool) -> Any:
        partition = Partition(problem, self.shards)
        given[0] = given[0]._replace(seed=None, operands=())  # the problem has them as tables

        def exchanged(method: str, record: Any, shard: Array) -> Any:
            def one(name: str, array: Array) -> Array:
                exchange = partition.keys if "Lkv" in AXES[name] else partition.queries
                return getattr(exchange, method)(array, shard) if {"Lq", "Lkv"} & set(AXES[name]) else array

            return _by_slot(one, record)

        def body(tables: Sequence[Array | None], number: Array, own: list[Any]) -> Any:
            own = lax.optimization_barrier(own) if fetches_anew else own
            views = [exchanged("fetch", record, number[0]) for record in own]
            results, of_tables = function(partition.problem(tables, number[0]), *views), ()
            if isinstance(results, Gradients):
                results, of_tables = results._replace(operands=()), results.operands
            return exchanged("give_back", results, number[0]), partition.give_back(tables, of_tables, number[0])

        tables, table_specs = partition.inputs()
        specs = [_by_slot(_spec, record) for record in given]
        mapped = jax.shard_map(
            body,
            mesh=self.shards.mesh(),
            in_specs=(table_specs, PartitionSpec(exchanges.AXIS), specs),
            out_specs=(PartitionSpec("batch", "heads", exchanges.AXIS), [table_specs[n] for n in partition.learned]),
            check_vma=False,
        )
        results, of_slices = mapped(tables, jnp.arange(self.shards.sequence, dtype=jnp.int32), given)
        return results._replace(operands=partition.joined(of_slices)) if problem.learned else results


def _spec(name: str, array: Array) -> PartitionSpec:
    """A key that the examples share is not divided among them."""
    axes = zip(AXES[name], array.shape, strict=True)
    return PartitionSpec(
        *(None if (axis, size) == ("B", 1) and "Lkv" in AXES[name] else _MESH_AXES.get(axis) for axis, size in axes)
    )


def _by_slot(change: Callable[[str, Array], Any], record: Any) -> Any:
    return jax.tree.map_with_path(lambda path, array: change(path[0].name, array), record)
