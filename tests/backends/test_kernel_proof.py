"""That `python -m kernel_proof` refuses what a TPU refuses, passes what it takes, and keeps its ledger."""

import dataclasses
import inspect
import re
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl

from jax_kernels.backends import softmax
from jax_kernels.backends.tpu import backward, forward
from jax_kernels.target import CHIPS, UNKNOWN_CHIP
from kernel_proof import __main__ as command
from kernel_proof import cases, layout, ledger, memory, precedents, proof, rules, shipped
from kernel_proof.lowering import lower
from kernel_proof.module import ROOT
from tests.support.refused_kernels import BF16, F32, REPORTS, array, elementwise
from torch_bsattn import masks
from torch_bsattn._selfcheck import families

pytestmark = pytest.mark.default_stack
MATMUL = next(case for case in cases.CASES if case.name == "odd blocks")


@pytest.fixture(scope="module")
def passes():
    if jax.__version__ != layout.VERSION:
        pytest.skip("this jaxlib has no layout passes")
    with layout.Passes() as started:
        yield started


def found(passes, chip, build):
    try:
        kernels = proof.lower_built(chip, build)
    except Exception as error:
        return [proof.refusal(error)]
    assert kernels
    return [finding for kernel in kernels for finding in proof.findings(kernel, passes, precedents.read())]


@pytest.mark.parametrize("report", REPORTS.values(), ids=REPORTS)
def test_a_kernel_that_failed_on_a_tpu_is_refused_with_its_line(passes, report):
    lines = {finding.where for finding in found(passes, report.chip, report.build) if finding.rule == report.rule}
    assert lines
    assert all(re.fullmatch(r"tests/support/refused_kernels\.py:\d+", line) for line in lines)
    if inspect.signature(report.build).parameters:
        assert found(passes, report.chip, partial(report.build, is_mended=True)) == []


ATTENTION = {name: built for name, *built in shipped.of_jax() if "bfloat16" in name and "64" not in name}


@pytest.mark.parametrize("name", ATTENTION)
def test_the_attention_kernels_of_jax_pass(passes, name):
    assert found(passes, *ATTENTION[name]) == []


def rows_at_run_time(mark):
    def kernel(source, result):
        result[...] = source[pl.ds(mark(pl.program_id(0) % 16), 8)]

    return pl.pallas_call(kernel, array(F32, 8, 128), grid=(2,)), array(F32, 32, 128)


def every_other_row(dtype, width):
    def kernel(source, result):
        result[...] = source[pl.ds(0, 16, 2)]

    return pl.pallas_call(kernel, array(dtype, 16, width)), array(dtype, 32, width)


def summed_into_the_output(begins):
    def kernel(source, result):
        if begins:
            pl.when(pl.program_id(0) == 0)(lambda: result.__setitem__(..., source[...]))
        result[...] += source[...]

    return pl.pallas_call(kernel, array(F32, 8, 128), grid=(2,), input_output_aliases={0: 0}), array(F32, 8, 128)


@pytest.mark.parametrize(
    ("built", "broken"),
    [
        (rows_at_run_time(lambda row: row), ["aligned index"]),
        (rows_at_run_time(lambda row: row * 8 + 4), ["aligned index"]),
        (rows_at_run_time(lambda row: pl.multiple_of(row, 8)), []),
        (every_other_row(BF16, 128), ["stride"]),
        (every_other_row(F32, 256), ["stride"]),
        (every_other_row(F32, 128), []),
        (summed_into_the_output(begins=False), ["write first"]),
        (summed_into_the_output(begins=True), []),
    ],
)
def test_each_side_of_a_rule(built, broken):
    (kernel,), _ = lower(CHIPS["v5e"], *built)
    assert [finding.rule for finding in rules.check(kernel)] == broken


def test_a_form_from_a_later_chip_is_no_precedent_for_an_earlier_one():
    x, known = array(F32, 8, 128), {}
    old, same, new = (lower(CHIPS[chip], *elementwise(jnp.exp, x, x))[0][0] for chip in ("v4", "v5e", "v6e"))
    precedents.add(known, same, "theirs", is_ours=False)
    assert [any(precedents.check(kernel, known)) for kernel in (old, same, new)] == [True, False, False]


def test_a_digest_sees_operations_and_aliases_but_no_names_or_lines():
    def digest(function, **options):
        return lower(CHIPS["v5e"], *elementwise(function, x, x, **options))[0][0].digest

    def moved(values):
        return values * 2

    x = array(F32, 8, 128)
    plain = digest(lambda x: x * 2)
    assert digest(moved, name="renamed") == plain
    assert plain not in (digest(lambda x: x * 3), digest(moved, input_output_aliases={0: 0}))


@pytest.fixture
def records(monkeypatch, tmp_path):
    """Copies of the ledger and the precedents, to edit."""
    for module in (ledger, precedents):
        monkeypatch.setattr(module, "PATH", tmp_path / module.PATH.name)
        shutil.copy(ROOT / "kernel_proof" / module.PATH.name, module.PATH)


@pytest.mark.usefixtures("records", "passes")
@pytest.mark.release
def test_a_changed_kernel_fails_until_its_lines_leave_the_ledger(monkeypatch, capsys):
    arguments = ["-k", "dense masks"]
    case = next(case for case in cases.CASES if case.family == "dense masks")
    monkeypatch.setattr(command, "CASES", [dataclasses.replace(case, chips=["v4"])])
    ledger.write({entry: x for entry, x in ledger.read().items() if (entry.case, entry.chip) == (case.name, "v4")})
    assert command.main(arguments) == 0
    assert "compiled v4" in capsys.readouterr().out

    monkeypatch.setattr(softmax, "_LOWEST", -1e30)
    assert command.main(arguments) == 1
    wanted = r"jax_kernels/\S+\.py:\d+: \[ledger\] .*\n +in dense masks: .*, bsattn_forward for v4\n1 failures"
    assert re.search(wanted, capsys.readouterr().out)

    ledger.write({entry: x for entry, x in ledger.read().items() if entry.kernel != "bsattn_forward"})
    assert command.main(arguments) == 0
    assert "checked  v4" in capsys.readouterr().out


def test_to_drop_a_case_does_not_lift_its_digests():
    assert not list(proof.unclaimed(cases.CASES))
    left = proof.unclaimed([case for case in cases.CASES if case is not MATMUL])
    assert {(entry.case, entry.chip) for entry, _ in left} == {("odd blocks", "v5p")}


@pytest.mark.usefixtures("records")
def test_renewing_lists_what_the_compiler_takes_and_drops_what_it_refuses(monkeypatch):
    def compile_for(chip, function, *shapes):
        assert "tpu_custom_call" in function.__self__.mlir_module()
        if chip == "v5p":
            raise RuntimeError("refused")

    monkeypatch.setattr(proof, "compile_for", compile_for)
    before = ledger.read()
    precedents.write({})
    ((entry, finding),) = proof.renew([dataclasses.replace(MATMUL, chips=["v4", "v5p"])], print)
    assert (entry.chip, finding.rule, finding.text) == ("v5p", "libtpu", "RuntimeError: refused")
    changed = {(entry.jax, entry.case, entry.chip, entry in before) for entry in before.keys() ^ ledger.read().keys()}
    assert changed == {(jax.__version__, "odd blocks", "v4", False), (jax.__version__, "odd blocks", "v5p", True)}
    assert not any(any(precedents.check(kernel, precedents.read())) for kernel in MATMUL.lowered(CHIPS["v4"]))


@pytest.mark.libtpu
@pytest.mark.usefixtures("records")
def test_renewing_with_libtpu_gives_the_digests_that_it_had():
    before = ledger.read()
    assert not list(proof.renew([dataclasses.replace(MATMUL, chips=["v5p"])], print))
    assert ledger.read() == before


@pytest.mark.parametrize(
    ("chip", "dtype", "width", "heads", "length", "is_learned"),
    [
        (CHIPS["v4"], torch.float32, 576, 4, 4096, False),
        (UNKNOWN_CHIP, torch.float16, 576, 4, 1024, True),
        (CHIPS["v4"], torch.bfloat16, 576, 8, 1024, True),
        (CHIPS["v5e"], torch.bfloat16, 576, 8, 65536, False),
    ],
)
def test_wide_heads_fit_vmem(monkeypatch, chip, dtype, width, heads, length, is_learned):
    for module in (forward, backward):  # the blocks and the scratch do not depend on the slow part
        monkeypatch.setattr(module, "for_each_step", lambda *_: None)
    mask = torch.zeros(heads, length, length, requires_grad=True) if is_learned else masks.causal()
    run = cases.step((1, heads, length, width), (1, 1, length, width), mask, dtype)
    assert [list(memory.check(kernel)) for kernel in cases.Case("", "", run).lowered(chip)] == [[], []]


def test_the_docs_the_cases_and_the_self_check_have_the_same_families():
    names = list(families.FAMILIES)
    assert set(names) == {case.family for case in cases.CASES}
    assert ledger.table(names) in (ROOT / "docs/kernels.md").read_text()
