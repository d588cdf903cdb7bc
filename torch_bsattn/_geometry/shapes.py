"""Brings the shapes that `scaled_dot_product_attention` takes to four axes, and the results back.

Axis -3 is the heads. All axes before it are merged into one batch, in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from jax_kernels.records import Results
from torch_bsattn import _checks, _compat
from torch_bsattn._geometry.call import Arranged, Call
from torch_bsattn._geometry.packing import Positions
from torch_bsattn._mask import conversions
from torch_bsattn._mask.conversions import AnyMask
from torch_bsattn._mask.operands import without_repeats


def arrange(
    query: Tensor, key: Tensor, value: Tensor, attn_masks: Sequence[AnyMask | None], enable_gqa: bool,
    positions: Positions | None = None,
) -> Arranged:  # fmt: skip
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if _checks.dense_tensor(name, tensor).dim() < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; pass 2 axes or more, [..., length, width].")
    _check_pair(query, key, value, _checks.flag("enable_gqa", enable_gqa))
    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    batch = _broadcast_batch(query, key, value)
    key, value = shared_once(key, len(batch)), shared_once(value, len(batch))
    key, value = _with_equal_heads(key, value)
    heads = key.shape[-3] if query.shape[-3] == 1 and not enable_gqa else query.shape[-3]
    is_shared = all([size == 1 for size in (*key.shape[:-3], *value.shape[:-3])])  # noqa: C419 - dynamo
    of_keys = tuple(key.shape[:-3]) if is_shared else batch
    mask, biases = conversions.split(attn_masks, batch)

    def restore(results: Results) -> tuple[Tensor, Tensor]:
        if rank == 4:
            return with_strides_of(query, results.out), results.lse
        rows = (*batch, heads, query.shape[-2])[1 - rank :]
        out = with_strides_of(query, results.out.reshape(*batch, *results.out.shape[1:]))
        return out.reshape(*rows, out.shape[-1]), results.lse.reshape(rows)

    k, v = _merged(key, of_keys, key.shape[-3]), _merged(value, of_keys, value.shape[-3])
    may_group, named = enable_gqa or bool(key.shape[-3] == 1), tuple([("attn_mask", bias) for bias in biases])
    return Call(_merged(query, batch, heads), k, v, mask, may_group, named, batch, positions), restore


def shared_once(tensor: Tensor, axes: int) -> Tensor:
    """Those of its first axes that `expand` made go back to size 1, where that changes no result.

    Each repeat has a gradient of its own, and an exported program may later be given other strides.
    """
    return tensor if _checks.needs_gradient(tensor) or _compat.is_exporting() else without_repeats(tensor, axes)


def with_strides_of(query: Tensor, out: Tensor) -> Tensor:
    """The contiguous `out`, with its axes in memory in the order of the query's. The width stays last."""
    movable = [axis for axis in range(query.dim() - 1) if query.shape[axis] > 1 and query.stride(axis) > 0]
    by_stride: list[int] = []
    for axis in movable:
        by_stride.insert(len([other for other in by_stride if query.stride(other) >= query.stride(axis)]), axis)
    if by_stride == movable:
        return out
    order = [by_stride[movable.index(axis)] if axis in movable else axis for axis in range(query.dim())]
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(query.dim())])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _broadcast_batch(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    batch, owners = list(query.shape[:-3]), ["query"] * (query.dim() - 3)
    for name, tensor in (("key", key), ("value", value)):
        for axis, size in enumerate(tensor.shape[:-3]):
            if batch[axis] == 1:
                batch[axis], owners[axis] = size, name
            elif size != 1 and size != batch[axis]:
                where = f" on axis {axis - tensor.dim()}" if len(batch) > 1 else ""
                raise ValueError(
                    f"{name} has batch size {size} but {owners[axis]} has {batch[axis]}{where}; "
                    f"pass {batch[axis]}, or 1 to share it."
                )
    return tuple(batch)


def _check_pair(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    heads, of_key, of_value = (x.shape[-3] if x.dim() > 2 else 1 for x in (query, key, value))
    are_groups = enable_gqa and of_key != of_value and heads % max(of_key, 1) == 0 and heads % max(of_value, 1) == 0
    heads_fit = of_key == of_value or (min(of_key, of_value) > 0 and (of_key == 1 or of_value == 1 or are_groups))
    if key.shape[-2] != value.shape[-2] or not heads_fit:
        raise ValueError(
            f"key has shape {list(key.shape)} and value {list(value.shape)}; pass the same heads and length in both."
        )


def _with_equal_heads(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels take as many heads of keys as of values: the least common multiple."""
    of_key, of_value = key.shape[-3], value.shape[-3]
    if of_key == of_value:
        return key, value
    common = of_key
    while common % of_value:
        common += of_key
    return repeated(key, common), repeated(value, common)


def repeated(tensor: Tensor, heads: int) -> Tensor:
    return tensor.unsqueeze(-3).expand(*tensor.shape[:-2], heads // tensor.shape[-3], -1, -1).flatten(-4, -3)


def _merged(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    shape = (*batch, heads, *tensor.shape[-2:])
    tensor = tensor if tuple(tensor.shape) == shape else tensor.expand(shape)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *shape[-3:])
