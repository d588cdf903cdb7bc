"""Float terms that give torch's bits, for where the last one matters.

It does in a mask. In a score_mod it does before an edge, such as a comparison or a cast to an integer, and in the
float64 operands of a sum, which may cancel. Everywhere else the kernels' plain float32 is near enough.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from jax_kernels.expr import precise, ranges
from jax_kernels.expr.precise import MAGNIFIED
from torch_bsattn._mask.flex import program, terms
from torch_bsattn._mask.flex.terms import LIMB, Scalar, Term, Unsupported, compute, node, where

HALVES = (torch.float16, torch.bfloat16)

_SELECTIONS = ("neg", "abs", "min", "max", "where")  # these never round
_APPROXIMATE = ("exp", "log", "log2", "log10", "log1p", "pow", "tanh")  # in float64
_TINY = torch.finfo(torch.float32).tiny


def exact(result: Scalar, operands: Iterable[Scalar], *, may_call: bool, at_edge: bool) -> Scalar:
    """One torch call's result, with what it does to `operands` rounded as torch rounds it.

    Unless it `may_call` the kernels' precise functions, it may only add, subtract or multiply in float32, once.
    """
    done: dict[Any, Any] = {operand: operand for operand in operands}
    roundings = 0

    def visit(term: Any) -> Any:
        nonlocal roundings
        if term in done or not isinstance(term, Term) or term.op in ("leaf", "take"):
            return term
        args = tuple(map(visit, term.args))
        op, dtype = term.op, args[-1].dtype
        is_scaling = op == "div" and args[1].number and abs(math.frexp(args[1].number)[0]) == 0.5
        if not dtype.is_floating_point:
            found = node(op, args, term.dtype, term.low, term.high)
        elif dtype == torch.float64 and may_call and not (at_edge and op in _APPROXIMATE):
            found = _in_float64(term, args)
        elif dtype != torch.float32:
            raise Unsupported(f"{op} in {dtype}" + ", exact to the last bit," * at_edge)
        elif "score" in term.reads:
            found = node(op, args, term.dtype)
        elif op in terms.COMPARISONS:
            found = _compared(op, *args)
        elif op in ("add", "sub", "mul"):
            roundings += 1
            found = node("kept", [node(op, args, dtype)], dtype)
        elif op in (*_SELECTIONS, "floor") or is_scaling or (may_call and op in ("floordiv", "mod")):
            found = node(op, args, dtype)
        elif may_call:
            found = node(f"rounded_{op}", args, dtype)
        else:
            raise Unsupported(op)
        done[term] = found
        return found

    result = visit(result)
    if roundings > 1 and not may_call:
        raise Unsupported("several roundings in one operation")
    return result


def with_slope(value: Any, carrier: Term | None = None) -> Term:
    """`value`, with the gradient of `carrier`, or with none."""
    if not value.dtype.is_floating_point or "score" not in value.reads:
        return value
    zero: Any = terms.constant(0, value.dtype)
    return replace(node("with_slope", [value, carrier or zero], value.dtype), rest=value.rest)


def balanced(left: Any, right: Any) -> tuple[Scalar, Scalar]:
    """Factors of the same product. A huge constant would bring a denormal back into sight, had it not become 0."""
    for x, factor in ((left, right), (right, left)):
        is_huge = x.dtype == torch.float32 and abs(factor.number or 0) >= MAGNIFIED
        if is_huge and x.op in ("take", "mul", "kept") and _least(x) < _TINY:
            return _magnified(x), terms.constant(factor.number / MAGNIFIED, x.dtype)
    return left, right


def working(dtype: torch.dtype) -> torch.dtype:
    """torch works on 16-bit floats in float32, and rounds each call's result."""
    return torch.float32 if dtype in HALVES else dtype


def beyond(dtype: torch.dtype) -> list[int]:
    """What torch makes, on this host, of a float under an integer dtype's range, of one over it, and of NaN."""
    return [program.on_host(end, torch.float32, dtype) for end in (-math.inf, math.inf, math.nan)]


def constant(value: Any, dtype: torch.dtype) -> Scalar:
    if dtype in (torch.float32, *HALVES):
        value = program.on_host(float(value), torch.float64, dtype)
    return terms.constant(value, dtype)


def cast(x: Any, dtype: torch.dtype, is_exact: bool) -> Any:
    if x.dtype == dtype:
        return x
    if dtype in HALVES:
        single, info = cast(x, torch.float32, is_exact), torch.finfo(dtype)
        if single.number is not None:
            return constant(single.number, dtype)
        limits: Any = [terms.constant(limit, torch.float32) for limit in (info.eps, info.tiny, info.max)]
        return with_slope(node("narrowed", [single, *limits], dtype), single)
    if not x.dtype.is_floating_point:
        return _integer_as_float64(x) if is_exact and dtype == torch.float64 else terms.cast(x, dtype)
    if x.number is not None and dtype.is_floating_point:
        return constant(x.number, dtype)
    if dtype == torch.bool and is_exact and x.dtype == torch.float32:
        return _compared("ne", x, terms.constant(0, x.dtype))
    return _truncated(x, dtype) if terms.is_integer(dtype) else terms.cast(x, dtype)


def _limbs(x: Term) -> tuple[Any, ...]:
    """Each as a float32."""
    return (replace(x, dtype=torch.float32, rest=()), *terms.lower_limbs(x))


def _in_float64(term: Term, args: tuple[Any, ...]) -> Any:
    op, x = term.op, args[0]
    if op in terms.COMPARISONS:
        *higher, last = zip(*map(_limbs, args), strict=True)
        result = compute(op, *last)
        for pair in reversed(higher):
            result = where(compute("eq", *pair), result, compute(op, *pair))
        return result
    if op == "where":
        return where(*args)
    if op == "neg":
        return replace(compute("neg", x), rest=tuple(compute("neg", limb) for limb in x.rest))
    if op == "abs":
        return where(compute("lt", x, 0), _in_float64(compute("neg", x), args), x)
    if op in ("min", "max"):
        plain = compute(op, *args)
        chosen: Any = where(_in_float64(compute("lt" if op == "min" else "gt", *args), args), *args)
        return replace(plain, rest=chosen.rest)
    limbs = node(f"float64_{op}", [limb for arg in args for limb in _limbs(arg)], torch.float64)
    first, *rest = (node(f"limb{place}", [limbs], torch.float32) for place in range(3))
    return with_slope(replace(first, dtype=torch.float64, rest=tuple(rest)), node(op, args, torch.float64))


def _integer_as_float64(x: Scalar) -> Any:
    if max(-x.low, x.high) <= 1 << 24 or x.number is not None:
        return terms.cast(x, torch.float64)
    parts = []
    for place, limb in enumerate(terms.wrapped(x).limbs if isinstance(x, terms.Wide) else [x]):
        fits = max(-limb.low, limb.high) <= 1 << 24
        for piece in [limb] if fits else [compute("and", limb, 255), compute("and", limb, -256)]:
            parts.append(replace(compute("mul", terms.cast(piece, torch.float32), LIMB**place), dtype=torch.float64))
    return functools.reduce(lambda *pair: _in_float64(compute("add", *pair), pair), parts)


def _truncated(x: Term, dtype: torch.dtype) -> Scalar:
    if x.rest:  # each limb of a whole number is whole
        size = _in_float64(compute("abs", x), (x,))
        whole = _in_float64(compute("floor", size), (size,))
        whole = where(compute("lt", x, 0), _in_float64(compute("neg", whole), (whole,)), whole)
    else:
        whole = x
    limbs = _limbs(whole)[: 1 + len(x.rest)]
    bounds, info = _bounds(x), torch.iinfo(dtype)
    if bounds is not None and max(info.min, -(2**30)) <= bounds.low <= bounds.high <= min(info.max, 2**30):
        total = functools.reduce(lambda *pair: node("add", pair, dtype), [node("to_int", [y], dtype) for y in limbs])
        return replace(total, low=int(bounds.low) - bool(x.rest), high=int(bounds.high) + bool(x.rest))
    if dtype not in (torch.int32, torch.int64):
        raise Unsupported(f"a cast to {dtype}")
    if dtype == torch.int32 and not x.rest:
        inside: Scalar = node("to_int", [x], dtype, info.min, info.max)
    else:
        inside = terms.cast(terms.fold("add", [_as_wide(limb) for limb in limbs]), dtype)
    below, above, neither = (terms.constant(end, dtype) for end in beyond(dtype))
    outside = where(compute("lt", x, 0), below, where(compute("gt", x, 0), above, neither))
    return where(compute("lt", compute("abs", x), -info.min), inside, outside)


def _as_wide(x: Term) -> terms.Wide:
    limbs = []
    for place in (2, 1, 0):
        limbs.append(node("to_int", [compute("mul", x, LIMB**-place)], torch.int64, -LIMB, LIMB))
        x = compute("sub", x, compute("mul", terms.cast(limbs[-1], x.dtype), LIMB**place))
    return terms.Wide(tuple(reversed(limbs)), -(2**63), 2**63 - 1)


def _bounds(x: Term) -> Any:
    """Of a float, a little wide; or None."""
    known: dict[Term, Any] = {}
    for term in terms.walk(x):
        op, args = term.op.removeprefix("rounded_"), [known[arg] for arg in term.args]
        if not term.dtype.is_floating_point:
            found = ranges.Interval(np.int32(term.low), np.int32(term.high))
            known[term] = ranges.MAYBE if term.dtype == torch.bool else found
        elif term.number is not None:
            known[term] = ranges.Interval(*precise.limbs_of(term.number, 1) * 2)
        elif op.startswith("limb") or op in ("with_slope", "narrowed"):
            known[term] = None if op in ("limb1", "limb2") else args[0]
        elif op.startswith("float64_"):
            known[term] = ranges.bound(np, op.removeprefix("float64_"), *args[::3])
        else:
            known[term] = ranges.bound(np, op, *args)
    if known[x] is None:
        return None
    slack = max(abs(float(end)) for end in known[x]) / 16
    return ranges.Interval(float(known[x].low) - slack, float(known[x].high) + slack)


def _compared(op: str, left: Any, right: Any) -> Any:
    """A device takes a denormal for 0, so where both sides are that small they are compared magnified."""
    plain, sides = compute(op, left, right), (left, right)
    if min(map(_least, sides)) >= _TINY or any(abs(side.number or 0) >= _TINY for side in sides):
        return plain
    large = [_magnified(side) for side in sides]
    are_small = compute("and", *(compute("lt", compute("abs", side), 2.0**-60) for side in large))
    return where(are_small, compute(op, *large), plain)


def _least(x: Term) -> float:
    """A size under which it is never, unless it is 0."""
    known: dict[Term, float] = {}
    for term in terms.walk(x):
        args = [known[arg] for arg in term.args if arg.dtype.is_floating_point]
        if term.number is not None:
            known[term] = abs(term.number) or math.inf
        elif term.op == "take":
            known[term] = _TINY / MAGNIFIED
        elif term.op == "mul" and args:
            known[term] = math.inf if math.inf in args else math.prod(args)
        elif term.op in ("add", "sub", "kept", *_SELECTIONS) and args:
            known[term] = min(args) / (MAGNIFIED if term.op in ("add", "sub") else 1)
        else:
            known[term] = args[0] / abs(term.args[1].number or 1) if term.op == "div" else 1.0
    return known[x]


def _magnified(x: Term) -> Any:
    """x * MAGNIFIED, with the factor brought in before anything can underflow."""
    known: dict[Term, Any] = {}
    for term in terms.walk(x):
        args: list[Any] = [known.get(arg, arg) for arg in term.args]
        if not term.dtype.is_floating_point:
            continue
        if term.number is not None:
            known[term] = terms.constant(term.number * MAGNIFIED, term.dtype)
        elif term.op == "take":
            known[term] = node("magnified", [term], term.dtype)
        elif term.op in ("mul", "div"):
            first = term.op == "div" or _least(term.args[0]) <= _least(term.args[1])
            known[term] = node(term.op, (args[0], term.args[1]) if first else (term.args[0], args[1]), term.dtype)
        elif term.op in ("add", "sub", "kept", *_SELECTIONS):
            known[term] = node(term.op, args, term.dtype)
        else:
            known[term] = compute("mul", term, MAGNIFIED)
    return known[x]
