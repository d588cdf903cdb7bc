"""Chooses a sharded sequence's exchanges by what the mask's expression proves, whatever its tensors hold."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from jax_kernels.arrays import ceil_div
from jax_kernels.compose.exchanges import Gathered, Halo, Mirrored, Own
from jax_kernels.expr import lookups
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier, widened

_TILE = 128
_MOST_TILES = 1 << 22  # bounds the host's memory
_WORTH_MIRRORING = 0.85  # the share of the busiest shard's work that may remain


def choose(mask: Expr, scope: Scope, count: int) -> tuple[Own, Own]:
    """(the queries' exchange, the keys')."""
    queries, keys = Own(count, scope.q_len // count), Own(count, scope.kv_len // count)
    if count == 1:
        return queries, keys
    halves = 1 if queries.span % 2 else 2
    tile = max(math.gcd(keys.span, _TILE), ceil_div(scope.kv_len * count * halves, _MOST_TILES))
    static = widened(mask, lambda part: part.is_static and not lookups.is_irregular(part, scope))
    reached, _ = Classifier(static, scope, queries.span // halves, tile).classify()
    reached = reached.reshape(-1, count, halves, reached.shape[3])

    key_blocks = list(_lookup_blocks(mask, scope, "kv"))
    unit = math.gcd(keys.span, math.lcm(_TILE, *filter(None, key_blocks)))
    halos = _halos(reached.any((0, 2)), keys, tile, unit)
    # A kernel reads a map of blocks only if the view keeps them whole or has no jump in it.
    halo = min((h for h in halos if not h.leading or _all_whole(h, key_blocks)), key=lambda h: h.length)
    if halo.length < scope.kv_len:
        return queries, halo
    mirrored = Mirrored(count, queries.span)
    if halves == 2 and _all_whole(mirrored, list(_lookup_blocks(mask, scope, "q"))):
        first, second = reached.sum((0, 3)).T
        if (first + second[::-1]).max() <= _WORTH_MIRRORING * (first + second).max():
            queries = mirrored
    return queries, Gathered(count, keys.span)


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
    block = 1
    if index.op == "floordiv" and index.args[1].op == "int":
        index, block = index.args[0], index.args[1].value
    return block if index.op == side and size * block == length else 0


def _lookup_blocks(mask: Expr, scope: Scope, side: str) -> Iterator[int]:
    for node in mask.walk():
        if lookups.is_lookup(node, scope):
            for index, size in zip(node.args, scope.tables[node.value].shape, strict=True):
                if side in index.reads:
                    yield block_of(index, size, side, scope.length(side))


def _all_whole(exchange: Own, blocks: list[int]) -> bool:
    return all(block and exchange.keeps_whole(block) for block in blocks)
