"""Keys that no query attends to. They may hold anything, as in a cache from `torch.empty`, and 0 * NaN is NaN.

No schedule lists an empty tile. For the hidden keys of the other tiles, a kernel puts zeros in place of what it reads.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from jax_kernels.expr import lookups
from jax_kernels.expr.nodes import KV, TRUE, Expr, Q
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier, widened
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem


def with_visible(problem: Problem, kv_tile: int | None) -> Problem:
    """Sets `terms.visible`, unless the tiles of `kv_tile` keys that a schedule lists are known to hold no hidden one.

    With None there is no schedule, and every key is read.
    """
    mask, scope = problem.terms.mask, problem.scope
    if problem.hides_no_key or not _may_hide(mask, scope, kv_tile):
        return problem
    if kv_tile and scope.q_len > TILE:  # else there are few enough pairs to evaluate them all at once
        mask = widened(mask, lambda part: not lookups.is_irregular(part, scope))
    visible = Classifier(scope.unpadded(mask, "q"), scope, scope.q_len, 1).classify()[0][:, :, 0]
    if mask.is_static and visible.all():
        return problem
    return replace(problem, terms=replace(problem.terms, visible=scope.file(visible, "kv")))


def holds_on_the_diagonal(mask: Expr, scope: Scope) -> bool:
    """Whether each key is seen by the query of its position, whatever the mask's tensors hold."""
    if scope.q_len < scope.kv_len:
        return mask == TRUE
    surely = widened(_on_diagonal(mask), lambda part: part.is_static, unknown=False)
    return bool(scope.per_token(surely, np).all())


def _on_diagonal(mask: Expr) -> Expr:
    """The mask where q is kv, so that a token's label equals itself."""

    @cache
    def visit(node: Expr) -> Expr:
        args = tuple(map(visit, node.args))
        if node.op == "eq" and args[0] is args[1]:
            return TRUE
        return KV if node == Q else Expr(node.op, args, node.value)

    return visit(mask)


def _may_hide(mask: Expr, scope: Scope, kv_tile: int | None) -> bool:
    """Whether it may hide a key that is read all the same."""
    if holds_on_the_diagonal(mask, scope):
        return False
    if kv_tile is None:
        return True
    if mask.op in ("and", "or"):
        return any(_may_hide(arg, scope, kv_tile) for arg in mask.args)
    if lookups.is_lookup(mask, scope):
        return not all(lookups.is_even(index, scope, kv_tile) for index in mask.args if "kv" in index.reads)
    return "kv" in mask.reads
