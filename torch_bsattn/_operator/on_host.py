"""Decoding on a CPU. Its values can be read, so the host plans, and only the keys that attend are touched.

Either step may give None, which leaves the call to the kernels. They also find the cause of a NaN.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from jax_kernels.attention import Options
from jax_kernels.plan import host
from jax_kernels.records import Inputs, Results
from torch_bsattn import _compat
from torch_bsattn._mask import syntax

BACKEND = "host"  # stands for "auto" in a call on a CPU that no backward will follow
_MOST_QUERIES = 16


def plan(options: Options, inputs: Inputs) -> host.Kept | None:
    batch, heads, q_len, width = inputs.query.shape
    is_plain = options.address == "contiguous" and not options.dropout_p and options.shards is None
    if q_len > _MOST_QUERIES or not is_plain or syntax.fixes_length(options.mask):
        return None
    operands = [(x.float() if x.is_floating_point() else x).numpy(force=True) for x in inputs.operands]
    sizes = batch, heads, q_len, inputs.key.shape[2], inputs.key.shape[1]
    scale = width**-0.5 if options.scale is None else options.scale
    return host.kept((options.mask, options.score_mod), (scale, options.softcap), sizes, operands)


def attend(kept: host.Kept | None, inputs: Inputs) -> Results | None:
    if kept is None:
        return None
    (batch, heads, q_len, width), kv_heads = inputs.query.shape, inputs.key.shape[1]
    sinks = None if inputs.sinks is None else inputs.sinks.float().numpy(force=True)
    with _compat.autocast_off():
        products = inputs.query.float().reshape(batch, kv_heads, -1, width) @ _read(kept, inputs.key).mT
        weights, *statistics = kept.weigh(products.numpy(force=True).reshape(batch, heads, q_len, -1), sinks)
        out = torch.from_numpy(weights.reshape(products.shape)) @ _read(kept, inputs.value)
    if math.isnan(out.sum()):
        return None
    return Results(out.view(batch, heads, q_len, -1).to(inputs.query.dtype), *map(torch.from_numpy, statistics))


def _read(kept: host.Kept, cache: Tensor) -> Tensor:
    if isinstance(kept.keys, list):
        parts = [cache[:, :, stretch] for stretch in kept.keys]
        return (torch.cat(parts, 2) if len(parts) > 1 else parts[0]).float()
    examples, heads = (torch.arange(size, device="cpu") for size in cache.shape[:2])
    return cache[examples[:, None, None], heads[:, None], torch.from_numpy(kept.keys)].float()
