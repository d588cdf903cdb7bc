"""A mask by itself, as the transports call it: `fn(question, target, *operands) -> arrays`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_kernels.arrays import Array, pad_to_multiple
from jax_kernels.expr import block_maps, faults
from jax_kernels.expr.nodes import SCORE, Expr, constant
from jax_kernels.expr.parse import ARGUMENTS, Reader
from jax_kernels.expr.scope import Scope
from jax_kernels.plan import faulty, pairs
from jax_kernels.plan.classifier import Classifier
from jax_kernels.target import Target

_TILES_AT_ONCE = 1 << 20  # bounds the host's memory


class Question(NamedTuple):
    mask: str
    batch: int
    heads: int
    q_len: int
    kv_len: int
    details: tuple[int, ...] = ()  # whatever else the function asks for

    def read(self, operands: Sequence[Array], arguments: Mapping[str, Expr] = ARGUMENTS) -> tuple[Expr, Scope]:
        scope = Scope(self.batch, self.heads, self.q_len, self.kv_len)
        mask = faults.unchecked(Reader(scope, operands).read(self.mask, arguments))
        return mask, block_maps.mapped(scope, mask)


def dense(question: Question, target: Target, *operands: Array) -> tuple[Array]:
    """bool [B or 1, H or 1, q_len, kv_len]."""
    mask, scope = question.read(operands)
    return (scope.pairs(mask, jnp.arange(question.q_len, dtype=jnp.int32)),)


def dense_on_host(question: Question, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The same for a tiny mask, in NumPy, with no compile. Its axes broadcast to [B, H, q_len, kv_len]."""
    mask, scope = question.read(operands)
    grid = np.indices((question.batch, question.heads, question.q_len, question.kv_len), np.int32, sparse=True)
    return scope.at(mask, dict(zip(("b", "h", "q", "kv"), grid, strict=True)), xp=np)


def pair_counts(question: Question, target: Target, *operands: Array) -> tuple[Array]:
    """How many keys each query attends to, int32 [B or 1, H or 1, q_len]."""
    return (pairs.counts(*question.read(operands), target),)


def faulty_queries(question: Question, target: Target, *operands: Array) -> tuple[Array]:
    """bool [q_len]."""
    scope = Scope(question.batch, question.heads, question.q_len, question.kv_len)
    found = faulty.undecided(faults.found_in(Reader(scope, operands).read(question.mask), SCORE), scope)
    return (
        sum((faulty.queries(fault, scope, target).any((0, 1)) for fault in found), jnp.zeros(question.q_len, bool)),
    )


def picture(question: Question, target: Target, *operands: Array) -> tuple[Array, Array, Array]:
    """One head, in pixels that each cover `stride` tokens or `span` tiles a side.

    Gives whether one pair in each pixel of tokens attends, whether any tile in each pixel of tiles is not
    empty, and whether all are full. The details are (example, head, tile, span, stride).
    """
    example, head, tile, span, stride = question.details
    mask, scope = question.read(operands, {**ARGUMENTS, "b": constant(example), "h": constant(head)})

    q, kv = np.ogrid[0 : question.q_len : stride, 0 : question.kv_len : stride]
    # Scattered within the pixel: at its corner, a mask with a period that divides the stride would be solid.
    within = np.random.default_rng(0).integers(stride, size=(2, q.size, kv.size))
    places = {
        "q": np.minimum(q + within[0], question.q_len - 1),
        "kv": np.minimum(kv + within[1], question.kv_len - 1),
    }
    attends = scope.at(mask, {side: jnp.asarray(place, jnp.int32) for side, place in places.items()})

    classifier = Classifier(mask, scope, tile, tile)
    rows, columns = classifier.shape[2:]
    band = span * max(1, _TILES_AT_ONCE // (span * columns)) if mask.is_static else rows

    def pixels(tiles: Array) -> Array:
        tiles = pad_to_multiple(pad_to_multiple(tiles[0, 0], span, 0, mode="edge"), span, 1, mode="edge")
        return tiles.reshape(-1, span, tiles.shape[1] // span, span)

    bands = (classifier.classify(slice(first, first + band)) for first in range(0, rows, band))
    some, full = zip(*((pixels(some).any((1, 3)), pixels(full).all((1, 3))) for some, full in bands), strict=True)
    return jnp.broadcast_to(attends, within.shape[1:]), jnp.concatenate(some), jnp.concatenate(full)
