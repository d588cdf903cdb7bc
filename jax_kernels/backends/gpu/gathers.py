"""A mask's pairwise table reads, as a GPU does them: one load for each pair, from the flattened table."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from jax_kernels.expr import lookups
from jax_kernels.expr.nodes import TRUE, Expr, apply, rewrite
from jax_kernels.expr.scope import Scope

_MOST_ELEMENTS = 1 << 31


def within_tiles(mask: Expr, scope: Scope, tile: Mapping[str, int]) -> Expr:
    """What is left to test in a scheduled tile. A required layout whose blocks are whole tiles is not."""
    if mask.op == "and":
        return apply("and", *(within_tiles(arg, scope, tile) for arg in mask.args))

    indices = (index for index in mask.args if index.reads & {"q", "kv"})
    is_even = (lookups.is_even(index, scope, tile[index.side]) for index in indices)
    return TRUE if lookups.is_lookup(mask, scope) and all(is_even) else mask


def flatten(mask: Expr, scope: Scope) -> Expr:
    """Gives each pairwise take one index, which is in range. Each token's share of it becomes one feature."""

    def flat_take(node: Expr) -> Expr | None:
        if not (node.is_take and node.is_pairwise):
            return None
        shape = scope.tables[node.value].shape
        if math.prod(shape) > _MOST_ELEMENTS:
            raise ValueError(
                f"this mask reads a table of shape {list(shape)} for each pair, and the pallas_gpu backend takes "
                "up to 2**31 elements in one; use larger blocks, share the mask between heads or examples, or "
                "pass fewer examples or tokens in one call."
            )
        shares: dict[str, list[Expr]] = {}
        for axis, index in enumerate(node.args):
            clamped = apply("min", apply("max", rewrite(index, flat_take), 0), shape[axis] - 1)
            stride = math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0
            shares.setdefault("pair" if index.is_pairwise else index.side, []).append(apply("mul", clamped, stride))
        return Expr(node.op, (_total([_total(share) for share in shares.values()]),), node.value)

    return rewrite(mask, flat_take)


def _total(terms: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, "add"), terms)
