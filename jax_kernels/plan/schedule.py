"""Which tiles run: for each row of tiles, the list of its non-empty key tiles."""

from __future__ import annotations

from typing import NamedTuple

from jax_kernels.arrays import Array


class Schedule(NamedTuple):
    """Lists of key tiles, each with its full tiles first.

    The keys may be cut into chunks of equally many tiles. There is then a list for each chunk of each row,
    and it numbers tiles from the start of its chunk. The arrays are numpy's if the host made the plan.
    """

    tiles: Array  # int32 [slots]; whatever lies between or after the lists is a valid tile number too
    start: Array  # int32 [B or 1, H or 1, chunks, rows]: where a list begins in `tiles`
    full: Array  # likewise: how many of its tiles need no mask
    count: Array  # likewise: how many it has
    width: int  # no list is longer
