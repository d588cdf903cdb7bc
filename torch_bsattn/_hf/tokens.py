"""Where a call's queries and keys lie in their rows, and which document each belongs to.

Nothing here reads a value from an accelerator, and no shape depends on one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bsattn import masks
from torch_bsattn._mask.mask import Mask
from torch_bsattn._transports.labels import as_int64

_NO_KEY = -1  # an id that matches no query


class Tokens(NamedTuple):
    """A cache may have dropped the start of a row, and may hold unused slots past its end."""

    q: Tensor  # [1, q_len], each query's index in its row
    kv: Tensor  # [1, kv_len]
    whole_rows: bool  # the queries and the keys both start at 0, and are as many
    row_length: int  # as far as the host knows it
    valid: Tensor | None  # bool [B, T], from the start of the row; no token past T is valid

    def relative(self, mask: Mask) -> Mask:
        """A mask that depends only on `q - kv`, as this call sees it."""
        return mask if self.whole_rows else mask.shift(self.q[:, 0] - self.kv[:, 0])

    def last(self, count: int) -> Tokens:
        """With only so many of the queries."""
        return Tokens(self.q[:, -count:], self.kv, False, self.row_length, self.valid)

    def read(self, table: Tensor, at: Tensor) -> Tensor:
        """`table[b, at]`, with the indices clamped."""
        if self.whole_rows and (at is self.q or at is self.kv) and table.shape[1] == at.shape[1]:
            return table  # a TPU gathers one element at a time
        batch = max(table.shape[0], at.shape[0])
        return table.expand(batch, -1).gather(1, as_int64(at).clamp(0, table.shape[1] - 1).expand(batch, -1))

    def is_valid(self, at: Tensor) -> Tensor:
        if self.valid is None:
            return torch.ones_like(at, dtype=torch.bool)
        return self.read(self.valid, at) & (at < self.valid.shape[1])

    def rank(self, at: Tensor) -> Tensor:
        """How many valid tokens come before each of these."""
        if self.valid is None:
            return at
        valid = self.valid.int()
        return self.read(valid.cumsum(1, dtype=torch.int32) - valid, at)


def locate(
    lengths: tuple[int, int],
    offsets: tuple[int | Tensor, int | Tensor],
    valid: Tensor | None,
    device: torch.device,
) -> Tokens:
    """Each pair is (queries, keys); `offsets` says where they start."""
    q_len, kv_len = lengths
    whole_rows = q_len == kv_len and all([isinstance(offset, int) and offset == 0 for offset in offsets])  # noqa: C419

    def indices(length: int, offset: int | Tensor) -> Tensor:
        steps = torch.arange(length, dtype=torch.int32, device=device)[None]
        if whole_rows:
            return steps
        if not isinstance(offset, Tensor):  # as data: torch_xla would compile some scalars into the graph
            offset = torch.full((1,), offset, device="cpu")
        return steps + offset.to(device, torch.int32).reshape(-1, 1)

    return Tokens(
        q=indices(q_len, offsets[0]),
        kv=indices(kv_len, offsets[1]),
        whole_rows=whole_rows,
        row_length=kv_len + (0 if isinstance(offsets[1], Tensor) else offsets[1]),
        valid=None if valid is None else valid.to(device, torch.bool),
    )


def document_starts(tokens: Tokens, position_ids: Tensor | None, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """For the queries and the keys, the rank of their document's first token, which also serves as its id.

    A document opens where `position_ids` falls or is 0, and where `starts`, a bool [B, Lq], says so.
    Cached keys come with no position. Those too far back for the first query's position get -1.
    """
    rank, valid = tokens.rank(tokens.q), tokens.is_valid(tokens.q)
    opens = torch.zeros_like(valid)
    first = torch.zeros_like(rank[:, :1])
    if position_ids is not None:
        position = position_ids.to(rank.device, torch.int32)
        before, has_before = _previous_valid(tokens, position, valid)
        opens = valid & has_before & ((position < before) | (position == 0))
        first = torch.where(valid & ~has_before, rank - position, 0).amax(1, keepdim=True).clamp(min=0)
    if starts is not None:
        opens = opens | starts
    of_queries = torch.maximum(torch.where(opens, rank, 0).cummax(1).values, first)
    if tokens.whole_rows:
        return of_queries, of_queries
    cached = torch.where(tokens.rank(tokens.kv) >= first, first, -1)
    as_query = tokens.kv - tokens.q[:, :1]
    return of_queries, torch.where(as_query < 0, cached, tokens.read(of_queries, as_query))


def same_document(tokens: Tokens, q_start: Tensor, kv_start: Tensor) -> Mask:
    """It also hides the row's padding."""
    kv_ids = torch.where(tokens.is_valid(tokens.kv), kv_start, _NO_KEY)
    return masks.documents(q_start.int(), kv_ids.int())


def holds_positions(position_ids: object, batch: int, q_len: int) -> bool:
    """Multimodal models use the name for coordinates on several axes too."""
    if not isinstance(position_ids, Tensor) or position_ids.dim() != 2 or position_ids.is_floating_point():
        return False
    return position_ids.shape[1] == q_len and position_ids.shape[0] in (1, batch)


def positions_among(sources: list[dict[str, Any]], batch: int, q_len: int) -> Tensor | None:
    """The first `position_ids` of these arguments that holds a position for each query."""
    found = [x["position_ids"] for x in sources if holds_positions(x.get("position_ids"), batch, q_len)]
    return found[0] if found else None


def _previous_valid(tokens: Tokens, position: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """(the position of the last valid query before each one, whether there is any)."""
    index = tokens.q - tokens.q[:, :1]
    if tokens.valid is None:
        return position.roll(1, 1), index > 0
    last = torch.where(valid, index, -1).cummax(1).values
    previous = torch.where(index > 0, last.roll(1, 1), -1)
    return tokens.read(position, previous), previous >= 0


def boundaries(cu_seq_lens: Tensor, batch: int, length: int) -> Tensor:
    """bool [B, L], True where a sequence starts. The lengths add up over the rows, laid end to end."""
    total = batch * length
    flags = torch.zeros(total + 1, dtype=torch.bool, device=cu_seq_lens.device)
    return flags.index_fill(0, as_int64(cu_seq_lens).clamp(0, total), True)[:total].view(batch, length)
