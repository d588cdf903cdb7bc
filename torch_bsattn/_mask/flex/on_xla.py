"""A program's calls with torch's results on the xla device.

torch_xla promotes dtypes by rules of its own, and then labels some results with a dtype that they do not hold, so
operands are promoted here first. It divides integers in float32, or under XLA_USE_BF16 in bfloat16, and shifts by
multiplying or dividing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bsattn._mask.flex import floats, program, rules, terms
from torch_bsattn._mask.flex.symbol import BINARY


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


_ROUNDINGS = {"floor": _floor_divide, "trunc": _trunc_divide}
_EXACT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "floordiv": _floor_divide,
    "shr": torch.bitwise_right_shift,
    "shl": torch.bitwise_left_shift,
}
_REFLECTED = {f"r{name}": rules.operation(name) for name in BINARY}
_ACCUMULATING = {"sum", "prod", "mean", "cumsum", "cumprod", "nansum", "cat", "stack", "min", "max", "amin", "amax"}


def apply(
    examples: dict[str, Any],
    device: torch.device,
    name: str,
    function: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """The step `name`, whose result should be like `examples[name]`."""
    example, op = examples[name], rules.operation(function)
    if not isinstance(example, Tensor):
        return program.apply(function, args, kwargs, device)
    dtype, is_reflected, op = example.dtype, op in _REFLECTED, _REFLECTED.get(op, op)
    operands = [*args, *(kwargs[key] for key in ("input", "other") if key in kwargs)]
    if op in terms.COMPARISONS:
        dtype = torch.result_type(*operands)

    exact = _ROUNDINGS.get(kwargs.get("rounding_mode") or "", _EXACT.get(op))
    if exact is not None and terms.is_integer(dtype):
        pair = [_as(dtype, x) for x in (operands[::-1] if is_reflected else operands)]
        pair = [x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device) for x in pair]
        return exact(*pair).to(dtype)

    if op in rules.CASTS and terms.is_integer(dtype) and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return _truncated(args[0], dtype)
    if op in _ACCUMULATING:
        dtype = floats.working(dtype)
        args = [program.mapped(lambda x: x.to(dtype) if isinstance(x, Tensor) else x, arg) for arg in args]
    elif op in rules.ELEMENTWISE or (dtype != torch.bool and _is_pointwise(op)):
        condition = int(function != "torch.where") if op in ("where", "masked_fill") else None
        args = [x if place == condition else _as(dtype, x) for place, x in enumerate(args)]
        kwargs = {key: x if key in (*rules.CONDITIONS, *rules.SETTINGS) else _as(dtype, x) for key, x in kwargs.items()}
    result = program.apply(function, args, kwargs, device).to(example.dtype)
    # XLA takes an absolute value or a square never to be negative, which it is once it wraps.
    return result ^ 1 ^ 1 if op in ("abs", "mul", "square", "pow") and terms.is_integer(dtype) else result


def _truncated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The device saturates what does not fit."""
    below, above, neither = floats.beyond(dtype)
    limit = -float(torch.iinfo(torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32).min)
    whole = x.long()
    outside = torch.full_like(whole, neither).masked_fill(x < 0, below).masked_fill(x > 0, above)
    return torch.where(x.abs() < limit, whole, outside).to(dtype)


def _is_pointwise(op: str) -> bool:
    packet = getattr(torch.ops.aten, op, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads())


def _as(dtype: torch.dtype, x: Any) -> Any:
    """An int that does not fit wraps, as it does in torch."""
    if isinstance(x, Tensor):
        return x.to(dtype)
    if type(x) is int and terms.is_integer(dtype):
        info = torch.iinfo(dtype)
        return (x - info.min) % (1 << info.bits) + info.min
    return x
