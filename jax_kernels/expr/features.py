"""The cut between what is worked out once per token and what a kernel works out per pair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, pad_to_multiple
from jax_kernels.expr.nodes import CONSTANTS, Expr, apply, quickly, rewrite
from jax_kernels.expr.scope import Scope

# Made from a position in fewer cycles than it takes to fetch a feature.
CHEAP = {"q", "kv", "add", "sub", "lt", "le", "gt", "ge", "and", "or", "not", *CONSTANTS}


class Feature(NamedTuple):
    """The `value` of a "feature" node."""

    side: str
    number: int
    is_float: bool

    def decode(self, words: Array) -> Array:
        return lax.bitcast_convert_type(words, jnp.float32) if self.is_float else words


@dataclass(frozen=True)
class Cut:
    """Expressions over "q", "kv", "score", "feature" and pairwise takes, and the features that they read."""

    exprs: tuple[Expr, ...]
    q: Annotated[Array | None, "B|1 H|1 features Lq"]  # int32, padded; floats keep their bits
    kv: Annotated[Array | None, "B|1 H|1 features Lkv"]


def is_hoisted(node: Expr) -> bool:
    return not node.is_pairwise and any(part.op not in CHEAP for part in node.walk())


def count(expr: Expr) -> int:
    """How many features it is cut into."""
    expr = quickly(expr)
    tops = {arg for node in expr.walk() if node.is_pairwise for arg in node.args}
    return sum(map(is_hoisted, tops | {expr}))


def cut(exprs: Sequence[Expr], scope: Scope, q_multiple: int, kv_multiple: int) -> Cut:
    vectors: dict[str, list[Array]] = {"q": [], "kv": []}
    hoisted: dict[Expr, Expr] = {}

    def hoist(node: Expr) -> Expr | None:
        if not is_hoisted(node):
            return None
        if node not in hoisted:
            values = scope.per_token(node, jnp)
            is_float = values.dtype == np.float32
            leaf = Expr("feature", value=Feature(node.side, len(vectors[node.side]), is_float))
            hoisted[node] = apply("ne", leaf, 0) if values.dtype == np.bool_ else leaf
            vectors[node.side].append(
                lax.bitcast_convert_type(values, jnp.int32) if is_float else values.astype(jnp.int32)
            )
        return hoisted[node]

    def stack(side: str, multiple: int) -> Array | None:
        if not vectors[side]:
            return None
        return pad_to_multiple(jnp.stack(jnp.broadcast_arrays(*vectors[side]), axis=2), multiple, mode="edge")

    inner = tuple(rewrite(quickly(expr), hoist) for expr in exprs)
    return Cut(inner, stack("q", q_multiple), stack("kv", kv_multiple))
