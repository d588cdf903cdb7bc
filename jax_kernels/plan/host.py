"""A few queries' attention, planned and weighed in NumPy. Nothing is compiled, so a cache may grow at every call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np

from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.expr import faults, ranges
from jax_kernels.expr.nodes import IN_NUMPY, KV, OPERATIONS, SCORE, Expr
from jax_kernels.expr.parse import Reader
from jax_kernels.expr.ranges import Interval
from jax_kernels.expr.scope import BlockLists, Scope
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Terms

_FEW_KEYS = 1 << 17  # up to here it is quicker to try every key than to rule tiles out first
_FEW_STRETCHES = 8
_KEYS = np.arange(_FEW_KEYS, dtype=np.int32)


class _HostScope(Scope):
    def take(self, node: Expr, *indices: Array) -> Array:
        """`np.clip` alone would take longer than this."""
        if isinstance(table := self.tables[node.value], BlockLists):
            return super().take(node, *indices)
        return table[tuple([np.minimum(np.maximum(i, 0), n - 1) for i, n in zip(indices, table.shape, strict=True)])]


class _Parsed(NamedTuple):
    mask: Expr
    modify: Expr
    faults: list[faults.Fault]
    operands: list[int]  # of each table; -1 is the call's sizes
    lists: dict[int, BlockLists]  # by the number of the table


@functools.lru_cache(256)
def _parsed(sources: tuple[str, str], softcap: float | None, heads: int, forms: tuple[Any, ...]) -> _Parsed | None:
    scope, operands = Scope(0, heads, 0, 0), [jax.ShapeDtypeStruct(*form) for form in forms]
    sizes = jax.ShapeDtypeStruct((2 + sum(x.ndim for x in operands),), np.int32)
    reader = Reader(scope, operands, sizes)
    mask, modify = reader.read(sources[0]), reader.read_score(sources[1], softcap)
    if any(node.op in OPERATIONS and node.op not in IN_NUMPY for expr in (mask, modify) for node in expr.walk()):
        return None
    lists = {n: table for n, table in enumerate(scope.tables) if isinstance(table, BlockLists)}
    tables = [lists[n].indices if n in lists else table for n, table in enumerate(scope.tables)]
    numbers = [next((n for n, x in enumerate(operands) if x is table), -1) for table in tables]
    return _Parsed(faults.unchecked(mask), faults.unchecked(modify), faults.found_in(mask, modify), numbers, lists)


class Kept(NamedTuple):
    """The keys that some query attends to: a few stretches that all share, or else their numbers."""

    keys: list[slice] | Annotated[np.ndarray, "B|1 Hkv|1 n"]
    allowed: Annotated[np.ndarray | None, "B|1 H|1 Lq|1 n"]  # None for all
    terms: Terms
    scope: Scope
    positions: dict[str, np.ndarray]

    def weigh(self, products: np.ndarray, sinks: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """From [B, H, Lq, n] to (the weights, lse, row_max, row_sum), the last two as the xla backend keeps them."""
        scale, modify, unit = self.terms.scale, self.terms.modify, softmax.unit(self.terms)
        with np.errstate(all="ignore"):
            logits = products if scale == unit else products * np.float32(scale)
            if modify != SCORE:
                logits = np.broadcast_to(self.scope.at(modify, self.positions, {SCORE: logits}, np), logits.shape)
            logits = logits if self.allowed is None else np.where(self.allowed, logits, -np.inf)
            row_max = logits.max(3, initial=softmax.LOWEST)
            row_max = row_max if sinks is None else np.maximum(row_max, sinks[:, None] / unit)
            weights = np.exp((logits - row_max[..., None]) * unit)
            row_sum = weights.sum(3)
            if sinks is not None:
                row_sum += np.exp((sinks[:, None] / unit - row_max) * unit)
            weights /= np.maximum(row_sum, 1)[..., None]  # which is 1 or more, or else there is no key
            return weights, row_max * unit + np.log(row_sum), row_max, row_sum


def kept(
    sources: tuple[str, str],
    numbers: tuple[float, float | None],
    sizes: tuple[int, ...],
    operands: Sequence[np.ndarray],
) -> Kept | None:
    """`numbers` are the scale and the softcap, and `sizes` the batch, heads, queries, keys and key heads."""
    return _kept(sources, numbers, sizes, *[(x.tobytes(), x.shape, x.dtype) for x in operands])


@functools.lru_cache(4)  # a model's layers ask the same, one after another
def _kept(sources: tuple[str, str], numbers: tuple[float, Any], sizes: tuple[int, ...], *stored: Any) -> Kept | None:
    batch, heads, q_len, kv_len, kv_heads = sizes
    forms = tuple((tuple(min(size, 2) for size in shape), dtype) for _, shape, dtype in stored)
    if (parsed := _parsed(sources, numbers[1], heads, forms)) is None:
        return None
    arrays = [np.frombuffer(data, dtype).reshape(shape) for data, shape, dtype in stored]
    arrays.append(np.array([q_len, kv_len, *(size for x in arrays for size in x.shape)], np.int32))
    scope = _HostScope(batch, heads, q_len, kv_len, [arrays[number] for number in parsed.operands])
    for number, lists in parsed.lists.items():
        scope.tables[number] = replace(lists, indices=scope.tables[number])
    at = dict(zip(("b", "h", "q"), np.indices((batch, heads, q_len, 1), np.int32, sparse=True), strict=False))

    def pairs(expr: Expr) -> tuple[np.ndarray, np.ndarray]:
        """(some keys, the expression's values for them). It is false for all others."""
        tries_all = batch * q_len * kv_len <= _FEW_KEYS and not parsed.lists
        kv = _KEYS[:kv_len] if tries_all else _candidates(expr, scope, at)
        values = np.array(scope.at(expr, at | {"kv": kv}, xp=np), ndmin=4)
        return kv, np.broadcast_to(values, (*values.shape[:3], len(kv)))

    kv, allowed = pairs(parsed.mask)
    of_any = np.flatnonzero(allowed if allowed.size == len(kv) else allowed.any((0, 1, 2)))
    if not len(of_any) or any(pairs(fault.pairs)[1].any() for fault in parsed.faults):
        return None
    kv, allowed, terms = kv[of_any], allowed[..., of_any], Terms(numbers[0], modify=parsed.modify)
    seen: Array = allowed.reshape(len(allowed), min(allowed.shape[1], kv_heads), -1, len(kv)).any(2)
    counts, breaks = seen.sum(2, keepdims=True), np.flatnonzero(kv[1:] - kv[:-1] > 1).tolist()
    if len(breaks) < _FEW_STRETCHES and 2 * counts.max() > len(kv):
        stretches = [slice(kv[a + 1], kv[b] + 1) for a, b in zip([-1, *breaks], [*breaks, -1], strict=True)]
        return Kept(stretches, None if allowed.all() else allowed, terms, scope, at | {"kv": kv})
    most = counts.max()
    order = np.argsort(~seen, kind="stable")[..., :most]
    keys = kv[np.where(np.arange(most) < counts, order, order[..., :1])]  # a hidden key may hold anything
    of_heads = [x.repeat(allowed.shape[1] // x.shape[1], 1)[:, :, None] for x in (order, keys)]
    return Kept(keys, np.take_along_axis(allowed, of_heads[0], 3), terms, scope, at | {"kv": of_heads[1]})


def _candidates(expr: Expr, scope: Scope, at: dict[str, np.ndarray]) -> np.ndarray:
    """The keys of the tiles in which it may hold."""
    firsts = np.arange(0, scope.kv_len, TILE, dtype=np.int32)
    known: dict[Expr, Interval | None] = {KV: Interval(firsts, firsts + (TILE - 1))}

    def leaf(node: Expr) -> Interval | None:
        if not node.is_take:
            return Interval(at[node.op], at[node.op])
        ends = [ranges.over(index, leaf, known) for index in node.args]
        if all(x is not None and (x.low is x.high or np.array_equal(*x)) for x in ends):
            return Interval(*[scope.take(node, *(x.low for x in ends))] * 2)  # type: ignore[union-attr]
        return ranges.MAYBE if scope.tables[node.value].dtype == np.bool_ else None

    may_hold = (ranges.over(expr, leaf, known) or ranges.MAYBE).high & np.ones((1, 1, 1, len(firsts)), bool)
    kv = (firsts[may_hold.any((0, 1, 2)), None] + np.arange(TILE, dtype=np.int32)).ravel()
    return kv[kv < scope.kv_len]  # type: ignore[no-any-return]
