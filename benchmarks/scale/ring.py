"""Attention alone on a sequence that is sharded among many chips: memory, bytes sent and balance.

    python -m benchmarks.scale.ring counted [--chips 64] [--length 1048576]
    python -m benchmarks.scale.ring measured [--processes 2 4] [--length 16384]

`counted` traces one chip's forward and backward for a v5e, with 32 heads on 8 of width 128 in bfloat16, and runs
nothing. `measured` runs a causal step with DTensors on gloo processes, with 8 heads of 64 in float32, on Linux.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch

import torch_bsattn as bsa
from benchmarks.contenders import torch_peers as peers
from benchmarks.model import memory
from jax_kernels import attention, records
from jax_kernels.compose import reach
from jax_kernels.compose.exchanges import AXIS, Own
from jax_kernels.expr.nodes import Q, constant
from jax_kernels.expr.scope import Scope
from jax_kernels.model import fusions
from jax_kernels.model.graph import Body
from jax_kernels.plan.planner import TILE
from jax_kernels.records import Cotangents, Inputs, Saved
from jax_kernels.target import CHIPS, GIB, MIB, Shards, Target
from torch_bsattn import masks
from torch_bsattn._hf.pattern import at_positions
from torch_bsattn._mask.operands import Sizes

HEADS, KV_HEADS, WIDTH, CHIP = 32, 8, 128, "v5e"
WINDOW = (masks.sliding_window(left=4095) | masks.global_tokens(128)) & masks.causal()


def document_ids(length: int) -> np.ndarray:
    """Of 1k to 256k tokens, evenly on a logarithmic scale."""
    lengths = (1024 * 256 ** np.random.default_rng(0).random(length // 1024)).astype(int)
    return np.searchsorted(lengths.cumsum(), np.arange(length), "right").astype(np.int32)


def _masks(length: int) -> dict[str, bsa.Mask]:
    ids = torch.from_numpy(document_ids(length))[None]
    pattern = at_positions(WINDOW, ids, ids, (ids, ids), is_padded=False)  # only the shapes matter
    documents = masks.causal() & masks.documents(ids)
    return {
        "causal": masks.causal(),
        "causal, documents": documents,
        "a window, global tokens": WINDOW,
        "the same as a pattern": documents & pattern,
    }


def _shapes(span: int) -> list[Any]:
    return [jax.ShapeDtypeStruct((1, n, span, WIDTH), jnp.bfloat16) for n in (HEADS, KV_HEADS, KV_HEADS, HEADS)]


def one_chip(mask: bsa.Mask, chips: int, length: int) -> tuple[Body, reach.Plan]:
    sizes, target, plans, choose = Sizes(1, HEADS, length, length), Target("tpu", CHIPS[CHIP]), [], reach.choose
    source, operands = mask._lowered(sizes, torch.device("cpu"))
    options = attention.Options(mask=source, shards=Shards(sequence=chips, sizes=tuple(sizes)))

    def run(kernel: Any, *given: Any) -> Any:
        slots, arrays = records.flatten(*given)
        return kernel(options._replace(slots=slots), target, *arrays)

    def step(query: Any, key: Any, value: Any, d_out: Any, shard: Any, *tables: Any) -> Any:
        inputs = Inputs(query, key, value, operands=tables, shard=shard)
        out, lse, *statistics = run(attention.forward, inputs)
        return out, run(attention.backward, inputs, Saved(out, *statistics), Cotangents(d_out, jnp.zeros_like(lse)))

    args = [*_shapes(length // chips), np.zeros(3, np.int32), *(x.numpy() for x in operands)]
    with mock.patch.object(reach, "choose", lambda *args: plans.append(choose(*args)) or plans[-1]):  # type: ignore
        return memory.traced(step, args, CHIP, [(AXIS, chips)]), plans[0]


def _tokamax(chips: int, length: int) -> Body:
    """Its ring takes a full mask, or a dense array of all pairs, which at this length would be a terabyte."""
    from tokamax._src.ops.splash_attention import ring_attention_kernel as ring
    from tokamax._src.ops.splash_attention import splash_attention_mask

    sides = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv")
    config = ring.SplashConfig(
        **dict.fromkeys(sides, 2048), block_kv_compute=512, block_kv_dkv_compute=512, dq_reduction_steps=3
    )
    shards = {"q_seq_shards": chips, "kv_seq_shards": chips}
    kernel = ring.make_ring_attention(
        splash_attention_mask.FullMask((length, length)), config=config, is_mqa=False, ring_axis=AXIS, **shards
    )
    own = jax.tree.map(lambda x: x[: len(x) // chips], kernel)

    def step(query: Any, key: Any, value: Any, d_out: Any) -> Any:
        out, pull_back = jax.vjp(lambda *x: own(*x, None), query[0], key[0], value[0])
        return out, pull_back(d_out[0])

    return memory.traced(step, _shapes(length // chips), CHIP, [(AXIS, chips)])


def sent_bytes(body: Body, chips: int) -> float:
    """By a chip that has both neighbours. A sum over all goes round twice."""
    shares = {"ppermute": 1, "all_gather": chips - 1, "psum": 2 - 2 / chips}
    total = 0.0
    for node in body.nodes:
        if node.name in fusions.COLLECTIVES:
            total += sum(x.size * x.itemsize for x in node.inputs) * shares.get(node.name, 1 - 1 / chips)
        elif node.name == "scan":
            total += node.params["length"] * sent_bytes(node.bodies[0], chips)
    return total


def imbalance(queries: Own, keys: Own, ids: np.ndarray) -> tuple[float, float]:
    """Of causal documents' tiles: (the busiest chip's over the mean; the same if each step waits for its busiest)."""
    shards, scope = range(queries.count), Scope(1, 1, queries.span, keys.span)
    rows, columns = (
        np.stack([scope.per_token(x.position(Q, constant(n)), np).reshape(-1, TILE) for n in shards])
        for x in (queries, keys)
    )
    first, last = np.searchsorted(ids, ids[rows[..., 0]]), rows[..., -1]  # of the keys that a row of tiles reaches
    work = np.array(
        [(np.searchsorted(x[:, 0], last, "right") - np.searchsorted(x[:, -1], first)).sum(1) for x in columns]
    )
    in_steps = sum(np.diagonal(np.roll(work, step, 0)).max() for step in shards)
    return work.sum(0).max() / work.sum(0).mean(), in_steps / work.sum(0).mean()


def counted(chips: int, length: int) -> Iterator[dict[str, Any]]:
    def row(name: str, way: str, body: Body, balance: Any = (None, None), in_order: Any = (None,)) -> dict[str, Any]:
        sizes = {"peak_gib": memory.peak_of(body) / GIB, "sent_mib": sent_bytes(body, chips) / MIB}
        return {
            "chips": chips,
            "mask": name,
            "way": way,
            **sizes,
            "busiest": balance[0],
            "by_steps": balance[1],
            "in_order": in_order[0],
        }

    for name, mask in _masks(length).items():
        body, plan = one_chip(mask, chips, length)
        if plan.ring is None:
            yield row(name, "nearby" if plan.nearby else type(plan.keys).__name__.lower(), body)
            continue
        ids, plain = document_ids(length) * ("documents" in name), Own(chips, length // chips)
        yield row(name, "ring", body, imbalance(plan.queries, plan.ring, ids), imbalance(plain, plain, ids))
    with mock.patch.object(reach, "SHORTEST_RING", math.inf):
        yield row("causal", "gathered", one_chip(masks.causal(), chips, length)[0])
    if importlib.util.find_spec("tokamax"):
        yield row("full", "tokamax's ring", _tokamax(chips, length))


def _from_proc(name: str, pattern: str) -> int:
    return int(re.findall(pattern, Path("/proc/self", name).read_text())[0])


def _process(rank: int, count: int, length: int, is_ring: bool, store: str, results: Any) -> None:
    """The second step is measured, since the first compiles. Loopback's counter is shared by all the processes."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=count, rank=rank)
    reach.SHORTEST_RING, mesh = 1 if is_ring else length, init_device_mesh("cpu", (count,))
    tensors = [DTensor.from_local(x, mesh, [Shard(2)]) for x in torch.randn(4, 1, 8, length // count, 64)]
    step = peers.training(lambda *x: bsa.block_sparse_attention(*x, is_causal=True), tensors)
    step()
    torch.distributed.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    held, sent = _from_proc("status", r"VmRSS:\s*(\d+)"), _from_proc("net/dev", r"lo:\s*(\d+)")
    step()
    torch.distributed.barrier()
    results.put(
        (
            (_from_proc("status", r"VmHWM:\s*(\d+)") - held) / 1024,
            (_from_proc("net/dev", r"lo:\s*(\d+)") - sent) / count / MIB,
        )
    )
    torch.distributed.destroy_process_group()


def measured(count: int, length: int) -> Iterator[dict[str, Any]]:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MALLOC_MMAP_THRESHOLD_="65536")  # so that what is freed goes back
    for way in ("ring", "gathered"):
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_process, (count, length, way == "ring", f"{folder}/store", results), count)
        peak, sent = map(max, zip(*(results.get() for _ in range(count)), strict=True))
        yield {"processes": count, "tokens": length, "way": way, "peak_over_inputs_mib": peak, "sent_mib": sent}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=("counted", "measured"))
    parser.add_argument("--chips", type=int, nargs="+", default=[64])
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--length", type=int)
    args = parser.parse_args()
    if args.method == "counted":
        print(peers.table([row for chips in args.chips for row in counted(chips, args.length or 1 << 20)]))
    else:
        print(peers.table([row for count in args.processes for row in measured(count, args.length or 1 << 14)]))


if __name__ == "__main__":
    main()
