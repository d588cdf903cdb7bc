"""On the xla device, a tensor may hold another type than its `dtype` says.

- Under XLA_USE_BF16 or XLA_DOWNCAST_BF16, which accelerate sets for mixed precision, float32 is stored as
  bfloat16. Under the second, what is stored as float32 says float64. torch_xla knows of these.
- `torch.where` of two types says the first and holds the wider, and a `cumsum` of bools says bool and holds uint8.
  torch_xla finds that out only as it builds the graph, and then fails on an integer cast or a spliced computation.
"""

from __future__ import annotations

import os
import re

import torch
from torch import Tensor

from torch_bsattn import _compat

_WIDE_RESULT = re.compile(r"->\(s64\[")
_MOST_GRAPHS = 256
_are_wide: dict[bytes, bool] = {}  # by the hash of a tensor's graph
_STORED = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def stored_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which torch_xla means to store a floating-point tensor. Elsewhere, the tensor's dtype."""
    if not (tensor.device.type == "xla" and tensor.is_floating_point()):
        return tensor.dtype
    from torch_xla.core import xla_builder

    return _STORED.get(xla_builder.tensor_shape(tensor).dtype, tensor.dtype)


def may_hold_int64(integers: Tensor) -> bool:
    return integers.device.type == "xla" and os.environ.get("XLA_USE_32BIT_LONG", "0").lower() in ("0", "false")


def holds_int64(tensor: Tensor) -> bool:
    """Whether it says a narrower integer type. Only its graph knows, and that is built once for each structure."""
    if tensor.dtype not in (torch.int32, torch.int16, torch.int8, torch.uint8) or not may_hold_int64(tensor):
        return False
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or _compat.fake_mode():  # those have torch's dtypes
        return False
    import torch_xla

    tensors = [torch.func.debug_unwrap(tensor)]
    if not torch_xla._XLAC._check_tensor_need_materialization(tensors)[0]:
        return False
    graph = torch_xla._XLAC._get_graph_hash(tensors)
    if graph not in _are_wide:
        if len(_are_wide) == _MOST_GRAPHS:
            _are_wide.clear()
        _are_wide[graph] = bool(_WIDE_RESULT.search(torch_xla._XLAC._get_xla_tensors_hlo(tensors).partition("\n")[0]))
    return _are_wide[graph]


def own_copy(tensor: Tensor) -> Tensor:
    """A contiguous clone. torch_xla's Dynamo bridge takes two clones of a tensor for one result, and then miscounts."""
    if tensor.device.type != "xla":
        return tensor.clone(memory_format=torch.contiguous_format)
    return (tensor.logical_or(tensor) if tensor.dtype == torch.bool else tensor * 1).contiguous()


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
