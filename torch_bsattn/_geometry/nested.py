"""Jagged nested tensors: their sequences lie end to end already, and are attended to as packed documents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jax_kernels.records import Results
from torch_bsattn import _compat
from torch_bsattn._checks import is_readable
from torch_bsattn._geometry import shapes
from torch_bsattn._geometry.call import Arranged
from torch_bsattn._geometry.packing import PAD, Packing, Positions, nan_where, packing, same_sequence
from torch_bsattn._mask import conversions
from torch_bsattn._mask.conversions import AnyMask


def arrange(query: Any, key: Any, value: Any, attn_masks: Sequence[AnyMask | None], enable_gqa: bool) -> Arranged:
    """Both results are nested, and share the query's offsets."""
    axis, q_values, positions = _check(query, key, value), query.values(), None
    if axis == query.dim() - 2:
        queries, keys = _packing(query), _packing(key)
        mask, biases = conversions.split(attn_masks)
        if biases:
            raise TypeError(f"a float attn_mask has one length, and jagged tensors have many; pass a score_mod, {PAD}")
        positions = Positions.of_packed(queries, keys, None, query.shape[0], None, is_aligned=False)
        attn_masks = [same_sequence(queries, keys), positions.mask(mask)]
        if query.lengths() is not None:  # a gap may hold NaN
            q_values = torch.where(queries.is_used[:, None], q_values, 0)
    call, to_values = shapes.arrange(q_values, key.values(), value.values(), attn_masks, enable_gqa, positions)

    def restore(results: Results) -> tuple[Tensor, Tensor]:
        out, lse = to_values(results)
        if not is_readable(query):  # or `_check` would have raised
            starts, lengths = _spans(query)
            rows = packing(starts, lengths, out.shape[axis - 1]).sequence
            factor = nan_where(~_is_sound(query, key, value, axis)[rows]).reshape(-1, *[1] * (out.dim() - axis))
            out, lse = out * factor.to(out.dtype), lse * factor.squeeze(-1)
        return _compat.nested_like(query, out), _compat.nested_like(query, lse)

    return call, restore


def _check(query: Any, key: Any, value: Any) -> int:
    """The ragged axis. It is the length, or one of the batch's, which then needs no mask."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not getattr(tensor, "is_nested", False):
            raise TypeError(f"{name} is not a nested tensor but another input is; pass three of one kind.")
        if tensor.layout != torch.jagged:
            raise TypeError(f"{name} is a nested tensor of layout {tensor.layout}; build it with layout=torch.jagged.")
        if tensor.device.type == "xla":
            raise ValueError(
                f"{name} is a nested tensor on xla, where torch cannot make one from its values; pass its values "
                "and offsets to `varlen_attn`."
            )
        axis = _compat.ragged_axis(tensor)
        if tensor.dim() < 3 or axis == tensor.dim() - 1:
            raise ValueError(f"{name} is ragged on its last axis; pass [batch, heads, ragged length, width].")
        if tensor.dim() != query.dim() or axis != _compat.ragged_axis(query):
            raise ValueError(
                f"{name} has {tensor.dim()} axes and is ragged on axis {axis}, unlike query; "
                "pass all three as [batch, heads, ragged length, width]."
            )
        if tensor.shape[0] != query.shape[0]:
            raise ValueError(f"{name} has {tensor.shape[0]} sequences but query has {query.shape[0]}; pass as many.")
        if tensor.lengths() is not None and is_readable(tensor) and _overlap(tensor):
            raise ValueError(f"{name}'s sequences overlap or are out of order; pass `{name}.contiguous()`.")
    _check_alike("value", value, key)
    if axis != query.dim() - 2:
        _check_alike("query", query, key)
    return axis


def _overlap(nested: Any) -> Tensor:
    starts, lengths = _spans(nested)
    return ((starts + lengths)[:-1] > starts[1:]).any()


def _is_sound(query: Any, key: Any, value: Any, axis: int) -> Tensor:
    """What `_check` asks of the values, for each sequence."""
    is_sound = (_spans(value) == _spans(key)).all(0) & ~_overlap(query) & ~_overlap(key)
    return is_sound if axis == query.dim() - 2 else is_sound & (_spans(query) == _spans(key)).all(0)


def _check_alike(name: str, nested: Any, key: Any) -> None:
    if is_readable(nested, key) and not torch.equal(_spans(nested), _spans(key)):
        raise ValueError(f"{name}'s sequences have other offsets or lengths than key's; build both from the same.")


def _spans(nested: Any) -> Tensor:
    """int32 [2, sequences]: where each starts, and its length."""
    offsets, lengths = nested.offsets().int(), nested.lengths()
    return torch.stack([offsets[:-1], offsets[1:] - offsets[:-1] if lengths is None else lengths.int()])


def _packing(nested: Any) -> Packing:
    starts, lengths = _spans(nested)
    return packing(starts, lengths, nested.values().shape[-2])
