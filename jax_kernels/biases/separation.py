"""Cuts the biases out of a score's expression, and runs a backend on their tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.backends import Backend, Kernels
from jax_kernels.biases import sums
from jax_kernels.biases.kinds import BY_DISTANCE, BY_INDEX, BY_PAIR, BY_TOKEN, Bias, Kind, is_a_view
from jax_kernels.expr import distances
from jax_kernels.expr.nodes import Expr, apply, rewrite
from jax_kernels.expr.scope import Scope
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


@dataclass(frozen=True)
class WithBiases(Backend):
    """It takes any score's expression, where its kernels take only the kinds that they know."""

    kernels: Kernels

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self.kernels.forward(_Separation(problem, self.kernels.GATHERS).problem, inputs)

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        cut = _Separation(problem, self.kernels.GATHERS)
        gradients = self.kernels.backward(cut.problem, inputs, saved, cotangents)
        return gradients._replace(operands=cut.pull_back(gradients.operands)) if problem.learned else gradients


@dataclass
class _Orderly(Scope):
    """Its takes have the same gradient on every run, on a GPU too."""

    def take(self, node: Expr, *indices: Array) -> Array:
        table = self.tables[node.value]
        if not indices:
            return table
        clamped = tuple(jnp.clip(i, 0, size - 1) for i, size in zip(indices, table.shape, strict=True))
        return sums.take_in_order(jnp.asarray(table), clamped)


class _Separation:
    """`problem` has a "pair" node in place of each bias, and `learned` names the biases' tables.

    With `gathers`, a take by any index is left to the backend. Else it gets a table of pairs.
    """

    def __init__(self, whole: Problem, gathers: bool) -> None:
        self._whole = whole
        self._parts: dict[int, tuple[Kind, Expr]] = {}  # by the number of the table that is made of it
        scope = replace(whole.scope, tables=list(whole.scope.tables))
        learned: list[int] = []

        def as_bias(node: Expr) -> Expr | None:
            if (kind := _kind_of(node, whole)) is None:
                return None
            number, is_learned = len(scope.tables), _is_learned(node, whole)
            learned.extend([number] * is_learned)
            kind = BY_PAIR if kind is BY_INDEX and not gathers else kind
            self._parts[number], values = (kind, node), kind.table(node, whole.scope)
            if kind is BY_INDEX:
                scope.tables.append(values)
                return Expr("pair", node.args, Bias(kind, number, is_learned)) if is_learned else node
            if kind.side:
                return Expr("pair", (scope.file(values, kind.side),), Bias(kind, number, is_learned))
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
            scope = replace(whole.scope, tables=list(tables.values()))
            scope = _Orderly(**vars(scope)) if whole.target.platform == "cuda" else scope
            return [kind.table(node, scope) for kind, node in map(self._parts.__getitem__, cut.learned)]

        tables, transpose = jax.vjp(
            tables_of_biases, *(whole.scope.tables[n].astype(jnp.float32) for n in whole.learned)
        )
        return transpose([_summed_to(x, table.shape) for x, table in zip(gradients, tables, strict=True)])


def _kind_of(node: Expr, problem: Problem) -> Kind | None:
    """The kind of bias that this node is, if it is one."""
    if not node.is_pairwise:
        # The slope of "flat_with" is not linear, so it has no transpose. The kernel then works that node out.
        is_whole = not node.op.startswith("float64_") and all(part.op != "flat_with" for part in node.walk())
        return BY_TOKEN[node.side] if is_whole and _is_learned(node, problem) else None
    if not node.is_take:
        return None
    return BY_PAIR if is_a_view(node, problem.scope) else BY_DISTANCE if distances.goes_by_distance(node) else BY_INDEX


def bytes_of_a_query(problem: Problem) -> int:
    """In the tables of pairs that the takes by any index need."""
    takes = (node for node in problem.terms.modify.walk() if node.is_pairwise and _kind_of(node, problem) is BY_INDEX)
    return sum(4 * math.prod(problem.scope.groups(node)) * problem.scope.kv_len for node in takes)


def _is_learned(node: Expr, problem: Problem) -> bool:
    """Whether it is a float that reads a learned table, other than in an index."""
    if node.is_take:
        return node.value in problem.learned
    if not any(part.is_take and part.value in problem.learned for part in node.walk()):
        return False
    return jax.eval_shape(lambda: problem.scope.per_token(node, jnp)).dtype == np.float32


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    shared = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    return gradient.sum(shared, keepdims=True)
