"""Inside a kernel: the walk over a band's rows and their steps, and each cell's mask.

A cell has its keys on the sublanes and its queries on the lanes. Sums over keys then need no cross-lane unit,
a query's statistics take one lane, and the backward transposes no scores.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_kernels.predicate import TRUE, Array, Expr, evaluate
from jax_kernels.softmax import Leaf
from jax_kernels.tpu import grid
from jax_kernels.tpu.launch import Launch
from jax_kernels.tpu.pair_tables import WORD
from jax_kernels.tpu.tiling import CELL

_SHAPE = (CELL, CELL)


class Step:
    """One row against `size` tiles of its list, from slot `first` on. Slots past the list's end are masked."""

    def __init__(
        self, launch: Launch, refs: SimpleNamespace, row: Array, first: Array, size: int, masked: bool
    ) -> None:
        self._launch, self._refs, self._masked = launch, refs, masked
        tiling = launch.tiling
        count = _listed(launch, refs, row, grid.COUNT)
        slots = [first + slot for slot in range(size)]
        self._live = [slot < count for slot in slots]
        if masked:
            slots = [jnp.minimum(slot, count - 1) for slot in slots]
        self.tiles = [_listed(launch, refs, row, grid.TILES + slot) for slot in slots]
        self._strips = [row * tiling.row_strips + strip for strip in range(tiling.row_strips)]
        # Where each of the row's strips is in a per-query block.
        self.strips = [(head, strip) for head in range(tiling.stack) for strip in self._strips]
        self._of_keys, self._of_queries = cache(self._key_leaf), cache(self._query_leaf)
        self._mask = cache(self._evaluate_mask)

    def leaf(self, slot: int, column: int) -> Leaf:
        """For the cell of `tiles[slot]` and `strips[column]`."""
        return partial(self._leaf, slot, *divmod(column, len(self._strips)))

    def allowed(self, slot: int, column: int) -> Array | None:
        """Its mask, or None if all its pairs attend. Stacked heads share it."""
        return self._mask(slot, column % len(self._strips)) if self._masked else None

    def _evaluate_mask(self, slot: int, strip: int) -> Array | None:
        mask, kv_len = self._launch.terms.mask, self._launch.scope.kv_len
        allowed = None if mask == TRUE else evaluate(mask, partial(self._leaf, slot, 0, strip))
        if slot == 0 and kv_len % CELL == 0 and (allowed is None or allowed.shape == _SHAPE):
            return allowed  # a step's first slot is never past the end
        exists = self._of_keys(slot, Expr("kv")) < jnp.where(self._live[slot], kv_len, 0)
        return exists if allowed is None else allowed & exists

    def _leaf(self, slot: int, head: int, strip: int, node: Expr, *args: Array) -> Array:
        """Every leaf has the cell's whole shape, since Mosaic broadcasts no booleans."""
        if node.op == "pair" and node.value:
            return self._word_bit(slot, strip, node.value, *args)
        if node.op == "pair":
            words = self._refs.bits[0, self._strips[strip], self.tiles[slot]]
            spread = jnp.concatenate(
                [jnp.broadcast_to(words[w : w + 1], (WORD, CELL)) for w in range(CELL // WORD)]
            )
            return (spread >> (lax.broadcasted_iota(jnp.int32, _SHAPE, 0) & (WORD - 1))) & 1 != 0
        side = node.value.side if node.op == "feature" else node.op
        return self._of_keys(slot, node) if side == "kv" else self._of_queries(head, strip, node)

    def _key_leaf(self, slot: int, node: Expr) -> Array:
        tile = self.tiles[slot]
        if node.op == "kv":
            first = (self._refs.chunk * self._launch.tiling.chunk_tiles + tile) * CELL
            return first + lax.broadcasted_iota(jnp.int32, _SHAPE, 0)
        words = self._refs.kv_features[0, tile, pl.ds(node.value.number, 1), :]
        return node.value.decode(jnp.broadcast_to(words, _SHAPE).T)

    def _query_leaf(self, head: int, strip: int, node: Expr) -> Array:
        if node.op == "q":
            first = (self._refs.band * self._launch.tiling.band_strips + self._strips[strip]) * CELL
            positions = first + lax.broadcasted_iota(jnp.int32, _SHAPE, 1)
            q_len = self._launch.scope.q_len  # padding repeats the last query, for which score_mod is defined
            return jnp.minimum(positions, q_len - 1) if q_len % self._launch.tiling.q_tile else positions
        ref = self._refs.q_features
        words = ref[head % ref.shape[0], self._strips[strip], pl.ds(node.value.number, 1), :]
        return node.value.decode(jnp.broadcast_to(words, _SHAPE))

    def _word_bit(self, slot: int, strip: int, numbers: range, bit: Array | None = None) -> Array:
        ref, tiling = self._refs.words, self._launch.tiling
        first = self._strips[strip] * (ref.shape[-1] // tiling.band_strips) + self.tiles[slot]
        word, *others = (jnp.full(_SHAPE, ref[0, 0, 0, 0, first + n * tiling.chunk_tiles]) for n in numbers)
        if bit is None:
            return word != 0
        for number, other in enumerate(others, 1):
            word = jnp.where(bit >= number * WORD, other, word)
        return (word >> (bit & (WORD - 1))) & 1 != 0


def _listed(launch: Launch, refs: SimpleNamespace, row: Array, entry: Any) -> Array:
    return refs.page[0, 0, 0, row * launch.stride + entry]


def for_each_step(launch: Launch, refs: SimpleNamespace, accumulate: Callable[[Step], None]) -> None:
    """Visits the band's non-empty tiles. These loops cost a few cycles a turn, where a grid step costs 300."""
    ladder = launch.tiling.ladder

    def visit_row(row: Array) -> None:
        def steps(first: Array, count: Array, size: int, masked: bool) -> Array:
            repeat(count, lambda i: accumulate(Step(launch, refs, row, first + i * size, size, masked)))
            return first + count * size

        full, count = (_listed(launch, refs, row, entry) for entry in (grid.FULL, grid.COUNT))
        unmasked, masked, rest = ladder.cut(full, count, lax.div)
        done = steps(0, unmasked, ladder.unmasked, masked=False) if ladder.unmasked else 0
        done = steps(done, masked, ladder.masked[0], masked=True)
        for size, too_few in ladder.tails:
            pl.when((rest > too_few) & (rest <= size))(
                lambda size=size: accumulate(Step(launch, refs, row, done, size, True))
            )

    repeat(launch.tiling.band_rows, visit_row)


def for_each_strip(launch: Launch, visit: Callable[[tuple[int, Array]], None]) -> None:
    """Visits the band's strips, several to a turn so that their transposes overlap."""
    stack, strips = launch.tiling.stack, launch.tiling.band_strips
    unroll = max(n for n in range(1, max(1, 8 // stack) + 1) if strips % n == 0)

    def turn(i: Array) -> None:
        for head in range(stack):
            for strip in range(unroll):
                visit((head, i * unroll + strip))

    repeat(strips // unroll, turn)


def repeat(count: Any, body: Callable[[Array], None]) -> None:
    lax.fori_loop(0, count, lambda i, _: body(i), None)
