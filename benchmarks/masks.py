"""What a mask costs: a mask_mod beside the built-in mask, and planning beside attention.

    python -m benchmarks.masks [--only long cpu tpu] [--chips v5e v6e] [--json]

long   seconds and memory to plan a mask_mod window at 128k tokens
cpu    measured: float32, heads of 64
tpu    modelled: bf16, heads of 128, forward and backward; the top-k rows need torch_xla
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.util
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import torch
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax._src.lib.mlir import ir
from torch import Tensor

import torch_bsattn as bsa
from benchmarks.cases import HEAD_DIM, Case
from benchmarks.contenders import torch_peers as peers
from benchmarks.contenders import tpu_ours
from benchmarks.model import tpu_model
from jax_kernels import attention
from jax_kernels.addressing.contiguous import Contiguous
from jax_kernels.backends.tpu import attention as tpu_attention
from jax_kernels.backends.xla.tiles import TileWalk
from jax_kernels.records import Inputs
from jax_kernels.target import CHIPS, Target
from torch_bsattn import _transports, masks
from torch_bsattn._mask.operands import Sizes
from torch_bsattn._transports import isolation

WINDOW, HEADS, CPU_WIDTH = 1024, 16, 64
ROUTED, BLOCK = 8, 128
Rows = list[dict[str, Any]]


def window(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return (q >= kv) & (q - kv < WINDOW)


def documents(query: Tensor, key: Tensor) -> bsa.Mask:
    ids = Case("documents", key.shape[2], documents=True).document_ids
    return masks.documents(torch.from_numpy(ids)) & masks.causal()


MASKS: dict[str, Callable[[Tensor, Tensor], bsa.Mask]] = {
    "built-in": lambda query, key: masks.sliding_window(left=WINDOW - 1),
    "mask_mod": lambda query, key: masks.from_mask_mod(window),
    "documents": documents,
    "top-k": lambda query, key: masks.topk_blocks(query, key, ROUTED, block_size=BLOCK) & masks.causal(),
}
FRESH = ("documents", "top-k")


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def long(length: int, chips: Sequence[str]) -> dict[str, Rows]:
    """From the Python function to the tiles of a TPU's forward and backward, and the CPU's, with cold caches.

    It runs first, since the memory is the growth of the process's peak.
    """
    sizes = Sizes(1, HEADS, 4 * length, 4 * length)
    x: Any = jax.ShapeDtypeStruct((*sizes[:3], HEAD_DIM), jnp.bfloat16)
    before, start = _peak_mib(), time.perf_counter()
    options = attention.Options(mask=masks.from_mask_mod(window)._lowered(sizes, torch.device("cpu"))[0])

    def plan() -> None:
        inputs = Inputs(x, x, x)
        for is_backward in (False, True):
            tpu_attention.prepare(attention.pose(options, Target("tpu", CHIPS[chips[0]]), inputs), inputs, is_backward)
        TileWalk(attention.pose(options, Target("cpu"), inputs), Contiguous(x))

    with isolation.tracing():
        jax.eval_shape(plan)
    row = {"tokens": sizes.q_len, "seconds": time.perf_counter() - start, "memory_mib": _peak_mib() - before}
    return {"planning a mask_mod window": [row]}


def _plan_for_cpu(static: tuple[str, Sizes], target: Target, *operands: Any) -> tuple[Any, ...]:
    source, sizes = static
    x = jax.ShapeDtypeStruct((*sizes[:3], CPU_WIDTH), np.float32)
    problem = attention.pose(attention.Options(mask=source), target, Inputs(x, x, x, operands=operands))
    walk: Any = TileWalk(problem, Contiguous(x))
    return tuple(x for x in (*walk.schedule[:4], walk.mask_cut.q, walk.mask_cut.kv) if x is not None)


def cpu(length: int, chips: Sequence[str]) -> dict[str, Rows]:
    """Every call builds its mask anew. Planning is that, with any routing, and all else before the first tile."""

    def attend(name: str) -> peers.Attend:
        return lambda query, key, value: bsa.block_sparse_attention(query, key, value, MASKS[name](query, key))

    tensors = peers.inputs(Case("window", length // 4), CPU_WIDTH, torch.float32, "cpu")
    steps = {name: peers.training(attend(name), tensors) for name in ("built-in", "mask_mod")}
    peers.assert_agree(steps)
    built_in, mask_mod = peers.best_seconds(steps, 7).values()
    windows = [{"built_in_ms": 1e3 * built_in, "mask_mod_ms": 1e3 * mask_mod, "ratio": mask_mod / built_in}]

    sizes = Sizes(1, HEADS, length, length)
    query, key, value, _ = peers.inputs(Case("", length, heads=HEADS, kv_heads=HEADS), CPU_WIDTH, torch.float32, "cpu")

    def plan(name: str) -> None:
        source, operands = MASKS[name](query, key)._lowered(sizes, query.device)
        _transports.call(_plan_for_cpu, (source, sizes), operands)

    rows = []
    for name in FRESH:
        run = functools.partial(bsa.block_sparse_attention, query, key, value, MASKS[name](query, key))
        planning, whole = peers.best_seconds({"plan": functools.partial(plan, name), "all": run}, 3).values()
        share = planning / (whole - planning)
        rows.append({"mask": name, "planning_ms": 1e3 * planning, "forward_ms": 1e3 * whole, "share": share})
    return {f"CPU, a window's training step at {length // 4} tokens": windows, f"CPU, planning at {length}": rows}


def build(name: str, chip_name: str, length: int) -> tuple[Any, ...]:
    shape = (1, HEADS, length, HEAD_DIM)
    query, key = torch.randn(2, 1, HEADS, length, 8, generator=torch.Generator().manual_seed(0))
    return tpu_ours.training_step(chip_name, shape, shape, MASKS[name](query, key))


def _routing_module(length: int) -> bytes:
    """The router's graph as torch_xla would hand it to the compiler."""
    import torch_xla
    from torch_xla.core import xla_builder

    query, key = (xla_builder.create_placeholder_tensor((1, HEADS, length, HEAD_DIM), torch.bfloat16) for _ in "qk")
    mask = masks.topk_blocks(query, key, ROUTED, block_size=BLOCK)
    lists = mask._routed(Sizes(1, HEADS, length, length), query.device)._operands[-1].tensor
    return _jax.mlir.hlo_to_stablehlo(torch_xla._XLAC._get_xla_tensors_hlo_proto([lists]))


def build_routing(module: bytes) -> tuple[Any, ...]:
    """A StableHLO module as a JAX function: the export of one with the same signature, with its body swapped."""
    dtypes = {"bf16": jnp.bfloat16, "f32": np.float32, "i32": np.int32, "i64": np.int64, "f64": np.float64}
    with mlir.make_ir_context():
        parsed = ir.Module.parse(module)
        signature, portable = ir.SymbolTable(parsed.operation)["main"].type, _export._module_to_bytecode(parsed)
        args, results = (
            [jax.ShapeDtypeStruct(tuple(kind.shape), dtypes[str(kind.element_type)]) for kind in kinds]
            for kinds in (signature.inputs, signature.results)
        )
    jax.config.update("jax_enable_x64", True)  # in the model's own process
    twin = jax.jit(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results], keep_unused=True)
    exported = jax.export.export(twin, platforms=["tpu"])(*args)
    return dataclasses.replace(exported, mlir_module_serialized=portable).call, tuple(args)


def _checked(results: Sequence[Any]) -> Sequence[tpu_model.Estimate]:
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def tpu(length: int, chips: Sequence[str]) -> dict[str, Rows]:
    """Planning is every operation outside the two kernels, and the router."""
    names = [name for name in MASKS if name != "top-k" or importlib.util.find_spec("torch_xla")]
    windows, rows = [], []
    for chip in chips:
        cases = [{"name": name, "chip_name": chip, "length": length} for name in names]
        times = dict(zip(names, _checked(tpu_model.estimate_each("benchmarks.masks:build", chip, cases)), strict=True))
        built_in, mask_mod = (1e3 * times.pop(name).seconds for name in ("built-in", "mask_mod"))
        windows.append({"chip": chip, "built_in_ms": built_in, "mask_mod_ms": mask_mod, "ratio": mask_mod / built_in})
        for name, estimate in times.items():
            planning, kernels = 1e3 * estimate.xla_seconds, 1e3 * (estimate.seconds - estimate.xla_seconds)
            if name == "top-k":
                router = tpu_model.estimate("benchmarks.masks:build_routing", chip, module=_routing_module(length))
                planning += 1e3 * router.seconds
            rows.append(
                {
                    "chip": chip,
                    "mask": name,
                    "planning_ms": planning,
                    "kernels_ms": kernels,
                    "share": planning / kernels,
                }
            )
    return {f"TPU, modelled, a window at {length} tokens": windows, f"TPU, modelled, planning at {length}": rows}


SECTIONS = {"long": long, "cpu": cpu, "tpu": tpu}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--chips", nargs="+", choices=("v5e", "v6e"), default=["v5e", "v6e"])
    parser.add_argument("--length", type=int, default=32768, help="`long` plans four times as many tokens")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if args.length < 1024 or args.length % 512:
        parser.error("--length must be a multiple of 512, and at least 1024.")
    os.environ["PJRT_DEVICE"] = "CPU"

    results: dict[str, Rows] = {}
    for name, section in SECTIONS.items():
        tables = section(args.length, args.chips) if name in args.only else {}
        results |= tables
        for title, rows in () if args.json else tables.items():
            print(f"{title}\n\n{peers.table(rows)}\n", flush=True)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
