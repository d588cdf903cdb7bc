"""Dropout's pattern: a hash of the seed and the pair's position, so that tiles and shards do not matter."""

from __future__ import annotations

from jax_kernels.arrays import Array
from jax_kernels.expr.nodes import FALSE, KV, B, Expr, H, Q, apply, constant
from jax_kernels.expr.scope import Scope


def _fold(x: Expr, bits: int) -> Expr:
    return apply("xor", x, apply("and", apply("shr", x, bits), (1 << 32 - bits) - 1))


def _scramble(x: Expr) -> Expr:
    """Every bit of `x` reaches the result's high bits. The constants are MurmurHash3's."""
    return apply("mul", _fold(apply("mul", _fold(x, 16), 0x85EBCA6B - 2**32), 13), 0xC2B2AE35 - 2**32)


def _hash(state: Expr, *words: Expr) -> Expr:
    for word in words:
        state = _fold(_scramble(apply("add", _scramble(state), word)), 16)
    return state


def keep(probability: float, seed: Array, scope: Scope) -> Expr:
    """Whether a pair survives. Each token is hashed once, which leaves one scramble for each pair."""
    if probability == 1:
        return FALSE
    scope.tables.append(seed)
    low, high = (Expr("take", (constant(word),), len(scope.tables) - 1) for word in (0, 1))
    query, key = _hash(low, B, H, Q), _hash(high, KV)
    return apply("ge", _scramble(apply("add", query, key)), int(probability * 2**32) - 2**31)
