"""Trains one attention layer to look facts up far back: with a window, then with top-k routing.

A sequence is 12 passages, each on a topic of its own, and then 4 rounds of questions, each round on one of
those topics. A fact is one token of (topic, subject, answer), and a question is the same with no answer.
The answers are drawn anew for every sequence, so only attention can find them.

Both models see at most three blocks of keys. The window sees the nearest. The router has no parameters and
no loss of its own: as attention learns to match topics, the pooled scores come to pick the right passage.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_bsattn as bsa
from torch_bsattn import masks

BLOCK, PASSAGES, ROUNDS = 64, 12, 4  # a passage, and a round of questions, is one block
TOPICS, SUBJECTS, ANSWERS = 32, 8, 16
ROUTED = 2  # blocks, beside a query's own
WIDTH, BATCH, TEST_BATCHES = 64, 4, 16

Pattern = Callable[[Tensor, Tensor], bsa.Mask]


def window(query: Tensor, key: Tensor) -> bsa.Mask:
    return masks.sliding_window(left=(ROUTED + 1) * BLOCK - 1)


def routing(query: Tensor, key: Tensor) -> bsa.Mask:
    return masks.topk_blocks(query, key, ROUTED, block_size=BLOCK) & masks.causal()


def batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """(tokens [B, L, 3], the answers to the questions [B, ROUNDS * BLOCK])."""
    topics = torch.rand(BATCH, TOPICS, generator=generator).argsort(1)[:, :PASSAGES]
    facts = torch.randint(ANSWERS, (BATCH, PASSAGES, SUBJECTS), generator=generator)
    asked = torch.randint(PASSAGES, (BATCH, ROUNDS), generator=generator)
    passage = torch.cat([torch.arange(PASSAGES).expand(BATCH, -1), asked], 1).repeat_interleave(BLOCK, 1)
    subject = torch.randint(SUBJECTS, passage.shape, generator=generator)
    answer = facts[torch.arange(BATCH)[:, None], passage, subject]
    shown = answer.masked_fill(torch.arange(answer.shape[1]) >= PASSAGES * BLOCK, ANSWERS)
    return torch.stack([topics.gather(1, passage), subject, shown], 2), answer[:, PASSAGES * BLOCK :]


class OneHead(nn.Module):
    def __init__(self, pattern: Pattern) -> None:
        super().__init__()
        self.pattern = pattern
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        return bsa.block_sparse_attention(query, key, value, self.pattern(query, key))[:, 0]


class Reader(nn.Module):
    def __init__(self, make_layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.fields = nn.ModuleList(nn.Embedding(count, WIDTH) for count in (TOPICS, SUBJECTS, ANSWERS + 1))
        self.attention = make_layer()
        self.predict = nn.Linear(WIDTH, ANSWERS)

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of each question's answer, [B, ROUNDS * BLOCK, ANSWERS]."""
        embedded = sum(field(ids) for field, ids in zip(self.fields, tokens.unbind(2), strict=True))
        return self.predict(self.attention(embedded)[:, PASSAGES * BLOCK :])


def accuracy_after_training(
    name: str, make_layer: Callable[[], nn.Module], steps: int, seed: int, device: str = "cpu"
) -> float:
    torch.manual_seed(seed)
    model, generator = Reader(make_layer).to(device), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, capturable=device == "xla")
    start = time.perf_counter()
    for step in range(1, steps + 1):
        tokens, answers = (x.to(device) for x in batch(generator))
        loss = F.cross_entropy(model(tokens).mT, answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if device == "xla":
            importlib.import_module("torch_xla").sync()
        if step % 100 == 0:
            print(f"{name:<8} step {step:>4}  loss {loss.item():.3f}  {time.perf_counter() - start:.0f} s")
    with torch.no_grad():
        tests = [[x.to(device) for x in batch(generator)] for _ in range(TEST_BATCHES)]
        return torch.cat([model(tokens).argmax(2) == answers for tokens, answers in tests]).float().mean().item()


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    layers = {pattern.__name__: functools.partial(OneHead, pattern) for pattern in (window, routing)}
    results = {name: accuracy_after_training(name, layer, args.steps, args.seed) for name, layer in layers.items()}
    print(f"\nRight answers on new sequences (guessing gets {1 / ANSWERS:.1%}):")
    for name, accuracy in results.items():
        print(f"  {name:<8}{accuracy:6.1%}")
    return results


if __name__ == "__main__":
    main()
