"""For tests of what a process does once: imports, starting a backend, SPMD."""

import ast
import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]

# For a process that takes no chip. Whatever it is not told here, libtpu or torch_xla asks a cloud metadata server.
OFF_THE_CHIP = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
SOME_HOST = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
RARE_COLLECTIONS = (50_000, 20, 20)  # importing and tracing make millions of objects, which the collector would walk

# What importing torch_xla or JAX leaves in the environment of a TPU host, and what conftest.py does anywhere.
_INHERITED = (
    *("PJRT_DEVICE", "JAX_PLATFORMS", "LIBTPU_INIT_ARGS", "ALLOW_MULTIPLE_LIBTPU_LOAD", "BSATTN_TEST_TPU"),
    *("TPU_ML_PLATFORM", "TPU_ML_PLATFORM_VERSION", "ENABLE_RUNTIME_UPTIME_TELEMETRY", *SOME_HOST),
)


def run_python(code, *, cwd=ROOT, **variables):
    """Runs code in a new interpreter, on the CPU, and returns its output. A variable set to None is unset."""
    environment = {**SOME_HOST, **os.environ, **OFF_THE_CHIP, **variables}
    environment = {name: value for name, value in environment.items() if value is not None}
    command = [sys.executable, "-c", f"import gc; gc.set_threshold{RARE_COLLECTIONS}\n{textwrap.dedent(code)}"]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-4000:]
    return result.stdout


def run_on_tpu_host(code, chip="v5e", **variables):
    """The same, from a new shell on the mock of a host with four of these chips."""
    path = os.pathsep.join([str(ROOT / "tests/support/tpu_host"), str(ROOT)])
    return run_python(code, **{**dict.fromkeys(_INHERITED), "PYTHONPATH": path, "MOCK_TPU": chip, **variables})


def reported_one_by_one(path, prelude="", arguments=(), **variables):
    """A test for each test function of a file that needs a process of its own. The file is run once for them all."""
    functions = [node for node in ast.walk(ast.parse((ROOT / path).read_text())) if isinstance(node, ast.FunctionDef)]

    @functools.cache
    def results(is_release):
        chosen = ["-m", "not release"] if not is_release else [] if "--noconftest" in arguments else ["--release"]
        with tempfile.TemporaryDirectory() as folder:
            command = ["-q", "--tb=short", f"--junitxml={folder}/results.xml", *arguments, *chosen, path]
            try:
                run_python(f"{prelude}\nimport pytest; pytest.main({command})", **variables)
            except AssertionError as crash:
                return crash
            return list(ElementTree.parse(f"{folder}/results.xml").iter("testcase"))

    def marks(function):
        return [pytest.mark.release] * ("pytest.mark.release" in map(ast.unparse, function.decorator_list))

    @pytest.mark.parametrize("name", [pytest.param(x.name, marks=marks(x)) for x in functions if x.name[:5] == "test_"])
    def test(name, request):
        found = results(request.config.getoption("--release"))
        assert isinstance(found, list), f"the process died: {found}"
        cases = [case for case in found if case.get("name").partition("[")[0] == name]
        problems = [f"{case.get('name')}\n{part.text}" for case in cases for part in case if part.tag != "skipped"]
        assert cases, "it did not run"
        assert not problems, "\n".join(problems)
        if all(len(case) for case in cases):
            pytest.skip(cases[0][0].get("message"))

    return test
