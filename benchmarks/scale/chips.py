"""Compiles one Llama-3-8B-shaped layer's training step at a million tokens, for slices of many sizes.

    python -m benchmarks.scale.chips [--chip v5e] [--chips 16 64 256] [--mask window] [--head-shards 1]
    python -m benchmarks.scale.chips --attention-only

Nothing runs, and no large tensor is ever made: the figures are the TPU compiler's.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_bsattn as bsa
from jax_kernels.target import GIB, MIB
from torch_bsattn import masks

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_WIDTH = 4096, 14336, 32, 8, 128
MASKS = {"window": masks.sliding_window(left=4095), "causal": masks.causal()}
AXES = ("sequence", "heads")
_ITEM_BYTES = {"pred": 1, "bf16": 2, "f32": 4, "s32": 4, "u32": 4}
_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(-start)?\(")


class Layer(nn.Module):
    """Float32 weights, sharded over all chips as FSDP does, and bfloat16 activations."""

    def __init__(self, mask: bsa.Mask, mesh: Any) -> None:
        super().__init__()
        self.mesh = mesh
        spec = (None, "heads", "sequence", None)
        self.attention = bsa.BlockSparseAttention(mask, enable_gqa=True, mesh=mesh, partition_spec=spec)
        kv_width = KV_HEADS * HEAD_WIDTH
        shapes = {
            "query": (WIDTH, WIDTH),
            "key": (kv_width, WIDTH),
            "value": (kv_width, WIDTH),
            "out": (WIDTH, WIDTH),
            "gate": (HIDDEN, WIDTH),
            "up": (HIDDEN, WIDTH),
            "down": (WIDTH, HIDDEN),
            "attention_norm": (WIDTH,),
            "mlp_norm": (WIDTH,),
        }
        self.weights = nn.ParameterDict({name: nn.Parameter(self.blank(shape)) for name, shape in shapes.items()})

    def blank(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, axis: int = 0) -> Tensor:
        """A lazy tensor, with one axis sharded over all chips."""
        from torch_xla.distributed.spmd import mark_sharding

        tensor = torch.zeros(shape, dtype=dtype, device="xla")
        mark_sharding(tensor, self.mesh, tuple(AXES if i == axis else None for i in range(len(shape))))
        return tensor

    def forward(self, x: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
        normed = self._norm(x, "attention_norm")
        query, key, value = (
            self._linear(normed, name).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        out = self.attention(_rotated(query, positions), _rotated(key, positions), value, masks.documents(ids))
        x = x + self._linear(out.transpose(1, 2).flatten(2), "out")
        normed = self._norm(x, "mlp_norm")
        return x + self._linear(F.silu(self._linear(normed, "gate")) * self._linear(normed, "up"), "down")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * self.weights[name]).to(x.dtype)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        from torch_xla.distributed.spmd import mark_sharding_with_gradients

        result = F.linear(x, self.weights[name].to(x.dtype))
        return mark_sharding_with_gradients(result, self.mesh, (None, AXES, None))


def _rotated(x: Tensor, positions: Tensor) -> Tensor:
    frequencies = 500_000 ** (-torch.arange(0, HEAD_WIDTH, 2, device=x.device) / HEAD_WIDTH)
    angles = positions[:, None, :, None] * frequencies
    left, right = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([left * cos - right * sin, left * sin + right * cos], -1).to(x.dtype)


def compile_steps(chip: str, chips: int, head_shards: int, mask: str, length: int, whole: bool) -> tuple[Any, Any]:
    """Reports on (the layer's step with AdamW if `whole`, attention's own step). Once in a process."""
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(chips), TPU_SKIP_MDS_QUERY="1")
    import torch_xla.runtime
    from torch_xla.distributed.spmd import Mesh, mark_sharding

    torch_xla.runtime.use_spmd()
    mesh = Mesh(list(range(chips)), (chips // head_shards, head_shards), AXES)
    layer = Layer(MASKS[mask], mesh)
    optimizer = torch.optim.AdamW(layer.parameters(), capturable=True)
    for weight in layer.parameters():
        moments = {name: layer.blank(weight.shape) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.ones((), device="xla"), **moments}
    x, d_out = (layer.blank((1, length, WIDTH), torch.bfloat16, axis=1) for _ in range(2))
    positions, ids = (layer.blank((1, length), torch.int32, axis=1) for _ in range(2))
    x.requires_grad_()  # as in every layer but the first

    def train() -> Tensor:
        out = layer(x, positions, ids)
        out.backward(d_out)
        optimizer.step()
        optimizer.zero_grad()
        return out

    shapes = [(1, heads, length, HEAD_WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    tensors = [torch.zeros(shape, dtype=torch.bfloat16, device="xla") for shape in shapes]
    for tensor in tensors:
        mark_sharding(tensor, mesh, layer.attention.partition_spec)
    leaves = [tensor.requires_grad_() for tensor in tensors[:3]]

    def attend() -> Any:
        out = layer.attention(*leaves, masks.documents(ids))
        return out, torch.autograd.grad(out, leaves, tensors[3])

    return bsa.check_tpu(train, chip=chip) if whole else None, bsa.check_tpu(attend, chip=chip)


def exchanged_bytes(hlo: str) -> Counter[str]:
    """For each kind of collective, the size on one chip of the larger of what goes in and what comes out."""
    totals: Counter[str] = Counter()
    chains, computation = set(), ""
    for line in hlo.splitlines():
        if not line.startswith(" "):
            computation = line
        elif match := _COLLECTIVE.search(line):
            if chain := re.search(r'chain_id="(\d+)"', line):  # printed again in each fusion that carries it
                if chain[1] in chains:
                    continue
                chains.add(chain[1])
            sizes = [
                _ITEM_BYTES[dtype] * math.prod(map(int, shape.split(",")))
                for dtype, shape in re.findall(r"(\w+)\[([\d,]+)\]", match[1])
            ]
            kind = "reduce-scatter" if computation.startswith("%all-reduce-scatter") else match[2]
            totals[kind] += max(sizes) if match[3] else sum(sizes)  # a start lists its input and its result
    return totals


def print_scale(args: argparse.Namespace) -> None:
    print("| chips | peak HBM, GiB | fits | exchanged, MiB | attention alone: peak HBM, GiB | exchanged, MiB |")
    print("|---|---|---|---|---|---|")
    for chips in args.chips:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(
                compile_steps, args.chip, chips, args.head_shards, args.mask, args.length, not args.attention_only
            )
            layer, attention = job.result()
        cells = [
            f"{chips} {args.chip}",
            f"{layer.peak_hbm_bytes / GIB:.2f}" if layer else "",
            ("yes" if layer.fits else "no") if layer else "",
            f"{exchanged_bytes(layer.hlo).total() / MIB:,.0f}" if layer and layer.fits else "",
            f"{attention.peak_hbm_bytes / GIB:.2f}",
            ", ".join(f"{size / MIB:,.1f} {kind}" for kind, size in exchanged_bytes(attention.hlo).items()),
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chip", default="v5e", choices=("v4", "v5e", "v5p", "v6e"))
    parser.add_argument("--chips", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--mask", default="window", choices=MASKS, help="and-ed with documents")
    parser.add_argument("--head-shards", type=int, default=1, choices=(1, 2, 4, 8))
    parser.add_argument("--length", type=int, default=1 << 20)
    parser.add_argument("--attention-only", action="store_true", help="skip the layer, which takes longest")
    print_scale(parser.parse_args())


if __name__ == "__main__":
    main()
