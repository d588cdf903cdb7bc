"""An attention mask that reaches a layer as a tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_bsattn._checks import is_readable
from torch_bsattn._geometry.shapes import shared_once

_MASKED = -1e4  # the mildest value that any model adds to a score in order to mask it
_MASKED_IN_A_BIAS = -1e8  # a bias may reach -1e4 in earnest, but beside this one float32 keeps nothing of a score


def checked(given: object, lengths: tuple[int, int]) -> Tensor:
    """A 2-D mask as it is, and a 4-D one as [B, H, Lq, Lkv], where any axis may be 1.

    That is bool, unless it may hold a bias. It is then a float, with -inf where the model masks.
    """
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
    if not _is_taken_for_a_bias(allowed) and ((allowed == 0) | (allowed <= _MASKED)).all():
        return allowed == 0
    if not given.is_floating_point():
        raise TypeError(
            f"the 4-D attention_mask has dtype {given.dtype}; pass a bool one, in which True means attend, or a "
            "floating-point one to add to the scores."
        )
    bias = shared_once(allowed, 4)
    return bias.masked_fill(bias <= max(_MASKED_IN_A_BIAS, torch.finfo(bias.dtype).min / 2), -torch.inf)


def _is_taken_for_a_bias(mask: Tensor) -> bool:
    """Without a look at its values. One for each head nearly always is, and a look would cut the model's graph."""
    return mask.requires_grad or (
        mask.is_floating_point() and mask.shape[1] > 1 and not is_readable(mask, may_wait=True)
    )


def as_padding(allowed: Tensor, lengths: tuple[int, int], cache_position: Tensor | None) -> tuple[Tensor, bool] | None:
    """(bool [B, Lkv] of the valid keys, whether it is causal), if a 4-D mask hides no more than that."""
    q_len, kv_len = lengths
    allowed = (allowed if allowed.dtype == torch.bool else allowed != -torch.inf).expand(-1, -1, q_len, kv_len)
    valid = allowed[:, :1, -1:]
    kv = torch.arange(kv_len, device=allowed.device)
    q = torch.arange(q_len, device=allowed.device)[:, None]
    q = q + (kv_len - q_len if cache_position is None or q_len == kv_len else cache_position[:1])
    if q[-1] >= kv_len:  # a cache has dropped the start of the row
        return None
    if (allowed == (valid & (kv <= q))).all():
        return valid[:, 0, 0], True
    return (valid[:, 0, 0], False) if (allowed == valid).all() else None


def seen_keys(allowed: Tensor, kv_len: int) -> Tensor:
    """bool [B, Lkv]. Where every token is a query too, the others are padding."""
    return (allowed if allowed.dtype == torch.bool else allowed != -torch.inf).any(2).any(1).expand(-1, kv_len)
