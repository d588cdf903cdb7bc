"""Chooses each query block's key blocks from the queries and keys themselves, in torch, on their device."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_kernels import limits
from jax_kernels.arrays import ceil_div
from torch_bsattn import _checks

_LARGE = 1e38


def best_blocks(
    query: Tensor, key: Tensor, k: int, block_size: tuple[int, int], causal: bool, pool: str, per_group: bool
) -> Tensor:
    """int [B, H or Hkv, q_blocks, 1 + k or fewer]: the number of each block's own keys, then its best others, or -1."""
    _check(query, key)
    if block_size[0] not in (1, block_size[1]):
        raise ValueError(f"block_size is {block_size}; pass one size for both sides, or (1, n) to route each token.")
    if not isinstance(pool, str) or pool not in ("mean", "max"):
        raise ValueError(f'pool is {pool!r}; pass "mean" or "max".')
    choose = _as_one_operator if torch.compiler.is_exporting() else _choose
    return choose(query.detach(), key.detach(), k, block_size[1], causal, block_size[0] == 1, pool, per_group)


@torch.library.custom_op("torch_bsattn::best_blocks", mutates_args=())
def _as_one_operator(
    query: Tensor, key: Tensor, k: int, block_size: int, causal: bool,
    per_token: bool = False, pool: str = "mean", per_group: bool = False,
) -> Tensor:  # fmt: skip
    """Traced, the choice would tie an exported program to lengths with the same kind of last block.

    So would an axis that may have size 1, and a lone block is therefore followed by an empty one.
    """
    best = _choose(query, key, k, block_size, causal, per_token, pool, per_group)
    return F.pad(best, (0, 0, 0, max(0, 2 - best.shape[2])), value=-1)


@_as_one_operator.register_fake
def _(
    query: Tensor, key: Tensor, k: int, block_size: int, causal: bool,
    per_token: bool = False, pool: str = "mean", per_group: bool = False,
) -> Tensor:  # fmt: skip
    q_blocks, kv_blocks = ceil_div(query.shape[2], 1 if per_token else block_size), ceil_div(key.shape[2], block_size)
    heads = (key if per_group else query).shape[1]
    shape = (query.shape[0], heads, torch.sym_max(q_blocks, 2), 1 + torch.sym_min(k, kv_blocks))
    return query.new_empty(shape, dtype=torch.int64)


def _choose(
    query: Tensor, key: Tensor, k: int, block_size: int, causal: bool, per_token: bool, pool: str, per_group: bool
) -> Tensor:
    # A block's first query is the only one that is not in the future of another.
    rows = query if per_token else query[:, :, ::block_size] if causal else _block_means(query, block_size)
    rows = rows.unflatten(1, (key.shape[1], -1))
    if per_group and pool == "mean":  # the same sum, before the products
        rows = rows.sum(2, keepdim=True, dtype=torch.float32)
    columns = _block_means(key, block_size) if pool == "mean" else key.float()
    count, kv_blocks = rows.shape[3], ceil_div(key.shape[2], block_size)

    def choose_for(first: int, last: int) -> Tensor:
        band = rows[:, :, :, first:last].float()
        scores = _products(band.flatten(2, 3), columns).unflatten(2, band.shape[2:4])
        if pool == "max":
            scores = _block_maxima(scores, block_size)
        own = torch.arange(first, last, device=query.device)
        if per_token:
            own = torch.arange(ceil_div(count, block_size), device=query.device)[:, None]
            own = own.expand(-1, min(block_size, count)).flatten()[first:last]  # torch_xla's `//` rounds
        return _best(scores.sum(2) if per_group else scores.flatten(1, 2), own[:, None], min(k, kv_blocks), causal)

    row_bytes = 4 * rows.shape[0] * rows.shape[1] * rows.shape[2] * columns.shape[2]
    if count * row_bytes <= limits.BAND_BYTES:
        return choose_for(0, count)
    band = max(limits.BAND_BYTES // row_bytes, 1)
    return torch.cat([choose_for(first, min(first + band, count)) for first in range(0, count, band)], 2)


def _best(scores: Tensor, own: Tensor, k: int, causal: bool) -> Tensor:
    def eligible(block: Tensor) -> Tensor:
        return block < own if causal else block != own

    # Finite, so that no eligible block ties with the others.
    scores = torch.where(scores == scores, scores, -_LARGE).clamp(-_LARGE, _LARGE)
    scores = scores.masked_fill(~eligible(torch.arange(scores.shape[3], device=scores.device)), -torch.inf)
    best = scores.topk(k, sorted=False).indices
    return torch.cat([own.expand(*scores.shape[:3], 1), best.masked_fill(~eligible(best), -1)], 3)


def _block_maxima(scores: Tensor, block_size: int) -> Tensor:
    """Along the last axis."""
    size = min(block_size, max(scores.shape[-1], 1))
    if missing := -scores.shape[-1] % size:
        scores = F.pad(scores, (0, missing), value=-torch.inf)
    return scores.unflatten(-1, (scores.shape[-1] // size, size)).amax(-1)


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
