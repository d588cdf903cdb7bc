"""Checks the TPU kernels, as this environment's JAX makes them, without a TPU or libtpu. See docs/kernels.md."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial

import jax

from kernel_proof import layout, ledger, proof
from kernel_proof.cases import CASES
from torch_bsattn._selfcheck.families import FAMILIES

_ACTIONS = """
  check       takes the cases through the layout passes, the precedents, the rules and the ledger
  renew       compiles the cases with libtpu, and renews the ledger
  precedents  adds the forms of JAX's and tokamax's kernels to the precedents
  table       prints the table of docs/kernels.md
"""


def main(argv: Sequence[str] | None = None) -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m kernel_proof", None, __doc__, _ACTIONS, formatter_class=formatter)
    parser.add_argument("action", nargs="?", choices=("check", "renew", "precedents", "table"), default="check")
    parser.add_argument("-k", default="", metavar="TEXT", help='only the cases whose "family: name" has this text')
    parser.add_argument("--all", action="store_true", help="add the slowest cases, and all steps for compiled modules")
    parser.add_argument("--layout-python", default=sys.executable, help=f"a Python with jaxlib {layout.VERSION}")
    options = parser.parse_args(argv)
    cases = [case for case in CASES if options.k in f"{case.family}: {case.name}"]
    if not cases:
        parser.error(f"no case has {options.k!r}; the families are {', '.join(FAMILIES)}.")
    show = partial(print, flush=True)

    if options.action == "table":
        show(ledger.table(list(FAMILIES)))
        return 0
    if options.action == "precedents":
        proof.add_shipped(show)
        return 0
    if options.action == "renew":
        if importlib.util.find_spec("libtpu") is None:
            parser.error("renew needs libtpu; install torch-bsattn's xla or torch-tpu extra, on x86-64 Linux.")
        failures = list(proof.renew(cases, show))
    else:
        if jax.__version__ not in (versions := {entry.jax for entry in ledger.read()}):
            parser.error(f"the ledger is of jax {' and '.join(sorted(versions))}, and this is {jax.__version__}.")
        try:
            passes = layout.Passes(options.layout_python)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        cases = [case for case in cases if case.is_routine or options.all or options.k]
        with passes:
            failures = [*proof.unclaimed(CASES), *proof.check(cases, passes, show, options.all)]
    print("", *proof.report(failures), f"{len(failures)} failures with jax {jax.__version__}.", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    jax.config.update("jax_include_full_tracebacks_in_locations", False)  # the innermost line is enough
    gc.set_threshold(200_000, 50, 50)  # tracing makes millions of short-lived objects
    sys.exit(main())
