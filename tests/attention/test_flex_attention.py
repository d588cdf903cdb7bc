"""`flex_attention`: torch's arguments, results and errors."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as torchs
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, create_block_mask

import torch_bsattn as bsa
from tests.support.reference import BACKENDS, assert_as_accurate, dense_attention, inputs, positions, with_gradients
from torch_bsattn import masks

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

BOTH = AuxRequest(lse=True, max_scores=True)


def earlier(b, h, q, kv):
    """The first query has no key."""
    return kv < q


def block_mask(function=earlier, batch=None, heads=None, lengths=(40, 40), block=128):
    return create_block_mask(function, batch, heads, *lengths, device="cpu", BLOCK_SIZE=block)


def assert_match(ours, dense, tensors):
    """Both give (out, lse)."""
    exact = with_gradients(dense, [x.double() for x in tensors])
    for place, results in enumerate(
        zip(with_gradients(ours, tensors), exact, with_gradients(dense, tensors), strict=True)
    ):
        assert_as_accurate(f"result {place}", *results, tensors[0].dtype)


def test_the_signature_is_torchs():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (bsa.flex_attention, torchs.flex_attention)
    )
    assert ours[:-1] == theirs


@pytest.mark.parametrize("compiled", [False, True])
def test_a_learned_table_under_a_block_mask(compiled):
    mask, (q, kv) = block_mask(), positions(40)

    def ours(query, key, value, table):
        def score_mod(score, b, h, q, kv):
            return score + table[h, q - kv + 39]

        options = {"enable_gqa": True, "kernel_options": {"BLOCK_M": 64}, "return_aux": BOTH}
        out, aux = bsa.flex_attention(query, key, value, score_mod, mask, 0.3, **options)
        return out, aux.lse

    def dense(query, key, value, table):
        return dense_attention(query, key, value, allowed=kv < q, scale=0.3, modify=lambda s: s + table[:, q - kv + 39])

    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_match(ours, dense, [*inputs(2, 4, 40, kv_heads=2), torch.randn(4, 79)])


@pytest.mark.parametrize(
    ("backend", "score_mod"),
    [*[(backend, None) for backend in BACKENDS], ("xla", lambda s, *_: s), ("xla", lambda s, *_: s.tanh() - 3)],
)
def test_the_largest_scores(backend, score_mod):
    """In 16 bits, where the kernels would keep them in other units."""
    query, key, value = (x.requires_grad_() for x in inputs(1, 2, 40, dtype=torch.bfloat16))
    request = AuxRequest(max_scores=True)
    _, aux = bsa.flex_attention(query, key, value, score_mod, block_mask(), return_aux=request, backend=backend)

    def largest(dtype):
        scores = query.detach().to(dtype) @ key.detach().to(dtype).mT * 32**-0.5
        return (
            (score_mod(scores) if score_mod else scores)
            .masked_fill(~earlier(0, 0, *positions(40)), -torch.inf)
            .amax(-1)
        )

    assert type(aux) is AuxOutput
    assert (aux.lse, aux.max_scores.dtype, aux.max_scores.requires_grad) == (None, torch.float32, False)
    assert_as_accurate("max_scores", aux.max_scores, largest(torch.float64), largest(torch.float32), torch.float32)


def test_each_form_of_result_and_a_mask_of_ours(device):
    tensors = [x.transpose(1, 2) for x in torch.randn(3, 2, 40, 4, 16)]
    wanted, aux = torchs.flex_attention(*tensors, block_mask=block_mask(), return_aux=AuxRequest(lse=True))
    tensors, mask = [x.to(device) for x in tensors], masks.from_mask_mod(earlier)
    out, lse = bsa.flex_attention(*tensors, None, mask, None, False, True)
    torch.testing.assert_close((out.cpu(), lse.cpu()), (wanted, aux.lse))
    assert device.type != "cpu" or out.stride() == tensors[0].stride()
    assert torch.equal(bsa.flex_attention(*tensors, block_mask=mask), out)
    assert bsa.flex_attention(*tensors, block_mask=mask, return_aux=AuxRequest())[1] == AuxOutput()


def test_a_block_mask_for_other_numbers_of_examples_and_heads():
    """As for the last batch of an epoch, and for the key heads."""
    starts = torch.tensor([0, 20, 35])
    mask = block_mask(lambda b, h, q, kv: kv >= starts[b] + h % 2 * 16, 3, 2, block=16)
    tensors = inputs(2, 4, 40, kv_heads=2)
    with torch.no_grad():
        wanted = torchs.flex_attention(*tensors, block_mask=mask, enable_gqa=True)
    torch.testing.assert_close(bsa.flex_attention(*tensors, block_mask=mask, enable_gqa=True), wanted)


def test_torchs_paged_attention():
    query, key, value = inputs(2, 2, 3, 48, 16)
    pages, lengths = PagedAttention(n_pages=8, page_size=16, max_batch_size=2, device="cpu"), torch.tensor([48, 41])
    for length in (16, 48):  # so that the two examples' pages alternate
        for example in torch.arange(2):
            pages.reserve(example, torch.tensor(length))
    caches = torch.zeros(2, 1, 2, 128, 16)
    pages.assign(torch.arange(2), torch.arange(48).expand(2, 48), key, value, *caches)
    logical = block_mask(lambda b, h, q, kv: kv <= q + 45, 2, 1, (3, 48), 16)
    score_mod = pages.get_score_mod(lambda s, b, h, q, kv: s + kv / 16, lengths)
    got = bsa.flex_attention(query, *caches, score_mod, pages.convert_logical_block_mask(logical, kv_len=lengths))

    q, kv = positions(3, 48)
    options = {"allowed": (kv <= q + 45) & (kv < lengths.view(2, 1, 1, 1)), "modify": lambda s: s + kv / 16}
    exact, plain = (
        dense_attention(*(x.to(t) for x in (query, key, value)), **options)[0] for t in (torch.float64, torch.float32)
    )
    assert_as_accurate("out", got, exact, plain, torch.float32)


X = torch.zeros(2, 4, 40, 16)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"query": X[0]}, "pass 4 axes"),
        ({"key": X[..., :8]}, "same width"),
        ({"key": X[:, :2], "value": X[:, :2]}, "enable_gqa=True"),
        ({"key": X[:, :3], "value": X[:, :3], "enable_gqa": True}, "does not divide"),
        ({"key": X[:1], "value": X[:1]}, "BlockMask of batch size 2"),
        ({"key": X[:1], "value": X[:1], "block_mask": (40, 40)}, "BlockMask of batch size 2"),
        ({"return_lse": True, "return_aux": BOTH}, "pass only return_aux"),
    ],
)
def test_what_torch_refuses_raises_the_same_kind_of_error(changes, words):
    arguments = {"query": X, "key": X, "value": X, **changes}
    if "block_mask" in changes:
        arguments["block_mask"] = block_mask(lengths=changes["block_mask"])
    with pytest.raises((ValueError, NotImplementedError)) as theirs:
        torchs.flex_attention(**arguments)
    with pytest.raises(theirs.type, match=words):
        bsa.flex_attention(**arguments)


def test_where_torchs_versions_differ_the_error_is_that_of_2_9():
    """2.15 raises a RuntimeError."""
    with pytest.raises(ValueError, match="covers 50 keys"):
        bsa.flex_attention(X, X, X, block_mask=block_mask(lengths=(40, 50)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"block_mask": earlier}, "from_mask_mod"),
        ({"block_mask": X.bool()}, "block_sparse_attention"),
        ({"score_mod": earlier, "return_aux": BOTH}, r"pass a function of \(score"),
        ({"score_mod": masks.causal()}, "the score_mod is a Mask"),
        ({"return_aux": True}, "AuxRequest"),
        ({"kernel_options": "fast"}, "pass a dict"),
    ],
)
def test_an_argument_of_the_wrong_type_raises(changes, words):
    with pytest.raises(TypeError, match=words):
        bsa.flex_attention(X, X, X, **changes)
