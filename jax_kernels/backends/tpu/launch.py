"""What the forward and backward launches share: the plan, the grid, and how blocks are fetched.

The grid is (example and key head, stack of query heads, block-COO step). Arrays have examples and heads on one axis.
`layouts` gives their other axes, and a statistic's are [strips, 1, 128].
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array, bytes_of, namespace, pad_to_multiple
from jax_kernels.backends.tpu import biases, budget, grid, ladder, layouts, pair_tables
from jax_kernels.backends.tpu.layouts import TokensDown
from jax_kernels.backends.tpu.tiling import CELL, Tiling
from jax_kernels.expr import features
from jax_kernels.plan import typical
from jax_kernels.problem import Problem


class Block(NamedTuple):
    array: Any  # a ShapeDtypeStruct for an output
    spec: Any  # its pl.BlockSpec


class Point(NamedTuple):
    """Of the grid, in units of blocks."""

    key_head: Array  # over all examples
    stack: Array  # likewise
    chunk: Array
    band: Array
    sheet: Array | None = None
    slot: Array | None = None  # of the partial results


class Launch:
    def __init__(self, problem: Problem, tiling: Tiling, group: int, widths: tuple[int, int]) -> None:
        self.tiling, self.group = tiling, group
        self.scope = scope = problem.scope
        self.target, self.result_dtype = problem.target, problem.result_dtype
        self._key_heads = scope.heads // group
        self._stacks = group // tiling.row.stack

        self.queries, self.outs = (
            layouts.of(scope.q_len, n, tiling.band_strips, tiling.row.q_multiple) for n in widths
        )
        self.keys, self.values = (layouts.of(scope.kv_len, n, tiling.chunk_tiles, CELL) for n in widths)

        mask, *others = problem.terms.exprs
        self._grid, schedule = grid.planned(mask, scope, problem.target, tiling)
        self.stride = self._grid.stride
        self._chunks = len(self._grid.coordinates.chunk)
        self.is_chunked = self._chunks > 1
        self.slots = self._grid.slots
        self._pairs = typical.scheduled_pairs(mask, scope, tiling.row.q_tile, CELL)
        self.clear_slots: dict[int, int] = {}  # of each masked size; known only for a plan made on the host
        if mask.is_static and schedule is not None:
            lists = ladder.abreast(schedule.full, schedule.count, tiling.row.abreast)
            self.clear_slots = tiling.ladder.clear_slots(*lists)
        tables = pair_tables.build(mask, scope, tiling.row.q_tile)
        cut = features.cut([tables.mask, *others], scope, tiling.row.q_multiple, CELL)
        self.terms = problem.terms.with_exprs(*cut.exprs)
        self.biases = {bias: biases.LAYOUTS[bias.kind](bias, self) for bias in self.terms.biases}
        self.learned = [self.biases[bias] for bias in self.terms.learned]
        self._mask_blocks = dict(self._blocks_of_mask(tables, cut))

    def per_query(self, array: Any, layout: TokensDown | None = None) -> Block:
        """With no layout, it is a statistic."""
        if layout is None:
            shape = (self.tiling.row.stack, self.tiling.band_strips, *array.shape[2:])
            return Block(array, self._spec(shape, lambda at: (at.stack, at.band, 0, 0)))
        shape = (self.tiling.row.stack, *layout.block())
        return Block(array, self._spec(shape, lambda at: (at.stack, *layout.index(at.band))))

    def per_key(self, array: Any, layout: TokensDown) -> Block:
        is_shared = array.shape[0] < self.scope.batch * self._key_heads  # by the examples

        def index(at: Point) -> Any:
            return lax.rem(at.key_head, array.shape[0]) if is_shared else at.key_head, *layout.index(at.chunk)

        return Block(array, self._spec((None, *layout.block()), index))

    def summed_over_chunks(self, name: str, layout: TokensDown, dtype: Any) -> tuple[dict[str, Block], ...]:
        """(inputs, the output, other outputs) for a result of the queries.

        If few bands meet several chunks, only those have `slots` for their float32 partial results.
        """
        heads = self.scope.batch * self.scope.heads
        result = self.per_query(
            layout.like(heads, jnp.float32 if self.is_chunked and not self.slots else dtype), layout
        )
        if not self.is_chunked:
            return {}, {name: result}, {}
        zeros = jnp.zeros(result.array.shape, result.array.dtype)
        if not self.slots:
            return {f"{name}_before": result._replace(array=zeros)}, {name: result}, {}
        partial = jnp.zeros((heads, self.slots * layout.count, layout.tile[1 - layout.axis], CELL), jnp.float32)
        spec = self._spec(
            (self.tiling.row.stack, layout.count, *partial.shape[2:]), lambda at: (at.stack, at.slot, 0, 0)
        )
        inputs = {f"{name}_before": self.in_hbm(zeros), "partial_before": Block(partial, spec)}
        return inputs, {name: result}, {"partial": Block(like(partial), spec)}

    def per_head_key(self, array: Any) -> Block:
        """For what each query head has of each key."""
        shape = (self.tiling.row.stack, self.tiling.chunk_tiles, *array.shape[2:])
        return Block(array, self._spec(shape, lambda at: (at.stack, at.chunk, 0, 0)))

    def per_pair(self, array: Array) -> Block:
        shape = (self.tiling.band_strips * CELL, self.tiling.chunk_tiles * CELL)
        return self._per_group(array, shape, lambda at: (at.band, at.chunk))

    def in_hbm(self, array: Any) -> Block:
        """The grid fetches none of it."""
        return Block(array, pl.BlockSpec(memory_space=pl.ANY))

    def point(self, refs: SimpleNamespace) -> Point:
        """Inside a kernel, outside its loops."""
        return Point(pl.program_id(0), pl.program_id(0) * self._stacks + pl.program_id(1), refs.chunk, refs.band)

    def per_strip_scratch(self, height: int) -> Any:
        return pltpu.VMEM((self.tiling.row.stack, self.tiling.band_strips, height, CELL), jnp.float32)

    def run(
        self,
        kernel: Callable[[Launch, SimpleNamespace], None],
        inputs: Mapping[str, Block],
        outputs: Mapping[str, Block],
        scratch: Mapping[str, Any],
        *,
        name: str,
        sums_over_queries: bool,
        summed_widths: int,
    ) -> list[Array]:
        """Calls `kernel(self, refs)`; `refs` has the blocks and the scratch by name, and `chunk` and `band`.

        With several chunks there is a launch for each, and it updates the outputs in place: for an output
        `x` the input `x_before` gives its first value, and shows the kernel what the last launch left. Within
        one launch a chip would fetch such a block before it was written. An output that has such an input is
        updated in place by a lone launch too.

        `summed_widths` is that of all the products that the kernel takes for a pair.
        """
        inputs, coordinates = {**self._mask_blocks, **inputs}, self._grid.coordinates
        of_biases = self.biases.values()
        scratch = {**scratch, **{key: x for layout in of_biases for key, x in layout.scratch(layout.name).items()}}
        names = [*inputs, *outputs, *scratch]
        updated = [f"{output}_before" for output in outputs]
        carried = updated if self.is_chunked else []
        prefetched = [
            name for name in ("chunk", "band", "sheet", "slot", "is_split") if getattr(coordinates, name) is not None
        ]
        aliases = {len(prefetched) + names.index(key): i for i, key in enumerate(updated) if key in inputs}
        is_shared = sums_over_queries and any(layout.is_shared for layout in self.learned)
        estimate = self._estimate([*inputs.values(), *outputs.values()], summed_widths)

        def body(chunk: Any, band: Any, *refs: Any) -> None:
            named = SimpleNamespace(chunk=chunk[0], band=band[pl.program_id(2)])
            vars(named).update(zip(names, refs[len(prefetched) - 2 :], strict=True))
            named.is_split = refs[2][pl.program_id(2)] != 0 if self.slots else None
            for layout in of_biases:
                layout.fetch(named, self.point(named))
            kernel(self, named)

        def one_chunk(before: list[Array], at: grid.Coordinates) -> tuple[list[Array], None]:
            arrays = {key: block.array for key, block in inputs.items()} | dict(zip(carried, before, strict=True))
            inner = "arbitrary" if sums_over_queries or self.is_chunked else "parallel"
            call = pl.pallas_call(
                body,
                grid_spec=pltpu.PrefetchScalarGridSpec(
                    num_scalar_prefetch=len(prefetched),
                    grid=(self.scope.batch * self._key_heads, self._stacks, at.steps),
                    in_specs=[block.spec for block in inputs.values()],
                    out_specs=[block.spec for block in outputs.values()],
                    scratch_shapes=list(scratch.values()),
                ),
                out_shape=[like(x) for x in before] or [block.array for block in outputs.values()],
                input_output_aliases=aliases,
                compiler_params=pltpu.CompilerParams(
                    dimension_semantics=("arbitrary" if is_shared else "parallel", inner, inner),  # type: ignore[arg-type]
                    vmem_limit_bytes=budget.vmem_limit(self.target.chip),
                    disable_bounds_checks=True,  # the planner writes only valid tiles, whatever the mask holds
                ),
                interpret=self.target.interpret("tpu"),
                cost_estimate=estimate,
                name=name,
            )
            return list(call(*(getattr(at, name) for name in prefetched), *arrays.values())), None

        if self.is_chunked:
            first = [
                self._in_whole_blocks(inputs[key].array, x) for key, x in zip(carried, outputs.values(), strict=True)
            ]
            results = zip(lax.scan(one_chunk, first, coordinates)[0], outputs.values(), strict=True)
            return [lax.slice(result, [0] * result.ndim, block.array.shape) for result, block in results]
        only: grid.Coordinates = jax.tree.map(lambda x: x[0], coordinates)
        return one_chunk([], only._replace(steps=len(only.band)))[0]

    def _in_whole_blocks(self, array: Array, output: Block) -> Array:
        """Unlike a chip, the strict interpreter cannot write a short last block in place."""
        for axis, size in enumerate(output.spec.block_shape or () if self.target.platform != "tpu" else ()):
            array = pad_to_multiple(array, size or 1, axis)
        return array

    def _estimate(self, blocks: list[Block], summed_widths: int) -> pl.CostEstimate:
        """Of the mean launch, so that XLA can hide collectives behind it. Each array is taken to move once in all."""
        pairs = self._pairs // self._chunks
        moved = bytes_of(*(block.array for block in blocks if block.spec.block_shape)) // self._chunks
        return pl.CostEstimate(flops=2 * pairs * summed_widths, transcendentals=pairs, bytes_accessed=moved)

    def _spec(self, shape: tuple[int | None, ...], index: Callable[[Point], Any], **options: Any) -> pl.BlockSpec:
        def index_map(key_head: Array, stack: Array, step: Array, chunk: Any, *tables: Any) -> Any:
            return index(Point(key_head, key_head * self._stacks + stack, chunk[0], *(x[step] for x in tables[:3])))

        return pl.BlockSpec(shape, index_map, **options)

    def _per_group(self, array: Array, shape: tuple[int, ...], index: Callable[[Point], Any], **options: Any) -> Block:
        """For [B or 1, H or 1, ...]. The kernel sees [heads of the stack or 1, *shape]."""
        per_example, per_head = (size > 1 for size in array.shape[:2])

        def grouped(at: Point) -> Any:
            example = lax.div(at.key_head, self._key_heads) if per_example else 0
            return example, lax.rem(at.stack, self._key_heads * self._stacks) if per_head else 0, *index(at)

        return Block(array, self._spec((None, self.tiling.row.stack if per_head else 1, *shape), grouped, **options))

    def _blocks_of_mask(self, tables: pair_tables.Tables, cut: features.Cut) -> Any:
        strips, tiles = self.tiling.band_strips, self.tiling.chunk_tiles
        in_smem = partial(self._per_group, memory_space=pltpu.SMEM)
        sheets = self._grid.sheets
        yield "sheet", in_smem(sheets, (1, *sheets.shape[3:]), lambda at: (at.sheet, 0, 0))
        if cut.q is not None:
            yield "q_features", self._features(cut.q, strips, lambda at: (at.band, 0, 0))
        if cut.kv is not None:
            yield "kv_features", self._features(cut.kv, tiles, lambda at: (at.chunk, 0, 0))
        if tables.words is not None:
            words = pad_to_multiple(pad_to_multiple(tables.words, strips, axis=2), tiles, axis=4)
            words = words.reshape(*words.shape[:2], -1, strips * words.shape[3], words.shape[4] // tiles, tiles)
            words = namespace(words).swapaxes(words, 3, 4)
            words = words.reshape(*words.shape[:4], 1, -1)  # [B, H, bands, chunks, 1, strips * words * tiles]
            yield "words", in_smem(words, (1, 1, *words.shape[4:]), lambda at: (at.band, at.chunk, 0, 0))
        if tables.bits is not None:
            shape = (strips, tiles, *tables.bits.shape[4:])
            yield "bits", self._per_group(tables.bits, shape, lambda at: (at.band, at.chunk, 0, 0))
        for layout in self.biases.values():
            yield from layout.tables().items()

    def _features(self, array: Array, count: int, index: Callable[[Point], Any]) -> Block:
        by_cell = jnp.swapaxes(array.reshape(*array.shape[:3], -1, CELL), 2, 3)
        return self._per_group(by_cell, (count, *by_cell.shape[3:]), index)


def like(array: Array, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, dtype or array.dtype)
