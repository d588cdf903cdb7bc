"""A backend on one shard of a call, for a runtime that has a process for each shard and moves the tensors itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jax_kernels.distributed.exchanges import Own
from jax_kernels.distributed.partition import Partition, Shards
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


@dataclass(frozen=True)
class OnOneShard:
    """It has a backend's two functions, for the whole problem and the shard's arrays. Those hold every key."""

    backend: Any
    shards: Shards
    numbers: tuple[int, int, int]  # of the shard, along the batch, the heads and the sequence

    def forward(self, problem: Problem, inputs: Inputs) -> Saved:
        return self.backend.forward(self._partition(problem).problem_of(self.numbers), inputs)

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        """The gradients of the keys and of the tables are this shard's terms of their sums."""
        partition = self._partition(problem)
        gradients = self.backend.backward(partition.problem_of(self.numbers), inputs, saved, cotangents)
        return gradients._replace(operands=partition.joined(gradients.operands, self.numbers))

    def _partition(self, whole: Problem) -> Partition:
        count, scope = self.shards.sequence, whole.scope
        return Partition(whole, self.shards, (Own(count, scope.q_len // count), Own(1, scope.kv_len)))
