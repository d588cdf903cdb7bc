"""Takes kernels through the first half of the TPU's compiler, which jaxlib 0.7.1 carries and later ones do not.

These passes lay each value out in registers, and refuse the shapes, slices and casts that a chip cannot do. They
allocate no memory and schedule nothing. They run in a process of their own, which may be of another environment than
the one that made the module, and which some modules abort.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kernel_proof.module import ROOT, Finding, source_line

if TYPE_CHECKING:
    from kernel_proof.lowering import Kernel

VERSION = "0.7.1"


class Passes:
    """A context manager. `python` is the interpreter of an environment with jaxlib 0.7.1."""

    def __init__(self, python: str = sys.executable) -> None:
        self._command = [python, "-m", __name__]
        self._worker = self._start()

    def _start(self) -> subprocess.Popen[str]:
        worker = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)
        assert worker.stdout
        if worker.stdout.readline().strip() != VERSION:
            worker.communicate()
            raise ValueError(f"{self._command[0]} has no jaxlib {VERSION}; name one that has with --layout-python.")
        return worker

    def __enter__(self) -> Passes:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.communicate()

    def check(self, kernel: Kernel) -> Iterator[Finding]:
        assert self._worker.stdin
        assert self._worker.stdout
        request = [kernel.serialised(), kernel.generation, kernel.chip.mxu_width]
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        if not (answer := self._worker.stdout.readline()):
            self._worker.communicate()
            self._worker = self._start()
            yield Finding("layout", "the layout passes aborted", kernel.first_line)
        elif error := json.loads(answer):
            cause = re.sub(r'^.*\): |^.*":\d+:\d+: ', "", error.partition("error: ")[2].partition("\n")[0])
            yield Finding("layout", cause or error, source_line(error) or kernel.first_line)


def _pipeline(generation: int, mxu_width: int) -> str:
    chip = f"hardware-generation={generation}"
    register = "lane-count=128 sublane-count=8"
    matrix_unit = f"mxu-contracting-size={mxu_width} mxu-noncontracting-size={mxu_width}"
    passes = [
        "mosaic-serde{serialize=false}",
        f"func.func(tpu-infer-memref-layout{{{chip} {register}}})",
        "canonicalize,cse",
        f"func.func(tpu-canonicalize-mosaic{{{chip}}})",
        f"func.func(tpu-infer-vector-layout{{{chip} {register}}})",
        f"func.func(tpu-relayout-insertion{{{chip} {register}}})",
        f"func.func(tpu-apply-vector-layout{{{chip} {register} {matrix_unit} max-sublanes-in-scratch=72}})",
    ]
    return f"builtin.module({','.join(passes)})"


def _serve() -> None:
    """Says which jaxlib it has. Then it answers each line of its input with an error, or with an empty string."""
    import jaxlib.version
    from jax._src.interpreters import mlir
    from jax._src.lib import tpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.passmanager import PassManager

    print(jaxlib.version.__version__, flush=True)
    for line in sys.stdin:
        text, *chip = json.loads(line)
        with mlir.make_ir_context() as context, ir.Location.unknown():
            tpu.register_dialect(context)  # type: ignore[attr-defined]
            context.allow_unregistered_dialects = True
            try:
                PassManager.parse(_pipeline(*chip)).run(ir.Module.parse(text).operation)
                error = ""
            except ir.MLIRError as refusal:
                error = str(refusal)
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    _serve()
