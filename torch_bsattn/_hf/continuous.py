"""transformers' continuous batching.

Its cache hands a layer the keys of all the step's requests, end to end, or its pages if each request has one new token.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.generation import continuous_batching

from jax_kernels.records import Results
from torch_bsattn import masks
from torch_bsattn._geometry import paged
from torch_bsattn._geometry.call import Arranged
from torch_bsattn._geometry.packing import packing, same_sequence
from torch_bsattn._geometry.sequences import Sequences
from torch_bsattn._hf import calls
from torch_bsattn._hf.pattern import REGISTERED, Pattern, at_positions
from torch_bsattn._hf.tokens import holds_positions
from torch_bsattn._mask.mask import Mask

COMPILES_EACH_SHAPE = ("xla", "tpu", "jax")


def admit_our_names() -> None:
    """The manager refuses any name but its own, or swaps it for FlashAttention, which knows no pattern.

    It also takes a name that holds "flash", but that makes transformers look for a kernel to download.
    """
    manager: Any = continuous_batching.ContinuousBatchingManager
    if switch := getattr(manager, "switch_to_cb_friendly_attn", None):

        @functools.wraps(switch)
        def unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if not _is_ours(model.config):
                switch(self, model, *args, **kwargs)

        manager.switch_to_cb_friendly_attn = unless_ours
        _allow_pages(importlib.import_module(f"{continuous_batching.__name__}.initialization"))
        _pad_on_a_tpu(importlib.import_module(f"{continuous_batching.__name__}.model_runner").ModelRunner)


def _is_ours(config: Any) -> bool:
    return config.get_text_config()._attn_implementation in REGISTERED


def _allow_pages(module: Any) -> None:
    """It keeps its pages for FlashAttention on a GPU. A sliding or a compressed cache has none to give."""
    restrict = module.ensure_block_table_is_available

    @functools.wraps(restrict)
    def unless_ours(config: Any, *args: Any, **kwargs: Any) -> None:
        kinds = module.group_layers_by_attn_type(config) if _is_ours(config) else None
        if not kinds or not all(module.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table for kind in kinds):
            restrict(config, *args, **kwargs)

    module.ensure_block_table_is_available = unless_ours


def _pad_on_a_tpu(runner: Any) -> None:
    """It pads its steps to a few shapes only for torch.compile and CUDA graphs. A TPU compiles each shape too."""
    begin = runner.__init__

    @functools.wraps(begin)
    def and_pad(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        self.pad_inputs |= _is_ours(self.cache.config) and torch.device(self.cache.device).type in COMPILES_EACH_SHAPE

    runner.__init__ = and_pad


def on_pages(
    layer: torch.nn.Module, pattern: Pattern | None, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None,
    arguments: dict[str, Any],
) -> Arranged:  # fmt: skip
    """Writes each request's new token into its page. Padding has no page, and writes what a real request does."""
    if any(arguments.get(name) is not None for name in ("position_bias", "indices", "block_indices")):
        raise ValueError("this model's bias or choice of keys cannot be read from pages; set max_blocks_per_request=0.")
    pools, table = (arguments["k_cache"], arguments["v_cache"]), arguments["block_table"]
    lengths = arguments["cu_seq_lens_k"].diff()
    count, size = query.shape[2], pools[0].shape[1]
    room = 1 << (count - 1).bit_length()  # so that a few shapes serve any number of requests
    table, lengths = F.pad(table, (0, 0, 0, room - len(table)), value=-1), F.pad(lengths, (0, room - len(lengths)))
    writers = torch.where(lengths > 0, torch.arange(room, device=query.device), 0)
    last = lengths[writers].long() - 1
    for pool, new in zip(pools, (key, value), strict=True):
        pool[table[writers, last // size].long(), last % size] = new[0].transpose(0, 1)[writers]

    mask = _own_mask(layer, arguments)
    if pattern is not None:
        pattern.check_packed(last)
        mask &= pattern.mask
    queries = F.pad(query[0].transpose(0, 1), (0, 0, 0, 0, 0, room - count))
    starts = torch.arange(room, dtype=torch.int32, device=query.device)
    given = Sequences(starts, (lengths > 0).int(), torch.zeros_like(starts), lengths.int(), table.int(), 0, 0, None)
    call, restore = paged.arrange(queries, *pools, given, mask, True, sinks)

    def by_head(results: Results) -> tuple[Tensor, Tensor]:
        out, lse = restore(results)
        return out[:count].transpose(0, 1)[None], lse[None, :, :count]

    return call, by_head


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
    mask = same_sequence(queries, keys) & at_positions(_own_mask(layer, arguments), q[None], kv[None])
    if pattern is None:
        return mask

    call = calls.running()
    positions: Any = None if call is None else call.packing.get("position_ids")
    if not holds_positions(positions, 1, query.shape[2]):
        raise ValueError("this model's layers get no position_ids, which the registered mask needs; use `generate`.")
    pattern.check_packed(positions)
    dropped = (positions[0].int() - q)[of_queries[:-1].clamp(max=len(q) - 1)]
    return mask & at_positions(pattern.mask, positions.int(), (kv + dropped[keys.sequence])[None])


def _own_mask(layer: Any, arguments: dict[str, Any]) -> Mask:
    window = arguments.get("sliding_window") or _configured_window(layer)
    return masks.sliding_window(left=window - 1) if window else masks.causal()


def _configured_window(layer: Any) -> int | None:
    """Some models give their window only to their mask. The cache goes by this rule too."""
    config = getattr(layer, "config", None)
    kinds = getattr(config, "layer_types", None)
    is_sliding = kinds is None or kinds[layer.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if is_sliding else None
