"""How the tokens of a sharded sequence reach the shard that works on them, and their results get back.

Each of `count` shards owns `span` consecutive tokens, and works on a *view* of `length` tokens. The methods
that move tokens run where `AXIS` names the shards. One element of an array's axis stands for `block` tokens.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from jax_kernels.arrays import Array, pad_to_multiple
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

    def cut(self, whole: Array, shard: Array, axis: int, block: int) -> Array:
        """The view, from an array that has every token."""
        return lax.dynamic_slice_in_dim(whole, shard * (self.span // block), self.span // block, axis)

    def give_back(self, view: Array, shard: Array) -> Array:
        """The transpose of `fetch` on axis 2: a token that several shards saw gets the sum, in float32."""
        return view


@dataclass(frozen=True)
class Striped(Own):
    """For work that is uneven along the sequence: each shard deals its tokens out to all, a `stripe` at a time."""

    stripe: int

    @property
    def length(self) -> int:
        return self.span + -self.span % (self.count * self.stripe)

    def _dealt(self, index: Expr, shard: Expr) -> Expr:
        if self.stripe == 1:  # distances then only grow by a factor
            return apply("add", apply("mul", index, self.count), shard)
        stripe = apply("add", apply("mul", apply("floordiv", index, self.stripe), self.count), shard)
        return apply("add", apply("mul", stripe, self.stripe), apply("mod", index, self.stripe))

    def position(self, index: Expr, shard: Expr) -> Expr:
        dealt = self._dealt(index, shard)
        if self.length == self.span:
            return dealt
        return apply("sub", dealt, apply("mul", apply("floordiv", dealt, self.length), self.length - self.span))

    def exists(self, index: Expr, shard: Expr) -> Expr:
        if self.length == self.span:
            return TRUE
        return apply("lt", apply("mod", self._dealt(index, shard), self.length), self.span)

    def keeps_whole(self, block: int) -> bool:
        return self.span % block == 0 and self.stripe % block == 0

    def _in_stripes(self, x: Array, axis: int, block: int) -> Array:
        """From [..., tokens, ...] to [..., turns, shards, stripe, ...]."""
        x = pad_to_multiple(x, self.length // block, axis)
        return x.reshape(*x.shape[:axis], -1, self.count, self.stripe // block, *x.shape[axis + 1 :])

    def fetch(self, own: Array, shard: Array, axis: int = 2, block: int = 1) -> Array:
        sent = jnp.moveaxis(self._in_stripes(own, axis, block), axis + 1, 0)
        received = jnp.moveaxis(lax.all_to_all(sent, AXIS, 0, 0, tiled=True), 0, axis)
        return received.reshape(*own.shape[:axis], -1, *own.shape[axis + 1 :])

    def cut(self, whole: Array, shard: Array, axis: int, block: int) -> Array:
        before, after = whole.shape[:axis], whole.shape[axis + 1 :]
        stripes = self._in_stripes(jnp.reshape(whole, (*before, self.count, -1, *after)), axis + 1, block)
        return lax.dynamic_index_in_dim(stripes, shard, axis + 2).reshape(*before, -1, *after)

    def give_back(self, view: Array, shard: Array) -> Array:
        sent = jnp.moveaxis(view.reshape(*view.shape[:2], self.count, -1, self.stripe, *view.shape[3:]), 2, 0)
        return jnp.moveaxis(lax.all_to_all(sent, AXIS, 0, 0, tiled=True), 0, 3).reshape(view.shape)[:, :, : self.span]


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
            passed_on(self.count, lax.slice_in_dim(own, start // block, stop // block, axis=axis), -distance)
            for distance, start, stop in self._parts()
        ]
        if self.leading:
            first = lax.slice_in_dim(own, 0, self.leading // block, axis=axis)
            parts.insert(0, lax.psum(_on_first(first, shard), AXIS).astype(own.dtype))
        return jnp.concatenate(parts, axis)

    def cut(self, whole: Array, shard: Array, axis: int, block: int) -> Array:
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
            terms.append(
                placed(passed_on(self.count, view[:, :, offset : offset + stop - start], distance), start, stop)
            )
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


def passed_on(count: int, part: Array, distance: int) -> Array:
    """Sends it `distance` shards on. Where there is no sender, zeros arrive."""
    pairs = [(i, i + distance) for i in range(count) if 0 <= i + distance < count]
    return lax.ppermute(part, AXIS, pairs) if distance else part


def _on_first(array: Array, shard: Array) -> Array:
    return jnp.where(shard == 0, array, jnp.zeros_like(array))
