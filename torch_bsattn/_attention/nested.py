"""Jagged nested tensors: their sequences lie end to end already, and are attended to as packed documents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bsattn import _compat, masks
from torch_bsattn._attention import shapes
from torch_bsattn._attention.packing import PAD, Packing, Places, packing, same_sequence
from torch_bsattn._attention.sequences import is_readable, nan_where
from torch_bsattn._mask import conversions
from torch_bsattn._mask.conversions import AnyMask


def attend(
    query: Any,
    key: Any,
    value: Any,
    attn_masks: Sequence[AnyMask | None],
    *,
    is_causal: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """As `shapes.attend`. Both results are nested, and share the query's offsets."""
    axis = _check(query, key, value)
    q_values, k_values, v_values = query.values(), key.values(), value.values()
    places = None
    if axis == query.dim() - 2:
        queries, keys = _packing(query), _packing(key)
        mask, biases = conversions.split(attn_masks)
        if biases:
            raise TypeError(f"a float attn_mask has one length, and jagged tensors have many; pass a score_mod, {PAD}")
        mask = conversions.intersect(mask, masks.causal() if is_causal else None)
        numbers = queries.sequence[None], keys.sequence[None]
        places = Places(numbers, queries.position[None], keys.position[None], None, query.shape[0], None)
        attn_masks, is_causal = [same_sequence(queries, keys), places.mask(mask)], False
        if query.lengths() is not None:  # a gap may hold NaN
            q_values = torch.where(queries.is_used[:, None], q_values, 0)
    out, lse = shapes.attend(q_values, k_values, v_values, attn_masks, is_causal=is_causal, places=places, **options)
    if not is_readable(query):  # or `_check` would have raised
        starts, lengths = _spans(query)
        rows = packing(starts, lengths, out.shape[axis - 1]).sequence
        factor = nan_where(~_is_sound(query, key, value, axis)[rows]).reshape(-1, *[1] * (out.dim() - axis))
        out, lse = out * factor.to(out.dtype), lse * factor.squeeze(-1)
    return _compat.nested_like(query, out), _compat.nested_like(query, lse)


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
