"""torchax and TorchTPU. TorchTPU has no CPU mode, so its tests reach the compiler and not the numbers."""

import importlib

import jax
import pytest
import torch

import torch_bsattn as bsa
from benchmarks.model.tpu_compile import compile_for
from jax_kernels.target import CHIPS, Target
from tests.support.isolated import reported_one_by_one, run_python
from torch_bsattn import _transports, masks
from torch_bsattn._operator import operators

test_torchax = pytest.mark.torchax(
    reported_one_by_one("tests/runtimes/torchax_cases.py", arguments=["--noconftest"], JAX_NUM_CPU_DEVICES="4")
)


@pytest.fixture
def lowered_by_torch_tpu(monkeypatch):
    """Sends meta tensors down the TorchTPU transport, and collects what its operator exports."""
    exports = []
    export = jax.export.export

    def recording_export(*args, **kwargs):
        def lower(*arrays, **options):
            exports.append(export(*args, **kwargs)(*arrays, **options))
            return exports[-1]

        return lower

    monkeypatch.setattr(jax.export, "export", recording_export)
    transport = importlib.reload(importlib.import_module("torch_bsattn._transports.torch_tpu"))
    monkeypatch.setattr(jax.export, "export", export)
    monkeypatch.setattr(_transports, "_transport", lambda device_type: transport)
    for name in ("forward", "backward"):  # our operators would answer for meta tensors themselves
        monkeypatch.setattr(operators, name, getattr(operators, name)._init_fn)
    return exports


@pytest.mark.torch_tpu
@pytest.mark.parametrize("chip", ["v5e", "v6e", "tpu7x"])
def test_torch_tpu_lowers_forward_and_backward_to_kernels_that_compile(lowered_by_torch_tpu, chip):
    query, key, value = (
        torch.empty(2, heads, 512, 128, dtype=torch.bfloat16, device="meta", requires_grad=True) for heads in (4, 2, 2)
    )
    mask = masks.causal() & masks.documents(torch.empty(2, 512, dtype=torch.int64, device="meta"))
    with _transports.override_target(Target("tpu", CHIPS[chip])):
        out = bsa.block_sparse_attention(query, key, value, mask, enable_gqa=True)
        assert len(lowered_by_torch_tpu) == 1
        out.sum().backward()

    assert (out.shape, out.dtype) == (query.shape, query.dtype)
    assert all((x.grad.shape, x.grad.dtype) == (x.shape, x.dtype) for x in (query, key, value))
    assert len(lowered_by_torch_tpu) == 2
    for exported in lowered_by_torch_tpu:
        assert "tpu_custom_call" in compile_for(chip, exported.call, list(exported.in_avals)).as_text()


@pytest.mark.torch_tpu
def test_torch_tpu_tensors_go_through_autograd_and_torch_compile():
    run_python(
        """
        import torch
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd
        from torch._subclasses import FakeTensorMode
        from torch_tpu import _loader

        _loader._init_device("tpu")  # which it does by itself only on a TPU host

        import torch_bsattn as bsa
        from torch_bsattn import _transports

        graphs = []

        def record(graph, _):
            graphs.append(graph.code)
            return make_boxed_func(graph)

        attention = bsa.BlockSparseAttention(bsa.masks.causal())
        backend = aot_autograd(fw_compiler=record, bw_compiler=record)
        compiled = torch.compile(attention, backend=backend, fullgraph=True)
        with FakeTensorMode():
            x = torch.empty(1, 2, 256, 128, device="tpu")
            assert _transports.target_for(x).platform == "tpu"
            results = [compiled(x, x, x), attention(x.requires_grad_(), x, x)]
            assert results[1].grad_fn is not None
            results += _transports.call(lambda static, target, x: (x,), None, [x])
            assert all((result.shape, result.device) == (x.shape, x.device) for result in results)

        # With no chip, autograd's engine cannot run on the tpu device, even for fake tensors.
        x = torch.empty(1, 2, 256, 128, device="meta", requires_grad=True)
        compiled(x, x, x).sum().backward()
        assert x.grad.shape == x.shape
        on_tpu, forward, backward = graphs
        assert "torch_bsattn.attention_forward" in on_tpu and "torch_bsattn.attention_forward" in forward
        assert "torch_bsattn.attention_backward" in backward
        """
    )
