"""`varlen_attn`, on packed keys and on a paged cache, against dense attention on each sequence."""

import collections
import inspect
import runpy

import jax
import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.model import graph
from jax_kernels.target import CHIPS, Target
from tests.support.captures import on_scores
from tests.support.isolated import ROOT
from tests.support.kernel_calls import recorded
from tests.support.mask_mods import compilations
from tests.support.reference import BACKENDS, assert_as_accurate, dense_attention, positions, with_gradients
from torch_bsattn import _transports, masks

pytestmark = [pytest.mark.release_on_gpu, pytest.mark.newest_stack]

LSE = collections.namedtuple("AuxRequest", "lse")(True)  # torch 2.9 has none of its own
H, PAGE = 4, 16
Q_LENGTHS, KV_LENGTHS = [1, 0, 140, 7, 3, 1], [200, 9, 150, 7, 0, 33]


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def drawn(q_lengths=Q_LENGTHS, kv_lengths=KV_LENGTHS, dtype=torch.float32):
    shapes = (sum(q_lengths), H, 8), (sum(kv_lengths), 2, 8), (sum(kv_lengths), 2, 4)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def by_sequence(rule, make_score_mod=None, lengths=(Q_LENGTHS, KV_LENGTHS)):
    """`rule(b, q, kv)` gives the dense mask of sequence `b`."""

    def attend(query, key, value, *tables):
        outs, lses = [], []
        for b, three in enumerate(zip(query.split(lengths[0]), key.split(lengths[1]), value.split(lengths[1]))):  # noqa: B905
            q, kv = positions(len(three[0]), len(three[1]))
            ahead = kv.numel() - q.numel()

            def modify(scores, b=b, ahead=ahead):
                score_mod = make_score_mod(*tables)
                return on_scores(lambda s, zero, h, i, j: score_mod(s, zero + b, h, i + ahead, j), scores)

            if q.numel() and kv.numel():
                options = {"allowed": rule(b, q + ahead, kv), "modify": make_score_mod and modify}
                out, lse = dense_attention(*(x.transpose(0, 1)[None] for x in three), **options)
            else:
                out, lse = (
                    query.new_zeros(1, H, q.numel(), value.shape[2]),
                    query.new_full((1, H, q.numel()), -torch.inf),
                )
            outs.append(out[0].transpose(0, 1)), lses.append(lse[0])
        return torch.cat(outs), torch.cat(lses, 1)

    return attend


def packed(query, key, value, lengths=(Q_LENGTHS, KV_LENGTHS), **options):
    ends = [offsets(x).to(query.device) for x in lengths]
    return bsa.varlen_attn(query, key, value, *ends, *map(max, lengths), enable_gqa=True, return_aux=LSE, **options)


def into_pages(key, value, kv_lengths, width=14, page=PAGE):
    """The pages are shuffled. Unused slots hold NaN, and unused places of the table -1."""
    order = torch.randperm(len(kv_lengths) * width).view(-1, width)
    caches = [torch.full((order.numel(), page, *x.shape[1:]), torch.nan, dtype=x.dtype) for x in (key, value)]
    slots = torch.cat([order[b, (at := torch.arange(n)) // page] * page + at % page for b, n in enumerate(kv_lengths)])
    for cache, tokens in zip(caches, (key, value), strict=True):
        cache.flatten(0, 1)[slots] = tokens.cpu()
    return *caches, order.masked_fill(torch.arange(width) * page >= torch.tensor(kv_lengths)[:, None], -1).int()


def paged(query, key, value, lengths=(Q_LENGTHS, KV_LENGTHS), attend=bsa.varlen_attn, width=14, **options):
    tensors = *into_pages(key, value, lengths[1], width), torch.tensor(lengths[1]), offsets(lengths[0])
    key, value, table, used, ends = (x.to(query.device) for x in tensors)
    options |= {"seqused_k": used, "block_table": table, "enable_gqa": True, "return_aux": LSE}
    return attend(query, key, value, ends, None, *map(max, lengths), **options)


def check(ours, dense, tensors, device="cpu", has_gradients=True):
    def results(attend, tensors):
        return with_gradients(attend, tensors) if has_gradients else [x.cpu() for x in attend(*tensors)]

    got = results(ours, [x.to(device) for x in tensors])
    others = results(dense, [x.double() for x in tensors]), results(dense, tensors)
    for number, three in enumerate(zip(got, *others, strict=True)):
        assert_as_accurate(f"result {number}", *three, tensors[0].dtype)


def test_the_signature_begins_as_torchs():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (bsa.varlen_attn, varlen.varlen_attn)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_and_causal_with_empty_sequences(backend):
    check(lambda *x: packed(*x, window_size=(-1, 0), backend=backend), by_sequence(lambda b, q, kv: kv <= q), drawn())


@pytest.mark.parametrize("attend", [packed, paged])
def test_a_window_in_16_bits(attend, device):
    dense = by_sequence(lambda b, q, kv: (q - kv <= 20) & (kv - q <= 2))
    check(lambda *x: attend(*x, window_size=(20, 2)), dense, drawn(dtype=torch.bfloat16), device, attend is packed)


PREFIX, STARTS = torch.tensor([5, 0, 30, 2, 1, 9]), torch.tensor([0, 0, -4, 1, 0, -20])
VALID, LAYOUT = (torch.rand(shape, generator=torch.manual_seed(0)) < 0.7 for shape in ((6, 200), (6, H, 7, 7)))
MASKS = {
    "tensors of each sequence": (
        masks.key_padding(VALID) & masks.from_blocks(LAYOUT, 32) & masks.causal().shift(STARTS),
        lambda b, q, kv: VALID[b, kv] & LAYOUT[b][:, q // 32, kv // 32] & (kv <= q + STARTS[b]),
    ),
    "a function with steps for torch": (
        masks.from_mask_mod(
            lambda b, h, q, kv: (
                (kv < PREFIX[b].float().cos().neg().exp() * 9)
                | ((b + kv).sin() > 0.1) & ((b * q).cos() > -0.5) & ((b + q * kv).sin() > -0.9)
            )
        ).shift(STARTS),
        lambda b, q, kv: (
            (kv < PREFIX[b].float().cos().neg().exp() * 9)
            | ((b + kv).sin() > 0.1) & ((b * (q + STARTS[b])).cos() > -0.5) & ((b + (q + STARTS[b]) * kv).sin() > -0.9)
        ),
    ),
}


@pytest.mark.parametrize("attend", [packed, paged])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_sees_the_sequences_number_and_its_positions(attend, name):
    mask, rule = MASKS[name]
    check(lambda *x: attend(*x, attn_mask=mask), by_sequence(rule), drawn(), has_gradients=False)


@pytest.mark.parametrize("attend", [packed, paged])
def test_so_does_a_score_mod_and_it_learns_from_packed_keys(attend):
    def make(of_keys, by_distance):
        return lambda s, b, h, q, kv: (
            s + torch.special.i1(of_keys[b, kv]) + by_distance[h, (q - kv).abs().clamp(max=40)]
        )

    def ours(query, key, value, *tables):
        return attend(query, key, value, score_mod=make(*tables))

    tensors = [*drawn(), torch.randn(6, 200) / 2, torch.randn(H, 41)]
    check(ours, by_sequence(lambda b, q, kv: None, make), tensors, has_gradients=attend is packed)


def test_a_table_by_distance_takes_linear_memory():
    def make_score_mod(table):
        return lambda score, b, h, q, kv: score + table[h, (q - kv).abs()] + table[b, kv] * (q % 2)

    def attend(query, key, value, table, lengths=(40, 3, 150), make_score_mod=make_score_mod, **options):
        ends, options = offsets(lengths), options | {"score_mod": make_score_mod(table), "enable_gqa": True}
        return bsa.varlen_attn(query, key, value, ends, ends, max(lengths), max(lengths), return_aux=LSE, **options)

    tensors = [*drawn([193], [193]), torch.randn(H, 150)]
    check(attend, by_sequence(lambda b, q, kv: None, make_score_mod, ([40, 3, 150],) * 2), tensors)
    with recorded(Target("tpu", CHIPS["v5e"])) as calls:
        attend(*drawn([8192], [8192]), torch.zeros(H, 4096), (4096, 4096), backend="pallas_tpu")
    ((function, *shapes),) = calls
    assert (
        max(x.size for node in graph.read(jax.make_jaxpr(function)(*shapes)).walk() for x in node.outputs) < 8192**2 / 8
    )


def test_slots_past_seqused_k_and_past_the_last_offset_may_hold_anything():
    query, key, value = drawn([4, 2], [5, 3])
    spare = [torch.full((2, *x.shape[1:]), torch.nan) for x in (query, key, value)]

    def ours(query, key, value):
        key, value = (torch.cat([x[:5], gap, x[5:], gap]) for x, gap in zip((key, value), spare[1:], strict=True))
        arguments = torch.cat([query, spare[0]]), key, value, offsets([4, 2]), offsets([7, 3]), 4, 7
        out, lse = bsa.varlen_attn(*arguments, seqused_k=torch.tensor([5, 3]), enable_gqa=True, return_aux=LSE)
        assert not out[6:].any()
        return out[:6], lse[:, :6]

    check(ours, by_sequence(lambda b, q, kv: None, lengths=([4, 2], [5, 3])), [query, key, value])


def test_new_lengths_and_pages_compile_nothing(device):
    counts = []
    for lengths in (([1, 1, 1], [9, 100, 50]), ([0, 2, 1], [0, 224, 1]), ([1, 1, 1], [17, 16, 15])):
        dense = by_sequence(lambda b, q, kv: kv <= q, lengths=lengths)
        check(lambda *x, n=lengths: paged(*x, n, window_size=(-1, 0)), dense, drawn(*lengths), device, False)
        counts.append(compilations(device))
    assert counts[0] == counts[2]


def test_compiled():
    compiled = torch.compile(bsa.varlen_attn, fullgraph=True, backend="aot_eager")
    dense = by_sequence(lambda b, q, kv: kv <= q)
    check(lambda *x: paged(*x, attend=compiled, attn_mask=masks.causal()), dense, drawn(), has_gradients=False)


@pytest.mark.parametrize("attend", [packed, paged])
@pytest.mark.parametrize("is_function", [False, True])
def test_with_more_queries_than_keys_a_tensor_starts_at_the_first_query(attend, is_function):
    lengths, of_queries, of_keys = ([6, 1], [2, 5]), torch.tensor([0, 1, 1, 0, 1, 0]), torch.tensor([1, 0, 0, 1, 1])
    mask = masks.documents(of_queries, of_keys)
    if is_function:
        mask = masks.from_mask_mod(lambda b, h, q, kv: (of_queries[q] == of_keys[kv]) & (of_queries[q].sinc() > -9))
    dense = by_sequence(lambda b, q, kv: of_queries[q + 4 * (b == 0)] == of_keys[kv], lengths=lengths)
    check(lambda *x: attend(*x, lengths, attn_mask=mask), dense, drawn(*lengths), has_gradients=False)


def test_the_longest_lengths_may_be_tensors():
    x, ends = torch.randn(8, 2, 4), offsets([3, 5])
    options = {"attn_mask": masks.documents(torch.arange(5) // 2)}
    expected, longest = bsa.varlen_attn(x, x, x, ends, ends, 5, 5, **options), ends.diff().max()
    assert torch.equal(bsa.varlen_attn(x, x, x, ends, ends, longest, longest, **options), expected)

    def attend(x, ends):
        longest = ends.diff().max()
        return bsa.varlen_attn(x, x, x, ends, ends, longest.item(), longest, **options)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(x, ends), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_cache_is_never_copied(dtype):
    cache = torch.empty(4096, PAGE, 2, 72, dtype=dtype)
    options = {"seqused_k": torch.tensor([900, 30]), "block_table": torch.arange(128).view(2, 64), "enable_gqa": True}
    with recorded(Target("cpu")) as calls:
        bsa.varlen_attn(cache[0, :4].reshape(2, H, 72), cache, cache, offsets([1, 1]), None, 1, 900, **options)
    ((function, *shapes),) = calls
    assert jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < cache.nbytes / 8


def test_a_gradient_through_a_paged_cache_raises():
    query, key, value = drawn([2], [9])
    out, _ = paged(query.requires_grad_(), key, value, ([2], [9]))
    with pytest.raises(RuntimeError, match="paged cache has no gradient"):
        out.sum().backward()


X, CACHE, ENDS = torch.zeros(8, 2, 4), torch.zeros(3, PAGE, 2, 4), offsets([3, 5])
PAGED = {"key": CACHE, "value": CACHE, "seqused_k": torch.tensor([5, 20]), "max_k": 20}
PAGED |= {"block_table": torch.tensor([[0, -1], [2, 1]])}
REFUSED = [
    ({"query": X[None]}, ValueError, r"pass \[tokens, heads, width\]"),
    ({"value": X[:7]}, ValueError, "pass the same in both"),
    ({"key": X[:, :1], "value": X[:, :1]}, ValueError, "enable_gqa=True"),
    ({"cu_seq_q": ENDS.float()}, TypeError, "cu_seq_q has dtype"),
    ({"cu_seq_q": ENDS[:1]}, ValueError, "one more than the sequences"),
    ({"cu_seq_k": ENDS[:2]}, ValueError, "to match cu_seq_q, pass 3"),
    ({"cu_seq_k": None}, ValueError, "cu_seq_k is None"),
    ({"cu_seq_q": torch.tensor([0, 3, 9])}, ValueError, "query has 8 tokens"),
    ({"cu_seq_k": torch.tensor([0, 5, 3])}, ValueError, "never falls"),
    ({"max_q": 4}, ValueError, "max_q is 4 but a sequence has 5"),
    ({"seqused_k": torch.tensor([4, 5])}, ValueError, "4 for sequence 0, which has room for 3"),
    ({"window_size": (-2, 0)}, ValueError, "window_size is -2"),
    ({"return_aux": True}, TypeError, "AuxRequest"),
    ({"attn_mask": masks.documents(torch.arange(4))}, ValueError, "covers 4 positions but max_k is 5"),
    ({"attn_mask": masks.key_padding(torch.ones(3, 5).bool())}, ValueError, "there are 2 sequences"),
    (PAGED | {"seqused_k": None}, ValueError, "without seqused_k"),
    (PAGED | {"key": X}, ValueError, "pages, page size"),
    (PAGED | {"block_table": torch.tensor([[0, -1], [2, 3]])}, ValueError, r"block_table\[1, 1\] is 3"),
]


@pytest.mark.parametrize(("changes", "error", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals(monkeypatch, changes, error, message):
    monkeypatch.delattr(_transports, "call")
    arguments = {"query": X, "key": X, "value": X, "cu_seq_q": ENDS, "cu_seq_k": ENDS, "max_q": 5, "max_k": 5}
    with pytest.raises(error, match=message):
        bsa.varlen_attn(**arguments | changes)


@pytest.mark.release
def test_the_example_generates_what_a_forward_without_a_cache_predicts(capsys):
    runpy.run_path(str(ROOT / "examples/paged_generate.py"))["main"](["--new-tokens", "5"])
    assert "predicts the same tokens" in capsys.readouterr().out
