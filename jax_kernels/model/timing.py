"""From counts to seconds."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jax_kernels.model import work
from jax_kernels.model.demand import Demand
from jax_kernels.model.program import Replayed
from jax_kernels.model.rates import CORES, LATENCY_S, LOOKUP_CYCLES, PASS_CYCLES, PIECE_BYTES, RATES, FittedRates
from jax_kernels.model.work import Work
from jax_kernels.target import Chip

UNITS = ("matrix unit", "vector unit", "exp unit", "cross-lane unit", "loads and stores", "scalar unit", "HBM")


class Times(NamedTuple):
    """Seconds."""

    kernels: np.ndarray  # [launches]
    busy: np.ndarray  # [units, launches], on the mean core
    fusions: np.ndarray  # of all the runs of each

    @property
    def total(self) -> float:
        return float(self.kernels.sum() + self.fusions.sum())


def _table(rows: list[Work]) -> Work:
    return Work(*np.array(rows, float).reshape(-1, len(Work._fields)).T)


class Counts:
    """A replay as arrays, which any rates can price."""

    def __init__(self, replayed: Replayed, chip: Chip) -> None:
        self._chip, self._core = chip, CORES[chip.name]
        code: list[Work] = []
        firsts: dict[int, int] = {}  # the launches of one kernel share its code
        runs: list[tuple[int, ...]] = []  # (stage, code, count)
        stages: list[tuple[Any, ...]] = []  # (launch, core, count, *traffic)
        for launch, kernel in enumerate(replayed.kernels):
            if id(kernel.code) not in firsts:
                firsts[id(kernel.code)] = len(code)
                code += [work.of_code(stretch.items(), chip) for stretch in kernel.code]
            for core, found in enumerate(kernel.cores):
                for stage, count in found.items():
                    runs += [(len(stages), firsts[id(kernel.code)] + number, times) for number, times in stage.runs]
                    stages.append((launch, core, count, *stage[1:]))
        self._code, self._runs = _table(code), np.array(runs, np.int64).reshape(-1, 3).T
        self._launch, self._on_core, self._count, *self._traffic = np.array(stages, np.int64).reshape(-1, 8).T
        self._cores = np.array([len(kernel.cores) for kernel in replayed.kernels])
        self.steps = np.array([kernel.steps for kernel in replayed.kernels])
        fused = ([(work.packed(x), n) for x, n in fusion.code.items()] for fusion, _ in replayed.fusions)
        self._fused = _table([work.of_code(code, chip) for code in fused])
        self.fused_bytes = np.array([fusion.moved * times for fusion, times in replayed.fusions])
        self._is_copy = np.array([fusion.name == "copy" for fusion, _ in replayed.fusions], bool)
        self._fused_runs = np.array([times for _, times in replayed.fusions])

    def _by_stage(self, of_code: np.ndarray) -> np.ndarray:
        stage, code, times = self._runs
        return np.bincount(stage, of_code[code] * times, len(self._count))

    def _by_launch(self, of_stage: np.ndarray) -> np.ndarray:
        return np.bincount(self._launch, of_stage * self._count, len(self.steps))

    @property
    def work(self) -> Work:
        """Of each launch."""
        return Work(*(self._by_launch(self._by_stage(np.asarray(unit))) for unit in self._code))

    @property
    def fused_flops(self) -> float:
        """Of the products outside the kernels."""
        return float(np.sum(self._fused.flops * self._fused_runs))

    @property
    def kernel_bytes(self) -> np.ndarray:
        """Of each launch."""
        return self._by_launch(self._traffic[0] + self._traffic[2])

    def _unit_cycles(self, code: Work, rates: FittedRates) -> np.ndarray:
        """In the order of `UNITS`. A cycle has room for three loads or stores, and for two scalar operations."""
        matrix = np.maximum(code.passes, code.weights) * PASS_CYCLES
        scalar = code.scalar / 2 + code.copies * rates.copy + code.lookups * LOOKUP_CYCLES
        return np.array(
            [matrix, code.vector / self._core.vector_slots, code.special, code.shuffles, code.memory / 3, scalar]
        )

    def times(self, rates: FittedRates | None = None, cycles: np.ndarray | None = None) -> Times:
        """The units work side by side, so a stretch of code takes as long as the busiest, plus what cannot overlap.

        `cycles` are those of each stretch, for a caller that has them from the compiler.
        """
        rates, code, clock = rates or RATES[self._chip.name], self._code, self._core.clock_hz
        units = self._unit_cycles(code, rates)
        delays = (rates.restart + rates.select * code.selects / np.maximum(code.products, 1)) * (code.products > 0)
        if cycles is None:
            cycles = units.max(0, initial=0) + rates.exposed * np.minimum(units[0], units[1]) + delays

        moved, pieces, idle_moved, idle_pieces, idle_waits = self._traffic
        bandwidth = self._core.hbm_bytes_per_s * rates.copy_share
        copying = (moved + pieces * PIECE_BYTES) / bandwidth + LATENCY_S * (moved > 0)
        waiting = (idle_moved + idle_pieces * PIECE_BYTES) / bandwidth + LATENCY_S * idle_waits
        stages = np.maximum(self._by_stage(cycles) / clock, copying) + waiting
        of_cores = [self._by_launch(stages * (self._on_core == core)) for core in range(self._chip.cores)]
        kernels = np.max(of_cores, 0) + self.steps / self._cores * rates.restart / clock
        busy = [*(self._by_stage(unit) / clock for unit in units), copying + waiting]

        computing = self._unit_cycles(self._fused, rates).max(0) * self._fused_runs / clock
        moving = self.fused_bytes / np.where(self._is_copy, bandwidth, self._core.hbm_bytes_per_s * rates.xla_share)
        fusions = np.maximum(computing, moving) / self._chip.cores + LATENCY_S * self._fused_runs
        return Times(kernels, np.array([*map(self._by_launch, busy)]) / self._cores, fusions)


def floor_seconds(demand: Demand, chip: Chip) -> float:
    """At the matrix unit's peak, or at HBM's if that takes longer."""
    core = CORES[chip.name]
    peak = 2 * 8 * chip.mxu_width**2 / PASS_CYCLES * core.clock_hz
    return max(demand.flops / peak, demand.moved / core.hbm_bytes_per_s) / chip.cores
