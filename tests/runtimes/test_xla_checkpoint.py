"""Which kind of checkpoint saves memory on the xla device, by the TPU compiler's count."""

import functools

import pytest
import torch
import torch.utils.checkpoint

import torch_bsattn as bsa
from tests.support import hf_models

torch_xla = pytest.importorskip("torch_xla")
pytestmark = [pytest.mark.xla, pytest.mark.libtpu]
LAYERS = 3


def test_only_torch_xlas_checkpoint_lowers_the_peak():
    from torch_xla.utils.checkpoint import checkpoint

    x = torch.ones(1024, 1, 128, 128, dtype=torch.bfloat16, device="xla", requires_grad=True)

    def layer(x):
        return bsa.block_sparse_attention(x.sin(), x.cos(), x.tanh(), is_causal=True)

    def peak(wrap):
        report = bsa.check_tpu(lambda: functools.reduce(lambda y, _: wrap(layer, y), range(LAYERS), x).sum().backward())
        return report.peak_hbm_bytes

    plain = peak(lambda function, y: function(y))
    assert peak(functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)) > 0.95 * plain
    assert peak(checkpoint) < 0.75 * plain


def test_checkpoint_module_lowers_a_transformers_models_peak_and_keeps_its_gradients():
    from torch_xla.distributed.fsdp import checkpoint_module

    def model_with(wrap):
        model = hf_models.build("llama", num_hidden_layers=LAYERS).to("xla").train()
        for layer in model.model.layers:
            wrap(layer)
        return model

    def run(model):
        packing = hf_models.positions_of([13, 27], [40]).to("xla")
        return model(hf_models.text().to("xla"), position_ids=packing, use_cache=False).logits

    def peak(model):
        """On v4, whose small VMEM cannot hide activations of this size from HBM."""
        ids, model = torch.zeros(128, 128, dtype=torch.int32, device="xla"), model.bfloat16()
        return bsa.check_tpu(lambda: model(ids, use_cache=False).logits.sum().backward(), chip="v4").peak_hbm_bytes

    plain, wrapped = model_with(lambda layer: layer), model_with(checkpoint_module)
    torch.testing.assert_close(*(hf_models.logits_and_gradients(model, run) for model in (plain, wrapped)))
    assert peak(wrapped) < 0.75 * peak(plain)
