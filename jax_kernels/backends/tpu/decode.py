"""The forward kernel for few queries. It is bound by HBM, so it fetches only the tiles that attend, where they lie.

A *unit* is one example's key heads that share a list of tiles. Its queries are on the sublanes and the keys on the
lanes. The grid runs over all units' steps one after another, and a step has a block of its own for each tile.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.addressing.contiguous import Contiguous
from jax_kernels.addressing.paged import Paged
from jax_kernels.arrays import Array, ceil_div, pad_to_multiple
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running, matmul
from jax_kernels.backends.tpu import budget, decode_keys, decode_tables, pair_tables
from jax_kernels.backends.tpu.decode_tables import SUBLANES
from jax_kernels.backends.tpu.tiling import CELL, filled_width
from jax_kernels.compose.merge import merged
from jax_kernels.expr.nodes import TRUE, Expr, evaluate
from jax_kernels.plan import planner
from jax_kernels.plan.classifier import Classifier
from jax_kernels.problem import Problem
from jax_kernels.records import Inputs, Saved
from jax_kernels.target import MIB

_MOST_QUERIES, _FEWEST_KEYS = 32, 512  # beyond these, a contiguous cache is better left to the training kernel
_STEP_BYTES = 8 * MIB  # a step of the grid idles for about 700 cycles, and this takes 9,000 or more to arrive
_MOST_BLOCKS, _MOST_INTERPRETED_TILES = 32, 4  # of the keys, in a step
_MOST_SCORES = 640  # registers, in a step


class _Sizes(NamedTuple):
    heads: int  # key heads in a unit
    rows: int  # of each
    slots: int  # tiles in a step
    units: int  # whose lists fit in SMEM together


def serves(problem: Problem, inputs: Inputs) -> bool:
    key, scope = inputs.key, problem.scope
    if problem.address is Paged:
        is_suited = key.shape[1] % 16 == 0
    else:
        is_suited = problem.address is Contiguous and scope.q_len <= _MOST_QUERIES and scope.kv_len >= _FEWEST_KEYS
    has_whole_tiles = key.shape[3] % 16 == inputs.value.shape[3] % 16 == 0
    return is_suited and has_whole_tiles and key.dtype != np.float16 and min(_sizes(problem, inputs)) > 0


def _sizes(problem: Problem, inputs: Inputs) -> _Sizes:
    """One is 0 if the chip has no room."""
    scope, chip, key, is_pool = problem.scope, problem.target.chip, inputs.key, problem.address.is_pool
    kv_heads = problem.address(key, inputs.pages).shape[1]
    rows = ceil_div(inputs.query.shape[1] // kv_heads * scope.q_len, SUBLANES) * SUBLANES
    widths = sum(filled_width(x.shape[3]) for x in (key, inputs.value))
    nodes = {node for expr in problem.terms.exprs for node in expr.walk()}
    tables = len(
        {arg for node in nodes if "kv" in node.reads for arg in node.args if "kv" not in arg.reads and arg.reads}
    )
    by_pair = sum((node.is_take or node.op == "pair") and "kv" in node.reads for node in nodes)
    of_tile = CELL * (widths * key.dtype.itemsize + 4 * rows * by_pair)
    of_head, of_tables = 2 * rows * (4 * widths + 8 * CELL), 8 * rows * tables * CELL  # twice, as every block is
    of_head += of_tables * any(node.op == "h" for node in nodes)
    most = min((chip.vmem_bytes * 2 // 5 - of_tables) // of_head, chip.vmem_bytes // 8 // of_tile)
    shares_list = is_pool or "h" not in problem.terms.mask.reads
    heads = max((n for n in range(1, kv_heads + 1 if shares_list else 2) if kv_heads % n == 0 and n <= most), default=0)
    if not heads or (is_pool and heads < kv_heads):
        return _Sizes(0, rows, 0, 0)
    slots = min(
        min(_STEP_BYTES, chip.vmem_bytes // 8) // (heads * of_tile),
        _MOST_SCORES * SUBLANES // (heads * rows),
        _MOST_BLOCKS * (math.gcd(key.shape[1], CELL) if is_pool else CELL) // CELL,
        _MOST_BLOCKS if problem.target.platform == "tpu" else _MOST_INTERPRETED_TILES,
    )
    slots = 1 << max(slots, 1).bit_length() >> 1
    words = (
        ceil_div(scope.kv_len, CELL) * (1 + 1 / slots)
        + (0 if inputs.pages is None else inputs.pages.shape[1])
        + slots
        + 3
    )
    return _Sizes(heads, rows, slots, int(0.45 * chip.smem_bytes / 4 / words))


def forward(problem: Problem, inputs: Inputs) -> Saved:
    batch, heads, q_len, _ = inputs.query.shape
    out, row_max, row_sum = (
        x.reshape(batch, -1, *x.shape[2:])[:, :, : heads // problem.address(inputs.key, inputs.pages).shape[1] * q_len]
        for x in _Decoding(problem, inputs).run()
    )
    row_max, row_sum = (x[..., 0].reshape(batch, heads, q_len) for x in (row_max, row_sum))
    out = out[..., : inputs.value.shape[3]].reshape(batch, heads, q_len, -1) * softmax.normaliser(row_sum)[..., None]
    if inputs.sinks is None:
        return Saved(out, row_max, row_sum)
    sinks = softmax.begin(problem.terms, inputs.sinks[None, :, None])
    return merged(problem.terms, Saved(out, row_max, row_sum), Saved(0.0, *sinks))


class _Place(NamedTuple):
    """Of a step of the grid."""

    unit: Array  # within the launch
    first: Array  # slot of its list
    count: Array  # of that list


class _Decoding:
    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self.target, self.scope, self.size = problem.target, problem.scope, _sizes(problem, inputs)
        scope, size, mask = self.scope, self.size, problem.terms.mask
        kv_heads = problem.address(inputs.key, inputs.pages).shape[1]
        group, self._per_example = scope.heads // kv_heads, kv_heads // size.heads
        self._caches = [decode_keys.of(x, size.heads, problem.address.is_pool) for x in (inputs.key, inputs.value)]

        some = Classifier(mask, scope, scope.q_len, CELL).classify()[0]
        some = jnp.reshape(some, (len(some), min(some.shape[1], self._per_example), -1, some.shape[3])).any(2)
        lists = planner.compacted(problem.target, some.reshape(-1, some.shape[2])).reshape(some.shape)
        if scope.heads_alike(mask) % (size.heads * group) == 0:
            mask = pair_tables.without_whole_tiles(mask, scope, scope.q_len)
        self._is_mask_shared = "h" not in mask.reads
        tables = decode_tables.cut([mask, *problem.terms.exprs[1:]], scope, group)
        self.terms = problem.terms.with_exprs(*tables.exprs)
        of_keys = ((side, getattr(tables, side)) for side in ("keys", "pairs"))
        self._by_tile = {side: decode_tables.by_tile(x, size.heads) for side, x in of_keys if x is not None}
        self._pair_tables = 0 if tables.pairs is None else tables.pairs.shape[2]

        def of_units(x: Array, count: int) -> Array:
            """From [B or 1, `count` or 1, ...] to [units, the share of each, ...]."""
            x = jnp.broadcast_to(x, (scope.batch, count, *x.shape[2:]))
            return x.reshape(scope.batch * self._per_example, -1, *x.shape[2:])

        self._of_units = {
            "lists": of_units(lists, self._per_example),
            "counts": of_units(some.sum(2, dtype=jnp.int32), self._per_example),
            "query": of_units(pad_to_multiple(decode_tables.in_rows(inputs.query, group), CELL), kv_heads),
        }
        if inputs.pages is not None:
            self._of_units["pages"] = inputs.pages
        if tables.rows is not None:
            rows = tables.rows.reshape(*tables.rows.shape[:2], -1, 1)
            count = max(rows.shape[1], self._per_example)
            self._of_units["rows"] = of_units(jnp.broadcast_to(rows, (*rows.shape[:3], CELL)), count)

    def run(self) -> list[Array]:
        """The sums of the weighted values, the maxima and the sums of the weights, as [units, heads, rows, lanes]."""
        units = len(self._of_units["lists"])
        launches = ceil_div(units, self.size.units)
        if launches == 1:
            return self._launch(jnp.zeros(1, jnp.int32), self._of_units)
        share = ceil_div(units, launches)
        parts = {k: pad_to_multiple(x, share, 0).reshape(-1, share, *x.shape[1:]) for k, x in self._of_units.items()}
        results = lax.map(lambda x: self._launch(*x), (jnp.arange(0, units, share, jnp.int32)[:, None], parts))
        return [x.reshape(-1, *x.shape[2:])[:units] for x in results]

    def _launch(self, first_unit: Array, given: dict[str, Array]) -> list[Array]:
        size, (units, _, tiles) = self.size, given["lists"].shape
        cores = self.target.chip.cores if units % self.target.chip.cores == 0 else 1
        steps = jnp.maximum(lax.div(given["counts"] + (size.slots - 1), size.slots), 1).reshape(cores, -1)
        ends, room = jnp.cumsum(steps, 1), units // cores * ceil_div(tiles, size.slots)
        owners = (ends[:, :-1, None] <= jnp.arange(room, dtype=jnp.int32)).sum(1, dtype=jnp.int32)
        fills = given["counts"] > jnp.arange(size.slots, dtype=jnp.int32)
        lenders = lax.cummax(
            jnp.where(fills, jnp.arange(units, dtype=jnp.int32)[:, None], 0)
        )  # the last to fill a slot
        scalars = {"first_unit": first_unit, "starts": ends - steps, "owners": owners, "lenders": lenders}
        scalars |= {name: given[name] for name in ("lists", "counts", "pages") if name in given}

        def place(core: Array, step: Array, smem: SimpleNamespace) -> _Place:
            unit = core * (units // cores) + smem.owners[core * room + step]
            return _Place(unit, (step - smem.starts[unit]) * size.slots, smem.counts[unit])

        def spec(shape: tuple[Any, ...], index: Callable[[_Place, SimpleNamespace], Any]) -> pl.BlockSpec:
            def index_map(core: Array, step: Array, *refs: Any) -> Any:
                smem = SimpleNamespace(**dict(zip(scalars, refs, strict=True)))
                return index(place(core, step, smem), smem)

            return pl.BlockSpec(shape, index_map)

        def of_unit(x: Any) -> pl.BlockSpec:
            return spec((x.shape[0] // units, *x.shape[1:]), lambda at, _: (at.unit, 0, 0))

        own = {name: given[name].reshape(-1, *given[name].shape[2:]) for name in ("query", "rows") if name in given}
        blocks: dict[str, list[Any]] = {name: [(x, of_unit(x))] for name, x in own.items()}
        for name, (array, shape, pieces, index) in self._of_tiles().items():
            where = (functools.partial(self._fetched, index, *divmod(n, pieces)) for n in range(size.slots * pieces))
            blocks[name] = [(array, spec(shape, index)) for index in where]
        lanes = filled_width(self._caches[1].width), CELL, CELL
        outputs = [jax.ShapeDtypeStruct((units * size.heads, size.rows, n), jnp.float32) for n in lanes]
        scratch = [cache.scratch(size.slots) for cache in self._caches]
        lists = {**blocks, "outputs": outputs, "key_scratch": scratch[0], "value_scratch": scratch[1]}

        def kernel(*flat: Any) -> None:
            left = iter(flat)
            refs = SimpleNamespace(**{name: next(left) for name in scalars})
            vars(refs).update({name: [next(left) for _ in items] for name, items in lists.items()})
            self._step(refs, place(pl.program_id(0), pl.program_id(1), refs))

        call = pl.pallas_call(
            kernel,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(scalars),
                grid=(cores, ends[:, -1].max()),
                in_specs=[block[1] for items in blocks.values() for block in items],
                out_specs=list(map(of_unit, outputs)),
                scratch_shapes=scratch[0] + scratch[1],
            ),
            out_shape=outputs,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary"),  # type: ignore[arg-type]
                vmem_limit_bytes=budget.vmem_limit(self.target.chip),
                disable_bounds_checks=True,  # the lists hold only valid tiles, and the table only valid pages
            ),
            interpret=self.target.interpret("tpu"),
            name="bsattn_decode",
        )
        results = call(*(x.ravel() for x in scalars.values()), *(x for items in blocks.values() for x, _ in items))
        return [x.reshape(units, size.heads, *x.shape[1:]) for x in results]

    def _of_tiles(self) -> dict[str, tuple[Array, tuple[int, ...], int, Callable[..., Any]]]:
        """What is fetched for each tile: (the array, a block's shape, the blocks in a tile, their index)."""
        found: dict[str, Any] = {
            name: (x.array, x.block, x.pieces, x.index) for name, x in zip(("key", "value"), self._caches, strict=True)
        }

        def index(shape: tuple[int, ...], rank: int, unit: Array, tile: Array, *_: Any) -> tuple[Any, ...]:
            example = lax.div(unit, self._per_example) if shape[0] > 1 else 0
            row = (example * shape[1] + (lax.rem(unit, self._per_example) if shape[1] > 1 else 0)) * shape[2] + tile
            return *[0] * (rank - 3), row, 0, 0

        for side, table in self._by_tile.items():
            ones = (1, 1) if side == "keys" else ()  # a load of single rows has a precedent at this rank
            array, at = table.reshape(*ones, -1, *table.shape[3:]), functools.partial(index, table.shape, 3 + len(ones))
            found[side] = array, (*ones, 1, *table.shape[3:]), 1, at
        return found

    def _tile(self, unit: Array, slot: Array, smem: SimpleNamespace) -> Array:
        tiles = ceil_div(self.scope.kv_len, CELL)
        return smem.lists[unit * tiles + jnp.minimum(slot, tiles - 1)]

    def _fetched(self, index: Callable[..., Any], slot: int, piece: int, at: _Place, smem: SimpleNamespace) -> Any:
        """A slot past its list's end keeps the last block that it had, so that nothing moves."""
        slots, unit = self.size.slots, smem.lenders[at.unit * self.size.slots + slot]
        last = slot + lax.div(jnp.maximum(smem.counts[unit] - 1 - slot, 0), slots) * slots
        number = jnp.where(unit == at.unit, jnp.minimum(at.first + slot, last), last)

        def page_of(place: Array) -> Array:
            width = self._of_units["pages"].shape[1]
            return smem.pages[unit * width + jnp.minimum(place, width - 1)]

        return index(smem.first_unit[0] + unit, self._tile(unit, number, smem), piece, page_of)

    def _step(self, refs: SimpleNamespace, at: _Place) -> None:
        @pl.when(at.first == 0)
        def _() -> None:
            state = softmax.begin(self.terms, jnp.full((self.size.rows, CELL), -jnp.inf, jnp.float32))
            for head in range(self.size.heads):
                refs.outputs[0][head] = jnp.zeros(refs.outputs[0].shape[1:], jnp.float32)
                refs.outputs[1][head], refs.outputs[2][head] = state

        left, slots = at.count - at.first, self.size.slots
        sizes = [slots, *[slots // 2] * (self.size.heads == 1 and slots > 4), slots // 4, 0]  # for the ends of lists
        for size, fewer in itertools.pairwise(dict.fromkeys(sizes)):
            is_due = left > fewer if size == slots else (left > fewer) & (left <= size)
            pl.when(is_due)(functools.partial(self._accumulate, refs, at, size))

    def _accumulate(self, refs: SimpleNamespace, at: _Place, slots: int) -> None:
        terms, cell, (totals, maxima, sums) = self.terms, (self.size.rows, CELL), refs.outputs
        lanes = lax.broadcasted_iota(jnp.int32, cell, 1)
        kv = jnp.concatenate([self._tile(at.unit, at.first + slot, refs) * CELL + lanes for slot in range(slots)], 1)
        ends = [jnp.full(cell, jnp.where(at.first + slot < at.count, self.scope.kv_len, 0)) for slot in range(slots)]

        def leaf(head: int, node: Expr) -> Array:
            return kv if node.op == "kv" else node.value.decode(self._feature(refs, head, slots, node))

        @functools.cache
        def mask_of(head: int) -> tuple[Array, Array]:
            """(the pairs that attend, 1.0 for each key that is in one)."""
            allowed = kv < jnp.concatenate(ends, 1)
            if terms.mask != TRUE:
                allowed &= evaluate(terms.mask, functools.partial(leaf, head))
            return allowed, jnp.where(allowed, 1.0, 0.0).max(0, keepdims=True)

        key, value = self._caches
        keys = key.each_head(refs.key[: slots * key.pieces], refs.key_scratch)
        values = value.each_head(refs.value[: slots * value.pieces], refs.value_scratch)
        # The compiler keeps products in program order, so all scores are asked for before the first softmax.
        products = [matmul(refs.query[0][head], x, (1, 0 if key.is_turned else 1)) for head, x in enumerate(keys)]
        for head, own in enumerate(values):
            (allowed, is_seen), of_head = mask_of(0 if self._is_mask_shared else head), functools.partial(leaf, head)
            logits, state = softmax.logits(terms, of_head, products[head], allowed), Running(maxima[head], sums[head])
            (maxima[head], sums[head]), weights, decay = softmax.advance(terms, state, logits, 1, spread=_spread)
            (weights,) = softmax.dropped(terms, of_head, weights)
            words = pltpu.bitcast(own if value.is_turned else own.T, jnp.int32)  # a hidden value may hold anything
            columns = pltpu.bitcast(jnp.where(jnp.broadcast_to(is_seen, words.shape) > 0, words, 0), own.dtype)
            update = matmul(weights.astype(own.dtype), columns, (1, 1))
            totals[head] = _spread(decay, update) * totals[head] + update

    def _feature(self, refs: SimpleNamespace, head: int, slots: int, node: Expr) -> Array:
        side, number, rows = node.value.side, node.value.number, self.size.rows
        if side == "rows":
            return jnp.concatenate(
                [refs.rows[0][head % refs.rows[0].shape[0], pl.ds(number * rows, rows), :]] * slots, 1
            )
        if side == "keys":
            parts = (ref[0, 0, 0, pl.ds(number, 1), :] for ref in refs.keys[:slots])
            return jnp.concatenate([jnp.broadcast_to(part, (rows, CELL)) for part in parts], 1)
        first = (head * self._pair_tables + number) * rows % refs.pairs[0].shape[1]
        return jnp.concatenate([ref[0, pl.ds(first, rows), :] for ref in refs.pairs[:slots]], 1)


def _spread(statistic: Array, over: Array) -> Array:
    """Each of its 128 lanes holds the row's value."""
    return jnp.concatenate([statistic] * (over.shape[1] // CELL), 1)
