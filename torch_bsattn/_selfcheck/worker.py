"""Takes the steps of the check, and prints what each finds as a marked line of JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torch_bsattn._selfcheck import machine, trials
from torch_bsattn._selfcheck.families import FAMILIES, Trial
from torch_bsattn._selfcheck.machine import Machine, Unfit

MARK = "torch_bsattn event: "

_REPORT = "If it still fails, report it as a bug, with the output of `python -m torch_bsattn --json`."
_REPORT_FAMILY = "Please also report it as a bug, with the output of `python -m torch_bsattn --json`."
_REINSTALL = (
    "Install torch-bsattn's extra for your runtime (xla, torch-tpu or cuda) in a new environment, since each brings "
    f"versions that work together. {_REPORT}"
)
_REMEDIES = {
    "already in use|resource busy|lockfile": (
        "Another process holds the chip. Find it with `sudo lsof /dev/vfio/* /dev/accel*`, and stop it."
    ),
    "permission denied|operation not permitted": (
        "Give this user access to the accelerator's files under /dev; start a container with --privileged."
    ),
    f"^(?!.*[vs]mem).*({trials.OUT_OF_MEMORY}|status -9)": (  # no other program takes a kernel's VMEM or SMEM
        "Stop other programs that use the accelerator's or the host's memory."
    ),
    "metadata|got 'NoneType'": (
        "The runtime could not learn what host this is. Let it reach the metadata server, or set TPU_SKIP_MDS_QUERY=1 "
        "together with TPU_ACCELERATOR_TYPE, TPU_WORKER_ID and TPU_WORKER_HOSTNAMES."
    ),
}


def remedy_for(cause: str, way_round: str | None = None) -> str:
    """`way_round` is that of the family of kernels that was being tried."""
    otherwise = f"{way_round} {_REPORT_FAMILY}" if way_round else _REINSTALL
    return next((remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause, re.IGNORECASE)), otherwise)


def _tell(kind: str, content: Any) -> None:
    print(f"\n{MARK}{json.dumps([kind, content])}", flush=True)


@contextlib.contextmanager
def _step(name: str, way_round: str | None = None) -> Iterator[None]:
    """One that fails is reported, and the others go on."""
    _tell("step", name)
    _tell("way round", way_round)
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        except Unfit as unfit:
            _tell("failure", unfit.args)
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:800]}"
            _tell("failure", (cause, remedy_for(cause, way_round)))
    for warning in caught:
        if warning.category is RuntimeWarning:
            _tell("warning", str(warning.message))


def _compare(found: Machine, name: str, trial: Trial, dtype: torch.dtype, remedy: str) -> None:
    row = {"mask": name, **trials.compare(found, trial, dtype)}
    _tell("accuracy", row)
    if not row["ok"]:
        cause = "{result} is off by {error:.3}, where dense attention is off by {dense_error:.3}.".format(**row)
        raise Unfit(cause, remedy)


def check(found: Machine, after: str | None = None) -> None:
    """`after` is the step of a family in which an earlier process died. Only the later families are then left."""
    for mask, dtype in () if after else trials.COMPARED:
        with _step(f"comparing {mask} in {trials.name_of(dtype)} with dense attention"):
            _compare(
                found, mask, trials.of_mask(mask, found.device), dtype, f"Do not train on this set-up. {_REINSTALL}"
            )
    for mask in () if after else trials.TIMED:
        with _step(f"timing {mask}"):
            _tell("times", trials.time(found, mask))
    steps = {f"trying the kernels for {name}": name for name in FAMILIES if found.tpu}
    for step in list(steps)[list(steps).index(after) + 1 if after else 0 :]:
        family = FAMILIES[steps[step]]
        with _step(step, family.way_round):
            _compare(found, steps[step], family.build(found.device), family.dtype, remedy_for("", family.way_round))


def main() -> None:
    found = None
    with _step("finding the accelerator"):
        found = machine.find()
        _tell("machine", dataclasses.asdict(found))
    if found is not None:
        check(found, *sys.argv[1:])
    _tell("done", None)
