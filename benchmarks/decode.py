"""Decoding: modelled on a TPU, and measured on the CPU.

    python -m benchmarks.decode tpu    # beside tokamax's batched_rpa, where that is installed
    python -m benchmarks.decode cpu

On a TPU there are 16 sequences with 32 heads on 8, of width 128, in bfloat16. On the CPU there is one, in float32.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import torch_bsattn as bsa
from benchmarks.cases import REAL_SHAPES
from benchmarks.contenders import torch_peers, tpu_ours
from benchmarks.model import tpu_model
from jax_kernels.model import timing
from jax_kernels.target import CHIPS
from torch_bsattn import masks

SEQUENCES, HEADS, KV_HEADS, WIDTH, PAGE = 16, 32, 8, 128, 256
_meta = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")


def _contiguous(chip: str) -> dict[str, Any]:
    dense, window = REAL_SHAPES["decode"], REAL_SHAPES["decode_window"]
    cases = {
        "decode": dense,
        "decode_window": window,
        "decode_window, 256k": dataclasses.replace(window, length=1 << 18),
    }
    cases |= {"whole cache, 128k": (long := dataclasses.replace(dense, length=1 << 17))}
    found = {name: tpu_ours.estimate(case, chip) for name, case in cases.items()}
    blocks = torch.rand(SEQUENCES, KV_HEADS, 1, 1024, generator=torch.manual_seed(0)).argsort()[..., :16]
    mask = masks.from_block_indices(blocks, (1, 128)) & long.mask()
    attention = bsa.BlockSparseAttention(mask, enable_gqa=True)
    return found | {"16 blocks, 128k": bsa.estimate(attention, *tpu_ours.call(long)[1], chip=chip)}


def _paged(lengths: np.ndarray, chip: str) -> tuple[Any, float | None]:
    """Ours, and the seconds of tokamax's kernels, at the better of two tilings."""
    pages = -(-int(lengths.max()) // PAGE)
    table = np.random.default_rng(0).permutation(SEQUENCES * pages).astype(np.int32)
    ends, pool = np.arange(SEQUENCES + 1, dtype=np.int32), _meta(len(table), PAGE, KV_HEADS, WIDTH)
    paging = {"seqused_k": torch.tensor(lengths), "block_table": torch.tensor(table).view(SEQUENCES, -1)}

    def attend(*tensors: torch.Tensor) -> Any:
        return bsa.varlen_attn(*tensors, torch.tensor(ends), None, 1, pages * PAGE, enable_gqa=True, **paging)

    ours = bsa.estimate(attend, _meta(SEQUENCES, HEADS, WIDTH), pool, pool, chip=chip)
    if importlib.util.find_spec("tokamax") is None:
        return ours, None
    peer = importlib.import_module("tokamax._src.ops.batched_rpa.pallas_mosaic_tpu")
    operator = peer.PallasTpuBatchedRpa(bypass_device_check=True)
    shapes = (SEQUENCES, HEADS, WIDTH), *[(SEQUENCES, KV_HEADS, WIDTH)] * 2, (len(table), PAGE, KV_HEADS, 2, WIDTH)
    arrays = *(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes), lengths, table, ends, np.int32([SEQUENCES] * 3)

    def seconds(keys: int, together: int) -> float:
        config = operator.config_cls(bkv_sz=keys, decode_batch_size=together, prefill_batch_size=1)
        replayed = tpu_model.replayed(lambda *x: operator._fwd(*x, config=config)[0], arrays, chip)
        return timing.Counts(replayed, CHIPS[chip]).times().kernels.sum()  # a server lets it update the cache in place

    return ours, min(itertools.starmap(seconds, ((512, 4), (2048, 2))))


def tpu(chips: list[str]) -> list[dict[str, Any]]:
    rows = []
    for chip in chips:
        found = {name: (estimate, None) for name, estimate in _contiguous(chip).items()}
        for longest in (1 << 10, 1 << 13, 1 << 16):
            lengths = np.random.default_rng(0).integers(longest // 4, longest + 1, SEQUENCES, np.int32)
            found[f"paged and ragged, {longest >> 10}k"] = _paged(lengths, chip)  # type: ignore[assignment]
        for name, (ours, peer) in found.items():
            times = {
                "us": ours.seconds * 1e6,
                "kernels_us": ours.kernel_seconds * 1e6,
                "share_of_limit": ours.floor_seconds / ours.seconds,
            }
            rows.append({"case": name, "chip": chip, **times, "tokamax_us": (peer or np.nan) * 1e6})
    return rows


@torch.no_grad()
def cpu(steps: int = 200) -> list[dict[str, Any]]:
    """The median of calls on a cache that grows each time. Ours builds its mask in the call."""
    rows, pattern = [], (masks.sliding_window(left=255) | masks.global_tokens(4)) & masks.causal()
    calls = {
        "ours": lambda q, k, v: bsa.block_sparse_attention(q, k, v, pattern.shift(k.shape[2] - 1)),
        "sdpa": torch.nn.functional.scaled_dot_product_attention,
    }
    for length in (1 << 10, 1 << 13, 1 << 16):
        query, cache, row = torch.randn(1, 8, 1, 64), torch.randn(2, 1, 8, length + steps, 64), {"keys": length}
        for name, attend in calls.items():
            times = []
            for step in range(steps):
                key, value = cache[..., : length + step, :]
                start = time.perf_counter()
                attend(query, key, value)
                times.append(time.perf_counter() - start)
            row[f"{name}_ms"] = statistics.median(times) * 1e3  # type: ignore[assignment]
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("where", choices=("tpu", "cpu"))
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=["v5e", "v6e"])
    options = parser.parse_args()
    print(torch_peers.table(tpu(options.chips) if options.where == "tpu" else cpu()))


if __name__ == "__main__":
    main()
