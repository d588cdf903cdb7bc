"""Neighbourhoods on a video's grid, beside full attention. Putting the tokens into bricks and back is included.

    python -m benchmarks.video tpu [--chips v5e v6e]
    python -m benchmarks.video cpu

A TPU's times are modelled by `bsa.estimate`, for 24 heads of 128 in bfloat16. The CPU's are measured, for 2 heads of
64 in float32. Splash gets the same mask at the best of several tiles, both in row-major order and in bricks that its
user has made beforehand, at no charge. It and our full attention are priced for one head, and multiplied.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import torch_bsattn as bsa
from benchmarks.cases import HEAD_DIM, Case
from benchmarks.contenders import torch_peers as peers
from benchmarks.model import tpu_model
from jax_kernels.model import timing
from jax_kernels.target import CHIPS
from torch_bsattn import masks

HEADS = 24
Sides = tuple[int, int, int]


class Video(NamedTuple):
    grid: Sides
    window: Sides
    stride: Sides
    bricks: tuple[Sides, ...] = ()  # that Splash tries, each as one tile

    def mask(self) -> bsa.Mask:
        return masks.neighborhood(self.grid, self.window, stride=self.stride)

    def axes(self) -> list[np.ndarray]:
        """Each one's own mask."""
        lines = (masks.neighborhood(n, window, stride=stride) for n, window, stride in zip(*self[:3], strict=True))
        return [line.to_dense(1, 1, n, n)[0, 0].numpy() for line, n in zip(lines, self.grid, strict=True)]


ON_TPU = (
    Video((30, 48, 80), (18, 24, 24), (6, 8, 8), ((6, 8, 8), (6, 8, 16))),
    Video((21, 45, 80), (9, 15, 15), (1, 1, 1), ((4, 8, 8), (3, 8, 16), (8, 8, 8), (4, 16, 16))),
)
ON_CPU = Video((16, 48, 48), (6, 24, 24), (2, 8, 8))


def _ours(mask: bsa.Mask | None, heads: int, length: int, chip: str, trains: bool) -> float:
    tensors = torch.empty(3, 1, heads, length, HEAD_DIM, dtype=torch.bfloat16, device="meta")
    attend = functools.partial(bsa.block_sparse_attention, attn_mask=mask)
    return bsa.estimate(attend, *(x.requires_grad_(trains) for x in tensors), chip=chip).seconds * HEADS / heads


def _pairs_in_tiles(video: Video, tile_of_token: np.ndarray) -> np.ndarray:
    """[query tiles, key tiles]."""
    members = np.eye(tile_of_token.max() + 1, dtype=np.float32)[tile_of_token]
    seen = np.einsum("at,bh,cw,thwk->abck", *video.axes(), members, optimize=True)
    return members.reshape(-1, members.shape[3]).T @ seen.reshape(-1, members.shape[3])


def _splash(pairs: np.ndarray, tile: int, chip: str, trains: bool) -> float:
    """A partial tile costs the same whatever it holds, so two stand for all. The real ones take gigabytes."""
    length, partial = len(pairs) * tile, np.tri(tile, dtype=bool)
    tiles = [np.zeros_like(partial), partial, ~partial, np.ones_like(partial)]

    class Stored(splash.Mask):
        shape = (length, length)
        __eq__, __hash__ = object.__eq__, object.__hash__

        def __getitem__(self, at: tuple[slice, slice]) -> np.ndarray:
            row, column = (axis.start // tile for axis in at)
            return tiles[{0: 0, tile * tile: 3}.get(pairs[row, column], 1 + (row + column) % 2)]

    sides = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    sizes = splash.BlockSizes(**dict.fromkeys(sides, tile))
    kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([Stored()]), block_sizes=sizes)

    def step(query: Any, key: Any, value: Any, d_out: Any) -> Any:
        if not trains:
            return kernel(query, key, value)
        out, backward = jax.vjp(kernel, query, key, value)
        return out, backward(d_out)

    arrays = [jax.ShapeDtypeStruct((1, length, HEAD_DIM), jnp.bfloat16)] * 4
    return HEADS * timing.Counts(tpu_model.replayed(step, arrays, chip), CHIPS[chip]).times().total


def _tilings(video: Video) -> dict[str, list[tuple[np.ndarray, int]]]:
    tokens, places = np.arange(math.prod(video.grid)).reshape(video.grid), np.indices(video.grid)

    def in_bricks(sides: Sides) -> np.ndarray:
        numbers = places // np.reshape(sides, (3, 1, 1, 1))
        return np.ravel_multi_index(numbers, numbers.max((1, 2, 3)) + 1)

    return {
        "splash_ms": [(_pairs_in_tiles(video, tokens // tile), tile) for tile in (256, 512, 1024)],
        "in_bricks_ms": [(_pairs_in_tiles(video, in_bricks(x)), math.prod(x)) for x in video.bricks],
    }


def on_tpu(video: Video, chips: list[str]) -> Iterator[dict[str, Any]]:
    length, tilings = math.prod(video.grid), _tilings(video)
    for chip in chips:
        for name, trains in (("forward", False), ("forward + backward", True)):
            ours, full = _ours(video.mask(), HEADS, length, chip, trains), _ours(None, 1, length, chip, trains)
            row = {"grid": video.grid, "chip": chip, "pass": name, "ms": 1e3 * ours, "full_ms": 1e3 * full}
            of_splash = {way: 1e3 * min(_splash(*x, chip, trains) for x in tried) for way, tried in tilings.items()}
            yield row | {"x_full": full / ours} | of_splash


def on_cpu(repeats: int) -> dict[str, Any]:
    tensors = peers.inputs(Case("", math.prod(ON_CPU.grid), heads=2, kv_heads=2), 64, torch.float32, "cpu")
    calls = {"ours": bsa.BlockSparseAttention(ON_CPU.mask()), "sdpa": F.scaled_dot_product_attention}
    best = peers.best_seconds({name: peers.forward(x, tensors) for name, x in calls.items()}, repeats + 1)
    return {"grid": ON_CPU.grid, "s": best["ours"], "sdpa_s": best["sdpa"], "x_sdpa": best["sdpa"] / best["ours"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=("tpu", "cpu"))
    parser.add_argument("--chips", nargs="+", default=["v5e", "v6e"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    on_chips = (row for video in ON_TPU for row in on_tpu(video, args.chips))
    print(peers.table([on_cpu(args.repeats)] if args.device == "cpu" else list(on_chips)))


if __name__ == "__main__":
    main()
