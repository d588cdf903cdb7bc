"""What the decoding kernel's expressions read. With so few queries, even a value for each pair is small."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, pad_to_multiple
from jax_kernels.backends.tpu.tiling import CELL
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr import features, lookups
from jax_kernels.expr.nodes import CONSTANTS, Expr, apply, quickly, rewrite
from jax_kernels.expr.scope import Scope

SUBLANES = 8


class _Tables(NamedTuple):
    """`exprs` read "kv", "score" and features, whose side is the name of a field here. Floats keep their bits."""

    exprs: tuple[Expr, ...]
    rows: Annotated[Array | None, "B|1 Hkv|1 features rows 1"]
    keys: Annotated[Array | None, "B|1 1 features 1 Lkv"]
    pairs: Annotated[Array | None, "B|1 Hkv|1 features rows Lkv"]


def in_rows(x: Array, group: int) -> Array:
    """From [B or 1, H or 1, Lq, n] to [B or 1, Hkv or 1, rows, n]. A key head's rows are all its heads' queries."""
    x = jnp.broadcast_to(x, (len(x), max(x.shape[1], group), *x.shape[2:]))
    return pad_to_multiple(x.reshape(len(x), -1, group * x.shape[2], x.shape[3]), SUBLANES, 2, mode="edge")


def cut(exprs: Sequence[Expr], scope: Scope, group: int) -> _Tables:
    found: dict[str, list[Array]] = {"rows": [], "keys": [], "pairs": []}
    leaves: dict[Expr, Expr] = {}

    def hoist(node: Expr) -> Expr | None:
        if node not in leaves and (made := _table(node, scope)) is not None:
            side, values = made
            is_float = bool(jnp.issubdtype(values.dtype, jnp.floating))
            leaf = Expr("feature", value=features.Feature(side, len(found[side]), is_float))
            leaves[node] = apply("ne", leaf, 0) if values.dtype == np.bool_ else leaf
            words = lax.bitcast_convert_type(values.astype(jnp.float32 if is_float else jnp.int32), jnp.int32)
            found[side].append(words if side == "keys" else in_rows(words, group))
        return leaves.get(node)

    inner = tuple(rewrite(quickly(expr), hoist) for expr in exprs)
    return _Tables(inner, *(jnp.stack(jnp.broadcast_arrays(*x), 2) if x else None for x in found.values()))


def _table(node: Expr, scope: Scope) -> tuple[str, Array] | None:
    """(the side, the values as [B or 1, H or 1, Lq or 1, Lkv or 1]), unless the kernel works the node out."""
    if isinstance(node.value, Bias):
        bias = node.value
        return None if bias.kind.side else ("pairs", bias.kind.pairs(scope.tables[bias.table], scope.q_len))
    if node.is_pairwise:
        return ("pairs", lookups.map_row_tiles(node, scope, scope.q_len, lambda x: x)[0]) if node.is_take else None
    if "kv" not in node.reads:
        return None if node.op in CONSTANTS else ("rows", scope.per_token(node, jnp)[..., None])
    if all(part.op in features.CHEAP for part in node.walk() if "kv" in part.reads):
        return None
    values = scope.per_token(node, jnp)[:, :, None]
    return ("pairs", values.repeat(scope.q_len, 2)) if "h" in node.reads else ("keys", values)


def by_tile(table: Array, heads: int) -> Array:
    """From [B or 1, Hkv or 1, features, rows, Lkv] to [B or 1, groups of `heads` or 1, tiles, all their rows, 128]."""
    table = pad_to_multiple(table, CELL, mode="edge")
    table = table.reshape(len(table), max(table.shape[1] // heads, 1), -1, table.shape[4] // CELL, CELL)
    return table.swapaxes(2, 3)
