"""Checks of an attention call, all made before any kernel is built."""

from __future__ import annotations

import numbers

import torch
from torch import Tensor

from jax_kernels.limits import MAX_HEAD_WIDTH
from torch_bsattn import _checks, _transports
from torch_bsattn._mask.mask import check_lengths
from torch_bsattn._mask.operands import Sizes

_LARGEST = 1e30  # the kernels multiply a scale, a softcap and its inverse by other constants, in float32


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a Python number.")
    if not -_LARGEST <= value <= _LARGEST:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}; pass a finite number of at most 1e30 in size.")
    return float(value)


def check_numbers(scale: object, softcap: object, dropout_p: object) -> tuple[float | None, float | None, float]:
    cap = None if softcap is None else _number("softcap", softcap)
    if cap is not None and cap < 1 / _LARGEST:
        raise ValueError(f"softcap is {cap}; pass a positive number, 1e-30 or more, or None for no cap.")
    probability = _number("dropout_p", dropout_p)
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_p is {probability}; pass a probability from 0 to 1.")
    return None if scale is None else _number("scale", scale), cap, probability


def check_inputs(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Sizes:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_input(name, tensor, query)
    _transports.check_device(query.device)
    batch, heads, q_len, width = query.shape
    if key.shape[:3] != value.shape[:3]:
        raise ValueError(
            f"key has shape {list(key.shape)} and value {list(value.shape)}; "
            "pass the same batch size, heads and length in both."
        )
    if key.shape[0] != 1 and key.shape[0] != batch:
        raise ValueError(f"key has batch size {key.shape[0]} but query has {batch}; pass {batch}, or 1 to share it.")
    if key.shape[3] != width:
        raise ValueError(f"key has head width {key.shape[3]} but query has {width}; pass the same width in both.")
    if key.shape[1] != heads:
        _check_groups(heads, key.shape[1], enable_gqa)
    sizes = Sizes(batch, heads, q_len, key.shape[2])
    check_lengths(sizes)
    return sizes


def _check_input(name: str, tensor: Tensor, query: Tensor) -> None:
    if tensor.dim() != 4:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass 4 axes, [batch, heads, length, width].")
    if _checks.floats(name, tensor).dtype != query.dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype} but query has {query.dtype}; convert them to one dtype.")
    if tensor.device != query.device:
        raise ValueError(f"{name} is on {tensor.device} but query is on {query.device}; move them to one device.")
    if not 1 <= tensor.shape[3] <= MAX_HEAD_WIDTH:
        raise ValueError(
            f"{name} has head width {tensor.shape[3]}; pass 1 to {MAX_HEAD_WIDTH}, "
            "with the axes in the order [batch, heads, length, width]."
        )


def _check_groups(heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if kv_heads == 0 or heads % kv_heads:
        divisors = ", ".join([f"{count}" for count in range(1, heads + 1) if heads % count == 0])
        raise ValueError(
            f"key has {kv_heads} heads, which does not divide query's {heads}; "
            f"with enable_gqa=True, pass one of {divisors}."
        )
    if not enable_gqa:
        raise ValueError(f"key has {kv_heads} heads but query has {heads}; pass enable_gqa=True to share them.")


def check_bias_shape(name: str, bias: Tensor, sizes: Sizes, batch_axes: tuple[int, ...]) -> None:
    wanted = (*(batch_axes or (sizes.batch,)), sizes.heads, sizes.q_len, sizes.kv_len)
    for axis in range(1, bias.dim() + 1):
        if bias.shape[-axis] != 1 and (axis > len(wanted) or bias.shape[-axis] != wanted[-axis]):
            raise ValueError(
                f"{name} has shape {list(bias.shape)}; pass one that broadcasts to {list(wanted)}, "
                "which is [batch, heads, queries, keys]."
            )


def check_bias_dtype(name: str, bias: Tensor, query: Tensor) -> None:
    """Those that `scaled_dot_product_attention` takes."""
    if bias.dtype not in (torch.float32, query.dtype):
        remedy = "float32" if query.dtype == torch.float32 else "the query's dtype or to float32"
        raise TypeError(f"{name} has dtype {bias.dtype} but query has {query.dtype}; convert it to {remedy}.")


def check_paged(placement: str) -> None:
    if placement:
        raise ValueError("a paged cache cannot be sharded under SPMD; give each chip a process and a cache of its own.")


def check_sinks(sinks: Tensor, heads: int, device: torch.device) -> None:
    if _checks.floats("sinks", sinks).shape != (heads,):
        raise ValueError(f"sinks has shape {list(sinks.shape)}; pass one logit a query head, [{heads}].")
    if sinks.device != device:
        raise ValueError(f"sinks is on {sinks.device} but query is on {device}; move them to one device.")
