"""Warns that a hybrid model mixes packed documents in the layers that are not attention."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

_MIXERS = ("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent")  # transformers' layer types

_warned: set[str] = set()


def warn_if_packed(layer: torch.nn.Module, document_starts: Tensor) -> None:
    """Once for each kind of model. `document_starts` is [B, Lq], and rises along a row that is packed."""
    config: Any = getattr(layer, "config", None)
    if document_starts.shape[1] < 2 or not _is_hybrid(config):
        return
    if torch.compiler.is_compiling() or not (document_starts.is_cpu or document_starts.is_cuda):  # no reading here
        _warn(config.model_type, "If its rows hold several packed documents,")
    elif config.model_type not in _warned and (document_starts[:, 0] != document_starts[:, -1]).any():
        _warn(config.model_type, "Its rows hold several packed documents, and")


def _is_hybrid(config: Any) -> bool:
    kinds = [*(getattr(config, "layer_types", None) or ()), *(getattr(config, "layers_block_type", None) or ())]
    is_falcon_h1 = hasattr(config, "mamba_d_ssm")  # before transformers 5, it calls its layers attention
    return is_falcon_h1 or any([kind in _MIXERS for kind in kinds])  # noqa: C419 - dynamo


@torch.compiler.assume_constant_result
def _warn(model_type: str, packing: str) -> None:
    if model_type not in _warned:
        _warned.add(model_type)
        warnings.warn(
            f"{model_type} has convolutions or recurrent layers beside its attention. {packing} torch_bsattn keeps "
            "them apart only in attention; the other layers can carry one into the next. Give each document a row of "
            "its own, unless the model's own kernels for those layers are told where documents start.",
            stacklevel=1,
        )
