"""How close the cost model's tiling comes to the best one, on a seeded sample of other masks and shapes.

    python -m benchmarks.tpu_tilings

The rivals are every other shape of a row, each with the steps that the cost model would give it, and the
chosen shape with plain steps of 4 tiles. Each is compiled and modelled; the best forward and the best
backward may come from different rivals.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import random
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax

from benchmarks.cases import Case
from benchmarks.contenders import tpu_ours
from benchmarks.model import tpu_model
from jax_kernels.backends.tpu import cost
from jax_kernels.backends.tpu.ladder import Ladder
from jax_kernels.backends.tpu.tiling import Tiling, Workload

_CHIPS = ("v5e", "v6e")


def sample(count: int, seed: int) -> list[Case]:
    draw = random.Random(seed).choice
    kinds = [
        lambda: {"window": draw([200, 500, 3000]), "global_tokens": draw([0, 4, 300])},
        lambda: {"block_size": draw([64, 256, 1024]), "density": draw([0.03, 0.25])},
        lambda: {"documents": True, "window": draw([None, 700, 2048])},
        lambda: {"window": draw([None, 6000])},
    ]
    return [
        Case("", draw([2048, 5120, 12288, 24576]), heads=8, kv_heads=draw([8, 8, 4]), seed=i, **kinds[i % 4]())
        for i in range(count)
    ]


def _rivals(problem: Any, load: Workload) -> list[Tiling]:
    """The cost model's own choice first."""
    tilings = [tiling for _, tiling in sorted(cost.candidates(problem, load), key=lambda pair: pair[0])]
    return [*tilings, dataclasses.replace(tilings[0], ladder=Ladder(4, (4,)))]


def _count_rivals(case: Case, chip: str) -> int:
    """The forward's; the backward has no more."""
    step, args = tpu_ours.build(case, chip)
    with (
        mock.patch.object(cost, "choose", side_effect=InterruptedError) as choose,
        contextlib.suppress(InterruptedError),
    ):
        jax.eval_shape(step, *args)
    return len(_rivals(*choose.call_args.args))


def build(case: Case, chip_name: str, rival: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    step, args = tpu_ours.build(case, chip_name)

    def with_rival(*arrays: Any) -> Any:
        with mock.patch.object(cost, "choose", lambda problem, load: _rivals(problem, load)[: rival + 1][-1]):
            return step(*arrays)

    return with_rival, args


def excess(case: Case, chip: str) -> tuple[float, float]:
    """Modelled microseconds a head at the chosen tilings, and at the best."""
    rivals = range(_count_rivals(case, chip))
    arguments = [{"case": case, "chip_name": chip, "rival": rival} for rival in rivals]
    results = tpu_model.estimate_each("benchmarks.tpu_tilings:build", chip, arguments)
    for result in results:
        if isinstance(result, Exception):
            raise result
    forward = min(result.kernels[0].seconds for result in results)
    rest = min(result.seconds - result.kernels[0].seconds for result in results)
    return case.per_head_us(results[0].seconds), case.per_head_us(forward + rest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chips", nargs="+", choices=_CHIPS, default=_CHIPS, help="each has half of the sample")
    options = parser.parse_args()
    for i, case in enumerate(sample(options.count, options.seed)):
        chip = _CHIPS[(i + i // 4) % 2]
        if chip not in options.chips:
            continue
        chosen, best = excess(case, chip)
        fields = (field for field in dataclasses.fields(case) if field.name not in ("name", "seed"))
        shown = " ".join(f"{f.name}={getattr(case, f.name)}" for f in fields if getattr(case, f.name) != f.default)
        print(
            f"{chip} {shown:<64} modelled {chosen:6.0f} us, best {best:6.0f}, {chosen / best - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
