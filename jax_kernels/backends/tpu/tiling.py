"""How a TPU kernel cuts up its work.

A *cell* is 128 keys by 128 queries, what a matrix unit takes at once. A *strip* is 128 queries of one head,
and a *tile* 128 keys. A *row* is the strips that share one list of tiles, and a *step* multiplies a row with
a few tiles of its list. The grid fetches a *band* of rows at a time, and keeps a *chunk* of tiles in VMEM.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from jax_kernels.backends.tpu.ladder import Ladder

CELL = 128


def stored_width(width: int) -> int:
    """In VMEM, where 16 rows of bfloat16 make a register."""
    return width + -width % 16


def filled_width(width: int) -> int:
    """On the lanes, or in a product that sums over it."""
    return width + -width % CELL


class RowShape(NamedTuple):
    stack: int  # heads in a row; they share a key head
    strips: int  # of each head
    abreast: int  # rows that take their steps together, each on its own list, to fill the pipeline

    @property
    def cells(self) -> int:
        """For each tile in a step."""
        return self.stack * self.strips * self.abreast

    @property
    def q_tile(self) -> int:
        return self.strips * CELL

    @property
    def q_multiple(self) -> int:
        """What the queries are padded to."""
        return self.q_tile * self.abreast


@dataclass(frozen=True)
class Tiling:
    row: RowShape
    ladder: Ladder
    band_rows: int  # a multiple of `row.abreast`
    chunk_tiles: int

    @property
    def band_strips(self) -> int:
        return self.band_rows * self.row.strips


@dataclass(frozen=True)
class Workload:
    """What a kernel is given, beside the Problem. The widths are those in VMEM."""

    backward: bool
    group: int  # query heads on one key head
    width: int
    v_width: int
    itemsize: int

    @property
    def work(self) -> float:
        """Matrix work relative to bf16 at width 128. A float32 product is six bf16 ones.

        A product that sums over the width fills the matrix unit's depth with zeros. The others stream the width.
        """
        summed = [filled_width(self.width), filled_width(self.v_width)]
        passes = (sum(summed) + 2 * self.width + self.v_width) / 5 if self.backward else (summed[0] + self.v_width) / 2
        return passes / CELL * (6 if self.itemsize == 4 else 1)
