"""One attention layer of a transformers model."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bsattn import _checks, masks
from torch_bsattn._checks import is_readable
from torch_bsattn._geometry.call import Call, Settings
from torch_bsattn._hf import calls, chosen, continuous, layers, refusals, tensor_mask
from torch_bsattn._hf.model_mask import ModelMask
from torch_bsattn._hf.pattern import Pattern, Patterns, at_positions
from torch_bsattn._hf.tokens import Tokens, boundaries, document_starts, locate, positions_among, same_document
from torch_bsattn._mask.conversions import as_mask, intersect
from torch_bsattn._mask.mask import Mask
from torch_bsattn._operator import entry


class _Account(NamedTuple):
    """What a layer's `attention_mask` says, in whichever form it came."""

    mask: Mask | None  # without padding and documents
    tokens: Tokens
    kept: Tokens  # with the queries that attend
    packing: list[dict[str, Any]]  # arguments that may say where documents start, the best first
    separates: bool = True  # else the documents count only for a pattern's positions


@dataclasses.dataclass(frozen=True)
class Implementation:
    """What one name stands for."""

    patterns: Patterns
    options: dict[str, Any]  # some of the `Settings`

    def attend(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: ModelMask | Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        *,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        sinks: Tensor | None = None,
        **arguments: Any,
    ) -> tuple[Tensor, None]:
        """The function of transformers' `AttentionInterface`: ([B, Lq, H, Dv], no weights)."""
        refusals.check_arguments(arguments)
        scale = layers.own_scale(module, query) if scaling is None else scaling
        settings, factor = Settings(dropout, scale, softcap, s_aux, **self.options), None
        if arguments.get("k_cache") is not None:
            call, restore = continuous.on_pages(module, self.patterns.of(module), query, key, value, s_aux, arguments)
            out, lse = restore(entry.attend(call, settings))
        else:
            call, factor, plans = self._call(module, query, key, value, attention_mask, arguments)
            out, lse = entry.attend(call, settings, plans)[:2]
        out = out if sinks is None else _with_sinks(out, lse, sinks)
        return refusals.applied(factor, out).transpose(1, 2).contiguous(), None

    def _call(
        self, module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, given: Any, arguments: dict[str, Any]
    ) -> tuple[Call, Tensor | None, dict[Any, Any] | None]:
        """With the factor of `refusals.of_rows`, and the plans of the layers that share its mask."""
        choice, given = chosen.split(module, query, key, given, arguments)
        mask: Mask | None
        if continuous.is_step(arguments):
            mask = continuous.mask_of_step(module, self.patterns.of(module), query, key, arguments)
            added, factor, plans = None, None, None
        else:
            is_cross = layers.is_cross_attention(module)
            pattern = None if is_cross else self.patterns.of(module)
            mask, added, factor, plans = _mask_and_bias(module, pattern, query, key, given, is_cross, arguments)
        biases = _biases({"position_bias": arguments.get("position_bias"), "attention_mask": added}, query)
        return Call(query, key, value, intersect(choice, mask), True, biases), factor, plans if choice is None else None


def _biases(given: dict[str, Any], query: Tensor) -> tuple[tuple[str, Tensor], ...]:
    """In the query's dtype or in float32."""
    named = [(name, _checks.dense_tensor(name, bias)) for name, bias in given.items() if bias is not None]
    return tuple([(name, x.float() if x.is_floating_point() and x.dtype != query.dtype else x) for name, x in named])


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink logit for each token, [B, H, Lq, 1], takes its share of the weight and adds no value."""
    if not isinstance(sinks, Tensor) or sinks.shape != (*lse.shape, 1):
        raise ValueError(f"sinks must hold a logit for each token; pass a tensor of shape {[*lse.shape, 1]}.")
    return (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)


def _mask_and_bias(
    module: torch.nn.Module,
    pattern: Pattern | None,
    query: Tensor,
    key: Tensor,
    given: Any,
    is_cross: bool,
    arguments: dict[str, Any],
) -> tuple[Mask | None, Tensor | None, Tensor | None, dict[Any, Any] | None]:
    """(all that limits the layer's attention, the bias that came in its mask, the last two results of `_call`)."""
    lengths, bias, plain = (query.shape[2], key.shape[2]), None, given
    if isinstance(given, ModelMask):
        bias = given.bias
    elif given is not None:
        plain = tensor_mask.checked(given, lengths)
        bias = plain if plain.dim() == 4 and plain.is_floating_point() else None
        if bias is not None:  # Doge's layers pass on a bias in the place of their mask
            own = layers.own_mask(module)
            plain = own if isinstance(own, ModelMask) else getattr(own, "model_mask", plain)

    def make() -> tuple[Mask | None, Tensor | None]:
        if isinstance(plain, ModelMask):
            account = _of_model_mask(plain, lengths, arguments)
        elif plain is None or plain.dim() == 2:
            tokens = _locate(query, key, plain, None if is_cross else arguments.get("cache_position"))
            account = _Account(_implied_mask(module, tokens, arguments), tokens, tokens, [arguments])
        else:
            account = _of_4d(module, query, key, (given, plain), is_cross, pattern is not None, arguments)
        return _whole_mask(account, pattern, query, is_cross, arguments)

    # In eager decoding, to work a mask out takes longer than to attend. A compiler merges the repeats itself.
    is_shared = is_readable(query, may_wait=True) and not torch.is_grad_enabled() and isinstance(plain, ModelMask)
    if is_shared and plain.shape == (query.shape[0], 1, *lengths):
        causes = pattern, is_cross, *map(arguments.get, calls.PACKING)
        (mask, factor), plans = plain.made_once(module, causes, lambda: (make(), dict[Any, Any]()))
        return mask, bias, factor, plans
    mask, factor = make()
    return mask, bias, factor, None


def _of_model_mask(given: ModelMask, lengths: tuple[int, int], arguments: dict[str, Any]) -> _Account:
    if given.shape[2:] != lengths:
        raise ValueError(
            f"the attention mask was made for {given.shape[2]} queries on {given.shape[3]} keys, and the "
            f"layer has {lengths[0]} on {lengths[1]}; pass a mask of the sequence's length."
        )
    return _Account(given.mask, given.tokens, given.kept, [arguments, given.packing])


def _of_4d(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    forms: tuple[Tensor, Tensor],
    is_cross: bool,
    has_pattern: bool,
    arguments: dict[str, Any],
) -> _Account:
    """`forms` has the mask as it came, and as checked. Unlike a user's, one that the model built knows no documents."""
    (given, allowed), lengths = forms, (query.shape[2], key.shape[2])
    mask = as_mask(allowed) if allowed.dtype == torch.bool else None
    cache_position = None if is_cross else arguments.get("cache_position")
    tokens = _locate(query, key, None, cache_position)
    if is_cross:
        return _Account(mask, tokens, tokens, [])
    # A look at the values cuts a graph, unless `checked` has cut it already.
    may_look = is_readable(given, may_wait=True) or allowed.dtype != given.dtype
    plain = tensor_mask.as_padding(allowed, lengths, cache_position) if may_look else None
    if plain is not None:
        tokens = _locate(query, key, plain[0], cache_position)
        mask = tokens.relative(masks.causal()) if plain[1] else None
    elif lengths[0] == lengths[1] and has_pattern:
        tokens = _locate(query, key, tensor_mask.seen_keys(allowed, lengths[1]), None)
    elif lengths[0] != lengths[1] and cache_position is None:
        if has_pattern:
            raise ValueError(
                f"{type(module).__name__} has a 4-D mask of {lengths[0]} queries on {lengths[1]} keys, which does not "
                "say where they lie, as a pattern must know; pass a 2-D attention_mask, or give this layer no pattern."
            )
        return _Account(mask, tokens, tokens, [])
    call = calls.of_mask(module, given)
    if call is None:
        return _Account(mask, tokens, tokens, [])
    return _Account(mask, tokens, tokens, [call.packing], not call.has_users_mask)


def _whole_mask(
    account: _Account, pattern: Pattern | None, query: Tensor, is_cross: bool, arguments: dict[str, Any]
) -> tuple[Mask | None, Tensor | None]:
    """With padding, documents and the pattern."""
    mask, tokens, kept, packing, separates = account
    batch = query.shape[0]
    if tokens.valid is not None and len(tokens.valid) not in (1, batch):
        raise ValueError(f"attention_mask has {len(tokens.valid)} rows and the input has {batch}; pass one for each.")
    position_ids = None if is_cross else positions_among(packing, batch, tokens.q.shape[1])
    starts, factor = _sequence_starts([arguments] if is_cross else [arguments, *packing], tokens, batch, is_cross)
    if not separates and starts is not None:  # cu_seq_lens holds under a user's 4-D mask too
        position_ids, separates = None, True
    shares_kernels = query.device.type in ("cpu", "cuda")  # between batches with and without padding
    if tokens.valid is None and not shares_kernels and pattern is None and position_ids is None and starts is None:
        return mask, factor

    q_start, kv_start = document_starts(tokens, position_ids, starts)
    if kept.q is not tokens.q:
        q_start = q_start[:, -kept.q.shape[1] :]
    if shares_kernels:
        q_start, kv_start = q_start.expand(batch, -1), kv_start.expand(batch, -1)
    ids = (q_start, kv_start) if separates else (torch.zeros_like(q_start), torch.zeros_like(kv_start))
    mask = intersect(mask, same_document(tokens, *ids))
    if pattern is None:
        return mask, factor
    pattern.check_covers(tokens.row_length, tokens.kv.shape[1])
    if pattern.depends_on_length:
        of_length = _refuse_other_lengths(tokens, kv_start)
        factor = of_length if factor is None else factor if of_length is None else factor * of_length
    within = (tokens.rank(kept.q) - q_start).int(), (tokens.rank(tokens.kv) - kv_start).int()
    of_keys = torch.where(tokens.is_valid(tokens.kv), kv_start, -1) if separates and kept.whole_rows else None
    documents = None if of_keys is None else (q_start.int(), of_keys.int())
    return intersect(mask, at_positions(pattern.mask, *within, documents, tokens.valid is not None)), factor


def _refuse_other_lengths(tokens: Tokens, kv_start: Tensor) -> Tensor | None:
    message = (
        "bigbird lays its blocks out for the length of the row, so padding, packing or a cache would change a text's "
        "result; lay them out once, for the longest sequence, and register that layout with masks.from_blocks."
    )
    if tokens.q.shape != tokens.kv.shape:
        raise ValueError(message)
    return refusals.of_rows(((kv_start != 0) | ~tokens.is_valid(tokens.kv)).any(1), message)


def _locate(query: Tensor, key: Tensor, valid: Tensor | None, cache_position: Tensor | None) -> Tokens:
    """For a model that does not describe its mask. Unless it says otherwise, the queries come last."""
    q_len, kv_len = query.shape[2], key.shape[2]
    offsets: tuple[int | Tensor, int | Tensor] = (kv_len - q_len, 0)
    if cache_position is not None and q_len != kv_len:
        offsets = (cache_position[:1], (cache_position[-1:] + 1 - kv_len).clamp(min=0))
    return locate((q_len, kv_len), offsets, valid, query.device)


def _implied_mask(module: torch.nn.Module, tokens: Tokens, arguments: dict[str, Any]) -> Mask | None:
    is_causal, window = arguments.get("is_causal"), arguments.get("sliding_window")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if window:  # some configs say 0 for no window
        return tokens.relative(masks.sliding_window(left=window - 1, right=0 if is_causal else window - 1))
    return tokens.relative(masks.causal()) if is_causal else None


def _sequence_starts(
    sources: list[dict[str, Any]], tokens: Tokens, batch: int, is_cross: bool
) -> tuple[Tensor | None, Tensor | None]:
    """(where the first `cu_seq_lens_q` among these arguments starts a sequence, the factor of `refusals.of_rows`)."""
    pairs = [(x.get("cu_seq_lens_q"), x.get("cu_seq_lens_k")) for x in sources]
    pairs = [pair for pair in pairs if pair[0] is not None or pair[1] is not None]
    if not pairs:
        return None, None
    of_queries: Any = pairs[0][0]
    of_keys: Any = pairs[0][1]
    of_queries = of_keys if of_queries is None else of_queries
    of_keys = of_queries if of_keys is None else of_keys
    if not all([isinstance(x, Tensor) and x.dim() == 1 and not x.is_floating_point() for x in (of_queries, of_keys)]):  # noqa: C419
        raise TypeError("cu_seq_lens_q and cu_seq_lens_k must be 1-D integer tensors, such as [0, 3, 8].")
    length, device = tokens.q.shape[1], tokens.q.device
    if is_cross or tokens.kv.shape[1] != length or of_queries.shape != of_keys.shape or not len(of_queries):
        raise ValueError(
            "cu_seq_lens can only pack self-attention with no cached keys, and the same lengths for queries and "
            "keys; describe other packings by position_ids or an attention_mask."
        )
    total = of_queries.max()
    is_wrong = (of_queries != of_keys.to(of_queries.device)).any() | (total <= (batch - 1) * length)
    factor = refusals.of_rows(
        (is_wrong | (total > batch * length) | (of_queries.min() < 0)).reshape(1),
        "cu_seq_lens_q and cu_seq_lens_k must hold the same lengths, and end in the input's last row; pass the running "
        "total of the lengths, from 0 up to the number of tokens in all rows.",
    )
    return boundaries(of_queries.to(device), batch, length), factor
