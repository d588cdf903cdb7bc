"""What a call must do whatever its kernels are: products for the pairs that attend, and bytes that have to move."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels import addressing, attention, compat, matmul, records
from jax_kernels.arrays import Array, bytes_of
from jax_kernels.expr import block_maps
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.model import graph
from jax_kernels.model.copies import LANES
from jax_kernels.records import Inputs
from jax_kernels.target import Target

_MOST_PAIRS = 1 << 26  # that are looked at; of a larger mask, a sample of the queries is
_PAIRS_AT_ONCE = 1 << 21
_FEWEST_ROWS = 16


class Demand(NamedTuple):
    flops: float  # at the matrix unit's peak in bfloat16
    moved: float  # bytes
    pairs: float = 0  # that attend
    flops_a_pair: float = 0


class Attended(NamedTuple):
    pairs: float
    keys: float  # of all examples and key heads, those that some query attends to


def _weight(dtype: Any, width: int, target: Target) -> float:
    """Float32's precision takes six passes, and a narrow product fills only half of a wide unit."""
    return (1 if dtype == jnp.bfloat16 else 6) * (target.chip.mxu_width / LANES if width <= LANES else 1)


def of_matmul(fn: Any, product: matmul.Product, target: Target, arrays: Sequence[Any], result: Any) -> Demand:
    first, second, third, fourth = arrays
    (height, width), count = product.block, third.shape[0]
    dense = [(fourth, width)] if fn is matmul.multiply else [(first, height), (second, width)]
    length = dense[0][0].shape[1]
    moved = sum(min(x.shape[0], count * side) * length * x.dtype.itemsize for x, side in dense)
    moved += bytes_of(result) + (bytes_of(first) if fn is matmul.multiply else 0)
    return Demand(2 * count * height * width * length * _weight(first.dtype, max(width, length), target), moved)


def of_attention(fn: Any, options: attention.Options, target: Target, arrays: Sequence[Any], seen: Attended) -> Demand:
    inputs = records.unflatten(Inputs, options.slots, arrays)
    query, key, value = inputs.query, inputs.key, inputs.value
    is_backward, widths = fn is attention.backward, (key.shape[3], value.shape[3])
    products = (3, 2) if is_backward else (1, 1)
    flops = [2 * count * width for count, width in zip(products, widths, strict=True)]
    weighted = sum(own * _weight(query.dtype, width, target) for own, width in zip(flops, widths, strict=True))
    all_keys = int(np.prod(key.shape[:3]))
    tokens = int(np.prod(query.shape[:3])) * (1 + is_backward) + min(seen.keys, all_keys) + all_keys * is_backward
    return Demand(seen.pairs * weighted, tokens * sum(widths) * query.dtype.itemsize, seen.pairs, sum(flops))


class _RowScope(Scope):
    """Makes only those rows of a listed map that are read, since the whole may not fit."""

    def take(self, node: Expr, *indices: Array) -> Array:
        if not self.reads_lists(node) or any("kv" in index.reads for index in node.args[:-1]):
            return super().take(node, *indices)
        shape = self.tables[node.value].shape
        *row, block = (
            jnp.clip(index, 0, size - 1) + jnp.zeros((1, 1, 1, 1), jnp.int32)
            for index, size in zip(indices, shape, strict=True)
        )
        rows = block_maps.listed(self.tables[node.value].indices[tuple(row)][..., 0, :], shape[-1])
        return jnp.take_along_axis(rows, block, -1)


def attended(
    options: attention.Options, target: Target, arrays: Sequence[Any], argument: Callable[[int], Any]
) -> Attended:
    """`arrays` are shapes, and `argument(n)` gives the values of one that the mask reads."""
    shapes = records.unflatten(Inputs, options.slots, arrays)
    batch, heads, q_len, kv_len = options.sizes(shapes)
    key_heads = addressing.load(options.address)(shapes.key, shapes.pages).shape[1]

    def count(*arrays: Array) -> tuple[Array, Array]:
        problem = attention.pose(options, target, records.unflatten(Inputs, options.slots, arrays))
        mask = problem.terms.mask
        scope = _RowScope(*(getattr(problem.scope, field.name) for field in dataclasses.fields(Scope)))
        groups = scope.groups(mask)
        in_row = groups[0] * groups[1] * kv_len
        rows = min(q_len, max(_FEWEST_ROWS, _MOST_PAIRS // in_row))
        at_once = max(n for n in range(1, max(1, min(rows, _PAIRS_AT_ONCE // in_row)) + 1) if rows % n == 0)
        edges = np.arange(rows + 1) * q_len // rows  # one query from each stretch stands for all of it
        sample = np.random.default_rng(0).integers(edges[:-1], edges[1:], dtype=np.int32)

        def add(seen: Array, some: Array) -> tuple[Array, Array]:
            pairs = scope.pairs(mask, some)
            return seen | pairs.any(2), pairs.sum(3, dtype=jnp.int32).mean((0, 1))

        seen, keys_of_rows = lax.scan(add, jnp.zeros((*groups, kv_len), bool), sample.reshape(-1, at_once))
        of_key_heads = seen.reshape(groups[0], min(groups[1], key_heads), -1, kv_len).any(2)
        return (keys_of_rows.ravel() * np.diff(edges)).sum(), of_key_heads.mean()

    traced = jax.make_jaxpr(count)(*arrays)
    body = graph.read(traced)
    needed = graph.ancestors(body.outputs)
    values = {number: argument(number) for number, value in enumerate(body.inputs) if value in needed}

    def on_values(values: dict[int, Array]) -> tuple[Array, Array]:
        return count(*(values[n] if n in values else jnp.zeros(x.shape, x.dtype) for n, x in enumerate(arrays)))

    pairs, share_of_keys = jax.jit(on_values, compiler_options=compat.compiler_options(Target("cpu")))(values)
    return Attended(float(pairs) * batch * heads, float(share_of_keys) * batch * key_heads * kv_len)
