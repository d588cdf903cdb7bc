"""The backend that diffusers' dispatch calls, and the mask of the forward that is running."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_bsattn import _compat
from torch_bsattn._calls import sdpa
from torch_bsattn._geometry.call import Settings
from torch_bsattn._mask.mask import Mask

thread = threading.local()


class Pass(NamedTuple):
    """One forward of a model."""

    mask: Mask | None
    start: int  # of the grid
    tokens: int  # in self-attention


def current() -> Pass | None:
    return getattr(thread, "current", None)


def resume_in_backward(outputs: Any) -> None:
    """Checkpointing runs a block again in the backward, perhaps after other forwards. A compiler does that itself."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    running = current()
    for x in _compat.tree_leaves(outputs):
        if isinstance(x, Tensor) and x.grad_fn is not None:
            x.register_hook(lambda _: setattr(thread, "current", running))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """On [batch, tokens, heads, width]. An IP adapter's cross-attention comes this way too."""
    running = current()
    if running is None:
        raise RuntimeError("a block of a model with a mask ran outside that model's forward; call the whole model.")
    is_self = query.shape[1] == key.shape[1] == running.tokens
    is_adapter = running.start > 0 and key.shape[1] != query.shape[1] == running.tokens - running.start
    if not is_self and not is_adapter and running.mask is not None:
        raise ValueError(
            f"the model's inputs make {running.tokens} tokens, but a block has {query.shape[1]} queries and "
            f"{key.shape[1]} keys, so the mask does not fit; leave that block out of `layers`."
        )
    tensors, masks = [x.transpose(1, 2) for x in (query, key, value)], (attn_mask, running.mask if is_self else None)
    out: Any = sdpa.under_masks(*tensors, masks, is_causal, enable_gqa, False, Settings(dropout_p, scale))  # type: ignore[call-arg, arg-type]
    return out.transpose(1, 2)  # type: ignore[no-any-return]


class _Redirection(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        return attend(*[x.transpose(1, 2) for x in args[:3]], *args[3:], **(kwargs or {})).transpose(1, 2)


class Redirected:
    """A processor of CogVideoX, which calls `scaled_dot_product_attention` and not the dispatch."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, attention_mask: Tensor | None = None,
        image_rotary_emb: Tensor | None = None,
    ) -> Any:  # fmt: skip
        def run() -> Any:
            with _Redirection():
                return self.processor(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)

        return _compat.with_side_effects(run)
