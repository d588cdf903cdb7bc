"""Serves a pretrained model from a paged cache, under a window with global tokens, and prints its tokens a second.

    python examples/paged_generate.py [--model HuggingFaceTB/SmolLM2-135M] [--new-tokens 32]

Each step takes at most a fixed budget of tokens, so chunks of long prompts share calls with the single tokens of short
ones. Pages that fall behind the window are freed. At the end, a forward without a cache must predict the same tokens.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import torch_bsattn as bsa
from torch_bsattn import masks

PAGE, BUDGET, WINDOW, GLOBAL_TOKENS = 16, 128, 256, 4
MASK = (masks.sliding_window(left=WINDOW - 1) | masks.global_tokens(GLOBAL_TOKENS)) & masks.causal()
PROMPTS = ["The capital of France is", "def fibonacci(n):", topics["lambda"][:500], topics["with"][:1800]]


class Cache:
    """A sequence gets a page only when it needs one, so the sequences' pages interleave."""

    def __init__(self, sequences: int, longest: int) -> None:
        self.longest, self.lengths = longest, torch.zeros(sequences, dtype=torch.long)
        self.table = torch.full((sequences, -(-longest // PAGE)), -1)
        self._free = list(range(self.table.numel()))
        self._pools: dict[int, Tensor] = {}  # of each layer: [keys or values, pages, page size, heads, width]

    def begin_step(self, counts: Tensor) -> Tensor:
        """Makes room for so many new tokens of each sequence, and gives their positions."""
        for row, length in zip(self.table, self.lengths.tolist(), strict=True):
            behind = row[1 : max((length - WINDOW) // PAGE, 1)]  # the first page holds the global tokens
            self._free += behind[behind >= 0].tolist()
            behind.fill_(-1)
        self._offsets, owners = F.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts)
        positions = torch.arange(len(owners)) - self._offsets[owners] + self.lengths[owners]
        for owner, place in zip(owners.tolist(), positions.tolist(), strict=True):
            if place % PAGE == 0:
                self.table[owner, place // PAGE] = self._free.pop()
        self.lengths += counts
        self._slots = self.table[owners, positions // PAGE], positions % PAGE
        return positions

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
        """As transformers calls it, on [1, heads, tokens, width]."""
        if layer.layer_idx not in self._pools:
            self._pools[layer.layer_idx] = key.new_empty(2, self.table.numel(), PAGE, key.shape[1], key.shape[3])
        keys, values = self._pools[layer.layer_idx]
        keys[self._slots], values[self._slots] = (x[0].transpose(0, 1)[: len(self._slots[0])] for x in (key, value))
        out = bsa.varlen_attn(
            query[0].transpose(0, 1), keys, values, cu_seq_q=self._offsets, cu_seq_k=None, max_q=BUDGET,
            max_k=self.longest, seqused_k=self.lengths, block_table=self.table, attn_mask=MASK,
            scale=options.get("scaling"), enable_gqa=True,
        )  # fmt: skip
        return out[None], None


def generate(model: Any, prompts: Sequence[list[int]], new_tokens: int) -> list[list[int]]:
    texts, ends = [list(prompt) for prompt in prompts], [len(prompt) + new_tokens for prompt in prompts]
    cache = Cache(len(texts), max(ends))
    AttentionInterface.register("own_cache", cache.attend)
    model.set_attn_implementation("own_cache")
    while any(len(text) < end for text, end in zip(texts, ends, strict=True)):
        chunks, room = [], BUDGET
        for text, end, cached in zip(texts, ends, cache.lengths.tolist(), strict=True):
            chunks.append(text[cached:][:room] if len(text) < end else [])
            room -= len(chunks[-1])
        counts = torch.tensor([len(chunk) for chunk in chunks])
        positions, tokens = cache.begin_step(counts), torch.tensor([token for chunk in chunks for token in chunk])
        spare = (0, (len(texts) if len(tokens) <= len(texts) else BUDGET) - len(tokens))  # two shapes in all
        inputs = {"input_ids": F.pad(tokens, spare)[None], "position_ids": F.pad(positions, spare)[None]}
        logits = model(**inputs, use_cache=False, logits_to_keep=counts.cumsum(0) - 1).logits[0]
        for text, chunk, cached, scores in zip(texts, chunks, cache.lengths, logits, strict=True):
            if chunk and cached == len(text):
                text.append(int(scores.argmax()))
    return texts


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one whose layers attend causally")
    parser.add_argument("--new-tokens", type=int, default=32)
    options = parser.parse_args(argv)
    if (count := options.new_tokens) < 1:
        parser.error("--new-tokens must be 1 or more.")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompts, start = tokenizer(PROMPTS).input_ids, time.perf_counter()
    texts = generate(model, prompts, count)
    seconds = time.perf_counter() - start

    bsa.hf.register(MASK)
    model.set_attn_implementation("bsattn")
    for text in texts:
        print(f"after {len(text) - count} tokens: {tokenizer.decode(text[-count:])!r}")
        if model(torch.tensor([text[:-1]]), logits_to_keep=count).logits[0].argmax(1).tolist() != text[-count:]:
            raise SystemExit("a forward without the cache predicts other tokens")
    print("a forward without the cache predicts the same tokens")
    print(f"{count * len(texts) / seconds:.1f} new tokens a second, with the prompts' time and the first compiles")


if __name__ == "__main__":
    main()
