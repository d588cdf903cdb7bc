"""How a call that cannot be served is refused: by an error, or by NaN where the cause cannot be read back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_bsattn._checks import is_readable
from torch_bsattn._compat import tree_map_only

# Arguments of transformers' layers that change the result, and what each asks for.
_UNSUPPORTED = {
    "output_attentions": "the dense matrix of weights",
    "head_mask": "a factor on each head's weights",
    "cache": "a paged cache",
}


def check_arguments(arguments: dict[str, Any]) -> None:
    for name, meaning in _UNSUPPORTED.items():
        given = arguments.get(name)
        if given is None or given is False or (name == "cache" and "Paged" not in type(given).__name__):
            continue
        raise ValueError(
            f"the model passes {name}, which asks for {meaning}, and torch_bsattn has no such thing; leave it "
            'out of the call and the config, or load the model with attn_implementation="eager".'
        )


def of_rows(is_refused: Tensor, message: str) -> Tensor | None:
    """Raises if one of these [B or 1] is true. Where they cannot be read, it gives a factor that is NaN there."""
    if not is_readable(is_refused, may_wait=True):
        return torch.where(is_refused, torch.nan, 1.0)
    if is_refused.any():
        raise ValueError(message)
    return None


def applied(factor: Tensor | None, results: Any) -> Any:
    """To each floating-point tensor [B, ...] among the results, but not to a cache."""
    if factor is None:
        return results

    def scaled(x: Tensor) -> Tensor:
        has_rows = x.is_floating_point() and x.dim() > 1 and factor.shape[0] in (1, x.shape[0])
        return x * factor.to(x.dtype).reshape(-1, *[1] * (x.dim() - 1)) if has_rows else x

    return tree_map_only(Tensor, scaled, results, is_leaf=lambda x: hasattr(x, "get_seq_length"))
