"""Fits a chip's rates to times from hardware, and predicts each of those times from a fit that left its shape out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from jax_kernels.model.program import Replayed
from jax_kernels.model.rates import FittedRates
from jax_kernels.model.timing import Counts
from jax_kernels.target import CHIPS

FOLDS = 10
OF_ATTENTION, OF_COPIES = ("restart", "exposed", "select", "xla_share"), ("copy_share", "copy")
_PAIR_WEIGHT = 2  # of the ratio of two times that differ only by a mask, which shows its cost with little noise
_START = FittedRates(restart=400, exposed=0.5, select=1, xla_share=0.8, copy_share=0.8, copy=10)
_MOST = FittedRates(restart=np.inf, exposed=1, select=np.inf, xla_share=1, copy_share=1, copy=np.inf)


class Measurement(NamedTuple):
    chip: str
    direction: str  # "forward", "backward" or "paged"
    table: str
    call: dict[str, Any]
    tiles: dict[str, Any]
    seconds: float

    @property
    def is_causal(self) -> bool:
        mask = self.call.get("mask", {})
        return bool(mask.get("is_causal") or mask.get("causal_mask"))

    @property
    def shape(self) -> tuple[str, ...]:
        """Shared by all the masks, passes and tiles that were timed on it."""
        return tuple(self.call[name] for name in ("q", "k", "queries", "page_indices") if name in self.call)


class Sample:
    """Times from one chip, each with the replay of what was timed."""

    def __init__(self, timed: Sequence[Measurement], replays: Sequence[Replayed]) -> None:
        self.timed, self.measured = timed, np.array([x.seconds for x in timed])
        whole = Replayed([x for one in replays for x in one.kernels], [x for one in replays for x in one.fusions])
        self._counts = Counts(whole, CHIPS[timed[0].chip])
        self._of_kernels = np.repeat(np.arange(len(timed)), [len(one.kernels) for one in replays])
        self._of_fusions = np.repeat(np.arange(len(timed)), [len(one.fusions) for one in replays])
        self.passes = np.bincount(self._of_kernels, self._counts.work.passes)

    def modelled(self, rates: FittedRates) -> np.ndarray:
        times, count = self._counts.times(rates), len(self.timed)
        return np.bincount(self._of_kernels, times.kernels, count) + np.bincount(self._of_fusions, times.fusions, count)

    def fit(self, given: dict[str, float], rows: Any = True) -> FittedRates:
        """The paged times give the rates of copies, unless those are given, and the others give the rest."""
        is_paged = np.array([x.direction == "paged" for x in self.timed])
        rates = self._adjusted(_START._replace(**given), OF_ATTENTION, rows & ~is_paged)
        if given:
            return rates
        return self._adjusted(self._adjusted(rates, OF_COPIES, rows & is_paged), OF_ATTENTION, rows & ~is_paged)

    def _adjusted(self, rates: FittedRates, names: Sequence[str], rows: np.ndarray) -> FittedRates:
        """By relative errors, of which those over 5% count linearly."""
        start, most = (np.array([getattr(x, name) for name in names], float) for x in (_START, _MOST))
        causal, plain = self.mask_pairs()

        def changed(values: np.ndarray) -> FittedRates:
            return rates._replace(**dict(zip(names, values.tolist(), strict=True)))

        def errors(values: np.ndarray) -> np.ndarray:
            each = np.log(self.modelled(changed(values)) / self.measured)
            return np.r_[each[rows], _PAIR_WEIGHT * (each[causal] - each[plain])[rows[causal]]]

        return changed(least_squares(errors, start, bounds=(0, most), x_scale=start, loss="soft_l1", f_scale=0.05).x)

    def held_out(self, given: dict[str, float]) -> np.ndarray:
        shapes = sorted({x.shape for x in self.timed})
        folds = np.array([shapes.index(x.shape) % FOLDS for x in self.timed])
        predicted = np.zeros(len(folds))
        for fold in np.unique(folds):
            predicted[folds == fold] = self.modelled(self.fit(given, folds != fold))[folds == fold]
        return predicted

    def mask_pairs(self) -> tuple[list[int], list[int]]:
        """(causal calls, their twins without a mask) that have the same tiles and take the same products."""

        def kind(number: int) -> tuple[Any, ...]:
            x = self.timed[number]
            blocks = [size for name, size in x.tiles.items() if name.startswith("block")]
            return x.table, x.shape, x.call["return_residuals"], self.passes[number], *blocks

        unmasked = {kind(n): n for n, x in enumerate(self.timed) if not x.is_causal}
        causal = [n for n, x in enumerate(self.timed) if x.is_causal and kind(n) in unmasked]
        return causal, [unmasked[kind(n)] for n in causal]
