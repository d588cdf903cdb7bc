"""Reads an expression from the JSON text in which it crosses a PyTorch operator.

`torch_bsattn._mask.syntax` writes that text, and gives its grammar.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

import numpy as np

from jax_kernels.arrays import Array, ceil_div
from jax_kernels.expr import block_maps, distances
from jax_kernels.expr.neighborhoods import Axis, Neighborhood
from jax_kernels.expr.nodes import KV, SCORE, TRUE, B, Expr, H, Q, apply, constant, rewrite
from jax_kernels.expr.scope import BlockLists, Documents, Scope
from jax_kernels.limits import MAX_LENGTH, MAX_POSITION, MAX_SHIFT

ARGUMENTS = {"b": B, "h": H, "q": Q, "kv": KV, "score": SCORE, "own_b": B, "own_q": Q, "own_kv": KV}
ARGUMENTS["surplus"] = constant(0)


@dataclass(frozen=True)
class _Context:
    """What the enclosing nodes have said."""

    arguments: Mapping[str, Expr]
    first_operand: int
    spans: list[Expr]  # the nearest "bounded" collects these
    shifts: int = 0
    is_placed: bool = False  # its queries' positions are read from a table, and not only shifted


def _row(context: _Context) -> Expr:
    q, surplus = context.arguments["q"], context.arguments["surplus"]
    return q if surplus == ARGUMENTS["surplus"] else apply("add", q, surplus)


def _on_the_keys_side(expr: Expr, of_queries: Expr, of_keys: Expr) -> Expr:
    """A term such as `table[b, kv]` takes its example from the key, and so stays a value for each key."""

    @cache
    def needs_the_query(node: Expr) -> bool:
        return node != of_queries and (node.op == "q" or any(map(needs_the_query, node.args)))

    def moved(node: Expr) -> Expr | None:
        is_of_keys = "kv" in node.reads and not needs_the_query(node)
        return rewrite(node, {of_queries: of_keys}.get) if is_of_keys else None

    return rewrite(expr, moved)


def _by_own_distance(expr: Expr, arguments: Mapping[str, Expr]) -> Expr:
    """What depends only on the distance between the moved positions is read at the call's own, in linear memory."""

    def unmoved(node: Expr) -> Expr | None:
        own = rewrite(node, {arguments["q"]: Q, arguments["kv"]: KV}.get) if "score" not in node.reads else None
        return own if own is not None and own.is_pairwise and distances.goes_by_distance(own) else None

    return rewrite(expr, unmoved)


class Reader:
    """Reads expressions that share `operands`, and files the tables that they use in `scope`."""

    def __init__(self, scope: Scope, operands: Sequence[Array], extents: Array | None = None) -> None:
        self._scope = scope
        self._operands = operands
        self._tables: dict[str, int] = {}
        self.queries: list[Expr] = []  # each position of the query that was read, but for the placed ones
        self.routed_query = Q  # its position at the "here" node
        self._extents: list[Expr] = []  # as in `records.Inputs`
        if extents is not None:
            self._extents = [Expr("take", (constant(n),), len(scope.tables)) for n in range(len(extents))]
            scope.tables.append(extents)
            scope.extents = dict(zip(("q", "kv"), self._extents, strict=False))

    def read(self, source: str, arguments: Mapping[str, Expr] = ARGUMENTS) -> Expr:
        """It may hold "checked" nodes, which are for `faults`."""
        return self._read(json.loads(source), _Context(arguments, 0, []))

    def read_score(self, source: str, softcap: float | None) -> Expr:
        """A `score_mod`, of the capped score."""
        if softcap is None:
            return self.read(source)
        capped = apply("mul", apply("tanh", apply("mul", SCORE, 1 / softcap)), float(softcap))
        return self.read(source, {**ARGUMENTS, "score": capped})

    def _read(self, node: Any, context: _Context, negated: bool = False) -> Expr:
        """Negations sink to the leaves, so that a query outside a bounded mask stays empty under `~`."""
        match node:
            case ["not", inner]:
                return self._read(inner, context, not negated)
            case ["and" | "or" as op, left, right]:
                op = {"and": "or", "or": "and"}[op] if negated else op
                return apply(op, self._read(left, context, negated), self._read(right, context, negated))
            case ["from", first, inner]:
                return self._read(inner, replace(context, first_operand=context.first_operand + first), negated)
            case ["let", definitions, inner]:
                names = dict(context.arguments)
                for name, definition in definitions.items():
                    names[name] = self._read(definition, replace(context, arguments=names))
                return self._read(inner, replace(context, arguments=names), negated)
            case ["at", "b", operand, _, inner]:
                of_queries = self._value(["take", operand, "own_b", "own_q"], context)
                of_keys = self._value(["take", operand + 1, "own_b", "own_kv"], context)
                moved = self._read(inner, replace(context, arguments={**context.arguments, "b": of_queries}), negated)
                return _on_the_keys_side(moved, of_queries, of_keys)
            case ["at", side, operand, is_relative, inner]:
                return self._read(inner, self._moved(context, side, operand, is_relative), negated)
            case ["bounded", inner]:
                spans: list[Expr] = []
                count, body = len(self.queries), self._read(inner, replace(context, spans=spans), negated)
                if len(self.queries) == count:  # a function may read its queries through a table of tokens alone
                    self._value("q", context)
                if not spans:
                    return body
                length, q = reduce(lambda a, b: apply("min", a, b), spans), _row(context)
                return apply("and", apply("and", apply("ge", q, 0), apply("lt", q, length)), body)
            case ["spans", length, inner]:
                context.spans.append(self._read(length, context))
                return self._read(inner, context, negated)
            case ["checked", inner, undefined, cause, message]:
                conditions = self._read(undefined, context), self._read(cause, context)
                return Expr("checked", (self._read(inner, context, negated), *conditions), message)
            case ["documents", of_queries, of_keys, layout, inner]:
                q, kv = context.arguments["q"], context.arguments["kv"]
                if q.is_take and kv.is_take and kv.args[-1] == KV:  # else something else has moved the keys too
                    tables = self._table(of_queries, context), self._table(of_keys, context)
                    starts = (Expr("take", x.args, table) for x, table in zip((q, kv), tables, strict=True))
                    self._scope.documents = Documents(q, kv, next(starts), next(starts), layout)
                return self._read(inner, context, negated)
            case ["aligned", inner]:
                return _by_own_distance(self._read(inner, context, negated), context.arguments)
            case ["here"]:
                self.routed_query = context.arguments["q"]
                return TRUE
        value = self._value(node, context)
        return apply("not", value) if negated else value

    def _moved(self, context: _Context, side: str, operand: int, is_relative: bool) -> _Context:
        rank = self._operands[context.first_operand + operand].ndim
        token = {"q": "row", "kv": "kv", "surplus": "own_q"}[side]
        position = self._value(["take", operand, *("b", token)[:rank]], context)
        if is_relative:
            position = apply("add", context.arguments[side], position)
            if (context.shifts + 1) * MAX_SHIFT + MAX_LENGTH > MAX_POSITION:
                position = apply("min", apply("max", position, -MAX_POSITION), MAX_POSITION)
        elif side == "q":
            arguments = {**context.arguments, "surplus": ARGUMENTS["surplus"]}
            context = replace(context, arguments=arguments, spans=[], is_placed=True)
        return replace(context, arguments={**context.arguments, side: position}, shifts=context.shifts + is_relative)

    def _value(self, node: Any, context: _Context) -> Expr:
        match node:
            case "q" | "row":
                self.queries += [] if context.is_placed else [context.arguments["q"]]
                return _row(context) if node == "row" else context.arguments["q"]
            case str():
                return context.arguments[node]
            case bool() | int() | float():
                return constant(node)
            case ["neighborhood", start, *sides]:
                return self._neighborhood(Neighborhood(start, tuple(Axis(*side) for side in sides)), context)
            case ["group", count]:
                size = max(self._scope.heads // max(count, 1), 1)
                return context.arguments["h"] if size == 1 else apply("floordiv", context.arguments["h"], size)
            case ["size", int(operand) | ["listed", operand, _], axis] if self._extents:
                ranks = [array.ndim for array in self._operands[: context.first_operand + operand + 1]]
                return self._extents[2 + sum(ranks[:-1]) + axis % ranks[-1]]
            case ["size", table, axis]:
                return constant(self._scope.tables[self._table(table, context)].shape[axis])
            case ["take", table, *indices]:
                number = self._table(table, context)
                array = self._scope.tables[number]
                if array.size == 0:
                    return constant(np.zeros((), array.dtype).item())
                axes = zip(indices, array.shape, strict=True)
                args = tuple(constant(0) if size == 1 else self._read(index, context) for index, size in axes)
                return Expr("take_constant" if isinstance(array, np.ndarray) else "take", args, number)
        return apply(node[0], *(self._read(arg, context) for arg in node[1:]))

    def _neighborhood(self, grid: Neighborhood, context: _Context) -> Expr:
        scope, q, kv = self._scope, self._value("q", context), context.arguments["kv"]
        if (q, kv) != (Q, KV) or scope.extents:
            return grid.mask(q, kv, has_others=True)
        if scope.kv_len < grid.start + grid.size:
            raise grid.too_long(scope.kv_len)
        scope.grid = scope.grid or grid
        return grid.mask(q, kv, has_others=max(scope.q_len, scope.kv_len) > grid.size)

    def _table(self, table: Any, context: _Context) -> int:
        match table:
            case int():
                table += context.first_operand
            case ["listed", operand, block_size]:
                table = ["listed", operand + context.first_operand, block_size]
        key = json.dumps(table)
        if key not in self._tables:
            self._tables[key] = len(self._scope.tables)
            self._scope.tables.append(self._build(table))
        return self._tables[key]

    def _build(self, table: Any) -> Array:
        q_len, kv_len = self._scope.q_len, self._scope.kv_len
        match table:
            case ["listed", operand, block_size]:
                return BlockLists(self._operands[operand], block_size, ceil_div(kv_len or MAX_LENGTH, block_size))
            case ["bigbird", block_size, *pattern]:
                # At least square, so that a shifted query finds the row that it had in training.
                rows, columns = (ceil_div(length, block_size) for length in (max(q_len, kv_len), kv_len))
                return block_maps.bigbird(rows, columns, *pattern)
        return self._operands[table]
