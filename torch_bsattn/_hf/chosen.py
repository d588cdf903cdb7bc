"""Layers whose indexer chooses keys for each token, and passes them as `indices` or `block_indices`.

In the place of a mask, such a model gives its layers running counts of the valid tokens, [B, keys + 1], which they do
not pass on. The counts end at the last query, and a static cache's unused slots are negative numbers before them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from torch_bsattn import _checks, masks
from torch_bsattn._hf import calls, layers
from torch_bsattn._hf.model_mask import ModelMask
from torch_bsattn._hf.tokens import Tokens, locate
from torch_bsattn._mask.mask import Mask


def split(
    module: torch.nn.Module, query: Tensor, key: Tensor, given: Any, arguments: dict[str, Any]
) -> tuple[Mask | None, Any]:
    """(the layer's choice, the best account of the rest of its mask), which is never the choice made dense."""
    name = next((name for name in ("indices", "block_indices") if arguments.get(name) is not None), None)
    if name is None:
        return None, given
    lists = _checks.tensor(
        name, arguments[name], "integer", (3, 4), "[batch, queries, k] or [batch, heads, queries, k]"
    )
    block_size = 1 if name == "indices" else getattr(getattr(module, "config", None), "index_block_size", None)
    if block_size is None:
        raise ValueError("the layer passes block_indices but no size of a block; set its config.index_block_size.")
    choice = masks.from_block_indices(lists if lists.dim() == 4 else lists[:, None], (1, block_size))

    counts = layers.own_mask(module)
    tokens = None if isinstance(given, ModelMask) else _located(counts, query, key)
    if tokens is not None:
        call = calls.of_mask(module, counts)
        packing = {} if call is None else call.packing
        return choice, ModelMask(masking_utils.causal_mask_function, tokens, packing, query.shape[0])
    if given is None and name == "block_indices":
        raise ValueError(
            "the layer passes block_indices with no mask, so its padding is unknown; "
            'load the model with attn_implementation="eager".'
        )
    return choice, given


def _located(counts: object, query: Tensor, key: Tensor) -> Tokens | None:
    lengths = q_len, kv_len = query.shape[2], key.shape[2]
    if not isinstance(counts, Tensor) or counts.dtype != torch.int64:
        return None
    if counts.dim() == 1 and q_len == kv_len:  # of packed sequences, which `cu_seq_lens_q` describes too
        return locate(lengths, (0, 0), None, query.device)
    if counts.shape != (query.shape[0], kv_len + 1):
        return None
    places = torch.arange(kv_len, device=counts.device) - counts[:, :1]
    valid = (counts.diff().gather(1, places.clamp(max=kv_len - 1)) > 0) & (places < kv_len)
    return locate(lengths, (0 if q_len == kv_len else counts[:1, 0] + (kv_len - q_len), 0), valid, query.device)
