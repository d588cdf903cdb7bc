"""ATen's operators with torch's own results on the xla device.

torch_xla promotes dtypes by rules of its own, and then labels some results with a dtype that they do not hold, so
operands are promoted here first. It divides integers in float32, or under XLA_USE_BF16 in bfloat16, and shifts by
multiplying or dividing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only


def _trunc_divide(left: Tensor, right: Tensor) -> Tensor:
    """With no float: to divide a multiple of an odd number is to multiply by that number's inverse modulo 2**64."""
    left, right = left.long(), right.long()
    multiple = left - left.fmod(right)
    for bits in (32, 16, 8, 4, 2, 1):
        zeros = ((right & (2**bits - 1)) == 0).long() * bits
        multiple, right = torch.bitwise_right_shift(multiple, zeros), torch.bitwise_right_shift(right, zeros)
    inverse = right
    for _ in range(5):  # each turn doubles the bits that are right, from 3
        inverse = inverse * (2 - right * inverse)
    return multiple * inverse


def _floor_divide(left: Tensor, right: Tensor) -> Tensor:
    is_rounded_up = (left.fmod(right) != 0) & ((left < 0) ^ (right < 0))
    return _trunc_divide(left, right) - is_rounded_up.long()


_EXACT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "floor_divide": _floor_divide,
    "div floor": _floor_divide,
    "div trunc": _trunc_divide,
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), torch.bitwise_right_shift),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), torch.bitwise_left_shift),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ACCUMULATING = {"sum", "prod", "mean", "cumsum", "cumprod", "nansum", "cat", "stack", "min", "max", "amin", "amax"}


def apply(op: Any, args: Sequence[Any], kwargs: dict[str, Any], wanted: torch.dtype) -> Tensor:
    """`op(*args, **kwargs)`, for which torch's result has the dtype `wanted`."""
    name = op.overloadpacket.__name__
    dtype = torch.result_type(*args) if name in _COMPARISONS else wanted
    is_integer = dtype != torch.bool and not (dtype.is_floating_point or dtype.is_complex)

    def promoted(x: Any) -> Any:
        if type(x) is int and is_integer:  # one that does not fit wraps, as it does in torch
            info = torch.iinfo(dtype)
            return (x - info.min) % (1 << info.bits) + info.min
        return x.to(dtype) if isinstance(x, Tensor) else x

    exact = _EXACT.get(f"{name} {kwargs['rounding_mode']}" if "rounding_mode" in kwargs else name)
    if exact is not None and is_integer:
        pair = (
            x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device="xla") for x in map(promoted, args)
        )
        return exact(*pair).to(dtype)
    if name == "_to_copy":
        return _truncated(args[0], dtype) if is_integer and args[0].is_floating_point() else args[0].to(dtype)
    if name in _ACCUMULATING:
        working = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        args = tree_map_only(Tensor, lambda x: x.to(working), args)
    elif torch.Tag.pointwise in op.tags and (dtype != torch.bool or name.startswith("logical_")):
        args = [x if (name, place) == ("where", 0) else promoted(x) for place, x in enumerate(args)]
    result = op(*args, **kwargs).to(wanted)
    # XLA takes an absolute value or a square never to be negative, which it is once it wraps.
    return result ^ 1 ^ 1 if name in ("abs", "mul", "pow") and is_integer else result


def _truncated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The device saturates what does not fit, and the host need not."""
    with _disable_current_modes():
        below, above, neither = torch.tensor([-math.inf, math.inf, math.nan], device="cpu").to(dtype).tolist()
    limit = -float(torch.iinfo(torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32).min)
    whole = x.long()
    outside = torch.full_like(whole, neither).masked_fill(x < 0, below).masked_fill(x > 0, above)
    return torch.where(x.abs() < limit, whole, outside).to(dtype)
