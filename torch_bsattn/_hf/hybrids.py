"""Packed rows in a model that has more than attention between its tokens.

An indexer takes the documents' boundaries as `cu_seq_lens_q`. Convolutions, recurrent layers and compressors do not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torch_bsattn._checks import is_readable
from torch_bsattn._hf import calls, continuous, parts, refusals
from torch_bsattn._hf.model_mask import ModelMask
from torch_bsattn._hf.tokens import Tokens, boundaries, document_starts, locate, positions_among


def keep_apart(
    model: PreTrainedModel, call: calls.ModelCall, given: dict[str, Any]
) -> tuple[dict[str, Any], Tensor | None]:
    """(more arguments for the model, the factor of `refusals.of_rows`)."""
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if not call.packing or call.has_users_mask or not isinstance(inputs, Tensor) or continuous.is_step(given):
        return {}, None
    found = parts.of(model)
    mixers = [part.name for part in found.mixers if calls.is_for(call, part.config)]
    indexers = [part.name for part in found.indexers if calls.is_for(call, part.config)]
    if not mixers and not indexers:
        return {}, None
    batch, length = inputs.shape[:2]
    tokens, ends = _queries(given, length, inputs.device), call.packing.get("cu_seq_lens_q")
    if tokens is None:
        return {}, None
    starts = boundaries(ends.to(inputs.device), batch, length) if isinstance(ends, Tensor) else None
    first = document_starts(tokens, positions_among([call.packing], batch, length), starts)[0]
    is_packed = ((first > 0) & tokens.is_valid(tokens.q)).any(1)
    name = type(model).__name__
    if mixers:
        return {}, refusals.of_rows(
            is_packed,
            f"a row holds several documents, and the {mixers[0]} layers of {name} would carry one into the next; "
            "give each document a row of its own.",
        )

    is_plain = (tokens.is_valid(tokens.q).all() & (tokens.q[0, 0] == 0)) if batch == 1 else False
    message = (
        f"the {indexers[0]} of {name} can keep documents apart only in a batch of one row, with no padding and no "
        "cached tokens; lay the documents end to end in one row, or give each a row of its own."
    )
    if ends is None and not is_readable(inputs, may_wait=True):
        return {}, refusals.of_rows(is_packed, message)
    factor = refusals.of_rows((is_packed | (ends is not None)) & ~torch.as_tensor(is_plain), message)
    if not is_readable(inputs, may_wait=True) or not is_packed.any():
        return {}, factor
    ends = torch.cat([first[0].unique(), first.new_tensor([length])]).int()
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}, factor


def _queries(given: dict[str, Any], length: int, device: torch.device) -> Tokens | None:
    """The call's own tokens, as both the queries and the keys. None if their masks are all made, and not by us."""
    mask = given.get("attention_mask")
    for made in mask.values() if isinstance(mask, dict) else [mask]:
        if isinstance(made, ModelMask):
            return locate((length, length), (made.tokens.q[:, 0],) * 2, made.tokens.valid, device)
    if isinstance(mask, dict):
        return None
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    if given.get("cache_position") is not None:
        past = given["cache_position"][:1]
    else:
        past = 0 if cache is None else cache.get_seq_length()
    return locate(
        (length, length), (past, past), mask if isinstance(mask, Tensor) and mask.dim() == 2 else None, device
    )
