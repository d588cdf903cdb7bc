"""What an attention layer knows, or is given, and does not pass on to its attention function."""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

_OTHER_SEQUENCE = ("key_value_states", "encoder_hidden_states", "cross_attention_states")
_thread = threading.local()
_watched: set[type] = set()


def watch(kind: Any) -> None:
    """Wraps the forward of a class of attention layers. It notes its arguments only where they are needed."""
    if kind in _watched or not inspect.isfunction(forward := kind.forward):
        return
    names = tuple(inspect.signature(forward).parameters)[1:]
    methods = [method for base in kind.__mro__ for method in vars(base).values() if inspect.isfunction(method)]
    may_drop_mask = any("BlockMask" in inspect.unwrap(method).__code__.co_names for method in methods)  # for a bias

    @functools.wraps(forward)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args)), **kwargs}  # noqa: B905 - dynamo
        has_other = any([isinstance(given.get(name), Tensor) for name in _OTHER_SEQUENCE])  # noqa: C419
        if not (has_other and _said_to_be_cross(self) is None) and not may_drop_mask and not hasattr(self, "indexer"):
            return forward(self, *args, **kwargs)
        outer, _thread.layer = getattr(_thread, "layer", None), (self, has_other, given.get("attention_mask"))
        try:
            return forward(self, *args, **kwargs)
        finally:
            _thread.layer = outer

    _watched.add(kind)
    kind.forward = watched


def _noted(layer: nn.Module) -> tuple[bool, Any]:
    running = getattr(_thread, "layer", None)
    return running[1:] if running is not None and running[0] is layer else (False, None)


def own_mask(layer: nn.Module) -> Any:
    """The `attention_mask` of a running layer that passes on another, or its choice of keys."""
    return _noted(layer)[1]


def is_cross_attention(layer: nn.Module) -> bool:
    """transformers has no one way to say so. A class that serves both kinds is given the other sequence."""
    if (said := _said_to_be_cross(layer)) is not None:
        return said
    if not hasattr(layer, "is_cross_attention") and _takes_another_sequence_unseen(type(layer)):
        raise ValueError(
            f"{type(layer).__name__} may be given another sequence, and runs outside any transformers model, so "
            "nothing says whether this is self-attention; set its `is_cross_attention` to True or False."
        )
    return _noted(layer)[0]


def _said_to_be_cross(layer: nn.Module) -> bool | None:
    if getattr(layer, "is_cross_attention", False) or "Cross" in type(layer).__name__:
        return True
    return False if getattr(layer, "is_causal", False) or not getattr(layer, "is_decoder", True) else None


@torch.compiler.assume_constant_result
def _takes_another_sequence_unseen(kind: Any) -> bool:
    return kind not in _watched and not inspect.signature(kind.forward).parameters.keys().isdisjoint(_OTHER_SEQUENCE)


def own_scale(layer: nn.Module, query: Tensor) -> float:
    """Before transformers 5, GPT-2 sends no scale and keeps these two flags."""
    scale = query.shape[3] ** -0.5 if getattr(layer, "scale_attn_weights", True) else 1.0
    if getattr(layer, "scale_attn_by_inverse_layer_idx", False):
        scale /= layer.layer_idx + 1  # type: ignore[operator]
    return scale  # type: ignore[no-any-return]
