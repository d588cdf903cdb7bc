"""The packed queries and keys of `varlen_attn`, as one example in which each sequence is a document."""

from __future__ import annotations

import torch
from torch import Tensor

from jax_kernels.arrays import ceil_div
from jax_kernels.plan.planner import TILE
from jax_kernels.records import Results
from torch_bsattn._geometry.call import Arranged, Call
from torch_bsattn._geometry.packing import Positions, packing, same_sequence
from torch_bsattn._geometry.paged import TILE_BITS
from torch_bsattn._geometry.sequences import Sequences
from torch_bsattn._mask import syntax
from torch_bsattn._mask.conversions import intersect
from torch_bsattn._mask.mask import Mask


def arrange(
    query: Tensor, key: Tensor, value: Tensor, given: Sequences, mask: Mask | None, enable_gqa: bool
) -> Arranged:
    queries = packing(given.q_starts, given.q_lengths, query.shape[0], ends=given.kv_lengths)
    keys = packing(given.kv_starts, given.kv_lengths, key.shape[0])
    positions = Positions.of_packed(
        queries, keys, given.surplus(), given.q_starts.shape[0], given.max_k, given.is_aligned
    )
    query = torch.where(queries.is_used[:, None, None], query, 0)  # else a NaN in spare room would reach the gradients
    query, key, value = query.transpose(0, 1)[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None]

    def restore(results: Results) -> tuple[Tensor, Tensor]:
        return queries.spoilt(given.is_broken, results.out[0].transpose(0, 1).contiguous(), results.lse[0])

    starts: tuple[Tensor, ...] = ()
    if mask is not None and syntax.counts_key_blocks(mask._source):
        of_keys = torch.where(keys.is_used, given.kv_starts[keys.sequence], -1)
        starts = given.kv_starts[queries.sequence][None], of_keys[None]
    mask = positions.mask(mask, given.own_rows(mask, queries.sequence[None]), starts)
    mask = intersect(same_sequence(queries, keys), mask)
    return Call(query, key, value, mask, enable_gqa, positions=positions), restore


def as_pages(key: Tensor, value: Tensor, given: Sequences) -> tuple[Tensor, Tensor, Sequences]:
    """A copy of the keys and the values as a paged cache, in which each sequence starts on a tile."""
    tokens, count, device = key.shape[0], given.kv_starts.shape[0], key.device
    page_counts = torch.bitwise_right_shift(given.kv_lengths.long() + (TILE - 1), TILE_BITS).int()
    firsts, total = page_counts.cumsum(0, dtype=torch.int32).int() - page_counts, (tokens + count * (TILE - 1)) // TILE
    pages = packing(firsts, page_counts, total)
    rows = (given.kv_starts[pages.sequence] + pages.position * TILE)[:, None] + torch.arange(TILE, device=device)
    longest = 1 << (given.max_k - 1).bit_length() if given.max_k else tokens  # a few shapes serve every max_k
    table = firsts[:, None] + torch.arange(ceil_div(longest, TILE), dtype=torch.int32, device=device)
    is_broken = given.kv_lengths > table.shape[1] * TILE
    is_broken = is_broken if given.is_broken is None else is_broken | given.is_broken
    paged = Sequences(*given[:4], table.clamp(max=total - 1), given.max_q, given.max_k, is_broken)
    return key[rows.clamp(0, tokens - 1)], value[rows.clamp(0, tokens - 1)], paged
