"""A call for each family of TPU kernels, beside the same in plain PyTorch. docs/kernels.md lists the families."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bsattn import masks
from torch_bsattn._calls.matmul import block_sparse_matmul
from torch_bsattn._calls.sdpa import block_sparse_attention
from torch_bsattn._calls.varlen import varlen_attn

Attend = Callable[..., Tensor]
_LENGTH, _DROPOUT = 300, 0.2


class Trial(NamedTuple):
    leaves: dict[str, Tensor]  # on the CPU, in float32. Each gets a gradient.
    out_shape: Sequence[int]
    ours: Attend  # of the leaves, on the device
    dense: Callable[[Tensor], Attend]  # the same on any device, once it has seen our output, flattened


class Family(NamedTuple):
    calls: str  # that need these kernels
    build: Callable[[str], Trial]  # from the device
    dtype: torch.dtype = torch.bfloat16

    @property
    def way_round(self) -> str:
        return f'Pass backend="xla" to {self.calls}. It gives the same results without these kernels, more slowly.'


def _random(**shapes: Sequence[int]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def _weights(scores: Callable[[Tensor], Tensor], query: Tensor, key: Tensor) -> Tensor:
    return scores(query @ key.mT / math.sqrt(query.shape[3])).softmax(-1)


def attention(
    mask: Any = None,
    allowed: Tensor | None = None,
    score_mod: Attend | None = None,
    shapes: Sequence[Sequence[int]] = ((2, 2, _LENGTH, 64), (2, 1, _LENGTH, 64), (2, 1, _LENGTH, 64)),
    **tables: Sequence[int],
) -> Trial:
    """`allowed` is the mask, built without the library. `score_mod` takes the tables after its usual arguments."""

    def ours(query: Tensor, key: Tensor, value: Tensor, *given: Tensor) -> Tensor:
        modify = score_mod and (lambda score, b, h, q, kv: score_mod(score, b, h, q, kv, *given))
        return block_sparse_attention(query, key, value, mask, enable_gqa=True, score_mod=modify)

    def dense(query: Tensor, key: Tensor, value: Tensor, *given: Tensor) -> Tensor:
        def modified(scores: Tensor) -> Tensor:
            if score_mod:
                axes = (torch.arange(size, device=scores.device) for size in scores.shape)
                scores = score_mod(scores, *torch.meshgrid(*axes, indexing="ij"), *given).to(scores.dtype)
            return scores if allowed is None else scores.masked_fill(~allowed.to(scores.device), -torch.inf)

        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return _weights(modified, query, key) @ value

    leaves = _random(query=shapes[0], key=shapes[1], value=shapes[2], **tables)
    return Trial(leaves, (*shapes[0][:3], shapes[2][3]), ours, lambda _: dense)


def _positions() -> tuple[Tensor, Tensor]:
    return torch.arange(_LENGTH)[:, None], torch.arange(_LENGTH)


def _window(device: str) -> Trial:
    q, kv = _positions()
    return attention(masks.sliding_window(left=150), (kv <= q) & (kv >= q - 150))


def _documents(device: str) -> Trial:
    q, kv = _positions()
    valid = kv % 7 > 0
    mask = masks.documents((kv // 110).to(device)) & masks.key_padding(valid.to(device))
    return attention(mask, (q // 110 == kv // 110) & valid)


def _blocks(device: str) -> Trial:
    q, kv = _positions()
    layout = _random(layout=(7, 7))["layout"].fill_diagonal_(1) > 0
    return attention(masks.from_blocks(layout.to(device), 48), layout[q // 48, kv // 48])


def _dense_mask(device: str) -> Trial:
    allowed = _random(pairs=(_LENGTH, _LENGTH))["pairs"] > 0
    return attention(allowed.to(device), allowed)


def _mask_function(device: str) -> Trial:
    def dilated(b: Any, h: Any, q: Tensor, kv: Tensor) -> Tensor:
        return ((q - kv) % 3 == 0) | (q // 20 == kv // 20)

    return attention(masks.from_mask_mod(dilated), dilated(0, 0, *_positions()))


def _score_function(device: str) -> Trial:
    return attention(score_mod=lambda x, b, h, q, kv: 4 * (x / 4).tanh() + x.erf() + x.sin() - (q - kv).abs() / 64)


def _dropout(device: str) -> Trial:
    """The values are an identity matrix, so our output shows which weights were dropped."""
    leaves = _random(query=(2, 2, 128, 128), key=(2, 2, 128, 128), sinks=(2,))

    def ours(query: Tensor, key: Tensor, sinks: Tensor) -> Tensor:
        value = torch.eye(128).repeat(2, 2, 1, 1).to(key)
        return block_sparse_attention(query, key, value, dropout_p=_DROPOUT, sinks=sinks)

    def dense(output: Tensor) -> Attend:
        kept = output.view(2, 2, 128, 128) != 0
        kept |= abs(kept.double().mean() - (1 - _DROPOUT)) > 0.02  # then nothing explains its zeros

        def attend(query: Tensor, key: Tensor, sinks: Tensor) -> Tensor:
            weights = _weights(lambda x: torch.cat([x, sinks.view(2, 1, 1).expand(2, 2, 128, 1)], 3), query, key)
            return weights[..., :-1] * kept.to(weights) / (1 - _DROPOUT)

        return attend

    return Trial(leaves, (2, 2, 128, 128), ours, dense)


def _long_keys(device: str) -> Trial:
    return attention(shapes=[(1, 1, length, 64) for length in (128, 66_000, 66_000)])  # past any chip's chunk


def _chosen(device: str, heads: int, queries: int, keys: int, block: int) -> Trial:
    """In shapes at which every chip walks the lists."""
    lists = torch.randint(keys // block, (queries, max(128 // block, 2)), generator=torch.Generator().manual_seed(0))
    allowed = (lists[..., None] == torch.arange(keys) // block).any(1)
    shapes = [(1, heads, queries, 128), (1, 1, keys, 128), (1, 1, keys, 128)]
    return attention(masks.from_block_indices(lists.to(device), (1, block)), allowed, shapes=shapes)


def _decoding(device: str) -> Trial:
    kv, shapes = torch.arange(1000), [(2, 8, 2, 64), (2, 2, 1000, 64), (2, 2, 1000, 64)]
    distance = torch.tensor([[998], [999]]) - kv
    return attention(masks.sliding_window(left=400).shift(998), (distance >= 0) & (distance <= 400), shapes=shapes)


def _paged(device: str) -> Trial:
    """It has no gradient of its own, so the output's is that of plain attention."""
    table, ends = torch.arange(12).view(2, 6).flip(1).to(device), torch.arange(3).to(device)

    def dense(query: Tensor, *pools: Tensor) -> Tensor:
        key, value = (x.view(2, 6, 16, 2, 128).flip(1).flatten(1, 2)[:, :90].transpose(1, 2) for x in pools)
        return (_weights(lambda x: x, query[:, :, None], key) @ value)[:, :, 0]

    def ours(*leaves: Tensor) -> Tensor:
        options: Any = {"seqused_k": torch.full_like(ends[1:], 90), "block_table": table}
        query, key, value = (x.detach() for x in leaves)
        carrier = dense(*leaves)
        return varlen_attn(query, key, value, ends, None, 1, 90, **options) + (carrier - carrier.detach())

    leaves = _random(query=(2, 2, 128), key=(12, 16, 2, 128), value=(12, 16, 2, 128))
    return Trial(leaves, (2, 2, 128), ours, lambda _: dense)


def _wide_heads(device: str) -> Trial:
    return attention(shapes=[(2, 2, 200, 576), (1, 1, 200, 576), (1, 1, 200, 512)])


def _by_token(device: str) -> Trial:
    tables: Any = {"gates": (2, _LENGTH), "offsets": (2, _LENGTH)}
    return attention(None, None, lambda x, b, h, q, kv, gates, offsets: x * gates[b, q] + offsets[h, kv], **tables)


def _by_distance(device: str) -> Trial:
    return attention(score_mod=lambda x, b, h, q, kv, table: x + table[h, q - kv + _LENGTH], table=(2, 2 * _LENGTH))


def _by_pair(device: str) -> Trial:
    return attention(score_mod=lambda x, b, h, q, kv, table: x + table[q, kv], table=(_LENGTH, _LENGTH))


def _matmul(device: str) -> Trial:
    """Its backward is a sampled matmul and another sparse one."""
    rows, cols = torch.tensor([2, 0, 1]).to(device), torch.tensor([0, 1, 2]).to(device)

    def dense(blocks: Tensor, right: Tensor) -> Tensor:
        return (blocks @ right.view(3, 48, -1)).roll(-1, 0).flatten(0, 1)

    def ours(blocks: Tensor, right: Tensor) -> Tensor:
        return block_sparse_matmul(blocks, rows, cols, right, num_rows=3 * 128)

    return Trial(_random(blocks=(3, 128, 48), dense=(3 * 48, 200)), (3 * 128, 200), ours, lambda _: dense)


FAMILIES = {
    "positions": Family("every call of attention", _window),
    "documents": Family("calls with documents, padding or packed sequences", _documents),
    "blocks": Family("calls with masks.from_blocks or masks.topk_blocks", _blocks),
    "dense masks": Family("calls whose mask is a boolean tensor, or has blocks of under 16 tokens", _dense_mask),
    "mask functions": Family("calls with a mask function", _mask_function),
    "score functions": Family("calls with score_mod or softcap", _score_function, torch.float32),
    "dropout and sink logits": Family("calls with dropout_p or sinks", _dropout),
    "long keys": Family("calls with more keys than the chip's VMEM holds", _long_keys, torch.float32),
    "decoding": Family("calls with up to 32 queries on 512 keys or more", _decoding),
    "paged caches": Family("calls of varlen_attn with block_table or num_splits=1", _paged),
    "chosen blocks": Family(
        "calls with blocks for each token, or of under 128 tokens", lambda x: _chosen(x, 16, 128, 8192, 64)
    ),
    "chosen keys": Family("calls with single keys for each token", lambda x: _chosen(x, 64, 40, 8192, 1)),
    "wide heads": Family("calls with heads wider than 256, or with keys that a batch shares", _wide_heads),
    "biases by token": Family("calls whose score_mod learns a value for each head or token", _by_token, torch.float32),
    "biases by distance": Family("calls whose score_mod reads a table by distance", _by_distance, torch.float32),
    "biases by pair": Family("calls with a float mask, or whose score_mod reads a table by pair", _by_pair),
    "matmuls": Family("block_sparse_matmul and sampled_block_matmul", _matmul),
}
