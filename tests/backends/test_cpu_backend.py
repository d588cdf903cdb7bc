"""The xla backend's own paths, which the shared suite's small shapes do not reach."""

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.backends.xla import blocking
from jax_kernels.plan.planner import TILE
from tests.support import reference
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack


@pytest.mark.release_on_xla
def test_ragged_rows_of_several_steps_with_stacked_heads_and_sinks(device):
    tensors = reference.inputs(2, 4, 300, 700, 16, kv_heads=2, v_width=24)
    q, kv = reference.positions(300, 700)
    mask = masks.sliding_window(left=40, right=200) | masks.global_tokens(3)
    allowed = ((kv >= q - 40) & (kv <= q + 200)) | (q < 3) | (kv < 3)
    reference.check([*tensors, torch.linspace(-1, 2, 4)], mask, allowed, device=device, backend="xla")


@pytest.mark.release_on_xla
def test_a_layout_of_small_blocks_for_each_example_and_head(device):
    layout = torch.rand(2, 4, 5, 19, generator=torch.Generator().manual_seed(0)) < 0.3
    layout[0, 1, :2] = False
    allowed = layout.repeat_interleave(32, 2).repeat_interleave(32, 3)[..., :150, :600]
    tensors = reference.inputs(2, 4, 150, 600, 16, kv_heads=2)
    reference.check(tensors, masks.from_blocks(layout.to(device), 32), allowed, device=device, backend="xla")


def test_documents_in_several_blocks_of_heads_with_a_softcap():
    ids = torch.stack([torch.arange(300) // 260, torch.arange(300) // 90])
    allowed = (ids[:, :, None] == ids[:, None, :])[:, None]
    tensors = reference.inputs(2, 16, 300, width=16)
    options = {"softcap": 2.0, "modify": lambda score: 2 * torch.tanh(score / 2)}
    reference.check(tensors, masks.documents(ids), allowed, backend="xla", **options)


def test_long_rows_of_one_head_take_wide_steps():
    q, kv = reference.positions(130, 3000)
    mask = masks.sliding_window(left=0, right=2800)
    reference.check(reference.inputs(1, 1, 130, 3000, 16), mask, (kv >= q) & (kv <= q + 2800), backend="xla")


def test_decoding_reads_only_the_tiles_in_its_window():
    query, key, value = reference.inputs(2, 4, 1, 2000, 16, kv_heads=2)
    position = torch.tensor([1999, 700])
    allowed = (torch.arange(2000) <= position[:, None]) & (torch.arange(2000) >= position[:, None] - 100)
    expected, _ = reference.dense_attention(query, key, value, allowed=allowed[:, None, None])
    for example, last in enumerate(position.tolist()):
        unread = (torch.arange(2000) - last).abs() > 100 + TILE
        key[example, :, unread] = value[example, :, unread] = torch.nan
    mask = masks.sliding_window(left=100).shift(position)
    out = bsa.block_sparse_attention(query, key, value, mask, enable_gqa=True, backend="xla")
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("poisoned", [0, 31])
def test_a_nan_key_reaches_the_output(poisoned):
    query, key, value = reference.inputs(1, 1, 8, 32, 16)
    key[0, 0, poisoned] = torch.nan
    assert bsa.block_sparse_attention(query, key, value, backend="xla").isnan().all()


def test_dropout_does_not_depend_on_the_size_of_a_step(monkeypatch):
    tensors = reference.inputs(2, 2, 130, 300, 16)

    def run(mask):
        def attend(*leaves):
            torch.manual_seed(0)
            return bsa.block_sparse_attention(*leaves, mask, 0.3, return_lse=True, backend="xla")

        return reference.with_gradients(attend, tensors)

    whole = run(None)
    monkeypatch.setattr(blocking, "WIDEST", TILE)
    # The same pairs under another name, which no cached executable answers to.
    torch.testing.assert_close(run(masks.sliding_window(left=1234, right=1234)), whole)
