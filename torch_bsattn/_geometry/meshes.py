"""From `mesh` and `partition_spec`, or the runtime's own mesh, to the way in which a call is divided."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from jax_kernels.target import Shards
from torch_bsattn import _transports

Axis = int | str
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]

# The usual names of mesh axes that divide the batch, the heads and the sequence.
_USUAL_NAMES = (
    ("batch", "data", "dcn", "ddp", "dp", "fsdp", "replica"),
    ("heads", "model", "mp", "tensor", "tp"),
    ("context", "cp", "seq", "sequence", "sp"),
)
_SPEC = "partition_spec=(batch axes, head axes, sequence axes, None)"


def check_arguments(mesh: Any, partition_spec: Any) -> None:
    if mesh is not None and not (hasattr(mesh, "device_ids") and (hasattr(mesh, "mesh_shape") or _is_of_jax(mesh))):
        raise TypeError(
            f"mesh is a {type(mesh).__name__}; pass a torch_xla.distributed.spmd.Mesh, or under torchax a "
            "jax.sharding.Mesh. DTensors need none."
        )
    if partition_spec is None:
        return
    if not isinstance(partition_spec, (tuple, list, jax.sharding.PartitionSpec)):
        raise TypeError(f"partition_spec is a {type(partition_spec).__name__}; pass a tuple, {_SPEC}.")
    if len(partition_spec) != 4:
        raise ValueError(f"partition_spec has {len(partition_spec)} entries; pass 4, {_SPEC}.")


def _is_of_jax(mesh: Any) -> bool:
    return isinstance(mesh, jax.sharding.Mesh)


def place(mesh: Any, partition_spec: PartitionSpec | None, query: Tensor) -> tuple[str, tuple[int, ...]]:
    """(the text of its `Shards`, or "" for a call on one device; the shards of the batch and of the heads)."""
    if mesh is None and partition_spec is None and not _transports.can_shard(query.device.type):
        return "", (1, 1)
    check_arguments(mesh, partition_spec)
    if query.device.type == "meta":
        return "", (1, 1)
    if not _transports.can_shard(query.device.type):
        raise ValueError(
            f"mesh and partition_spec are for torch_xla's SPMD and torchax, but query is on {query.device}; "
            'move the tensors to "xla" or "jax", or leave both out.'
        )
    given: Any = (None, (), None)
    if mesh is not None:
        if _is_of_jax(mesh) != (query.device.type == "jax"):
            raise TypeError(f"query is on {query.device}, and mesh is another runtime's; pass one of its own.")
        given = mesh.device_ids, mesh.axis_sizes if _is_of_jax(mesh) else mesh.mesh_shape, mesh.axis_names
    placement, counts, spec = _resolve(query.device, *given, partition_spec)
    for axis, what in enumerate(("a batch of {}", "{} heads")):
        if query.shape[axis] % counts[axis]:
            raise ValueError(
                f"query has {what.format(query.shape[axis])}, which {spec} cannot divide among {counts[axis]} shards; "
                f"pass a multiple of {counts[axis]}, or a partition_spec that puts those mesh axes elsewhere."
            )
    return placement, counts[:2]


@torch.compiler.assume_constant_result
def _resolve(
    device: torch.device,
    device_ids: Any,
    shape: Sequence[int],
    names: Sequence[str] | None,
    partition_spec: PartitionSpec | None,
) -> tuple[str, tuple[int, ...], str]:
    """(the placement, the shards of batch, heads and sequence, the spec in words)."""
    transport = _transports.of(device.type)
    if device_ids is None and partition_spec is None and transport.partitions() == 1:
        return "", (1, 1, 1), ""
    transport.check_can_shard()
    if device_ids is None:
        device_ids, shape, names = transport.default_mesh()
    names = list(names or ())
    spec = _usual_spec(shape, names) if partition_spec is None else tuple(partition_spec)
    groups = _axis_numbers(spec, shape, names)
    used = [axis for group in groups for axis in group]
    groups.append([axis for axis in range(len(shape)) if axis not in used])
    counts = [math.prod(int(shape[axis]) for axis in group) for group in groups]
    devices = np.asarray(device_ids).reshape(shape).transpose(*used, *groups[-1]).ravel().tolist()
    origin = "partition_spec" if partition_spec is not None else "the mesh's default partition_spec"
    shards = Shards(*counts, devices=tuple(devices))  # type: ignore[arg-type, misc]
    if device.type == "jax":  # one program of JAX has one order of devices, so the axes give way
        shards = shards._replace(order=tuple(_order(groups, shape, spec)), devices=tuple(np.ravel(device_ids).tolist()))
    return shards.text() if len(devices) > 1 else "", tuple(counts[:3]), f"{origin} {spec}"


def _order(groups: list[list[int]], shape: Sequence[int], spec: PartitionSpec) -> list[int]:
    """Of the groups of axes, as they lie in the mesh."""
    groups = [[axis for axis in group if shape[axis] > 1] for group in groups]
    order = sorted(range(len(groups)), key=groups.__getitem__)
    axes = [axis for number in order for axis in groups[number]]
    if axes != sorted(axes):
        raise ValueError(
            f"under torchax, the axes in each entry of the partition_spec {spec}, and those that it leaves out, must "
            "be neighbours in the mesh, in its order; reorder the mesh's axes."
        )
    return order


def _usual_spec(shape: Sequence[int], names: list[str]) -> tuple[Any, ...]:
    """Axes go where their names say. A lone axis whose name says nothing divides the batch."""
    axes = [axis for axis, size in zip(names or range(len(shape)), shape, strict=True) if size > 1]
    groups = [tuple(axis for axis in axes if str(axis).lower() in usual) for usual in _USUAL_NAMES]
    unknown = [axis for axis in axes if not any(axis in group for group in groups)]
    if unknown and len(axes) > 1:
        raise ValueError(
            f"cannot tell whether mesh axis {unknown[0]!r} divides the batch, the heads or the sequence; "
            f"pass {_SPEC}, such as {(axes[0], axes[1], None, None)}."
        )
    groups[0] += tuple(unknown)
    return (*(group[0] if len(group) == 1 else group or None for group in groups), None)


def _axis_numbers(spec: PartitionSpec, shape: Sequence[int], names: list[str]) -> list[list[int]]:
    """The mesh axes that divide the batch, the heads and the sequence."""

    def number(axis: object) -> int:
        if isinstance(axis, str) and axis in names:
            return names.index(axis)
        if isinstance(axis, (int, np.integer)) and not isinstance(axis, bool) and 0 <= axis < len(shape):
            return int(axis)
        raise ValueError(
            f"partition_spec names {axis!r}, which is no axis of the mesh; "
            f"pass None, one of {names or list(range(len(shape)))}, or a tuple of them."
        )

    entries = (entry if isinstance(entry, (tuple, list)) else (entry,) for entry in spec)
    groups = [[number(axis) for axis in entry if axis is not None] for entry in entries]
    used = [axis for group in groups for axis in group]
    if len(set(used)) < len(used):
        raise ValueError(f"partition_spec {spec} uses a mesh axis twice; name each at most once.")
    if any(shape[axis] > 1 for axis in groups[3]):
        raise ValueError(f"partition_spec {spec} shards the head width, which every score sums over; pass {_SPEC}.")
    return groups[:3]
