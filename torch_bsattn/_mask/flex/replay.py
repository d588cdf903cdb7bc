"""Fills a translation's tables by making the graph's own calls, on the attention's device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from jax_kernels import limits
from jax_kernels.arrays import ceil_div
from jax_kernels.expr import integers
from torch_bsattn._mask.flex.graph import Graph, example
from torch_bsattn._mask.flex.script import POSITIONS, ROW
from torch_bsattn._mask.flex.translate import WORD, Table, varies_with
from torch_bsattn._mask.operands import Sizes
from torch_bsattn._mask.syntax import Move

# Elements at a time. A lazy graph fuses each chunk, and grows with their number.
CHUNK = {"cpu": 1 << 22}
_LAZY_CHUNK = 1 << 27
_LARGEST = 2**31 - 1


def _float32_limbs(values: Tensor) -> Tensor:
    limbs = []
    for _ in range(3):
        limbs.append(values.float())
        # The `where` also keeps a compiler from dropping the two casts as a round trip.
        is_finite = limbs[-1].abs() < torch.inf
        values = torch.where(is_finite, values, 0) - torch.where(is_finite, limbs[-1], 0).to(values.dtype)
    return torch.stack(limbs)


class Replay(NamedTuple):
    graph: Graph
    operands: Sequence[Tensor]  # all of the call's
    first: int  # the function's own first one
    moves: Sequence[Move]
    sizes: Sizes
    device: torch.device

    def table(self, table: Table) -> Tensor:
        """In a dtype that a transport carries."""
        if table.kind == "bits":
            return self._bits(table.node)
        values, dtype = self.values(table), example(table.node).dtype
        if table.is_narrow:
            return values.contiguous() if dtype.is_floating_point else values.clamp(-_LARGEST, _LARGEST).int()
        if dtype == torch.int64:  # on the xla device, `>>` rounds towards zero
            return torch.stack([limb.int() for limb in integers.split(values.long(), torch.bitwise_right_shift)])
        if dtype == torch.float64:
            return _float32_limbs(values)
        return values if dtype == torch.bool else values.to(torch.float32 if dtype.is_floating_point else torch.int32)

    def values(self, table: Table) -> Tensor:
        """In the node's own dtype."""
        values = self._at(table.node, 0, self.sizes.q_len) if table.kind == "tokens" else self._run(table.node)
        return values if values.dim() else values.reshape(1)

    def _run(self, node: fx.Node, *positions: Tensor) -> Tensor:
        captured = {f"t{number}": x for number, x in enumerate(self.operands[self.first :])}
        return self.graph.run(node, {**captured, **dict(zip((*POSITIONS, ROW), positions, strict=False))}, self.device)

    def _at(self, node: fx.Node, first: int, last: int) -> Tensor:
        """For the queries `first:last`: [B or 1, H or 1, queries or 1, kv_len or 1, *the value's own axes]."""
        spans = {
            "b": (0, self.sizes.batch),
            "h": (0, self.sizes.heads),
            "q": (first, last),
            "kv": (0, self.sizes.kv_len),
        }
        reads = varies_with(self.graph.reads[node], any(move.side == "b" for move in self.moves))
        at = {
            name: torch.arange(*(span if name in reads else (0, 1)), device=self.device) for name, span in spans.items()
        }
        b, owner = at["b"][:, None], "q" if "q" in reads else "kv"  # [B or 1, 1 or the tokens of that side]
        sequences: dict[str, Tensor] = {}  # of each side's tokens
        surplus, moved = b.new_zeros(1, 1), set()

        def of_tokens(table: Tensor, side: str) -> Tensor:
            return table if table.shape[1] == 1 else table[:, slice(*spans[side])]

        for side, operand, is_relative in self.moves:
            table = self.operands[operand].long()
            if side == "b":
                sequences = {x: of_tokens(self.operands[operand + n].long(), x) for n, x in enumerate(("q", "kv"))}
                b = sequences[owner] if "b" in reads else b
            elif side == "surplus":
                surplus = of_tokens(table, "q") if "q" in reads else surplus
            elif side in reads:
                is_shared = not sequences or table.shape[:1] <= (1,)
                if table.dim() < 2:  # a value for each example
                    table = table.reshape(-1, 1) if is_shared else table[sequences[side]]
                elif side in moved:
                    examples = torch.arange(len(table), device=self.device)[:, None] if is_shared else sequences[side]
                    table = table[
                        examples, (at[side] + surplus if side == "q" else at[side]).clamp(0, table.shape[1] - 1)
                    ]
                else:
                    table = of_tokens(table, side)
                at[side] = (at[side] + table if is_relative else table).clamp(-limits.MAX_POSITION, limits.MAX_POSITION)
                surplus = b.new_zeros(1, 1) if side == "q" and not is_relative else surplus
                moved.add(side)
        q, kv = (at[side].reshape(-1, at[side].shape[-1]) for side in ("q", "kv"))
        row = q + surplus
        batch = max(len(b), len(row), len(kv))

        def mapped(*positions: Tensor) -> Tensor:
            return self._run(node, *positions)

        along = {side: 0 if side == owner and b.shape[1] > 1 else None for side in ("q", "kv")}
        of_keys, of_queries = (along["kv"], None, None, 0, None), (along["q"], None, 0, None, 0)
        for axes in (of_keys, of_queries, (None, 0, None, None, None), (0, None, 0, 0, 0)):
            mapped = torch.vmap(mapped, axes)
        return mapped(b.expand(batch, -1).squeeze(1), at["h"], *(x.expand(batch, -1) for x in (q, kv, row)))

    def _bits(self, node: fx.Node) -> Tensor:
        """int32 [B or 1, H or 1, q_len, words]: key `kv` is bit `kv % 32` of word `kv // 32`."""
        (batch, heads, q_len, kv_len), reads = self.sizes, self.graph.reads
        by_example = "b" in reads[node] or any(self.operands[move.operand].shape[:1] > (1,) for move in self.moves)
        groups = (batch if by_example else 1) * (heads if "h" in reads[node] else 1)
        words = ceil_div(kv_len, WORD)
        limits.check_table(
            "a bit for each pair of tokens, since a part of its mask_mod cannot run in the kernels",
            4 * groups * q_len * words,
        )
        pairwise = (example(used) for used in self.graph.needed(node) if {"q", "kv"} <= reads[used])
        widest = max(like.numel() for like in pairwise if isinstance(like, Tensor))
        rows = max(1, CHUNK.get(self.device.type, _LAZY_CHUNK) // (groups * kv_len * max(widest, 1)))
        places = torch.arange(WORD, dtype=torch.int32, device=self.device)
        weights = torch.bitwise_left_shift(torch.ones_like(places), places)

        def packed(first: int) -> Tensor:
            pairs = self._at(node, first, min(first + rows, q_len)).flatten(3).to(torch.int32)
            pairs = F.pad(pairs, (0, -kv_len % WORD)).unflatten(3, (words, WORD))
            return (pairs * weights).sum(-1, dtype=torch.int32).int()  # torchax ignores the dtype

        return torch.cat([packed(first) for first in range(0, q_len, rows)], 2)
