"""How a TPU kernel cuts up its work.

A *cell* is 128 keys by 128 queries, what a matrix unit takes at once. A *strip* is 128 queries of one head,
and a *tile* 128 keys. A *row* is the strips that share one list of tiles, and a *step* multiplies a row with a
few tiles of its list. The grid fetches a *band* of rows at a time, and keeps a *chunk* of tiles in VMEM.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jax_kernels.predicate import Array

CELL = 128


@dataclass(frozen=True)
class Ladder:
    """The sizes, in tiles, that a step comes in. Each is compiled apart; any list can be cut into them."""

    unmasked: int  # for runs of full tiles; 0 if there is no such step
    masked: tuple[
        int, ...
    ]  # descending; the first repeats, and the least of the others that will do ends a row

    def cut(self, full: Array, count: Array, divide: Any) -> tuple[Array, Array, Array]:
        """(unmasked steps, steps of the widest masked size, tiles left after them, perhaps below 0)."""
        widest, tail = (*self.masked, 0)[:2]
        unmasked = divide(full, self.unmasked) if self.unmasked else 0
        rest = count - unmasked * self.unmasked
        masked = divide(rest + (widest - 1 - tail), widest)
        return unmasked, masked, rest - masked * widest

    @property
    def tails(self) -> list[tuple[int, int]]:
        """(size, the number of tiles left that is too few for it)."""
        return list(zip(self.masked[1:], (*self.masked[2:], 0), strict=False))


@dataclass(frozen=True)
class Tiling:
    stack: int  # heads in a row; they share a key head
    row_strips: int  # strips of each head in a row
    ladder: Ladder
    band_rows: int
    chunk_tiles: int

    @property
    def q_tile(self) -> int:
        return self.row_strips * CELL

    @property
    def band_strips(self) -> int:
        return self.band_rows * self.row_strips
