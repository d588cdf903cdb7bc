"""Cuts the biases out of a score's expression, and works out the table of each. `problem.Bias` gives their forms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.biases import sums
from jax_kernels.expr import distances
from jax_kernels.expr.nodes import Expr, apply, bare, rewrite
from jax_kernels.expr.scope import Scope
from jax_kernels.problem import Bias, Problem

_POSITIONS = ("b", "h", "q", "kv")


@dataclass
class _Orderly(Scope):
    """Its takes have the same gradient on every run, on a GPU too."""

    def take(self, node: Expr, *indices: Array) -> Array:
        table = self.tables[node.value]
        if not indices:
            return table
        clamped = tuple(jnp.clip(i, 0, size - 1) for i, size in zip(indices, table.shape, strict=True))
        return sums.take_in_order(jnp.asarray(table), clamped)


class Separation:
    """`problem` has a "pair" node in place of each bias, and `learned` names the biases' tables.

    With `gathers`, a take of the kind "any" is left to the backend. Else it gets a table of pairs.
    """

    def __init__(self, whole: Problem, gathers: bool) -> None:
        self._whole = whole
        self._parts: dict[int, tuple[str, Expr]] = {}  # by the number of the table that is made of it
        scope = replace(whole.scope, tables=list(whole.scope.tables))
        learned: list[int] = []

        def as_bias(node: Expr) -> Expr | None:
            if (kind := kind_of(node, whole)) is None:
                return None
            number, is_learned = len(scope.tables), _is_learned(node, whole)
            learned.extend([number] * is_learned)
            if kind == "any" and gathers:
                self._parts[number] = kind, node
                scope.tables.append(scope.tables[node.value])
                return Expr("pair", node.args, Bias(kind, number, is_learned)) if is_learned else node
            kind = "pair" if kind == "any" else kind
            self._parts[number] = kind, node
            values = _values(kind, node, whole.scope)
            if kind in ("q", "kv"):
                return Expr("pair", (scope.file(values, kind),), Bias(kind, number, is_learned))
            scope.tables.append(values.astype(jnp.int32) if values.dtype == np.bool_ else values)
            read = Expr("pair", value=Bias(kind, number, is_learned))
            return apply("ne", read, 0) if values.dtype == np.bool_ else read

        terms = replace(whole.terms, modify=rewrite(whole.terms.modify, as_bias))
        self.problem = replace(whole, terms=terms, scope=scope, learned=tuple(learned))

    def pull_back(self, gradients: Sequence[Array]) -> tuple[Array, ...]:
        """From the gradients of the biases' tables to those of the whole problem's `learned`, in float32.

        A backend may give each example and head a gradient of its own, where they share a table.
        """
        whole, cut = self._whole, self.problem

        def tables_of_biases(*learned: Array) -> list[Array]:
            tables = dict(enumerate(whole.scope.tables)) | dict(zip(whole.learned, learned, strict=True))
            kind = _Orderly if whole.target.platform == "cuda" else Scope
            scope = kind(**vars(replace(whole.scope, tables=list(tables.values()))))
            return [_values(*self._parts[number], scope) for number in cut.learned]

        tables, transpose = jax.vjp(
            tables_of_biases, *(whole.scope.tables[n].astype(jnp.float32) for n in whole.learned)
        )
        return transpose([_summed_to(x, table.shape) for x, table in zip(gradients, tables, strict=True)])


def kind_of(node: Expr, problem: Problem) -> str | None:
    """The kind of bias that this node is, if it is one."""
    if not node.is_pairwise:
        # The slope of "flat_with" is not linear, so it has no transpose. The kernel then works that node out.
        is_whole = not node.op.startswith("float64_") and all(part.op != "flat_with" for part in node.walk())
        return node.side if is_whole and _is_learned(node, problem) else None
    if not node.is_take:
        return None
    return "pair" if _is_a_view(node, problem.scope) else "distance" if distances.goes_by_distance(node) else "any"


def bytes_of_a_query(problem: Problem) -> int:
    """In the tables of pairs that the takes of the kind "any" need."""
    takes = (node for node in problem.terms.modify.walk() if node.is_pairwise and kind_of(node, problem) == "any")
    return sum(4 * math.prod(problem.scope.groups(node)) * problem.scope.kv_len for node in takes)


def _is_learned(node: Expr, problem: Problem) -> bool:
    """Whether it is a float that reads a learned table, other than in an index."""
    if node.is_take:
        return node.value in problem.learned
    if not any(part.is_take and part.value in problem.learned for part in node.walk()):
        return False
    return jax.eval_shape(lambda: problem.scope.per_token(node, jnp)).dtype == np.float32


def _is_a_view(take: Expr, scope: Scope) -> bool:
    """Whether each index is a constant, or a position of its own that stays within its axis."""
    lengths = dict(zip(_POSITIONS, (scope.batch, scope.heads, scope.q_len, scope.kv_len), strict=True))
    indices = zip(map(bare, take.args), scope.tables[take.value].shape, strict=True)
    return all(index.op == "int" or lengths.pop(index.op, math.inf) <= size for index, size in indices)


def _values(kind: str, node: Expr, scope: Scope) -> Array:
    if kind in ("q", "kv"):
        return scope.per_token(scope.unpadded(node, kind), jnp)
    if kind == "any":
        return scope.tables[node.value]
    if kind == "pair":
        rows = jnp.arange(scope.q_len, dtype=jnp.int32)
        return _view(node, scope) if _is_a_view(node, scope) else scope.pairs(node, rows)
    return distances.tabulated(node, scope, jnp)


def _view(take: Expr, scope: Scope) -> Array:
    """Which is no copy of a table that is [B or 1, H or 1, q_len, kv_len] already."""
    table, indices = jnp.asarray(scope.tables[take.value]), [bare(index) for index in take.args]
    lengths = dict(zip(_POSITIONS, (*scope.groups(take), scope.q_len, scope.kv_len), strict=True))
    axes = zip(indices, table.shape, strict=True)
    table = table[tuple(min(max(i.value, 0), size - 1) if i.op == "int" else slice(lengths[i.op]) for i, size in axes)]
    order = np.argsort([_POSITIONS.index(index.op) for index in indices if index.op != "int"])
    return table.transpose(*order).reshape(*lengths.values())


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    shared = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    return gradient.sum(shared, keepdims=True)
