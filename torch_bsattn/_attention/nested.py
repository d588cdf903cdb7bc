"""Jagged nested tensors: their sequences lie end to end already, and are attended to as packed documents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_kernels.limits import MAX_LENGTH
from torch_bsattn import _compat, masks
from torch_bsattn._attention import shapes
from torch_bsattn._mask import conversions, syntax
from torch_bsattn._mask.conversions import AnyMask
from torch_bsattn._mask.flex import record
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand

_PAD = "or pad the sequences to one length and hide the rest with `masks.key_padding`."


class _Packing(NamedTuple):
    """Each is [tokens]."""

    sequence: Tensor  # int32, the number of the token's sequence
    position: Tensor  # int32, within it
    is_used: Tensor  # the values may have gaps between sequences, and room after the last


def attend(
    query: Any,
    key: Any,
    value: Any,
    attn_masks: Sequence[AnyMask | None],
    *,
    is_causal: bool,
    score_mod: Callable[..., Tensor] | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """As `shapes.attend`. Both results are nested, and share the query's offsets."""
    axis = _check(query, key, value)
    q_values, k_values, v_values = query.values(), key.values(), value.values()
    if axis == query.dim() - 2:
        queries, keys = _packing(query), _packing(key)
        mask, biases = conversions.split(attn_masks)
        if biases:
            raise TypeError(f"a float attn_mask has one length, and jagged tensors have many; pass a score_mod, {_PAD}")
        mask = conversions.intersect(mask, masks.causal() if is_causal else None)
        together = masks.documents(
            torch.where(queries.is_used, queries.sequence, -1), torch.where(keys.is_used, keys.sequence, -2)
        )
        attn_masks = [together, None if mask is None else _mask_within(mask, queries, keys, query.shape[0])]
        is_causal, score_mod = False, None if score_mod is None else _score_mod_within(score_mod, queries, keys)
        if query.lengths() is not None:  # a gap may hold NaN
            q_values = torch.where(queries.is_used[:, None], q_values, 0)
    out, lse = shapes.attend(
        q_values, k_values, v_values, attn_masks, is_causal=is_causal, score_mod=score_mod, **options
    )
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
                f"{name} is a nested tensor on xla, where torch cannot make one from its values; pass the values, "
                "[1, heads, all tokens, width], with `masks.documents`."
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
        if tensor.lengths() is not None and _is_readable(tensor):
            starts = tensor.offsets()[:-1]
            if (starts + tensor.lengths())[:-1].gt(starts[1:]).any():
                raise ValueError(f"{name}'s sequences overlap or are out of order; pass `{name}.contiguous()`.")
    _check_alike("value", value, key)
    if axis != query.dim() - 2:
        _check_alike("query", query, key)
    return axis


def _is_readable(nested: Tensor) -> bool:
    """Whether to look at its offsets stalls no accelerator and breaks no graph."""
    return nested.device.type == "cpu" and not torch.compiler.is_compiling()


def _check_alike(name: str, nested: Any, key: Any) -> None:
    if _is_readable(nested) and _is_readable(key) and not torch.equal(_spans(nested), _spans(key)):
        raise ValueError(f"{name}'s sequences have other offsets or lengths than key's; build both from the same.")


def _spans(nested: Any) -> Tensor:
    """int32 [2, sequences]: where each starts, and its length."""
    offsets, lengths = nested.offsets().int(), nested.lengths()
    return torch.stack([offsets[:-1], offsets[1:] - offsets[:-1] if lengths is None else lengths.int()])


def _packing(nested: Any) -> _Packing:
    """No value is read back, and no shape depends on one."""
    (starts, lengths), tokens = _spans(nested), nested.values().shape[-2]
    opened = starts.new_zeros(tokens + 1).index_add(0, starts[1:].long().clamp(0, tokens), torch.ones_like(starts[1:]))
    sequence = opened[:tokens].cumsum(0, dtype=torch.int32)
    position = torch.arange(tokens, dtype=torch.int32, device=starts.device) - starts[sequence]
    return _Packing(sequence, position, (position >= 0) & (position < lengths[sequence]))


def _mask_within(mask: Mask, queries: _Packing, keys: _Packing, count: int) -> Mask:
    """The mask at the positions within each sequence."""
    operands = [
        Operand(queries.position[None], "positions", ("batch", "q"), "positions"),
        Operand(keys.position[None], "positions", ("batch", "kv"), "positions"),
    ]
    for operand in mask._operands:
        tensor = operand.tensor
        if operand.lengths is not None or operand.conversion not in ("captured", "offsets"):
            raise ValueError(
                f"{operand.name} is made for one length, and jagged tensors have many; pass a mask of positions "
                f"alone, such as a window or `masks.from_mask_mod`, {_PAD}"
            )
        if operand.conversion == "offsets" and tensor.numel() != 1:
            if tensor.shape[0] != count:
                raise ValueError(f"q_offset has batch size {tensor.shape[0]} but the query has {count}; pass {count}.")
            by_token = tensor.to(queries.sequence.device)[queries.sequence][None]
            operand = Operand(by_token, operand.name, ("batch", "any"), "offsets")
        operands.append(operand)
    _check_source(mask._source)
    of_keys = syntax.at(syntax.KV, 1, syntax.numbered_from(2, mask._source), is_relative=False)
    return Mask(mask._label, syntax.at(syntax.Q, 0, of_keys, is_relative=False), tuple(operands))


@torch.compiler.assume_constant_result
def _check_source(source: str) -> None:
    def check(kind: str, script: str, *_: Any) -> str:
        if syntax.tells_examples_apart(script):
            raise ValueError(
                f"the {kind} reads `b`, which a mask cannot do on jagged tensors; give the pairs to hide a score of "
                f"-inf in a score_mod, where `b` is the sequence's number, {_PAD}"
            )
        return syntax.TRUE

    syntax.without_functions(source, check)
    if syntax.depends_on_length(source):
        raise ValueError(f"bigbird depends on the length, and jagged tensors have many; pass another mask, {_PAD}")


def _score_mod_within(score_mod: Callable[..., Tensor], queries: _Packing, keys: _Packing) -> Callable[..., Tensor]:
    """It sees the sequence's number as `b`, and the positions within the sequence."""
    record.check_function("score_mod", score_mod)

    def read(table: Tensor, at: Tensor) -> Tensor:
        return table[at].clamp(0, MAX_LENGTH).long()  # with bounds, the kernels need no 64-bit arithmetic

    def within(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score_mod(score, read(queries.sequence, q), h, read(queries.position, q), read(keys.position, kv))

    return within
