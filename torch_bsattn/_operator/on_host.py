"""Decoding on a CPU. Its values can be read, so the host plans, and only the keys that attend are touched."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from jax_kernels.attention import Options
from jax_kernels.plan import host
from jax_kernels.records import Inputs, Results
from torch_bsattn._mask import syntax

BACKEND = "host"  # stands for "auto" in a call on a CPU that no backward will follow
_MOST_QUERIES = 16


def attend(options: Options, inputs: Inputs) -> Results | None:
    """None leaves the call to the kernels, which also find the cause of a NaN."""
    (batch, heads, q_len, width), (_, kv_heads, kv_len, _) = inputs.query.shape, inputs.key.shape
    is_plain = options.address == "contiguous" and not options.dropout_p and options.shards is None
    if q_len > _MOST_QUERIES or not is_plain or syntax.depends_on_length(options.mask):
        return None
    operands = [(x.float() if x.is_floating_point() else x).numpy(force=True) for x in inputs.operands]
    sizes = batch, heads, q_len, kv_len, kv_heads
    if (kept := host.kept((options.mask, options.score_mod), options.softcap, sizes, operands)) is None:
        return None

    def read(cache: Tensor) -> Tensor:
        if isinstance(kept.keys, slice):
            return cache[:, :, kept.keys].float()
        if (keys := torch.from_numpy(kept.keys)).shape[:2] == (1, 1):
            return cache.index_select(2, keys[0, 0]).float()
        examples, own = torch.arange(len(cache), device="cpu"), torch.arange(kv_heads, device="cpu")
        return cache[examples[:, None, None], own[:, None], keys].float()

    scale = width**-0.5 if options.scale is None else options.scale
    sinks = None if inputs.sinks is None else inputs.sinks.numpy(force=True)
    with torch.autocast("cpu", enabled=False):
        products = inputs.query.float().reshape(batch, kv_heads, -1, width) @ read(inputs.key).mT
        weights, *statistics = kept.weigh(products.numpy(force=True).reshape(batch, heads, q_len, -1), scale, sinks)
        out = torch.from_numpy(weights.reshape(products.shape)) @ read(inputs.value)
    if math.isnan(out.sum()):
        return None
    return Results(out.view(batch, heads, q_len, -1).to(inputs.query.dtype), *map(torch.from_numpy, statistics))
