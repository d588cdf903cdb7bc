"""What a model knows and does not pass on to an attention or mask function."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor, nn

_OTHER_SEQUENCE = ("key_value_states", "encoder_hidden_states", "cross_attention_states")


def _frames() -> Iterator[FrameType]:
    # Not our caller's: its locals would hold itself, and so every frame's tensors, until a garbage collection.
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


@torch.compiler.disable
def model_variable(name: str) -> Tensor | None:
    """Of the model, or the user's function, that is asking for a mask."""
    for frame in _frames():
        variables = frame.f_locals
        if isinstance(found := variables.get(name), Tensor):
            return found
        if isinstance(variables.get("self"), nn.Module) or not _is_library(frame):
            break
    return None


@torch.compiler.disable
def layer_variable(layer: nn.Module, name: str) -> Tensor | None:
    """Of the running layer, whose forward torch.compile may have cut into several frames."""
    for frame in _frames():
        variables = frame.f_locals
        if (owner := variables.get("self")) is layer and isinstance(found := variables.get(name), Tensor):
            return found
        if owner is not layer and isinstance(owner, nn.Module):
            break
    return None


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch_bsattn", "torch", "transformers")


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
def _other_sequence(kind: type[nn.Module]) -> str:
    parameters = inspect.signature(kind.forward).parameters
    return next((name for name in _OTHER_SEQUENCE if name in parameters), "")


@torch.compiler.assume_constant_result
def expands_its_mask(kind: type[nn.Module]) -> bool:
    """Whether the layer's model makes a 4-D mask from the 2-D one by itself, as many do before transformers 5."""
    names = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
    return "create_causal_mask" not in names and any(
        name.startswith(("AttentionMaskConverter", "_prepare_4d_")) for name in names
    )
