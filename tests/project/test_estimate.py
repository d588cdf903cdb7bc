"""`estimate` as a user calls it."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_bsattn as bsa
from benchmarks.cases import ALL_CASES
from benchmarks.contenders import tpu_ours
from jax_kernels.model import timing
from jax_kernels.target import CHIPS
from torch_bsattn import masks
from torch_bsattn._offline import estimate

pytestmark = pytest.mark.default_stack

LENGTH = 256
# For one key head of one example on v5e: (matrix passes, the kernels' bytes, grid steps, the other operations' bytes).
COUNTS = {
    "causal_8k": (244_736, 25_342_976, 4, 425_984),
    "window_32k": (262_144, 101_346_304, 16, 1_703_936),
    "random128_16k": (211_584, 50_797_568, 8, 1_295_872),
    "documents_32k": (391_616, 102_116_352, 16, 4_429_312),
    "gpt_oss": (81_920, 57_953_280, 32, 20_185_088),
    "decode_window": (16, 2_123_264, 1, 43_942),
}


def shapes(*shape, count=3, requires_grad=True):
    return [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=requires_grad) for _ in range(count)]


def attention(mask=None, **options):
    return lambda q, k, v: bsa.block_sparse_attention(q, k, v, mask, **options)


def names(found):
    return [name.removeprefix("bsattn_") for name, _ in found.kernels]


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "tpu7x"])
def test_the_parts_add_up_and_print(chip):
    found = bsa.estimate(attention(masks.causal()), *shapes(1, 2, LENGTH, 64), chip=chip)
    assert names(found) == ["forward", "backward"]
    assert found.kernel_seconds == pytest.approx(sum(seconds for _, seconds in found.kernels))
    assert 0 < found.floor_seconds < found.kernel_seconds < found.seconds
    assert found.layout_seconds == 0
    for word in (f"modelled on {chip}", "bsattn_backward", "other operations", "limit", "attend", "bottleneck", "VMEM"):
        assert word in str(found)


def test_the_time_follows_the_values_of_the_mask():
    """Both calls trace to one program. The limit is that of the attended pairs."""
    length, inputs = 4096, shapes(1, 1, 4096, 128, requires_grad=False)
    whole, cut = (
        bsa.estimate(attention(masks.documents(torch.arange(length)[None] // size)), *inputs) for size in (length, 512)
    )
    assert whole.floor_seconds == pytest.approx(length**2 * 4 * 128 / 197e12, rel=0.005)
    assert cut.floor_seconds == pytest.approx(whole.floor_seconds / 8)
    assert 2 * cut.kernel_seconds < whole.kernel_seconds


def test_the_share_of_pairs_that_attend_is_that_of_whole_tiles():
    found = bsa.estimate(attention(masks.sliding_window(left=0)), *shapes(1, 1, 128, 64, requires_grad=False))
    assert " 1% of the computed pairs attend" in str(found)
    assert "100% of the computed pairs attend" in str(bsa.estimate(attention(), *shapes(1, 1, 128, 64)))


def test_a_decode_must_move_only_the_keys_in_reach():
    query, (key, value) = shapes(2, 4, 1, 128, count=1, requires_grad=False)[0], shapes(2, 2, 2048, 128, count=2)
    mask = masks.sliding_window(left=99).shift(2047)
    found = bsa.estimate(attention(mask, enable_gqa=True), query, key.detach(), value.detach())
    assert names(found) == ["decode"]
    assert found.floor_seconds == pytest.approx((2 * 2 * 100 + 2 * 4) * 2 * 128 * 2 / 820e9)


def test_it_changes_nothing_and_calls_once():
    inputs = [torch.randn(1, 2, LENGTH, 128, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    sinks, counter, calls = torch.nn.Parameter(torch.zeros(2)), torch.zeros(1), []

    def step(q, k, v):
        calls.append(counter.add_(1))
        attention(dropout_p=0.1, sinks=sinks)(q, k, v).sum().backward()

    state = torch.get_rng_state()
    assert names(bsa.estimate(step, *inputs)) == ["forward", "backward"]
    assert len(calls) == 1
    assert counter.item() == 0
    assert all(x.grad is None for x in (*inputs, sinks))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("wrap", "wanted"),
    [
        (lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False), "forward backward forward"),
        (lambda f: lambda *x: checkpoint(f, *x, use_reentrant=True), "forward forward backward"),
        (torch.no_grad(), "forward"),
        (lambda f: torch.func.grad(lambda *x: f(*x).sum()), "forward backward"),
        (lambda f: lambda *x: torch.vmap(f)(*(y[None] for y in x)), "forward backward"),
        (lambda f: lambda q, k, v: f(f(q, k, v), k, v), "forward backward forward backward"),
    ],
)
def test_it_prices_the_passes_that_would_run(wrap, wanted):
    assert sorted(names(bsa.estimate(wrap(attention()), *shapes(1, 1, 128, 128)))) == sorted(wanted.split())


def test_autocast_gives_the_kernels_of_bfloat16():
    plain = bsa.estimate(attention(), *shapes(1, 1, 128, 128))
    wide = [x.float() for x in shapes(1, 1, 128, 128)]
    assert bsa.estimate(torch.autocast("cpu")(attention()), *wide).kernels == plain.kernels


def test_tokens_before_heads_cost_transposes():
    plain = bsa.estimate(attention(), *shapes(1, 8, 128, 128))
    turned = bsa.estimate(lambda *x: attention()(*(y.transpose(1, 2) for y in x)), *shapes(1, 128, 8, 128))
    assert plain.layout_seconds == 0
    assert turned.layout_seconds > 6 * 2 * 8 * 128 * 128 * 2 / 820e9  # three inputs and three gradients
    assert turned.kernels == plain.kernels


def test_a_mask_may_be_made_from_an_earlier_result():
    query, key = torch.zeros(2, 1, 1, 1024, 128, dtype=torch.bfloat16)

    def two_layers(value):
        out = bsa.block_sparse_attention(query, key, value)
        return bsa.block_sparse_attention(query, key, value, masks.from_blocks(out[0, 0, :8, :8] > 0, 128))

    (_, kept), (_, dropped) = (bsa.estimate(two_layers, query + sign).kernels[1] for sign in (1, -1))
    assert dropped < kept


def test_routing_is_priced_with_the_blocks_that_it_chooses():
    def routed(count):
        return lambda q, k, v: attention(masks.topk_blocks(q, k, count, block_size=128))(q, k, v)

    inputs = torch.randn(3, 1, 1, 2048, 128, dtype=torch.bfloat16)
    few, many = (bsa.estimate(routed(count), *inputs) for count in (1, 8))
    assert few.seconds > few.kernel_seconds
    assert 1.5 * few.kernel_seconds < many.kernel_seconds


@pytest.mark.default_stack
@pytest.mark.parametrize("name", COUNTS)
def test_the_counts_of_the_main_cases(name):
    """No rate enters these. Change one only with a kernel, and with its row in docs/performance.md."""
    case = ALL_CASES[name]
    case = dataclasses.replace(case, batch=1, heads=case.heads // case.kv_heads, kv_heads=1)
    counts = timing.Counts(estimate.record(*tpu_ours.call(case), "v5e").replayed, CHIPS["v5e"])
    found = counts.work.passes.sum(), counts.kernel_bytes.sum(), counts.steps.sum(), counts.fused_bytes.sum()
    assert tuple(map(round, found)) == COUNTS[name]


def test_a_paged_cache_is_priced_by_its_lengths():
    query, cache = shapes(2, 2, 128, count=1, requires_grad=False)[0], shapes(64, 128, 2, 128, count=1)[0].detach()
    starts, pages = torch.arange(3, dtype=torch.int32), torch.arange(64, dtype=torch.int32).view(2, 32)

    def decode(lengths):
        return bsa.varlen_attn(query, cache, cache, starts, None, 1, 4096, seqused_k=lengths, block_table=pages)

    short, long = (bsa.estimate(decode, torch.tensor([size, size], dtype=torch.int32)) for size in (512, 4096))
    assert long.floor_seconds == pytest.approx(8 * short.floor_seconds, rel=0.01)
    assert long.kernel_seconds - short.kernel_seconds > (long.floor_seconds - short.floor_seconds) / 2


def test_the_matmuls_and_their_gradients():
    blocks, rows = torch.nn.Parameter(torch.zeros(3, 128, 128)), torch.tensor([0, 1, 3])
    dense = torch.empty(512, 4096, device="meta", requires_grad=True)
    found = bsa.estimate(lambda x: bsa.block_sparse_matmul(blocks, rows, rows, x, num_rows=512), dense)
    assert sorted(names(found)) == ["block_sparse_matmul", "block_sparse_matmul", "sampled_block_matmul"]
    assert found.seconds > found.floor_seconds > 3 * 2 * 3 * 128 * 128 * 4096 / 197e12


def test_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    bsa.hf.register(name="estimated")
    sizes = {"hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, attn_implementation="estimated", **sizes))
    found = bsa.estimate(model.bfloat16(), torch.zeros(1, 128, dtype=torch.int64))
    assert names(found) == ["forward", "backward"] * 2


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.ones(1),), {}, TypeError, "pass a function"),
        ((attention(),), {"chip": "v7"}, ValueError, "pass one of v4, v5e"),
        ((torch.relu, torch.ones(1)), {}, ValueError, "no call of torch_bsattn"),
        (
            (
                lambda x, ids: attention(masks.documents(ids.int()))(x, x, x),
                *shapes(1, 1, 128, 128)[:1],
                shapes(1, 128)[0],
            ),
            {},
            ValueError,
            r"meta tensor of shape \[1, 128\]; pass real tensors",
        ),
    ],
)
def test_what_cannot_be_priced_says_why(arguments, options, error, message):
    with pytest.raises(error, match=message):
        bsa.estimate(*arguments, **options)
