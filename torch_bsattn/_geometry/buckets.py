"""Pads a call whose lengths change, so that a CPU or a GPU compiles its kernels for a few shapes only.

The first shape of each kind of call is compiled as it is, so a model of one length pays nothing. Later, each axis that
has ever differed from that shape is padded to a bucket, and the kernels get the true sizes as `Inputs.extents`.
A TPU compiles the whole model for each shape, so there padding the attention alone would save nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jax_kernels import addressing, records
from jax_kernels.attention import Options
from jax_kernels.records import AXES, Gradients, Inputs, Results
from torch_bsattn._mask import syntax

LONGEST = 1 << 17  # a longer call outlasts its compile
_MOST_TABLE_ELEMENTS = 1 << 26  # a float mask may be too large to copy
_SHORT, _TILE = 16, 128

Sizes = dict[Hashable, int]  # by "Lq", "Lkv" or (operand, axis)


def bucket(length: int) -> int:
    """1, 16, or the next of 128, 256, 384, 512, 768, 1024, 1536 and so on."""
    if length <= _SHORT:
        return length if length <= 1 else _SHORT
    return _TILE * _round(-(-length // _TILE))


def _round(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12 and so on."""
    power = 1 << (count - 1).bit_length()
    return power // 4 * 3 if power // 4 * 3 >= count else power


class _History:
    """Of one kind of call."""

    def __init__(self) -> None:
        self._first: Sizes = {}
        self._changing: frozenset[Hashable] = frozenset()

    def padded(self, sizes: Sizes) -> Sizes | None:
        """None for the first shape."""
        self._first = self._first or sizes
        if sizes == self._first:
            return None
        self._changing |= {axis for axis, size in sizes.items() if size != self._first[axis]}
        padded = {side: bucket(sizes[side]) if side in self._changing else sizes[side] for side in ("Lq", "Lkv")}
        by_token = {sizes[side]: length for side, length in padded.items() if side in self._changing}
        of_tables = {axis: by_token.get(sizes[axis]) or _round(sizes[axis]) for axis in self._changing if sizes[axis]}
        return {**sizes, **of_tables, **padded}  # type: ignore[dict-item]


@functools.lru_cache(1024)
def history(kind: Hashable) -> _History:
    return _History()


class Padded(NamedTuple):
    inputs: Inputs
    sizes: Sizes  # the true ones
    buckets: Sizes | None = None  # None if nothing was padded

    def alike(self, record: records.Record) -> records.Record:
        """What a backward takes beside the inputs."""
        return record if self.buckets is None else _with_lengths(record, self.buckets)

    def results(self, padded: Results) -> Results:
        return padded if self.buckets is None else _with_lengths(padded, self.sizes)

    def gradients(self, padded: Gradients, tables: Sequence[Tensor]) -> Gradients:
        """`tables` are the learned operands."""
        folded = tuple(_folded(x, table.shape) for x, table in zip(padded.operands, tables, strict=True))
        return padded if self.buckets is None else _with_lengths(padded._replace(operands=folded), self.sizes)


def padded(options: Options, inputs: Inputs) -> Padded:
    sizes: Sizes = {"Lq": inputs.query.shape[2], "Lkv": inputs.key.shape[2]}
    sizes |= {(n, axis): size for n, table in enumerate(inputs.operands) for axis, size in enumerate(table.shape)}
    buckets = history(_kind(options, inputs)).padded(sizes) if _may_pad(options, inputs) else None
    if buckets is None:
        return Padded(inputs, sizes)
    shapes = [[buckets[n, axis] for axis in range(table.dim())] for n, table in enumerate(inputs.operands)]
    if any(
        math.prod(new) > max(x.numel(), _MOST_TABLE_ELEMENTS) for x, new in zip(inputs.operands, shapes, strict=True)
    ):
        return Padded(inputs, sizes)
    extents = torch.tensor(list(sizes.values()), dtype=torch.int32).to(inputs.query.device, non_blocking=True)
    given = inputs._replace(operands=tuple(map(_extended, inputs.operands, shapes)), extents=extents)
    return Padded(_with_lengths(given, buckets), sizes, buckets)


def _may_pad(options: Options, inputs: Inputs) -> bool:
    is_short = max(inputs.query.shape[2], inputs.key.shape[2]) <= LONGEST
    is_eager = inputs.query.device.type in ("cpu", "cuda") and options.shards is None
    return (
        is_eager and is_short and not addressing.load(options.address).is_pool and not syntax.fixes_length(options.mask)
    )


def _kind(options: Options, inputs: Inputs) -> Hashable:
    """All that a compile depends on but the sizes, and that a forward and its backward share."""
    forms = [(x.shape[:2], x.shape[3]) for x in (inputs.query, inputs.key, inputs.value)]
    tables = [(table.dim(), table.dtype) for table in inputs.operands]
    return options._replace(learned=()), inputs.query.dtype, inputs.query.device, inputs.sinks is None, *forms, *tables


def _with_lengths(record: records.Record, sizes: Sizes) -> records.Record:
    """Padded or cut. A padded query's largest logit is infinite, so that it has no weights in the backward."""

    def resized(name: str, tensor: Tensor) -> Tensor:
        missing = sizes[AXES[name][2]] - tensor.shape[2]
        if missing <= 0:
            return tensor[:, :, :missing].contiguous() if missing else tensor
        shape = (*tensor.shape[:2], missing, *tensor.shape[3:])  # `F.pad` would first fill the whole result
        return torch.cat([tensor, tensor.new_full(shape, math.inf if name == "row_max" else 0)], 2)

    by_token = [name for name in record._fields if len(AXES[name]) > 2]
    return record._replace(**{name: resized(name, getattr(record, name)) for name in by_token})


def _extended(table: Tensor, shape: Sequence[int]) -> Tensor:
    """By repeating the last element of each axis, which changes no read, since indices are clamped."""
    for axis, size in enumerate(shape):
        if missing := size - table.shape[axis]:
            repeats = table.narrow(axis, -1, 1).expand(*table.shape[:axis], missing, *table.shape[axis + 1 :])
            table = torch.cat([table, repeats], axis)
    return table


def _folded(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    """The backward of `_extended`."""
    for axis, size in enumerate(shape):
        if size < gradient.shape[axis]:
            others, last = gradient.tensor_split([size - 1], axis)
            gradient = torch.cat([others, last.sum(axis, keepdim=True)], axis)
    return gradient
