"""Few queries on a long cache: the TPU's decoding kernel, the CPU's own path, and what a server asks of both."""

import functools

import jax
import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.backends.tpu import decode
from jax_kernels.model import graph
from jax_kernels.model.fusions import fusions
from jax_kernels.plan import host
from jax_kernels.target import CHIPS, Target
from tests.attention.test_varlen import LSE, by_sequence, check, drawn, into_pages, offsets, packed, paged
from tests.support.captures import on_scores
from tests.support.kernel_calls import recorded
from tests.support.reference import assert_as_accurate, dense_attention, inputs
from tests.support.strict import strict_target
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.newest_stack

BF16, KEYS = torch.bfloat16, 4500
KV, STARTS = torch.arange(KEYS), torch.tensor([KEYS - 3, 700])
Q = (STARTS[:, None] + torch.arange(3))[:, None, :, None]
_RANDOM = functools.partial(torch.rand, generator=torch.manual_seed(0))
VALID, TREE, LISTS = _RANDOM(2, KEYS) < 0.8, _RANDOM(2, 1, 3, KEYS) < 0.01, (_RANDOM(2, 2, 1, 5) * 40).long() - 2
WINDOW = (masks.sliding_window(left=600) | masks.global_tokens(4)) & masks.causal()
CASES = {
    "a window": (WINDOW.shift(STARTS), (KV <= Q) & ((KV >= Q - 600) | (KV < 4))),
    "padding": (masks.key_padding(VALID) & masks.causal().shift(STARTS), VALID[:, None, None] & (KV <= Q)),
    "a row for each token": (TREE, TREE),
    "blocks for each key head": (
        masks.from_block_indices(LISTS, (3, 128)),
        (LISTS[..., None] == KV // 128).any(3).repeat_interleave(2, 1),
    ),
}


def compare(tensors, mask, allowed, modify=None, garbage=torch.nan, **options):
    """The keys that no query sees hold garbage."""
    query, key, value, *sinks = tensors
    seen = allowed.expand(*query.shape[:3], key.shape[2]).any(2).unflatten(1, (key.shape[1], -1)).any(2)
    spoilt = (x.masked_fill(~seen[..., None], garbage) for x in (key, value))
    options |= {"sinks": sinks[0] if sinks else None, "enable_gqa": True, "return_lse": True}
    got = bsa.block_sparse_attention(query, *spoilt, mask, **options)
    exact, plain = (
        dense_attention(*x, allowed=allowed, modify=modify) for x in ([x.double() for x in tensors], tensors)
    )
    for name, *three in zip(("out", "lse"), got, exact, plain, strict=True):
        assert_as_accurate(name, *three, query.dtype)


@pytest.fixture
def decoded(monkeypatch):
    """The test must reach the decoding kernel."""
    calls, forward = [], decode.forward
    monkeypatch.setattr(decode, "forward", lambda *args: calls.append(1) or forward(*args))
    yield
    assert calls


@pytest.mark.parametrize(("name", "width", "dtype"), list(zip(CASES, (128, 64, 48, 128), (BF16, BF16, None, None))))  # noqa: B905
def test_the_tpu_kernel(name, width, dtype, decoded):
    compare(inputs(2, 4, 3, KEYS, width, kv_heads=2, dtype=dtype or torch.float32), *CASES[name], backend="pallas_tpu")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("rules_tiles_out", [False, True])
def test_a_cpu_hands_nothing_to_jax(name, rules_tiles_out, monkeypatch):
    tensors, (mask, allowed) = inputs(2, 4, 3, KEYS, 16, kv_heads=2), CASES[name]
    monkeypatch.setattr(host, "_FEW_KEYS", 0 if rules_tiles_out else host._FEW_KEYS)
    host._kept.cache_clear()
    monkeypatch.delattr(_transports, "call")
    compare(tensors, mask, allowed, garbage=1e30)


@pytest.mark.parametrize("backend", ["auto", "pallas_tpu"])
def test_softcap_sinks_and_a_score_mod(backend):
    slopes, by_distance, by_key = torch.randn(4) / 99, torch.randn(4, 2 * KEYS), torch.randn(4, KEYS)

    def score_mod(score, b, h, q, kv):
        return score + slopes[h] * (kv % 7 - q) + by_distance[h, q - kv + KEYS] + by_key[h, kv]

    tensors = [*inputs(2, 4, 3, KEYS, 16, kv_heads=2), torch.randn(4)]
    options = {"softcap": 2.0, "score_mod": score_mod, "backend": backend}
    compare(tensors, *CASES["a window"], lambda x: on_scores(score_mod, 2 * torch.tanh(x / 2)), **options)


def test_two_cores_and_several_launches_in_the_strict_interpreter(decoded, capsys, monkeypatch):
    sizes = decode._sizes
    monkeypatch.setattr(decode, "_sizes", lambda *args: sizes(*args)._replace(units=2))
    ends = torch.tensor([0, 700, 130])
    with _transports.override_target(strict_target(CHIPS["v4"], 2)):
        mask, allowed = masks.causal().shift(ends - 1), torch.arange(700) < ends[:, None, None, None]
        compare(inputs(3, 1, 1, 700, 128), mask, allowed, backend="pallas_tpu")
    assert "RACE" not in capsys.readouterr().out


LENGTHS = [1, 0, 20, 2], [700, 9, 150, 40]


def of_width(heads, width, dtype):
    return [torch.randn(sum(x), count, width).to(dtype) for x, count in zip((*LENGTHS, LENGTHS[1]), heads, strict=True)]


def served(query, key, value, page=16, change=None, **options):
    key, value, table = into_pages(key, value, LENGTHS[1], width=704 // page + 1, page=page)
    key, value, table = change(key, value, table) if change else (key, value, table)
    options |= {"seqused_k": torch.tensor(LENGTHS[1]), "block_table": table, "enable_gqa": True, "return_aux": LSE}
    return bsa.varlen_attn(query, key, value, offsets(LENGTHS[0]), None, 20, 700, **options)


NEAR = by_sequence(lambda b, q, kv: (kv <= q) & (kv >= q - 300), lengths=LENGTHS)


@pytest.mark.parametrize(
    ("backend", "page", "kv_heads", "width", "dtype"),
    [
        ("pallas_tpu", 64, 2, 128, BF16),
        ("pallas_tpu", 48, 2, 64, BF16),
        ("pallas_gpu", 16, 2, 24, torch.float32),
        pytest.param("pallas_tpu", 256, 2, 256, torch.float32, marks=pytest.mark.release),
        pytest.param("pallas_tpu", 128, 1, 80, torch.float32, marks=pytest.mark.release),
    ],
)
def test_kernels_read_pages_in_place(backend, page, kv_heads, width, dtype):
    ours = functools.partial(served, page=page, window_size=(300, 0), backend=backend)
    check(ours, NEAR, of_width((4, kv_heads, kv_heads), width, dtype), has_gradients=False)


def test_a_pool_that_the_tpu_kernel_cannot_read_is_refused_by_name():
    with pytest.raises(ValueError, match=r'multiple of 16 tokens.*pass backend="auto"'):
        served(*of_width((4, 2, 2), 8, BF16), backend="pallas_tpu")


def test_pages_behind_a_window_may_be_freed():
    def freed(count, key, value, table):
        table[0, :count] = -1
        return key, value, table

    tensors, ours = of_width((4, 2, 2), 8, BF16), functools.partial(served, window_size=(300, 0))
    check(functools.partial(ours, change=functools.partial(freed, 24)), NEAR, tensors, has_gradients=False)
    with pytest.raises(ValueError, match="sequence 0 attends to a key whose page"):
        ours(*tensors, change=functools.partial(freed, 25))


def test_the_halves_of_one_pool_are_read_in_place(monkeypatch):
    pools, given, call = [], [], _transports.call

    def fused(key, value, table):
        pools.extend(torch.stack([key, value], 1).unbind(1))
        return *pools, table

    monkeypatch.setattr(_transports, "call", lambda *args: given.extend(args[2][1:3]) or call(*args))
    ours = functools.partial(served, change=fused, window_size=(300, 0))
    check(ours, NEAR, of_width((4, 2, 2), 8, BF16), has_gradients=False)
    assert [(x.data_ptr(), x.is_contiguous()) for x in given] == [(x.data_ptr(), True) for x in pools]


@pytest.mark.parametrize("attend", [packed, paged])
def test_a_tree_has_a_row_for_each_new_token(attend):
    lengths, tree, lists = ([3, 1, 2], [200, 40, 2]), torch.rand(3, 1, 3, 200) < 0.5, torch.randint(4, (3, 1, 3, 2))

    def rule(b, q, kv):
        return tree[b, 0, q - q[0], kv] & (lists[b, 0, q - q[0]] == kv[..., None] // 16).any(2)

    mask = bsa.BlockSparseAttention(tree).attn_mask & masks.from_block_indices(lists, (1, 16))
    ours, dense = functools.partial(attend, lengths=lengths, attn_mask=mask), by_sequence(rule, lengths=lengths)
    check(ours, dense, drawn(*lengths), has_gradients=False)
    with pytest.raises(ValueError, match="give them all the same rows"):
        attend(*drawn(*lengths), lengths=lengths, attn_mask=mask & masks.documents(torch.arange(200)))


@pytest.mark.parametrize(
    ("backend", "is_paged"),
    [("auto", False), ("auto", True), pytest.param("pallas_tpu", False, marks=pytest.mark.release)],
)
def test_with_one_split_a_sequence_has_the_same_bits_in_any_batch(backend, is_paged):
    own = [torch.randn(length, heads, 16) for length, heads in ((150, 4), (600, 2), (600, 2))]

    def among(before, after):
        lengths = [[*before, x, *after] for x in (150, 600)]
        parts = ([torch.randn(sum(before), *x.shape[1:]), x, torch.randn(sum(after), *x.shape[1:])] for x in own)
        attend = functools.partial(paged, width=max(lengths[1]) // 16 + 1) if is_paged else packed
        out, lse = attend(*map(torch.cat, parts), lengths, attn_mask=WINDOW, num_splits=1, backend=backend)
        return out[sum(before) :][:150], lse[:, sum(before) :][:, :150]

    for alone, in_a_batch in zip(among([], []), among([1100, 3], [77]), strict=True):
        assert torch.equal(alone, in_a_batch)


def test_with_one_split_results_and_gradients_are_right():
    check(lambda *x: packed(*x, window_size=(-1, 0), num_splits=1), by_sequence(lambda b, q, kv: kv <= q), drawn())


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("width", [64, 128])
def test_on_a_tpu_nothing_around_the_kernel_moves_the_cache(is_paged, width):
    query, cache = (torch.empty(x, dtype=BF16) for x in ((2, 32, width), (32, 256, 8, width)))
    options = {"enable_gqa": True, "backend": "pallas_tpu"}
    with recorded(Target("tpu", CHIPS["v5e"])) as calls:
        if is_paged:
            options |= {"seqused_k": torch.tensor([4000, 9]), "block_table": torch.arange(32).view(2, 16)}
            bsa.varlen_attn(query, cache, cache, offsets([1, 1]), None, 1, 4000, **options)
        else:
            cache = cache.view(2, 8, 4096, width)
            bsa.block_sparse_attention(query[:, :, None], cache, cache, WINDOW.shift(4000), **options)
    ((function, *shapes),) = calls
    body = graph.read(jax.make_jaxpr(function)(*shapes))
    readers = {node.name for node in body.walk() if any(x.size >= cache.numel() for x in node.inputs)}
    is_turned = width == 64 and not is_paged  # which is how XLA stores it
    assert readers == {"reshape", "pallas_call", *["transpose"] * is_turned}
    assert not is_turned or max(x.moved for x in fusions(body, graph.ancestors(body.outputs), True)) < cache.nbytes / 8
