"""A backend that takes any score's expression, from one that takes only the kinds of `problem.Bias`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jax_kernels.biases import bands
from jax_kernels.biases.kinds import Separation
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


@dataclass(frozen=True)
class WithBiases:
    """It has a backend's two functions."""

    backend: Any

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        if rows := self._band_rows(problem):
            return bands.forward(self._forward, rows, problem, inputs)
        return self._forward(problem, inputs)

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        if rows := self._band_rows(problem):
            return bands.backward(self._backward, rows, problem, inputs, saved, cotangents)
        return self._backward(problem, inputs, saved, cotangents)

    def _band_rows(self, problem: Problem) -> int | None:
        return None if self.backend.GATHERS else bands.rows_of_a_band(problem)

    def _forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self.backend.forward(Separation(problem, self.backend.GATHERS).problem, inputs)

    def _backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        cut = Separation(problem, self.backend.GATHERS)
        gradients = self.backend.backward(cut.problem, inputs, saved, cotangents)
        return gradients._replace(operands=cut.pull_back(gradients.operands)) if problem.learned else gradients
