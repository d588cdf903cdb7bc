"""Runs the checks in a process of their own. A runtime that cannot have its chip may abort, or wait for ever."""

from __future__ import annotations

import collections
import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch_bsattn._selfcheck import worker
from torch_bsattn._selfcheck.report import Findings, anonymous

_WORKER = (sys.executable, "-c", f"from {worker.__name__} import main; main()")
_STEP_SECONDS = 300.0
_HANG = (
    "On a slice of several hosts, start this on all of them at once. Otherwise stop whatever else uses the "
    "accelerator, and run it again."
)


def run(show: Callable[[str], None], command: Sequence[str] = _WORKER, step_seconds: float = _STEP_SECONDS) -> Findings:
    """`show` is given a line of progress as each step begins."""
    report, started = Findings(), time.monotonic()

    def show_step(step: str) -> None:
        show(f"[{time.monotonic() - started:3.0f} s] {step}")

    fatal_step = _supervise(report, show_step, command, step_seconds)
    while fatal_step:
        fatal_step = _supervise(report, show_step, [*command, fatal_step], step_seconds)
    return report


def _supervise(
    report: Findings, show: Callable[[str], None], command: Sequence[str], step_seconds: float
) -> str | None:
    """Runs one worker. Gives the step in which it died or hung, if that tried a family and the others can go on."""
    step, way_round = "starting", None
    printed: collections.deque[str] = collections.deque(maxlen=200)  # by the runtime
    events: queue.Queue[tuple[str, Any]] = queue.Queue()

    def listen(lines: Iterable[str]) -> None:
        for line in lines:
            if line.startswith(worker.MARK):
                events.put(json.loads(line.removeprefix(worker.MARK)))
            elif line.strip():
                printed.append(line.strip())
        events.put(("died", None))

    def fail(cause: str, remedy: str) -> None:
        report.failures.append({"step": step, "cause": anonymous(cause), "remedy": remedy})

    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    threading.Thread(target=listen, args=(process.stdout,), daemon=True).start()
    try:
        while True:
            match events.get(timeout=step_seconds):
                case "step", step:
                    show(step)
                case "way round", way_round:
                    pass
                case "machine", found:
                    report.machine = found
                case "accuracy" | "times" as kind, row:
                    getattr(report, kind).append(row)
                case "warning", text:
                    report.warnings.append(anonymous(text))
                case "failure", (cause, remedy):
                    fail(cause, remedy)
                case "died", _:
                    last_words = _last_words(list(printed))
                    cause = f"the process ended with status {process.wait()}: {last_words}"
                    fail(cause, worker.remedy_for(last_words, way_round))
                    break
                case "done", _:
                    way_round = None
                    process.wait(step_seconds)  # so that it lets go of the chip in good order
                    break
    except (queue.Empty, subprocess.TimeoutExpired):
        fail(
            f"nothing happened for {step_seconds:.0f} seconds.",
            worker.remedy_for("", way_round) if way_round else _HANG,
        )
    finally:
        process.kill()
        process.wait()
    return step if way_round else None


def _last_words(lines: list[str]) -> str:
    """A native crash prints its cause and then a long stack, and Python a stack and then the cause."""
    fatal = [line for line in lines if "Check failed" in line or (line[0] == "F" and line[1:5].isdigit())]
    return " ".join(fatal[:1] or lines[-3:]) or "it printed nothing."
