"""How long the library's calls would take on a TPU, by a model that needs JAX alone."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from jax_kernels.model import timing
from jax_kernels.model.program import Replayed
from jax_kernels.target import CHIPS, MIB, Target
from torch_bsattn._offline import recorded
from torch_bsattn._transports import meta

_OTHERS_SHOWN = 3


class _Row(NamedTuple):
    """Launches of a kernel that the table shows as one."""

    name: str
    launches: int
    seconds: float
    bottleneck: str
    busy: float  # that unit's share of the time
    vmem_bytes: int


@dataclass(frozen=True)
class Estimate:
    """What `estimate` found. Every time is modelled, and in seconds."""

    chip: str
    seconds: float
    kernel_seconds: float
    layout_seconds: float  # the part of `seconds` that only transposes inputs and results at the calls' edge
    floor_seconds: float  # the attended pairs at the matrix unit's peak, or the bytes that must move if that is more
    kernels: list[tuple[str, float]]  # the name and the seconds of each launch
    _rows: Sequence[_Row] = field(repr=False)
    _others: Sequence[tuple[str, float]] = field(repr=False)  # by kind of operation, the slowest first
    _attending: float | None = field(repr=False)  # share of the computed pairs

    def __str__(self) -> str:
        lines = [(f"modelled on {self.chip}", "µs", "")]
        for row in self._rows:
            name = row.name if row.launches == 1 else f"{row.launches} x {row.name}"
            note = f"bottleneck: {row.bottleneck}, {row.busy:.0%} busy; VMEM {row.vmem_bytes / MIB:.1f} MiB"
            lines.append((name, _micro(row.seconds), note))
        others = self.seconds - self.kernel_seconds - self.layout_seconds
        slowest = ", ".join(f"{name} {_micro(seconds)}" for name, seconds in self._others[:_OTHERS_SHOWN])
        attending = "" if self._attending is None else f"{self._attending:.0%} of the computed pairs attend"
        lines += [
            ("transposes at the edge", _micro(self.layout_seconds), ""),
            ("other operations", _micro(max(others, 0)), slowest),
            ("total", _micro(self.seconds), attending),
            ("limit", _micro(self.floor_seconds), f"{self.floor_seconds / self.seconds:.0%} of the total"),
        ]
        left, middle = (max(len(line[column]) for line in lines) for column in (0, 1))
        return "\n".join(f"{name:<{left}}  {time:>{middle}}  {note}".rstrip() for name, time, note in lines)


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def estimate(fn: Callable[..., object], *tensors: Any, chip: str = "v5e") -> Estimate:
    """Models the time that the library's calls in `fn(*tensors)` take on one TPU chip. It needs no TPU and no libtpu.

    A call's backward counts too if one of its inputs requires a gradient. The rest of `fn` is not priced. `fn` runs
    once, on shapes, so no tensor, gradient or random state changes. Print the result for a table.

    Args:
        fn: calls attention or the matmuls, in any of their forms.
        tensors: its arguments. They may be on `meta`, except those that a mask's values are made from.
        chip: "v4", "v5e", "v5p", "v6e" or "tpu7x".

    Returns:
        An object with `seconds`; its parts `kernel_seconds` and `layout_seconds`, which is for transposes at the calls'
        edge; `floor_seconds`, which no kernel could beat; and `kernels`, the name and the seconds of each launch.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass a function, and then the tensors that it takes.")
    if not isinstance(chip, str) or chip not in CHIPS:
        raise ValueError(f"unknown chip {chip!r}; pass one of {', '.join(CHIPS)}.")
    return priced(record(fn, tensors, chip), chip)


def record(fn: Callable[..., object], tensors: Sequence[Any], chip: str) -> recorded.Recorded:
    log = meta.Log(Target("tpu", CHIPS[chip]))
    with torch.random.fork_rng(devices=[]):
        log.run(log.run_backwards, log.run(fn, *tensors))
        if not log.handovers:
            raise ValueError(
                "fn made no call of torch_bsattn that has anything to compute, and only those are priced; call "
                "attention or a matmul in it, on tensors that are not empty."
            )
        return recorded.replayed(log)


def priced(found: recorded.Recorded, chip: str) -> Estimate:
    replayed = found.replayed
    times = timing.Counts(replayed, CHIPS[chip]).times()
    others: dict[str, float] = collections.defaultdict(float)
    for (fusion, _), seconds in zip(replayed.fusions, times.fusions.tolist(), strict=True):
        others["" if fusion.is_layout else fusion.name] += seconds
    return Estimate(
        chip=chip,
        seconds=times.total,
        kernel_seconds=float(times.kernels.sum()),
        layout_seconds=others.pop("", 0.0),
        floor_seconds=sum(timing.floor_seconds(demand, CHIPS[chip]) for demand in found.demands),
        kernels=[(x.name, seconds) for x, seconds in zip(replayed.kernels, times.kernels.tolist(), strict=True)],
        _rows=_rows(replayed, times),
        _others=sorted(others.items(), key=lambda other: -other[1]),
        _attending=found.attended_pairs / found.computed_pairs if found.computed_pairs else None,
    )


def _rows(replayed: Replayed, times: timing.Times) -> list[_Row]:
    """Kernels with one name and as much VMEM are taken to be one."""
    launches = collections.defaultdict(list)
    for number, kernel in enumerate(replayed.kernels):
        launches[kernel.name, kernel.vmem_bytes].append(number)
    rows = []
    for (name, vmem_bytes), numbers in launches.items():
        seconds, busy = float(times.kernels[numbers].sum()), times.busy[:, numbers].sum(1)
        rows.append(_Row(name, len(numbers), seconds, timing.UNITS[np.argmax(busy)], busy.max() / seconds, vmem_bytes))
    return rows
