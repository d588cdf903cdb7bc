"""Times the CPU backend beside compiled FlexAttention and masked SDPA: float32, 8 heads of 64.

    python -m benchmarks.cpu [--only speed causal packed bias scaling overhead] [--device xla] [--json]

FlexAttention has no backward on a CPU, so it is the peer of the forward, and SDPA that of a training step.
Run it on an idle machine: XLA joins its threads after each operation, and so suffers most from a busy one.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import torch_bsattn as bsa
from benchmarks.cases import Case
from benchmarks.contenders import torch_peers as peers
from jax_kernels import attention
from jax_kernels.records import Cotangents, Inputs, Saved, flatten
from jax_kernels.target import Target
from torch_bsattn._transports import isolation

WIDTH = 64
SMALL_SHAPE = (1, 2, 128, 32)
SMALL_CALLS = 300
Rows = list[dict[str, Any]]


def cases(length: int) -> list[Case]:
    """Each of about 10% density at 8,192 tokens."""
    return [
        Case("window", length, window=864),
        Case("window_global", length, window=608, global_tokens=128),
        Case("documents", length, documents=True, seed=7),
        Case("scattered", length, block_size=128),
    ]


def _finished(run: Callable[[], Sequence[torch.Tensor]], device: str) -> Callable[[], Sequence[torch.Tensor]]:
    if device == "cpu":
        return run
    import torch_xla

    def run_and_wait() -> Sequence[torch.Tensor]:
        results = run()
        torch_xla.sync(wait=True)
        return results

    return run_and_wait


def speed(length: int, device: str, repeats: int) -> Rows:
    rows = []
    for case in cases(length):
        tensors = peers.inputs(case, WIDTH, torch.float32, "cpu")
        ours, own_tensors = peers.ours(case, device), [tensor.to(device) for tensor in tensors]
        forwards = {
            "forward": _finished(peers.forward(ours, own_tensors), device),
            "flex": peers.forward(peers.flex(case, "cpu"), tensors),
        }
        steps = {
            "step": _finished(peers.training(ours, own_tensors), device),
            "sdpa": peers.training(peers.masked_sdpa(case, "cpu", torch.float32), tensors),
        }
        peers.assert_agree(forwards)
        peers.assert_agree(steps)
        best = peers.best_seconds(forwards, 3 * repeats) | peers.best_seconds(steps, repeats)
        rows.append(
            {
                "mask": case.name,
                "density": case.pairs / length**2,
                "forward_ms": 1e3 * best["forward"],
                "flex_ms": 1e3 * best["flex"],
                "x_flex": best["flex"] / best["forward"],
                "step_ms": 1e3 * best["step"],
                "sdpa_ms": 1e3 * best["sdpa"],
                "x_sdpa": best["sdpa"] / best["step"],
            }
        )
    return rows


def causal(length: int, device: str, repeats: int) -> Rows:
    """A training step beside SDPA's own causal kernel, up to `length`."""
    rows = []
    for dtype, tokens in itertools.product((torch.float32, torch.bfloat16), (length // 4, length // 2, length)):
        case = Case("causal", tokens)
        tensors = peers.inputs(case, WIDTH, dtype, "cpu")
        steps = {
            "step": _finished(peers.training(peers.ours(case, device), [x.to(device) for x in tensors]), device),
            "sdpa": peers.training(functools.partial(F.scaled_dot_product_attention, is_causal=True), tensors),
        }
        peers.assert_agree(steps)
        best = peers.best_seconds(steps, repeats)
        times = {f"{name}_ms": 1e3 * seconds for name, seconds in best.items()}
        rows.append({"dtype": str(dtype), "tokens": tokens, **times, "x_sdpa": best["sdpa"] / best["step"]})
    return rows


def packed(length: int, device: str, repeats: int) -> Rows:
    """A causal training step of `varlen_attn` on twice the length, and on those sequences ten times over."""
    lengths, steps = torch.from_numpy(np.bincount(Case("", 2 * length).document_ids[0])), {}
    for times in (1, 10):
        starts, longest = F.pad(lengths.repeat(times).cumsum(0), (1, 0)).int().to(device), int(lengths.max())
        options = {"cu_seq_q": starts, "cu_seq_k": starts, "max_q": longest, "max_k": longest, "window_size": (-1, 0)}
        tensors = torch.randn(4, 2 * length * times, 8, WIDTH).to(device)
        steps[tensors.shape[1]] = _finished(
            peers.training(functools.partial(bsa.varlen_attn, **options), tensors), device
        )
    best = peers.best_seconds(steps, min(repeats, 2) + 1)  # the first turn compiles
    return [{"tokens": tokens, "step_ms": 1e3 * s, "x_time": s / best[2 * length]} for tokens, s in best.items()]


def bias(length: int, device: str, repeats: int) -> Rows:
    """A training step under the window, with a learned table by distance.

    SDPA gets the dense bias as a ready leaf, so it pays neither to build that nor to sum its gradient by distance.
    """
    case = cases(length)[0]
    query, key, value, d_out = peers.inputs(case, WIDTH, torch.float32, "cpu")
    table = torch.randn(case.heads, case.window, generator=torch.Generator().manual_seed(1))
    distance = torch.arange(length)[:, None] - torch.arange(length)
    dense = table[:, distance.clamp(0, case.window - 1)]
    dense.masked_fill_((distance < 0) | (distance >= case.window), -torch.inf)
    mask = case.mask(device)

    def ours(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
        return bsa.block_sparse_attention(
            query, key, value, mask, score_mod=lambda s, b, h, q, kv: s + table[h, q - kv]
        )

    own = [tensor.to(device) for tensor in (query, key, value, table, d_out)]
    steps = {
        "step": _finished(peers.training(ours, own), device),
        "sdpa": peers.training(F.scaled_dot_product_attention, [query, key, value, dense[None], d_out]),
    }
    peers.assert_agree({name: lambda step=step: step()[:4] for name, step in steps.items()})  # type: ignore[misc]
    steps["plain"] = _finished(peers.training(peers.ours(case, device), [*own[:3], own[4]]), device)
    steps["plain"]()
    best = peers.best_seconds(steps, repeats)
    times = {f"{name}_ms": 1e3 * seconds for name, seconds in best.items()}
    return [{"mask": case.name, **times, "x_sdpa": best["sdpa"] / best["step"]}]


def _backward_bytes(case: Case) -> int:
    """What XLA allots to the backward, the step's peak: its inputs, results and temporaries."""
    tokens = jax.ShapeDtypeStruct((case.batch, case.heads, case.length, WIDTH), np.float32)
    lse = jax.ShapeDtypeStruct(tokens.shape[:3], np.float32)
    slots, arrays = flatten(Inputs(tokens, tokens, tokens), Saved(tokens, lse, lse), Cotangents(tokens, lse))
    options = attention.Options(slots, case.mask()._source)
    with isolation.tracing():
        backward = jax.jit(lambda *arrays: attention.backward(options, Target("cpu"), *arrays))
        memory: Any = backward.lower(*arrays).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def scaling(length: int, device: str, repeats: int) -> Rows:
    """A training step under one window: as it is, with a few rows that see every key, and ten times as long."""
    window = cases(length)[0]
    variants = [
        window,
        dataclasses.replace(window, name="4 global tokens", global_tokens=4),
        dataclasses.replace(window, name="10x the length", length=10 * length),
    ]
    runs = {}
    for case in variants:
        tensors = peers.inputs(case, WIDTH, torch.float32, device)
        runs[case.name] = _finished(peers.training(peers.ours(case, device), tensors), device)
        runs[case.name]()
    best = peers.best_seconds(runs, repeats)
    memory = {case.name: _backward_bytes(case) for case in variants}
    return [
        {
            "mask": name,
            "step_ms": 1e3 * best[name],
            "x_time": best[name] / best[window.name],
            "memory_mib": memory[name] / 2**20,
            "x_memory": memory[name] / memory[window.name],
        }
        for name in runs
    ]


def overhead(length: int, device: str, repeats: int) -> Rows:
    """The median warm forward of a small input that requires gradients. An xla tensor's is only traced."""
    rows = []
    for place in ("cpu", "xla") if importlib.util.find_spec("torch_xla") else ("cpu",):
        if place == "xla":
            import torch_xla  # noqa: F401
        tensors = [torch.randn(SMALL_SHAPE).to(place).requires_grad_() for _ in range(3)]
        ids = (torch.arange(SMALL_SHAPE[2], dtype=torch.int32) // 50).to(place)
        attention = bsa.BlockSparseAttention(bsa.masks.sliding_window(left=63))
        for name, mask in (("window", None), ("window and documents", bsa.masks.documents(ids))):
            times = []
            for _ in range(SMALL_CALLS):
                start = time.perf_counter()
                attention(*tensors, mask)
                times.append(time.perf_counter() - start)
            rows.append({"mask": name, "tensors": place, "call_ms": 1e3 * statistics.median(times)})
    return rows


SECTIONS = {"speed": speed, "causal": causal, "packed": packed, "bias": bias, "scaling": scaling, "overhead": overhead}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--device", choices=("cpu", "xla"), default="cpu", help="xla: torch_xla's XLA:CPU")
    parser.add_argument("--length", type=int, default=8192, help="a multiple of 128")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if args.length < 128 or args.length % 128 or args.repeats < 1:
        parser.error("--length must be a positive multiple of 128, and --repeats at least 1.")
    os.environ["PJRT_DEVICE"] = "CPU"
    if args.device == "xla":
        import torch_xla

        torch_xla.device()  # before any backward on the CPU, or autograd gets no thread for it

    results = {}
    for name in args.only:
        results[name] = SECTIONS[name](args.length, args.device, args.repeats)
        if not args.json:
            print(f"{name}\n\n{peers.table(results[name])}\n", flush=True)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
