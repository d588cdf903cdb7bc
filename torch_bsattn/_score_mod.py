"""FlexAttention's `score_mod` as an expression for the kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torch_bsattn._mask.flex import record
from torch_bsattn._mask.operands import Operand


def lower(
    score_mod: Callable[..., Tensor] | None, device: torch.device, needs_gradient: bool
) -> tuple[str, tuple[Operand, ...]]:
    """(its source, the tensors that it captures). It is called each time, so nothing it captures goes stale."""
    if score_mod is None:
        return '"score"', ()
    source, operands = record.score_mod(score_mod, device, needs_gradient)
    for operand in operands:
        if operand.tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"the score_mod captures a tensor of shape {list(operand.tensor.shape)} that requires a gradient, "
                "and the kernels give it none; capture `tensor.detach()`, or fold the learned term into the "
                "query and key as extra channels."
            )
    return source, operands
