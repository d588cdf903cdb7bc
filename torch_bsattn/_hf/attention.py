"""One attention layer of a transformers model."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_bsattn import masks
from torch_bsattn._attention import dispatch
from torch_bsattn._hf import biases, caller, chosen, continuous, hybrids, tensor_mask
from torch_bsattn._hf.model_mask import ModelMask, build
from torch_bsattn._hf.pattern import Pattern
from torch_bsattn._hf.tokens import Tokens, boundaries, document_starts, holds_positions, locate, same_document
from torch_bsattn._mask.conversions import as_mask, intersect
from torch_bsattn._mask.mask import Mask

# Arguments of transformers' layers that change the result, and what each asks for.
_UNSUPPORTED = {
    "output_attentions": "the dense matrix of weights",
    "head_mask": "a factor on each head's weights",
    "sinks": "a sink for each token",
    "cache": "a paged cache",
}


@dataclasses.dataclass(frozen=True)
class Implementation:
    """What one name stands for."""

    pattern: Pattern | None
    options: dict[str, Any]  # for `dispatch.attend`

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
        **arguments: Any,
    ) -> tuple[Tensor, None]:
        """The function of transformers' `AttentionInterface`: ([B, Lq, H, Dv], no weights)."""
        _refuse_unsupported(arguments)
        choice, given = chosen.split(module, query, key, attention_mask, arguments)
        mask: Mask | None
        if continuous.is_step(arguments):
            mask, added = continuous.mask_of_step(module, self.pattern, query, key, arguments), None
        else:
            is_cross, lengths = caller.is_cross_attention(module), (query.shape[2], key.shape[2])
            given, added, arguments = _without_bias(module, given, lengths, is_cross, arguments)
            mask = self._shared_mask(module, query, key, given, is_cross, arguments)
        bias = biases.total(arguments.get("position_bias"), added, query, key)
        out = dispatch.attend(
            query,
            key,
            value,
            mask=intersect(choice, mask),
            bias=bias,
            dropout_p=dropout,
            scale=caller.own_scale(module, query) if scaling is None else scaling,
            enable_gqa=True,
            softcap=softcap,
            sinks=s_aux,
            **self.options,
        ).out
        return out.transpose(1, 2).contiguous(), None

    @torch.compiler.disable  # it looks into closures and frames
    def model_mask(self, *, config: Any = None, **arguments: Any) -> ModelMask | Tensor:
        """The function of transformers' `AttentionMaskInterface`.

        Doge keeps each query's `keep_window_size` best keys among those that its mask allows, so it gets a dense one.
        """
        described = build(**arguments)
        if not hasattr(config, "keep_window_size"):
            return described
        dense = described.dense()
        dense.model_mask = described  # type: ignore[attr-defined]
        return dense

    def _shared_mask(
        self, module: torch.nn.Module, query: Tensor, key: Tensor, given: Any, is_cross: bool, arguments: dict[str, Any]
    ) -> Mask | None:
        """In eager decoding, to work a mask out takes longer than to attend. A compiler merges the repeats itself."""
        is_eager = query.device.type in ("cpu", "cuda") and not torch.compiler.is_compiling()
        sizes = (query.shape[0], 1, query.shape[2], key.shape[2])
        if not is_eager or torch.is_grad_enabled() or not isinstance(given, ModelMask) or given.shape != sizes:
            return self._mask(module, query, key, given, is_cross, arguments)
        causes = self, is_cross, *map(arguments.get, ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k"))
        return given.made_once(module, causes, lambda: self._mask(module, query, key, given, is_cross, arguments))

    def _mask(
        self, module: torch.nn.Module, query: Tensor, key: Tensor, given: Any, is_cross: bool, arguments: dict[str, Any]
    ) -> Mask | None:
        """All that limits the layer's attention."""
        batch, lengths = query.shape[0], (query.shape[2], key.shape[2])
        pattern = None if is_cross else self.pattern
        position_ids = arguments.get("position_ids")
        mask: Mask | None
        if isinstance(given, ModelMask):
            if given.shape[2:] != lengths:
                raise ValueError(
                    f"the attention mask was made for {given.shape[2]} queries on {given.shape[3]} keys, and the "
                    f"layer has {lengths[0]} on {lengths[1]}; pass a mask of the sequence's length."
                )
            mask, tokens = given.mask, given.tokens
            position_ids = given.position_ids if position_ids is None else position_ids
            if isinstance(position_ids, str) and not is_cross and "position_ids" not in arguments:
                raise ValueError(
                    f"{position_ids} takes position_ids, but they reach neither its mask nor its attention, so packed "
                    'documents would see each other; upgrade torch-bsattn, or use attn_implementation="eager".'
                )
        elif given is None or given.dim() == 2:
            tokens = self._locate(query, key, given, None if is_cross else arguments.get("cache_position"))
            mask = _implied_mask(module, tokens, arguments)
        else:
            if pattern and lengths[0] != lengths[1] and arguments.get("cache_position") is None:
                raise ValueError(
                    "a 4-D attention_mask does not say where the queries lie among cached keys, which the "
                    "registered mask must know; pass a 2-D attention_mask."
                )
            tokens = self._locate(query, key, None, None if is_cross else arguments.get("cache_position"))
            mask = as_mask(given) if given.dtype == torch.bool else None
            position_ids = None

        if tokens.valid is not None and len(tokens.valid) not in (1, batch):
            raise ValueError(
                f"attention_mask has {len(tokens.valid)} rows and the input has {batch}; pass one for each."
            )
        if is_cross or not holds_positions(position_ids, batch, lengths[0]):
            position_ids = None
        starts = _sequence_starts(arguments, query, key, is_cross)
        shares_kernels = query.device.type in ("cpu", "cuda")  # between batches with and without padding
        if tokens.valid is None and not shares_kernels and pattern is None and position_ids is None and starts is None:
            return mask

        q_start, kv_start = document_starts(tokens, position_ids, starts)
        if position_ids is not None or starts is not None:
            hybrids.warn_if_packed(module, q_start)
        if shares_kernels:
            q_start, kv_start = q_start.expand(batch, -1), kv_start.expand(batch, -1)
        mask = intersect(mask, same_document(tokens, q_start, kv_start))
        if pattern is not None:
            pattern.check_covers(tokens.row_length, lengths[1])
            within = (tokens.rank(tokens.q) - q_start).int(), (tokens.rank(tokens.kv) - kv_start).int()
            mask = intersect(mask, pattern.at(*within))
        return mask

    def _locate(self, query: Tensor, key: Tensor, valid: Tensor | None, cache_position: Tensor | None) -> Tokens:
        """For a model that does not describe its mask. Unless it says otherwise, the queries come last."""
        q_len, kv_len = query.shape[2], key.shape[2]
        offsets: tuple[int | Tensor, int | Tensor] = (kv_len - q_len, 0)
        if cache_position is not None and q_len != kv_len:
            offsets = (cache_position[:1], (cache_position[-1:] + 1 - kv_len).clamp(min=0))
        return locate((q_len, kv_len), offsets, valid, query.device)


def _refuse_unsupported(arguments: dict[str, Any]) -> None:
    for name, meaning in _UNSUPPORTED.items():
        given = arguments.get(name)
        if given is None or given is False or (name == "cache" and "Paged" not in type(given).__name__):
            continue
        raise ValueError(
            f"the model passes {name}, which asks for {meaning}, and torch_bsattn has no such thing; leave it "
            'out, or load the model with attn_implementation="eager".'
        )


def _without_bias(
    module: torch.nn.Module, given: Any, lengths: tuple[int, int], is_cross: bool, arguments: dict[str, Any]
) -> tuple[Any, Tensor | None, dict[str, Any]]:
    """(the best account of the layer's mask, the bias that came in it, the arguments that go with that account)."""
    if given is None or isinstance(given, ModelMask):
        return given, None if given is None else given.bias, arguments
    given = tensor_mask.checked(given, lengths)
    if given.dim() == 2:
        return given, None, arguments
    bias = given if given.is_floating_point() else None
    if bias is not None and caller.knows_block_masks(type(module)):
        first = caller.layer_variable(module, "attention_mask", (ModelMask, Tensor))
        first = getattr(first, "model_mask", first)
        if isinstance(first, ModelMask):
            return first, bias, arguments
    if not is_cross and caller.expands_its_mask(type(module), arguments.get("position_ids") is not None):
        given, arguments = _as_first_given(module, given, lengths, arguments)
    return given, bias, arguments


def _as_first_given(
    module: torch.nn.Module, allowed: Tensor, lengths: tuple[int, int], arguments: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    """Undoes a model's own expansion of a 2-D mask, which knows no documents. A user's 4-D mask stays as it is."""
    where = {name: arguments.get(name) for name in ("position_ids", "cache_position")}
    where = {name: caller.layer_variable(module, name) if given is None else given for name, given in where.items()}
    plain = tensor_mask.as_padding(allowed, lengths, where["cache_position"])
    if plain is None:
        return allowed, arguments
    valid, is_causal = plain
    return valid, {**arguments, **where, "is_causal": is_causal}


def _implied_mask(module: torch.nn.Module, tokens: Tokens, arguments: dict[str, Any]) -> Mask | None:
    is_causal, window = arguments.get("is_causal"), arguments.get("sliding_window")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if window:  # some configs say 0 for no window
        return tokens.relative(masks.sliding_window(left=window - 1, right=0 if is_causal else window - 1))
    return tokens.relative(masks.causal()) if is_causal else None


def _sequence_starts(arguments: dict[str, Any], query: Tensor, key: Tensor, is_cross: bool) -> Tensor | None:
    """Where `cu_seq_lens_q` starts a sequence. Its values are checked only where reading them is free."""
    of_queries: Any = arguments.get("cu_seq_lens_q")
    of_keys: Any = arguments.get("cu_seq_lens_k")
    if of_queries is None and of_keys is None:
        return None
    of_queries = of_keys if of_queries is None else of_queries
    of_keys = of_queries if of_keys is None else of_keys
    if not all([isinstance(x, Tensor) and x.dim() == 1 and not x.is_floating_point() for x in (of_queries, of_keys)]):  # noqa: C419
        raise TypeError("cu_seq_lens_q and cu_seq_lens_k must be 1-D integer tensors, such as [0, 3, 8].")
    batch, _, length, _ = query.shape
    readable = of_queries.is_cpu and of_keys.is_cpu and not torch.compiler.is_compiling()
    differ = of_queries.shape != of_keys.shape or (readable and bool((of_queries != of_keys).any()))
    if is_cross or key.shape[2] != length or differ:
        raise ValueError(
            "cu_seq_lens can only pack self-attention with no cached keys, and the same lengths for queries and "
            "keys; describe other packings by position_ids or an attention_mask."
        )
    if readable and not (len(of_queries) and (batch - 1) * length < of_queries.max() <= batch * length):
        raise ValueError(
            f"cu_seq_lens_q is {of_queries.tolist()}, and the input has {batch} rows of {length} tokens; pass the "
            f"running total of the lengths, up to {batch * length}."
        )
    return boundaries(of_queries.to(query.device), batch, length)
