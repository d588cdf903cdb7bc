"""Integer division and bit operations with torch's results on the xla device.

torch_xla divides integers in float32, which is wrong past 24 bits; shifts by multiplying or dividing; and does not
promote the operands of `&`, `|` and `^` to one dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _floor_divide(left: Tensor, right: Tensor) -> Tensor:
    """Long division, in which each float32 estimate gives over 21 bits."""
    rest, right = left.long(), right.long()
    total = torch.zeros_like(rest)
    for _ in range(2):
        estimate = torch.div(rest, right, rounding_mode="trunc")
        total, rest = total + estimate, rest - estimate * right
    return total + ((rest - rest % right).float() / right.float()).round().long()


def _trunc_divide(left: Tensor, right: Tensor) -> Tensor:
    return _floor_divide(left - left.fmod(right), right)


_ROUNDINGS = {"floor": _floor_divide, "trunc": _trunc_divide}
_EXACT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "floordiv": _floor_divide,
    "floor_divide": _floor_divide,
    "rshift": torch.bitwise_right_shift,
    "lshift": torch.bitwise_left_shift,
    **{f"{prefix}{op}": getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor") for prefix in ("", "bitwise_")},
}
_REFLECTED = {f"r{name}": name for name in ("floordiv", "rshift", "lshift", "and", "or", "xor")}


def exact_result(function: str, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Tensor | None:
    """The result of a program's call, or None if the device gets it right by itself."""
    name = function.split(".")[-1].strip("_")
    mode = kwargs.get("rounding_mode")
    exact = _EXACT.get(_REFLECTED.get(name, name)) if mode is None else _ROUNDINGS.get(mode)
    if exact is None or device.type != "xla":
        return None
    pair = [*args, *(kwargs[key] for key in ("input", "other") if key in kwargs)]
    dtype = torch.result_type(*pair)
    if dtype.is_floating_point or dtype == torch.bool:
        return None
    pair = pair[::-1] if name in _REFLECTED else pair
    tensors = (x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.int64, device=device) for x in pair)
    return exact(*(x.to(dtype) for x in tensors)).to(dtype)
