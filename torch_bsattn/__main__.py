"""Checks torch-bsattn on this machine: its results against dense attention, and its speed beside PyTorch's."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence

from torch_bsattn._selfcheck import supervisor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m torch_bsattn", description=__doc__, epilog="The exit status is 0 if all held, and else 1."
    )
    parser.add_argument("--json", action="store_true", help="print JSON for a bug report, with no host or user name")
    as_json = parser.parse_args(argv).json
    report = supervisor.run(lambda text: print(text, file=sys.stderr, flush=True))
    print(json.dumps({"ok": report.ok, **dataclasses.asdict(report)}, indent=2) if as_json else report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
