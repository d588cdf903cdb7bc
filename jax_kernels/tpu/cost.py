"""The cost model that picks a tiling from the mask, the shapes and the chip."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_kernels import features
from jax_kernels.classifier import Classifier
from jax_kernels.predicate import OPERATIONS, Expr
from jax_kernels.problem import Problem
from jax_kernels.scope import ceil_div, pad_to_multiple
from jax_kernels.target import MIB, Chip
from jax_kernels.tpu import pair_tables
from jax_kernels.tpu.tiling import CELL, Ladder, Tiling
from jax_kernels.tpu.typical import typical

_ROW_STRIPS = (1, 2, 4)
_MOST_STRIPS = 8  # in a row, over all its heads
_MOST_TILES = 20  # in a step
_MOST_CHUNK_TILES = 512  # planning in the graph takes time in proportion to it
_MOST_BAND_STRIPS = 32  # enough work to hide the fetch of the next head's keys
_SAMPLED_TILES = 1 << 19
# What compiling one cell fewer is worth: a share of the run time, plus cycles of one call.
_CODE_SHARE, _CODE_CYCLES = 2e-4, 200


class Rates(NamedTuple):
    """Cycles of one step in bf16 at head width 128, fitted to the compiler's schedules."""

    step: float  # filling and draining the pipeline
    tile: float
    cell: float  # what the matrix units need
    vector: float  # what the vector unit needs for a cell
    per_operation: float  # and for each operation of the mask

    def cycles(self, tiles: int, strips: int, work: float, operations: float) -> float:
        cell = max(self.cell * work, self.vector + self.per_operation * operations)
        return self.step + tiles * (self.tile + strips * cell)


_RATES = {  # (width of the matrix unit, backward)
    (128, False): Rates(330, 2, 64, 48, 4),
    (128, True): Rates(200, 10, 160, 45, 4),
    (256, False): Rates(400, 2, 32, 46, 4),
    (256, True): Rates(220, 10, 72, 45, 4),
}


@dataclass(frozen=True)
class Workload:
    """What the kernel is given, beside the Problem. Widths are padded to whole cells."""

    backward: bool
    group: int  # query heads on one key head
    width: int
    v_width: int
    itemsize: int

    @property
    def work(self) -> float:
        """Matrix work relative to bf16 at width 128. A float32 product is six bf16 ones."""
        return (self.width + self.v_width) / (2 * CELL) * (6 if self.itemsize == 4 else 1)


def choose(problem: Problem, load: Workload) -> Tiling:
    return min(candidates(problem, load), key=lambda candidate: candidate[0])[1]


def candidates(problem: Problem, load: Workload) -> Iterator[tuple[float, Tiling]]:
    """For each shape of a row, its best tiling and that one's price in cycles."""
    scope, chip = problem.scope, problem.target.chip
    rates = _RATES[chip.mxu_width, load.backward]
    stand_in = typical(problem.terms.mask, scope)
    strips = ceil_div(scope.q_len, CELL)
    stacks = [n for n in range(1, _MOST_STRIPS + 1) if load.group % n == 0] if _may_stack(problem) else [1]
    always = _operations(problem.terms.modify) + _operations(problem.terms.keep)
    is_exact = problem.terms.mask.is_static
    for row_strips in (n for n in _ROW_STRIPS if n <= strips):
        classifier = Classifier(*stand_in, row_strips * CELL, CELL)
        rows, tiles = classifier.shape[2:]
        sample = np.unique(np.linspace(0, rows - 1, min(rows, max(8, _SAMPLED_TILES // tiles))).astype(int))
        some, full = classifier.classify(sample)
        needs = pair_tables.needs(problem.terms.mask, scope, row_strips * CELL)
        masking = always + 1 + (2 if needs.bits else _operations(needs.mask))
        padding = 0 if strips % row_strips == 0 else 200 * strips * scope.batch * scope.heads  # a copy
        for stack in (
            n for n in stacks if n * row_strips <= _most_cells(chip, load) and n * row_strips <= _MOST_STRIPS
        ):
            band_rows, chunk_tiles = _fit(problem, load, needs, stack, row_strips)
            lists = [
                pad_to_multiple(kind[0, 0], chunk_tiles).reshape(-1, chunk_tiles).sum(-1)
                for kind in (full, some)
            ]
            widest = min(_MOST_TILES, _most_cells(chip, load) // (stack * row_strips), chunk_tiles)
            sizes = range(widest + 1)
            prices = [
                np.array([rates.cycles(size, stack * row_strips, load.work, operations) for size in sizes])
                for operations in (always, masking)
            ]
            repeats = rows / len(sample) * scope.batch * scope.heads / stack
            cycles, ladder = _best_ladder(
                *lists, *(price * repeats for price in prices), stack * row_strips, is_exact
            )
            yield cycles + padding, Tiling(stack, row_strips, ladder, band_rows, chunk_tiles)


def _may_stack(problem: Problem) -> bool:
    """Stacked heads share their lists and their keys' features."""
    nodes = (node for expr in problem.terms.exprs for node in expr.walk())
    per_head_keys = any(not node.is_pairwise and {"h", "kv"} <= node.reads for node in nodes)
    return "h" not in problem.terms.mask.reads and not per_head_keys


def _operations(expr: Expr) -> int:
    return sum(node.is_pairwise and (node.op in OPERATIONS or node.is_take) for node in expr.walk())


def _most_cells(chip: Chip, load: Workload) -> int:
    """In one step. Larger steps gain little, compile slowly and spill into VMEM."""
    return max(4, int((40 if chip.vmem_bytes > 16 * MIB else 16) / load.work**0.75))


def _best_ladder(
    full: np.ndarray,
    count: np.ndarray,
    unmasked_price: np.ndarray,
    masked_price: np.ndarray,
    strips: int,
    is_exact: bool,
) -> tuple[float, Ladder]:
    """The prices are those of a step of each size. `is_exact` says that the lists are the real ones."""
    if not is_exact:  # be ready for lists of about half and twice the length too
        full, count = (np.concatenate([x, x, x // 2, 2 * x]) for x in (full, count))
    (full, count), repeats = np.unique(np.stack([full, count]), axis=1, return_counts=True)
    weights = repeats / (1 if is_exact else 4.5)

    def price(ladder: Ladder) -> float:
        unmasked, masked, rest = ladder.cut(full, count, np.floor_divide)
        cycles = unmasked * unmasked_price[ladder.unmasked] + masked * masked_price[ladder.masked[0]]
        for size, too_few in ladder.tails:
            cycles = cycles + ((rest > too_few) & (rest <= size)) * masked_price[size]
        cells = strips * (ladder.unmasked + sum(ladder.masked))
        return float(cycles @ weights) * (1 + _CODE_SHARE * cells) + _CODE_CYCLES * cells

    def with_tails(ladder: Ladder) -> Ladder:
        for _ in range(3):
            sizes = (size for size in range(1, ladder.masked[0]) if size not in ladder.masked)
            longer = [
                Ladder(ladder.unmasked, tuple(sorted((*ladder.masked, n), reverse=True))) for n in sizes
            ]
            best = min([ladder, *longer], key=price)
            if best is ladder:
                break
            ladder = best
        return ladder

    widest = max(1, min(len(masked_price) - 1, int(count.max())))
    starts = [Ladder(unmasked, (size,)) for size in range(1, widest + 1) for unmasked in (0, size)]
    ladder = min(map(with_tails, starts), key=price)
    return price(ladder), ladder


def vmem_limit(chip: Chip) -> int:
    return chip.vmem_bytes if chip.vmem_bytes <= 16 * MIB else chip.vmem_bytes - 2 * MIB


def _fit(
    problem: Problem, load: Workload, needs: pair_tables.Needs, stack: int, row_strips: int
) -> tuple[int, int]:
    """(rows in a band, tiles in a chunk), as large as VMEM and SMEM allow. Every block is buffered twice."""
    scope, chip = problem.scope, problem.target.chip
    rows, tiles = ceil_div(scope.q_len, row_strips * CELL), ceil_div(scope.kv_len, CELL)
    widths = load.width + load.v_width
    vreg = 8 * CELL * 4  # the least that any block takes
    hoisted = {node for expr in problem.terms.exprs for node in expr.walk() if features.is_hoisted(node)}
    feature_bytes = 2 * vreg * ceil_div(len(hoisted) + len(needs.lookups), 8)
    tile_bytes = feature_bytes + CELL * widths * (
        4 * load.itemsize + 4 if load.backward else 2 * load.itemsize
    )
    spills = (
        _most_cells(chip, load) * CELL * CELL * 4 * (4 if load.itemsize == 2 else 8) * widths // (2 * CELL)
    )
    budget = vmem_limit(chip) - spills - chip.vmem_bytes // 32

    def fit(carried: bool) -> tuple[int, int]:
        result_width = load.width if load.backward else load.v_width
        read_widths = load.width + (2 * load.v_width if load.backward else 0)
        result_bytes = result_width * (4 + (16 if carried else 2 * load.itemsize))
        strip_bytes = feature_bytes + 6 * vreg + CELL * (2 * load.itemsize * read_widths + result_bytes)
        strips = 1 if needs.bits else min(_MOST_BAND_STRIPS, budget // 8 // strip_bytes)
        band_rows = _even_share(rows, strips // (stack * row_strips))
        band_strips = band_rows * row_strips
        in_vmem = (budget - stack * band_strips * strip_bytes) // (
            tile_bytes + needs.bits * band_strips * 2 * vreg
        )
        in_smem = chip.smem_bytes // 2 // (2 * 4 * (band_rows + band_strips * needs.words))
        return band_rows, _even_share(tiles, min(in_vmem, in_smem, _MOST_CHUNK_TILES))

    band_rows, chunk_tiles = fit(carried=False)
    return (band_rows, chunk_tiles) if chunk_tiles == tiles else fit(carried=True)


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`, or 1."""
    return int(ceil_div(total, ceil_div(total, max(1, most))))
