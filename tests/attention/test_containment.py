"""A NaN or an infinity reaches the results of the pairs that attend to it, and no others."""

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.target import CHIPS, Target
from tests.support.reference import BACKENDS, check, inputs, positions, with_gradients
from torch_bsattn import _transports, masks

pytestmark = [pytest.mark.release_on_gpu, pytest.mark.newest_stack]

ENDS = torch.tensor([0, 50, 90, 128])
IS_MIDDLE = (torch.arange(128) >= 50) & (torch.arange(128) < 90)


def results(tensors, **options):
    """Each with its tokens first."""

    def attend(*three):
        out = bsa.varlen_attn(*three, ENDS, ENDS, 50, 50, **options)
        return out, out

    out, _, *gradients = with_gradients(attend, tensors, use_lse=False)
    return out, *gradients


def assert_contained(device, **options):
    clean = [x[0].transpose(0, 1) for x in inputs(1, 2, 128, width=16)]
    expected = results([x.to(device) for x in clean], **options)
    for number, garbage in [(2, torch.nan), (2, torch.inf), (1, torch.nan), (0, torch.nan)]:
        spoilt = [x.clone() for x in clean]
        spoilt[number][60, 1, 3] = garbage
        got = results([x.to(device) for x in spoilt], **options)
        for ours, wanted in zip(got, expected, strict=True):
            torch.testing.assert_close(ours[~IS_MIDDLE], wanted[~IS_MIDDLE])
            torch.testing.assert_close(ours[:, 0], wanted[:, 0])
        out, d_query, d_key, _ = (~x[:, 1].isfinite() for x in got)
        rows = IS_MIDDLE if number else torch.arange(128) == 60
        assert torch.equal(out[:, 3], rows)
        assert number != 2 or out.sum() == 40, "a value reaches only its own column"
        assert torch.equal(d_query.any(1), rows)
        assert torch.equal(d_key.any(1), IS_MIDDLE)


@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_sequences_fare_as_if_alone(backend):
    with _transports.override_target(Target("cpu", CHIPS["v5e"])):  # whose exp is our own
        assert_contained("cpu", backend=backend)


@pytest.mark.xla
@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
def test_also_where_no_result_can_be_read(backend):
    assert_contained("xla", backend=backend)


def test_a_score_mod_that_drops_nan_does_not_hide_a_bad_value():
    query, key, value = inputs(1, 2, 128, width=16)
    value[0, 0, 60, 3] = torch.nan
    out = bsa.block_sparse_attention(query, key, value, is_causal=True, score_mod=lambda s, *_: s.nan_to_num())
    assert out.isnan().nonzero().tolist() == [[0, 0, q, 3] for q in range(60, 128)]


def test_a_key_that_two_masks_hide_between_them(device):
    q, kv = positions(128)
    ids, kv_ids = torch.arange(128) // 40, (torch.arange(128) // 40).index_fill(0, torch.tensor([70]), 0)
    mask = masks.causal() & masks.documents(ids, kv_ids)
    check(inputs(1, 2, 128, width=16), mask, (kv <= q) & (ids[q] == kv_ids[kv]), spoil=True, device=device)


def test_listed_keys():
    query, key, value = inputs(1, 1, 600, width=16)
    chosen = torch.stack([torch.arange(600) // 4, torch.randint(150, (600,))], 1)
    value[0, 0, 301] = torch.inf
    mask = masks.from_block_indices(chosen, (1, 4)) & masks.causal()
    out = bsa.block_sparse_attention(query, key, value, mask)
    assert torch.equal(~out.isfinite().all(-1)[0, 0], (chosen == 75).any(1) & (torch.arange(600) >= 301))
