"""The packed queries and keys of `varlen_attn`, as one example in which each sequence is a document."""

from __future__ import annotations

import torch
from torch import Tensor

from jax_kernels.records import Results
from torch_bsattn._geometry.call import Arranged, Call
from torch_bsattn._geometry.packing import Positions, packing, same_sequence
from torch_bsattn._geometry.sequences import Sequences
from torch_bsattn._mask.conversions import intersect
from torch_bsattn._mask.mask import Mask


def arrange(
    query: Tensor, key: Tensor, value: Tensor, given: Sequences, mask: Mask | None, enable_gqa: bool
) -> Arranged:
    queries = packing(given.q_starts, given.q_lengths, query.shape[0], ends=given.kv_lengths)
    keys = packing(given.kv_starts, given.kv_lengths, key.shape[0])
    positions = Positions.of_packed(queries, keys, given.surplus(), given.q_starts.shape[0], given.max_k)
    query = torch.where(queries.is_used[:, None, None], query, 0)  # else a NaN in spare room would reach the gradients
    query, key, value = query.transpose(0, 1)[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None]

    def restore(results: Results) -> tuple[Tensor, Tensor]:
        return queries.spoilt(given.is_broken, results.out[0].transpose(0, 1).contiguous(), results.lse[0])

    mask = intersect(same_sequence(queries, keys), positions.mask(mask))
    return Call(query, key, value, mask, enable_gqa, positions=positions), restore
