"""The tensors that a mask holds: which sizes fit a call, and the form in which the kernels get them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jax_kernels.arrays import ceil_div
from jax_kernels.limits import MAX_LENGTH, MAX_SHIFT
from torch_bsattn import _checks
from torch_bsattn._mask import syntax
from torch_bsattn._transports.labels import as_int64, holds_int64, own_copy

_SHIFT_HINT = " If the queries are a part of a longer sequence, say where they start with `mask.shift(offset)`."
_PADDING_HINT = " Its axes are the last of [batch, heads, queries, keys]; for [batch, keys], use `masks.key_padding`."
_TOKEN_AXES = {"q": 0, "q?": 0, "kv": 1, "kv?": 1, "both": 1}  # which block size each goes by
_ODD_MIXER = 0x61C88647


class Sizes(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int


class Operand(NamedTuple):
    """`axes` names what each axis of `tensor` runs over:

    - "batch", "heads": the call's, or 1;
    - "groups": equal runs of consecutive heads, such as those of a key head;
    - "q", "kv": that side's tokens in blocks of `block_size`; "q?" and "kv?" may also be 1; "both" is both;
    - "any": whatever.
    """

    tensor: Tensor
    name: str
    axes: tuple[str, ...]
    conversion: str = "copy"  # a key of `CONVERSIONS`; stored masks hold it
    block_size: tuple[int, int] = (1, 1)
    shifted: bool = False  # its query axis then spans absolute positions, and may have any length
    lengths: tuple[int, int] | None = None  # the queries and keys that it was made for, if its shape does not say

    def changed(self, tensor: Tensor, shifted: bool) -> Operand:
        return Operand(tensor, self.name, self.axes, self.conversion, self.block_size, shifted, self.lengths)


def extents_of(operand: Operand, of_keys_only: bool = False) -> list[int]:
    """How many tokens it covers, along each axis that says."""
    return (
        [
            size * operand.block_size[_TOKEN_AXES[axis]]
            for axis, size in zip(operand.axes, operand.tensor.shape)  # noqa: B905 - dynamo
            if axis in _TOKEN_AXES and not (axis.endswith("?") and size == 1) and _TOKEN_AXES[axis] >= of_keys_only
        ]
        + list(operand.lengths or ())[int(of_keys_only) :]
    )


def rows_of(operand: Operand) -> int | None:
    """Its size along the queries, unless it has no such axis."""
    for axis, size in zip(operand.axes, operand.tensor.shape):  # noqa: B905 - dynamo
        if axis in ("q", "both") or (axis == "q?" and size != 1):
            return size
    return None


def of_any_length(operand: Operand, is_of_any_batch: bool = False) -> Operand:
    """For a mask that is read at other positions than the call's own."""
    axes = ["any" if axis in _TOKEN_AXES or (axis == "batch" and is_of_any_batch) else axis for axis in operand.axes]
    return Operand(operand.tensor, operand.name, tuple(axes), operand.conversion, operand.block_size, operand.shifted)


def _as_few_words(ids: Tensor) -> Tensor:
    """Ids that say int32, as int32 [1, ...], or [2, ...] if they hold more. An id that fits is then in both words."""
    if not holds_int64(ids):
        return own_copy(ids.to(torch.int32)).unsqueeze(0)
    ids = as_int64(ids)
    return torch.stack([ids + torch.bitwise_right_shift(ids + 2**31, 32) * _ODD_MIXER, ids]).to(torch.int32)


def _as_two_words(ids: Tensor) -> Tensor:
    """Integers as int32 [2, ...], equal in both words exactly where they were equal."""
    ids = as_int64(ids)
    high = torch.bitwise_right_shift(ids, 32)  # torch_xla's `//` rounds to float32, and its `>>` towards zero
    return torch.stack([ids - high * 2**32 - 2**31, high]).to(torch.int32)


def _as_offsets(offsets: Tensor) -> Tensor:
    """Saturates rather than wraps, so that a huge value stays out of range."""
    return as_int64(offsets).clamp(-MAX_SHIFT - 1, MAX_SHIFT + 1).to(torch.int32)


def _in_documents(ids: Tensor, are_starts: bool) -> Tensor:
    """int32 [B or 1, L]: how many earlier tokens have each token's id, or else how many tokens have a lower id."""
    ordered, order = as_int64(ids if ids.dim() == 2 else ids[None]).sort(stable=True)
    index = torch.arange(ids.shape[-1], device=ids.device)
    first = ((ordered != ordered.roll(1, 1)) * index).cummax(1).values
    return torch.zeros_like(order).scatter(1, order, first if are_starts else index - first).to(torch.int32)


def _as_captured(tensor: Tensor) -> Tensor:
    """Never 0-d: torch_xla would turn a scalar 0 or 1 into a constant of its graph."""
    tensor = as_int64(tensor) if holds_int64(tensor) else tensor
    return own_copy(tensor if tensor.dim() else tensor.reshape(1))


def _as_block_numbers(indices: Tensor) -> Tensor:
    """Saturates rather than wraps, so that a huge number still names no block."""
    return as_int64(indices).clamp(-1, MAX_LENGTH).to(torch.int32, memory_format=torch.contiguous_format)


def without_repeats(dense: Tensor, axes: int | None = None) -> Tensor:
    """An axis that `expand` made goes back to size 1, so that padding spread over the queries costs no more.

    `axes` limits that to the first so many.
    """
    for axis in range(dense.dim() if axes is None else axes):
        if dense.stride(axis) == 0 and dense.shape[axis] > 1:
            dense = dense.narrow(axis, 0, 1)
    return dense


# All but one make a new tensor. Only a captured one may keep a dtype that no transport carries.
CONVERSIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "copy": own_copy,
    "dense": lambda dense: own_copy(without_repeats(dense)),
    "as it is": lambda bias: bias,  # a float mask is too large to copy; autograd notices a change before the backward
    "one word": _as_few_words,
    "two words": _as_two_words,
    "offsets": _as_offsets,
    "block numbers": _as_block_numbers,
    "positions": lambda positions: positions.clamp(-MAX_LENGTH, MAX_LENGTH),
    "places": lambda ids: _in_documents(ids, are_starts=False),
    "starts": lambda ids: _in_documents(ids, are_starts=True),
    "captured": _as_captured,
}


def listed_blocks(
    indices: Tensor,
    name: str,
    block_size: tuple[int, int],
    lengths: tuple[int, int] | None = None,
    may_group: bool = True,
    row: str = syntax.Q,
) -> tuple[str, Operand]:
    """The source and operand of a mask whose key blocks are listed in [..., q_blocks, k]."""
    is_grouped = may_group and indices.dim() > 2 and isinstance(indices.shape[-3], int)
    groups = _checks.integer("the number of heads", indices.shape[-3]) if is_grouped else None
    axes = ("batch", "groups" if is_grouped else "heads", "q", "any")[4 - indices.dim() :]
    operand = Operand(indices, name, axes, "block numbers", block_size, False, lengths)
    return syntax.by_blocks(syntax.listed(0, block_size[1]), indices.dim(), block_size, groups, row), operand


def per_token(name: str, value: object, kind: str) -> Tensor:
    return _checks.tensor(name, value, kind, (1, 2), "[length] or [batch, length]")


def token_axes(tokens: Tensor, side: str) -> tuple[str, ...]:
    return ("batch", side)[2 - tokens.dim() :]


def token(tokens: Tensor, side: str, operand: int, *leading: int) -> str:
    """The source that reads a tensor of [L] or [B, L]."""
    return syntax.take(operand, *leading, *(syntax.B, side)[2 - tokens.dim() :])


def same_ids(owner: str, ids: Tensor, kv_ids: Tensor | None) -> tuple[str, tuple[Operand, ...]]:
    """The source and operands of a mask of documents. Where an id takes one word, the two tests are one."""
    ids = per_token(f"{owner} ids", ids, "integer")
    keys = ids if kv_ids is None else per_token(f"{owner} kv_ids", kv_ids, "integer")
    convert = "two words" if ids.dtype == torch.int64 or keys.dtype == torch.int64 else "one word"
    operands = [Operand(ids, f"{owner} ids", token_axes(ids, "both" if kv_ids is None else "q"), convert)]
    if kv_ids is not None:
        operands.append(Operand(keys, f"{owner} kv_ids", token_axes(keys, "kv"), convert))
    words = [
        syntax.apply("eq", token(ids, syntax.Q, 0, word), token(keys, syntax.KV, len(operands) - 1, word))
        for word in (0, 1)
    ]
    return syntax.spans(syntax.size(0, -1), syntax.apply("and", *words)), tuple(operands)


def mark_bools(operands: Sequence[Tensor]) -> str:
    """torch_xla's scan multiplies its inputs by 1, so a traced graph may get int64 where it was promised bool."""
    return "".join(["b" if operand.dtype == torch.bool else "-" for operand in operands])


def with_bools(operands: Sequence[Tensor], marks: str) -> list[Tensor]:
    return [x.bool() if mark == "b" else x for x, mark in zip(operands, marks, strict=True)]


def prepare(
    operands: tuple[Operand, ...], sizes: Sizes, device: torch.device, *, is_differentiable: bool = False
) -> list[Tensor]:
    """Snapshots of the values on `device`, so that a later change cannot reach the backward.

    A score's operands are differentiable: autograd reaches them through their snapshots. A mask's are not.
    """
    for operand in operands:
        check(operand, sizes, device)
    return [
        _moved(CONVERSIONS[x.conversion](x.tensor if is_differentiable else x.tensor.detach()), x.name, device)
        for x in operands
    ]


def _moved(tensor: Tensor, name: str, device: torch.device) -> Tensor:
    moved = tensor.to(device)
    is_narrowed = tensor.dtype == torch.int64 and moved.dtype != torch.int64  # torchax does that without a word
    if is_narrowed and not torch.equal(tensor, tensor.int().long()):
        raise ValueError(
            f"{name} has values past 32 bits, which the {device.type} device would wrap; call "
            '`jax.config.update("jax_enable_x64", True)` first, or subtract an offset from them.'
        )
    return moved


def check(operand: Operand, sizes: Sizes, device: torch.device) -> None:
    tensor, name = operand.tensor, operand.name
    if tensor.device.type != "cpu" and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the query is on {device}; move it there, or to the CPU.")
    if tensor.dim() != len(operand.axes):
        raise ValueError(f"{name} was reshaped to {list(tensor.shape)} after the mask was built; build it again.")
    if operand.lengths is not None:
        _check_length(name, operand.lengths[1], 1, sizes.kv_len, "keys", "")
        if not operand.shifted:
            _check_length(name, operand.lengths[0], 1, sizes.q_len, "queries", _SHIFT_HINT)
    for axis, size in zip(operand.axes, tensor.shape):  # noqa: B905 - dynamo
        if axis == "batch" and size != 1 and size != sizes.batch:
            raise ValueError(f"{name} has batch size {size} but the query has {sizes.batch}; {_or_one(sizes.batch)}")
        if axis == "heads" and size != 1 and size != sizes.heads:
            raise ValueError(f"{name} has {size} heads but the query has {sizes.heads}; {_or_one(sizes.heads)}")
        if axis == "groups" and size != sizes.heads and (size == 0 or sizes.heads % size):
            raise ValueError(
                f"{name} has {size} heads but the query has {sizes.heads}; pass {sizes.heads}, or a divisor of that, "
                "such as the number of key heads, for heads that share their lists."
            )
        if axis in ("q?", "kv?") and size == 1:
            continue
        if axis == "q" and operand.lengths and size == max(ceil_div(sizes.q_len, operand.block_size[0]), 2):
            continue  # its lengths are checked above, and an exported routing has at least two rows
        if axis in ("kv", "kv?", "both"):
            _check_length(name, size, operand.block_size[1], sizes.kv_len, "keys", "")
        if axis in ("q", "q?", "both") and not operand.shifted:
            hint = _PADDING_HINT if axis == "q?" else _SHIFT_HINT
            _check_length(name, size, operand.block_size[0], sizes.q_len, "queries", hint)


def _or_one(size: int) -> str:
    return "pass 1." if size == 1 else f"pass {size} or 1."


def _check_length(name: str, size: int, block: int, length: int, side: str, hint: str) -> None:
    wanted = ceil_div(length, block)
    if size != wanted:
        made = f"{size} {side}" if block == 1 else f"{size * block} {side} ({size} blocks of {block})"
        remedy = f"{length} {side}" if block == 1 else f"{wanted} blocks"
        raise ValueError(f"{name} covers {made} but the call has {length}; build the mask for {remedy}.{hint}")
