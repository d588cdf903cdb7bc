"""Where a call's keys lie in its arrays. Attention sees [B, Hkv, Lkv, width], however they are stored.

A kind of address is a module of this package, with one subclass of `Address` under the module's name. The XLA backend
reads any kind in place. A backend that cannot is given the keys in order.
"""

from __future__ import annotations

import importlib

import jax.numpy as jnp

from jax_kernels.arrays import Array


class Address:
    """Of the keys or of the values. Heads are counted on through the examples."""

    shape: tuple[int, int, int]  # the examples, or 1 if they share their keys; the key heads; the keys of each
    is_pool = False  # the array holds more than the call's keys, so it is never copied, and gets no gradient

    def __init__(self, array: Array, table: Array | None = None) -> None:
        """Only the array's shape is read. `table` is `Inputs.pages`."""
        raise NotImplementedError

    def rows(self, heads: Array, slots: Array) -> Array:
        """Where these keys of these heads lie in the array, if that is seen as [all, width]."""
        raise NotImplementedError

    def positions(self, slots: Array) -> Array:
        """What masks and scores see as `kv`."""
        return slots

    def in_order(self, array: Array) -> Array:
        """A copy, as [B or 1, Hkv, Lkv, width]."""
        examples, heads, length = self.shape
        rows = self.rows(*jnp.indices((examples * heads, length), jnp.int32, sparse=True))
        return array.reshape(-1, array.shape[-1])[rows].reshape(*self.shape, -1)


def load(kind: str) -> type[Address]:
    return getattr(importlib.import_module(f"{__name__}.{kind}"), kind.title())  # type: ignore[no-any-return]
