"""On xla tensors, attention is part of torch_xla's one lazy graph."""

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.target import CHIPS, Target
from tests.support import toy_kernels, xla_activity
from tests.support.isolated import run_python
from tests.support.reference import check, inputs, positions
from torch_bsattn import _transports, masks

torch_xla = pytest.importorskip("torch_xla")
pytestmark = pytest.mark.xla


def test_the_record_shows_every_kind_of_activity():
    x = torch.arange(37.0).to("xla")
    torch_xla.sync(wait=True)
    with xla_activity.recorded() as activity:
        (x.cos() * x).sum().item()
    assert activity.pop("fallbacks") == ["aten::_local_scalar_dense"]
    assert activity == {"executions": 1, "compiles": 1, "read_backs": 1}


@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
def test_a_training_step_is_one_execution_with_no_recompile_read_back_or_fallback(backend):
    projection = torch.nn.Linear(16, 48).to("xla")
    optimizer = torch.optim.SGD(projection.parameters(), lr=0.1)
    attention = bsa.BlockSparseAttention(masks.sliding_window(left=100), backend=backend)

    def step(index):
        tokens = torch.randn(1, 1, 256, 16).to("xla")
        ids = (torch.arange(256) // (30 + 7 * index)).to("xla")
        optimizer.zero_grad()
        attention(*projection(tokens).chunk(3, -1), masks.documents(ids)).square().mean().backward()
        optimizer.step()
        torch_xla.sync(wait=True)

    torch_xla.sync(wait=True)
    step(0)
    before = projection.weight.cpu()
    with xla_activity.recorded() as activity:
        for index in range(1, 4):
            step(index)
    assert activity == {"executions": 3}
    assert not torch.equal(projection.weight.cpu(), before)


def test_in_eager_mode_a_computation_with_several_results_runs_once():
    x = torch.arange(8.0).to("xla")
    torch_xla.sync(wait=True)
    with torch_xla.experimental.eager_mode_context(True), xla_activity.recorded() as activity:
        results = _transports.call(powers, None, [x])
        assert torch_xla.experimental.is_eager_mode()
        assert not any(torch_xla._XLAC._check_tensor_need_materialization(list(results)))
    assert activity["executions"] == 1
    assert [result[3].item() for result in results] == [9, 27, 81]


def powers(static, target, x):
    return x**2, x**3, x**4


def test_in_eager_mode_attention_gives_the_same_results():
    tensors, (q, kv) = inputs(q_len=64), positions(64)
    with torch_xla.experimental.eager_mode_context(True):
        check(tensors, masks.causal(), kv <= q, device="xla")


def tpu_graph_hash(device="xla"):
    x = torch.ones(8, 128).to(device)
    with _transports.override_target(Target("tpu", CHIPS["v5e"])):
        return torch_xla._XLAC._get_graph_hash(list(_transports.call(toy_kernels.forward, None, [x]))).hex()


@pytest.mark.release
def test_the_graph_hash_depends_on_neither_the_caller_nor_the_process():
    _transports.call(powers, None, [torch.ones(3).to("xla")])  # so that this process has a history
    first = tpu_graph_hash()
    assert first in run_python("from tests.runtimes.test_splice import tpu_graph_hash; print(tpu_graph_hash())")


@pytest.mark.libtpu
def test_tpu_kernels_are_not_spliced_for_a_libtpu_that_cannot_read_them(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"libtpu": "0.0.17", "jax": "0.7.1"}.get)
    x = torch.ones(16, 256).to("xla")
    with _transports.override_target(Target("tpu")), pytest.raises(ValueError, match=r"libtpu 0\.0\.17"):
        _transports.call(toy_kernels.forward, None, [x])
