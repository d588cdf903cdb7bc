"""A problem whose tokens lie in another order. Its masks and scores still see each token at its own position."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.expr.nodes import TRUE, B, Expr, apply, constant, rewrite
from jax_kernels.plan import hidden
from jax_kernels.problem import Problem


class Order(NamedTuple):
    tokens: Annotated[Array, "B|1 slots"]  # int32; an unused slot repeats a token
    is_used: Annotated[Array | None, "B|1 slots"] = None


def reordered(problem: Problem, orders: Mapping[str, Order]) -> Problem:
    """By side, "q" or "kv". An unused slot's key and value must be finite. The tables keep their numbers."""
    whole = problem.scope
    lengths = {f"{side}_len": order.tokens.shape[1] for side, order in orders.items()}
    extents = {side: extent for side, extent in whole.extents.items() if side not in orders}
    scope = replace(whole, tables=list(whole.tables), extents=extents, documents=None, **lengths)

    def read(table: Array, side: str) -> Expr:
        scope.tables.append(table)
        indices = B if len(table) > 1 else constant(0), Expr(side)
        return Expr("take_constant" if isinstance(table, np.ndarray) else "take", indices, len(scope.tables) - 1)

    moves, exists = {Expr(side): read(order.tokens, side) for side, order in orders.items()}, TRUE
    for side, order in orders.items():
        exists = exists if order.is_used is None else apply("and", exists, read(order.is_used, side))
    mask, *others = (rewrite(expr, moves.get) for expr in problem.terms.exprs)
    hides_no_key = problem.hides_no_key or hidden.holds_on_the_diagonal(problem.terms.mask, whole)
    terms = problem.terms.with_exprs(apply("and", mask, exists), *others)
    return replace(problem, terms=terms, scope=scope, hides_no_key=hides_no_key)
