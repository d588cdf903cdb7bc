"""A small transformer language model on block-sparse attention, and its twin on dense attention."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from corpus import VOCABULARY
from torch import Tensor, nn

import torch_bsattn as bsa
from torch_bsattn import masks

HEAD_WIDTH = 32
GLOBAL_TOKENS = 16  # at the head of each sequence


class LanguageModel(nn.Module):
    """A token sees the last `window` tokens and the global ones, within its own document."""

    def __init__(self, layers: int, heads: int, length: int, window: int, **attention_options: Any) -> None:
        super().__init__()
        width = heads * HEAD_WIDTH
        self.window = window
        mask = (masks.sliding_window(left=window - 1) | masks.global_tokens(GLOBAL_TOKENS)) & masks.causal()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            Block(width, bsa.BlockSparseAttention(mask, **attention_options)) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
        frequencies = 1000 ** -torch.linspace(0, 1, HEAD_WIDTH // 2)
        self.register_buffer("angles", torch.outer(torch.arange(length), frequencies), persistent=False)

    def forward(self, tokens: Tensor, document_ids: Tensor) -> Tensor:
        """From tokens and ids, [B, L], to the logits of each token's successor."""
        same_document = self.document_mask(document_ids)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.angles, same_document)
        return self.head(x)

    def document_mask(self, ids: Tensor) -> Any:
        return masks.documents(ids)


class Block(nn.Module):
    def __init__(self, width: int, attention: nn.Module) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.attention = attention
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor, same_document: Any) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (-1, 3, HEAD_WIDTH)).transpose(1, 2).unbind(3)
        out = self.attention(_rotated(query, angles), _rotated(key, angles), value, same_document)
        x = x + self.mix(out.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary position embedding."""
    left, right = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([left * cos - right * sin, left * sin + right * cos], -1).to(x.dtype)


class DenseTwin(LanguageModel):
    """A copy of `model` that builds the whole L x L mask and uses nothing of torch_bsattn."""

    def __init__(self, model: LanguageModel) -> None:
        heads = model.embedding.embedding_dim // HEAD_WIDTH
        super().__init__(len(model.blocks), heads, len(model.angles), model.window)
        self.load_state_dict(model.state_dict())
        for block in self.blocks:
            block.attention = _DenseAttention()

    def document_mask(self, ids: Tensor) -> Tensor:
        kv = torch.arange(ids.shape[1], device=ids.device)
        q = kv[:, None]
        pattern = (kv <= q) & ((q - kv < self.window) | (kv < GLOBAL_TOKENS) | (q < GLOBAL_TOKENS))
        return pattern & (ids[:, None, :, None] == ids[:, None, None, :])


class _DenseAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, allowed)
