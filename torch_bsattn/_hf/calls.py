"""What the running model was called with. Many models keep it from their masks and their attention layers."""

from __future__ import annotations

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_bsattn import _compat

PACKING = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")


class ModelCall(NamedTuple):
    config: Any
    packing: dict[str, Any]  # those of `PACKING` that were given
    has_users_mask: bool  # a 4-D one that transformers did not make
    is_of_transformers: bool  # rather than a user's own class


_thread = threading.local()  # torch.compile can follow neither a subclass of it nor a ContextVar

# A checkpoint runs its layer again in the backward, after the model's call has ended, and with the same mask.
_checkpointed: weakref.WeakKeyDictionary[nn.Module, list[tuple[weakref.ref[Tensor], ModelCall]]]
_checkpointed = weakref.WeakKeyDictionary()


def running() -> ModelCall | None:
    return getattr(_thread, "call", None)


def set_running(call: ModelCall | None) -> None:
    _thread.call = call


def is_for(call: ModelCall, config: Any) -> bool:
    """Whether a part with this config attends over the call's tokens, as a model's vision tower does not."""
    return config is None or type(config) is type(call.config) or type(config) is type(call.config.get_text_config())


def current(config: Any) -> ModelCall | None:
    call = running()
    return call if call is not None and is_for(call, config) else None


def of_mask(layer: nn.Module, mask: Tensor) -> ModelCall | None:
    """The call in which the layer got this mask. A tensor cannot carry that through a checkpoint, as ours do."""
    call = current(getattr(layer, "config", None))
    if torch.compiler.is_compiling():
        return call
    if running() is None and _compat.is_in_backward():
        return _recalled(layer, mask)
    if call is not None and layer.training:
        alive = [(seen, earlier) for seen, earlier in _checkpointed.get(layer, []) if seen() is not None]
        _checkpointed[layer] = [*(entry for entry in alive if entry[0]() is not mask), (weakref.ref(mask), call)]
    return call


def _recalled(layer: nn.Module, mask: Tensor) -> ModelCall | None:
    """A reentrant checkpoint passes a detached mask, which shares the first one's memory."""
    entries = _checkpointed.get(layer, [])
    if not any(call.packing for _, call in entries):
        return None
    alive = [(seen, call) for reference, call in entries if (seen := reference()) is not None]
    has_memory = mask.device.type in ("cpu", "cuda")
    same = [call for seen, call in alive if seen is mask or (has_memory and seen.is_set_to(mask))]
    if same or len(alive) == 1:
        return same[0] if same else alive[0][1]
    raise RuntimeError(
        "a checkpoint runs this layer again with a mask that the model built, and its call, which says where documents "
        "start, can no longer be told; run each backward before the next forward, or turn checkpointing off."
    )
