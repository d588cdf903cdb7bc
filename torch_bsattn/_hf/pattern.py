"""A mask evaluated at positions that are given for each token, rather than at the tokens' indices."""

from __future__ import annotations

import json
from typing import Any

from torch import Tensor

from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, copied

_SIDES = ("q", "kv")  # their positions are operands 0 and 1, before the mask's own
_TOKEN_AXES = {"q": 0, "q?": 0, "kv": 1, "kv?": 1, "both": 1}  # which block size each goes by


class Pattern:
    def __init__(self, mask: Mask) -> None:
        if '"shift"' in mask._source:
            raise ValueError("the mask is shifted, but the model says where its queries lie; leave out .shift().")
        self._label = mask._label
        self._source = json.dumps(_at_positions(["from", len(_SIDES), json.loads(mask._source)], 0))
        self._operands = tuple(map(_of_any_length, mask._operands))
        self._extents = [(extent, operand.name) for operand in mask._operands for extent in _extents(operand)]
        self.depends_on_length = '"bigbird"' in mask._source
        self._needs_whole_rows = self.depends_on_length or '"listed"' in mask._source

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
        if self._needs_whole_rows and row_length > kv_len:
            raise ValueError(
                "bigbird, from_block_indices and a BlockMask count their blocks from the keys at hand, and this "
                "layer's sliding cache has dropped the first of them; register a layout with masks.from_blocks."
            )


def _extents(operand: Operand) -> list[int]:
    """How many tokens it covers, along each axis that says."""
    return [
        size * operand.block_size[_TOKEN_AXES[axis]]
        for axis, size in zip(operand.axes, operand.tensor.shape, strict=True)
        if axis in _TOKEN_AXES and not (axis.endswith("?") and size == 1)
    ] + list(operand.lengths or ())


def _of_any_length(operand: Operand) -> Operand:
    axes = tuple("any" if axis in _TOKEN_AXES else axis for axis in operand.axes)
    return operand._replace(axes=axes, lengths=None)


def _at_positions(node: Any, first: int) -> Any:
    """The source `node`, whose operands are numbered from `first`, with "q" and "kv" read from the positions."""
    match node:
        case "q" | "kv":
            return ["take", _SIDES.index(node) - first, "b", node]
        case ["from", count, inner]:
            return ["from", count, _at_positions(inner, first + count)]
        case ["mask_mod", program]:
            return ["from", -first, ["mask_mod", _program_at_positions(program, first)]]
        case list():
            return [_at_positions(part, first) for part in node]
    return node


def _program_at_positions(program: dict[str, Any], first: int) -> dict[str, Any]:
    """The same for a recorded function. It now captures every operand before its own, and begins with the reads."""

    def renamed(value: Any) -> Any:
        match value:
            case {"ref": "q" | "kv" as side}:
                return {"ref": f"v{_SIDES.index(side)}"}
            case {"ref": name} if name[0] in "tv":
                return {"ref": f"{name[0]}{int(name[1:]) + (first if name[0] == 't' else len(_SIDES))}"}
            case dict():
                return {key: renamed(part) for key, part in value.items()}
            case list():
                return list(map(renamed, value))
        return value

    reads = [
        ["Tensor.__getitem__", [{"ref": f"t{number}"}, {"tuple": [{"ref": "b"}, {"ref": side}]}], {}]
        for number, side in enumerate(_SIDES)
    ]
    return {
        "ranks": [2] * first + program["ranks"],  # only a rank of 0 changes how an operand is read
        "steps": reads + renamed(program["steps"]),
        "result": renamed(program["result"]),
    }
