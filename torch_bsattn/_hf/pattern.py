"""A mask evaluated at positions that are given for each token, rather than at the tokens' indices."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_bsattn._mask import syntax
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, extents_of

_LAYER_COUNTS = ("num_hidden_layers", "decoder_layers", "num_decoder_layers")


def at_positions(
    mask: Mask, q: Tensor, kv: Tensor, starts: tuple[Tensor, Tensor] | None = None, is_padded: bool = True
) -> Mask:
    """The positions are int32 [B or 1, Lq] and [B or 1, Lkv]. `starts` are those of their documents, or -1."""
    given = [q, kv] if starts is None else [q, kv, starts[0].expand_as(q), starts[1].expand_as(kv)]
    sides = [("batch", "kv" if number % 2 else "q") for number in range(len(given))]
    operands = [Operand(x, "position_ids", axes, "positions") for x, axes in zip(given, sides)]  # noqa: B905 - dynamo
    return mask._at(operands[:2], operands[2:], "in order" if is_padded else "adjacent")


class Pattern:
    """A user's mask, and what is known of it before any call."""

    def __init__(self, mask: Mask) -> None:
        if syntax.is_shifted(mask._source):
            raise ValueError("the mask is shifted, but the model says where its queries lie; leave out .shift().")
        if syntax.routers(mask._source):
            raise ValueError(
                "topk_blocks holds one input's queries and keys, so it cannot be a model's pattern; register a fixed "
                "layout with masks.from_blocks, or call topk_blocks in your own attention layer."
            )
        self.mask = mask
        self.depends_on_length = syntax.depends_on_length(mask._source)
        self._extents = [(extent, operand.name) for operand in mask._operands for extent in extents_of(operand)]
        self._needs_whole_rows = syntax.counts_key_blocks(mask._source)

    def check_packed(self, positions: Tensor) -> None:
        """For rows that lie end to end. Their longest is read back only for a mask that it may outgrow."""
        if self._needs_whole_rows:
            raise ValueError(
                "bigbird, from_block_indices and a BlockMask count their blocks from the keys at hand, which under "
                "continuous batching are those of many requests; register a layout with masks.from_blocks."
            )
        if self._extents:
            self.check_covers(int(positions.max()) + 1, 0)

    def check_covers(self, row_length: int, kv_len: int) -> None:
        for extent, name in self._extents:
            if extent < row_length:
                raise ValueError(
                    f"the registered mask's {name} covers {extent} tokens but the sequence or its cache has "
                    f"{row_length}; register a mask that covers the longest sequence."
                )
        if self._needs_whole_rows and row_length > kv_len:
            raise ValueError(
                "bigbird, from_block_indices and a BlockMask count their blocks from the keys at hand, and this "
                "layer's sliding cache has dropped the first of them; register a layout with masks.from_blocks."
            )


class Patterns:
    """Those of one name, by the layer's number. None stands for every layer."""

    def __init__(self, masks: dict[int | None, Mask]) -> None:
        self.masks = masks
        shared = {id(mask): Pattern(mask) for mask in masks.values()}
        self._patterns = {layer: shared[id(mask)] for layer, mask in masks.items()}
        self._last = max(layer or 0 for layer in masks) if masks else 0

    def __bool__(self) -> bool:
        return len(self.masks) > 0

    def of(self, layer: Any) -> Pattern | None:
        if not self.masks or None in self.masks:
            return self._patterns.get(None)
        number, config = getattr(layer, "layer_idx", None), getattr(layer, "config", None)
        if number is None:
            raise ValueError(
                f"patterns are registered by layer, but {type(layer).__name__} has no layer_idx; register one mask "
                'for all layers, or name only the language model, as in attn_implementation={"text_config": name}.'
            )
        count = max([getattr(config, name, None) or 0 for name in _LAYER_COUNTS])
        if 0 < count <= self._last:
            raise ValueError(
                f"a pattern is registered for layer {self._last}, but the model of {type(layer).__name__} has "
                f"{count} layers; number them from 0 to {count - 1}."
            )
        return self._patterns.get(number)


REGISTERED: dict[str, Patterns] = {}  # by the name for `attn_implementation`
