"""Inside a kernel: the walk over a band's rows and their steps, and each cell's mask.

A cell has its keys on the sublanes and its queries on the lanes. Sums over keys then need no cross-lane unit,
a query's statistics take one lane, and the backward transposes no scores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import starmap
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array
from jax_kernels.backends.softmax import Leaf
from jax_kernels.backends.tpu import grid
from jax_kernels.backends.tpu.launch import Launch
from jax_kernels.backends.tpu.layouts import TokensDown, filled
from jax_kernels.backends.tpu.pair_tables import WORD
from jax_kernels.backends.tpu.tiling import CELL
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr.nodes import TRUE, Expr, evaluate

_SHAPE = (CELL, CELL)
_STRIPS_AT_ONCE = 32


class Step:
    """One row against `size` tiles of its list, from slot `first` on.

    Slots past the list's end are masked. They repeat the first tile of the row `lender`, which has one, since a tile
    in no list may hold anything.
    """

    def __init__(
        self, launch: Launch, refs: SimpleNamespace, row: Array, lender: Array, first: Array, size: int, masked: bool
    ) -> None:
        self._launch, self._refs = launch, refs
        tiling = launch.tiling
        count = _listed(launch, refs, row, grid.COUNT)
        self._clear = launch.clear_slots.get(size, 0) if masked else size  # so many slots need no mask
        slots = [first + slot for slot in range(size)]
        self._live = [slot < count for slot in slots]
        places = [_place(launch, row, grid.TILES + slot) for slot in slots]
        spare = _place(launch, lender, grid.TILES)
        places[self._clear :] = [jnp.where(self._live[i], places[i], spare) for i in range(self._clear, size)]
        self.tiles = [refs.sheet[0, 0, 0, place] for place in places]
        self._strips = [row * tiling.row.strips + strip for strip in range(tiling.row.strips)]
        # Where each of the row's strips is in a per-query block.
        self.strips = [(head, strip) for head in range(tiling.row.stack) for strip in self._strips]
        self._of_keys, self._of_queries = cache(self._key_leaf), cache(self._query_leaf)
        self._mask = cache(self._evaluate_mask)

    def slots_by(self, count: int) -> list[range]:
        every = range(len(self.tiles))
        return [every[first : first + count] for first in every[::count]]

    def gather(self, slots: range, ref: Any, layout: TokensDown) -> Array:
        """These slots' tiles of a per-key block, one after another."""
        return layout.joined([ref[layout.at(self.tiles[slot])] for slot in slots])

    def _may_hide(self, slots: range) -> bool:
        return self._launch.terms.visible != TRUE and slots[-1] >= self._clear

    def visible_rows(self, slots: range, gathered: Array, layout: TokensDown) -> Array:
        """What `gather` gave, as rows, with zeros for the keys that no query attends to."""
        return (
            filled(self.visible_columns(slots, gathered, layout)).T if self._may_hide(slots) else layout.rows(gathered)
        )

    def visible_columns(self, slots: range, gathered: Array, layout: TokensDown) -> Array:
        """Likewise as columns. With the keys on the lanes, one register of flags serves a whole tile, in any dtype."""
        visible, columns = self._launch.terms.visible, layout.columns(gathered)
        if not self._may_hide(slots):
            return columns
        words = pltpu.bitcast(columns, jnp.int32)

        def leaf(node: Expr) -> Array:
            flags = jnp.concatenate([self._key_features(slot, node) for slot in slots], axis=1)
            return jnp.broadcast_to(flags, words.shape)

        return pltpu.bitcast(jnp.where(evaluate(visible, leaf), words, 0), columns.dtype)

    def leaf(self, slot: int, column: int) -> Leaf:
        """For the cell of `tiles[slot]` and `strips[column]`."""
        return partial(self._leaf, slot, *divmod(column, len(self._strips)))

    def allowed(self, slot: int, column: int) -> Array | None:
        """Its mask, or None if all its pairs attend. Stacked heads share it."""
        return self._mask(slot, column % len(self._strips)) if slot >= self._clear else None

    def _evaluate_mask(self, slot: int, strip: int) -> Array | None:
        mask, kv_len = self._launch.terms.mask, self._launch.scope.kv_len
        allowed = None if mask == TRUE else evaluate(mask, partial(self._leaf, slot, 0, strip))
        # With no ragged tile to tell keys apart, one register holds this for the whole cell.
        keys = self._of_keys(slot, Expr("kv")) if kv_len % CELL else jnp.zeros(_SHAPE, jnp.int32)
        exists = keys < jnp.where(self._live[slot], kv_len, 0)
        return exists if allowed is None else allowed & exists

    def _leaf(self, slot: int, head: int, strip: int, node: Expr, *args: Array) -> Array:
        """Every leaf has the cell's whole shape, since Mosaic broadcasts no booleans."""
        if isinstance(node.value, Bias):
            return self._launch.biases[node.value].read(self._refs, head, self._strips[strip], self.tiles[slot])
        if node.op == "pair" and node.value:
            return self._word_bit(slot, strip, node.value, *args)
        if node.op == "pair":
            words = self._refs.bits[0, self._strips[strip], self.tiles[slot]]
            spread = jnp.concatenate([jnp.broadcast_to(words[w : w + 1], (WORD, CELL)) for w in range(CELL // WORD)])
            return (spread >> (lax.broadcasted_iota(jnp.int32, _SHAPE, 0) & (WORD - 1))) & 1 != 0
        side = node.value.side if node.op == "feature" else node.op
        return self._of_keys(slot, node) if side == "kv" else self._of_queries(head, strip, node)

    def _key_leaf(self, slot: int, node: Expr) -> Array:
        if node.op == "kv":
            first = (self._refs.chunk * self._launch.tiling.chunk_tiles + self.tiles[slot]) * CELL
            return first + lax.broadcasted_iota(jnp.int32, _SHAPE, 0)
        return node.value.decode(jnp.broadcast_to(self._key_features(slot, node), _SHAPE).T)

    def _key_features(self, slot: int, node: Expr) -> Array:
        return self._refs.kv_features[0, self.tiles[slot], pl.ds(node.value.number, 1), :]

    def _query_leaf(self, head: int, strip: int, node: Expr) -> Array:
        if node.op == "q":
            first = (self._refs.band * self._launch.tiling.band_strips + self._strips[strip]) * CELL
            positions = first + lax.broadcasted_iota(jnp.int32, _SHAPE, 1)
            q_len = self._launch.scope.q_len  # padding repeats the last query, for which score_mod is defined
            return jnp.minimum(positions, q_len - 1) if q_len % self._launch.tiling.row.q_multiple else positions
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


def nth(cell: int) -> slice:
    return slice(cell * CELL, (cell + 1) * CELL)


def _place(launch: Launch, row: Array, entry: Any) -> Array:
    return row * launch.stride + entry


def _listed(launch: Launch, refs: SimpleNamespace, row: Array, entry: Any) -> Array:
    return refs.sheet[0, 0, 0, _place(launch, row, entry)]


def for_each_step(launch: Launch, refs: SimpleNamespace, accumulate: Callable[[list[Step]], None]) -> None:
    """Visits the band's non-empty tiles, with a Step for each row abreast.

    These loops cost a few cycles a turn, where a step of the grid costs 300.
    """
    ladder, abreast = launch.tiling.ladder, launch.tiling.row.abreast

    def visit_rows(group: Array) -> None:
        rows = [group * abreast + row for row in range(abreast)]
        counts = [_listed(launch, refs, row, grid.COUNT) for row in rows]
        lender = rows[0]
        for row, count in zip(rows[1:], counts[1:], strict=True):
            lender = jnp.where(count > 0, row, lender)

        def take(first: Array, size: int, masked: bool) -> None:
            accumulate([Step(launch, refs, row, lender, first, size, masked) for row in rows])

        def take_many(first: Array, count: Array, size: int, masked: bool) -> Array:
            repeat(count, lambda i: take(first + i * size, size, masked))
            return first + count * size

        full = reduce(jnp.minimum, (_listed(launch, refs, row, grid.FULL) for row in rows))
        unmasked, masked, rest = ladder.cut(full, reduce(jnp.maximum, counts), lax.div)
        done = take_many(0, unmasked, ladder.unmasked, masked=False) if ladder.unmasked else 0
        done = take_many(done, masked, ladder.masked[0], masked=True)
        for size, is_taken in ladder.tails(rest):
            pl.when(is_taken)(partial(take, done, size, masked=True))

    repeat(launch.tiling.band_rows // abreast, visit_rows)


def for_each_strip(launch: Launch, visit: Callable[[tuple[int, Array]], None]) -> None:
    """Visits the band's strips, several to a turn so that their transposes overlap."""
    stack, strips = launch.tiling.row.stack, launch.tiling.band_strips
    unroll = max(n for n in range(1, max(1, _STRIPS_AT_ONCE // stack) + 1) if strips % n == 0)

    def turn(i: Array) -> None:
        for head in range(stack):
            for strip in range(unroll):
                visit((head, i * unroll + strip))

    repeat(strips // unroll, turn)


def copy_if_split(launch: Launch, refs: SimpleNamespace, source: str, target: str) -> None:
    """Between scratch and the band's slot for its partial results, if it has one."""

    def copy(strip: tuple[int, Array]) -> None:
        getattr(refs, target)[strip] = getattr(refs, source)[strip]

    if launch.slots:
        pl.when(refs.is_split)(lambda: for_each_strip(launch, copy))


def repeat(count: Any, body: Callable[[Array], None]) -> None:
    lax.fori_loop(0, count, lambda i, _: body(i), None)


def started_early(items: Sequence[Any], start: Callable[..., Any], lookahead: int) -> Iterator[tuple[Any, Any]]:
    """Each item with `start(*item)`, which is called `lookahead` items ahead.

    The compiler keeps matrix products in program order, so the matrix units would idle during each softmax
    unless later scores were asked for before it.
    """
    started: list[Any] = []
    for i, item in enumerate(items):
        started += starmap(start, items[len(started) : i + lookahead + 1])
        yield item, started[i]
