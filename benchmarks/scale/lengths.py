"""How a training step's memory grows with its length, on v5e, for heads of 128 in bf16.

    python -m benchmarks.scale.lengths [--compiler]

The peak is counted from the program's live arrays. With libtpu, --compiler gives the compiler's own, and its time.
"""

from __future__ import annotations

import argparse
import time
import tracemalloc
from typing import Any, NamedTuple

import torch

from benchmarks.contenders import tpu_ours
from benchmarks.model.memory import peak_bytes
from benchmarks.model.tpu_compile import compile_for
from jax_kernels.expr.parse import Reader
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.planner import plan
from jax_kernels.target import CHIPS, GIB, MIB, Target
from torch_bsattn import Mask, masks

CHIP = "v5e"
MILLION = 1 << 20
STEPS = [
    *((kind, length) for kind in ("window", "global") for length in (16_384, MILLION)),
    ("window", 4 * MILLION),
    ("causal", 262_144),
    ("blocks", 262_144),
]


class Row(NamedTuple):
    heads: int
    peak_bytes: int
    kernels: int
    seconds: float  # of the CPU, to trace, plan and compile


def _problem(kind: str, length: int) -> tuple[int, Mask]:
    """(heads, mask). Only the shapes of a mask's tensors reach the compiler."""
    if kind in ("window", "global"):
        documents = masks.documents(torch.zeros(length, dtype=torch.int64))
        return 1, (masks.sliding_window(left=1023) | masks.global_tokens(128 * (kind == "global"))) & documents
    if kind == "causal":
        return 4, masks.causal()
    return 4, masks.from_blocks(torch.ones(4, length // 128, length // 128, dtype=torch.bool), 128)


def kernels(compiled: Any) -> int:
    return compiled.as_text().count('custom_call_target="tpu_custom_call"')


def counted(kind: str, length: int) -> Row:
    heads, mask = _problem(kind, length)
    shape, start = (1, heads, length, 128), time.process_time()
    peak = peak_bytes(*tpu_ours.training_step(CHIP, shape, shape, mask), CHIP)
    return Row(heads, peak, 2, time.process_time() - start)


def measure(kind: str, length: int) -> Row:
    heads, mask = _problem(kind, length)
    shape = (1, heads, length, 128)
    step, args = tpu_ours.training_step(CHIP, shape, shape, mask)
    start = time.process_time()
    compiled = compile_for(CHIP, step, *args)
    seconds = time.process_time() - start
    memory = compiled.memory_analysis()
    parts = ("argument", "output", "temp", "generated_code")
    return Row(heads, sum(getattr(memory, f"{part}_size_in_bytes") for part in parts), kernels(compiled), seconds)


def plan_static_window(length: int) -> tuple[float, int]:
    """(seconds of the CPU, peak bytes) for the host's plan, at the finest tiles that the kernels use."""
    scope = Scope(1, 1, length, length)
    mask = Reader(scope, []).read(masks.sliding_window(left=1023)._source)
    tracemalloc.start()
    start = time.process_time()
    plan(mask, scope, Target("tpu", CHIPS[CHIP]), 128, 128, chunk_tiles=256)
    seconds, (_, peak) = time.process_time() - start, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--compiler", action="store_true")
    method = measure if parser.parse_args().compiler else counted
    seconds, peak = plan_static_window(MILLION)
    print(f"planning a window over {MILLION:,} tokens: {seconds:.2f} s, {peak / MIB:.0f} MiB\n")
    print(f"{'mask':<8}{'tokens':>11}{'heads':>7}{'peak GiB':>10}{'bytes/token/head':>18}{'kernels':>9}{'CPU s':>7}")
    for kind, length in STEPS:
        row = method(kind, length)
        print(
            f"{kind:<8}{length:>11,}{row.heads:>7}{row.peak_bytes / GIB:>10.3f}"
            f"{row.peak_bytes / length / row.heads:>18.0f}{row.kernels:>9}{row.seconds:>7.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
