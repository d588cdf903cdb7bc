"""How much one step of the CPU's loops takes on.

XLA:CPU runs a loop's iterations one after another, and spreads only single operations over the cores. So a
step takes all the heads that share a list of tiles, up to what fits a core's cache, and several key tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jax_kernels.arrays import ceil_div
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.planner import Schedule, tile_side
from jax_kernels.target import Target

STEP_SCORES = 1 << 18  # 1 MiB of float32
NARROWEST = 256  # keys in a step; Eigen leaves a narrower matmul to one core
WIDEST = 512  # for rows of unknown length, since on average half of a row's last step is padding
_FETCH_ROWS = 32  # fetching a key costs about as much as scoring it against so many queries
_MOST_SLOTS = 8


class Blocking(NamedTuple):
    q_tile: int
    kv_tile: int
    slots: int  # key tiles in a step
    kv_heads: int  # in a step, counted on through the examples
    group: int  # query heads stacked on each of them

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def keys(self) -> int:
        return self.slots * self.kv_tile


def step_scores(target: Target) -> int:
    return STEP_SCORES // 2 if target.has_one_core else STEP_SCORES


def choose(mask: Expr, scope: Scope, kv_heads: int, scores: int) -> Blocking:
    side = tile_side(mask, scope)
    q_tile, kv_tile = min(side, scope.q_len), min(side, scope.kv_len)
    mask_batch, mask_heads = scope.groups(mask)
    group = scope.heads // kv_heads if mask_heads == 1 else 1
    sharing = 1 if mask_heads > 1 else kv_heads * (scope.batch if mask_batch == 1 else 1)
    rows = max(group * q_tile, _FETCH_ROWS)
    heads = _largest_divisor(sharing, scores // (rows * NARROWEST))
    keys = min(max(scores // (heads * rows), NARROWEST), WIDEST)
    if scope.kv_len <= keys:
        return Blocking(q_tile, scope.kv_len, 1, heads, group)
    return Blocking(q_tile, kv_tile, keys // kv_tile, heads, group)


def widen(blocking: Blocking, schedule: Schedule, scores: int) -> Blocking:
    """If the host has the plan: the number of tiles in a step that pads its rows least, and heads to match."""
    if not isinstance(schedule.count, np.ndarray):
        return blocking
    room = scores // (blocking.group * blocking.q_tile * blocking.kv_tile)  # in tiles, of all heads
    least = max(blocking.slots, min(room // blocking.kv_heads, int(schedule.count.mean()) // 4))
    choices = range(least, max(least, min(room, _MOST_SLOTS)) + 1)
    slots = min(choices, key=lambda slots: slots * ceil_div(schedule.count, slots).sum())
    return blocking._replace(slots=slots, kv_heads=_largest_divisor(blocking.kv_heads, room // slots))


def _largest_divisor(number: int, most: int) -> int:
    return max(d for d in range(1, max(most, 1) + 1) if number % d == 0)
