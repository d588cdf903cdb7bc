"""What a kernel's copies move, and which of its work each of them overlaps."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from jax_kernels.arrays import ceil_div
from jax_kernels.model.graph import Value, Window

LANES, SUBLANES = 128, 8


class Transfer(NamedTuple):
    asked: int  # bytes, as a semaphore counts them
    moved: int  # bytes, in whole rows of 128 lanes
    pieces: int  # stretches of consecutive addresses


@functools.lru_cache(4096)
def transfer(part: tuple[int, ...], whole: tuple[int, ...], itemsize: int) -> Transfer:
    """Of a part of an array, which lies in tiles of 8 rows and 128 lanes."""
    if not math.prod(part):
        return Transfer(0, 0, 0)
    *leading, rows, lanes = (1, 1, *part)
    tiles = (*leading, ceil_div(rows, SUBLANES), ceil_div(lanes, LANES))[-len(part) :]
    last_cut = max((axis for axis, size in enumerate(part) if size < whole[axis]), default=0)
    moved = math.prod(leading) * rows * ceil_div(lanes, LANES) * LANES * itemsize
    return Transfer(math.prod(part) * itemsize, moved, math.prod(tiles[:last_cut]))


def transfer_of(window: Window) -> Callable[[], Transfer]:
    """A function, since a slice may get its size at run time."""
    whole, itemsize = window.ref.shape, window.ref.itemsize
    part: list[int | Value] = list(whole)
    axes = list(range(len(whole)))
    for transform in window.transforms:
        if hasattr(transform, "indices"):
            for axis, index in zip(axes, transform.indices, strict=True):
                part[axis] = index.size if hasattr(index, "start") else 1
            axes = [axis for axis, index in zip(axes, transform.indices, strict=True) if hasattr(index, "start")]
        elif hasattr(transform, "shape") or hasattr(transform, "dtype"):
            before, itemsize = itemsize, getattr(getattr(transform, "dtype", None), "itemsize", itemsize)
            itemsize = itemsize if isinstance(itemsize, int) else transform.dtype.dtype.itemsize
            shape = [part[axis] for axis in axes]
            shape[-2:-1] = [rows * before // itemsize for rows in shape[-2:-1]]  # type: ignore[operator]
            whole = tuple(getattr(transform, "shape", shape))  # type: ignore[arg-type]
            part, axes = list(whole), list(range(len(whole)))
    if not any(isinstance(size, Value) for size in part):
        return functools.partial(transfer, tuple(part), whole, itemsize)

    def at_run_time() -> Transfer:
        sizes = [size.now if isinstance(size, Value) else size for size in part]
        return transfer(whole if None in sizes else tuple(sizes), whole, itemsize)

    return at_run_time


class Stage(NamedTuple):
    """A stretch of a kernel's run. Its work goes on beside its copies, and both are over before the next one begins."""

    runs: tuple[tuple[int, int], ...]  # (a stretch of straight code, how often it runs)
    moved: int = 0
    pieces: int = 0
    # Of the copies that are awaited with no vector work since their start, and so overlap nothing:
    idle_moved: int = 0
    idle_pieces: int = 0
    idle_waits: int = 0


class Timeline:
    """Cuts one core's run into stages: at each step of the grid, and where it waits for a copy of the same stage."""

    def __init__(self) -> None:
        self.stages: collections.Counter[Stage] = collections.Counter()
        self.runs: dict[int, int] = collections.defaultdict(int)
        self._traffic = [0] * 5  # the other fields of the stage
        self._number = 0  # of the stage
        self._fresh: list[list[int]] = []  # the copies that have started since the last vector work
        self._pending: dict[Hashable, collections.deque[list[int]]] = collections.defaultdict(collections.deque)
        self._in_flight = 0

    def cut(self) -> None:
        if self.runs or any(self._traffic):
            self.stages[Stage(tuple(self.runs.items()), *self._traffic)] += 1
            self.runs.clear()
            self._traffic = [0] * 5
        self._number += 1
        self._fresh = []

    def work(self) -> None:
        """Notes that the vector or matrix units are at work."""
        self._fresh = []

    def overlap(self, transfers: Iterable[Transfer]) -> None:
        for _, moved, pieces in transfers:
            self._traffic[0] += moved
            self._traffic[1] += pieces

    def stall(self, transfers: Sequence[Transfer]) -> None:
        """The core waits for these together."""
        for _, moved, pieces in transfers:
            self._traffic[2] += moved
            self._traffic[3] += pieces
        self._traffic[4] += bool(transfers)

    def start(self, semaphore: Hashable, copy: Transfer) -> None:
        if not copy.asked:
            return
        if not self._in_flight and not self._traffic[0]:  # the work so far had no copy beside it
            self.cut()
        self._in_flight += 1
        self.overlap([copy])
        entry = [*copy, self._number]
        self._fresh.append(entry)
        self._pending[semaphore].append(entry)

    def wait(self, semaphore: Hashable, asked: int) -> None:
        """A semaphore counts bytes, so one wait may cover many copies."""
        queue, ends_stage, idle = self._pending[semaphore], False, []
        fresh = set(map(id, self._fresh))
        while queue and asked > 0:
            entry = queue[0]
            taken = min(asked, entry[0])
            asked, entry[0] = asked - taken, entry[0] - taken
            if entry[0]:
                break
            queue.popleft()
            self._in_flight -= 1
            if id(entry) in fresh:
                idle.append(Transfer(*entry[:3]))
            else:
                ends_stage |= entry[3] == self._number
        self.overlap(Transfer(0, -moved, -pieces) for _, moved, pieces in idle)
        self.stall(idle)
        if ends_stage:
            self.cut()
