"""The public attention function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from jax_kernels import records
from jax_kernels.records import Inputs, Results
from torch_bsattn import _checks, _compat, _transports, masks
from torch_bsattn._attention import operators, placements, seeds, validation
from torch_bsattn._attention.autograd import Attention
from torch_bsattn._mask import syntax
from torch_bsattn._mask.conversions import AnyMask, as_mask
from torch_bsattn._mask.flex import record
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, Sizes, prepare


class _Keywords(TypedDict, total=False):
    scale: float | None
    enable_gqa: bool
    softcap: float | None
    sinks: Tensor | None
    score_mod: Callable[..., Tensor] | None
    backend: str
    mesh: Any
    partition_spec: placements.PartitionSpec | None


@overload
def block_sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: AnyMask | None = ..., dropout_p: float = ...,
    is_causal: bool = ..., *, return_lse: Literal[False] = ..., **keywords: Unpack[_Keywords]
) -> Tensor: ...  # fmt: skip
@overload
def block_sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: AnyMask | None = ..., dropout_p: float = ...,
    is_causal: bool = ..., *, return_lse: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def block_sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: AnyMask | None = ..., dropout_p: float = ...,
    is_causal: bool = ..., *, return_lse: bool, **keywords: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: AnyMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    mesh: Any = None,
    partition_spec: placements.PartitionSpec | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`scaled_dot_product_attention`, exact per element, at the cost of the mask's non-empty tiles.

    Args:
        query: [B, H, Lq, D], in float32, bfloat16 or float16.
        key: [B, Hkv, Lkv, D].
        value: [B, Hkv, Lkv, Dv].
        attn_mask: a `Mask`, a FlexAttention `BlockMask` or a bool tensor. True means attend. A query with no
            key gives 0.
        dropout_p: the share of attention weights to drop, whether or not gradients are on.
        is_causal: also require `kv <= q`, counted from the upper left. To decode, use `Mask.shift`.
        scale: of the scores; `D ** -0.5` by default.
        enable_gqa: let Hkv be a divisor of H.
        softcap: turns each score into `softcap * tanh(score / softcap)`.
        sinks: [H], one more logit in each head's softmax, which has no value.
        score_mod: FlexAttention's `(score, b, h, q_idx, kv_idx) -> score`, applied after the softcap.
        return_lse: also return each query's log-sum-exp, float32 [B, H, Lq]. It is differentiable.
        backend: "auto", "pallas_tpu", "pallas_gpu" or "xla". Away from its device a Pallas backend runs in
            the interpreter.
        mesh: under torch_xla's SPMD, its `Mesh`; the global one by default.
        partition_spec: the mesh axes that divide (batch, heads, sequence, None). By default each axis goes
            where its name says, such as "data", "model" or "sequence".

    Returns:
        The output [B, H, Lq, Dv], or (output, lse).
    """
    query, key, value = _autocast("query", query), _autocast("key", key), _autocast("value", value)
    sizes = validation.check_inputs(query, key, value, _checks.flag("enable_gqa", enable_gqa))
    scale, softcap, dropout_p = validation.check_numbers(scale, softcap, dropout_p)
    _checks.backend(backend)
    _checks.flag("return_lse", return_lse)
    placement = placements.place(mesh, partition_spec, query, key)
    if sinks is not None:
        validation.check_sinks(sinks, query)
        sinks = sinks.float()

    mask = intersect(as_mask(attn_mask), masks.causal() if _checks.flag("is_causal", is_causal) else None)
    mask_source, of_mask = (syntax.TRUE, ()) if mask is None else (mask._source, mask._operands)
    mod_source = syntax.SCORE
    of_mod: tuple[Operand, ...] = ()
    if score_mod is not None:  # an exported program may be differentiated later
        mod_source, of_mod = record.score_mod(
            score_mod, query.device, _needs_gradient(query, key) or _compat.is_exporting()
        )
    operands = _snapshots(of_mask + of_mod, sizes, query.device)
    seed = seeds.draw(query.device) if dropout_p else None
    key, value = _distinct(query, key, value)
    slots, tensors = records.flatten(Inputs(query, key, value, sinks, seed, tuple(operands)))
    static = operators.Static(
        slots=slots,
        mask=mask_source,
        score_mod=syntax.numbered_from(len(of_mask), mod_source),
        scale=scale,
        softcap=softcap,
        dropout_p=dropout_p,
        backend=backend,
        placement=placement,
        bools=operators.mark_bools(operands),
    )
    if torch.compiler.is_dynamo_compiling() and not _needs_gradient(*tensors):
        # Dynamo would inline the forward itself, and miscount its *tensors into passing it a ctx.
        results = Results(*Attention.forward(tuple(static), *tensors))
    else:
        results = Results(*_transports.apply(Attention, query.device, tuple(static), *tensors))
    return (results.out, results.lse) if return_lse else results.out


def intersect(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None:
        return second
    return first if second is None else first & second


def _snapshots(operands: tuple[Operand, ...], sizes: Sizes, device: torch.device) -> list[Tensor]:
    """`scan_layers` traces on fake tensors, and fakes only parameters and buffers. A mask's become constants."""
    mode = None if torch.compiler.is_compiling() else _compat.fake_mode()
    if mode is None:
        return prepare(operands, sizes, device)
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        return prepare(operands, sizes, device)
    finally:
        mode.allow_non_fake_inputs = allowed


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _autocast(name: str, tensor: Tensor) -> Tensor:
    """Follows autocast as `scaled_dot_product_attention` does."""
    kind = _checks.dense_tensor(name, tensor).device.type
    if kind != "meta" and tensor.dtype in _checks.FLOATS and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _distinct(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """torch.compile refuses to pass one tensor to an autograd Function twice."""
    return key.view_as(key) if key is query else key, value.view_as(value) if value is query or value is key else value
