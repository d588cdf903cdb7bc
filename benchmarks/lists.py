"""A training step on keys that are chosen for each token, beside our own dense causal attention. Planning is included.

    python -m benchmarks.lists tpu [--cases minimax nsa deepseek] [--lengths 32768] [--chips v5e]
    python -m benchmarks.lists cpu [--lengths 16384]

A TPU's times are modelled by `bsa.estimate`, in bfloat16. The CPU's are measured, in float32, for the case `nsa`.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_bsattn as bsa
from benchmarks.cases import Case
from benchmarks.contenders import torch_peers as peers
from benchmarks.contenders import tpu_ours
from torch_bsattn import masks


class Model(NamedTuple):
    heads: int
    kv_heads: int
    chosen: int
    block: int
    lengths: tuple[int, ...]
    widths: tuple[int, int] = (128, 128)
    dense: tuple[int, int, int] | None = None  # its key heads and widths without lists, if those differ


MODELS = {
    "minimax": Model(64, 4, 16, 128, (1 << 12, 1 << 15, 1 << 17)),
    "nsa": Model(32, 2, 16, 64, (1 << 12, 1 << 14, 1 << 16)),
    "deepseek": Model(128, 1, 2048, 1, (1 << 12, 1 << 16), (576, 512), (128, 192, 128)),
}
SKEWS = {"uniform": 1, "skewed": 4}
_attend = functools.partial(bsa.block_sparse_attention, is_causal=True, enable_gqa=True)


def choices(model: Model, length: int, skew: int) -> Tensor:
    """Distinct blocks, none after the token's own. Each lies a share `uniform ** skew` of the way there."""
    gaps = torch.empty(model.kv_heads, length, model.chosen + 1).exponential_(generator=torch.manual_seed(0)).cumsum_(2)
    last = torch.arange(length, dtype=torch.int32)[:, None] // model.block
    shares = gaps[..., :-1].div_(gaps[..., -1:].clone()).pow_(skew)  # in order
    blocks = shares.mul_((last + 1.999 - model.chosen).clamp(min=0)).int().add_(torch.arange(model.chosen))
    return blocks.masked_fill_(blocks > last, -1)


def _mask(model: Model, length: int, skew: int) -> bsa.Mask:
    return masks.from_block_indices(choices(model, length, skew), (1, model.block))


def on_tpu(name: str, length: int, chips: list[str], skews: list[str]) -> Iterator[dict[str, Any]]:
    """Dense attention is priced for one key head, and multiplied."""
    model = MODELS[name]
    kv_heads, *widths = model.dense or (model.kv_heads, *model.widths)
    dense = Case("", length, heads=model.heads // kv_heads, kv_heads=1, width=widths[0], v_width=widths[1])
    case = Case("", length, heads=model.heads, kv_heads=model.kv_heads, width=model.widths[0], v_width=model.widths[1])
    patterns = {skew: _mask(model, length, SKEWS[skew]) for skew in skews}
    for chip in chips:
        dense_ms = 1e3 * kv_heads * tpu_ours.estimate(dense, chip).seconds
        for skew, mask in patterns.items():
            found = bsa.estimate(functools.partial(_attend, attn_mask=mask), *tpu_ours.call(case)[1], chip=chip)
            way = "lists" if "lists" in found.kernels[0][0] else "tiles"
            times = {"ms": 1e3 * found.seconds, "kernels_ms": 1e3 * found.kernel_seconds, "dense_ms": dense_ms}
            yield {"case": name, "tokens": length, "chip": chip, "choice": skew, "way": way, **times} | {
                "x_dense": dense_ms / times["ms"]
            }


def on_cpu(length: int, repeats: int) -> Iterator[dict[str, Any]]:
    model = MODELS["nsa"]
    tensors = peers.inputs(Case("", length, heads=model.heads, kv_heads=model.kv_heads), 128, torch.float32, "cpu")
    patterns = {"dense causal": None} | {name: _mask(model, length, skew) for name, skew in SKEWS.items()}
    steps = {name: peers.training(functools.partial(_attend, attn_mask=x), tensors) for name, x in patterns.items()}
    best = peers.best_seconds(steps, repeats + 1)  # the first turn compiles
    return ({"tokens": length, "keys": x, "step_s": s, "x_dense": best["dense causal"] / s} for x, s in best.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=("tpu", "cpu"))
    parser.add_argument("--cases", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--chips", nargs="+", default=["v5e", "v6e"])
    parser.add_argument("--skews", nargs="+", choices=SKEWS, default=list(SKEWS))
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    if args.device == "cpu":
        rows = [row for length in args.lengths or [1 << 14] for row in on_cpu(length, args.repeats)]
    else:
        cases = [(name, length) for name in args.cases for length in args.lengths or MODELS[name].lengths]
        rows = [row for name, length in cases for row in on_tpu(name, length, args.chips, args.skews)]
    print(peers.table(rows))


if __name__ == "__main__":
    main()
