"""Chosen blocks of the keys at another address. Each of a step's n cells has a list of its own."""

from __future__ import annotations

from typing import Annotated

import jax.numpy as jnp
import numpy as np

from jax_kernels.addressing import Address
from jax_kernels.arrays import Array


class Listed(Address):
    """Its slots are a slice. One that lies past the keys' end repeats the last key."""

    def __init__(self, inner: Address, blocks: Annotated[Array, "n k"], block_size: int) -> None:
        self._inner, length = inner, inner.shape[2]
        kv = (blocks[..., None] * block_size + np.arange(block_size, dtype=np.int32)).reshape(len(blocks), -1)
        self._kv, self.exists = jnp.minimum(kv, length - 1), kv < length
        self.shape = len(blocks), 1, kv.shape[1]

    def positions(self, slots: slice) -> Array:
        return self._kv[:, slots]

    def rows(self, heads: Array, slots: slice) -> Array:
        return self._inner.rows(heads, self.positions(slots))
