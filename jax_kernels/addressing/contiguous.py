"""Keys as [B or 1, Hkv, Lkv, width]: each head's lie together."""

from __future__ import annotations

import numpy as np
from jax import lax

from jax_kernels.addressing import Address
from jax_kernels.arrays import Array


class Contiguous(Address):
    def __init__(self, array: Array, table: None = None) -> None:
        self.shape = array.shape[0], array.shape[1], array.shape[2]

    def rows(self, heads: Array, slots: Array) -> Array:
        examples, count, length = self.shape
        return (heads if examples > 1 else lax.rem(heads, np.int32(count))) * length + slots

    def in_order(self, array: Array) -> Array:
        return array
