"""A text gives the same logits alone, packed, padded and cached, under drawn patterns."""

import itertools
import operator
import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torch_bsattn as bsa
from tests.support.hf_models import (
    CACHE,
    assert_same_logits,
    build,
    one_by_one,
    positions_of,
    text,
    transformers,
    under,
)
from tests.support.reference import positions
from torch_bsattn import masks

Q, KV = positions(64)
EXAMPLES = int(os.environ.get("BSATTN_EXAMPLES", "12"))


@st.composite
def patterns(draw):
    """(the mask, its pairs). Every query keeps its own key, since `eager` gives no 0 for a query that has none."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    left, leading, block = draw(st.integers(0, 12)), draw(st.integers(1, 3)), draw(st.sampled_from([2, 4, 16]))
    layout = torch.rand(64 // block, 64 // block, generator=generator) < 0.4
    colours = torch.randint(3, (64,), generator=generator)
    parts = [
        (masks.sliding_window(left=left), left >= Q - KV),
        (masks.global_tokens(leading), (leading > KV) | (leading > Q)),
        (masks.from_blocks(layout, block), layout[Q // block, KV // block]),
        (masks.from_mask_mod(lambda b, h, q, kv: colours[q] == colours[kv]), colours[Q] == colours[KV]),
    ]
    mask, allowed = draw(st.sampled_from(parts))
    for other in draw(st.lists(st.sampled_from(parts), max_size=2)):
        combine = draw(st.sampled_from([operator.and_, operator.or_, lambda x, y: x & ~y]))
        mask, allowed = combine(mask, other[0]), combine(allowed, other[1])
    return mask | masks.sliding_window(left=0), allowed | (Q == KV)


@st.composite
def rows(draw):
    """(the lengths of 40 slots' documents, which slots hold their tokens)."""
    holes = set(range(draw(st.integers(0, 8)))) | set(range(40 - draw(st.integers(0, 8)), 40))
    holes |= draw(st.sets(st.integers(0, 39), max_size=3))
    ends = sorted({0, 40 - len(holes)} | draw(st.sets(st.integers(1, 39 - len(holes)), max_size=3)))
    return torch.tensor(ends).diff().tolist(), torch.tensor([slot not in holes for slot in range(40)])


@settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from(["llama", "gpt2", "opt"]), patterns(), rows(), rows(), st.sets(st.integers(1, 39), max_size=3))
def test_a_text_gives_the_same_logits_however_it_is_laid_out(kind, pattern, first, second, cuts):
    bsa.hf.register(pattern[0], name="drawn")
    model, ids, valid = build(kind, "drawn"), text(), torch.stack([first[1], second[1]])
    places = torch.ones_like(ids).masked_scatter(valid, positions_of(first[0] + second[0]))
    cache, ends, chunks = transformers.DynamicCache(config=model.config), sorted({0, 40, *cuts}), []
    with torch.no_grad():
        for start, stop in itertools.pairwise(ends):
            arguments = {"position_ids": places[:, start:stop], CACHE: cache}
            chunks.append(model(ids[:, start:stop], attention_mask=valid[:, :stop].long(), **arguments).logits)
    alone = one_by_one(ids[valid][None], [first[0] + second[0]], under(pattern[1]))
    assert_same_logits(torch.cat(chunks, 1)[valid][None], build(kind, "eager"), alone)
