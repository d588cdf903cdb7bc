"""The public attention function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor

from torch_bsattn import _checks, masks
from torch_bsattn._geometry import nested, shapes
from torch_bsattn._geometry.call import Settings
from torch_bsattn._geometry.meshes import PartitionSpec
from torch_bsattn._mask.conversions import AnyMask
from torch_bsattn._operator import entry


class _Keywords(TypedDict, total=False):
    scale: float | None
    enable_gqa: bool
    softcap: float | None
    sinks: Tensor | None
    score_mod: Callable[..., Tensor] | None
    backend: str
    mesh: Any
    partition_spec: PartitionSpec | None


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
    partition_spec: PartitionSpec | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`scaled_dot_product_attention`, exact per element, at the cost of the mask's non-empty tiles.

    Args:
        query: [B, H, Lq, D], in float32, bfloat16 or float16. There may be more leading axes or fewer, and they
            broadcast. Query, key and value may also be jagged nested tensors.
        key: [B, Hkv, Lkv, D]. With a batch size of 1 it serves every example, without a copy.
        value: [B, Hkv, Lkv, Dv].
        attn_mask: a `Mask`, a FlexAttention `BlockMask`, a causal object of `torch.nn.attention.bias`, or a tensor
            that broadcasts to [B, H, Lq, Lkv]. In a bool one, True means attend. A float one is added to the scores
            after `score_mod`, and may require a gradient; a pair at -inf does not attend. A query with no key gives 0.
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
        mesh: under torch_xla's SPMD, its `Mesh`; the global one by default. Under torchax, JAX's.
        partition_spec: the mesh axes that divide (batch, heads, sequence, None). By default each axis goes
            where its name says, such as "data", "model" or "sequence".

    Returns:
        The output [B, H, Lq, Dv], whose axes lie in memory in the order of the query's, or (output, lse).
    """
    settings = Settings(dropout_p, scale, softcap, sinks, score_mod, backend, mesh, partition_spec)
    return under_masks(query, key, value, (attn_mask,), is_causal, enable_gqa, return_lse, settings)


def under_masks(
    query: Tensor, key: Tensor, value: Tensor, attn_masks: tuple[AnyMask | None, ...], is_causal: bool,
    enable_gqa: bool, return_lse: bool, settings: Settings,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """`block_sparse_attention` under several masks, which are never combined into a larger tensor."""
    _checks.flag("return_lse", return_lse)
    attn_masks = (*attn_masks, masks.causal() if _checks.flag("is_causal", is_causal) else None)
    is_nested = any([isinstance(x, Tensor) and x.is_nested for x in (query, key, value)])  # noqa: C419 - dynamo
    call, restore = (nested.arrange if is_nested else shapes.arrange)(query, key, value, attn_masks, enable_gqa)
    out, lse = restore(entry.attend(call, settings))
    return (out, lse) if return_lse else out
