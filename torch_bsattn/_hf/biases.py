"""What a model adds to its scores: a `position_bias`, or a mask that holds more than 0 and -inf."""

from __future__ import annotations

from torch import Tensor

from torch_bsattn._hf import tensor_mask


def total(position_bias: object, of_mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """[B, H, Lq, Lkv], where any axis may be 1, in the query's dtype or in float32."""
    named = (("position_bias", position_bias), ("attention_mask", of_mask))
    terms = [_checked(name, term, query, key) for name, term in named if term is not None]
    return terms[0] + terms[1] if len(terms) == 2 else terms[0] if terms else None


def _checked(name: str, bias: object, query: Tensor, key: Tensor) -> Tensor:
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        kind = f"tensor of {bias.dtype}" if isinstance(bias, Tensor) else type(bias).__name__
        raise TypeError(f"{name} is a {kind}; pass a floating-point tensor to add to the scores.")
    scores = [*query.shape[:3], key.shape[2]]
    shape = [1] * (4 - bias.dim()) + list(bias.shape)
    if len(shape) > 4 or any([size != 1 and size != whole for size, whole in zip(shape, scores)]):  # noqa: B905, C419
        raise ValueError(f"{name} has shape {list(bias.shape)}; pass one that broadcasts to the scores, {scores}.")
    bias = tensor_mask.compact(bias if bias.dim() == 4 else bias.reshape(shape))
    return bias if bias.dtype == query.dtype else bias.float()
