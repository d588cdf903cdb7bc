"""Expressions that depend on the two positions only through `q - kv`, and so take linear time to tabulate."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope


def goes_by_distance(expr: Expr) -> bool:
    @functools.cache
    def drift(node: Expr) -> int | None:
        """By how much it grows when both positions grow by 1, if that is a constant."""
        if node.op in ("q", "kv"):
            return 1
        if None in (drifts := [drift(arg) for arg in node.args]):
            return None
        factors = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "within": (1, 0, 0)}.get(node.op)
        if node.op == "mul" and any(arg.op == "int" for arg in node.args):
            factors = tuple(arg.value if arg.op == "int" else 0 for arg in reversed(node.args))
        if factors is None:
            return None if any(drifts) else 0
        return sum(factor * (part or 0) for factor, part in zip(factors, drifts, strict=True))

    return drift(expr) == 0


def tabulated(expr: Expr, scope: Scope, xp: Any) -> Array:
    """[B or 1, H or 1, q - kv + kv_len - 1]."""
    batch, heads = scope.groups(expr)
    distance = xp.arange(1 - scope.kv_len, scope.q_len, dtype=np.int32)
    positions = {
        "b": xp.arange(batch, dtype=np.int32)[:, None, None],
        "h": xp.arange(heads, dtype=np.int32)[:, None],
        "q": xp.maximum(distance, 0),
        "kv": xp.maximum(-distance, 0),
    }
    return xp.broadcast_to(scope.at(expr, positions, xp=xp), (batch, heads, len(distance)))
