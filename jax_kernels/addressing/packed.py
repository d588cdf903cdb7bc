"""Keys as [B or 1, Lkv, Hkv, width]: each token's lie together, as a projection and `varlen_attn` leave them."""

from __future__ import annotations

import numpy as np
from jax import lax

from jax_kernels.addressing import Address
from jax_kernels.arrays import Array


class Packed(Address):
    def __init__(self, array: Array, table: None = None) -> None:
        self.shape = array.shape[0], array.shape[2], array.shape[1]

    def rows(self, heads: Array, slots: Array) -> Array:
        examples, count, length = self.shape
        tokens = lax.div(heads, np.int32(count)) * length + slots if examples > 1 else slots
        return tokens * count + lax.rem(heads, np.int32(count))
