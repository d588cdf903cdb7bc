"""`Mask.per_document`: each document gets the mask that it would have alone."""

import pickle

import pytest
import torch

import torch_bsattn as bsa
from tests.support.reference import BACKENDS, check, inputs
from torch_bsattn import masks

pytestmark = [pytest.mark.release_on_gpu, pytest.mark.release_on_xla, pytest.mark.default_stack]

PATTERN = (masks.sliding_window(left=9) | masks.global_tokens(3)) & masks.causal()
LAYOUT = torch.rand(2, 5, 5, generator=torch.Generator().manual_seed(0)) < 0.6
IDS = torch.stack([torch.arange(128) // 70 * 2**32, torch.tensor([5, -1, 9])[torch.arange(128) // 11 % 3]])


def alone(make, ids=IDS):
    """The dense mask, from `make(length)` on each document by itself."""
    allowed = torch.zeros(len(ids), 2, ids.shape[1], ids.shape[1], dtype=torch.bool)
    for b, row in enumerate(ids):
        for tokens in ((row == id_).nonzero()[:, 0] for id_ in row.unique()):
            allowed[b, :, tokens[:, None], tokens] = make(
                *torch.meshgrid([torch.arange(len(tokens))] * 2, indexing="ij")
            )
    return allowed


def pattern(q, kv):
    return ((q - kv <= 9) | (q < 3) | (kv < 3)) & (kv <= q)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_document_has_its_own_global_tokens(backend):
    check(inputs(2, 2, 128, width=16), PATTERN.per_document(IDS), alone(pattern), backend=backend)


CASES = {
    "a layout for the longest document": (masks.from_blocks(LAYOUT, 16), lambda q, kv: LAYOUT[:, q // 16, kv // 16]),
    "steps for torch": (
        masks.from_mask_mod(lambda b, h, q, kv: ((q * kv).sin() > 0) | (q.cos() > 0.5)),
        lambda q, kv: ((q * kv).sin() > 0) | (q.cos() > 0.5),
    ),
    "a shift": (~masks.causal().shift(-2), lambda q, kv: kv > q - 2),
}


@pytest.mark.parametrize("name", CASES)
def test_any_mask_also_when_decoding(name, device):
    mask, rule = CASES[name]
    mask = (
        pickle.loads(pickle.dumps(mask.per_document(IDS)))
        if device.type == "cpu"
        else mask.per_document(IDS.to(device))
    )
    expected = alone(rule)
    last = torch.stack([expected[0, :, 60:80], expected[1, :, 108:]])
    assert torch.equal(mask.shift(torch.tensor([60, 108])).to_dense(2, 2, 20, 128).cpu(), last)


def test_the_ids_are_read_at_each_forward_and_under_compile():
    def attend(x, mask):
        return bsa.block_sparse_attention(x, x, x, mask)

    x, ids = torch.randn(2, 2, 128, 16), torch.zeros(128, dtype=torch.int32)
    mask = PATTERN.per_document(ids)
    ids[40:] = 1
    expected = attend(x, alone(pattern, ids[None]))
    torch.testing.assert_close(attend(x, mask), expected)
    compiled = torch.compile(lambda x, ids: attend(x, PATTERN.per_document(ids)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, ids), expected)


def test_within_packed_sequences():
    x, ends = torch.randn(256, 2, 16), torch.tensor([0, 128, 256])
    mask = (PATTERN & CASES["steps for torch"][0]).per_document(IDS)
    batched = x.view(2, 128, 2, 16).transpose(1, 2)
    expected = bsa.block_sparse_attention(
        batched, batched, batched, alone(pattern) & alone(CASES["steps for torch"][1])
    )
    out = bsa.varlen_attn(x, x, x, ends, ends, 128, 128, attn_mask=mask)
    torch.testing.assert_close(out, expected.transpose(1, 2).flatten(0, 1))


X = torch.zeros(2, 2, 128, 16)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: PATTERN.per_document(IDS.float()), TypeError, "per_document's ids has dtype"),
        (lambda: PATTERN.per_document(IDS[:, :100]), ValueError, "covers 100 keys but the call has 128"),
        (lambda: masks.from_blocks(LAYOUT, 13).per_document(IDS), ValueError, "the mask's tensors end before"),
        (lambda: masks.topk_blocks(X, X, 1, block_size=8).per_document(IDS), ValueError, "with `masks.documents"),
        (
            lambda: masks.bigbird(block_size=8, window_blocks=1, global_blocks=1, random_blocks=1).per_document(IDS),
            ValueError,
            "bigbird depends on the length",
        ),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        bsa.block_sparse_attention(X, X, X, build())
