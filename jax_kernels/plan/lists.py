"""From each query's list of key blocks to steps, with no table of pairs or of tiles.

A step holds a few *cells*. A cell is some queries against some keys, of one *owner*: a run of query heads, in one
example, that share both a list and a key head. No query is in a step twice.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends.sorting import sorted_rows
from jax_kernels.problem import Lists
from jax_kernels.target import Target

_STEP_ELEMENTS = 1 << 17  # of the largest array that a step makes; a few of them fit a core's cache
_DEVICE_STEP_ELEMENTS = 1 << 24  # an accelerator spends microseconds on starting each step
_LEAST_KEYS = 256  # in a step, however wide they are


class Cells(NamedTuple):
    """Padding repeats a real position."""

    owner: Annotated[Array, "cells"]
    q: Annotated[Array, "cells queries"]
    has_query: Annotated[Array, "cells queries"]  # bool
    blocks: Annotated[Array, "cells k"]  # of keys; one that lies past the last has none


def distinct(lists: Array, blocks: int, target: Target) -> Array:
    """Each list in order, with `blocks` in the place of a repeat or of a number that is no block's."""
    lists = sorted_rows(jnp.where((lists >= 0) & (lists < blocks), lists, blocks), target)
    before = jnp.pad(lists[..., :-1], [(0, 0)] * (lists.ndim - 1) + [(1, 0)], constant_values=-1)
    return jnp.where(lists == before, blocks, lists)


class ByQuery:
    """A cell is one query and the keys that it chose. That pays where many heads share few keys."""

    def __init__(self, given: Lists, kv_len: int, width: int, target: Target) -> None:
        lists, block_size, group, *_ = given
        self._q_len, elements = lists.shape[1], _STEP_ELEMENTS if target.platform == "cpu" else _DEVICE_STEP_ELEMENTS
        blocks, keys = ceil_div(kv_len, block_size), max(elements // max(width, group), _LEAST_KEYS)
        self._parts = ceil_div(lists.shape[2], max(keys // block_size, 1))
        lists = pad_to_multiple(distinct(lists, blocks, target), self._parts, constant_values=blocks)
        self._lists = lists.reshape(lists.shape[0] * self._q_len, self._parts, -1)
        by_queries = elements // (group * width)
        self._cells = max(min(keys // (self._lists.shape[2] * block_size), by_queries, len(self._lists)), 1)
        self.steps = ceil_div(len(self._lists), self._cells) * self._parts

    def at(self, step: Array) -> Cells:
        rows = step // self._parts * self._cells + np.arange(self._cells, dtype=np.int32)
        real = jnp.minimum(rows, len(self._lists) - 1)
        blocks = self._lists[real, step % self._parts]
        return Cells(real // self._q_len, (real % self._q_len)[:, None], (rows == real)[:, None], blocks)


class ByBlock:
    """A cell is one block and some of the queries that chose it. A block takes as many steps as those need."""

    def __init__(self, given: Lists, kv_len: int, width: int, target: Target) -> None:
        lists, block_size, group, *_ = given
        (owners, q_len, k), self._blocks = lists.shape, ceil_div(kv_len, block_size)
        # A block's last step is half padding, so a step takes at most half of a block's mean share of the queries.
        self._queries = max(min(_STEP_ELEMENTS // (group * max(width, block_size)), q_len * k // self._blocks // 2), 1)

        chosen = distinct(lists, self._blocks, target).reshape(owners, -1)
        order = jnp.argsort(chosen, axis=1, stable=True).astype(jnp.int32)
        self._q = order // k
        counts = jnp.zeros((owners, self._blocks + 1), jnp.int32).at[np.arange(owners)[:, None], chosen].add(1)[:, :-1]
        self._ends = jnp.cumsum(counts, 1, dtype=jnp.int32).reshape(-1)
        self._starts = self._ends - counts.reshape(-1)
        steps = ceil_div(counts.reshape(-1), self._queries)
        last = jnp.cumsum(steps, dtype=jnp.int32)
        self._first_step, self.steps = last - steps, last[-1]
        most = lists.size // self._queries + len(steps)
        self._block_of_step = jnp.repeat(jnp.arange(len(steps), dtype=jnp.int32), steps, total_repeat_length=most)

    def at(self, step: Array) -> Cells:
        block = self._block_of_step[step]  # counted on through the owners
        owner, end = block // self._blocks, self._ends[block]
        first = self._starts[block] + (step - self._first_step[block]) * self._queries
        places = first + np.arange(self._queries, dtype=np.int32)[None]
        q = self._q[owner, jnp.minimum(places, end - 1)]
        return Cells(owner[None], q, places < end, (block % self._blocks).reshape(1, 1))
