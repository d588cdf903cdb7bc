"""For tests of what a process does once: imports, starting a backend, SPMD."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent

# For a process that takes no chip. Whatever it is not told here, libtpu or torch_xla asks a cloud metadata server.
OFF_THE_CHIP = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
SOME_HOST = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}

# What importing torch_xla or JAX leaves in the environment of a TPU host, and what conftest.py does anywhere.
_INHERITED = (
    *("PJRT_DEVICE", "JAX_PLATFORMS", "LIBTPU_INIT_ARGS", "ALLOW_MULTIPLE_LIBTPU_LOAD", "BSATTN_TEST_TPU"),
    *("TPU_ML_PLATFORM", "TPU_ML_PLATFORM_VERSION", "ENABLE_RUNTIME_UPTIME_TELEMETRY", *SOME_HOST),
)


def run_python(code, *, cwd=ROOT, **variables):
    """Runs code in a new interpreter, on the CPU, and returns its output. A variable set to None is unset."""
    environment = {**SOME_HOST, **os.environ, **OFF_THE_CHIP, **variables}
    environment = {name: value for name, value in environment.items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-4000:]
    return result.stdout


def run_on_tpu_host(code, chip="v5e", **variables):
    """The same, from a new shell on the mock of a host with four of these chips."""
    path = os.pathsep.join([str(ROOT / "tests/tpu_host"), str(ROOT)])
    return run_python(code, **{**dict.fromkeys(_INHERITED), "PYTHONPATH": path, "MOCK_TPU": chip, **variables})
