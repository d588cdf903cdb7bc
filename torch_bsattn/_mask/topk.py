"""Chooses each query block's key blocks from the queries and keys themselves, in torch, on their device."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_kernels import limits
from jax_kernels.arrays import ceil_div
from torch_bsattn import _checks

_LARGE = 1e38


def best_blocks(query: Tensor, key: Tensor, k: int, block_size: int, causal: bool) -> Tensor:
    """int [B, H, q_blocks, 1 + k or fewer]: each block's own number, then its best others, then -1."""
    _check(query, key)
    choose = _as_one_operator if torch.compiler.is_exporting() else _choose
    return choose(query.detach(), key.detach(), k, block_size, causal)


@torch.library.custom_op("torch_bsattn::best_blocks", mutates_args=())
def _as_one_operator(query: Tensor, key: Tensor, k: int, block_size: int, causal: bool) -> Tensor:
    """Traced, the choice would tie an exported program to lengths with the same kind of last block.

    So would an axis that may have size 1, and a lone block is therefore followed by an empty one.
    """
    best = _choose(query, key, k, block_size, causal)
    return F.pad(best, (0, 0, 0, max(0, 2 - best.shape[2])), value=-1)


@_as_one_operator.register_fake
def _(query: Tensor, key: Tensor, k: int, block_size: int, causal: bool) -> Tensor:
    q_blocks, kv_blocks = (ceil_div(x.shape[2], block_size) for x in (query, key))
    shape = (*query.shape[:2], torch.sym_max(q_blocks, 2), 1 + torch.sym_min(k, kv_blocks))
    return query.new_empty(shape, dtype=torch.int64)


def _choose(query: Tensor, key: Tensor, k: int, block_size: int, causal: bool) -> Tensor:
    # A block's first query is the only one that is not in the future of another.
    rows = query[:, :, ::block_size].float() if causal else _block_means(query, block_size)
    columns = _block_means(key, block_size)
    batch, heads, q_blocks, _ = rows.shape
    kv_heads, kv_blocks = columns.shape[1:3]
    limits.check_table("the scores of its blocks", 4 * batch * heads * q_blocks * kv_blocks)

    grouped = rows.reshape(batch, kv_heads, heads // kv_heads * q_blocks, rows.shape[3])
    scores = _products(grouped, columns).reshape(batch, heads, q_blocks, kv_blocks)
    own = torch.arange(q_blocks, device=query.device)[:, None]

    def eligible(block: Tensor) -> Tensor:
        return block < own if causal else block != own

    # Finite, so that no eligible block ties with the others.
    scores = torch.where(scores == scores, scores, -_LARGE).clamp(-_LARGE, _LARGE)
    scores = scores.masked_fill(~eligible(torch.arange(kv_blocks, device=query.device)), -torch.inf)
    best = scores.topk(min(k, kv_blocks), sorted=False).indices
    return torch.cat([own.expand(batch, heads, q_blocks, 1), best.masked_fill(~eligible(best), -1)], 3)


def _block_means(tokens: Tensor, block_size: int) -> Tensor:
    """float32 [B, H, blocks, D]. The last block may be short."""
    whole = tokens.shape[2] // block_size
    blocks = tokens[:, :, : whole * block_size].unflatten(2, (whole, block_size))
    means = blocks.mean(3, dtype=torch.float32)
    if whole * block_size == tokens.shape[2]:
        return means
    return torch.cat([means, tokens[:, :, whole * block_size :].mean(2, True, dtype=torch.float32)], 2)


def _products(rows: Tensor, columns: Tensor) -> Tensor:
    """In float32 under autocast too, where rounding would make ties."""
    if rows.device.type != "meta" and torch.is_autocast_enabled(rows.device.type):
        with torch.autocast(rows.device.type, enabled=False):
            return rows @ columns.mT
    return rows @ columns.mT


def _check(query: Tensor, key: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key)):
        if not _checks.dense_tensor(name, tensor).is_floating_point():
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to float32, bfloat16 or float16.")
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; pass [batch, heads, length, width].")
    if key.device != query.device:
        raise ValueError(f"key is on {key.device} but query is on {query.device}; move them to one device.")
    same = key.shape[0] == query.shape[0] and key.shape[3] == query.shape[3]
    if not same or key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        raise ValueError(
            f"query has shape {list(query.shape)} and key {list(key.shape)}; pass the same batch size and width, "
            "and a number of key heads that divides the query's."
        )
