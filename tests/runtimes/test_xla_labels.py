"""xla tensors that hold another type than they say."""

import pytest
import torch

import torch_bsattn as bsa
from tests.support.isolated import reported_one_by_one, run_on_tpu_host
from tests.support.reference import check, inputs, positions
from torch_bsattn import masks

torch_xla = pytest.importorskip("torch_xla")
pytestmark = pytest.mark.xla


def mislabelled(values, label=torch.int32):
    """Says `label` and holds `values`, in their own type."""
    values = values.to("xla")
    tensor = torch.where(torch.zeros_like(values, dtype=torch.bool), values.to(label), values)
    assert tensor.dtype == label != values.dtype
    return tensor


def test_documents_go_by_the_ids_that_are_held():
    ids = torch.tensor([5, 5 + (1 << 32), -7, 1 << 40]).repeat_interleave(25)
    allowed = ids[:, None] == ids
    assert torch.equal(masks.documents(mislabelled(ids)).to_dense(1, 1, 100, 100)[0, 0].cpu(), allowed)
    assert torch.equal(masks.documents(mislabelled(ids), ids).to_dense(1, 1, 100, 100)[0, 0].cpu(), allowed)


def test_offsets_and_block_numbers_go_by_what_is_held():
    q, kv = positions(64)
    indices = torch.tensor([[0, 1 + (1 << 32)], [1, -1]])
    mask = masks.from_block_indices(mislabelled(indices), 32) & masks.causal().shift(mislabelled(torch.tensor([3])))
    assert torch.equal(mask.to_dense(1, 1, 64, 64)[0, 0].cpu(), (q // 32 == kv // 32) & (kv <= q + 3))


def test_a_matmuls_coordinates_go_by_what_is_held():
    blocks, dense = torch.randn(2, 4, 4), torch.randn(8, 4)
    rows, cols = mislabelled(torch.tensor([1, 1 << 32])), mislabelled(torch.tensor([0, 1]))
    got = bsa.block_sparse_matmul(blocks.to("xla"), rows, cols, dense.to("xla"), num_rows=8)
    torch.testing.assert_close(got.cpu(), torch.cat([torch.zeros(4, 4), blocks[0] @ dense[:4]]))


def test_floats_and_bools_that_hold_a_wider_type():
    tensors = inputs(q_len=64, dtype=torch.bfloat16)
    started = torch.arange(64) == 9
    wanted, *_ = check(tensors, masks.key_padding(started.cumsum(0) > 0), torch.arange(64) >= 9, device="xla")
    widened = [mislabelled(x.float(), torch.bfloat16) for x in tensors]
    got = bsa.block_sparse_attention(*widened, masks.key_padding(started.to("xla").cumsum(0)))
    assert torch.equal(got.cpu(), wanted)


def test_the_remedy_for_a_sum_of_bools_gives_the_right_ids():
    starts = torch.ones(300, dtype=torch.bool).to("xla")
    with pytest.raises(TypeError, match=r"8 bits.*`starts\.long\(\)\.cumsum\(-1\)`"):
        masks.documents(starts.cumsum(-1))
    assert masks.documents(starts.long().cumsum(-1)).density(1, 1, 300, 300) == 1 / 300


test_under_use_bf16 = reported_one_by_one("tests/runtimes/bfloat16_cases.py", XLA_USE_BF16="1")
test_under_downcast_bf16 = pytest.mark.release(
    reported_one_by_one("tests/runtimes/bfloat16_cases.py", XLA_DOWNCAST_BF16="1")
)


@pytest.mark.libtpu
def test_a_trainer_with_bf16_trains(tmp_path):
    run_on_tpu_host(f"from tests.runtimes.bfloat16_cases import train; train({str(tmp_path)!r})")


def test_32_bit_longs_are_refused_only_where_torch_xla_would_fail(monkeypatch):
    monkeypatch.setenv("XLA_USE_32BIT_LONG", "1")
    ids = torch.arange(8).to("xla")
    assert masks.documents(ids.int()).density(1, 1, 8, 8) == 1 / 8
    with pytest.raises(ValueError, match="without that variable"):
        masks.documents(ids).density(1, 1, 8, 8)
