"""`attention.forward` and `attention.backward` over a mesh, for a partitioner that cannot split a kernel by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_kernels import attention, backends
from jax_kernels.attention import BACKWARD_ARRAYS, Options
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running
from jax_kernels.distributed import exchanges
from jax_kernels.distributed.partition import Partition, Shards
from jax_kernels.expr.nodes import Array
from jax_kernels.problem import Problem
from jax_kernels.target import Target

_TOKENS = PartitionSpec("batch", "heads", exchanges.AXIS)


def forward(
    static: tuple[Options, Shards], target: Target, query: Array, key: Array, value: Array, *extras: Array
) -> tuple[Array, ...]:
    options, shards = static
    sinks, operands = attention.split(options, extras)
    partition = Partition(attention.pose(options, target, query, key, operands), shards)
    backend = backends.load(options.backend, target, "attention")
    queries, keys = partition.queries, partition.keys

    def on_shard(problem: Problem, shard: Array, tokens: Sequence[Array], sinks: Array | None) -> list[Array]:
        views = [route.fetch(x, shard) for route, x in zip((queries, keys, keys), tokens, strict=True)]
        out, *state = (queries.give_back(x, shard) for x in backend.forward(problem, *views, sinks))
        return [out, softmax.log_sum_exp(problem.terms, Running(*state)), *state]

    return _on_each_shard(on_shard, partition, shards, (query, key, value), sinks)


def backward(static: tuple[Options, Shards], target: Target, *arrays: Array) -> tuple[Array, ...]:
    options, shards = static
    query, key, _, *results = arrays[:BACKWARD_ARRAYS]
    sinks, operands = attention.split(options, arrays[BACKWARD_ARRAYS:])
    whole = attention.pose(options, target, query, key, operands)
    partition = Partition(whole, shards)
    backend = backends.load(options.backend, target, "attention")
    input_routes = (partition.queries, partition.keys, partition.keys)

    def on_shard(problem: Problem, shard: Array, tokens: Sequence[Array], _: None) -> list[Array]:
        if shards.sequence > 1:  # else the compiler may keep the forward's views alive, in every layer
            tokens = lax.optimization_barrier(tokens)
        all_routes = (*input_routes, *[partition.queries] * len(results))
        grads = backend.backward(problem, *(r.fetch(x, shard) for r, x in zip(all_routes, tokens, strict=True)))
        return [route.give_back(grad, shard) for route, grad in zip(input_routes, grads, strict=True)]

    grads = _on_each_shard(on_shard, partition, shards, arrays[:BACKWARD_ARRAYS], None)
    return grads if sinks is None else (*grads, attention.sink_gradient(whole.terms, sinks, *results))


def _on_each_shard(
    fn: Callable[..., list[Array]], partition: Partition, shards: Shards, tokens: Sequence[Array], sinks: Any
) -> tuple[Array, ...]:
    def body(tables: Sequence[Array | None], number: Array, *arguments: Any) -> list[Array]:
        return fn(partition.problem(tables, number[0]), number[0], *arguments)

    tables, table_specs = partition.inputs()
    mapped = jax.shard_map(
        body,
        mesh=AbstractMesh(tuple(shards), Shards._fields),
        in_specs=(table_specs, PartitionSpec(exchanges.AXIS), _TOKENS, PartitionSpec("heads")),
        out_specs=_TOKENS,
        check_vma=False,
    )
    return tuple(mapped(tables, jnp.arange(shards.sequence, dtype=jnp.int32), tokens, sinks))
