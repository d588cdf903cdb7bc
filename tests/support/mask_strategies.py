"""Random mask expressions, each beside a dense version that is built without the library."""

from typing import NamedTuple

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from torch_bsattn import masks


def seeded(examples):
    phases = [Phase.generate]  # each example compiles, so shrinking would take too long
    return settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, phases=phases,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip


class Example(NamedTuple):
    mask: object
    allowed: torch.Tensor  # [B, H, Lq, Lkv]


@st.composite
def examples(draw, sizes, depth=2):
    """A mask for `sizes` = (B, H, Lq, Lkv), shifted as a whole one time in three."""
    batch, _, q_len, kv_len = sizes
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    q, span, offsets = torch.arange(q_len).view(1, 1, -1, 1), q_len, None
    if draw(st.integers(0, 2)) == 0:
        offsets, span = torch.randint(-q_len // 2, kv_len + 1, (batch,), generator=generator), kv_len
        q = q + offsets.view(-1, 1, 1, 1)
    spans = []
    mask, allowed = _expression(draw, depth, _Leaves(draw, generator, sizes, q, span, spans))
    if offsets is not None:
        mask = mask.shift(offsets)
        for length in spans:
            allowed = allowed & (q >= 0) & (q < length)
    return Example(mask, allowed.expand(sizes))


def _expression(draw, depth, leaves):
    op = draw(st.sampled_from(["&", "|", "~", "leaf"] if depth else ["leaf"]))
    if op == "leaf":
        names = ["window", "documents", "blocks", "causal", "global_count", "padding", "global_flags"]
        return getattr(leaves, draw(st.sampled_from(names if leaves.span == leaves.kv_len else names[:-1])))()
    mask, allowed = _expression(draw, depth - 1, leaves)
    if op == "~":
        return ~mask, ~allowed
    other, also = _expression(draw, depth - 1, leaves)
    return (mask & other, allowed & also) if op == "&" else (mask | other, allowed | also)


class _Leaves:
    def __init__(self, draw, generator, sizes, q, span, spans):
        self.draw, self.generator, self.q, self.span, self.spans = draw, generator, q, span, spans
        self.batch, self.heads, _, self.kv_len = sizes
        self.kv = torch.arange(self.kv_len).view(1, 1, 1, -1)
        self.b = torch.arange(self.batch).view(-1, 1, 1, 1)

    def _random(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def _inside(self, length):
        self.spans.append(length)
        return self.q.clamp(0, length - 1)

    def causal(self):
        return masks.causal(), self.kv <= self.q

    def window(self):
        left, right = self.draw(st.integers(0, 300)), self.draw(st.integers(0, 140))
        return masks.sliding_window(left=left, right=right), (self.q - self.kv <= left) & (self.kv - self.q <= right)

    def global_count(self):
        count = self.draw(st.integers(1, 140))
        return masks.global_tokens(count), (self.q < count) | (self.kv < count)

    def global_flags(self):
        flags = self._random(self.batch, self.kv_len) < 0.01
        return masks.global_tokens(flags), flags[self.b, self._inside(self.span)] | flags[self.b, self.kv]

    def padding(self):
        valid = torch.arange(self.kv_len) < self._random(self.batch, 1) * self.kv_len * 1.2
        return masks.key_padding(valid), valid[self.b, self.kv]

    def documents(self):
        labels = torch.tensor([7, -1, 7 + 2**32, -(2**63), 2**63 - 1])
        ids, kv_ids = (labels[(self._random(self.batch, n) < 0.01).cumsum(1) % 5] for n in (self.span, self.kv_len))
        return masks.documents(ids, kv_ids), ids[self.b, self._inside(self.span)] == kv_ids[self.b, self.kv]

    def blocks(self):
        size = self.draw(st.sampled_from([128, 64, 16, 3, 100, 256]))
        layout = self._random(self.heads, -(-self.span // size), -(-self.kv_len // size)) < 0.4
        rows = self._inside(layout.shape[1] * size) // size
        return masks.from_blocks(layout, size), layout[
            torch.arange(self.heads).view(1, -1, 1, 1), rows, self.kv // size
        ]
