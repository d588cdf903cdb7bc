"""Attention on the device: its error beside dense attention's, and its time beside SDPA's."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_kernels.target import CHIPS
from torch_bsattn import masks
from torch_bsattn._calls.sdpa import block_sparse_attention
from torch_bsattn._mask.mask import Mask
from torch_bsattn._offline.estimate import estimate
from torch_bsattn._selfcheck.families import Attend, Trial, attention
from torch_bsattn._selfcheck.machine import Machine
from torch_bsattn._transports.labels import stored_dtype

COMPARED = (
    ("causal", torch.bfloat16),
    ("window + global", torch.bfloat16),
    ("documents", torch.bfloat16),
    ("random blocks", torch.float16),
    ("causal", torch.float32),
    ("documents", torch.float32),
)
TIMED = ("causal", "window + global", "documents")
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|out of memory"

_COMPARED_LENGTH, _CPU_LENGTH = 1000, 4096
_MOST_ERROR = 0.05  # of the largest value, however badly the device does at dense attention
_MOST_STEPS, _MOST_MILLISECONDS = 20, 1500  # in one timing, after the step that compiles


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _mask(name: str, length: int, device: str) -> tuple[Mask, Tensor]:
    """(the mask, the same as a bool tensor on the CPU, built without the library)."""
    kv = torch.arange(length)
    q = kv[:, None]
    if name == "causal":
        return masks.causal(), kv <= q
    if name == "window + global":
        mask = (masks.sliding_window(left=length // 16) | masks.global_tokens(16)) & masks.causal()
        return mask, ((kv >= q - length // 16) | (kv < 16)) & (kv <= q)
    if name == "documents":
        ids = (kv * 64 / length).sqrt().long()  # eight, each longer than the last
        return masks.documents(ids.to(device)) & masks.causal(), (ids[:, None] == ids) & (kv <= q)
    blocks = math.ceil(length / 128)
    layout = (torch.rand(blocks, blocks, generator=torch.manual_seed(0)) < 0.3) | torch.eye(blocks, dtype=torch.bool)
    return masks.from_blocks(layout.to(device), 128), layout[q // 128, kv // 128]


def _step(attend: Attend, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The output and the gradients, from the leaves and then the output's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, tensors[-1])]


def _on_host(results: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one read, since a lazy device would compile and run the step again for each."""
    return torch.cat([x.flatten() for x in results]).cpu().double().split([x.numel() for x in results])


def of_mask(name: str, device: str) -> Trial:
    return attention(*_mask(name, _COMPARED_LENGTH, device), shapes=[(2, n, _COMPARED_LENGTH, 64) for n in (4, 2, 2)])


def compare(machine: Machine, trial: Trial, dtype: torch.dtype) -> dict[str, Any]:
    """An error may be twice that of dense attention on this device, plus a rounding term. Gives the worst result's."""
    d_out = torch.randn(trial.out_shape, generator=torch.Generator().manual_seed(1))
    tensors = [tensor.to(dtype) for tensor in (*trial.leaves.values(), d_out)]
    on_device = [tensor.to(machine.device) for tensor in tensors]
    got = _on_host(_step(trial.ours, on_device))
    dense = trial.dense(got[0])
    with machine.full_precision():
        plain = _on_host(_step(dense, on_device))
    exact = _on_host(_step(dense, [tensor.double() for tensor in tensors]))

    stored = stored_dtype(on_device[0])
    rounding = torch.finfo(stored).eps * (8 if stored == torch.float32 else 1)
    rows: list[dict[str, Any]] = []
    names = "output", *(f"d_{name}" for name in trial.leaves)
    for result, ours, theirs, truth in zip(names, got, plain, exact, strict=True):
        error, dense_error = ((x - truth).abs().max().nan_to_num(1e300, 1e300).item() for x in (ours, theirs))
        size = max(1.0, truth.abs().max().item())
        limit = min(2 * dense_error + rounding * size, _MOST_ERROR * size)
        rows.append({"result": result, "error": error, "dense_error": dense_error, "limit": limit})
    worst = max(rows, key=lambda row: row["error"] / row["limit"])
    return {"dtype": name_of(dtype), **worst, "ok": worst["error"] <= worst["limit"]}


def time(machine: Machine, mask_name: str) -> dict[str, Any]:
    on_cpu = machine.chip is None
    shape, dtype = ((1, 4, _CPU_LENGTH, 64), torch.float32) if on_cpu else ((1, 4, 8192, 128), torch.bfloat16)
    tensors = [torch.randn(shape).to(dtype).to(machine.device) for _ in range(4)]
    mask, allowed = _mask(mask_name, shape[2], machine.device)
    ours = _milliseconds(functools.partial(block_sparse_attention, attn_mask=mask), tensors)
    options = {"is_causal": True} if mask_name == "causal" else {"attn_mask": allowed.to(machine.device)}
    try:
        theirs = _milliseconds(functools.partial(F.scaled_dot_product_attention, **options), tensors)
    except RuntimeError as error:
        if not re.search(OUT_OF_MEMORY, str(error)):
            raise
        theirs = None
    times = {"ours_ms": ours, "sdpa_ms": theirs, "modelled_ms": _modelled(machine, mask_name, tensors[0])}
    return {"mask": mask_name, "shape": list(shape), "dtype": name_of(dtype), **times}


def _modelled(machine: Machine, mask_name: str, like: Tensor) -> float | None:
    """What `estimate` gives for the same step, on a TPU that it knows."""
    if machine.tpu not in CHIPS:
        return None
    attend = functools.partial(block_sparse_attention, attn_mask=_mask(mask_name, like.shape[2], "cpu")[0])
    leaves = [torch.empty(like.shape, dtype=like.dtype, device="meta", requires_grad=True) for _ in range(3)]
    return round(1e3 * estimate(attend, *leaves, chip=machine.tpu).seconds, 3)


def _milliseconds(attend: Attend, tensors: Sequence[Tensor]) -> float:
    """The best of a few steps; the first compiles. Reading a sum of all results makes any runtime finish them."""
    times: list[float] = []
    while len(times) <= _MOST_STEPS and sum(times[1:]) < _MOST_MILLISECONDS:
        start = perf_counter()
        torch.stack([result.sum() for result in _step(attend, tensors)]).sum().item()
        times.append(1e3 * (perf_counter() - start))
    return round(min(times), 3)
