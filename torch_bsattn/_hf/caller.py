"""What a layer knows and does not pass on to its attention function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_OTHER_SEQUENCE = ("key_value_states", "encoder_hidden_states", "cross_attention_states")


def frames() -> Iterator[FrameType]:
    # Not our caller's: its locals would hold itself, and so every frame's tensors, until a garbage collection.
    frame = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(256)
def _takes(kind: Any, name: str) -> bool:
    return name in inspect.signature(kind.forward).parameters


@torch.compiler.disable
def layer_variable(layer: nn.Module, name: str, kinds: tuple[type, ...] = (Tensor,)) -> Any:
    """Of the running layer, whose forward torch.compile may have cut into several frames."""
    for frame in frames():
        variables = frame.f_locals
        if (owner := variables.get("self")) is layer and isinstance(found := variables.get(name), kinds):
            return found
        if owner is not layer and isinstance(owner, nn.Module):
            break
    return None


@torch.compiler.disable
def outer_variable(name: str) -> Tensor | None:
    """The nearest tensor of integers that a running module of the model holds under this name."""
    for frame in frames():
        owner, found = frame.f_locals.get("self"), frame.f_locals.get(name)
        if isinstance(owner, nn.Module) and isinstance(found, Tensor) and found.dtype in (torch.int32, torch.int64):
            return found
        if isinstance(owner, PreTrainedModel):
            break
    return None


def own_scale(layer: nn.Module, query: Tensor) -> float:
    """Before transformers 5, GPT-2 sends no scale and keeps these two flags."""
    scale = query.shape[3] ** -0.5 if getattr(layer, "scale_attn_weights", True) else 1.0
    if getattr(layer, "scale_attn_by_inverse_layer_idx", False):
        scale /= layer.layer_idx + 1  # type: ignore[operator]
    return scale  # type: ignore[no-any-return]


def is_cross_attention(layer: nn.Module) -> bool:
    """transformers has no one way to say so. A class that serves both kinds is given the other sequence."""
    if getattr(layer, "is_cross_attention", False) or "Cross" in type(layer).__name__:
        return True
    if getattr(layer, "is_causal", False) or not getattr(layer, "is_decoder", True):
        return False
    name = _other_sequence(type(layer))
    return bool(name) and layer_variable(layer, name) is not None


@torch.compiler.assume_constant_result
def _other_sequence(kind: Any) -> str:
    return next((name for name in _OTHER_SEQUENCE if _takes(kind, name)), "")


@torch.compiler.assume_constant_result
def knows_block_masks(kind: type[nn.Module]) -> bool:
    """Such a layer may pass on a bias in the place of its BlockMask, as Doge's does."""
    return hasattr(sys.modules.get(kind.__module__), "BlockMask")
