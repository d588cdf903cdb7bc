"""The text of a mask or a score function. Only this module writes it, or answers questions about it.

It is JSON, because text is hashable, can be an argument of an operator, and can be built under torch.compile or in a
worker process without JAX. `jax_kernels.expr.parse` reads it. Stored masks and programs hold it, so a change of its
meaning needs a migration in `_released.py`.

    true, 3, 0.5                          a constant
    "b", "h", "q", "kv", "score"          an argument; no "at" moves "own_b", "own_q" and "own_kv"
    [operation, x, ...]                   one of `jax_kernels.expr.nodes.OPERATIONS`
    ["take", table, index, ...]           an element; indices are clamped, so an axis of size 1 broadcasts
    ["size", table, axis]                 the length of an axis
    ["group", n]                          which of n equal runs of consecutive heads "h" is in
    ["from", n, x]                        x, with its operands numbered from n
    ["let", {name: x, ...}, y]            y, in which, as in each later x, a name stands for its x
    ["at", side, operand, relative, x]    x, with the positions of "q" or "kv" read from an operand of shape [], [B]
                                          or [B, tokens], and if `relative`, added to what they were
    ["at", "b", operand, false, x]        x, with "b" read from an operand of shape [B, queries], or the next one of
                                          shape [B, keys]; they agree wherever a pair attends
    ["bounded", x]                        x, but empty for a query outside the rows that x spans
    ["spans", length, x]                  x, which has so many rows
    ["mask_mod" or "score_mod", script]   a recorded function of `flex.script`; its tensors are its operands

A table is the number of an operand, or:

    ["listed", operand, block_size]       the map of the key blocks that the operand lists on its last axis
    ["bigbird", block_size, window_blocks, global_blocks, random_blocks, seed]
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax_kernels.expr import nodes
from jax_kernels.expr.nodes import Expr
from jax_kernels.limits import MAX_LENGTH
from torch_bsattn import _compat

TRUE, FALSE = "true", "false"
B, H, Q, KV, SCORE = '"b"', '"h"', '"q"', '"kv"', '"score"'
_FUNCTIONS = ("mask_mod", "score_mod")


def apply(op: str, *args: str | int) -> str:
    return f'["{op}", ' + ", ".join([f"{arg}" for arg in args]) + "]"


def take(table: str | int, *indices: str | int) -> str:
    return apply("take", table, *indices)


def size(table: str | int, axis: int) -> str:
    return apply("size", table, axis)


def spans(length: str | int, source: str) -> str:
    return apply("spans", length, source)


def numbered_from(first: int, source: str) -> str:
    return apply("from", first, source)


def at(side: str, operand: int, source: str, *, is_relative: bool) -> str:
    return apply("at", side, operand, TRUE if is_relative else FALSE, source)


def shifted(operand: int, source: str) -> str:
    return at(Q, operand, apply("bounded", source), is_relative=True)


def listed(operand: int, block_size: int) -> str:
    return apply("listed", operand, min(block_size, MAX_LENGTH))


def bigbird(*numbers: int) -> str:
    return apply("bigbird", *numbers)


def by_blocks(table: str | int, rank: int, block_size: tuple[int, int], groups: int | None = None) -> str:
    """Reads a map of blocks [..., q_blocks, kv_blocks], whose leading axes broadcast to [B, H], or to [B, groups]."""
    rows, columns = min(block_size[0], MAX_LENGTH), min(block_size[1], MAX_LENGTH)
    head = H if groups is None else apply("group", groups)
    element = take(table, *(B, head)[4 - rank :], apply("floordiv", Q, rows), apply("floordiv", KV, columns))
    return spans(apply("mul", size(table, -2), rows), element)


def function(kind: str, script: str) -> str:
    return apply(kind, script)


def written(expr: Expr, number_of: Callable[[Hashable], int]) -> str:
    """With each distinct node defined once. `number_of` gives the operand for the table of each take."""
    definitions: dict[str, Any] = {}

    @functools.cache
    def write(node: Expr) -> Any:
        if node.op in nodes.MARKS:
            return write(node.args[0])
        if not node.args:
            return node.value if node.op in nodes.CONSTANTS else node.value or node.op
        definition = [node.op, *([number_of(node.value)] if node.is_take else []), *map(write, node.args)]
        definitions[name := f"x{len(definitions)}"] = definition
        return name

    return json.dumps(["let", definitions, write(expr)])


@functools.lru_cache(256)
def _words(source: str) -> frozenset[str]:
    return frozenset(leaf for leaf in _compat.tree_leaves(json.loads(source)) if isinstance(leaf, str))


def tells_examples_apart(source: str) -> bool:
    return not _words(source).isdisjoint(("b", "at"))


def is_shifted(source: str) -> bool:
    return "bounded" in _words(source)


def depends_on_length(source: str) -> bool:
    return "bigbird" in _words(source)


def counts_key_blocks(source: str) -> bool:
    """Whether the call's number of keys decides which blocks there are."""
    return not _words(source).isdisjoint(("bigbird", "listed"))


def is_of_positions(source: str) -> bool:
    """Whether it reads no table and no score."""
    return _words(source).isdisjoint(("take", "size", "at", "score", *_FUNCTIONS))


def has_functions(source: str) -> bool:
    return not _words(source).isdisjoint(_FUNCTIONS)


class Move(NamedTuple):
    """An "at" node, with its operand numbered from the call's first."""

    side: str
    operand: int
    is_relative: bool


def without_functions(source: str, lower: Callable[[str, str, int, Sequence[Move]], str]) -> str:
    """Replaces each recorded function by `lower(kind, script, its first operand, the moves round it)`.

    That gives source which numbers operands from the call's first.
    """

    def visit(node: Any, first: int, moves: tuple[Move, ...]) -> Any:
        match node:
            case ["from", count, inner]:
                return ["from", count, visit(inner, first + count, moves)]
            case ["at", side, operand, is_relative, inner]:
                return [*node[:-1], visit(inner, first, (*moves, Move(side, first + operand, is_relative)))]
            case [kind, script] if kind in _FUNCTIONS:
                return ["from", -first, json.loads(lower(kind, json.dumps(script), first, moves))]
            case list():
                return [visit(part, first, moves) for part in node]
        return node

    return json.dumps(visit(json.loads(source), 0, ()))
