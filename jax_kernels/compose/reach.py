"""Chooses a sharded sequence's exchanges by what the mask's expression proves, whatever its tensors hold."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_kernels.arrays import ceil_div
from jax_kernels.compose.exchanges import Gathered, Halo, Own, Striped
from jax_kernels.expr import distances, lookups
from jax_kernels.expr.nodes import KV, Expr, Q, constant, rewrite
from jax_kernels.expr.scope import Scope, in_blocks
from jax_kernels.plan.classifier import Classifier, widened
from jax_kernels.problem import Problem

_TILE = 128
_MOST_TILES = 1 << 22  # bounds the host's memory
_UNEVEN = 1.15  # the busiest shard's work over the mean, from which stripes pay
_MOST_PADDING = 1.03  # that stripes may add, unless they are single tokens
SHORTEST_RING = 1024  # keys of a shard; fewer make too short a step to be worth its merge


class Nearby(NamedTuple):
    """How many keys of its own document a query may see: the first ones, and those just before and after it."""

    leading: int
    before: int
    after: int


class Plan(NamedTuple):
    """With a `ring` or `nearby`, the view has every key, and the shard's backend brings in those that it needs."""

    queries: Own
    keys: Own
    ring: Own | None = None  # how the shards hold the keys that go round
    nearby: Nearby | None = None


def choose(problem: Problem, count: int, has_every_key: bool = False) -> Plan:
    mask, scope = problem.terms.mask, problem.scope
    queries, keys = (Own(count, ceil_div(length, count)) for length in (scope.q_len, scope.kv_len))
    every, gathered = Own(1, scope.kv_len), Gathered(count, keys.span)
    if count == 1:
        return Plan(queries, every)
    if any(map(scope.reads_lists, mask.walk())):  # any token may choose any key, and all have as much work
        return Plan(queries, every if has_every_key else gathered)
    tile = max(math.gcd(keys.span, _TILE), ceil_div(scope.kv_len * count, _MOST_TILES))
    static = widened(mask, lambda part: part.is_static and not lookups.is_irregular(part, scope))
    reached = Classifier(static, scope, queries.span, tile).classify()[0].any((0, 1))
    by_distance = any(
        x.is_take and x.is_pairwise and distances.goes_by_distance(x) for x in problem.terms.modify.walk()
    )

    if not has_every_key:
        key_blocks = list(_lookup_blocks(mask, scope, "kv"))
        unit = math.gcd(keys.span, math.lcm(_TILE, *filter(None, key_blocks)))
        halos = list(_halos(reached, keys, tile, unit))
        # A kernel reads a map of blocks only if the view keeps them whole or has no jump in it. A jump would also
        # make a table by distance into one by pair.
        fitting = (h for h in halos if not h.leading or (_all_whole(h, key_blocks) and not by_distance))
        halo = min(fitting, key=lambda h: h.length)
        nearby = None if by_distance else _nearby(mask, scope, math.gcd(keys.span, _TILE), halos[0].after > 0)
        if nearby and keys.span + sum(nearby) < min(halo.length, scope.kv_len):
            return Plan(queries, every, nearby=nearby)
        if halo.length < scope.kv_len:
            return Plan(queries, halo)

    has_documents = any(x.op == "eq" and x.is_pairwise and not x.is_static for x in mask.walk())
    is_uneven = (has_documents or reached.sum(1).max() * count > _UNEVEN * reached.sum()) and not scope.grid
    is_ring = keys.span >= SHORTEST_RING and not has_every_key
    stripes = [_stripes(own, problem, side, by_distance) for own, side in ((queries, "q"), (keys, "kv"))]
    if is_ring:
        return Plan(stripes[0], every, stripes[1]) if is_uneven and all(stripes) else Plan(queries, every, keys)  # type: ignore[arg-type]
    return Plan(
        stripes[0] if is_uneven and stripes[0] and not by_distance else queries, every if has_every_key else gathered
    )


def _stripes(own: Own, problem: Problem, side: str, by_distance: bool) -> Striped | None:
    """The widest that suit, if any do. Tiles of scattered tokens would spoil a map of blocks."""
    blocks = list(_lookup_blocks(problem.terms.mask, problem.scope, side))
    widest = 1 if by_distance else math.lcm(_TILE, *filter(None, blocks))
    for stripe in (widest >> halvings for halvings in range(widest.bit_length())):
        found = Striped(own.count, own.span, stripe)
        if found.length <= own.span * (1 if by_distance else _MOST_PADDING) and _all_whole(found, blocks):
            return found
    return None


def _nearby(mask: Expr, scope: Scope, tile: int, sees_later: bool) -> Nearby | None:
    """From the part of the mask that reads only positions within documents."""
    if (documents := scope.documents) is None or documents.layout == "scattered":
        return None
    blank = dict.fromkeys(documents[:2], constant(0))
    pattern = widened(mask, lambda part: not rewrite(part, blank.get).reads and not lookups.is_irregular(part, scope))
    tile = max(tile, ceil_div(scope.kv_len, math.isqrt(_MOST_TILES)))
    pattern = rewrite(pattern, {documents.q: Q, documents.kv: KV}.get)
    reached = Classifier(pattern, scope, tile, tile).classify()[0].any((0, 1))
    reached = reached if sees_later else np.tril(reached)
    leading = int(np.argmin(reached[-1]))
    rows, columns = np.nonzero(reached[:, leading:])
    before, after = (int(x.max(initial=0)) + 1 for x in (rows - columns - leading, columns + leading - rows))
    if leading and sees_later:  # a query may see the leading keys that come after it
        after = max(after, leading)
    return Nearby(leading * tile, before * tile, after * tile * sees_later)


def _halos(reached: np.ndarray, keys: Own, tile: int, unit: int) -> Iterator[Halo]:
    """Halos that cover `reached`, bool [shards, key tiles]: a plain one, and any with leading keys."""

    def rounded(size: int) -> int:
        return int(ceil_div(max(size, 0), unit) * unit)

    def covering(leading_tiles: int) -> Halo:
        shards, tiles = np.nonzero(reached[:, leading_tiles:])
        starts = (tiles + leading_tiles) * tile
        stops = np.minimum(starts + tile, keys.count * keys.span)
        before = (shards * keys.span - starts).max(initial=0)
        after = (stops - (shards + 1) * keys.span).max(initial=0)
        return Halo(keys.count, keys.span, *map(rounded, (leading_tiles * tile, before, after)))

    yield covering(0)
    run = int(np.argmin(reached[-1]))  # the first keys, if even the last shard sees them
    if 0 < run * tile <= keys.span:
        yield covering(run)


def block_of(index: Expr, size: int, side: str, length: int) -> int:
    """n, if `index` is `side // n` and an axis of `size` holds just the `length` positions; else 0."""
    index, block = in_blocks(index)
    return block if index.op == side and size * block == length else 0


def _lookup_blocks(mask: Expr, scope: Scope, side: str) -> Iterator[int]:
    for node in mask.walk():
        if lookups.is_lookup(node, scope):
            for index, size in zip(node.args, scope.tables[node.value].shape, strict=True):
                if side in index.reads:
                    yield block_of(index, size, side, scope.length(side))


def _all_whole(exchange: Own, blocks: list[int]) -> bool:
    return all(block and exchange.keeps_whole(block) for block in blocks)
