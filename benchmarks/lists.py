"""Times keys that are chosen for each token, beside our own dense causal attention, on the CPU.

    python -m benchmarks.lists [--length 16384]

A step is a forward and a backward in float32, planning included: 32 heads on 2, of width 128, and 16 blocks of 64.
"""

from __future__ import annotations

import argparse
import functools

import torch
from torch import Tensor

import torch_bsattn as bsa
from benchmarks.cases import Case
from benchmarks.contenders import torch_peers as peers
from torch_bsattn import masks

HEADS, KV_HEADS, WIDTH, BLOCK, CHOSEN = 32, 2, 128, 64, 16


def choices(length: int, skew: float) -> Tensor:
    """Distinct blocks, none after the token's own. Block n is drawn in proportion to (n + 1) ** -skew."""
    numbers = torch.arange(length // BLOCK)
    times = torch.empty(KV_HEADS, length, len(numbers)).exponential_(generator=torch.manual_seed(0))
    is_later = numbers > torch.arange(length)[:, None] // BLOCK
    first = (times * (numbers + 1.0) ** skew).masked_fill(is_later, torch.inf).topk(CHOSEN, largest=False)
    return first.indices.masked_fill(first.values.isinf(), -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    if args.length < BLOCK * CHOSEN or args.length % BLOCK or args.repeats < 1:
        parser.error(f"pass a --length of {BLOCK * CHOSEN} or more that {BLOCK} divides, and --repeats of 1 or more.")

    tensors = peers.inputs(Case("lists", args.length, heads=HEADS, kv_heads=KV_HEADS), WIDTH, torch.float32, "cpu")
    skews = {"uniform": 0.0, "skewed": 2.0}
    patterns = {name: masks.from_block_indices(choices(args.length, skew), (1, BLOCK)) for name, skew in skews.items()}
    attend = functools.partial(bsa.block_sparse_attention, is_causal=True, enable_gqa=True)
    steps = {
        name: peers.training(functools.partial(attend, attn_mask=mask), tensors)
        for name, mask in {"dense causal": None, **patterns}.items()
    }
    best = peers.best_seconds(steps, args.repeats + 1)  # the first turn compiles
    print(peers.table([{"keys": name, "step_s": s, "x_dense": best["dense causal"] / s} for name, s in best.items()]))


if __name__ == "__main__":
    main()
