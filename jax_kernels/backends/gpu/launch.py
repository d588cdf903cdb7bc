"""All that is particular to Pallas' Triton backend: starting a kernel, and its reads and writes.

A kernel sees whole arrays, as pointers. Each value in it has sides that are powers of two, so a tile may
overhang its array. Triton checks no bounds: `Span` says where that can happen, and the access is masked there.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jax_kernels.arrays import Array, bytes_of
from jax_kernels.target import Target

SMALLEST_SIDE = 16  # of a matmul's operands


class Resources(NamedTuple):
    warps: int
    stages: int  # of a loop's pipeline: each holds one iteration's operands in shared memory


class Span(NamedTuple):
    """`size` indices of one axis."""

    first: Any
    size: int
    may_overhang: bool

    def indices(self, axis: int = 0, rank: int = 1) -> Array:
        shape = tuple(self.size if other == axis else 1 for other in range(rank))
        return self.first + lax.broadcasted_iota(jnp.int32, shape, axis)


def side_for(length: int) -> int:
    """The smallest tile that holds so many."""
    return max(pl.next_power_of_2(length), SMALLEST_SIDE)


def whole(length: int) -> Span:
    return Span(0, side_for(length), side_for(length) != length)


def nth(number: Any, size: int, length: int) -> Span:
    """One of the tiles that cover an axis."""
    return Span(number * size, size, length % size != 0)


def read(ref: Any, *where: Any, padding: float = 0) -> Array:
    """`where` has an integer or a Span for each axis."""
    index, inside = _access(ref, where)
    if inside is None:
        return ref[index]
    index = tuple(jnp.int32(at) if isinstance(at, int) else at for at in index)  # the interpreter needs that here
    return pltriton.load(ref.at[index], mask=inside, other=jnp.full(inside.shape, padding, ref.dtype))


def vectors(ref: Any, example: Array, head: Array, tokens: Span) -> Array:
    """[tokens, width] of a [B or 1, H, L, D] array, with zeros past its ends."""
    return read(ref, example if ref.shape[0] > 1 else 0, head, tokens, whole(ref.shape[3]))


def gathered(ref: Any, rows: Array, exists: Array) -> Array:
    """[tokens, width] of an [all, D] array, at `rows` of [tokens, 1], with zeros for what does not exist."""
    columns = whole(ref.shape[1]).indices(1, 2)
    return jnp.where(exists & (columns < ref.shape[1]), ref[rows, jnp.minimum(columns, ref.shape[1] - 1)], 0)


def write(ref: Any, tile: Array, *where: Any) -> None:
    index, inside = _access(ref, where)
    if inside is None:
        ref[index] = tile.astype(ref.dtype)
    else:
        pltriton.store(ref.at[index], tile.astype(ref.dtype), mask=inside)


def _access(ref: Any, where: tuple[Any, ...]) -> tuple[tuple[Any, ...], Array | None]:
    """(the index, which of its elements exist unless all do)."""
    index = tuple(_slice(at) if isinstance(at, Span) else at for at in where)
    spans = [(at, length) for at, length in zip(where, ref.shape, strict=True) if isinstance(at, Span)]
    tests = [span.indices(axis, len(spans)) < length for axis, (span, length) in enumerate(spans) if span.may_overhang]
    if not tests:
        return index, None
    return index, jnp.broadcast_to(functools.reduce(operator.and_, tests), [span.size for span, _ in spans])


def _slice(span: Span) -> Any:
    # Pallas refuses an overhang that it can see, so such a slice gets a traced start.
    return pl.ds(jnp.asarray(span.first, jnp.int32) if span.may_overhang else span.first, span.size)


def launch(
    kernel: Callable[[SimpleNamespace], None],
    inputs: Mapping[str, Array],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    *,
    name: str,
    grid: tuple[int, ...],
    resources: Resources,
    target: Target,
    flops: int,
    transcendentals: int = 0,
) -> list[Array]:
    """Runs `kernel(refs)` at each point of the grid. `refs` has an attribute for each input and output."""

    def named(*refs: Any) -> None:
        kernel(SimpleNamespace(**dict(zip([*inputs, *outputs], refs, strict=True))))

    call = pl.pallas_call(
        named,
        out_shape=list(outputs.values()),
        grid=grid,
        compiler_params=pltriton.CompilerParams(num_warps=resources.warps, num_stages=resources.stages),
        interpret=target.interpret("cuda"),
        cost_estimate=pl.CostEstimate(
            flops=flops,
            transcendentals=transcendentals,
            bytes_accessed=bytes_of(*inputs.values(), *outputs.values()),
        ),
        name=name,
    )
    return list(call(*inputs.values()))
