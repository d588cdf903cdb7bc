"""Times forward + backward on a CUDA GPU beside compiled FlexAttention and masked SDPA: bf16, heads of 128.

    python -m benchmarks.gpu [--cases causal_8k ...] [--json]

The peers' masks are built beforehand. Ours, where it has tensors, is planned within each timed call.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.cases import CASES, HEAD_DIM, MATMULS, Case
from benchmarks.contenders import torch_peers as peers

DTYPE = torch.bfloat16
STEPS = 10  # between two waits for the GPU, so that launching one step overlaps running the last
Run = Callable[[], Sequence[torch.Tensor]]


def _awaited(run: Run, steps: int, device: torch.device) -> Callable[[], None]:
    def run_and_wait() -> None:
        for _ in range(steps):
            run()
        torch.get_device_module(device).synchronize()

    return run_and_wait


def _sdpa(case: Case, tensors: Sequence[torch.Tensor], device: torch.device) -> Run | None:
    """None if the GPU has no room for its dense mask."""
    try:
        run = peers.training(peers.masked_sdpa(case, device, DTYPE), tensors)
        run()
    except torch.OutOfMemoryError:
        return None
    return run


def measure(case: Case, device: torch.device, repeats: int, steps: int = STEPS) -> dict[str, Any]:
    tensors = peers.inputs(case, HEAD_DIM, DTYPE, device)
    runs = {
        "ours": peers.training(peers.ours(case, device, "pallas_gpu"), tensors),
        "flex": peers.training(peers.flex(case, device), tensors),
    }
    if sdpa := _sdpa(case, tensors, device):
        runs["sdpa"] = sdpa
    torch.cuda.empty_cache()  # JAX cannot use what torch's allocator holds, and the dense mask left much there
    peers.assert_agree(runs)
    seconds = peers.best_seconds({name: _awaited(run, steps, device) for name, run in runs.items()}, repeats)
    ms = {name: 1e3 * total / steps for name, total in seconds.items()}
    flops = case.batch * case.heads * case.pairs * MATMULS * 2 * HEAD_DIM
    return {
        "case": case.name,
        "density": case.pairs / case.length**2,
        "ours_ms": ms["ours"],
        "tflops": flops / ms["ours"] / 1e9,  # on attended pairs alone
        "flex_ms": ms["flex"],
        "x_flex": ms["flex"] / ms["ours"],
        "sdpa_ms": ms.get("sdpa"),
        "x_sdpa": ms["sdpa"] / ms["ours"] if sdpa else None,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if args.repeats < 1:
        parser.error("--repeats must be at least 1.")
    if not torch.cuda.is_available():
        sys.exit(
            "torch sees no CUDA GPU, and this benchmark times nothing else. Run it on one, with the cuda extra "
            "installed; without one, `python -m benchmarks.cpu` and `python -m benchmarks.tpu` work."
        )

    rows = [measure(CASES[name], torch.device("cuda"), args.repeats) for name in args.cases]
    gpu = torch.cuda.get_device_name()
    print(json.dumps({"gpu": gpu, "cases": rows}) if args.json else f"{gpu}\n\n{peers.table(rows)}")


if __name__ == "__main__":
    main()
