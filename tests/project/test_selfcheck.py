"""`python -m torch_bsattn`."""

import dataclasses
import functools
import getpass
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.backends.tpu import list_plan
from jax_kernels.target import CHIPS
from tests.support.isolated import ROOT, run_on_tpu_host
from torch_bsattn import __main__ as command
from torch_bsattn._selfcheck import families, machine, supervisor, trials, worker
from torch_bsattn._selfcheck.report import Findings, anonymous

CPU = machine.Machine("PyTorch", "cpu", None)
HAS_ACCELERATOR = machine.libtpu.chips_on_bus()[0] or torch.cuda.is_available()


def supervised(code, **options):
    """The report of a worker that runs `code`."""
    start = f"import json; tell = lambda *event: print({worker.MARK!r} + json.dumps(event), flush=True); "
    return supervisor.run(lambda line: None, [sys.executable, "-c", start + code], **options)


SHORT = """
from torch_bsattn._selfcheck import trials, worker
trials._COMPARED_LENGTH, trials._CPU_LENGTH, trials._MOST_STEPS = 128, 128, 1
trials.COMPARED, trials.TIMED = [trials.COMPARED[n] for n in (1, 3, 5)], ["documents"]
worker.main()
"""


def assert_all_holds_on_a_cpu(status, printed, progress, timed):
    found = json.loads(printed)
    assert (status, found.pop("ok"), found["failures"]) == (0, True, [])
    assert found["versions"]["torch"] == importlib.metadata.version("torch")
    assert {row["dtype"] for row in found["accuracy"]} == {"bfloat16", "float16", "float32"}
    assert all(0 < row["error"] <= row["limit"] for row in found["accuracy"])
    assert [row["mask"] for row in found["times"] if row["ours_ms"] and row["sdpa_ms"]] == list(timed)
    assert len(re.findall(r"^\[ *\d+ s\] ", progress, re.MULTILINE)) == 1 + len(found["accuracy"]) + len(timed)
    assert re.search(
        r"found no accelerator.*documents +float32.*SDPA.*All checks held", str(Findings(**found)), re.DOTALL
    )


@pytest.mark.xla  # the stack that also has a runtime to pass over
@pytest.mark.skipif(HAS_ACCELERATOR, reason="it would take the accelerator")
def test_on_a_cpu_all_holds_and_it_says_that_it_found_no_accelerator(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(supervisor, "run", functools.partial(supervisor.run, command=[sys.executable, "-c", SHORT]))
    assert_all_holds_on_a_cpu(command.main(["--json"]), *capsys.readouterr(), ["documents"])


@pytest.mark.release
@pytest.mark.skipif(HAS_ACCELERATOR, reason="it would take the accelerator")
def test_the_command_at_its_full_sizes(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # unoptimised code is slow at its sizes
    run = subprocess.run([sys.executable, "-m", "torch_bsattn", "--json"], cwd=ROOT, capture_output=True, text=True)
    assert_all_holds_on_a_cpu(run.returncode, run.stdout, run.stderr, trials.TIMED)


@pytest.mark.release
@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_holds_on_a_lazy_device_as_on_the_cpu(name, device):
    family, found = families.FAMILIES[name], dataclasses.replace(CPU, device=device.type)
    row = trials.compare(found, family.build(found.device), family.dtype)
    assert 0 < row["error"] <= row["limit"]


@pytest.mark.release
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("name", "is_by_query"), [("chosen blocks", False), ("chosen keys", True)])
def test_the_families_of_lists_reach_their_own_kernels(name, is_by_query, chip):
    trial = families.FAMILIES[name].build("cpu")
    with mock.patch.object(list_plan, "Sheets", wraps=list_plan.Sheets) as sheets:
        bsa.estimate(trial.ours, *(x.bfloat16() for x in trial.leaves.values()), chip=chip)
    assert {call.args[1].is_by_query for call in sheets.call_args_list} == {is_by_query}


ON_A_TPU = """
import os, sys
from torch_bsattn._selfcheck import families, machine, trials, worker
machine.find = lambda: machine.Machine("a runtime", "cpu", "a chip", "v5e")
trials.COMPARED = trials.TIMED = ()

def refuses(device):
    raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem")

def errs(device):
    trial = families.FAMILIES["matmuls"].build(device)
    return trial._replace(ours=lambda *leaves: -trial.ours(*leaves))

builds = {"wide heads": lambda device: os._exit(134), "blocks": refuses, "long keys": errs}
worker.FAMILIES = {name: families.FAMILIES[name]._replace(build=build) for name, build in builds.items()}
worker.FAMILIES["matmuls"] = families.FAMILIES["matmuls"]
worker.main()
"""


@pytest.mark.default_stack
@pytest.mark.release
def test_a_family_that_fails_gets_its_way_round_and_the_others_are_still_tried(monkeypatch):
    monkeypatch.chdir(ROOT)
    report = supervisor.run(lambda line: None, [sys.executable, "-c", ON_A_TPU])
    wanted = {"wide heads": "status 134", "blocks": "space vmem", "long keys": "is off by"}
    for failure, (name, cause) in zip(report.failures, wanted.items(), strict=True):
        assert failure["step"] == f"trying the kernels for {name}"
        assert cause in failure["cause"]
        assert failure["remedy"].startswith(f'Pass backend="xla" to {families.FAMILIES[name].calls}.')
    assert [(row["mask"], row["ok"]) for row in report.accuracy] == [("long keys", False), ("matmuls", True)]


@pytest.mark.default_stack
@pytest.mark.release
def test_a_tpus_time_stands_beside_the_modelled_one(monkeypatch):
    monkeypatch.setattr(trials, "_milliseconds", lambda attend, tensors: 7.0)
    row = trials.time(machine.Machine("a runtime", "cpu", "a chip", "v5e"), "window + global")
    floor_ms = 1e3 * 4 * 8192 * 512 * 128 * 14 / 197e12  # its pairs at the matrix unit's peak
    assert floor_ms < row["modelled_ms"] < 4 * floor_ms
    assert re.search(rf"ours +modelled +SDPA.*\n.* 7\.00 +{row['modelled_ms']:.2f} +7\.00", str(Findings(times=[row])))


@pytest.mark.xla
def test_a_comparison_on_the_xla_device_leaves_its_precision_as_it_was():
    from torch_xla import backends

    before = backends.get_mat_mul_precision()
    trial = families.FAMILIES["documents"].build("xla")
    assert trials.compare(machine.Machine("torch_xla", "xla", "a chip"), trial, torch.float32)["ok"]
    assert backends.get_mat_mul_precision() == before


FAULTS = {
    "output": lambda attend, query, key, value: attend(query, key, value) + 1e-4,
    "d_key": lambda attend, query, key, value: attend(query, key + 1e-4 * (key - key.detach()), value),
    "d_value": lambda attend, query, key, value: attend(query, key, value.register_hook(torch.log) and value),
}


@pytest.mark.parametrize("result", FAULTS)
def test_a_wrong_result_fails_by_name(result, monkeypatch, capsys):
    def faulty(query, key, value, mask, **options):
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return FAULTS[result](lambda *x: sdpa(*x, is_causal=True, enable_gqa=True), query, key, value)

    monkeypatch.setattr(families, "block_sparse_attention", faulty)
    monkeypatch.setattr(trials, "_COMPARED_LENGTH", 128)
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
