"""The text of a mask or a score function. Only this module writes it, or answers questions about it.

It is JSON, because text is hashable, can be an argument of an operator, and can be built under torch.compile or in a
worker process without JAX. `jax_kernels.expr.parse` reads it. Stored masks and programs hold it, so a change of its
meaning needs a migration in `_released.py`.

    true, 3, 0.5                          a constant
    "b", "h", "q", "kv", "score"          an argument; no "at" moves "own_b", "own_q" and "own_kv"
    "row"                                 "q" + "surplus": where a query finds its element in a tensor
    [operation, x, ...]                   one of `jax_kernels.expr.nodes.OPERATIONS`
    ["take", table, index, ...]           an element; indices are clamped, so an axis of size 1 broadcasts
    ["size", table, axis]                 the length of an axis
    ["group", n]                          which of n equal runs of consecutive heads "h" is in
    ["from", n, x]                        x, with its operands numbered from n
    ["let", {name: x, ...}, y]            y, in which, as in each later x, a name stands for its x
    ["at", side, operand, relative, x]    x, with the positions of "q" or "kv" read from an operand of shape [], [B]
                                          or [B, tokens], and if `relative`, added to what they were
    ["at", "surplus", operand, false, x]  x, with "surplus" read from an operand of shape [B, queries]: how many more
                                          queries than keys a query's sequence has, or 0
    ["at", "b", operand, false, x]        x, with "b" read from an operand of shape [B, queries], or the next one of
                                          shape [B, keys]; they agree wherever a pair attends
    ["documents", operand, operand, layout, x]
                                          x, inside "at" nodes that give positions within documents. The operands
                                          have the documents' starts, as `jax_kernels.expr.scope.Documents` says
    ["aligned", x]                        x, where "q" - "kv" is "own_q" - "own_kv" for every pair that attends
    ["bounded", x]                        x, but empty for a query outside the rows that x spans
    ["spans", length, x]                  x, which has so many rows
    ["checked", x, where, cause, text]    x, which is undefined `where`; `jax_kernels.expr.faults` explains the rest
    ["neighborhood", start, axis...]      that mask; an axis is [size, window, stride, dilation]
    ["routed", rule...]                   the blocks that `topk_blocks` chooses from two operands, a query and a key
    ["here"]                              true; it stands for such a node in the rest of its mask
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

import torch

from jax_kernels.expr import nodes
from jax_kernels.expr.nodes import Expr
from jax_kernels.limits import MAX_LENGTH, MAX_SHIFT
from torch_bsattn import _compat

TRUE, FALSE = "true", "false"
B, H, Q, KV, SCORE = '"b"', '"h"', '"q"', '"kv"', '"score"'
OWN_Q, SURPLUS = '"own_q"', '"surplus"'
ANY_LENGTH = 2**31 - 1
_FUNCTIONS = ("mask_mod", "score_mod")
_FAR_REACHING = MAX_SHIFT // 2  # a window this wide can tell one huge shift from another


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


def moved(source: str, *moves: tuple[str, int, bool]) -> str:
    """Read at other positions. Each move is an "at" node's side, operand and `relative`, the innermost first."""
    for side, operand, is_relative in moves:
        source = apply("at", side, operand, TRUE if is_relative else FALSE, source)
    return source


def in_documents(source: str, first: int, layout: str) -> str:
    return apply("documents", first, first + 1, f'"{layout}"', source)


def shifted(operand: int, source: str) -> str:
    return moved(apply("bounded", source), (Q, operand, True))


def checked(source: str, undefined: str, cause: str, message: str | None) -> str:
    """The message holds no character that JSON would escape."""
    return apply("checked", source, undefined, cause, "null" if message is None else f'"{message}"')


def routed(k: int, block_size: int, per_token: bool, causal: bool, pool: str, per_group: bool) -> str:
    flags = [TRUE if flag else FALSE for flag in (per_token, causal, per_group)]
    return apply("routed", k, block_size, flags[0], flags[1], f'"{pool}"', flags[2])


def listed(operand: int, block_size: int) -> str:
    return apply("listed", operand, min(block_size, MAX_LENGTH))


def bigbird(*numbers: int) -> str:
    return apply("bigbird", *numbers)


def neighborhood(start: int, axes: Sequence[Sequence[int]]) -> str:
    return apply("neighborhood", start, *["[" + ", ".join([f"{x}" for x in axis]) + "]" for axis in axes])


def by_blocks(table: str | int, rank: int, block_size: tuple[int, int], groups: int | None = None, row: str = Q) -> str:
    """Reads a map of blocks [..., q_blocks, kv_blocks], whose leading axes broadcast to [B, H], or to [B, groups]."""
    rows, columns = min(block_size[0], MAX_LENGTH), min(block_size[1], MAX_LENGTH)
    head = H if groups is None else apply("group", groups)
    element = take(table, *(B, head)[4 - rank :], apply("floordiv", row, rows), apply("floordiv", KV, columns))
    return spans(apply("mul", size(table, -2), rows), element) if row == Q else element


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


@torch.compiler.assume_constant_result
def tells_examples_apart(source: str) -> bool:
    return not _words(source).isdisjoint(("b", "at"))


@torch.compiler.assume_constant_result
def is_shifted(source: str) -> bool:
    return "bounded" in _words(source)


@torch.compiler.assume_constant_result
def depends_on_length(source: str) -> bool:
    return "bigbird" in _words(source)


@torch.compiler.assume_constant_result
def may_hold_documents(source: str) -> bool:
    return not _words(source).isdisjoint(("eq", "mask_mod"))


def has_checks(source: str) -> bool:
    return "checked" in _words(source)


@torch.compiler.assume_constant_result
def counts_key_blocks(source: str) -> bool:
    """Whether the call's number of keys decides which blocks there are."""
    return not _words(source).isdisjoint(("bigbird", "listed"))


def fixes_length(source: str) -> bool:
    """Whether the call's own number of keys must be known: it lays a pattern out, or must hold a whole grid."""
    return depends_on_length(source) or ("neighborhood" in _words(source) and "at" not in _words(source))


@torch.compiler.assume_constant_result
def grids(source: str) -> tuple[tuple[int, ...], ...]:
    """The start and the sizes of each neighbourhood."""
    found: list[tuple[int, ...]] = []
    _rewritten(
        source, lambda x, *_: found.append((x[1], *(axis[0] for axis in x[2:]))) if x[0] == "neighborhood" else None
    )
    return tuple(found)


@torch.compiler.assume_constant_result
def with_grids_at(source: str, start: int) -> str:
    return _rewritten(source, lambda node, *_: [node[0], start, *node[2:]] if node[0] == "neighborhood" else None)


def has_functions(source: str) -> bool:
    return not _words(source).isdisjoint(_FUNCTIONS)


class Move(NamedTuple):
    """An "at" node, with its operand numbered from the call's first."""

    side: str
    operand: int
    is_relative: bool


def _rewritten(source: str, change: Callable[[Any, int, tuple[Move, ...], Callable[[Any], Any]], Any]) -> str:
    """`change(node, its first operand, the moves round it, visit)` gives a list's replacement, or None to go inside."""

    def visit(node: Any, first: int, moves: tuple[Move, ...]) -> Any:
        def inside(node: Any) -> Any:
            match node:
                case ["from", count, inner]:
                    return ["from", count, visit(inner, first + count, moves)]
                case ["at", side, operand, is_relative, inner]:
                    return [*node[:-1], visit(inner, first, (*moves, Move(side, first + operand, is_relative)))]
            return [visit(part, first, moves) for part in node]

        if not isinstance(node, list):
            return node
        changed = change(node, first, moves, inside)
        return inside(node) if changed is None else changed

    return json.dumps(visit(json.loads(source), 0, ()))


def without_functions(source: str, lower: Callable[[str, str, int, Sequence[Move]], str]) -> str:
    """Replaces each recorded function by `lower(kind, script, its first operand, the moves round it)`.

    That gives source which numbers operands from the call's first.
    """

    def change(node: Any, first: int, moves: Sequence[Move], _: Any) -> Any:
        if node[0] in _FUNCTIONS:
            return ["from", -first, json.loads(lower(node[0], json.dumps(node[1]), first, moves))]
        return None

    return _rewritten(source, change)


def messages(source: str) -> list[str]:
    """Of its checks, the innermost first."""
    found: list[str] = []
    _rewritten(source, lambda node, *_: found.append(node[4]) if node[0] == "checked" and node[4] else None)
    return found[::-1]


class TableRead(NamedTuple):
    """An axis of a built-in mask's operand, read at a position that was moved."""

    operand: int
    axis: int
    side: str
    block: int  # positions in one element
    index: str  # type: ignore[assignment]
    size: str


def with_checks(
    source: str,
    of_read: Callable[[TableRead, Sequence[Move]], tuple[str, str] | None],
    of_offset: Callable[[int, int], tuple[str, str]],
) -> str:
    """Each function gives (where the value is undefined, a message). The second gets the shifts that may matter."""
    if "at" not in _words(source):
        return source
    short: list[TableRead] = []

    def wrapped(node: Any, check: tuple[str, str]) -> Any:
        return ["checked", node, *[json.loads(check[0])] * 2, check[1]]

    def change(node: Any, first: int, moves: Sequence[Move], inside: Callable[[Any], Any]) -> Any:
        match node:
            case ["take", int(operand) | ["listed", operand, _] as table, *indices]:
                result = node = ["take", table, *json.loads(json.dumps(indices).replace(Q, '"row"'))]
                for axis, index in enumerate(node[2 : len(node) - (table != operand)]):
                    word, block = index[1:] if isinstance(index, list) and index[0] == "floordiv" else (index, 1)
                    side = "q" if word == "row" else word
                    read = TableRead(
                        first + operand, axis, side, block, json.dumps(index), size(json.dumps(table), axis)
                    )
                    if any(move.side == side != "b" for move in moves) and (check := of_read(read, moves)):
                        result = wrapped(result, check)
                        short.extend([read] * (side == "q"))
                return result
            case ["spans", length, inner]:
                count, inner = len(short), inside([inner])[0]
                return ["spans", length if len(short) == count else ANY_LENGTH, inner]
            case ["at", "q", operand, True, ["bounded", inner]] if _tells_shifts_apart(inner):
                return wrapped(inside(node), of_offset(first + operand, operand))
        return None

    return _rewritten(source, change)


def _tells_shifts_apart(node: Any) -> bool:
    leaves = _compat.tree_leaves(node)
    return any(x in ("mask_mod", "bounded") or (type(x) is int and _FAR_REACHING <= x < ANY_LENGTH) for x in leaves)


@torch.compiler.assume_constant_result
def routers(source: str) -> tuple[tuple[Any, ...], ...]:
    """For each "routed" node: (its first operand, its rule, the rest of its mask, whether it is shifted, the rule's
    block size, `per_token` and `causal`). The rest is all that is and-ed with it."""
    if "routed" not in _words(source):
        return ()
    found = []

    def note(node: Any, first: int, moves: Sequence[Move], _: Any) -> None:
        if node[0] != "routed":
            return
        if not all(move.is_relative for move in moves):
            raise ValueError(
                "topk_blocks counts its blocks from the start of the row, so it cannot be part of a pattern for each "
                "document; and it with `masks.documents(ids)` instead, and it chooses within each document."
            )
        rest = json.dumps(_rest(json.loads(source), first, True)[0])
        found.append((first, json.dumps(node[1:]), rest, bool(moves), tuple(node[2:5])))

    _rewritten(source, note)
    return tuple(found)


def _rest(node: Any, operand: int, holds: bool) -> tuple[Any, bool]:
    """(the node without routers, whether it has the one with this first operand). The others may choose any block."""
    match node:
        case ["routed", *_]:
            return (["here"], True) if operand == 0 else (holds, False)
        case ["not", inner]:
            inner, has_it = _rest(inner, operand, not holds)
            return (inner if has_it else ["not", inner]), has_it
        case ["and" | "or" as op, *parts]:
            (left, in_left), (right, in_right) = (_rest(part, operand, holds) for part in parts)
            if op == "or" and (in_left or in_right):
                return left if in_left else right, True
            return [op, left, right], in_left or in_right
        case ["from" | "at" | "bounded", *_, inner]:
            inner, has_it = _rest(inner, operand - (node[1] if node[0] == "from" else 0), holds)
            return [*node[:-1], inner], has_it
    return node, False


@torch.compiler.assume_constant_result
def with_choices(source: str, choices: tuple[str, ...]) -> str:
    """With these in the place of the `routers`. They number operands from the call's first."""
    left = iter(choices)
    return _rewritten(
        source, lambda node, first, *_: ["from", -first, json.loads(next(left))] if node[0] == "routed" else None
    )
