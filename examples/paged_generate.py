"""Generates for a batch of ragged prompts from a paged cache, with a small untrained model.

    python examples/paged_generate.py [--new-tokens 16]

Each step takes at most a fixed budget of tokens, so chunks of long prompts share calls with the single tokens of short
ones. At the end, one packed forward without a cache must predict the same tokens.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import torch_bsattn as bsa
from torch_bsattn import masks

VOCABULARY, LAYERS, HEADS, WIDTH, LONGEST = 256, 2, 4, 32, 1024
PAGE, BUDGET = 16, 128
MASK = (masks.sliding_window(left=63) | masks.global_tokens(4)) & masks.causal()

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, query, key, value), each [tokens, heads, width]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        size = HEADS * WIDTH
        self.tokens, self.positions = nn.Embedding(VOCABULARY, size), nn.Embedding(LONGEST, size)
        self.projections = nn.ModuleList(nn.Linear(size, 3 * size) for _ in range(LAYERS))
        self.head = nn.Linear(size, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for layer, project in enumerate(self.projections):
            x = x + 4 * attend(layer, *project(x).unflatten(1, (3, HEADS, WIDTH)).unbind(1)).flatten(1)
        return self.head(x)


class Cache:
    """A sequence gets a page only when it needs one, so the sequences' pages interleave."""

    def __init__(self, sequences: int, pages: int) -> None:
        self.keys, self.values = torch.empty(2, LAYERS, pages, PAGE, HEADS, WIDTH)
        self.table = torch.full((sequences, LONGEST // PAGE), -1)
        self.lengths = torch.zeros(sequences, dtype=torch.long)
        self._free = iter(range(pages))

    def extend(self, counts: Tensor) -> tuple[Tensor, Attend]:
        """Makes room for so many new tokens of each sequence. Gives their positions, and attention for them."""
        owners, positions, offsets = spans(self.lengths, counts)
        for owner, place in zip(owners.tolist(), positions.tolist(), strict=True):
            if place % PAGE == 0:
                self.table[owner, place // PAGE] = next(self._free)
        self.lengths += counts
        slots = self.table[owners, positions // PAGE], positions % PAGE

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.keys[layer], self.values[layer]
            keys[slots], values[slots] = key[: len(owners)], value[: len(owners)]
            paging = {"seqused_k": self.lengths, "block_table": self.table}
            return bsa.varlen_attn(query, keys, values, offsets, None, BUDGET, LONGEST, attn_mask=MASK, **paging)

        return positions, attend


def spans(firsts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For sequences laid end to end: (each token's sequence, its position, the sequences' offsets)."""
    offsets, owners = nn.functional.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners)) - offsets[owners] + firsts[owners], offsets


def generate(model: Model, prompts: Sequence[list[int]], new_tokens: int) -> list[list[int]]:
    texts, ends = [list(prompt) for prompt in prompts], [len(prompt) + new_tokens for prompt in prompts]
    cache = Cache(len(texts), sum(-(-end // PAGE) for end in ends))
    while any(len(text) < end for text, end in zip(texts, ends, strict=True)):
        chunks, room = [], BUDGET
        for text, end, cached in zip(texts, ends, cache.lengths.tolist(), strict=True):
            chunks.append(text[cached:][:room] if len(text) < end else [])
            room -= len(chunks[-1])
        counts = torch.tensor([len(chunk) for chunk in chunks])
        positions, attend = cache.extend(counts)
        spare = (0, (len(texts) if len(positions) <= len(texts) else BUDGET) - len(positions))  # two shapes in all
        tokens = torch.tensor([token for chunk in chunks for token in chunk])
        logits = model(nn.functional.pad(tokens, spare), nn.functional.pad(positions, spare), attend)
        for text, chunk, cached, end in zip(texts, chunks, cache.lengths, counts.cumsum(0), strict=True):
            if chunk and cached == len(text):
                text.append(int(logits[end - 1].argmax()))
    return texts


def predict(model: Model, texts: Sequence[list[int]]) -> Sequence[Tensor]:
    """The token that follows each one, from a single packed call for each layer."""
    counts = torch.tensor([len(text) for text in texts])
    _, positions, offsets = spans(torch.zeros_like(counts), counts)

    def attend(layer: int, *tensors: Tensor) -> Tensor:
        return bsa.varlen_attn(*tensors, offsets, offsets, LONGEST, LONGEST, attn_mask=MASK)

    tokens = torch.tensor([token for text in texts for token in text])
    return model(tokens, positions, attend).argmax(1).split(counts.tolist())


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    lengths = (3, 40, 170, 500)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--new-tokens", type=int, default=16)
    count = parser.parse_args(argv).new_tokens
    if not 1 <= count <= LONGEST - max(lengths):
        parser.error(f"--new-tokens must be from 1 to {LONGEST - max(lengths)}.")
    torch.manual_seed(0)
    model = Model()
    texts = generate(model, [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths], count)
    for text, following in zip(texts, predict(model, texts), strict=True):
        print(f"after {len(text) - count} tokens: {text[-count:]}")
        if following[-count - 1 : -1].tolist() != text[-count:]:
            raise SystemExit("a forward without the cache predicts other tokens")
    print("a forward without the cache predicts the same tokens")


if __name__ == "__main__":
    main()
