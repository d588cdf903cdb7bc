"""NATTEN's windows on a grid of tokens. On each axis, a key must lie between the two ends of the query's window."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jax_kernels.arrays import ceil_div
from jax_kernels.expr.nodes import FALSE, TRUE, Expr, apply, constant


class Axis(NamedTuple):
    size: int
    window: int
    stride: int
    dilation: int

    @property
    def longest(self) -> int:
        """Of its classes of positions modulo the dilation."""
        return int(ceil_div(self.size, self.dilation))

    def place(self, index: Expr) -> Expr:
        """With the classes one after another."""
        if self.dilation == 1:
            return index
        return apply("add", self._first(index), apply("floordiv", index, self.dilation))

    def _first(self, index: Expr) -> Expr:
        return apply("mul", apply("mod", index, self.dilation), self.longest)

    def ends(self, index: Expr) -> tuple[Expr, Expr]:
        """The places of a query's first key and of its last."""
        size, window, stride, dilation = self
        last = apply("floordiv", apply("sub", size - 1, apply("mod", index, dilation)), dilation)  # of its class
        centre = apply("add", apply("mul", apply("floordiv", index, dilation * stride), stride), stride // 2)
        low = apply("sub", apply("min", centre, last), window // 2)
        low = apply("max", apply("min", low, apply("sub", last, window - 1)), 0)
        high = apply("min", apply("add", low, window - 1), last)
        return apply("add", self._first(index), low), apply("add", self._first(index), high)


class Neighborhood(NamedTuple):
    start: int
    axes: tuple[Axis, ...]

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def mask(self, q: Expr, kv: Expr, has_others: bool) -> Expr:
        """`has_others` is false if no token lies before the grid or after it."""
        places, ends = [], []
        for number, axis in enumerate(self.axes):
            if axis.window < axis.size or axis.dilation > 1:
                places.append(axis.place(self._index(kv, number)))
                ends.append((*axis.ends(self._index(q, number)), axis.longest * axis.dilation - 1))
        if not places:
            return TRUE
        if has_others:  # such a query's ends are the axis's own
            ends = [
                (apply("where", self._is_other(q), 0, low), apply("where", self._is_other(q), top, high), top)
                for low, high, top in ends
            ]
        tests = (
            apply("and", apply("ge", x, low), apply("le", x, high))
            for x, (low, high, _) in zip(places, ends, strict=True)
        )
        inside = functools.reduce(functools.partial(apply, "and"), tests)
        inside = apply("quick", _all_at_once(places, ends), inside) if len(places) > 1 else inside
        return apply("or", inside, self._is_other(kv) if has_others else FALSE)

    def too_long(self, length: int) -> ValueError:
        sizes = " x ".join(str(axis.size) for axis in self.axes)
        return ValueError(
            f"the neighborhood's grid of {sizes} ends at token {self.start + self.size}, but the call has {length} "
            "keys; pass the grid of these tokens, or if they are only its first ones, say so with `mask.shift(0)`."
        )

    def _index(self, token: Expr, number: int) -> Expr:
        within = apply("min", apply("max", apply("sub", token, self.start), 0), self.size - 1)
        step = math.prod(axis.size for axis in self.axes[number + 1 :])
        return apply("mod", apply("floordiv", within, step), self.axes[number].size)

    def _is_other(self, token: Expr) -> Expr:
        return apply("or", apply("lt", token, self.start), apply("ge", token, self.start + self.size))


def _all_at_once(places: list[Expr], ends: list[tuple[Expr, Expr, int]]) -> Expr:
    """The axes share a word, each under a guard bit that a subtraction clears if its result would be negative."""
    factors = [1]
    for *_, top in ends:
        factors.append(factors[-1] << top.bit_length() + 1)
    guards = sum(factors[1:]) // 2

    def packed(parts: Iterable[Expr]) -> Expr:
        terms = (apply("mul", part, factor) for part, factor in zip(parts, factors, strict=False))
        return functools.reduce(functools.partial(apply, "add"), terms, constant(0))

    key, lows, highs = packed(places), packed(x[0] for x in ends), packed(x[1] for x in ends)
    both = apply("and", apply("add", key, apply("sub", guards, lows)), apply("sub", apply("add", highs, guards), key))
    return apply("eq", apply("and", both, guards), guards)
