"""The model's own mask: from transformers' description of it, to an object that its layers pass along."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torch_bsattn._hf import building_blocks, caller
from torch_bsattn._hf.tokens import Tokens, document_starts, holds_positions, locate, same_document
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
    A layer that joins more keys to it with `torch.cat`, as DeepSeek V4's does, gets it as a dense additive mask.
    """

    ndim = 4

    def __init__(
        self,
        mask: Mask,
        tokens: Tokens,
        position_ids: Tensor | str | None,
        batch: int,
        dtype: torch.dtype = torch.float32,
        bias: Tensor | None = None,
    ) -> None:
        self.mask = mask  # without padding and documents
        self.tokens = tokens
        self.position_ids = position_ids  # from `caller.model_positions`
        self.batch = batch
        self.dtype = dtype  # DeepSeek V4 reads it
        self.bias = bias
        self._made: dict[Hashable, tuple[Mask | None, set[int], object]] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, 1, self.tokens.q.shape[1], self.tokens.kv.shape[1]

    def made_once(self, layer: object, causes: tuple[object, ...], make: Callable[[], Mask | None]) -> Mask | None:
        """The same for all layers whose causes are the same objects. One that asks again begins a new forward."""
        key = tuple(map(id, causes))
        if key not in self._made or id(layer) in self._made[key][1]:
            self._made[key] = make(), set(), causes
        self._made[key][1].add(id(layer))
        return self._made[key][0]

    def dense(self) -> Tensor:
        """As bools, with padding and documents."""
        batch, _, q_len, kv_len = self.shape
        position_ids: Any = self.position_ids if holds_positions(self.position_ids, batch, q_len) else None
        whole = self.mask & same_document(self.tokens, *document_starts(self.tokens, position_ids, None))
        return whole.to_dense(batch, 1, q_len, kv_len)

    def contiguous(self) -> ModelMask:
        return self

    def to(self, *args: Any, **kwargs: Any) -> ModelMask:
        return self

    def __repr__(self) -> str:
        return f"ModelMask({self.mask}, shape={self.shape})"

    __str__ = __repr__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        if function is not torch.cat or not args:
            raise TypeError(_NOT_A_TENSOR)
        return torch.cat([x._additive() if isinstance(x, cls) else x for x in args[0]], *args[1:], **(kwargs or {}))

    def _additive(self) -> Tensor:
        return torch.where(self.dense(), 0.0 if self.bias is None else self.bias, -torch.inf).to(self.dtype)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the attention mask has no {name}: {_NOT_A_TENSOR}")

    def __add__(self, bias: object) -> ModelMask:
        if not (isinstance(bias, Tensor) and bias.is_floating_point() and bias.dim() == 4):
            raise TypeError(_NOT_A_TENSOR)
        total = bias if self.bias is None else self.bias + bias
        return ModelMask(self.mask, self.tokens, self.position_ids, self.batch, self.dtype, total)

    __getitem__ = __sub__ = __mul__ = __truediv__ = _refuse  # type: ignore[assignment]
    __and__ = __or__ = __invert__ = _refuse
    # A tensor's operator swallows that TypeError, and then asks us.
    __rsub__ = __rmul__ = __rand__ = __ror__ = _refuse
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
    dtype: torch.dtype = torch.float32,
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
    return ModelMask(mask, tokens, caller.model_positions(), batch_size, dtype)
