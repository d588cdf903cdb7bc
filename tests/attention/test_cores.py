"""A large call on a CPU, divided among threads."""

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.attention import Options
from jax_kernels.records import Inputs
from tests.support.reference import check, inputs, positions
from torch_bsattn import masks
from torch_bsattn._operator import cores
from torch_bsattn._transports import dlpack

pytestmark = pytest.mark.both_stacks


@pytest.fixture
def divided(monkeypatch):
    """Gives a list that gets each call's shards."""
    made, call_each = [], dlpack.call_each
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(cores, "LEAST_PAIRS", 0)
    monkeypatch.setattr(dlpack, "call_each", lambda *args: made.append(args[3]) or call_each(*args))
    yield made
    assert made, "no call was divided"


def test_each_shard_has_its_own_masks_and_sinks_and_reads_the_inputs_in_place(divided):
    (q, kv), tensors = positions(300), [*inputs(2, 4, 300, width=16, kv_heads=2), torch.randn(4)]
    layout, valid = torch.rand(4, 5, 5) < 0.7, torch.rand(2, 300) < 0.9
    mask = masks.from_blocks(layout, 64) & masks.key_padding(valid)
    check(tensors, mask, layout[:, q // 64, kv // 64] & valid[:, None, None], spoil=True)
    assert len(divided[0]) == 4
    assert all(dlpack.row_major(x).data_ptr() == x.data_ptr() for shard in divided[0] for x in shard[:3])


def test_dropout_and_the_order_of_axes_in_memory_change_nothing(divided, monkeypatch):
    def attend():
        torch.manual_seed(0)
        return bsa.block_sparse_attention(*torch.randn(3, 3, 40, 2, 8).transpose(2, 3), dropout_p=0.5)

    with torch.inference_mode():
        got = attend()
    monkeypatch.setenv("PJRT_NPROC", "1")
    torch.testing.assert_close(got, attend())
    assert len(divided) == 1


@pytest.mark.parametrize(
    ("threads", "batch", "kv_heads", "shards"),
    [(2, 1, 8, (1, 2)), (2, 3, 2, (3, 2)), (16, 1, 8, (1, 8)), (4, 64, 8, (16, 1)), (8, 1, 1, None), (1, 4, 4, None)],
)
def test_the_shards_keep_the_threads_busy(threads, batch, kv_heads, shards, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensor = torch.zeros(()).expand(batch, kv_heads, 4096, 8)
    split = cores.split_of(Options(), Inputs(tensor, tensor, tensor))
    assert (split and split[:2]) == shards
