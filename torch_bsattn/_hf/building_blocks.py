"""transformers describes a model's mask by a function, made of a few building blocks. This makes a Mask of it."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from jax_kernels.limits import MAX_LENGTH
from jax_kernels.plan import inspection
from torch_bsattn import masks
from torch_bsattn._hf.pattern import at_positions
from torch_bsattn._hf.tokens import Tokens, locate
from torch_bsattn._mask import syntax
from torch_bsattn._mask.flex.script import apart
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Sizes

_EVERYTHING = Mask("everything", syntax.TRUE)


def translate(function: Callable[..., Tensor], tokens: Tokens, q: Tensor, kv: Tensor) -> Mask:
    """`function` at the positions `q` and `kv`, as a Mask.

    transformers' own building blocks are known by name. That saves a trace for each token generated. It offers no other
    description of them. What is not known is traced, as is all under torch.compile, which cannot look into a closure.
    """
    name = ""
    captured: Mapping[str, Any] = {}
    if function is masking_utils.causal_mask_function:
        return tokens.relative(masks.causal())
    if torch.compiler.is_compiling():
        return _traced(function, tokens, q, kv)
    if getattr(function, "__module__", "") == masking_utils.__name__:
        name, captured = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    match name, captured:
        case "and_masks" | "or_masks", {"mask_functions": [_, *_] as parts}:
            combine = operator.and_ if name == "and_masks" else operator.or_
            return functools.reduce(combine, [translate(part, tokens, q, kv) for part in parts])  # type: ignore[no-any-return]
        case "bidirectional_mask_function", _:
            return _EVERYTHING
        case "sliding_window_overlay", {"sliding_window": keys} if keys < 1:  # built even where no layer slides
            return tokens.relative(~masks.sliding_window(left=MAX_LENGTH, right=-keys))
        case "sliding_window_overlay", {"sliding_window": keys}:
            return tokens.relative(masks.sliding_window(left=keys - 1, right=MAX_LENGTH))
        case "sliding_window_bidirectional_overlay", {"sliding_window": radius}:
            return tokens.relative(masks.sliding_window(left=radius, right=radius))
        case "chunked_overlay", {"chunk_size": size, "left_padding": padding}:
            # Each chunk goes by its first position, since torch_xla divides integers in floating point.
            chunks = [at - (at - padding[:, None]) % size for at in (q, kv)]
            return masks.documents(chunks[0].int(), chunks[1].int())
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            return masks.documents(tokens.read(ids, q).int(), tokens.read(ids, kv).int())
        case "blockwise_overlay", {"block_sequence_ids": ids}:  # a negative id is in no block
            of_queries, of_keys = tokens.read(ids, q), tokens.read(ids, kv)
            return masks.documents(of_queries.clamp(min=-1).int(), torch.where(of_keys < 0, -2, of_keys).int())
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": positions}:
            # Positions rise by one within a document, so `relative` still holds there.
            return translate(inner, tokens, tokens.read(positions, q), tokens.read(positions, kv))
    return _traced(function, tokens, q, kv)


def _traced(function: Callable[..., Tensor], tokens: Tokens, q: Tensor, kv: Tensor) -> Mask:
    mask = masks.from_mask_mod(function)
    return mask if tokens.whole_rows and q is tokens.q else at_positions(mask, q.int(), kv.int())


def check_meanings() -> None:
    """Raises if a block that is known by name has come to mean something else, which would else go unnoticed."""
    if changed := apart(_changed_blocks):
        raise RuntimeError(
            f"in this transformers, masking_utils.{changed[0]} masks other pairs than torch_bsattn knows it to; "
            "upgrade torch-bsattn, or install an earlier transformers."
        )


def _changed_blocks() -> list[str]:
    ids = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 2]])
    causal, window = masking_utils.causal_mask_function, masking_utils.sliding_window_overlay(3)
    samples: dict[str, tuple[Any, ...] | None] = {  # the arguments, unless it is a mask function itself
        "causal_mask_function": None,
        "bidirectional_mask_function": None,
        "sliding_window_overlay": (3,),
        "sliding_window_bidirectional_overlay": (2,),
        "chunked_overlay": (3, torch.tensor([1])),
        "packed_sequence_mask_function": (ids,),
        "blockwise_overlay": (ids - 1,),
        "remap_positions_for_packed_sequence": (masking_utils.chunked_overlay(3, ids[:, 0]), ids * 2),
        "and_masks": (causal, window),
        "or_masks": (causal, masking_utils.packed_sequence_mask_function(ids)),
    }
    sizes, changed = Sizes(1, 1, 8, 8), []
    tokens, at = locate(sizes[2:], (0, 0), None, ids.device), torch.arange(8)
    for name, arguments in samples.items():
        if block := getattr(masking_utils, name, None):
            function = block if arguments is None else block(*arguments)
            source, operands = translate(function, tokens, tokens.q, tokens.kv)._lowered(sizes, ids.device)
            ours = inspection.dense_on_host(inspection.Question(source, *sizes), [x.numpy() for x in operands])
            changed += [name] * bool((torch.tensor(ours) != function(at[:1], at[:1], at[:, None], at)).any())
    return changed
