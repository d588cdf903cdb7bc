"""DTensor inputs: each process attends with its own queries, under masks that are written for the whole tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jax_kernels.arrays import ceil_div
from jax_kernels.records import Results
from jax_kernels.target import Shards
from torch_bsattn import _checks, _compat
from torch_bsattn._mask.operands import Operand, Sizes

_COUNTED = ("examples", "heads", "tokens")  # by the query's axes that can be sharded


def _torch() -> Any:
    """None until the user has imported it, which takes a second and fails in some builds of torch."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(tensor: object) -> bool:
    return _torch() is not None and isinstance(tensor, _torch().DTensor)


class Undivided:
    """The same steps for ordinary tensors."""

    def placement(self) -> str:
        return ""

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query, self.table("key", key, ()), self.table("value", value, ())

    def sizes(self, own: Sizes) -> Sizes:
        return own

    def table(self, name: str, tensor: Tensor, axes: tuple[str, ...]) -> Tensor:
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor but the query is not; pass DTensors for all, or `.full_tensor()`.")
        return tensor

    def operands(self, operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
        return tuple([x.changed(self.table(x.name, x.tensor, x.axes), x.shifted) for x in operands])

    def own_heads(self, sinks: Tensor) -> Tensor:
        return sinks

    def results(self, own: Results) -> Results:
        return own


class Division(Undivided):
    """How the query is sharded, and with it the call."""

    def __init__(self, query: Any) -> None:
        self._mesh, self._placements, self._shape = query.device_mesh, query.placements, tuple(query.shape[:3])
        self._divides = _sharded_axes("query", query)  # for each axis of the mesh
        self._counts, self._numbers = [1, 1, 1], [0, 0, 0]
        coordinate = self._mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("this process is not in the query's mesh; call attention only on the ranks that are.")
        for of_mesh, axis in enumerate(self._divides):
            if axis is not None:
                size, number = self._mesh.size(of_mesh), coordinate[of_mesh]
                self._counts[axis], self._numbers[axis] = self._counts[axis] * size, self._numbers[axis] * size + number

    def inputs(self, query: Any, key: Any, value: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Each shard is padded to the size of the first."""
        self._kv_len = key.shape[2]
        own = self._padded("query", query, query.to_local(), (0, 1, 2))
        return own, self._keys("key", key), self._keys("value", value)

    def sizes(self, own: Sizes) -> Sizes:
        return Sizes(*(*self._shape, self._kv_len))

    def placement(self) -> str:
        """It is the same in every process."""
        order = [n for axis in (0, 1, 2, None) for n, divided in enumerate(self._divides) if divided == axis]
        ranks, (batch, heads, sequence) = _ranks(self._mesh, tuple(order)), self._counts
        sizes = tuple([_checks.integer("a DTensor's size", size) for size in (*self._shape, self._kv_len)])
        return Shards(
            batch, heads, sequence, len(ranks) // (batch * heads * sequence), devices=ranks, sizes=sizes
        ).text()

    def table(self, name: str, tensor: Any, axes: tuple[str, ...]) -> Tensor:
        """In its whole shape. If it is sharded like the query's examples or heads, the others' parts are zeros."""
        if not is_dtensor(tensor):
            if tensor.requires_grad and torch.is_grad_enabled() and max(self._counts) > 1:
                raise TypeError(
                    f"{name} requires a gradient and is no DTensor, so each process would get only its own part of "
                    "that; pass `distribute_tensor(tensor, query.device_mesh)`."
                )
            return tensor  # type: ignore[no-any-return]
        self._check_mesh(name, tensor)
        kept: list[int | None] = [None for _ in self._divides]
        ends = [0] * (2 * tensor.dim())
        for axis in (0, 1):
            names = [name for name in (("batch",), ("heads", "groups"))[axis] if name in axes]
            own = axes.index(names[0]) if names else None
            if own is None or tensor.shape[own] % self._counts[axis] or self._shape[axis] % self._counts[axis]:
                continue
            if [_is_shard(x, own) for x in tensor.placements] == [x == axis for x in self._divides]:
                kept = [own if x == axis else earlier for x, earlier in zip(self._divides, kept)]  # noqa: B905 - dynamo
                span, number = tensor.shape[own] // self._counts[axis], self._numbers[axis]
                ends[-2 * own - 2], ends[-2 * own - 1] = number * span, (self._counts[axis] - 1 - number) * span
        local = self._local(tensor, kept)
        return F.pad(local, ends) if any(ends) else local

    def own_heads(self, sinks: Tensor) -> Tensor:
        return F.pad(sinks, (0, -len(sinks) % self._counts[1])).unflatten(0, (self._counts[1], -1))[self._numbers[1]]

    def results(self, own: Results) -> Results:
        def placed(local: Tensor) -> Tensor:
            shape = (*self._shape, *local.shape[3:])
            for axis, span in enumerate(local.shape[:3]):
                if shape[axis] % self._counts[axis]:
                    local = local.narrow(axis, 0, min(span, max(shape[axis] - self._numbers[axis] * span, 0)))
            strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
            return _torch().DTensor.from_local(
                local.contiguous(), self._mesh, self._placements, shape=shape, stride=strides
            )  # type: ignore[no-any-return]

        return Results(*[placed(x) for x in own])

    def _keys(self, name: str, tensor: Any) -> Tensor:
        """Those of this shard's examples and heads: its own stretch, or all unless they are sharded by length."""
        if not is_dtensor(tensor):
            raise TypeError(f"query is a DTensor but {name} is not; pass three of one kind.")
        self._check_mesh(name, tensor)
        given = _sharded_axes(name, tensor)
        if any([x is not None and x != wanted for x, wanted in zip(given, self._divides)]):  # noqa: B905, C419 - dynamo
            raise ValueError(
                f"{name} is placed as {tensor.placements} but query as {self._placements}; on each axis of the "
                f"mesh, `redistribute` {name} to be sharded like the query, or replicated."
            )
        heads, key_heads = self._shape[1], tensor.shape[1]
        if not key_heads or heads % key_heads:
            raise ValueError(f"{name} has {key_heads} heads, which does not divide query's {heads}; pass a divisor.")
        span, group = ceil_div(heads, self._counts[1]), heads // key_heads
        follows = ceil_div(key_heads, self._counts[1]) * group == span
        if 1 in given and not follows:
            raise ValueError(
                f"{name}'s {key_heads} heads do not lie with the query's {heads} on {self._counts[1]} shards; "
                f"`redistribute` {name} to be replicated on the axes that shard the heads."
            )
        is_kept = tensor.shape[0] > 1, follows, 2 in given and tensor.shape[2] > 1
        kept = [axis if axis is not None and is_kept[axis] else None for axis in self._divides]
        local = self._padded(name, tensor, self._local(tensor, kept), [axis for axis in range(3) if is_kept[axis]])
        if follows or key_heads == 1:
            return local
        first = self._numbers[1] * span
        own = [min(head // group, key_heads - 1) for head in range(first, first + span, math.gcd(span, group))]
        return local.index_select(1, torch.tensor(own, device=local.device))

    def _padded(self, name: str, tensor: Tensor, local: Tensor, axes: Sequence[int]) -> Tensor:
        for axis in axes:
            size, count = tensor.shape[axis], self._counts[axis]
            if size % count:
                self._check_in_order(name, size, axis)
                local = F.pad(local, [0, 0] * (3 - axis) + [0, ceil_div(size, count) - local.shape[axis]])
        return local

    def _local(self, tensor: Any, kept: list[int | None]) -> Tensor:
        """`kept` has the tensor's axis that each of the mesh's shards. Along the others, shards' gradients add up."""
        wanted = [_torch().Replicate() if axis is None else _torch().Shard(axis) for axis in kept]
        of_gradient = [
            _torch().Partial() if axis is None and divides is not None else placement
            for axis, divides, placement in zip(kept, self._divides, wanted)  # noqa: B905 - dynamo
        ]
        moved = tensor if tuple(wanted) == tuple(tensor.placements) else tensor.redistribute(self._mesh, wanted)
        return moved.to_local(grad_placements=of_gradient)  # type: ignore[no-any-return]

    def _check_mesh(self, name: str, tensor: Any) -> None:
        if tensor.device_mesh != self._mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh} but query is on {self._mesh}; use one mesh.")

    def _check_in_order(self, name: str, size: int, axis: int) -> None:
        """Two axes of the mesh divide one after the other, which may leave a short shard before the last ones."""
        parts, span = [size], ceil_div(size, self._counts[axis])
        for count in [self._mesh.size(of_mesh) for of_mesh, divided in enumerate(self._divides) if divided == axis]:
            parts = [part for whole in parts for part in _chunks(whole, ceil_div(whole, count), count)]
        if parts != _chunks(size, span, len(parts)):
            raise ValueError(
                f"{name}'s {size} {_COUNTED[axis]} are sharded as {parts} by {self._placements}, and only the last "
                f"shards may be short; shard them on one axis of the mesh, or pass a multiple of {len(parts)}."
            )


def _chunks(size: int, span: int, count: int) -> list[int]:
    return [min(span, max(size - number * span, 0)) for number in range(count)]


@torch.compiler.assume_constant_result
def _ranks(mesh: Any, order: tuple[int, ...]) -> tuple[int, ...]:
    with _compat.real_tensors():
        return tuple(mesh.mesh.permute(order).flatten().tolist())


def place_of(shards: Shards) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """(this process's numbers along the batch, the heads and the sequence; the ranks along its sequence)."""
    if shards.own:
        return shards.own, ()
    ranks = np.reshape(shards.devices, shards[:4])
    batch, heads, sequence, copy = np.argwhere(ranks == torch.distributed.get_rank())[0].tolist()
    return (batch, heads, sequence), tuple(ranks[batch, heads, :, copy].tolist())


def division_of(query: Tensor) -> Undivided:
    return Division(query) if is_dtensor(query) else Undivided()


def _is_shard(placement: Any, axis: int) -> bool:
    """A subclass, such as FSDP's strided shard, orders its parts in another way."""
    return type(placement) is _torch().Shard and placement.dim == axis


def _sharded_axes(name: str, tensor: Any) -> list[int | None]:
    axes: list[int | None] = []
    for placement in tensor.placements:
        found = [axis for axis in range(3) if _is_shard(placement, axis)]
        if not found and not placement.is_replicate():
            raise ValueError(
                f"{name} is placed as {tensor.placements}; `redistribute` it so that each axis of the mesh replicates "
                "it, or shards its batch, heads or length: Shard(0), Shard(1) or Shard(2)."
            )
        axes.append(found[0] if found else None)
    return axes
