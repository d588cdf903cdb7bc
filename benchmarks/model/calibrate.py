"""Checks the TPU model against the times, measured on hardware, in tokamax's autotuning tables.

    python -m benchmarks.model.calibrate     # needs tokamax, so the newest stack

Each timed call is rebuilt from its recorded shapes and tiles, compiled, and priced like any other function,
the ops around the kernel included. Nothing in the model was fitted to these times. The sample is every causal
bf16 forward on v6e with heads of 128, and the like backwards up to 8k tokens on tpu7x, the only chip with
backward times. The tables hold no attention times for v5e.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.model import tpu_model
from benchmarks.model.tpu_cycles import CompileError

# pass: (chip, table)
TABLES = {
    "forward": ("v6e", "tpu_v6_lite/pallas_mosaic_tpu_flash_attention.json"),
    "backward": ("tpu7x", "tpu7x/pallas_mosaic_tpu_splash_attention_vjp.json"),
}


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text.partition("[")[2])))


def _in_sample(direction: str, call: dict[str, Any]) -> bool:
    q, k, mask = _shape(call["q"]), _shape(call["k"]), call["mask"]
    if not call["q"].startswith("bf16") or q[-1] != 128 or mask["bool_mask"] or call["dropout_rate"]:
        return False
    if direction == "forward":
        return mask["causal_mask"] == {"offset": 0, "window_size": None} and not call["logits_soft_cap"]
    return mask["is_causal"] and not call["segment_ids"] and len(q) == 3 and q[1] == k[1] <= 8192


def _measurements(directory: Path, direction: str) -> Iterator[tuple[dict[str, Any], float]]:
    """Yields the arguments of `forward` or `backward`, and the seconds measured."""
    for key, timings in json.loads((directory / TABLES[direction][1]).read_text()).items():
        call = json.loads(key)
        for tiles, timing in timings.items() if timings and _in_sample(direction, call) else ():
            job = {"q": _shape(call["q"]), "kv": _shape(call["k"]), "tiles": json.loads(tiles)}
            if direction == "forward":
                job["residuals"] = call["return_residuals"]
            yield job, statistics.median(timing["evaluation_times_ms"]) / 1e3


def _kernel(length: int, tiles: dict[str, Any], **options: Any) -> Any:
    from tokamax._src.ops.splash_attention import splash_attention_kernel as splash
    from tokamax._src.ops.splash_attention import splash_attention_mask as masks

    layouts = {name: splash.QKVLayout(value) for name, value in tiles.items() if name.endswith("_layout")}
    config = dataclasses.replace(splash.SplashConfig.get_default(), **{**tiles, **layouts})
    return splash.make_splash_mha_single_device(masks.CausalMask((length, length)), config=config, **options)


def forward(q: tuple, kv: tuple, tiles: dict[str, Any], residuals: bool) -> tuple[Any, tuple, dict]:
    """tokamax's `dot_product_attention`, which takes [B, L, H, D] and transposes it."""
    kernel = _kernel(q[1], tiles, save_residuals=residuals, downcast_smem_data=False)

    def attend(q: Any, k: Any, v: Any) -> Any:
        result = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v)))
        out, statistics = result if residuals else (result, None)
        return out.swapaxes(1, 2), statistics

    return attend, tuple(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (q, kv, kv)), {}


def backward(q: tuple, kv: tuple, tiles: dict[str, Any]) -> tuple[Any, tuple, dict]:
    """The backward alone, on [H, L, D], from the forward's output and log-sum-exp."""
    from tokamax._src.ops.splash_attention import splash_attention_kernel as splash

    square = dict.fromkeys(("block_q", "block_kv", "block_kv_compute"), tiles["block_q_dkv"])
    kernel = _kernel(q[1], {**tiles, **square})

    def gradients(q: Any, k: Any, v: Any, out: Any, d_out: Any, lse: Any) -> Any:
        saved = (q, k, v, None, None, out, lse * splash.LOG2E, kernel.dkv_mask_info, None)
        return splash._splash_attention_bwd(**kernel.kwargs, res=saved, grads=d_out)[2:5]

    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (q, kv, kv, q, q)]
    return gradients, (*arrays, jax.ShapeDtypeStruct(q[:2], jnp.float32)), {}


def check(directory: Path, direction: str) -> None:
    chip = TABLES[direction][0]
    jobs, measured = zip(*_measurements(directory, direction), strict=True)
    print(f"{direction} on {chip}\n{'query':<22}{'lse':>5}{'measured ms':>13}{'modelled ms':>13}{'error':>8}")
    errors = []
    results = tpu_model.estimate_each(f"benchmarks.model.calibrate:{direction}", chip, jobs)
    for job, seconds, result in zip(jobs, measured, results, strict=True):
        if isinstance(result, CompileError):
            raise result
        errors.append(result.seconds / seconds - 1)
        lse = "yes" if job.get("residuals") else ""
        print(f"{job['q']!s:<22}{lse:>5}{seconds * 1e3:>13.3f}{result.seconds * 1e3:>13.3f}{errors[-1]:>+8.1%}")
    typical = statistics.median(map(abs, errors))
    print(f"{len(errors)} times: median error {typical:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=TABLES, help="check one pass")
    options = parser.parse_args()
    package = importlib.util.find_spec("tokamax")
    if package is None or package.origin is None:
        sys.exit("tokamax is not installed; it needs Python 3.12 and the newest JAX: pip install tokamax")
    for direction in [options.only] if options.only else TABLES:
        check(Path(package.origin).parent / "data" / "autotuning", direction)


if __name__ == "__main__":
    main()
