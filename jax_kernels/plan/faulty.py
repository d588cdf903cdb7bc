"""The queries that have an undefined pair. Where the host can find one the call raises, and otherwise they get NaN."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array, changed_if
from jax_kernels.backends import Backend
from jax_kernels.expr import distances, ranges
from jax_kernels.expr.faults import Fault
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.ranges import Interval
from jax_kernels.expr.scope import Scope
from jax_kernels.plan import pairs
from jax_kernels.plan.classifier import widened
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved
from jax_kernels.target import Target

# A faulty query's `row_sum`, by whether its fault has messages. No other query's is negative.
RAISED, QUIET = -1.0, -2.0


def error(messages: Sequence[str], query: int) -> ValueError:
    return ValueError(f"at query {query}, " + " Or else ".join(dict.fromkeys(messages)))


def undecided(faults: Sequence[Fault], scope: Scope) -> tuple[Fault, ...]:
    """Those that depend on run-time values. It raises for one that surely occurs."""

    def first_query(condition: Expr, unknown: bool) -> int | None:
        return pairs.first_query(widened(condition, lambda x: x.is_static and ranges.is_exact(x), unknown), scope)

    left = [x for x in faults if first_query(x.cause, True) is not None and first_query(x.pairs, True) is not None]
    for fault in left:
        if (query := first_query(fault.pairs, False)) is not None:
            raise error(fault.messages, query)
    return tuple(left)


def queries(fault: Fault, scope: Scope, target: Target) -> Array:
    """bool [B or 1, H or 1, q_len]. No pair is looked at unless the fault's cause occurs."""
    none = jnp.zeros((*scope.groups(fault.pairs), scope.q_len), bool)
    return lax.cond(_may_hold(fault.cause, scope), lambda: pairs.counts(fault.pairs, scope, target) > 0, lambda: none)


def _may_hold(condition: Expr, scope: Scope) -> Array:
    """At any pair, in time that is linear in the tokens and the tables."""
    known: dict[Expr, Interval | None] = {}

    def bound(node: Expr) -> Interval | None:
        if node not in known:
            values = None
            if node.op.startswith("float64_"):  # its value is several arrays
                return None
            if not node.is_pairwise:
                values = scope.per_token(node, jnp)
            elif distances.goes_by_distance(node):
                values = distances.tabulated(node, scope, jnp)
            elif scope.reads_lists(node):
                return ranges.MAYBE
            elif node.is_take:
                values = jnp.asarray(scope.tables[node.value])
                values = values.astype(np.float32) if jnp.issubdtype(values.dtype, jnp.floating) else values
            found = None if values is None else Interval(values.min(), values.max())
            known[node] = found or ranges.bound(jnp, node.op, *map(bound, node.args))
        return known[node]

    return jnp.asarray((bound(condition) or ranges.MAYBE).high)


@dataclass(frozen=True)
class WithFaults(Backend):
    """A NaN in the output reaches the gradients by itself."""

    backend: Backend

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        saved = self.backend.forward(replace(problem, faults=()), inputs)
        for fault in problem.faults:
            rows = queries(fault, problem.scope, problem.target)
            saved = changed_if(rows.any(), functools.partial(_marked, RAISED if fault.messages else QUIET), saved, rows)
        return saved

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        return self.backend.backward(problem, inputs, saved, cotangents)


def _marked(mark: float, saved: Saved, rows: Array) -> Saved:
    out, row_max = jnp.where(rows[..., None], jnp.nan, saved.out), jnp.where(rows, jnp.nan, saved.row_max)
    return Saved(out, row_max, jnp.where(rows, mark, saved.row_sum))
