"""An attention mask that reaches a layer as a tensor."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_bsattn._mask.conversions import as_mask
from torch_bsattn._mask.mask import Mask

_MASKED = -1e4  # the mildest value that any model adds to a score in order to mask it


def checked(given: object, lengths: tuple[int, int]) -> Tensor:
    """A 2-D mask as it is, and a 4-D one as bool [B, H, Lq, Lkv], where any axis may be 1."""
    if not isinstance(given, Tensor):
        raise TypeError(
            f"attention_mask is a {type(given).__name__}; pass a 2-D or 4-D tensor, and give a sparse pattern "
            "to torch_bsattn.hf.register."
        )
    if given.dim() == 2:
        return given
    if given.dim() != 4:
        raise ValueError(f"attention_mask has shape {list(given.shape)}; pass [batch, length] or a 4-D mask.")
    allowed = given[..., : lengths[1]]
    if allowed.shape[2] not in (1, lengths[0]) or allowed.shape[3] not in (1, lengths[1]):
        raise ValueError(
            f"attention_mask has shape {list(given.shape)}; pass one for {lengths[0]} queries on {lengths[1]} keys."
        )
    if given.dtype == torch.bool:
        return allowed
    if given.requires_grad or not ((allowed == 0) | (allowed <= _MASKED)).all():
        raise ValueError(
            "attention_mask holds a bias, and torch_bsattn only masks; pass a bool mask, or one of 0 and "
            '-inf that needs no gradient, or load the model with attn_implementation="eager".'
        )
    return allowed == 0


def lengthened(allowed: Tensor, lengths: tuple[int, int]) -> Mask | None:
    rows, columns = [0 if size == 1 else length - size for size, length in zip(allowed.shape[2:], lengths)]  # noqa: B905
    return as_mask(F.pad(allowed, (0, columns, 0, rows)))


def as_padding(allowed: Tensor, lengths: tuple[int, int], cache_position: Tensor | None) -> tuple[Tensor, bool] | None:
    """(bool [B, Lkv] of the valid keys, whether it is causal), if a bool 4-D mask says no more than that."""
    q_len, kv_len = lengths
    allowed = allowed.expand(-1, -1, q_len, kv_len)
    valid = allowed[:, :1, -1:]
    kv = torch.arange(kv_len, device=allowed.device)
    q = torch.arange(q_len, device=allowed.device)[:, None]
    q = q + (kv_len - q_len if cache_position is None or q_len == kv_len else cache_position[:1])
    if q[-1] >= kv_len:  # a cache has dropped the start of the row
        return None
    if (allowed == (valid & (kv <= q))).all():
        return valid[:, 0, 0], True
    return (valid[:, 0, 0], False) if (allowed == valid).all() else None
