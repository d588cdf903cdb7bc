"""What the one body of attention asks of a walk, whether that goes by tiles or by lists.

A *row* is some queries, and each of its *steps* some keys. As the products take them, a row's arrays are
[n, queries, width] and a step's [n, keys, width], where each of the n has one key head.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.addressing import Address
from jax_kernels.arrays import Array, element
from jax_kernels.biases import sums
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr.nodes import Expr, evaluate
from jax_kernels.problem import Problem, Terms

State = TypeVar("State")


class Walk(Protocol):
    problem: Problem
    terms: Terms  # as its steps work them out
    revisits: bool  # a query may be in several rows

    def to_rows(self, x: Array, padding: float = 0) -> Array:
        """From [B, H, Lq, ...]."""

    def from_rows(self, x: Array) -> Array: ...

    def each_row(self, visit: Callable[[Row, State], State], state: State) -> State: ...

    def blank_sums(self, bias: Bias) -> Array:
        return jnp.zeros(self.problem.scope.tables[bias.table].shape, jnp.float32)

    def gradient(self, bias: Bias, total: Array) -> Array:
        """From the sums, in the shape of the bias's table."""
        return total


class Row(Protocol):
    def read(self, rows: Array) -> Array:
        """In float32."""

    def write(self, rows: Array, own: Array) -> Array: ...

    def stacked(self, x: Array) -> Array:
        """As the products take it."""

    def by_head(self, x: Array) -> Array:
        """As positions broadcast against it."""

    def each_step(self, visit: Callable[[Step, State], State], state: State) -> State: ...


class Step:
    """Keys and values come as [all of them, width]. Their gradients are in order, whatever their address."""

    walk: Walk
    address: Address
    heads: Array  # [n, 1], the key heads, counted on through the examples
    slots: Any  # of the address
    tiles = 1  # into which the keys fall
    allowed: Array
    visible: Array | None  # [n or 1, keys, 1]: false only for a key that no query attends to

    @property
    def positions(self) -> Mapping[str, Array]:
        raise NotImplementedError

    def leaf(self, node: Expr, *indices: Array) -> Array:
        """What `nodes.evaluate` asks for."""
        scope = self.walk.problem.scope
        if isinstance(node.value, Bias):
            indices = node.value.kind.indices(self.positions, scope.kv_len, indices)
            return scope.take(Expr("take", value=node.value.table), *indices)
        return scope.take(node, *indices) if node.is_take else self.positions[node.op]

    def read(self, array: Array) -> Array:
        rows = self.address.rows(self.heads, self.slots)
        found = element(array, rows.reshape(-1)).reshape(*rows.shape, -1)
        if found.dtype == np.int16:  # the bits of a pool in bfloat16, which XLA:CPU would widen whole
            return lax.bitcast_convert_type(found.astype(jnp.int32) << 16, jnp.float32)
        return found.astype(jnp.float32)

    def read_visible(self, array: Array) -> Array:
        """With zeros for the keys that no query attends to."""
        return self.read(array) if self.visible is None else jnp.where(self.visible, self.read(array), 0.0)

    def add(self, total: Array, columns: Array) -> Array:
        """`columns` is [n, width, keys]. XLA would fold a plain transpose back into its product."""
        count, width, _ = columns.shape
        return self._add(total, jnp.moveaxis(columns.reshape(count, width, self.tiles, -1), 1, 3).reshape(-1, width))

    def _add(self, total: Array, terms: Array) -> Array:
        rows = self.heads * self.walk.problem.scope.kv_len + self.address.positions(self.slots)
        return total.at[rows.reshape(-1)].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

    def add_to_bias(self, total: Array, bias: Bias, pairs: Array) -> Array:
        """`pairs` is 0 for all padding."""
        given = () if bias.kind.axes else tuple(evaluate(x, self.leaf) for x in self.walk.terms.biases[bias].args)
        found = bias.kind.indices(self.positions, self.walk.problem.scope.kv_len, given)
        indices = tuple(lax.clamp(0, jnp.int32(x), size - 1) for x, size in zip(found, total.shape, strict=True))
        if self.walk.problem.target.platform == "cuda":
            return total + sums.by_index(total.shape, indices, pairs)
        shape = np.broadcast_shapes((1,) * pairs.ndim, *(index.shape for index in indices))
        shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
        return total.at[tuple(jnp.broadcast_to(x, shape) for x in indices)].add(pairs.sum(shared, keepdims=True))
