"""torch's elementwise functions and reductions, as terms. A rule's signature is that of its torch function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torch_bsattn._mask.flex import terms
from torch_bsattn._mask.flex.terms import Scalar, Unsupported, compute, where

Rule = Callable[..., Scalar]

ALIASES = {
    **{"subtract": "sub", "multiply": "mul", "truediv": "div", "true_divide": "div", "divide": "div"},
    **{"floor_divide": "floordiv", "remainder": "mod", "negative": "neg", "absolute": "abs", "clip": "clamp"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not", "invert": "not"},
    **{"lshift": "shl", "bitwise_left_shift": "shl", "rshift": "shr", "bitwise_right_shift": "shr"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"expit": "sigmoid", "concat": "cat", "concatenate": "cat", "getitem": "index", "fix": "trunc"},
}


def operation(function: str) -> str:
    """A program's function as a key of the tables below."""
    name = function.split(".")[-1]
    name = name.strip("_") if name.startswith("__") else name
    return function if function.startswith("ops.") else ALIASES.get(name, name)


def _plain(op: str) -> Rule:
    return lambda input, other: compute(op, input, other)


def _unary(op: str) -> Rule:
    return lambda input: compute(op, input)


def _sum(op: str) -> Rule:
    return lambda input, other, *, alpha=None: compute(
        op, input, other if alpha is None else compute("mul", other, alpha)
    )


def _signed_like(sign: Scalar, size: Scalar) -> Scalar:
    return where(compute("lt", sign, 0), compute("neg", size), size)


def _floors_away_from_zero(input: Scalar, other: Scalar) -> Scalar:
    is_negative = compute("xor", compute("lt", input, 0), compute("lt", other, 0))
    return compute("and", is_negative, compute("ne", compute("mod", input, other), 0))


def _divide(input: Scalar, other: Scalar, *, rounding_mode: str | None = None) -> Scalar:
    quotient = compute("floordiv" if rounding_mode else "div", input, other)
    if rounding_mode != "trunc":
        return quotient
    return compute("add", quotient, terms.cast(_floors_away_from_zero(input, other), input.dtype))


def _fmod(input: Scalar, other: Scalar) -> Scalar:
    if input.dtype.is_floating_point:
        return _signed_like(input, compute("mod", _signed_like(input, input), compute("abs", other)))
    rest = compute("mod", input, other)  # not of `abs`, which wraps at the most negative integer
    return where(_floors_away_from_zero(input, other), compute("sub", rest, other), rest)


def _power(input: Scalar, exponent: Scalar) -> Scalar:
    if exponent.number is not None and exponent.number in range(1, 9):
        count = int(exponent.number)
        # An even power of |x| has sharper bounds than one of x.
        return terms.fold("mul", [input if count % 2 else compute("abs", input)] * count)
    if input.dtype.is_floating_point:
        return compute("sqrt", input) if exponent.number == 0.5 else compute("pow", input, exponent)
    if input.number == 2 and 0 <= exponent.low <= exponent.high < 31:
        return compute("shl", 1, exponent)
    raise Unsupported("an integer power")


def _has_slope(input: Any) -> bool:
    return input.dtype.is_floating_point and "score" in input.reads


def _abs(input: Scalar) -> Scalar:
    """Its slope at 0 is 0."""
    size = compute("abs", input)
    return where(compute("eq", input, 0), terms.constant(0, input.dtype), size) if _has_slope(input) else size


@functools.cache
def _slope_at_bound(is_tensor: bool) -> float:
    """Of `clamp`: 1 in torch 2.9, and in 2.15 0 for a number and a half for a tensor."""

    def ask_torch() -> float:
        zero = torch.zeros((), requires_grad=True)
        return torch.autograd.grad(zero.clamp(min=zero.detach() if is_tensor else 0), zero)[0].item()

    with ThreadPoolExecutor(1) as thread:  # in an operator, this one has autograd off
        return thread.submit(ask_torch).result()


def _clamp(input: Scalar, min: Scalar | None = None, max: Scalar | None = None, *, by_tensor: bool = False) -> Scalar:
    for op, inside, outside, bound in (("max", "ge", "le", min), ("min", "le", "ge", max)):
        if bound is not None:
            clamped = compute(op, input, bound)  # which at a tie gives each half of the slope
            slope = _slope_at_bound(by_tensor) if _has_slope(input) or _has_slope(bound) else 0.5
            test, winner = (inside, input) if slope == 1 else (outside, bound)
            input = clamped if slope == 0.5 else where(compute(test, input, bound), winner, clamped)
    return input


def _floor(input: Scalar) -> Scalar:
    return compute("floor", input) if input.dtype.is_floating_point else input


def _sign(input: Scalar) -> Scalar:
    above, below = (terms.cast(compute(op, input, 0), input.dtype) for op in ("gt", "lt"))
    return input if input.dtype == torch.bool else compute("sub", above, below)


def _sigmoid(input: Scalar) -> Scalar:
    # Of -|x|, so that neither it nor its slope overflows.
    negative = compute("lt", input, 0)
    small = compute("exp", where(negative, input, compute("neg", input)))
    return compute("div", where(negative, small, terms.constant(1, input.dtype)), compute("add", small, 1))


def _softplus(input: Scalar) -> Scalar:
    return where(compute("gt", input, 20), input, compute("log1p", compute("exp", compute("min", input, 21))))


def _leaky_relu(input: Scalar, negative_slope: Any = 0.01, *, inplace: bool = False) -> Scalar:
    return where(compute("gt", input, 0), input, compute("mul", input, negative_slope))


def _relu(input: Scalar, *, inplace: bool = False) -> Scalar:
    return where(compute("le", input, 0), terms.constant(0, input.dtype), input)


ELEMENTWISE: dict[str, Rule] = {
    **{op: _plain(op) for op in (*terms.COMPARISONS, "mul", "floordiv", "mod", "and", "or", "xor", "shl", "shr")},
    **{op: _unary(op) for op in ("neg", "not", "exp", "log", "log2", "log10", "log1p", "tanh", "sqrt")},
    **{f"logical_{op}": _plain(op) for op in ("and", "or", "xor")},
    "logical_not": _unary("not"),
    "add": _sum("add"),
    "sub": _sum("sub"),
    "abs": _abs,
    "div": _divide,
    "fmod": _fmod,
    "pow": _power,
    "square": lambda input: _power(input, terms.constant(2, input.dtype)),
    "minimum": _plain("min"),
    "maximum": _plain("max"),
    "clamp": _clamp,
    "clamp_min": lambda input, min, **by: _clamp(input, min, **by),
    "clamp_max": lambda input, max, **by: _clamp(input, None, max, **by),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "floor": _floor,
    "ceil": lambda input: compute("neg", _floor(compute("neg", input))),
    "trunc": lambda input: _signed_like(input, _floor(compute("abs", input))),
    "sign": _sign,
    "relu": _relu,
    "leaky_relu": _leaky_relu,
    "reciprocal": lambda input: compute("div", 1, input),
    "rsqrt": lambda input: compute("div", 1, compute("sqrt", input)),
    "exp2": lambda input: compute("pow", 2, input),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "silu": lambda input, *, inplace=False: compute("mul", input, _sigmoid(input)),
    "log_sigmoid": lambda input: compute("neg", _softplus(compute("neg", input))),
}
ELEMENTWISE["logsigmoid"] = ELEMENTWISE["log_sigmoid"]


def _power_as_in_torch(input: Scalar, exponent: Scalar) -> Scalar:
    if not input.dtype.is_floating_point or exponent.number in (1, 2, 3, 0.5):
        return _power(input, exponent)
    if exponent.number in (-1, -2, -0.5):
        return compute("div", 1, _power(input, terms.constant(-exponent.number, input.dtype)))
    return compute("pow", input, exponent)


# torch's own order of roundings, for before an edge.
AS_IN_TORCH: dict[str, Rule] = {
    "pow": _power_as_in_torch,
    "sigmoid": lambda input: compute("div", 1, compute("add", compute("exp", compute("neg", input)), 1)),
    "number / tensor": lambda input, other: compute("mul", compute("div", 1, other), input),
}
STEPPED = {"floor", "ceil", "trunc", "sign", "floordiv", "mod", "fmod"}  # of the functions that give floats
SUMS = {"add", "sub", "sum", "mean"}
CONDITIONS = ("condition", "mask")  # parameters that stay bool; the others are cast to one dtype
SETTINGS = ("rounding_mode", "inplace")  # and those that are no values

REDUCTIONS: dict[str, Callable[[list[Scalar]], Scalar]] = {
    **{
        name: functools.partial(terms.fold, op)
        for name, op in (("any", "or"), ("all", "and"), ("sum", "add"), ("prod", "mul"))
    },
    **{name: functools.partial(terms.fold, name[-3:]) for name in ("amin", "amax", "min", "max")},
    "mean": lambda items: compute("div", terms.fold("add", items), len(items)),
}

# These only move elements about.
REARRANGEMENTS = {
    *("index", "stack", "cat", "unsqueeze", "squeeze", "view", "reshape", "flatten", "expand", "broadcast_to"),
    *("permute", "transpose", "t", "T", "mT", "flip", "roll", "unbind", "split", "chunk", "narrow", "select"),
    *("repeat", "movedim"),
}
CASTS = {
    *("to", "type", "type_as", "as_tensor", "bool", "byte", "char", "short", "int", "long", "float", "double"),
    *("half", "bfloat16", "clone", "contiguous", "pos", "positive", "cpu", "cuda", "stored"),
}
FILLS = {"new_ones", "new_zeros", "new_full", "new_tensor", "ones_like", "zeros_like", "full_like"}
