"""Reads an expression from the JSON text in which it crosses a PyTorch custom op.

    true, 3, 0.5                          a constant
    "b", "h", "q", "kv", "score"          an argument
    [operation, x, ...]                   one of `predicate.OPERATIONS`
    ["take", table, index, ...]           an element; indices are clamped, so an axis of size 1 broadcasts
    ["size", table, axis]                 the length of an axis
    ["from", n, x]                        x, with its operands numbered from n
    ["let", {name: x, ...}, y]            y, in which, as in each later x, a name stands for its x
    ["shift", offset, x]                  x at q + offset, which saturates at `MAX_POSITION`
    ["spans", length, x]                  x, which has `length` rows; under a shift the others are empty

A table is the number of an operand, or:

    ["listed", operand, block_size]       the layout that has the key blocks listed on the operand's last axis
    ["bigbird", block_size, window_blocks, global_blocks, random_blocks, seed]
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from jax_kernels.expr import block_maps
from jax_kernels.expr.nodes import KV, SCORE, Array, B, Expr, H, Q, apply, constant
from jax_kernels.expr.scope import Scope, ceil_div
from jax_kernels.limits import MAX_LENGTH, MAX_POSITION, MAX_SHIFT

ARGUMENTS = {"b": B, "h": H, "q": Q, "kv": KV, "score": SCORE}


@dataclass(frozen=True)
class _Place:
    """What the enclosing nodes have said."""

    arguments: Mapping[str, Expr]
    first_operand: int
    spans: list[Expr]  # the nearest shift collects these
    shifts: int = 0


class Reader:
    """Reads expressions that share `operands`, and files the tables that they use in `scope`."""

    def __init__(self, scope: Scope, operands: Sequence[Array]) -> None:
        self._scope = scope
        self._operands = operands
        self._tables: dict[str, int] = {}
        # One object for equal definitions: to compare two copies takes time exponential in their depth.
        self._defined: dict[Expr, Expr] = {}

    def read(self, source: str, arguments: Mapping[str, Expr] = ARGUMENTS) -> Expr:
        return self._read(json.loads(source), _Place(arguments, 0, []))

    def _read(self, node: Any, place: _Place, negated: bool = False) -> Expr:
        """Negations sink below shifts, so that a row outside a shifted mask stays empty under `~`."""
        match node:
            case ["not", inner]:
                return self._read(inner, place, not negated)
            case ["and" | "or" as op, left, right]:
                op = {"and": "or", "or": "and"}[op] if negated else op
                return apply(op, self._read(left, place, negated), self._read(right, place, negated))
            case ["from", first, inner]:
                return self._read(inner, replace(place, first_operand=place.first_operand + first), negated)
            case ["let", definitions, inner]:
                names = dict(place.arguments)
                for name, definition in definitions.items():
                    value = self._read(definition, replace(place, arguments=names))
                    names[name] = self._defined.setdefault(value, value)
                return self._read(inner, replace(place, arguments=names), negated)
            case ["shift", offset, inner]:
                q = apply("add", place.arguments["q"], self._read(offset, place))
                if (place.shifts + 1) * MAX_SHIFT + MAX_LENGTH > MAX_POSITION:
                    q = apply("min", apply("max", q, -MAX_POSITION), MAX_POSITION)
                shifted = _Place({**place.arguments, "q": q}, place.first_operand, [], place.shifts + 1)
                body = self._read(inner, shifted, negated)
                if not shifted.spans:
                    return body
                length = reduce(lambda a, b: apply("min", a, b), shifted.spans)
                return apply("and", apply("and", apply("ge", q, 0), apply("lt", q, length)), body)
            case ["spans", length, inner]:
                place.spans.append(self._read(length, place))
                return self._read(inner, place, negated)
        value = self._value(node, place)
        return apply("not", value) if negated else value

    def _value(self, node: Any, place: _Place) -> Expr:
        match node:
            case str():
                return place.arguments[node]
            case bool() | int() | float():
                return constant(node)
            case ["size", table, axis]:
                return constant(self._scope.tables[self._table(table, place)].shape[axis])
            case ["take", table, *indices]:
                number = self._table(table, place)
                array = self._scope.tables[number]
                if array.size == 0:
                    return constant(np.zeros((), array.dtype).item())
                axes = zip(indices, array.shape, strict=True)
                args = tuple(constant(0) if size == 1 else self._read(index, place) for index, size in axes)
                return Expr("take_constant" if isinstance(array, np.ndarray) else "take", args, number)
        return apply(node[0], *(self._read(arg, place) for arg in node[1:]))

    def _table(self, table: Any, place: _Place) -> int:
        match table:
            case int():
                table += place.first_operand
            case ["listed", operand, block_size]:
                table = ["listed", operand + place.first_operand, block_size]
        key = json.dumps(table)
        if key not in self._tables:
            self._tables[key] = len(self._scope.tables)
            self._scope.tables.append(self._build(table))
        return self._tables[key]

    def _build(self, table: Any) -> Array:
        q_len, kv_len = self._scope.q_len, self._scope.kv_len
        match table:
            case ["listed", operand, block_size]:
                return block_maps.listed(self._operands[operand], ceil_div(kv_len, block_size))
            case ["bigbird", block_size, *pattern]:
                # At least square, so that a shifted query finds the row that it had in training.
                return block_maps.bigbird(ceil_div(max(q_len, kv_len), block_size), ceil_div(kv_len, block_size), *pattern)
        return self._operands[table]
