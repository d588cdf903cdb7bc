"""Divides a large call on a CPU among threads, by examples and key heads.

Left to itself, XLA spreads each small operation over all cores, which then spend much of their time on handing data to
each other. Here each thread runs the same program on a shard of its own.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_kernels import records
from jax_kernels.arrays import ceil_div
from jax_kernels.attention import Options
from jax_kernels.records import AXES, Inputs
from jax_kernels.target import Shards
from torch_bsattn import _transports
from torch_bsattn._operator import in_place
from torch_bsattn._transports import dlpack

LEAST_PAIRS = 1 << 22  # in all heads; a smaller call is over before threads would pay
_MOST_KEYS = 16  # for each query, since keys that do not lie head by head are copied
_MOST_TURNS = 4  # of a thread
_BUSY = 0.75  # the share of the threads from which XLA need not help


class Split(NamedTuple):
    """Heads are divided only within one example, so that each shard of a contiguous tensor is contiguous."""

    examples: int
    heads: int
    threads: int

    @property
    def busy(self) -> float:
        count = self.examples * self.heads
        return count / int(ceil_div(count, self.threads) * self.threads)


def split_of(options: Options, inputs: Inputs) -> Split | None:
    """None also for shared keys and tables of floats, of which each shard would have a whole gradient to add up.

    A forward goes the way of its backward, so that both round a score alike.
    """
    query, key = inputs.query, inputs.key
    if not query.is_cpu or options.backend not in ("auto", "xla") or options.shards or inputs.pages is not None:
        return None
    batch, heads, q_len, _ = query.shape
    if batch * heads * q_len * key.shape[2] < LEAST_PAIRS or key.shape[2] > _MOST_KEYS * q_len:
        return None
    threads = torch.get_num_threads()
    threads = min(threads, int(os.environ.get("PJRT_NPROC") or threads))
    if any(x.is_floating_point() for x in inputs.operands) or len(key) != batch or threads < 2:
        return None
    counts = [(n, 1) for n in range(1, batch + 1) if batch % n == 0]
    counts += [(batch, n) for n in range(2, key.shape[1] + 1) if key.shape[1] % n == 0]
    splits = [Split(*x, threads) for x in counts if 1 < x[0] * x[1] <= _MOST_TURNS * threads]
    # Of equals, examples take the most shards, since their work may differ, and heads the fewest, which share a mask.
    return max(splits[:: -1 if batch > 1 else 1], key=lambda split: split.busy, default=None)


def run(split: Split, kernel: Callable[..., Any], options: Options, inputs: Inputs, *others: Any) -> list[Tensor]:
    options = options._replace(shards=Shards(split.examples, split.heads, sizes=options.sizes(inputs)))
    calls = []
    for numbers in itertools.product(range(split.examples), range(split.heads)):
        own_inputs, *own = (_shard(record, split, *numbers) for record in (inputs, *others))
        own_options, own_inputs = in_place.addressed(options, own_inputs)
        slots, tensors = records.flatten(
            own_inputs._replace(shard=torch.tensor([*numbers, 0], dtype=torch.int32, device="cpu")), *own
        )
        calls.append(tensors)
    target = dataclasses.replace(_transports.target_for(inputs.query), has_one_core=split.busy >= _BUSY)
    results = dlpack.call_each(kernel, own_options._replace(slots=slots), target, calls, split.threads)
    return [_joined(results.pop(0), split) for _ in range(len(results))]


def _shard(record: Any, split: Split, example: int, head: int) -> Any:
    places = {"B": (split.examples, example), "H": (split.heads, head), "Hkv": (split.heads, head)}

    def own(name: str, tensor: Any) -> Any:
        for axis, kind in enumerate(AXES[name] if isinstance(tensor, Tensor) else ()):
            count, number = places.get(kind, (1, 0))
            tensor = tensor.chunk(count, axis)[number]
        return tensor

    return type(record)(*map(own, record._fields, record))


def _joined(shards: tuple[Tensor, ...], split: Split) -> Tensor:
    examples, heads, *rest = shards[0].shape
    whole = shards[0].new_empty(examples * split.examples, heads * split.heads, *rest)
    torch.cat([x.flatten(0, 1) for x in shards], out=whole.flatten(0, 1))
    return whole
