"""On the xla device, a tensor may hold another type than its `dtype` says.

- Under XLA_USE_BF16 or XLA_DOWNCAST_BF16, which accelerate sets for mixed precision, float32 is stored as
  bfloat16. Under the second, what is stored as float32 says float64. torch_xla knows of these.
- `torch.where` of two types says the first and holds the wider, and a `cumsum` of bools says bool and holds uint8.
  torch_xla finds that out only as it builds the graph, and then fails on an integer cast or a spliced computation.
"""

from __future__ import annotations

import os

import torch
from torch import Tensor

_STORED = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def stored_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which torch_xla means to store a floating-point tensor. Elsewhere, the tensor's dtype."""
    if not (tensor.device.type == "xla" and tensor.is_floating_point()):
        return tensor.dtype
    from torch_xla.core import xla_builder

    return _STORED.get(xla_builder.tensor_shape(tensor).dtype, tensor.dtype)


def may_hold_int64(integers: Tensor) -> bool:
    return integers.device.type == "xla" and os.environ.get("XLA_USE_32BIT_LONG", "0").lower() in ("0", "false")


def as_int64(integers: Tensor) -> Tensor:
    """`integers.long()`, with the values that it really holds."""
    if integers.device.type != "xla":
        return integers.long()
    if not may_hold_int64(integers):
        raise ValueError(
            "under XLA_USE_32BIT_LONG, torch_xla cannot convert the integers that this call needs; "
            "start Python without that variable."
        )
    return integers + torch.zeros_like(integers, dtype=torch.int64)  # a sum goes by the real types


def settled(tensor: Tensor) -> Tensor:
    """An xla tensor that holds what torch_xla means it to. The compiler removes this where it changes nothing."""
    if tensor.dtype == torch.bool:
        return tensor.logical_or(tensor)
    if tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor.float().to(tensor.dtype)
    if tensor.dtype in (torch.int32, torch.int8, torch.uint8) and may_hold_int64(tensor):
        return as_int64(tensor).to(tensor.dtype)
    return tensor
