"""Takes the steps of the check, and prints what each finds as a marked line of JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch_bsattn._selfcheck import machine, trials
from torch_bsattn._selfcheck.machine import Machine, Unfit

MARK = "torch_bsattn event: "

_REPORT = "If it still fails, report it as a bug, with the output of `python -m torch_bsattn --json`."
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
    trials.OUT_OF_MEMORY + "|status -9": "Stop other programs that use the accelerator's or the host's memory.",
    "metadata|got 'NoneType'": (
        "The runtime could not learn what host this is. Let it reach the metadata server, or set TPU_SKIP_MDS_QUERY=1 "
        "together with TPU_ACCELERATOR_TYPE, TPU_WORKER_ID and TPU_WORKER_HOSTNAMES."
    ),
}


def remedy_for(cause: str) -> str:
    return next((remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause, re.IGNORECASE)), _REINSTALL)


def _tell(kind: str, content: Any) -> None:
    print(f"\n{MARK}{json.dumps([kind, content])}", flush=True)


@contextlib.contextmanager
def _step(name: str) -> Iterator[None]:
    """One that fails is reported, and the others go on."""
    _tell("step", name)
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        except Unfit as unfit:
            _tell("failure", unfit.args)
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:800]}"
            _tell("failure", (cause, remedy_for(cause)))
    for warning in caught:
        if warning.category is RuntimeWarning:
            _tell("warning", str(warning.message))


def check(found: Machine) -> None:
    for mask, dtype in trials.COMPARED:
        with _step(f"comparing {mask} in {trials.name_of(dtype)} with dense attention"):
            row = trials.compare(found, mask, dtype)
            _tell("accuracy", row)
            if not row["ok"]:
                cause = "{result} is off by {error:.3}, where dense attention is off by {dense_error:.3}.".format(**row)
                raise Unfit(cause, f"Do not train on this set-up. {_REINSTALL}")
    for mask in trials.TIMED:
        with _step(f"timing {mask}"):
            _tell("times", trials.time(found, mask))


def main() -> None:
    found = None
    with _step("finding the accelerator"):
        found = machine.find()
        _tell("machine", dataclasses.asdict(found))
    if found is not None:
        check(found)
    _tell("done", None)
