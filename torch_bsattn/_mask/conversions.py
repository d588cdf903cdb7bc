"""What `attn_mask` may be, as a Mask and as terms to add to the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.attention.flex_attention import BlockMask

from torch_bsattn import _checks, masks
from torch_bsattn._mask import syntax
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, listed_blocks

AnyMask = Mask | BlockMask | Tensor

_ENDLESS_BLOCK = 2**30  # FlexAttention takes a BlockMask of such blocks for any lengths


def is_bias(attn_mask: object) -> bool:
    """torch's causal objects are float tensors too, whose values mean nothing."""
    return isinstance(attn_mask, Tensor) and not isinstance(attn_mask, CausalBias) and attn_mask.is_floating_point()


def split(
    attn_masks: Sequence[AnyMask | None], batch_axes: tuple[int, ...] = ()
) -> tuple[Mask | None, tuple[Tensor, ...]]:
    """(the masks that say which pairs attend, and-ed; the float ones)."""
    mask, biases = None, []
    for attn_mask in attn_masks:
        if isinstance(attn_mask, Tensor) and is_bias(attn_mask):
            biases.append(attn_mask)
        else:
            mask = intersect(mask, as_mask(attn_mask, batch_axes))
    return mask, tuple(biases)


def as_mask(attn_mask: object, batch_axes: tuple[int, ...] = ()) -> Mask | None:
    """`batch_axes` has the sizes of the axes that were merged into the call's batch, if there were several."""
    if attn_mask is None or isinstance(attn_mask, Mask):
        return attn_mask
    if isinstance(attn_mask, CausalBias):
        return _from_causal_bias(attn_mask)
    if isinstance(attn_mask, Tensor):
        return _from_dense(attn_mask, batch_axes)
    if isinstance(attn_mask, BlockMask):
        return _from_block_mask(attn_mask)
    raise TypeError(
        f"attn_mask is a {type(attn_mask).__name__}; pass a Mask from torch_bsattn.masks, a BlockMask, a bool or "
        "float tensor, or None. `masks.from_mask_mod` makes a Mask of a function."
    )


def intersect(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None:
        return second
    return first if second is None else first & second


def from_bias(bias: Tensor, number: int, batch_axes: tuple[int, ...]) -> tuple[Mask, str, Operand]:
    """(the pairs that it does not put at -inf, the source of its term as operand `number`, that operand)."""
    source, finite = _broadcast(bias.detach() != -torch.inf, 0, batch_axes, "as it is")
    return Mask("attn_mask", source, (finite,)), *_broadcast(bias, number, batch_axes, "as it is")


def _from_dense(dense: Tensor, batch_axes: tuple[int, ...]) -> Mask:
    if _checks.dense_tensor("attn_mask", dense).is_floating_point():
        raise TypeError(
            f"the mask has dtype {dense.dtype}, but here it can only say which pairs attend; pass a Mask, or a bool "
            "tensor in which True means attend (`mask == 0` for an additive one)."
        )
    _checks.tensor("attn_mask", dense, "bool", (dense.dim(),), "")
    source, operand = _broadcast(dense, 0, batch_axes, "dense")
    if dense.dim() > 1 and dense.shape[-2] != 1:
        is_repeated = dense.stride(-2) == 0  # then the kernels get one row
        rows = _checks.integer("its length", dense.shape[-2]) if is_repeated else syntax.size(0, -2)
        source = syntax.spans(rows, source)
    return Mask("attn_mask", source, (operand,))


def _broadcast(table: Tensor, number: int, batch_axes: tuple[int, ...], conversion: str) -> tuple[str, Operand]:
    """The source that reads it for each pair, as operand `number`, and that operand."""
    table, example, first = table if table.dim() else table.reshape(1), syntax.B, "batch"
    if table.dim() > 4 or (table.dim() == 4 and len(batch_axes) > 1):
        example, first = _example(table, batch_axes), "any"
        table = table.flatten(0, -4)
    skipped = 4 - table.dim()
    source = syntax.take(number, *(example, syntax.H, syntax.Q, syntax.KV)[skipped:])
    return source, Operand(table, "attn_mask", (first, "heads", "q?", "kv?")[skipped:], conversion)


def _example(table: Tensor, batch_axes: tuple[int, ...]) -> str:
    """Which of the table's examples, counted in row-major order, each of the call's reads."""
    rank = max(table.dim() - 3, len(batch_axes))
    own, calls = ((*[1] * (rank - len(sizes)), *sizes) for sizes in (table.shape[:-3], batch_axes))
    if any([own[axis] != 1 and own[axis] != calls[axis] for axis in range(rank)]):  # noqa: C419 - dynamo
        wanted = ", ".join([f"{size}" for size in batch_axes or ("B",)])
        raise ValueError(
            f"attn_mask has shape {list(table.shape)}; pass one that broadcasts to [{wanted}, H, Lq, Lkv]."
        )
    if own == calls:
        return syntax.B
    example = "0"
    for axis in range(rank):
        if own[axis] != 1:
            inner = _checks.integer("a batch size", math.prod(calls[axis + 1 :]))
            index = syntax.apply("floordiv", syntax.B, max(inner, 1))
            if axis:  # the first axis needs no size in the text, so it may vary under torch.compile
                size = max(_checks.integer("a batch size", own[axis]), 1)
                index = syntax.apply("add", syntax.apply("mul", example, size), syntax.apply("mod", index, size))
            example = index
    return example


def _from_causal_bias(bias: CausalBias) -> Mask:
    """As in `scaled_dot_product_attention`, its lengths matter only where they move the diagonal."""
    lengths = bias.seq_len_q, bias.seq_len_kv
    if bias.variant == CausalVariant.UPPER_LEFT or lengths[0] == lengths[1]:
        return masks.causal()
    shifted = masks.causal().shift(lengths[1] - lengths[0])
    offset = Operand(shifted._operands[0].tensor, "causal_lower_right", ("batch",), "offsets", (1, 1), False, lengths)
    return Mask(shifted._label, shifted._source, (offset,), shifted._depth, shifted._shifts)


def _from_block_mask(block_mask: BlockMask) -> Mask:
    """As FlexAttention's kernel reads it: listed blocks only, and the mask_mod in those not listed as full."""

    def listed(counts: Tensor, indices: Tensor) -> Mask:
        if indices.dim() > 4:
            raise ValueError(f"the BlockMask has shape {list(block_mask.shape)}; pass [batch, heads, Lq, Lkv].")
        used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        sizes = _checks.block_sizes(block_mask.BLOCK_SIZE)
        lengths = None if min(sizes) >= _ENDLESS_BLOCK else block_mask.seq_lengths
        source, operand = listed_blocks(indices.masked_fill(~used, -1), "the BlockMask", sizes, lengths, False)
        return Mask("", source, (operand,))

    mask = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & masks.from_mask_mod(block_mask.mask_mod)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        mask = mask | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return Mask("BlockMask", mask._source, mask._operands)
