"""The cost model that picks a tiling from the mask, the shapes and the chip."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_kernels.arrays import ceil_div, pad_to_multiple
from jax_kernels.backends.tpu import budget, pair_tables
from jax_kernels.backends.tpu.ladder import abreast, best_ladder
from jax_kernels.backends.tpu.tiling import CELL, RowShape, Tiling, Workload
from jax_kernels.expr.nodes import OPERATIONS, Expr, quickly
from jax_kernels.plan import typical
from jax_kernels.problem import Problem

_COUNTS = (1, 2, 4)  # of strips in a row, and of rows abreast
_MOST_ROW_CELLS = 8
_MOST_TILES = 20  # in a step
_BIAS_OPERATIONS = 3  # to lay out a bias's cell or sum its gradient; a guess, where the rates are fitted
# What compiling one cell fewer is worth: a share of the run time, plus cycles of one call.
_CODE_SHARE, _CODE_CYCLES = 2e-4, 200
_INTERPRETED_CODE_CYCLES = 1500  # the interpreter spends its time compiling


class Rates(NamedTuple):
    """Cycles of one step in bf16 at head width 128, fitted to the compiler's schedules."""

    step: float  # to fill and drain the pipeline
    tile: float
    matrix: float  # what the matrix units need for a cell
    vector: float  # what the vector unit needs for a cell
    operation: float  # and for each operation of the mask

    def cycles(self, tiles: np.ndarray, row: RowShape, work: float, operations: float) -> np.ndarray:
        cell = max(self.matrix * work, self.vector + self.operation * operations)
        return self.step + tiles * (self.tile * row.abreast + cell * row.cells)


_RATES = {  # by (width of the matrix unit, backward)
    (128, False): Rates(420, 3, 66, 48, 4),
    (128, True): Rates(290, 3, 160, 45, 4),
    (256, False): Rates(560, 3, 32, 41, 4),
    (256, True): Rates(390, 12, 76, 45, 4),
}


def choose(problem: Problem, load: Workload) -> Tiling:
    return min(candidates(problem, load), key=lambda candidate: candidate[0])[1]


def candidates(problem: Problem, load: Workload) -> Iterator[tuple[float, Tiling]]:
    """For each shape of a row that fits, its best tiling and that one's price in cycles."""
    mask, scope = problem.terms.mask, problem.scope
    stand_in = typical.typical(mask, scope)
    most = min(_MOST_ROW_CELLS, budget.most_cells(problem.target.chip, load))
    stacks = [n for n in range(1, most + 1) if load.group % n == 0] if _may_stack(problem) else [1]
    for strips in _COUNTS:
        rows = [RowShape(stack, strips, count) for stack, count in itertools.product(stacks, _COUNTS)]
        rows = [row for row in rows if row.cells <= most and row.q_multiple - CELL < scope.q_len]
        if rows:
            sample = typical.sample(*stand_in, strips * CELL, CELL)
            needs = pair_tables.needs(mask, scope, strips * CELL)
            yield from filter(None, (_best_for(row, problem, load, sample, needs) for row in rows))


def _best_for(
    row: RowShape, problem: Problem, load: Workload, sample: tuple[np.ndarray, ...], needs: pair_tables.Needs
) -> tuple[float, Tiling] | None:
    terms, scope, chip = problem.terms, problem.scope, problem.target.chip
    band_rows, chunk_tiles = budget.fit(problem, load, needs, row)
    if not chunk_tiles:
        return None
    by_chunk = (pad_to_multiple(kind, chunk_tiles).reshape(len(kind), -1, chunk_tiles) for kind in sample)
    full, count = abreast(*(kind.sum(-1).T for kind in by_chunk), row.abreast)  # type: ignore[call-arg]
    repeats = ceil_div(scope.q_len, row.q_tile) / len(sample[0]) * scope.batch * scope.heads / row.stack
    if not terms.mask.is_static:  # be ready for lists of half and twice the typical length too
        full, count = (np.concatenate([x, x, x // 2, 2 * x]) for x in (full, count))
        repeats /= 4.5

    always = _operations(terms.modify) + _operations(terms.keep) + _BIAS_OPERATIONS * len(terms.biases)
    masking = always + 1 + (2 if needs.bits else _operations(needs.mask))
    sizes = np.arange(min(_MOST_TILES, budget.most_cells(chip, load) // row.cells, chunk_tiles) + 1)
    rates = _RATES[chip.mxu_width, load.backward]
    prices = np.stack([rates.cycles(sizes, row, load.work, operations) for operations in (always, masking)])

    code_cycles = _CODE_CYCLES if problem.target.platform == "tpu" else _INTERPRETED_CODE_CYCLES

    def with_code(cycles: float, tiles: int) -> float:
        return cycles + (cycles * _CODE_SHARE + code_cycles) * tiles * row.cells

    price, ladder = best_ladder(full, count, prices * repeats, with_code)
    return price, Tiling(row, ladder, band_rows, chunk_tiles)


def _may_stack(problem: Problem) -> bool:
    """Stacked heads share their lists and their keys' features."""
    nodes = (node for expr in problem.terms.exprs for node in quickly(expr).walk())
    per_head_keys = any(not node.is_pairwise and {"h", "kv"} <= node.reads for node in nodes)
    return "h" not in problem.terms.mask.reads and not per_head_keys


def _operations(expr: Expr) -> int:
    return sum(node.is_pairwise and (node.op in OPERATIONS or node.is_take) for node in quickly(expr).walk())
