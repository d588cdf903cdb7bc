"""What `attn_mask` may be, as a Mask."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_bsattn import _arguments
from torch_bsattn._mask import Mask
from torch_bsattn._operands import Operand, copied


def as_mask(attn_mask: object) -> Mask | None:
    if attn_mask is None or isinstance(attn_mask, Mask):
        return attn_mask
    if isinstance(attn_mask, Tensor):
        return _from_dense(attn_mask)
    raise TypeError(
        f"attn_mask is a {type(attn_mask).__name__}; pass a Mask from torch_bsattn.masks, a bool tensor or None."
    )


def _from_dense(dense: Tensor) -> Mask:
    if dense.dtype != torch.bool:
        raise TypeError(
            f"attn_mask has dtype {dense.dtype}, and additive masks are not supported; pass a Mask or a bool "
            "tensor in which True means attend (`attn_mask == 0` for an additive one), and any bias as score_mod."
        )
    _arguments.tensor("attn_mask", dense, "bool", (0, 1, 2, 3, 4), "one that broadcasts to [B, H, Lq, Lkv]")
    skipped = 4 - dense.dim()
    indices = "".join([', "b"', ', "h"', ', "q"', ', "kv"'][skipped:])
    operand = Operand(dense, "attn_mask", ("batch", "heads", "q?", "kv?")[skipped:], copied)
    return Mask("attn_mask", f'["take", 0{indices}]', (operand,))
