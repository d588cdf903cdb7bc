"""The model's own mask: from transformers' description of it, to an object that its layers pass along."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torch_bsattn._hf import building_blocks, calls
from torch_bsattn._hf.tokens import Tokens, boundaries, document_starts, locate, positions_among, same_document

Made = TypeVar("Made")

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
    Gemma 4 slices it down to its last queries, for the layers that only `logits_to_keep` needs.
    """

    ndim = 4

    def __init__(
        self,
        function: Callable[..., Any],
        tokens: Tokens,
        packing: dict[str, Any],
        batch: int,
        dtype: torch.dtype = torch.float32,
        bias: Tensor | None = None,
        kept: Tokens | None = None,
    ) -> None:
        self.function = function  # transformers' description
        self.tokens = tokens
        self.packing = packing  # of the model's call
        self.batch = batch
        self.dtype = dtype  # DeepSeek V4 reads it
        self.bias = bias
        self.kept = tokens if kept is None else kept  # with the queries that attend
        self.mask = building_blocks.translate(function, self.kept, self.kept.q, tokens.kv)  # no padding or documents
        self._made: dict[Hashable, tuple[Any, set[int], object]] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, 1, self.kept.q.shape[1], self.kept.kv.shape[1]

    def made_once(self, layer: object, causes: tuple[object, ...], make: Callable[[], Made]) -> Made:
        """The same for all layers whose causes are the same objects. One that asks again begins a new forward."""
        key = tuple(map(id, causes))
        if key not in self._made or id(layer) in self._made[key][1]:
            self._made[key] = make(), set(), causes
        self._made[key][1].add(id(layer))
        return self._made[key][0]  # type: ignore[no-any-return]

    def dense(self) -> Tensor:
        """As bools, with padding and documents."""
        batch, _, q_len, kv_len = self.shape
        length, ends = self.tokens.q.shape[1], self.packing.get("cu_seq_lens_q")
        starts = None if ends is None else boundaries(ends.to(self.tokens.q.device), batch, length)
        q_start, kv_start = document_starts(self.tokens, positions_among([self.packing], batch, length), starts)
        whole = self.mask & same_document(self.tokens, q_start[:, -q_len:], kv_start)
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
        return ModelMask(self.function, self.tokens, self.packing, self.batch, self.dtype, total, self.kept)

    def __getitem__(self, index: Any) -> ModelMask:
        rows = index[2] if isinstance(index, tuple) and len(index) in (3, 4) else None
        if not isinstance(rows, slice) or rows.stop is not None or rows.step is not None or self.bias is not None:
            raise TypeError(_NOT_A_TENSOR)
        if not all([isinstance(x, slice) and x == slice(None) for x in (*index[:2], *index[3:])]):  # noqa: C419
            raise TypeError(_NOT_A_TENSOR)
        if not rows.start:
            return self
        kept = self.kept.last(self.kept.q[:, rows].shape[1])
        return ModelMask(self.function, self.tokens, self.packing, self.batch, self.dtype, None, kept)

    __sub__ = __mul__ = __truediv__ = __and__ = __or__ = __invert__ = _refuse
    # A tensor's operator swallows that TypeError, and then asks us.
    __rsub__ = __rmul__ = __rand__ = __ror__ = _refuse
    __radd__ = __add__


def with_packing(given: Any, packing: dict[str, Any]) -> Any:
    """Tells a ModelMask that was made before the model's call, or each in a dict, where that call's documents start."""
    if type(given) is dict and any([isinstance(x, ModelMask) for x in given.values()]):  # noqa: C419
        return {kind: with_packing(mask, packing) for kind, mask in given.items()}
    if not isinstance(given, ModelMask) or given.packing:
        return given
    return ModelMask(given.function, given.tokens, packing, given.batch, given.dtype, given.bias, given.kept)


def for_layers(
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
    config: Any = None,
    **_: Any,
) -> ModelMask | Tensor:
    """The function of transformers' `AttentionMaskInterface`.

    Doge keeps each query's `keep_window_size` best keys among those that its mask allows, so it gets a dense one.
    """
    if cache_position is not None:
        q_length, q_offset, device = len(cache_position), cache_position[:1], cache_position.device
    if q_length == kv_length and isinstance(q_offset, Tensor):  # the keys have no room for a past
        q_offset = kv_offset
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; pass [batch, length] or a 4-D mask.")
    tokens = locate((q_length, kv_length), (q_offset, kv_offset), attention_mask, torch.device(device))
    call = calls.current(config)
    described = ModelMask(mask_function, tokens, {} if call is None else call.packing, batch_size, dtype)
    if not hasattr(config, "keep_window_size"):
        return described
    dense = described.dense()
    dense.model_mask = described  # type: ignore[attr-defined]
    return dense
