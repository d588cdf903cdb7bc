"""How the tokens of a sharded sequence reach the shard that works on them, and their results get back.

Each of `count` shards owns `span` consecutive tokens, and works on a *view* of `length` tokens. The methods
run inside `shard_map`. `block` is the number of tokens that one element of the axis stands for.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.compose.merge import summed
from jax_kernels.expr.nodes import TRUE, Expr, apply

AXIS = "sequence"


@dataclass(frozen=True)
class Own:
    """The view is what the shard owns. Examples and heads go this way too."""

    count: int
    span: int

    @property
    def length(self) -> int:
        return self.span

    def position(self, index: Expr, shard: Expr) -> Expr:
        """Where in the whole sequence the view's token `index` is."""
        return index if self.count == 1 else apply("add", index, apply("mul", shard, self.span))

    def exists(self, index: Expr, shard: Expr) -> Expr:
        """Whether the view's token is a real one, and its only copy."""
        return TRUE

    def keeps_whole(self, block: int) -> bool:
        """Whether the view is made of whole blocks of this size."""
        return self.span % block == 0

    def fetch(self, own: Array, shard: Array, axis: int = 2, block: int = 1) -> Array:
        return own

    def give_back(self, view: Array, shard: Array) -> Array:
        """The transpose of `fetch` on axis 2: a token that several shards saw gets the sum, in float32."""
        return view


@dataclass(frozen=True)
class Mirrored(Own):
    """For queries whose work grows along the sequence: shards i and count - 1 - i swap second halves."""

    def position(self, index: Expr, shard: Expr) -> Expr:
        owner = apply("where", apply("lt", index, self.span // 2), shard, apply("sub", self.count - 1, shard))
        return super().position(index, owner)

    def keeps_whole(self, block: int) -> bool:
        return self.span % (2 * block) == 0

    def fetch(self, own: Array, shard: Array, axis: int = 2, block: int = 1) -> Array:
        kept, sent = jnp.split(own, 2, axis)
        mirror = [(i, self.count - 1 - i) for i in range(self.count)]
        return jnp.concatenate([kept, lax.ppermute(sent, AXIS, mirror)], axis)

    def give_back(self, view: Array, shard: Array) -> Array:
        return self.fetch(view, shard)


@dataclass(frozen=True)
class Gathered(Own):
    """The view is every key."""

    @property
    def length(self) -> int:
        return self.count * self.span

    def position(self, index: Expr, shard: Expr) -> Expr:
        return index

    def fetch(self, own: Array, shard: Array, axis: int = 2, block: int = 1) -> Array:
        return lax.all_gather(own, AXIS, axis=axis, tiled=True)

    def give_back(self, view: Array, shard: Array) -> Array:
        total = lax.psum_scatter(view.astype(jnp.float32), AXIS, scatter_dimension=2, tiled=True)
        return total.astype(view.dtype)


@dataclass(frozen=True)
class Halo(Own):
    """The view is the sequence's `leading` keys, then the shard's own with `before` and `after` more."""

    leading: int  # all on the first shard
    before: int
    after: int

    @property
    def length(self) -> int:
        return self.leading + self.before + self.span + self.after

    def position(self, index: Expr, shard: Expr) -> Expr:
        first = apply("sub", apply("mul", shard, self.span), self.leading + self.before)
        near = apply("add", index, first)
        return apply("where", apply("lt", index, self.leading), index, near) if self.leading else near

    def exists(self, index: Expr, shard: Expr) -> Expr:
        position = self.position(index, shard)
        real = apply("ge", position, self.leading) if self.leading or self.before else TRUE
        if self.after:
            real = apply("and", real, apply("lt", position, self.count * self.span))
        return apply("or", apply("lt", index, self.leading), real) if self.leading else real

    def keeps_whole(self, block: int) -> bool:
        return all(size % block == 0 for size in (self.span, self.leading, self.before, self.after))

    def fetch(self, own: Array, shard: Array, axis: int = 2, block: int = 1) -> Array:
        parts = [
            self._pass_on(lax.slice_in_dim(own, start // block, stop // block, axis=axis), -distance)
            for distance, start, stop in self._parts()
        ]
        if self.leading:
            first = lax.slice_in_dim(own, 0, self.leading // block, axis=axis)
            parts.insert(0, lax.psum(_on_first(first, shard), AXIS).astype(own.dtype))
        return jnp.concatenate(parts, axis)

    def cut(self, whole: Array, shard: Array, axis: int, block: int) -> Array:
        """The view, from an array that has every key."""
        widths = [(0, 0)] * whole.ndim
        widths[axis] = (self.before // block, self.after // block)
        size = (self.length - self.leading) // block
        near = lax.dynamic_slice_in_dim(jnp.pad(whole, widths), shard * (self.span // block), size, axis)
        return jnp.concatenate([lax.slice_in_dim(whole, 0, self.leading // block, axis=axis), near], axis)

    def give_back(self, view: Array, shard: Array) -> Array:
        def placed(part: Array, start: int, stop: int) -> Array:
            return jnp.pad(part, [(0, 0), (0, 0), (start, self.span - stop), (0, 0)])

        terms, offset = [], self.leading
        if self.leading:
            first = lax.psum(view[:, :, : self.leading].astype(jnp.float32), AXIS)
            terms.append(placed(_on_first(first, shard), 0, self.leading))
        for distance, start, stop in self._parts():
            terms.append(placed(self._pass_on(view[:, :, offset : offset + stop - start], distance), start, stop))
            offset += stop - start
        return summed(*terms).astype(view.dtype)

    def _parts(self) -> list[tuple[int, int, int]]:
        """In order: (how many shards further on the owner is, the range of its tokens in the view)."""
        ranges = (
            (distance, -self.before - distance * self.span, self.span + self.after - distance * self.span)
            for distance in range(1 - self.count, self.count)
        )
        clipped = ((distance, max(start, 0), min(stop, self.span)) for distance, start, stop in ranges)
        return [part for part in clipped if part[1] < part[2]]

    def _pass_on(self, part: Array, distance: int) -> Array:
        """Sends it `distance` shards on. Where there is no sender, zeros arrive."""
        pairs = [(i, i + distance) for i in range(self.count) if 0 <= i + distance < self.count]
        return lax.ppermute(part, AXIS, pairs) if distance else part


def _on_first(array: Array, shard: Array) -> Array:
    return jnp.where(shard == 0, array, jnp.zeros_like(array))
