"""The steps of the proof, for one kernel and for the cases; and the two ways in which its records are renewed."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import jax

from benchmarks.model.tpu_compile import compile_for
from jax_kernels.target import CHIPS
from kernel_proof import layout, ledger, memory, precedents, rules, shipped
from kernel_proof.cases import Case
from kernel_proof.lowering import Kernel, lower
from kernel_proof.module import Finding, source_line
from torch_bsattn._transports import isolation

Show = Callable[[str], None]
Failure = tuple[ledger.Entry, Finding]
_CHANGED = "this is not the module that libtpu compiled; undo the change, or delete its line from the ledger on purpose"


def findings(kernel: Kernel, passes: layout.Passes, known: dict[str, precedents.Precedent]) -> list[Finding]:
    """All that speaks against a kernel that has been lowered, each once."""
    steps = passes.check(kernel), precedents.check(kernel, known), rules.check(kernel), memory.check(kernel)
    return list(dict.fromkeys(finding for step in steps for finding in step))


def refusal(error: BaseException) -> Finding:
    """From an error of Pallas's lowering or of Mosaic's verifier. JAX gives the kernel's own stack as its cause."""
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[::-1]
    stack = " ".join(f'"{frame.filename}":{frame.lineno}' for frame in frames)
    return Finding("lowering", f"{type(error).__name__}: {error}"[:600], source_line(f"{error} {stack}"))


def _on_each_chip(cases: Sequence[Case]) -> list[tuple[Case, str]]:
    return [(case, chip) for case in cases for chip in case.chips]


def _entry(case: Case, chip: str, kernel: str) -> ledger.Entry:
    return ledger.Entry(jax.__version__, case.family, case.name, chip, kernel)


def _label(entry: ledger.Entry) -> str:
    return f"{entry.family}: {entry.case}, {entry.kernel} for {entry.chip}"


def check(cases: Sequence[Case], passes: layout.Passes, show: Show, is_thorough: bool = False) -> Iterator[Failure]:
    """A module that libtpu has compiled needs no other step, and takes them only if `is_thorough`."""
    known, digests = precedents.read(), ledger.read()
    for case, chip in _on_each_chip(cases):
        try:
            kernels = case.lowered(CHIPS[chip])
        except Exception as error:
            yield _entry(case, chip, "a kernel"), refusal(error)
            continue
        found = {_entry(case, chip, kernel.name): kernel for kernel in kernels}
        listed = {entry: digest for entry, digest in digests.items() if entry == _entry(case, chip, entry.kernel)}
        if len(found) != len(kernels) or not kernels:
            yield _entry(case, chip, "a kernel"), Finding("case", "it must make each kernel once", "")
        for entry, digest in listed.items():
            if entry not in found or found[entry].digest != digest:
                where = found[entry].first_line if entry in found else ""
                yield entry, Finding("ledger", _CHANGED, where)
        checked = {entry: kernel for entry, kernel in found.items() if listed.get(entry) != kernel.digest}
        for entry, kernel in (found if is_thorough else checked).items():
            yield from ((entry, finding) for finding in findings(kernel, passes, known))
        show(f"{'checked' if checked else 'compiled':<9}{chip:<6}{case.family}: {case.name}")


def unclaimed(cases: Sequence[Case]) -> Iterator[Failure]:
    """The entries of the ledger that no case makes, so that to rename a case cannot lift its digest."""
    made = {_entry(case, chip, "") for case, chip in _on_each_chip(cases)}
    for entry in ledger.read():
        if entry.jax == jax.__version__ and entry._replace(kernel="") not in made:
            yield entry, Finding("ledger", "no case makes this kernel", "")


def report(failures: Iterable[Failure]) -> Iterator[str]:
    """Each finding once, with the kernels that have it."""
    kernels: dict[Finding, list[str]] = {}
    for entry, finding in failures:
        kernels.setdefault(finding, []).append(_label(entry))
    for finding, labels in kernels.items():
        yield f"{finding.where or 'no line'}: [{finding.rule}] {finding.text}"
        yield from (f"    in {label}" for label in labels)


def renew(cases: Sequence[Case], show: Show) -> Iterator[Failure]:
    """Compiles the cases with libtpu. What compiles enters the ledger and the precedents, and what fails leaves."""
    known, digests = precedents.read(), ledger.read()
    for case, chip in _on_each_chip(cases):
        digests = {entry: digest for entry, digest in digests.items() if entry != _entry(case, chip, entry.kernel)}
        try:
            kernels = case.lowered(CHIPS[chip], then=partial(_compile, chip))
        except Exception as error:
            yield _entry(case, chip, "a kernel"), refusal(error)._replace(rule="libtpu")
            continue
        for kernel in kernels:
            digests[entry := _entry(case, chip, kernel.name)] = kernel.digest
            precedents.add(known, kernel, _label(entry), is_ours=True)
        show(f"compiled {chip:<6}{case.family}: {case.name}")
    ledger.write(digests)
    precedents.write(known)


def _compile(chip: str, exported: jax.export.Exported) -> None:
    compile_for(chip, exported.call, *exported.in_avals)


def lower_built(chip: str, build: Callable[[], shipped.Built]) -> list[Kernel]:
    with isolation.tracing():
        return lower(CHIPS[chip], *build())[0]


def add_shipped(show: Show) -> None:
    """Adds to the precedents the forms of the kernels that this environment's JAX and tokamax ship."""
    known = precedents.read()
    for name, chip, build in (*shipped.of_jax(), *shipped.of_tokamax()):
        for kernel in lower_built(chip, build):
            precedents.add(known, kernel, f"{name}, {kernel.name}", is_ours=False)
        show(name)
    precedents.write(known)
