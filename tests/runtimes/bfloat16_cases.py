"""What test_xla_labels.py runs in processes where torch_xla stores float32 as bfloat16."""

import os
from unittest import mock

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.target import Target
from tests.support.reference import assert_as_accurate, dense_attention, inputs, positions, with_gradients
from torch_bsattn import masks
from torch_bsattn._transports import torch_xla as transport

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_attention(dtype):
    q, kv = positions(200)
    ids, slopes = torch.arange(200) // 70, torch.tensor([0.25, 0.125])
    tensors = [*inputs(1, 2, 200, kv_heads=1, dtype=BF16), torch.tensor([0.5, -1.0], dtype=BF16)]
    mask, on_device = masks.causal() & masks.documents(ids.to("xla")), slopes.to("xla")

    def ours(*leaves):
        options = {"enable_gqa": True, "sinks": leaves[3], "return_lse": True}
        return bsa.block_sparse_attention(
            *leaves[:3], mask, score_mod=lambda s, b, h, i, j: s + on_device[h] * (j - i), **options
        )

    def dense(*leaves):
        allowed = (kv <= q) & (ids[q] == ids[kv])
        return dense_attention(*leaves, allowed=allowed, modify=lambda s: s + slopes[:, None, None] * (kv - q))

    got = with_gradients(ours, [x.to(dtype).to("xla") for x in tensors])
    exact, plain = with_gradients(dense, [x.double() for x in tensors]), with_gradients(dense, tensors)
    assert [x.dtype for x in (got[0], *got[2:])] == [dtype] * 5
    for name, *three in zip(("out", "lse", "d_query", "d_key", "d_value", "d_sinks"), got, exact, plain, strict=True):
        assert_as_accurate(name, *three, BF16)
    assert (got[1] - exact[1]).abs().max() < 1e-5  # lse keeps its 32 bits


def test_matmul():
    blocks, dense, first = torch.randn(1, 8, 8).bfloat16(), torch.randn(8, 4).bfloat16(), torch.zeros(1).long()
    leaves = [x.float().to("xla").requires_grad_() for x in (blocks, dense)]
    out = bsa.block_sparse_matmul(leaves[0], first.to("xla"), first.to("xla"), leaves[1], num_rows=8)
    out.sum().backward()
    torch.testing.assert_close(out.cpu(), (blocks[0] @ dense).float(), rtol=2**-7, atol=0)
    torch.testing.assert_close(leaves[0].grad.cpu(), dense.sum(1).float().expand(1, 8, 8), rtol=2**-7, atol=0)


def test_integer_division():
    """torch_xla divides integers in floating point, which here has 8 bits."""
    times = torch.arange(96) * 1_234_567_891_234
    on_device = times.to("xla")
    mask = masks.from_mask_mod(lambda b, h, i, j: on_device[i] // 1_000_003 % 7 == on_device[j] // 1_000_003 % 7)
    labels = times // 1_000_003 % 7
    assert torch.equal(mask.to_dense(1, 1, 96, 96)[0, 0].cpu(), labels[:, None] == labels)


@pytest.mark.libtpu
def test_the_kernels_are_bfloat16s():
    """Those of float32 take six times as long."""
    x = torch.ones(1, 1, 128, 128).to("xla").requires_grad_()
    report = bsa.check_tpu(lambda: bsa.block_sparse_attention(x, x, x, is_causal=True).sum().backward())
    calls = [line for line in report.hlo.splitlines() if 'custom_call_target="tpu_custom_call"' in line]
    assert len(calls) == 2
    assert all("bf16[1,1,128,128]" in call and "f32[1,1,128,128]" not in call for call in calls)


def train(folder):
    """On the mock of a TPU host, where accelerate sets XLA_USE_BF16. The kernels are the CPU's, so that they run."""
    from tests.support import hf_models

    transformers = hf_models.transformers
    rows = [{"input_ids": ids, "labels": ids} for ids in hf_models.text(batch=2)]
    options = {"max_steps": 6, "learning_rate": 1e-2, "logging_steps": 1, "save_strategy": "no", "report_to": []}

    def losses(implementation):
        arguments = transformers.TrainingArguments(folder, bf16=True, optim="adamw_torch", **options)
        model = hf_models.build("llama", implementation, num_hidden_layers=1)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        assert model.device.type == "xla"
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])

    with mock.patch.object(transport, "runtime_target", return_value=Target("cpu")):
        ours, eager = losses("bsattn"), losses("eager")
    assert os.environ["XLA_USE_BF16"] == "1"
    assert bsa._transports.labels.stored_dtype(torch.ones(2).to("xla")) == BF16
    assert ours[-1] < 0.6 * ours[0]
    torch.testing.assert_close(ours, eager, rtol=0, atol=4 * 2**-7 * ours[0].item())  # the loss itself is bfloat16
