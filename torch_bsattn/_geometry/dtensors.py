"""DTensor inputs: each process attends with its own queries, under masks that are written for the whole tensors."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_kernels.records import Results
from jax_kernels.target import Shards
from torch_bsattn._mask.operands import Operand, Sizes

_COUNTED = ("examples", "heads", "tokens")  # by the query's axes that can be sharded


def _torch() -> Any:
    """None until the user has imported it, which takes a second and fails in some builds of torch."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(tensor: object) -> bool:
    return _torch() is not None and isinstance(tensor, _torch().DTensor)


class Undivided:
    """The same steps for ordinary tensors."""

    placement = ""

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
        self._mesh, self._placements = query.device_mesh, query.placements
        self._divides = _sharded_axes("query", query)  # for each axis of the mesh
        self._counts, self._numbers = [1, 1, 1], [0, 0, 0]
        coordinate = self._mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("this process is not in the query's mesh; call attention only on the ranks that are.")
        for of_mesh, axis in enumerate(self._divides):
            if axis is not None:
                size, number = self._mesh.size(of_mesh), coordinate[of_mesh]
                self._counts[axis], self._numbers[axis] = self._counts[axis] * size, self._numbers[axis] * size + number
        for axis in range(3):
            self._check_even("query", query, axis)
        self.placement = Shards(self._counts[0], self._counts[1], self._counts[2], own=tuple(self._numbers)).text()

    def inputs(self, query: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query.to_local(), self._keys("key", key), self._keys("value", value)

    def sizes(self, own: Sizes) -> Sizes:
        return Sizes(own.batch * self._counts[0], own.heads * self._counts[1], own.q_len * self._counts[2], own.kv_len)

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
            if own is None or tensor.shape[own] % self._counts[axis]:
                continue
            if [_is_shard(x, own) for x in tensor.placements] == [x == axis for x in self._divides]:
                kept = [own if x == axis else earlier for x, earlier in zip(self._divides, kept)]  # noqa: B905 - dynamo
                span, number = tensor.shape[own] // self._counts[axis], self._numbers[axis]
                ends[-2 * own - 2], ends[-2 * own - 1] = number * span, (self._counts[axis] - 1 - number) * span
        local = self._local(tensor, kept)
        return F.pad(local, ends) if any(ends) else local

    def own_heads(self, sinks: Tensor) -> Tensor:
        return sinks.unflatten(0, (self._counts[1], -1))[self._numbers[1]]

    def results(self, own: Results) -> Results:
        return Results(*[_torch().DTensor.from_local(x, self._mesh, self._placements) for x in own])

    def _keys(self, name: str, tensor: Any) -> Tensor:
        """Those of this shard's examples and heads, at every position."""
        if not is_dtensor(tensor):
            raise TypeError(f"query is a DTensor but {name} is not; pass three of one kind.")
        self._check_mesh(name, tensor)
        for given, wanted in zip(_sharded_axes(name, tensor), self._divides):  # noqa: B905 - dynamo
            if given is not None and given != wanted:
                raise ValueError(
                    f"{name} is placed as {tensor.placements} but query as {self._placements}; on each axis of the "
                    f"mesh, `redistribute` {name} to be sharded like the query, or replicated."
                )
        kept = [axis if axis in (0, 1) and tensor.shape[axis] != 1 else None for axis in self._divides]
        for axis in (0, 1):
            if axis in kept:
                self._check_even(name, tensor, axis)
        return self._local(tensor, kept)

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

    def _check_even(self, name: str, tensor: Tensor, axis: int) -> None:
        count = self._counts[axis]
        if tensor.shape[axis] % count:
            raise ValueError(
                f"{name} has {tensor.shape[axis]} {_COUNTED[axis]}, which the query's placements {self._placements} "
                f"divide among {count} shards; pass a multiple of {count}, or shard another axis."
            )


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
