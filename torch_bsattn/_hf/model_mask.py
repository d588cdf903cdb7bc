"""The model's own mask: from transformers' description of it, to an object that its layers pass along."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torch_bsattn._hf import building_blocks, caller
from torch_bsattn._hf.tokens import Tokens, locate
from torch_bsattn._mask.mask import Mask

_NOT_A_TENSOR = (
    "this model computes with its attention mask as a dense tensor, outside transformers' attention "
    'interface, so torch_bsattn cannot serve it; load it with attn_implementation="eager" or "sdpa".'
)


class ModelMask(BlockMask):
    """Stands where a model expects its [B, 1, Lq, Lkv] mask.

    transformers hands a BlockMask on untouched, as it does a 4-D tensor. A stand-in tensor would lose its
    attributes in a checkpoint, and a model that added it to its scores would silently go unmasked.

    A bias that is added to it, as BEiT's is, travels with it. If those were the scores, their next use raises.
    """

    ndim = 4

    def __init__(
        self, mask: Mask, tokens: Tokens, position_ids: Tensor | str | None, batch: int, bias: Tensor | None = None
    ) -> None:
        self.mask = mask  # without padding and documents
        self.tokens = tokens
        self.position_ids = position_ids  # from `caller.model_positions`
        self.batch = batch
        self.bias = bias

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, 1, self.tokens.q.shape[1], self.tokens.kv.shape[1]

    def contiguous(self) -> ModelMask:
        return self

    def to(self, *args: Any, **kwargs: Any) -> ModelMask:
        return self

    def __repr__(self) -> str:
        return f"ModelMask({self.mask}, shape={self.shape})"

    __str__ = __repr__

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the attention mask has no {name}: {_NOT_A_TENSOR}")

    def __add__(self, bias: object) -> ModelMask:
        if not (isinstance(bias, Tensor) and bias.is_floating_point() and bias.dim() == 4):
            raise TypeError(_NOT_A_TENSOR)
        total = bias if self.bias is None else self.bias + bias
        return ModelMask(self.mask, self.tokens, self.position_ids, self.batch, total)

    __getitem__ = __sub__ = __mul__ = __truediv__ = __torch_function__  # type: ignore[assignment]
    __and__ = __or__ = __invert__ = __torch_function__
    # A tensor's operator swallows that TypeError, and then asks us.
    __rsub__ = __rmul__ = __rand__ = __ror__ = __torch_function__
    __radd__ = __add__


def build(
    *,
    batch_size: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    kv_offset: int | Tensor = 0,
    cache_position: Tensor | None = None,  # transformers 4
    q_length: int = 0,  # transformers 5, as are the next two
    q_offset: int | Tensor = 0,
    device: torch.device | str = "cpu",
    **_: Any,
) -> ModelMask:
    """From the arguments that transformers gives to a function of its `AttentionMaskInterface`."""
    if cache_position is not None:
        q_length, q_offset, device = len(cache_position), cache_position[:1], cache_position.device
    if q_length == kv_length and isinstance(q_offset, Tensor):  # the keys have no room for a past
        q_offset = kv_offset
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; pass [batch, length] or a 4-D mask.")
    tokens = locate((q_length, kv_length), (q_offset, kv_offset), attention_mask, torch.device(device))
    mask = building_blocks.translate(mask_function, tokens, tokens.q, tokens.kv)
    # transformers never gives a mask function the positions, and some models (ModernBERT, GPT-2 before
    # version 5) keep them from their attention layers too. Their packed documents would leak.
    return ModelMask(mask, tokens, caller.model_positions(), batch_size)
