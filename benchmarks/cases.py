"""The attention problems of the TPU benchmark, in bf16: seven masks on heads of 128, and the shapes of real models."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

HEAD_DIM = 128
MATMULS = 7  # two forward, five backward
DOCUMENT_LENGTHS = (200, 4000)


@dataclass(frozen=True)
class Case:
    """Scattered blocks, padded examples, or a causal band with optional global tokens or documents."""

    name: str
    length: int
    batch: int = 1
    heads: int = 8
    kv_heads: int = 8
    window: int | None = None  # keys that a query sees, its own included
    global_tokens: int = 0  # these see, and are seen by, every token
    block_size: int | None = None
    density: float = 0.1  # of the blocks
    documents: bool = False
    seed: int = 0
    width: int = HEAD_DIM
    v_width: int | None = None
    blocks_per_head: bool = False
    padded: bool = False  # every query sees its example's real keys, which are a quarter of the length or more
    decodes: bool = False  # only the last token is a query, and there is no backward

    @property
    def q_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, 1 if self.decodes else self.length, self.width

    @property
    def kv_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads, self.length, self.width

    @property
    def v_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads, self.length, self.v_width or self.width

    @cached_property
    def layout(self) -> np.ndarray:
        """bool [heads if each has its own, blocks, blocks]: the diagonal, and random others up to `density`."""
        assert self.block_size is not None
        if self.blocks_per_head:
            heads = (replace(self, blocks_per_head=False, seed=self.seed + head) for head in range(self.heads))
            return np.stack([head.layout for head in heads])
        blocks = self.length // self.block_size
        priority = np.random.RandomState(self.seed).rand(blocks, blocks) - np.eye(blocks)
        return priority <= np.sort(priority, axis=None)[max(round(self.density * blocks**2), blocks) - 1]

    @cached_property
    def real_keys(self) -> np.ndarray:
        """bool [batch, length]."""
        lengths = np.random.RandomState(self.seed).randint(self.length // 4, self.length + 1, (self.batch, 1))
        return np.arange(self.length) < lengths

    @cached_property
    def document_ids(self) -> np.ndarray:
        """int32 [batch, length]: packed documents of uniformly random lengths, the last one cut short."""
        shortest, longest = DOCUMENT_LENGTHS
        count = self.length // shortest + 1
        lengths = np.random.RandomState(self.seed).randint(shortest, longest + 1, (self.batch, count))
        return np.stack([np.repeat(np.arange(count, dtype=np.int32), row)[: self.length] for row in lengths])

    def mask(self, device: Any = "cpu") -> Any:
        """The `torch_bsattn.Mask`, with any tensors on `device`."""
        import torch

        from torch_bsattn import masks

        if self.block_size:
            return masks.from_blocks(torch.from_numpy(self.layout).to(device), self.block_size)
        if self.padded:
            return masks.key_padding(torch.from_numpy(self.real_keys).to(device))
        mask = masks.sliding_window(left=self.window - 1) if self.window else masks.causal()
        if self.global_tokens:
            mask = mask | masks.global_tokens(self.global_tokens)
        if self.documents:
            mask = mask & masks.documents(torch.from_numpy(self.document_ids).to(device))
        return mask.shift(self.length - 1) if self.decodes else mask

    def attends(self, q: Any, kv: Any) -> Any:
        """The mask, documents aside, at broadcastable positions; a band takes JAX arrays too."""
        if self.block_size:
            return self.layout[..., q // self.block_size, kv // self.block_size]
        assert not self.padded
        seen = kv <= q
        if self.window:
            seen = seen & (kv > q - self.window)
        if self.global_tokens:
            seen = seen | (q < self.global_tokens) | (kv < self.global_tokens)
        return seen

    @cached_property
    def pairs(self) -> float:
        """Attended (query, key) pairs of one head, averaged over the batch."""
        if self.block_size:
            return float(self.layout.sum((-2, -1)).mean() * self.block_size**2)
        if self.padded:
            return float(self.real_keys.sum(1).mean() * self.length)
        q = np.arange(self.length)[-self.q_shape[2] :]
        first = np.maximum(q - (self.window or self.length) + 1, 0)[None]
        if self.documents:
            assert not self.global_tokens
            first = np.maximum(first, [np.searchsorted(ids, ids) for ids in self.document_ids])
        keys = q + 1 - first + np.minimum(first, self.global_tokens)
        return float(np.where(q < self.global_tokens, self.length, keys).sum(axis=1).mean())

    def per_head_us(self, seconds: float) -> float:
        return seconds * 1e6 / (self.batch * self.heads)


CASES = {
    case.name: case
    for case in (
        Case("causal_8k", 8192),
        Case("window_32k", 32768, window=1024),
        Case("window_global_16k", 16384, window=1024, global_tokens=128),
        Case("random128_16k", 16384, block_size=128),
        Case("random512_16k", 16384, block_size=512),
        Case("gqa_window_32k", 32768, heads=32, window=1024),
        Case("documents_32k", 32768, batch=4, documents=True),
    )
}
REAL_SHAPES = {
    case.name: case
    for case in (
        Case("llama_1b", 4096, heads=32, width=64),
        Case("gpt_oss", 8192, heads=64, width=64, window=128),
        Case("bert", 512, batch=32, heads=12, kv_heads=12, width=64, padded=True),
        Case("mla", 8192, width=192, v_width=128),
        Case("wide_512", 8192, width=512),
        Case("long_window", 131072, kv_heads=2, window=1024),
        Case("blocks64", 16384, block_size=64, blocks_per_head=True),
        Case("decode", 32768, batch=16, heads=32, decodes=True),
        Case("decode_window", 32768, batch=16, heads=32, window=1024, decodes=True),
    )
}
ALL_CASES = CASES | REAL_SHAPES
