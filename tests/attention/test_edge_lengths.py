"""A seeded sweep over the lengths at which a loop runs never, once or twice, a row has one tile, or a tile one key.

A compiler sees the counts of a mask without tensors, and may rewrite each such loop in its own way.
"""

import random

import pytest
import torch

from tests.support.reference import check, inputs, positions
from torch_bsattn import masks

pytestmark = [pytest.mark.release_on_gpu, pytest.mark.default_stack]

# A tile has 128 keys. The xla backend takes up to 512 in one step and with no loop, and then 4 tiles or more a step.
Q_LENGTHS = (1, 100, 128, 129, 257)
KV_LENGTHS = (1, 128, 129, 512, 513, 1024, 1153)
EDGES = (0, 1, 128, 129, 256, 257, 512, 513, 1024, 1025)

RULES = {
    "all": lambda i, j: j >= 0,
    "none": lambda i, j: j < 0,
    "causal": lambda i, j: j <= i,
    "own tile": lambda i, j: i // 128 == j // 128,
    "own key": lambda i, j: i == j,
    "two tiles": lambda i, j: j < 129,
    "five tiles": lambda i, j: j < 513,
    "from the fifth tile": lambda i, j: j >= 512,
    "no first row": lambda i, j: j <= i - 128,
}


def drawn(q_len, kv_len, *seed):
    """Inputs whose other sizes, and dtype, follow from the test's parameters."""
    draw = random.Random(repr((q_len, kv_len, *seed))).choice
    batch, heads, kv_heads = draw([(1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 3, 3)])
    dtype = draw([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    return inputs(batch, heads, q_len, kv_len, draw([8, 16]), kv_heads=kv_heads, v_width=draw([8, 24]), dtype=dtype)


def without_tensors():
    """Each rule on two lengths that need a schedule, and every other rule on one that does not."""
    sample = random.Random(0).sample
    for number, rule in enumerate(RULES):
        kv_lengths = sample(KV_LENGTHS[:4], 1) + sample(KV_LENGTHS[4:], 2)
        cases = [("auto", rule, *lengths) for lengths in zip(sample(Q_LENGTHS, 3), kv_lengths, strict=True)]
        yield from cases[number % 2 :]
    yield from (("auto", "causal", 100, 1024), ("auto", "own tile", 1024, 1024))
    for backend in ("pallas_tpu", "pallas_gpu"):
        yield from ((backend, "none", 1, 129), (backend, "no first row", 257, 129))


@pytest.mark.parametrize(("backend", "rule", "q_len", "kv_len"), list(without_tensors()))
def test_masks_without_tensors(backend, rule, q_len, kv_len):
    mask = masks.from_mask_mod(lambda b, h, i, j: RULES[rule](i, j))
    allowed = RULES[rule](*positions(q_len, kv_len)).expand(q_len, kv_len)
    check(drawn(q_len, kv_len, rule), mask, allowed, spoil=True, backend=backend)


@pytest.mark.default_stack
@pytest.mark.parametrize(
    ("backend", "q_len", "kv_len"),
    [
        *(("auto", *lengths) for lengths in zip(Q_LENGTHS[::-1] * 2, KV_LENGTHS, strict=False)),
        ("pallas_tpu", 129, 513),
        ("pallas_gpu", 129, 257),
    ],
)
def test_masks_with_tensors(backend, q_len, kv_len):
    """New values compile nothing, so each shape takes every edge: as padding on either side, and as a shift."""
    tensors, (q, kv) = drawn(q_len, kv_len), positions(q_len, kv_len)
    for edge in (edge for edge in EDGES if edge <= kv_len):
        for valid, offset in ((kv < edge, kv_len), (kv >= kv_len - edge, kv_len), (kv >= 0, edge - q_len)):
            mask = masks.key_padding(valid) & masks.causal().shift(offset)
            check(tensors, mask, valid & (kv <= q + offset), spoil=True, backend=backend)
