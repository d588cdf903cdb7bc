"""What kinds of layer a model holds."""

from __future__ import annotations

import inspect
import re
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from torch_bsattn._hf import layers

INTERFACE = re.compile("ALL_ATTENTION_FUNCTIONS|AttentionInterface")
_MIXER = re.compile("Mamba|DeltaNet|Lightning|LinearAttention|Recurrent|LSTM|Compressor|N[Gg]ram|Engram|BltCross")


class Part(NamedTuple):
    name: str  # of the layer's class
    config: Any  # the nearest one, which is not the model's in a part such as an audio encoder


class Parts(NamedTuple):
    mixers: list[Part]  # carry tokens into later ones by other means than attention
    indexers: list[Part]  # choose each token's keys
    own_attention: list[Part]  # compute attention outside transformers' interface


_known: weakref.WeakKeyDictionary[nn.Module, Parts] = weakref.WeakKeyDictionary()


def of(model: PreTrainedModel) -> Parts:
    """Without the models inside it, which are asked when they are called."""
    if not torch.compiler.is_compiling() and model in _known:
        return _known[model]
    found: dict[str, list[Part]] = {kind: [] for kind in Parts._fields}
    for child in model.children():
        _search(child, model.config, found)
    if not torch.compiler.is_compiling():
        _known[model] = Parts(**found)
    return Parts(**found)


def _search(module: nn.Module, config: Any, found: dict[str, list[Part]]) -> None:
    if isinstance(module, PreTrainedModel):
        return
    config = getattr(module, "config", config)
    if kind := kind_of(type(module)):
        found[kind].append(Part(type(module).__name__, config))
    if kind != "indexers":  # one is told the documents' boundaries, for its own parts too
        for child in module.children():
            _search(child, config, found)


@torch.compiler.assume_constant_result
def kind_of(layer: type) -> str:
    """An attention layer's class is watched from then on."""
    name = layer.__name__
    if re.search("Attention|Attn", name) and not layer.__module__.startswith("torch."):
        layers.watch(layer)
    if issubclass(layer, (nn.Conv1d, nn.RNNBase)) or _MIXER.search(name):
        return "mixers"
    if name.endswith("Indexer"):
        return "indexers"
    is_self_attention = name.endswith("Attention") and "Cross" not in name
    if not is_self_attention or not layer.__module__.startswith(("transformers.models.", "timm.")):
        return ""
    source = inspect.getsource(layer)
    return "own_attention" if "softmax" in source and not INTERFACE.search(source) else ""
