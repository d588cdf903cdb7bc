"""A mask evaluated at positions that are given for each token, rather than at the tokens' indices."""

from __future__ import annotations

import json
from typing import Any

from torch import Tensor

from torch_bsattn._mask import Mask
from torch_bsattn._operands import Operand, copied

_TOKEN_AXES = {"q": 0, "q?": 0, "kv": 1, "kv?": 1, "both": 1}  # which block size each goes by


class Pattern:
    def __init__(self, mask: Mask) -> None:
        self._label = mask._label
        moved = ["from", 2, _with_key_positions(json.loads(mask._source), 2)]
        self._source = json.dumps(["shift", ["sub", ["take", 0, "b", "q"], "q"], moved])
        self._operands = tuple(
            operand._replace(axes=tuple("any" if axis in _TOKEN_AXES else axis for axis in operand.axes))
            for operand in mask._operands
        )
        self._extents = [
            (size * operand.block_size[_TOKEN_AXES[axis]], operand.name)
            for operand in mask._operands
            for axis, size in zip(operand.axes, operand.tensor.shape, strict=True)
            if axis in _TOKEN_AXES and not (axis.endswith("?") and size == 1)
        ]
        self.depends_on_length = '"bigbird"' in mask._source

    def at(self, q: Tensor, kv: Tensor) -> Mask:
        """The positions are int32 [B or 1, Lq] and [B or 1, Lkv]."""
        positions = (
            Operand(q, "position_ids", ("batch", "q"), copied),
            Operand(kv, "position_ids", ("batch", "kv"), copied),
        )
        return Mask(self._label, self._source, positions + self._operands)

    def check_covers(self, row_length: int, kv_len: int) -> None:
        for extent, name in self._extents:
            if extent < row_length:
                raise ValueError(
                    f"the registered mask's {name} covers {extent} tokens but the sequence or its cache has "
                    f"{row_length}; register a mask that covers the longest sequence."
                )
        if self.depends_on_length and row_length > kv_len:
            raise ValueError(
                "bigbird's blocks depend on the sequence's length, and this layer's sliding cache has dropped "
                "its start; register a layout of fixed size, with masks.from_blocks."
            )


def _with_key_positions(node: Any, first_operand: int) -> Any:
    """Replaces "kv" by a read of operand 1, which `first_operand` has renumbered."""
    if node == "kv":
        return ["take", 1 - first_operand, "b", "kv"]
    if not isinstance(node, list):
        return node
    if node[:1] == ["from"]:
        first_operand += node[1]
    return [_with_key_positions(part, first_operand) for part in node]
