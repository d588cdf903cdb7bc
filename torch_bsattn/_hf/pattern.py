"""A mask evaluated at positions that are given for each token, rather than at the tokens' indices."""

from __future__ import annotations

from torch import Tensor

from torch_bsattn._mask import syntax
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, extents_of, of_any_length


class Pattern:
    def __init__(self, mask: Mask) -> None:
        if syntax.is_shifted(mask._source):
            raise ValueError("the mask is shifted, but the model says where its queries lie; leave out .shift().")
        self._label = mask._label
        # The positions are operands 0 and 1, before the mask's own.
        of_keys = syntax.at(syntax.KV, 1, syntax.numbered_from(2, mask._source), is_relative=False)
        self._source = syntax.at(syntax.Q, 0, of_keys, is_relative=False)
        self._operands = tuple(map(of_any_length, mask._operands))
        self._extents = [(extent, operand.name) for operand in mask._operands for extent in extents_of(operand)]
        self._needs_whole_rows = syntax.counts_key_blocks(mask._source)

    def at(self, q: Tensor, kv: Tensor) -> Mask:
        """The positions are int32 [B or 1, Lq] and [B or 1, Lkv]."""
        positions = (
            Operand(q, "position_ids", ("batch", "q"), "positions"),
            Operand(kv, "position_ids", ("batch", "kv"), "positions"),
        )
        return Mask(self._label, self._source, positions + self._operands)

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
