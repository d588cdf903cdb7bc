"""Pairs whose result is undefined, such as those that read past a table's end.

A "checked" node of a source says where its own value is undefined. That matters only where the value does: in `a & b`,
an undefined `a` is harmless wherever `b` is false.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from jax_kernels.expr.nodes import FALSE, Expr, apply, rewrite


class Fault(NamedTuple):
    pairs: Expr
    cause: Expr  # it holds at each of those pairs, and is quicker to rule out
    messages: tuple[str, ...]  # for the error, where one can be raised; with none, the rows are NaN everywhere


def unchecked(expr: Expr) -> Expr:
    """The expression as the kernels take it."""
    if not _checks(expr):
        return expr
    return rewrite(expr, lambda node: unchecked(node.args[0]) if node.op == "checked" else None)


def found_in(mask: Expr, score: Expr) -> list[Fault]:
    """One for the checks that have a message, and one for the others. A score matters only where its pair attends."""
    faults = []
    for is_raised in (True, False):
        checks = [node for node in _checks(mask) + _checks(score) if (node.value is not None) == is_raised]
        in_score = apply("and", unchecked(mask), _undefined(score, checks))
        pairs = apply("or", _undefined(mask, checks), in_score)
        if pairs != FALSE:
            messages = tuple(node.value for node in checks if is_raised)
            faults.append(Fault(pairs, _any([node.args[2] for node in checks]), messages))
    return faults


def _checks(expr: Expr) -> list[Expr]:
    return [node for node in expr.walk() if node.op == "checked"]


def _any(conditions: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, "or"), conditions, FALSE)


def _undefined(expr: Expr, checks: list[Expr]) -> Expr:
    @functools.cache
    def visit(node: Expr) -> Expr:
        if node.op == "checked":
            return apply("or", visit(node.args[0]), node.args[1] if node in checks else FALSE)
        parts = list(map(visit, node.args))
        if node.op not in ("and", "or") or parts == [FALSE, FALSE]:
            return _any(parts)
        left, right = (unchecked(arg if node.op == "and" else apply("not", arg)) for arg in node.args)
        return _any([apply("and", parts[0], apply("or", parts[1], right)), apply("and", parts[1], left)])

    return visit(expr) if checks else FALSE
