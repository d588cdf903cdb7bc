"""Several devices: torch_xla's SPMD, and one process for each chip."""

import pytest

from tests.support.isolated import reported_one_by_one, run_python

pytestmark = pytest.mark.xla

# These programs are tiny, and XLA:CPU would take far longer to optimise them than to run them.
QUICK_COMPILES = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"

LAUNCHED = """
import jax, torch, torch_xla
from jax._src import xla_bridge

taken = []
xla_bridge.register_backend_factory("tpu", lambda: taken.append(True), priority=300)  # in place of libtpu

import torch_bsattn as bsa
from torch_bsattn import masks

attention = bsa.BlockSparseAttention(masks.causal() & masks.documents(torch.arange(64) // 32))
assert not torch_xla._XLAC._xla_runtime_is_initialized()  # in the parent, and in each process that it spawns


def replica(index):
    value = (index + torch.arange(64.0))[:, None].repeat(1, 1, 1, 16).to(torch_xla.device()).requires_grad_()
    zeros = torch.zeros_like(value)
    out = attention(zeros, zeros, value)
    out[0, 0, 33].sum().backward()
    torch_xla.sync()
    assert out.cpu()[0, 0, 33, 0] == index + 32.5
    assert value.grad.cpu()[0, 0, :, 0].nonzero().flatten().tolist() == [32, 33]
    assert not taken and not xla_bridge.backends_are_initialized()
    print(f"replica {index} on {out.device}", flush=True)


if __name__ == "__main__":
    torch_xla.launch(replica)
    assert not taken and not torch_xla._XLAC._xla_runtime_is_initialized()
"""


test_on_four_devices = reported_one_by_one(
    "tests/runtimes/spmd_cases.py",
    "import torch_xla; torch_xla.runtime.use_spmd()",
    CPU_NUM_DEVICES="4",
    XLA_FLAGS=QUICK_COMPILES,
    BSATTN_TEST_TPU=None,
)


@pytest.mark.release
def test_launch_leaves_the_devices_to_its_replicas(tmp_path):
    script = tmp_path / "launched.py"
    script.write_text(LAUNCHED)
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    output = run_python(code, CPU_NUM_DEVICES="2", XLA_FLAGS=QUICK_COMPILES, JAX_PLATFORMS=None)
    assert "replica 0 on xla:0" in output
    assert "replica 1 on xla:1" in output
