"""What `attn_mask` may be, as a Mask."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torch_bsattn import _checks, masks
from torch_bsattn._mask import syntax
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, listed_blocks, without_repeats

AnyMask = Mask | BlockMask | Tensor


def as_mask(attn_mask: object) -> Mask | None:
    if attn_mask is None or isinstance(attn_mask, Mask):
        return attn_mask
    if isinstance(attn_mask, Tensor):
        return _from_dense(attn_mask)
    if isinstance(attn_mask, BlockMask):
        return _from_block_mask(attn_mask)
    raise TypeError(
        f"attn_mask is a {type(attn_mask).__name__}; pass a Mask from torch_bsattn.masks, a BlockMask, a bool "
        "tensor or None. `masks.from_mask_mod` makes a Mask of a function."
    )


def intersect(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None:
        return second
    return first if second is None else first & second


def from_bias(bias: Tensor, number: int) -> tuple[Mask, str, Operand]:
    """(the pairs that it does not put at -inf, the source of its term as operand `number`, that operand)."""
    bias = bias if bias.dim() else bias.reshape(1)
    finite = _from_dense(without_repeats(bias.detach()) != -torch.inf)
    skipped = 4 - bias.dim()
    term = syntax.take(number, *(syntax.B, syntax.H, syntax.Q, syntax.KV)[skipped:])
    return finite, term, Operand(bias, "attn_mask", ("batch", "heads", "q?", "kv?")[skipped:], "as it is")


def _from_dense(dense: Tensor) -> Mask:
    if dense.is_floating_point():
        raise TypeError(
            f"attn_mask has dtype {dense.dtype}, and additive masks are not supported; pass a Mask or a bool "
            "tensor in which True means attend (`attn_mask == 0` for an additive one), and any bias as score_mod."
        )
    _checks.tensor("attn_mask", dense, "bool", (0, 1, 2, 3, 4), "one that broadcasts to [B, H, Lq, Lkv]")
    dense = dense if dense.dim() else dense.reshape(1)
    skipped = 4 - dense.dim()
    source = syntax.take(0, *(syntax.B, syntax.H, syntax.Q, syntax.KV)[skipped:])
    if dense.dim() > 1 and dense.shape[-2] != 1:
        source = syntax.spans(_checks.integer("its length", dense.shape[-2]), source)
    operand = Operand(dense, "attn_mask", ("batch", "heads", "q?", "kv?")[skipped:], "dense")
    return Mask("attn_mask", source, (operand,))


def _from_block_mask(block_mask: BlockMask) -> Mask:
    """As FlexAttention's kernel reads it: listed blocks only, and the mask_mod in those not listed as full."""

    def listed(counts: Tensor, indices: Tensor) -> Mask:
        if indices.dim() > 4:
            raise ValueError(f"the BlockMask has shape {list(block_mask.shape)}; pass [batch, heads, Lq, Lkv].")
        used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        sizes = _checks.block_sizes(block_mask.BLOCK_SIZE)
        source, operand = listed_blocks(indices.masked_fill(~used, -1), "the BlockMask", sizes, block_mask.seq_lengths)
        return Mask("", source, (operand,))

    mask = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & masks.from_mask_mod(block_mask.mask_mod)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        mask = mask | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return Mask("BlockMask", mask._source, mask._operands)
