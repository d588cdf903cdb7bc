"""FlexAttention's call, translated to ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from torch_bsattn import _checks
from torch_bsattn._geometry import shapes
from torch_bsattn._geometry.call import Call, Settings
from torch_bsattn._mask.conversions import as_mask
from torch_bsattn._mask.flex import record
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand
from torch_bsattn._operator import entry

_ScoreMod = Callable[..., Tensor]


@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: _ScoreMod | None = ...,
    block_mask: BlockMask | Mask | None = ..., scale: float | None = ..., enable_gqa: bool = ...,
    return_lse: Literal[False] = ..., kernel_options: Mapping[str, Any] | None = ..., *,
    return_aux: None = ..., backend: str = ...
) -> Tensor: ...  # fmt: skip
@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: _ScoreMod | None = ...,
    block_mask: BlockMask | Mask | None = ..., scale: float | None = ..., enable_gqa: bool = ..., *,
    return_lse: Literal[True], kernel_options: Mapping[str, Any] | None = ...,
    return_aux: None = ..., backend: str = ...
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: _ScoreMod | None = ...,
    block_mask: BlockMask | Mask | None = ..., scale: float | None = ..., enable_gqa: bool = ...,
    return_lse: Literal[False] = ..., kernel_options: Mapping[str, Any] | None = ..., *,
    return_aux: AuxRequest, backend: str = ...
) -> tuple[Tensor, AuxOutput]: ...  # fmt: skip
@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: _ScoreMod | None = ...,
    block_mask: BlockMask | Mask | None = ..., scale: float | None = ..., enable_gqa: bool = ...,
    return_lse: bool = ..., kernel_options: Mapping[str, Any] | None = ..., *,
    return_aux: AuxRequest | None = ..., backend: str = ...
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]: ...  # fmt: skip
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _ScoreMod | None = None,
    block_mask: BlockMask | Mask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]:
    """`torch.nn.attention.flex_attention.flex_attention`, which skips empty tiles with or without `torch.compile`.

    Args:
        query: [B, H, Lq, D], in float32, bfloat16 or float16.
        key: [B, Hkv, Lkv, D]. Its batch size may be 1 under a `Mask`, or under a `BlockMask` of batch size B. It may
            have another float dtype than the query, such as float8, and so may the value.
        value: [B, Hkv, Lkv, Dv], with the key's batch size.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`. The tensors that it captures get their gradients.
        block_mask: a `BlockMask` or a `Mask`. A query with no key gives 0.
        scale: of the scores; `D ** -0.5` by default.
        enable_gqa: let Hkv be a divisor of H.
        return_lse: also return each query's log-sum-exp. torch now prefers `return_aux`.
        kernel_options: ignored, since they tune torch's own kernels.
        return_aux: torch's `AuxRequest`. `lse` is differentiable, and `max_scores`, each query's largest score after
            `score_mod` and the mask, is not. Both are float32 [B, H, Lq], and `-inf` for a query with no key.
        backend: as in `block_sparse_attention`.

    Returns:
        The output [B, H, Lq, Dv], or (output, lse), or (output, `AuxOutput`).
    """
    _check_options(block_mask, _checks.flag("return_lse", return_lse), kernel_options, return_aux)
    _check_inputs(query, key, value, block_mask)
    wants_max = return_aux is not None and return_aux.max_scores
    is_mixed = (key.dtype != query.dtype or value.dtype != query.dtype) and not _checks.is_autocast(query)
    common = query.dtype
    if is_mixed and key.dtype in _checks.FLOATS:  # as in torch, a key of another float type keeps its digits
        common = torch.promote_types(query.dtype, key.dtype)
    q, k, v = [x.to(common) if is_mixed else x for x in (query, key, value)]
    call = Call(q, k, v, _fitted(block_mask, query) if isinstance(block_mask, BlockMask) else block_mask, enable_gqa)
    score_mod = _never_bare(score_mod) if wants_max else score_mod
    results = entry.attend(call, Settings(scale=scale, score_mod=score_mod, backend=backend))
    out = shapes.with_strides_of(query, results.out.to(query.dtype) if is_mixed else results.out)
    if return_aux is None:
        return (out, results.lse) if return_lse else out
    largest = results.row_max.detach().masked_fill(results.row_sum == 0, -torch.inf) if wants_max else None
    return out, AuxOutput(lse=results.lse if return_aux.lse else None, max_scores=largest)


def _never_bare(score_mod: _ScoreMod | None) -> _ScoreMod:
    """Of a bare score, each backend keeps the maximum in a unit of its own choice. Of any other, it keeps the score."""
    if score_mod is None:
        return lambda score, b, h, q_idx, kv_idx: score * 1.0
    record.check_function("score_mod", score_mod)
    return lambda score, b, h, q_idx, kv_idx: score_mod(score * 1.0, b, h, q_idx, kv_idx)


def _fitted(block_mask: BlockMask, query: Tensor) -> Mask:
    """torch's kernel finds a BlockMask's lists by the example and the head modulo its sizes, whatever those are."""
    mask: Any = as_mask(block_mask)
    return Mask(mask._label, mask._source, tuple([_cycled(operand, query) for operand in mask._operands]))


def _cycled(operand: Operand, query: Tensor) -> Operand:
    lists = operand.tensor
    for axis, name in enumerate(operand.axes):
        if name in ("batch", "heads"):
            size, wanted = lists.shape[axis], query.shape[0 if name == "batch" else 1]
            if size > 1 and size != wanted:
                lists = lists.index_select(axis, torch.arange(wanted, device=lists.device) % size)
    return operand.changed(lists, operand.shifted)


def _check_options(block_mask: object, return_lse: bool, kernel_options: object, return_aux: object) -> None:
    if block_mask is not None and not isinstance(block_mask, (BlockMask, Mask)):
        raise TypeError(
            f"block_mask is a {type(block_mask).__name__}; pass a BlockMask, a Mask or None. `masks.from_mask_mod` "
            "makes a Mask of a function, and `block_sparse_attention` takes a tensor."
        )
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options is a {type(kernel_options).__name__}; pass a dict or None.")
    if return_aux is not None and not isinstance(return_aux, AuxRequest):
        raise TypeError(
            f"return_aux is a {type(return_aux).__name__}; pass None, or an AuxRequest from "
            "torch.nn.attention.flex_attention, such as AuxRequest(lse=True)."
        )
    if return_lse and return_aux is not None:
        raise ValueError("both return_lse and return_aux are given; pass only return_aux=AuxRequest(lse=True).")


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask | Mask | None) -> None:
    """Where torch's call is stricter than ours, or raises another kind of error."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if _checks.dense_tensor(name, tensor).dim() != 4:
            kind = ValueError if tensor.dim() < 2 else NotImplementedError
            raise kind(f"{name} has shape {list(tensor.shape)}; pass 4 axes, [batch, heads, length, width].")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to float32, bfloat16 or float16.")
    batch = query.shape[0]
    if key.shape[0] == batch or isinstance(block_mask, Mask):
        return
    if block_mask is None or block_mask.kv_num_blocks.shape[0] != batch:
        raise ValueError(
            f"key has batch size {key.shape[0]} but query has {batch}; to share keys and values of batch size 1, "
            f"pass a BlockMask of batch size {batch}, or a Mask."
        )
