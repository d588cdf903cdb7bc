"""Attention on a TPU, beside Splash at its best tiles: measured on a TPU, else modelled by `bsa.estimate`.

    python benchmarks/tpu.py                   # JAX's Splash, on the torch_xla stack
    python benchmarks/tpu.py --peer tokamax    # tokamax's Splash, on the newest stack

Times are microseconds of a forward and a backward: for one query head of one example in the seven masks, and for the
whole call in the real shapes. A decode has no backward, and Splash cannot run one. "edge" is the part of a time that
only transposes inputs and results. The limit is the attended pairs at the matrix unit's peak, or the bytes that must
move if that is more.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import jax  # noqa: E402

from benchmarks import HAS_TPU  # noqa: E402
from benchmarks.cases import ALL_CASES, CASES, Case  # noqa: E402
from benchmarks.contenders import (  # noqa: E402
    tpu_ours,
    tpu_peers,
)
from benchmarks.model import tpu_model  # noqa: E402

CHIPS = ("v5e", "v6e")
_CHIP_OF_KIND = {"TPU v5 lite": "v5e", "TPU v5e": "v5e", "TPU v6 lite": "v6e", "TPU v6e": "v6e"}


def row(case: Case, chip: str, peer: str, method: str) -> dict[str, Any]:
    """Only the model tells the parts of a time."""
    ours = tpu_ours.estimate(case, chip)
    times = {"ours_us": ours.seconds, "floor_us": ours.floor_seconds}
    if method == "Modelled":
        times |= {"kernels_us": ours.kernel_seconds, "edge_us": ours.layout_seconds}
    elif method == "Measured":
        times["ours_us"] = tpu_model.measure(*tpu_ours.build(case, chip))
    else:
        times["ours_us"] = tpu_model.estimate(
            "benchmarks.contenders.tpu_ours:build", chip, case=case, chip_name=chip
        ).seconds
    if case.decodes:
        pass
    elif method == "Measured":
        times["splash_us"] = tpu_peers.measured(peer, chip, case)
    else:
        times["splash_us"] = (tpu_peers.modelled if method == "Modelled" else tpu_peers.compiled)(
            peer, chip, case
        ).total
    unit = case.per_head_us(1) if case.name in CASES else 1e6
    return {"case": case.name, "chip": chip} | {key: round(seconds * unit, 1) for key, seconds in times.items()}


def _line(found: dict[str, Any]) -> str:
    keys = ("ours_us", "kernels_us", "edge_us", "splash_us", "floor_us")
    times = "".join(f"{found[key]:9,.0f}" if key in found else " " * 9 for key in keys)
    gain = f"{found['splash_us'] / found['ours_us']:10.2f}" if "splash_us" in found else ""
    return f"{found['case']:<20}{found['chip']:<5}{times}{found['floor_us'] / found['ours_us']:7.0%}{gain}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=ALL_CASES, default=list(ALL_CASES), metavar="CASE")
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--peer", choices=tpu_peers.PACKAGES, default="splash")
    parser.add_argument("--modelled", action="store_true", help="model even where there is a TPU")
    parser.add_argument("--compiler", action="store_true", help="model by the compiler's schedule, which needs libtpu")
    parser.add_argument("--json", action="store_true", help="print only a list of rows")
    options = parser.parse_args()
    method = "The compiler's" if options.compiler else "Measured" if HAS_TPU and not options.modelled else "Modelled"
    if method == "Measured":
        kind = jax.devices()[0].device_kind
        if kind not in _CHIP_OF_KIND:
            sys.exit(f"the peers are tuned for v5e and v6e, and this is a {kind}; pass --modelled.")
        options.chips = [_CHIP_OF_KIND[kind]]
    rows = (row(ALL_CASES[name], chip, options.peer, method) for chip in options.chips for name in options.cases)
    if options.json:
        print(json.dumps(list(rows)))
        return
    print(f"{method} microseconds, jax {jax.__version__}")
    columns = "".join(f"{name:>9}" for name in ("ours", "kernels", "edge", options.peer, "limit"))
    print(f"{'case':<20}{'chip':<5}{columns}{'share':>7}{'speed-up':>10}")
    for found in rows:
        print(_line(found), flush=True)


if __name__ == "__main__":
    main()
