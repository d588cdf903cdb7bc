"""Chooses each query's best blocks of keys, among those that the rest of its mask lets it see.

A *probe* is the vector that scores the blocks: a token's own query, or one for a block of queries. Where a probe sees
a whole block, its product with the block's mean key is the score. Only the blocks that it sees in part, as at a
document's edge, are scored key by key.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels import limits, records
from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.expr import block_maps, faults
from jax_kernels.expr.nodes import KV, TRUE, B, Expr, Q, apply, constant, rewrite
from jax_kernels.expr.parse import Reader
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.classifier import Classifier
from jax_kernels.records import Inputs
from jax_kernels.target import Target

NO_LIST, UNALIGNED = 0, -1  # in the place of the number of the list that a query follows, which counts from 1
_LARGE = 1e35  # scores are finite, so that no block which competes ties with those that do not
_product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Rule(NamedTuple):
    """The arguments of `topk_blocks`."""

    k: int
    block_size: int
    per_token: bool
    causal: bool
    pool: str
    per_group: bool


class Route(NamedTuple):
    rule: Rule
    context: str  # the source of the rest of the mask
    heads: int  # of the call
    lists: int = 1  # a block of queries has one for its first query's document, and may have one for its last's
    is_whole: bool = True  # the queries start at position 0; or else they are the call's, and a shift says where
    is_self: bool = False  # a query is padding if the key at its position is
    slots: str = "query key"


def choose(route: Route, target: Target, *arrays: Array) -> list[Array]:
    """Which list each query follows, int32 [B, queries]; then the lists, each [B, H or Hkv, rows, 1 + k or fewer].

    A row holds its own block, then the best others, best first, then -1.
    """
    inputs = records.unflatten(Inputs, route.slots + " value", [*arrays, None])
    view = _View(route, inputs)
    if route.rule.per_token:
        return [jnp.ones(view.shape, jnp.int32), view.best(inputs.query, view.pairs)]
    followed, lists = jnp.full(view.shape, NO_LIST, jnp.int32), []
    for number in range(route.lists):
        pairs, follows = view.as_seen_by(is_last=number > 0)
        lists.append(view.best(view.probes(inputs.query, follows), pairs))
        followed = jnp.where((followed == NO_LIST) & follows, number + 1, followed)
    return [jnp.where(view.start[:, None] % route.rule.block_size == 0, followed, UNALIGNED), *lists]


def _conjuncts(mask: Expr) -> Iterator[Expr]:
    if mask.op == "and":
        for arg in mask.args:
            yield from _conjuncts(arg)
    else:
        yield mask


def _all(parts: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, "and"), parts, TRUE)


class _View:
    """The keys, and which of them each of the router's queries may see."""

    def __init__(self, route: Route, inputs: Inputs) -> None:
        self._route, self._rule, self._key = route, route.rule, inputs.key
        self.shape = batch, q_len = inputs.query.shape[0], inputs.query.shape[2]
        scope = Scope(batch, route.heads, q_len, inputs.key.shape[2])
        self._size = min(route.rule.block_size, max(q_len, scope.kv_len))
        reader = Reader(scope, inputs.operands, inputs.extents)
        context = faults.unchecked(reader.read(route.context))  # the attention raises for those
        self._scope = scope = block_maps.mapped(scope, context)
        self.start: Array = np.zeros(1, np.int32)  # the first query's position, in each example
        if route.is_whole and reader.routed_query != Q:
            context = self._moved(context, -self._first(reader.routed_query), scope)
        elif not route.is_whole:
            positions = [reader.routed_query] if reader.routed_query != Q else [Q, *reader.queries]
            self.start = functools.reduce(jnp.maximum, map(self._first, dict.fromkeys(positions)))
        parts = list(_conjuncts(context))  # those of the query alone hide whole rows, whose choice does not matter
        self.pairs = _all([part for part in parts if part.is_pairwise])
        self._valid = _all([part for part in parts if "kv" in part.reads and not part.is_pairwise])

    def _first(self, position: Expr) -> Array:
        return replace(self._scope, q_len=1).per_token(position, jnp)[:, 0, 0]

    @staticmethod
    def _moved(expr: Expr, offsets: Array, scope: Scope) -> Expr:
        scope.tables.append(offsets)
        offset = Expr("take", (B if len(offsets) > 1 else constant(0),), len(scope.tables) - 1)
        return rewrite(expr, {Q: apply("add", Q, offset)}.get)

    def _is_real(self, side: str) -> Array:
        """bool [1, 1, tokens], false for those that pad the call to its bucket."""
        extent = self._scope.extents.get(side, constant(self._scope.length(side)))
        return self._scope.per_token(apply("lt", Expr(side), extent), jnp)

    def as_seen_by(self, is_last: bool) -> tuple[Expr, Array]:
        """(the pairs, with the document of each block's first or last query; which queries are of it, [B, queries]).

        A query of another document must not follow that choice, which would show it what that document holds.
        """
        scope, size = self._scope, self._size
        probe = apply("mul", apply("floordiv", Q, size), size)
        if is_last:
            end = scope.extents.get("q", constant(scope.q_len))
            probe = apply("sub", apply("min", apply("add", probe, size), end), 1)
        parts, follows = [], TRUE
        for part in _conjuncts(self.pairs):
            if part.op == "eq" and not any(arg.is_pairwise for arg in part.args):
                (own,) = (arg for arg in part.args if "q" in arg.reads)
                part = rewrite(part, {Q: probe}.get)
                follows = apply("and", follows, apply("eq", own, rewrite(own, {Q: probe}.get)))
            parts.append(part)
        return _all(parts), jnp.broadcast_to(scope.per_token(follows, jnp).all(1), self.shape)

    def probes(self, query: Array, follows: Array) -> Array:
        """[B, H, blocks, D]. A block's first query is the only one that is not in the future of another."""
        size, has_padding = self._size, self._route.is_self and self._valid != TRUE
        if self._rule.causal and not has_padding:
            return query[:, :, ::size]

        def by_block(x: Array, axis: int) -> Array:
            x = pad_to_multiple(x, size, axis)
            return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])

        counted = by_block(follows & self._is_real("q")[0], 1)
        if has_padding:
            at_queries = self._moved(rewrite(self._valid, {KV: Q}.get), jnp.asarray(self.start), self._scope)
            tokens = counted & by_block(self._scope.per_token(at_queries, jnp).all(1), 1)
            counted = jnp.where(tokens.any(-1, keepdims=True), tokens, counted)
        if self._rule.causal:
            counted &= jnp.cumsum(counted, -1) == 1
        return _mean(by_block(query, 2), counted[:, None, :, :, None], 3)

    def best(self, probes: Array, pairs: Expr) -> Array:
        """The lists, a band of probes at a time."""
        rule, key, size, scope = self._rule, self._key, self._size, self._scope
        (batch, heads, count, width), owners = probes.shape, (key if rule.per_group else probes).shape[1]
        if "h" in pairs.reads | self._valid.reads:
            heads = scope.heads
            probes, key = (jnp.repeat(x, heads // x.shape[1], 1) for x in (probes, key))
        probes = probes.reshape(batch, key.shape[1], -1, count, width)
        if rule.per_group and rule.pool == "mean":  # the same sum, before the products
            probes = probes.sum(2, jnp.float32, keepdims=True)
        valid = pad_to_multiple(
            scope.per_token(self._valid, jnp) & self._is_real("kv") if self._valid != TRUE else self._is_real("kv"),
            size,
        )
        keys = pad_to_multiple(key, size, 2).reshape(*key.shape[:2], -1, size, width)
        blocks = _Blocks(keys, valid.reshape(*valid.shape[:2], -1, size), rule.pool)

        tile = min(size, count) if rule.per_token else 1  # in probes
        row_bytes = 4 * batch * key.shape[1] * probes.shape[2] * max(blocks.scores_of_a_probe, size)
        bands = ceil_div(ceil_div(count, tile), max(1, limits.BAND_BYTES // (row_bytes * tile)))
        band = ceil_div(ceil_div(count, tile), bands) * tile
        tokens = 1 if rule.per_token else size  # of a probe

        def of_band(first: Array, probes: Array) -> Array:
            own_scope = replace(scope, q_len=band * tokens, tables=list(scope.tables))
            own_pairs = pairs if bands == 1 else self._moved(pairs, first[None] * tokens, own_scope)
            own = (self.start[:, None] + (first + np.arange(band, dtype=np.int32)) * tokens) // rule.block_size
            own, number = own[:, None, :, None], np.arange(keys.shape[2], dtype=np.int32)
            competes = number < own if rule.causal else number != own
            scores = blocks.scores(probes.astype(jnp.float32), competes, own_pairs, own_scope, tile, tokens)
            scores = scores.reshape(batch, owners, -1, *scores.shape[3:]).sum(2)
            top, best = lax.top_k(scores, min(rule.k, len(number))) if rule.k else (scores[..., :0],) * 2
            others = jnp.where(top > -jnp.inf, best.astype(jnp.int32), -1)
            return jnp.concatenate([jnp.broadcast_to(own, (*others.shape[:3], 1)), others], 3)

        probes = pad_to_multiple(probes, band, 3)
        if bands == 1:
            return of_band(np.int32(0), probes)[:, :, :count]
        split = jnp.moveaxis(probes.reshape(*probes.shape[:3], -1, band, width), 3, 0)
        lists = lax.map(lambda given: of_band(*given), (jnp.arange(len(split), dtype=jnp.int32) * band, split))
        return jnp.moveaxis(lists, 0, 2).reshape(batch, owners, -1, lists.shape[-1])[:, :, :count]


def _mean(values: Array, counted: Array, axis: int) -> Array:
    """In float32. What is not counted may hold anything."""
    total = jnp.where(counted, values, 0).sum(axis, jnp.float32)
    return total / jnp.maximum(counted.sum(axis, jnp.float32), 1)


class _Blocks:
    """`keys` is [B, Hkv, blocks, size, D], and `valid` [B or 1, Hkv or 1, blocks, size]."""

    def __init__(self, keys: Array, valid: Array, pool: str) -> None:
        self._keys, self._valid = keys, valid
        self._means = _mean(keys, valid[..., None], 3) if pool == "mean" else None
        self.scores_of_a_probe = keys.shape[2] * (1 if pool == "mean" else keys.shape[3])

    def _pooled(self, products: Array, visible: Array) -> Array:
        if self._means is not None:
            return _mean(products, visible, -1)
        return jnp.where(visible, products, -jnp.inf).max(-1)

    def scores(self, probes: Array, competes: Array, pairs: Expr, scope: Scope, tile: int, tokens: int) -> Array:
        """[B, Hkv, group, probes, blocks], and -inf for a block that does not compete.

        The probes are classified `tile` at a time. One that stands for several tokens sees what they all see.
        """
        keys, valid, size = self._keys, self._valid, self._keys.shape[3]
        if self._means is None:
            products = _product("bhgpd,bhcnd->bhgpcn", probes, keys.astype(jnp.float32))
            whole = self._pooled(products, valid[:, :, None, None])
        else:
            whole = _product("bhgpd,bhcd->bhgpc", probes, self._means)
        competes = competes & valid.any(-1)[:, :, None]
        if pairs == TRUE:
            return _ranked(whole, competes[:, :, None])

        def by_tile(x: Array) -> Array:
            return x.reshape(*x.shape[:-2], -1, tile, x.shape[-1])

        some, full = Classifier(pairs, scope, tile * tokens, size).classify()
        whole, competes, probes = by_tile(whole), by_tile(competes), by_tile(probes)
        b, h, q = jnp.indices((*scope.groups(pairs), scope.q_len, 1, 1)[:3], jnp.int32, sparse=True)
        positions = {"b": b[..., None, None], "h": h[..., None, None], "q": q.reshape(1, 1, -1, tile * tokens, 1)}

        def score_one_more(state: tuple[Array, Array]) -> tuple[Array, Array]:
            """For each tile, the first block that it sees in part."""
            scores, left = state
            number = jnp.argmax(left, -1).astype(jnp.int32)
            is_due = left & (jnp.arange(left.shape[-1], dtype=jnp.int32) == number[..., None])
            kv = number[..., None, None] * size + jnp.arange(size, dtype=jnp.int32)
            visible = scope.at(pairs, {**positions, "kv": kv}) & _gathered(valid, number)[:, :, :, None]
            visible = visible.all(3, keepdims=True) if tokens > 1 else visible
            products = _product("bhgrtd,bhrnd->bhgrtn", probes, _gathered(keys, number).astype(jnp.float32))
            found = _ranked(
                self._pooled(products, visible[:, :, None])[..., None],
                (competes & visible.any(-1, keepdims=True))[:, :, None],
            )
            return jnp.where(is_due[:, :, None, :, None], found, scores), left & ~is_due

        scores = _ranked(whole, (competes & full[:, :, :, None])[:, :, None])
        scores, _ = lax.while_loop(
            lambda state: state[1].any(), score_one_more, (scores, some & ~full & competes.any(3))
        )
        return scores.reshape(*scores.shape[:3], -1, scores.shape[-1])


def _ranked(scores: Array, competes: Array) -> Array:
    return jnp.where(competes, jnp.clip(jnp.where(scores == scores, scores, -_LARGE), -_LARGE, _LARGE), -jnp.inf)


def _gathered(blocks: Array, numbers: Array) -> Array:
    """From [B or 1, H or 1, blocks, ...], at [B or 1, H or 1, n]."""
    b, h = np.ogrid[: len(blocks), : blocks.shape[1]]
    return blocks[b[..., None], h[..., None], numbers]
