"""Keys in a pool of [pages, page size, Hkv, width]. A table of [B, pages of an example] lists each example's."""

from __future__ import annotations

import numpy as np
from jax import lax

from jax_kernels.addressing import Address
from jax_kernels.arrays import Array, element


class Paged(Address):
    is_pool = True

    def __init__(self, array: Array, table: Array) -> None:
        self._table, self._size = table, array.shape[1]
        self.shape = table.shape[0], array.shape[2], table.shape[1] * self._size

    def rows(self, heads: Array, slots: Array) -> Array:
        count, size = np.int32(self.shape[1]), np.int32(self._size)
        page = element(self._table, lax.div(heads, count), lax.div(slots, size))
        return (page * size + lax.rem(slots, size)) * count + lax.rem(heads, count)
