"""How the attention kernels cut up their work.

A *program* owns some tokens of one side and keeps their sums in registers. It takes the other side's tokens a
*step* at a time, from the *tiles* that the schedule lists for it. Both sizes divide the tile's side.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax_kernels.arrays import Array
from jax_kernels.backends.gpu.launch import Resources, side_for
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr.nodes import Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.plan.planner import tile_side

_SPARE_FEATURES = 4  # that fit in shared memory beside the deepest pipeline
_WARP_GROUP = 4  # the warps that Hopper's tensor cores take at once


class Tiling(NamedTuple):
    own: int
    step: int
    resources: Resources


def _sizes(own: int, step: int, warps: int, stages: int) -> Tiling:
    return Tiling(own, step, Resources(warps, stages))


# By kernel and bytes of an element, for heads of up to 64, 128 and 256. Each fits the 99 KiB of shared memory
# that the smallest GPUs since Ampere give a program. Full float32 gets no tensor cores, hence its small sizes.
_TILINGS = {
    ("forward", 2): (_sizes(128, 64, 4, 3), _sizes(128, 64, 8, 3), _sizes(64, 32, 4, 2)),
    ("d_query", 2): (_sizes(128, 64, 8, 3), _sizes(128, 32, 8, 3), _sizes(32, 32, 4, 2)),
    ("d_key_value", 2): (_sizes(128, 32, 8, 3), _sizes(128, 32, 8, 2), _sizes(32, 32, 8, 2)),
    ("d_bias", 2): (_sizes(64, 64, 4, 2), _sizes(64, 64, 4, 1), _sizes(32, 32, 4, 1)),
    ("forward", 4): (_sizes(64, 32, 8, 2), _sizes(32, 16, 8, 2), _sizes(16, 16, 8, 1)),
    ("d_query", 4): (_sizes(32, 32, 8, 2), _sizes(32, 16, 8, 2), _sizes(16, 16, 8, 1)),
    ("d_key_value", 4): (_sizes(32, 32, 8, 2), _sizes(32, 16, 8, 2), _sizes(16, 16, 8, 1)),
    ("d_bias", 4): (_sizes(32, 32, 8, 1), _sizes(32, 16, 8, 1), _sizes(16, 16, 8, 1)),
}
_WIDE = _sizes(16, 16, 8, 1)  # for wider heads; nothing is smaller


def tile_sides(mask: Expr, scope: Scope) -> dict[str, int]:
    """The schedule's tile."""
    side = tile_side(mask, scope)
    return {name: min(side, side_for(scope.length(name))) for name in ("q", "kv")}


def choose(kernel: str, key: Array, value: Array, own_tile: int, step_tile: int, exprs: Sequence[Expr]) -> Tiling:
    """`exprs` are what the kernel works out for each pair."""
    width = max(key.shape[3], value.shape[3])
    own, step, (warps, stages) = (*_TILINGS[kernel, key.dtype.itemsize], _WIDE)[sum(width > n for n in (64, 128, 256))]
    if own_tile < own:
        own, warps = own_tile, max(warps * own_tile // own, _WARP_GROUP)
    nodes = {node for expr in exprs for node in expr.walk()}
    if any(node.is_take for node in nodes) or sum(node.op == "feature" for node in nodes) > _SPARE_FEATURES:
        stages = min(stages, 2)  # they pass through shared memory too
    if by_pair := sum(isinstance(node.value, Bias) and not node.value.kind.side for node in nodes):
        step, stages = min(step, 32), min(stages, 2 if by_pair == 1 else 1)  # and so do four bytes for each pair
    return _sizes(own, min(step, step_tile), warps, stages)
