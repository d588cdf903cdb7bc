"""Gives a name's functions to transformers."""

from __future__ import annotations

from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface

from torch_bsattn._hf import attention, building_blocks, continuous, forwards, model_mask, own_attention
from torch_bsattn._hf.pattern import REGISTERED, Patterns

_options: dict[str, dict[str, Any]] = {}


def add(name: str, patterns: Patterns, options: dict[str, Any] | None = None) -> None:
    """The options are some of the `Settings`. A loaded pattern has none, and takes those of the default name."""
    building_blocks.check_meanings()
    if not REGISTERED:
        forwards.watch_every_model()
        own_attention.refuse_from_now_on()
        continuous.admit_our_names()
    REGISTERED[name] = patterns
    _options[name] = _options.get("bsattn", {}) if options is None else options
    AttentionInterface.register(name, attention.Implementation(patterns, _options[name]).attend)
    AttentionMaskInterface.register(name, model_mask.for_layers)
