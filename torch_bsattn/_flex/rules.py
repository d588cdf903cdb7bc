"""torch's elementwise functions and reductions, as terms. A rule's signature is that of its torch function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_bsattn._flex import terms
from torch_bsattn._flex.terms import Scalar, Unsupported, compute, where

Rule = Callable[..., Scalar]

ALIASES = {
    **{"subtract": "sub", "multiply": "mul", "truediv": "div", "true_divide": "div", "divide": "div"},
    **{"floor_divide": "floordiv", "remainder": "mod", "negative": "neg", "absolute": "abs", "clip": "clamp"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not", "invert": "not"},
    **{"lshift": "shl", "bitwise_left_shift": "shl", "rshift": "shr", "bitwise_right_shift": "shr"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"expit": "sigmoid", "concat": "cat", "concatenate": "cat", "getitem": "index", "fix": "trunc"},
}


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
        return _signed_like(input, compute("mod", compute("abs", input), compute("abs", other)))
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


def _clamp(input: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    input = input if min is None else compute("max", input, min)
    return input if max is None else compute("min", input, max)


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


def _log1p(input: Scalar) -> Scalar:
    """Near 0, where 1 + x rounds, the series."""
    series = compute("mul", input, compute("sub", 1, compute("mul", input, 0.5)))
    return where(compute("lt", compute("abs", input), 1e-3), series, compute("log", compute("add", input, 1)))


def _softplus(input: Scalar) -> Scalar:
    return where(compute("gt", input, 20), input, _log1p(compute("exp", compute("min", input, 21))))


def _leaky_relu(input: Scalar, negative_slope: Any = 0.01, *, inplace: bool = False) -> Scalar:
    return where(compute("gt", input, 0), input, compute("mul", input, negative_slope))


def _relu(input: Scalar, *, inplace: bool = False) -> Scalar:
    return where(compute("le", input, 0), terms.constant(0, input.dtype), input)


ELEMENTWISE: dict[str, Rule] = {
    **{op: _plain(op) for op in (*terms.COMPARISONS, "mul", "floordiv", "mod", "and", "or", "xor", "shl", "shr")},
    **{op: _unary(op) for op in ("neg", "abs", "not", "exp", "log", "tanh", "sqrt")},
    **{f"logical_{op}": _plain(op) for op in ("and", "or", "xor")},
    "logical_not": _unary("not"),
    "add": _sum("add"),
    "sub": _sum("sub"),
    "div": _divide,
    "fmod": _fmod,
    "pow": _power,
    "square": lambda input: _power(input, terms.constant(2, input.dtype)),
    "minimum": _plain("min"),
    "maximum": _plain("max"),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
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
    "log2": lambda input: compute("mul", compute("log", input), 1 / math.log(2)),
    "log10": lambda input: compute("mul", compute("log", input), 1 / math.log(10)),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "silu": lambda input, *, inplace=False: compute("mul", input, _sigmoid(input)),
    "log_sigmoid": lambda input: compute("neg", _softplus(compute("neg", input))),
}
ELEMENTWISE["logsigmoid"] = ELEMENTWISE["log_sigmoid"]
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


def exact(result: Scalar, before: set[int]) -> Scalar:
    """One torch call's result for a mask, which must not turn on a last bit in which a kernel differs from torch.

    Looks at what `result` adds to the terms whose ids are in `before`.
    """
    roundings = _roundings(result, before)
    if roundings > 1:
        raise Unsupported("several roundings in one operation")
    # The same value, in a form that keeps a compiler from fusing or regrouping its rounding with the next.
    return compute("max", result, compute("floor", result)) if roundings else result


def _roundings(term: Scalar, before: set[int]) -> int:
    if id(term) in before:
        return 0
    before.add(id(term))
    if isinstance(term, terms.Wide):
        return sum(_roundings(limb, before) for limb in term.limbs)
    rounds = term.dtype.is_floating_point and term.op in ("add", "sub", "mul")
    if term.dtype.is_floating_point and term.op not in ("leaf", "take"):
        halves = term.op == "div" and term.args[1].number and abs(math.frexp(term.args[1].number)[0]) == 0.5
        plain = term.op in ("neg", "abs", "min", "max", "where", "floor", "to_float")
        if term.dtype != torch.float32 or not (rounds or plain or halves):
            raise Unsupported(f"{term.op} in {term.dtype}")
    return rounds + sum(_roundings(arg, before) for arg in term.args)
