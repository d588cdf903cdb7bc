"""FlexAttention's `score_mod` as an expression for the kernels."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from torch_bsattn._operands import Operand


def lower(score_mod: Callable[..., Tensor] | None) -> tuple[str, tuple[Operand, ...]]:
    """(its source, the tensors that it captures)."""
    if score_mod is not None:
        raise TypeError("score_mod is not supported; pass None.")
    return '"score"', ()
