"""The offsets, lengths and pages of a `varlen_attn` call, checked and in one form.

Their values are checked where reading them is free. Elsewhere a sequence with a bad one is marked as broken, and its
rows are NaN; the value is then clamped, so that no read is out of bounds.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from jax_kernels.arrays import ceil_div
from jax_kernels.limits import MAX_LENGTH
from torch_bsattn import _checks
from torch_bsattn._checks import is_readable
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, rows_of
from torch_bsattn._transports.labels import as_int64


class Sequences(NamedTuple):
    """The tensors are int32, on the query's device, and all but `pages` are [N]."""

    q_starts: Tensor
    q_lengths: Tensor
    kv_starts: Tensor  # 0 in a paged cache
    kv_lengths: Tensor
    pages: Tensor | None  # [N, pages of a sequence], with -1 for one that is not in the cache
    max_q: int  # 0 if the host cannot read it
    max_k: int  # likewise
    is_broken: Tensor | None  # bool; None if every value was checked
    is_aligned: bool = False  # the queries and the keys have the very same offsets

    def surplus(self) -> Tensor:
        return (self.q_lengths - self.kv_lengths).clamp(min=0)

    def own_rows(self, mask: Mask | None, sequence: Tensor) -> Tensor | None:
        """For `Positions.mask`, if the mask's tensors have `max_q` rows, one for each new token, as a tree's have."""
        if mask is None:
            return None
        found = [_has_rows(x, self.max_q, self.max_k) for x in mask._operands if rows_of(x) is not None]
        if any(found) and not all(found):
            raise ValueError(
                "one of the mask's tensors has a row for each new token, and another one for each position; give them "
                "all the same rows."
            )
        return (self.q_lengths - self.kv_lengths)[sequence] if any(found) else None


def _has_rows(operand: Operand, max_q: int, max_k: int) -> bool:
    rows = ceil_div(max_q, operand.block_size[0])
    is_short = 0 < rows < ceil_div(max_k, operand.block_size[0])
    return is_short and "both" not in operand.axes and statically_known_true(rows_of(operand) == rows)


def checked(
    query: Tensor,
    key: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int | Tensor,
    max_k: int | Tensor,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
) -> Sequences:
    most_queries, most_keys = _longest("max_q", max_q), _longest("max_k", max_k)
    count = _checks.tensor("cu_seq_q", cu_seq_q, "integer", (1,), "[sequences + 1]").shape[0] - 1
    if count < 1:
        raise ValueError(f"cu_seq_q has {count + 1} offsets; pass one more than the sequences, such as [0, 3, 8].")
    q_starts, q_lengths, of_queries = _spans("cu_seq_q", cu_seq_q, count, "query", query)
    flags = [of_queries]
    _check_longest("max_q", most_queries, q_lengths)
    if block_table is None:
        if cu_seq_k is None:
            raise ValueError("cu_seq_k is None; pass the keys' offsets, or a block_table for a paged cache.")
        kv_starts, room, of_keys = _spans("cu_seq_k", cu_seq_k, count, "key", key)
        flags += [of_keys]
    else:
        if seqused_k is None:
            raise ValueError("block_table is given without seqused_k; pass the number of keys in each sequence.")
        block_table = _integers("block_table", block_table, 2, count, query.device)
        if not key.shape[0] * key.shape[1] * block_table.shape[1]:
            raise ValueError(
                f"key has shape {list(key.shape)} and block_table {list(block_table.shape)}; pass at least one page."
            )
        room = torch.full((count,), block_table.shape[1] * key.shape[1], dtype=torch.int32, device=block_table.device)
        kv_starts = torch.zeros_like(room)
    kv_lengths = room
    if seqused_k is not None:
        kv_lengths, of_lengths = _used(_integers("seqused_k", seqused_k, 1, count, query.device), room)
        flags += [of_lengths]
    _check_longest("max_k", most_keys, kv_lengths)
    pages = None if block_table is None else _pages(block_table, kv_lengths, key).to(query.device)
    q_starts, q_lengths, kv_starts, kv_lengths = [
        x.to(query.device) for x in (q_starts, q_lengths, kv_starts, kv_lengths)
    ]
    unread = [flag.to(query.device) for flag in flags if flag is not None]
    is_broken = torch.stack(unread).any(0) if unread else None
    is_aligned = cu_seq_q is cu_seq_k and seqused_k is None
    return Sequences(
        q_starts, q_lengths, kv_starts, kv_lengths, pages, most_queries or 0, most_keys or 0, is_broken, is_aligned
    )


def _longest(name: str, claimed: int | Tensor) -> int | None:
    """No result depends on it, so one that is not known on the host goes unread."""
    if isinstance(claimed, Tensor):
        _checks.tensor(name, claimed, "integer", (0,), "an int, or a tensor with no axes")
        return _checks.size(name, int(claimed)) if is_readable(claimed) else None
    is_known = not _checks.is_integer(claimed) or not torch.compiler.is_compiling() or has_static_value(claimed)
    return _checks.size(name, claimed) if is_known else None


def _integers(name: str, given: Tensor, rank: int, rows: int, device: torch.device) -> Tensor:
    """As int64."""
    _checks.tensor(name, given, "integer", (rank,), "one axis" if rank == 1 else "[sequences, pages of a sequence]")
    if given.shape[0] != rows:
        raise ValueError(f"{name} has shape {list(given.shape)}; to match cu_seq_q, pass {rows} on its first axis.")
    if given.device.type != "cpu" and given.device != device:
        raise ValueError(f"{name} is on {given.device} but the query is on {device}; move it there, or to the CPU.")
    return as_int64(given)


def _spans(name: str, offsets: Tensor, count: int, owner: str, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """(starts, lengths, which sequences are broken)."""
    offsets, total = _integers(name, offsets, 1, count + 1, tokens.device), tokens.shape[0]
    if is_readable(offsets) and (offsets[0] < 0 or offsets[-1] > total or (offsets[1:] < offsets[:-1]).any()):
        raise ValueError(
            f"{name} runs from {int(offsets[0])} to {int(offsets[-1])}, and {owner} has {total} tokens; pass the "
            f"running total of the lengths, which never falls, from 0 to at most {total}."
        )
    if is_readable(offsets):
        return offsets[:-1].int(), (offsets[1:] - offsets[:-1]).int(), None
    # An offset is sound if it is in range, and in order with all the others that are. The broken sequences share the
    # tokens between the sound offsets round them.
    is_inside, number = (offsets >= 0) & (offsets <= total), torch.arange(count + 1, device=offsets.device)
    highest = offsets.masked_fill(~is_inside, 0).cummax(0).values
    lowest = -(-offsets).masked_fill(~is_inside, -total).flip(0).cummax(0).values.flip(0)
    is_sound = is_inside & (highest == lowest)
    offsets = offsets.masked_fill(~is_sound, 0).masked_fill(~is_sound & (number == count), total).cummax(0).values.int()
    return offsets[:-1], offsets[1:] - offsets[:-1], ~(is_sound[:-1] & is_sound[1:])


def _used(seqused_k: Tensor, room: Tensor) -> tuple[Tensor, Tensor | None]:
    """(lengths, which sequences are broken)."""
    if is_readable(seqused_k, room) and (is_wrong := (seqused_k < 0) | (seqused_k > room)).any():
        number = int(is_wrong.nonzero()[0])
        raise ValueError(
            f"seqused_k is {int(seqused_k[number])} for sequence {number}, which has room for {int(room[number])} "
            "keys; pass from 0 to that many."
        )
    device = room.device if seqused_k.device.type == "cpu" else seqused_k.device
    claimed, room = seqused_k.clamp(-1, 2 * MAX_LENGTH).int().to(device), room.to(device)
    lengths = torch.minimum(claimed.clamp(min=0), room)
    return lengths, None if is_readable(lengths) else lengths != claimed


def _check_longest(name: str, claimed: int | None, lengths: Tensor) -> None:
    if claimed is not None and is_readable(lengths) and claimed < (longest := int(lengths.max())):
        raise ValueError(f"{name} is {claimed} but a sequence has {longest}; pass at least that.")


def _pages(table: Tensor, lengths: Tensor, key: Tensor) -> Tensor:
    count, size = key.shape[:2]
    if is_readable(table, lengths):
        is_used = torch.arange(table.shape[1]) * size < lengths[:, None]
        if (is_wrong := is_used & ((table < -1) | (table >= count))).any():
            number, place = is_wrong.nonzero()[0].tolist()
            raise ValueError(
                f"block_table[{number}, {place}] is {int(table[number, place])}, and the sequence uses that page; "
                f"pass one of the cache's pages, from 0 to {count - 1}, or -1 for one that the mask hides."
            )
    return table.masked_fill((table < 0) | (table >= count), -1).int()
