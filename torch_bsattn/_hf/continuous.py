"""transformers' continuous batching. Its cache hands a layer the keys of all the step's requests, end to end."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from torch_bsattn import masks
from torch_bsattn._geometry.packing import packing, same_sequence
from torch_bsattn._hf import calls
from torch_bsattn._hf.pattern import REGISTERED, Pattern, at_positions
from torch_bsattn._hf.tokens import holds_positions
from torch_bsattn._mask.mask import Mask


def admit_our_names() -> None:
    """The manager refuses any name but its own, or swaps it for FlashAttention, which knows no pattern.

    It also takes a name that holds "flash", but that makes transformers look for a kernel to download.
    """
    manager: Any = continuous_batching.ContinuousBatchingManager
    if switch := getattr(manager, "switch_to_cb_friendly_attn", None):

        @functools.wraps(switch)
        def unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if model.config.get_text_config()._attn_implementation not in REGISTERED:
                switch(self, model, *args, **kwargs)

        manager.switch_to_cb_friendly_attn = unless_ours


def is_step(arguments: dict[str, Any]) -> bool:
    return arguments.get("read_index") is not None


def mask_of_step(
    layer: torch.nn.Module, pattern: Pattern | None, query: Tensor, key: Tensor, arguments: dict[str, Any]
) -> Mask:
    """A request's last query is at its last key. A sliding layer has dropped its first keys."""
    if not isinstance(arguments["cu_seq_lens_k"], Tensor):
        raise ValueError("this model's layers keep their keys from continuous batching's cache; use `generate`.")
    of_queries, of_keys = (arguments[name].int() for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    q_lengths, kv_lengths = of_queries.diff(), of_keys.diff()
    queries = packing(of_queries[:-1], q_lengths, query.shape[2], ends=kv_lengths)
    keys = packing(of_keys[:-1], kv_lengths, key.shape[2])
    q, kv = queries.position, keys.position
    window = arguments.get("sliding_window") or _configured_window(layer)
    own = masks.sliding_window(left=window - 1) if window else masks.causal()
    mask = same_sequence(queries, keys) & at_positions(own, q[None], kv[None])
    if pattern is None:
        return mask

    call = calls.running()
    positions: Any = None if call is None else call.packing.get("position_ids")
    if not holds_positions(positions, 1, query.shape[2]):
        raise ValueError("this model's layers get no position_ids, which the registered mask needs; use `generate`.")
    pattern.check_packed(positions)
    dropped = (positions[0].int() - q)[of_queries[:-1].clamp(max=len(q) - 1)]
    return mask & at_positions(pattern.mask, positions.int(), (kv + dropped[keys.sequence])[None])


def _configured_window(layer: Any) -> int | None:
    """Some models give their window only to their mask. The cache goes by this rule too."""
    config = getattr(layer, "config", None)
    kinds = getattr(config, "layer_types", None)
    is_sliding = kinds is None or kinds[layer.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if is_sliding else None
