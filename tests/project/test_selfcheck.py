"""`python -m torch_bsattn`."""

import getpass
import importlib.metadata
import json
import platform
import re
import subprocess
import sys

import pytest
import torch

from tests.support.isolated import ROOT, run_on_tpu_host
from torch_bsattn import __main__ as command
from torch_bsattn._selfcheck import machine, supervisor, trials, worker
from torch_bsattn._selfcheck.report import Findings, anonymous

CPU = machine.Machine("PyTorch", "cpu", None)
HAS_ACCELERATOR = machine.libtpu.chips_on_bus()[0] or torch.cuda.is_available()


def supervised(code, **options):
    """The report of a worker that runs `code`."""
    start = f"import json; tell = lambda *event: print({worker.MARK!r} + json.dumps(event), flush=True); "
    return supervisor.run(lambda line: None, [sys.executable, "-c", start + code], **options)


@pytest.mark.xla  # it takes a minute, so only on the stack that also has a runtime to pass over
@pytest.mark.skipif(HAS_ACCELERATOR, reason="it would take the accelerator")
def test_on_a_cpu_all_holds_and_it_says_that_it_found_no_accelerator(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # unoptimised code is slow at its sizes
    run = subprocess.run([sys.executable, "-m", "torch_bsattn", "--json"], cwd=ROOT, capture_output=True, text=True)
    found = json.loads(run.stdout)
    assert (run.returncode, found.pop("ok"), found["failures"]) == (0, True, [])
    assert found["versions"]["torch"] == importlib.metadata.version("torch")
    assert {row["dtype"] for row in found["accuracy"]} == {"bfloat16", "float16", "float32"}
    assert all(0 < row["error"] <= row["limit"] for row in found["accuracy"])
    assert [row["mask"] for row in found["times"] if row["ours_ms"] and row["sdpa_ms"]] == list(trials.TIMED)
    assert len(re.findall(r"^\[ *\d+ s\] ", run.stderr, re.MULTILINE)) == 1 + len(trials.COMPARED) + len(trials.TIMED)
    assert re.search(r"found no accelerator.*causal +float32.*SDPA.*All checks held", str(Findings(**found)), re.DOTALL)


@pytest.mark.xla
def test_a_comparison_on_the_xla_device_leaves_its_precision_as_it_was():
    from torch_xla import backends

    before = backends.get_mat_mul_precision()
    assert trials.compare(machine.Machine("torch_xla", "xla", "a chip"), "documents", torch.float32)["ok"]
    assert backends.get_mat_mul_precision() == before


FAULTS = {
    "output": lambda attend, query, key, value: attend(query, key, value) + 1e-4,
    "d_key": lambda attend, query, key, value: attend(query, key + 1e-4 * (key - key.detach()), value),
    "d_value": lambda attend, query, key, value: attend(query, key, value.register_hook(torch.log) and value),
}


@pytest.mark.parametrize("result", FAULTS)
def test_a_wrong_result_fails_by_name(result, monkeypatch, capsys):
    def faulty(*tensors, attn_mask, enable_gqa):
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return FAULTS[result](lambda *x: sdpa(*x, is_causal=True, enable_gqa=True), *tensors)

    monkeypatch.setattr(trials, "block_sparse_attention", faulty)
    monkeypatch.setattr(trials, "COMPARED", [("causal", torch.float32)])
    monkeypatch.setattr(trials, "TIMED", [])
    worker.check(CPU)
    lines = capsys.readouterr().out
    report = supervised(f"print({lines!r}); tell('done', None)")
    monkeypatch.setattr(supervisor, "run", lambda show: report)
    assert command.main([]) == 1
    assert re.search(
        f"FAILED +comparing causal.*\ncause +{result} is off by.*\nremedy +Do not", capsys.readouterr().out
    )


def test_a_crash_is_reported_with_its_step_its_cause_and_a_remedy():
    words = "F0101 12:00 tpu.cc:7] The TPU is already in use by process with pid 7"
    report = supervised(f"import os; tell('step', 'opening'); print({words!r} + '\\n @ 0x1' * 9); os._exit(134)")
    (failure,) = report.failures
    assert (failure["step"], failure["cause"]) == ("opening", f"the process ended with status 134: {words}")
    assert "Another process holds the chip" in failure["remedy"]


def test_a_hang_is_reported():
    (failure,) = supervised("import time; time.sleep(600)", step_seconds=0.5).failures
    assert "nothing happened" in failure["cause"]
    assert "several hosts" in failure["remedy"]


def test_no_host_or_user_name_is_reported(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "t1v-n-9-w-0.europe.internal")
    monkeypatch.setattr(getpass, "getuser", lambda: "someone")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "slice-a,slice-b")
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=/scratch/team/dump")
    said = "someone@t1v-n-9-w-0 at 10.128.0.7 lost slice-b in /home/other/env/x.py, /dev/vfio/0, libtpu 0.0.53.1"
    report = supervised(f"tell('failure', [{said!r}, '']); tell('warning', {said!r}); tell('done', None)")
    wanted = "<user>@<host> at <address> lost <host> in .../x.py, /dev/vfio/0, libtpu 0.0.53.1"
    assert [report.failures[0]["cause"], *report.warnings] == [wanted, wanted]
    assert report.settings["XLA_FLAGS"] == "--xla_dump_to=.../dump"
    assert anonymous(r"C:\Users\other\x.py") == r"...\x.py"


FIND = """
from torch_bsattn._selfcheck import machine
try:
    print(machine.find())
except machine.Unfit as unfit:
    print(*unfit.args)
"""


@pytest.mark.xla
@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("chip", "variables", "words"),
    [
        ("v6e", {}, "runtime='torch_xla', device='xla', chip='4 x TPU v6e'"),
        ("v5e", {"PJRT_DEVICE": "CPU"}, "4 x TPU v5e, and PJRT_DEVICE=CPU keeps torch_xla off it. Set PJRT_DEVICE=TPU"),
        ("tpu7x", {}, "Install torch-bsattn's torch-tpu extra for TorchTPU."),
    ],
)
def test_on_a_tpu_host_with_torch_xla(chip, variables, words):
    assert words in run_on_tpu_host(FIND, chip, **variables)


@pytest.mark.torch_tpu
def test_a_chip_that_torch_tpu_cannot_open_fails_rather_than_being_passed_over():
    output = run_on_tpu_host("from torch_bsattn.__main__ import main; print('status', main([]))", "v6e")
    assert re.search(r"FAILED +finding the accelerator\ncause +\S.*\nremedy +\S.*status 1", output, re.DOTALL)
    assert "found no accelerator" not in output
