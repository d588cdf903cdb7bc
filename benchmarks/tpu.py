"""Forward + backward on TPU, beside Splash attention at its best tiles: measured on a TPU, else modelled.

    python benchmarks/tpu.py                   # JAX's Splash, on the torch_xla stack
    python benchmarks/tpu.py --peer tokamax    # tokamax's Splash, on the newest stack

Times are microseconds for one query head of one example. The floor is the time of the attended pairs alone
on a matrix unit that is never idle.
"""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import jax  # noqa: E402

from benchmarks import HAS_TPU  # noqa: E402
from benchmarks.cases import CASES, USABLE_FLOPS  # noqa: E402
from benchmarks.contenders import (  # noqa: E402
    tpu_ours,
    tpu_peers,
)
from benchmarks.model import tpu_model  # noqa: E402

_CHIP_OF_KIND = {"TPU v5 lite": "v5e", "TPU v5e": "v5e", "TPU v6 lite": "v6e", "TPU v6e": "v6e"}


def _row(name: str, chip: str, ours: float, peer: float) -> dict[str, Any]:
    times = {"ours_us": ours, "splash_us": peer, "floor_us": CASES[name].floor_us(chip)}
    return {"case": name, "chip": chip} | {key: round(time, 1) for key, time in times.items()}


def modelled(names: list[str], chips: list[str], peer: str) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(2) as pool:  # each compiles in a process of its own
        ours = [pool.submit(tpu_ours.modelled_us, chip, [CASES[name] for name in names]) for chip in chips]
        peers = [pool.submit(tpu_peers.modelled_us, peer, chip, names) for chip in chips]
    return [
        _row(name, chip, time, theirs.result()[name])
        for chip, mine, theirs in zip(chips, ours, peers, strict=True)
        for name, time in zip(names, mine.result(), strict=True)
    ]


def measured(names: list[str], peer: str) -> list[dict[str, Any]]:
    kind = jax.devices()[0].device_kind
    if kind not in _CHIP_OF_KIND:
        sys.exit(f"the peers are tuned for v5e and v6e, and this is a {kind}; pass --modelled.")
    chip = _CHIP_OF_KIND[kind]
    times = [CASES[name].per_head_us(tpu_model.measure(*tpu_ours.build(CASES[name], chip))) for name in names]
    return [
        _row(name, chip, time, tpu_peers.measured_us(peer, chip, name)) for name, time in zip(names, times, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--chips", nargs="+", choices=USABLE_FLOPS, default=list(USABLE_FLOPS))
    parser.add_argument("--peer", choices=tpu_peers.PACKAGES, default="splash")
    parser.add_argument("--modelled", action="store_true", help="model even where there is a TPU")
    parser.add_argument("--json", action="store_true", help="print only a list of rows")
    options = parser.parse_args()
    is_measured = HAS_TPU and not options.modelled
    rows = (
        measured(options.cases, options.peer) if is_measured else modelled(options.cases, options.chips, options.peer)
    )
    if options.json:
        print(json.dumps(rows))
        return
    print(f"{'Measured' if is_measured else 'Modelled'} microseconds a head, forward + backward, jax {jax.__version__}")
    print(f"{'case':<20}{'chip':<6}{'ours':>7}{options.peer:>9}{'speed-up':>10}{'floor':>7}{'share':>7}")
    for row in rows:
        name, chip, ours, theirs, floor = row.values()
        print(f"{name:<20}{chip:<6}{ours:7.0f}{theirs:9.0f}{theirs / ours:10.2f}{floor:7.0f}{floor / ours:7.0%}")


if __name__ == "__main__":
    main()
