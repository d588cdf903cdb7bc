"""Sequences that lie end to end, and masks and scores that see each one as an example of its own.

No value is read back, and no shape depends on one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_bsattn import masks
from torch_bsattn._mask import syntax
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, extents_of, of_any_length

PAD = "or pad the sequences to one length and hide the rest with `masks.key_padding`."


class Packing(NamedTuple):
    """Each is [tokens]."""

    sequence: Tensor  # int32, the number of the token's sequence
    position: Tensor  # int32, within it
    is_used: Tensor  # there may be gaps between sequences, and room after the last

    def spoilt(self, is_broken: Tensor | None, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, H, Dv] and [H, tokens], with NaN for the broken sequences."""
        if is_broken is None:
            return out, lse
        factor = nan_where(is_broken[self.sequence] & self.is_used)
        return out * factor[:, None, None].to(out.dtype), lse * factor


def nan_where(is_broken: Tensor) -> Tensor:
    """A factor, so that the gradients are NaN too."""
    return torch.ones_like(is_broken, dtype=torch.float32).masked_fill(is_broken, torch.nan)


def packing(starts: Tensor, lengths: Tensor, tokens: int, ends: Tensor | None = None) -> Packing:
    """From int32 [sequences] of each. Positions count from 0, or so that they stop at `ends`."""
    opened = starts.new_zeros(tokens + 1).index_add(0, starts[1:].long().clamp(0, tokens), torch.ones_like(starts[1:]))
    sequence = opened[:tokens].cumsum(0, dtype=torch.int32).int()
    position = torch.arange(tokens, dtype=torch.int32, device=starts.device) - starts[sequence]
    is_used = (position >= 0) & (position < lengths[sequence])
    return Packing(sequence, position if ends is None else position + (ends - lengths)[sequence], is_used)


def same_sequence(queries: Packing, keys: Packing) -> Mask:
    of_queries, of_keys = (
        torch.where(queries.is_used, queries.sequence, -1),
        torch.where(keys.is_used, keys.sequence, -2),
    )
    return masks.documents(of_queries.int(), of_keys.int())


class Positions(NamedTuple):
    """What a user's mask or score sees in the place of the call's own `b`, `q` and `kv`. The tensors are int32."""

    sequences: tuple[Tensor, Tensor]  # of the queries and of the keys, [B, tokens or 1]
    q: Tensor  # positions [1, Lq], or an offset for each example, [B]
    kv: Tensor  # likewise
    surplus: Tensor | None  # how many more queries than keys each query's sequence has, or 0: [B, Lq or 1]
    sequence_count: int
    longest: int | None  # a mask's tensors must cover so many positions; with None, it may have none
    is_aligned: bool = False  # each sequence's queries lie where its keys do

    @staticmethod
    def of_packed(
        queries: Packing, keys: Packing, surplus: Tensor | None, count: int, longest: int | None, is_aligned: bool
    ) -> Positions:
        """`surplus` is by sequence."""
        numbers = queries.sequence[None], keys.sequence[None]
        surplus = None if surplus is None else surplus[queries.sequence][None]
        return Positions(numbers, queries.position[None], keys.position[None], surplus, count, longest, is_aligned)

    def mask(self, mask: Mask | None, rows: Tensor | None = None, starts: tuple[Tensor, ...] = ()) -> Mask | None:
        """It is bounded as under `Mask.shift`. `rows` is the surplus for tensors that have a row for each query.

        `starts` has, for the queries and for the keys, the first key of each one's sequence, or -1.
        """
        if mask is None:
            return None
        if syntax.depends_on_length(mask._source):
            raise ValueError(f"bigbird depends on the length, and the sequences have many; pass another mask, {PAD}")
        operands = tuple([self._fitted(operand, has_own_rows=rows is not None) for operand in mask._operands])
        own = self if rows is None else Positions(self.sequences, self.q, self.kv, rows, self.sequence_count, None)
        return Mask(mask._label, *own._moved(syntax.apply("bounded", mask._source), operands, starts), mask._depth + 1)

    def score(self, source: str, operands: tuple[Operand, ...]) -> tuple[str, tuple[Operand, ...]]:
        return self._moved(syntax.apply("aligned", source) if self.is_aligned else source, operands)

    def _moved(
        self, source: str, operands: tuple[Operand, ...], starts: tuple[Tensor, ...] = ()
    ) -> tuple[str, tuple[Operand, ...]]:
        tables = [*self.sequences, self.q, self.kv, *([] if self.surplus is None else [self.surplus]), *starts]
        moves = [(syntax.B, 0, False), *([] if self.surplus is None else [(syntax.SURPLUS, 4, False)])]
        moves += [(syntax.Q, 2, self.q.dim() == 1), (syntax.KV, 3, self.kv.dim() == 1)]
        source = syntax.numbered_from(len(tables), source)
        source = syntax.moved(syntax.in_documents(source, len(tables) - 2, "scattered") if starts else source, *moves)
        return source, (*[Operand(x, "positions", ("batch", "any")[: x.dim()], "positions") for x in tables], *operands)

    def _fitted(self, operand: Operand, has_own_rows: bool) -> Operand:
        for extent in extents_of(operand, of_keys_only=has_own_rows):
            if self.longest is None:
                raise ValueError(
                    f"{operand.name} is made for one length, and jagged tensors have many; pass a mask of positions "
                    f"alone, such as a window or `masks.from_mask_mod`, {PAD}"
                )
            if statically_known_true(extent < self.longest):  # else the call finds a read past its end
                raise ValueError(
                    f"{operand.name} covers {extent} positions but max_k is {self.longest}; build the mask for the "
                    "positions within the longest sequence, from its first key to its last, or with max_q rows."
                )
        for axis, size in zip(operand.axes, operand.tensor.shape):  # noqa: B905 - dynamo
            if axis == "batch" and size != 1 and size != self.sequence_count:
                raise ValueError(
                    f"{operand.name} has batch size {size} but there are {self.sequence_count} sequences; "
                    f"pass {self.sequence_count} or 1."
                )
        return of_any_length(operand, is_of_any_batch=True)
