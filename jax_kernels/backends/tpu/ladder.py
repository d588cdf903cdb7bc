"""How a row's list of tiles is cut into steps of a few fixed sizes, and which sizes serve a mask best."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_kernels.arrays import Array, pad_to_multiple

_MOST_TAILS = 3


@dataclass(frozen=True)
class Ladder:
    """The sizes, in tiles, that a step comes in. Each is compiled apart; any list can be cut into them."""

    unmasked: int  # for runs of full tiles; 0 if there is no such step
    masked: tuple[int, ...]  # descending; the first repeats, and the least other one that will do ends a row

    def cut(self, full: Array, count: Array, divide: Any = np.floor_divide) -> tuple[Array, Array, Array]:
        """(unmasked steps, steps of the widest masked size, tiles left after them, perhaps below 0)."""
        widest, tail = (*self.masked, 0)[:2]
        unmasked = divide(full, self.unmasked) if self.unmasked else 0
        rest = count - unmasked * self.unmasked
        masked = divide(rest + (widest - 1 - tail), widest)
        return unmasked, masked, rest - masked * widest

    def tails(self, rest: Array) -> list[tuple[int, Array]]:
        """Each of the other masked sizes, and whether it is the one for `rest` tiles."""
        pairs = zip(self.masked[1:], (*self.masked[2:], 0), strict=False)
        return [(size, (rest > too_few) & (rest <= size)) for size, too_few in pairs]

    def clear_slots(self, full: np.ndarray, count: np.ndarray) -> dict[int, int]:
        """For each masked size, how many of its first slots hold a full tile in every one of these lists."""
        _, masked, rest = self.cut(full, count)
        full_left = full - (count - rest)
        uses = {self.masked[0]: (full_left + self.masked[0])[masked > 0]}
        uses |= {size: full_left[taken] for size, taken in self.tails(rest)}
        return {size: max(0, int(left.min(initial=size))) if left.size else 0 for size, left in uses.items()}


def abreast(full: np.ndarray, count: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows that step together need no mask while all have full tiles, and go on until all are done."""
    full, count = (pad_to_multiple(x, rows).reshape(-1, rows) for x in (full, count))
    return full.min(1), count.max(1)


def best_ladder(
    full: np.ndarray, count: np.ndarray, prices: np.ndarray, with_code: Callable[[float, int], float]
) -> tuple[float, Ladder]:
    """`prices` is [unmasked or masked, size]. `with_code(cycles, tiles compiled)` is what to make least."""
    (full, count), repeats = np.unique(np.stack([full, count]), axis=1, return_counts=True)

    def price(ladder: Ladder) -> float:
        unmasked, masked, rest = ladder.cut(full, count)
        cycles = unmasked * prices[0, ladder.unmasked] + masked * prices[1, ladder.masked[0]]
        cycles = cycles + sum(taken * prices[1, size] for size, taken in ladder.tails(rest))
        return with_code(float(cycles @ repeats), ladder.unmasked + sum(ladder.masked))

    def with_tails(ladder: Ladder) -> Ladder:
        for _ in range(_MOST_TAILS):
            sizes = (size for size in range(1, ladder.masked[0]) if size not in ladder.masked)
            longer = [Ladder(ladder.unmasked, tuple(sorted((*ladder.masked, n))[::-1])) for n in sizes]
            best = min([ladder, *longer], key=price)
            if best is ladder:
                break
            ladder = best
        return ladder

    widest = max(1, min(prices.shape[1] - 1, int(count.max())))
    starts = [Ladder(unmasked, (size,)) for size in range(1, widest + 1) for unmasked in (0, size)]
    ladder = min(map(with_tails, starts), key=price)
    return price(ladder), ladder
