"""A backend that walks a mask's lists of keys, where those cost less than its tiles.

Such a mask is cut in two: the pairs that attend whatever the lists hold go to the tiles, and the others to the lists.
A map of blocks that are smaller than a tile may be walked as lists too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels import limits
from jax_kernels.arrays import Array, ceil_div
from jax_kernels.backends import Backend, Kernels
from jax_kernels.backends import attention as kernels_of
from jax_kernels.compose.listed_documents import InDocuments
from jax_kernels.compose.merge import merged, summed
from jax_kernels.compose.view import View
from jax_kernels.expr import block_maps, lookups
from jax_kernels.expr.nodes import FALSE, KV, TRUE, Expr, Q, apply, rewrite
from jax_kernels.expr.scope import Scope, in_blocks
from jax_kernels.plan.classifier import Classifier
from jax_kernels.plan.planner import TILE
from jax_kernels.plan.typical import DENSITY
from jax_kernels.problem import Lists, Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved

_GATHER = 12  # what a TPU pays to gather a key with XLA, in keys that its decoding kernel reads


class _Choice(NamedTuple):
    take: Expr
    lists: Lists
    kernels: Kernels
    pair_cost: float  # in pairs of a masked tile
    cost: float  # over that of the tiles


class _Part(NamedTuple):
    backend: Backend
    view: View
    problem: Problem


@dataclass(frozen=True)
class WithLists(Backend):
    of_tiles: Backend
    kernels: Kernels  # those inside it
    around: Callable[[Kernels], Backend]  # gives kernels that walk lists all else that they need

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        def by_parts(first: _Part, *others: _Part) -> Saved:
            saved = first.backend.forward(first.problem, inputs)
            for backend, _, part in others:
                saved = merged(problem.terms, saved, backend.forward(part, inputs._replace(sinks=None)))
            return saved

        return self._run(problem, inputs, lambda whole: self.of_tiles.forward(whole, inputs), by_parts)  # type: ignore[no-any-return]

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        def by_parts(*parts: _Part) -> Gradients:
            found = [(view, backend.backward(part, inputs, saved, cotangents)) for backend, view, part in parts]
            joined = [own._replace(operands=view.joined(own.operands)) for view, own in found]
            return summed(*joined) if len(joined) > 1 else joined[0]  # type: ignore[no-any-return]

        return self._run(problem, inputs, lambda x: self.of_tiles.backward(x, inputs, saved, cotangents), by_parts)  # type: ignore[no-any-return]

    def _run(self, problem: Problem, inputs: Inputs, by_tiles: Callable[..., Any], by_parts: Callable[..., Any]) -> Any:
        mask, choice = problem.terms.mask, self._choice(problem, inputs)
        if choice is not None and not choice.lists.is_map:
            return by_parts(*self._parts(problem, choice, _rows_of_lists(choice, problem.scope)))
        problem = _mapped(problem)
        if choice is None:
            return by_tiles(problem)

        def rounded(result: Any) -> Any:
            return jax.tree.map(lambda x: x.astype(problem.result_dtype(inputs.query)) if x.ndim == 4 else x, result)

        # A map's shape does not say how full it is, nor whether its blocks fill whole tiles.
        lists, chosen = choice.lists, apply("and", choice.take, _split(mask, choice.take)[0])
        blocks = Classifier(chosen, problem.scope, lists.queries, lists.block_size).classify()[0][:, :: lists.group]
        tiles = Classifier(chosen, problem.scope, TILE, TILE).classify()[0]
        return lax.cond(
            blocks.mean() * choice.pair_cost < tiles.mean(),
            lambda: rounded(by_parts(*self._parts(problem, choice, _rows_of_map(blocks, lists, problem.scope)))),
            lambda: rounded(by_tiles(problem)),
        )

    def _parts(self, problem: Problem, choice: _Choice, blocks: Array) -> Iterator[_Part]:
        only_if_listed, always = _split(problem.terms.mask, choice.take)
        view, walk = View(problem, {}, only_if_listed, is_partial=always != FALSE), self.around(choice.kernels)
        is_in_documents = in_blocks(choice.take.args[-1])[0] != KV
        listed = replace(_mapped(view.at({})), lists=choice.lists._replace(blocks=blocks))
        yield _Part(InDocuments(walk) if is_in_documents else walk, view, listed)
        if always != FALSE:
            rest = View(problem, {}, always, is_partial=True)
            yield _Part(self, rest, rest.at({}))

    def _choice(self, problem: Problem, inputs: Inputs) -> _Choice | None:
        """None if all goes by tiles."""
        scope, xla = problem.scope, kernels_of("xla")
        choices = list(_choices(problem, inputs, self.kernels))
        best = min(choices, key=lambda choice: choice.cost, default=None)
        if best is None or best.cost < 1:
            return best
        is_tpu_decoding = problem.target.platform == "tpu" and self.kernels.decodes(problem, inputs)
        for choice in sorted(_choices(problem, inputs, xla), key=lambda choice: choice.cost):
            if choice.lists.is_map:
                continue
            if _is_too_large(choice.take, scope, reads_bits=self.kernels is not xla):
                return best if best.cost < math.inf and not best.lists.is_map else choice
            keys = scope.q_len * choice.lists.blocks.shape[2] * choice.lists.block_size
            in_tiles = min(scope.kv_len, keys * max(TILE // choice.lists.block_size, 1))
            if is_tpu_decoding and choice.lists.is_by_query and keys * _GATHER < in_tiles:
                return choice
        return None


def of_queries(mask: Expr, scope: Scope) -> list[Expr]:
    """The reads of lists that have a row for each query, and that can be walked."""
    keys = [KV, *([scope.documents.kv] if scope.documents else [])]
    return [
        node
        for node in _adding_pairs(mask)
        if scope.reads_lists(node) and in_blocks(node.args[-1])[0] in keys
        if in_blocks(node.args[-2])[1] == 1 and (scope.q_len == 1 or "q" in node.reads)
        if not any("kv" in index.reads for index in node.args[:-1])
    ]


def _adding_pairs(mask: Expr) -> list[Expr]:
    """The takes under nothing but "and" and "or"."""
    inner = {part for node in mask.walk() if node.op not in ("and", "or") for arg in node.args for part in arg.walk()}
    return [node for node in mask.walk() if node.op == "take" and node not in inner]


def _split(mask: Expr, take: Expr) -> tuple[Expr, Expr]:
    """(what else a pair needs that attends only because it is listed; the pairs that attend in any case)."""
    always, if_listed = (rewrite(mask, {take: value}.get) for value in (FALSE, TRUE))
    return apply("and", if_listed, apply("not", always)), always


def _mapped(problem: Problem) -> Problem:
    return replace(problem, scope=block_maps.mapped(problem.scope, problem.terms.mask))


def _is_too_large(take: Expr, scope: Scope, reads_bits: bool) -> bool:
    """For tiles, which read a map of the blocks, and on an accelerator a bit for each pair."""
    bits = math.prod(scope.groups(take)) * scope.q_len * scope.kv_len
    return bool(max(scope.tables[take.value].size, bits // 8 if reads_bits else 0) > limits.TABLE_BYTES)


def _choices(problem: Problem, inputs: Inputs, kernels: Kernels) -> Iterator[_Choice]:
    """Under a uniform choice. With as many queries as keys, a mask with lists is taken to be causal."""
    mask, scope = problem.terms.mask, problem.scope
    group = scope.heads // problem.address(inputs.key, inputs.pages).shape[1]

    def choice(take: Expr, lists: Lists, share: float) -> _Choice:
        """`share` is that of the listed pairs among the pairs of the tiles."""
        terms = replace(problem.terms, mask=_split(mask, take)[0])
        pair_cost = kernels.list_cost(replace(problem, terms=terms, lists=lists), inputs)
        return _Choice(take, lists, kernels, pair_cost, pair_cost * share)

    def blank(heads: int, rows: int, count: int) -> Array:
        return jax.ShapeDtypeStruct((scope.batch * scope.heads // heads, rows, count), jnp.int32)

    for take in of_queries(mask, scope):
        table, heads = scope.tables[take.value], math.gcd(scope.heads_alike(*take.args[:-1]), group)
        count, reach = table.indices.shape[-1], scope.kv_len - min(scope.q_len, scope.kv_len) / 2
        in_tiles = min(reach, min(scope.q_len, TILE) * count * max(table.block_size, TILE))
        lists = functools.partial(Lists, blank(heads, scope.q_len, count), table.block_size, heads)
        yield from (choice(take, lists(way), count * table.block_size / in_tiles) for way in (True, False))
    for take in _adding_pairs(mask):
        if len(take.args) > 1 and (lookups.is_lookup(take, scope) or scope.reads_lists(take)):
            (q, queries), (kv, keys) = map(in_blocks, take.args[-2:])
            if (q, kv) == (Q, KV) and queries > 1 and queries * keys < TILE * TILE:
                heads = math.gcd(scope.heads_alike(mask), group)
                shape = blank(heads, ceil_div(scope.q_len, queries), ceil_div(scope.kv_len, keys))
                of_tiles = 1 - (1 - DENSITY) ** (ceil_div(TILE, queries) * ceil_div(TILE, keys))
                yield choice(take, Lists(shape, keys, heads, False, queries, is_map=True), DENSITY / of_tiles)


def _rows_of_lists(choice: _Choice, scope: Scope) -> Array:
    indices, group = scope.tables[choice.take.value].indices, choice.lists.group
    shape = scope.batch, scope.heads // group, scope.q_len
    b, owner, q = jnp.indices(shape, jnp.int32, sparse=True)
    rows = zip(choice.take.args[:-1], indices.shape, strict=False)
    places = [jnp.clip(scope.at(x, {"b": b, "h": owner * group, "q": q}), 0, size - 1) for x, size in rows]
    blocks = jnp.broadcast_to(jnp.asarray(indices)[tuple(places)], (*shape, indices.shape[-1]))
    return blocks.reshape(choice.lists.blocks.shape)


def _rows_of_map(blocks: Array, lists: Lists, scope: Scope) -> Array:
    numbers = jnp.where(blocks, jnp.arange(blocks.shape[3], dtype=jnp.int32), -1)
    numbers = jnp.broadcast_to(numbers, (scope.batch, scope.heads // lists.group, *blocks.shape[2:]))
    return numbers.reshape(lists.blocks.shape)
