"""Fits the model of `bsa.estimate` to tokamax's hardware times, and checks it against those and the compiler's.

    python -m benchmarks.model.calibrate     # on the newest stack, which has tokamax; about 10 minutes of one core

Each timed call is rebuilt from its recorded shapes and tiles, and priced like any other function, the operations around
the kernel included. An error against hardware is that of a fit which left the call's shape out. The compiler's times
meet the rates in `jax_kernels/model/rates.py`, and enter no fit.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import ALL_CASES
from benchmarks.contenders import tpu_ours, tpu_peers
from benchmarks.model import compiler_times, tpu_model
from benchmarks.model.fitting import OF_COPIES, Sample
from jax_kernels.model import timing
from jax_kernels.model.program import Replayed
from jax_kernels.model.rates import FITTED
from jax_kernels.target import CHIPS
from torch_bsattn._offline import estimate

Replayer = Callable[[str, Callable[[], Replayed]], Replayed]

_ALLOWED = {"v5e": 0.10, "v6e": 0.20}


def _kept(folder: Path | None, name: str, replay: Callable[[], Replayed]) -> Replayed:
    if folder is None:
        return replay()
    if not (path := folder / f"{name}.pickle").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(replay()))
    return pickle.loads(path.read_bytes())


def against_hardware(kept: Replayer) -> None:
    from benchmarks.model import hardware

    timed, given, notes = list(hardware.measurements()), {}, []
    print(f"{'hardware':<18}{'times':>6}{'median error':>14}{'90% within':>12}{'worst':>8}")
    for chip in ("tpu7x", "v6e", "v5p"):  # the first has the paged times
        own = {number: x for number, x in enumerate(timed) if x.chip == chip}
        replays = [kept(f"hardware_{number}", functools.partial(hardware.replayed, x)) for number, x in own.items()]
        sample = Sample(list(own.values()), replays)
        predicted, rates = sample.held_out(given), sample.fit(given)
        given = given or {name: getattr(rates, name) for name in OF_COPIES}
        errors = np.abs(predicted / sample.measured - 1)
        groups = {name: [x.direction == name for x in sample.timed] for name in ("forward", "backward", "paged")}
        groups["only decodes"] = [hardware.only_decodes(x) for x in sample.timed]
        for name, rows in groups.items():
            if any(rows):
                median, most, worst = np.quantile(errors[rows], [0.5, 0.9, 1])
                print(f"{f'{chip} {name}':<18}{sum(rows):>6}{median:>14.1%}{most:>12.1%}{worst:>8.0%}", flush=True)
        causal, plain = sample.mask_pairs()
        real, shown = (np.mean(times[causal] / times[plain] - 1) for times in (sample.measured, predicted))
        notes.append(f"{chip}: in {len(causal)} pairs of calls a mask costs {real:.1%}, and {shown:.1%} in the model")
        fitted = ", ".join(f"{name}={rate:.3g}" for name, rate in rates._asdict().items())
        is_current = np.allclose(rates, FITTED[chip], rtol=0.02)
        notes.append(f"{chip}: {fitted}, {'as in' if is_current else 'WHICH DIFFER FROM'} rates.py")
    print("", *notes, "", sep="\n")


def _replay(who: str, name: str, chip: str) -> Replayed:
    case = ALL_CASES[name]
    if who == "ours":
        return estimate.record(*tpu_ours.call(case), chip).replayed
    return tpu_model.replayed(*tpu_peers.build(who, case, tpu_peers.WINNERS[who, chip][name])[:2], chip)


def _recorded() -> Iterator[tuple[str, str, str, float]]:
    """(whose, case, chip, microseconds of the whole call)."""
    for name, row in compiler_times.OF_MASKS.items():
        for column, times in zip(compiler_times.COLUMNS, row, strict=True):
            for chip, time in zip(_ALLOWED, times, strict=True):
                yield column, name, chip, time * ALL_CASES[name].batch * ALL_CASES[name].heads
    for (name, chip), parts in compiler_times.OF_REAL_SHAPES.items():
        yield "ours, real shapes", name, chip, sum(parts)


def against_the_compiler(kept: Replayer) -> None:
    @functools.cache
    def modelled_us(who: str, name: str, chip: str) -> float:
        replayed = kept(f"{who}_{name}_{chip}", functools.partial(_replay, who, name, chip))
        return timing.Counts(replayed, CHIPS[chip]).times().total * 1e6

    errors: dict[Any, dict[str, float]] = {}
    for column, name, chip, time in _recorded():
        errors.setdefault((chip, column), {})[name] = modelled_us(column.split(",")[0], name, chip) / time - 1
    for (chip, column), own in sorted(errors.items()):
        within = sum(abs(error) <= _ALLOWED[chip] for error in own.values())
        print(f"the compiler's times on {chip}, {column}: {within} of {len(own)} within {_ALLOWED[chip]:.0%}")
        print("    " + ", ".join(f"{name} {error:+.0%}" for name, error in own.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=("hardware", "compiler"))
    parser.add_argument(
        "--keep", type=Path, help="a folder of your own for the replays, as pickles; a rerun reads them"
    )
    options = parser.parse_args()
    if importlib.util.find_spec("tokamax") is None:
        sys.exit("tokamax is not installed; it needs Python 3.12 and the newest JAX: pip install tokamax==0.0.18")
    kept = functools.partial(_kept, options.keep)
    if options.only != "compiler":
        against_hardware(kept)
    if options.only != "hardware":
        against_the_compiler(kept)


if __name__ == "__main__":
    main()
