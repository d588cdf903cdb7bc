"""Launches the kernels for lists of keys, one owner and one chunk at a time. `list_plan` explains the words.

A launch visits the bands that have work in its chunk, and updates their float32 totals in place. All sums go in the
order of the sheets, so they are the same on every run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jax_kernels.arrays import Array, pad_to_multiple
from jax_kernels.backends import softmax
from jax_kernels.backends.tpu import budget, list_plan, list_steps
from jax_kernels.backends.tpu.launch import like
from jax_kernels.backends.tpu.layouts import kernel_dtype
from jax_kernels.backends.tpu.list_keys import InPieces, InRecords
from jax_kernels.backends.tpu.list_plan import FIELD
from jax_kernels.backends.tpu.steps import repeat
from jax_kernels.backends.tpu.tiling import CELL, filled_width
from jax_kernels.expr import features
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved


def forward(problem: Problem, inputs: Inputs) -> Saved:
    walk, shape = _Walk(problem, inputs, is_backward=False), inputs.query.shape[:3]
    sinks = jnp.full(shape, -jnp.inf if inputs.sinks is None else inputs.sinks[:, None], jnp.float32)

    def finish(total: Array, fields: Array) -> Saved:
        row_max, row_sum = (walk.from_units(fields[..., n * FIELD, None]) for n in range(2))
        out = walk.from_units(total[..., : inputs.value.shape[3]]) * softmax.normaliser(row_sum)
        return Saved(out.astype(problem.result_dtype(inputs.query)), row_max[..., 0], row_sum[..., 0])

    saved = walk.run({"query": inputs.query}, softmax.begin(problem.terms, sinks), inputs.value.shape[3], finish)
    return Saved(*(x.reshape(*shape, *x.shape[3:]) for x in saved))


def backward(problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
    walk, query, scale = _Walk(problem, inputs, is_backward=True), inputs.query, problem.terms.scale
    delta = (saved.out.astype(jnp.float32) * cotangents.d_out.astype(jnp.float32)).sum(-1) - cotangents.d_lse

    def finish(total: Array, *sums: Array) -> list[Array]:
        d_key, d_value = walk.keys.restored(sums)
        return [walk.from_units(total[..., : query.shape[3]]) * scale, d_key * scale, d_value]

    statistics, dtype = (saved.row_max, softmax.normaliser(saved.row_sum), delta), problem.result_dtype(query)
    shares = query.shape[1] // inputs.key.shape[1] // walk.lists.group  # owners on one key head
    dtypes = dtype, *[jnp.float32 if shares > 1 else dtype] * 2
    d_query, *of_owners = walk.run(
        {"query": query, "d_out": cotangents.d_out},
        statistics,
        query.shape[3],
        lambda *sums: [x.astype(own) for x, own in zip(finish(*sums), dtypes, strict=True)],
    )
    d_key, d_value = (
        _summed(x.reshape(-1, shares, *x.shape[1:])).reshape(len(query), -1, *x.shape[1:]) for x in of_owners
    )
    return Gradients(d_query.reshape(query.shape), d_key, d_value)


def _summed(parts: Array) -> Array:
    """Over the second axis."""
    return parts.sum(1) if parts.shape[1] > 1 else parts.squeeze(1)


class _Walk:
    def __init__(self, problem: Problem, inputs: Inputs, is_backward: bool) -> None:
        size, scope = list_plan.sizes(problem, inputs, is_backward), problem.scope
        assert size is not None
        assert problem.lists is not None
        self._size, self.lists, self._scope, self._target = size, problem.lists, scope, problem.target
        self._is_backward, self._dtype = is_backward, kernel_dtype(inputs.query)
        self._sheets = list_plan.Sheets(problem.lists, size, scope.kv_len, problem.target)
        cut = features.cut(problem.terms.exprs, scope, 1, 1)
        self._terms, self._features = problem.terms.with_exprs(*cut.exprs), cut.q
        self._key_heads = scope.batch * inputs.key.shape[1]

        def by_head(x: Array) -> Array:
            x = jnp.broadcast_to(x, (scope.batch, inputs.key.shape[1], *x.shape[2:]))
            return x.reshape(self._key_heads, *x.shape[2:])

        key, value = (by_head(x.astype(self._dtype)) for x in (inputs.key, inputs.value))
        store = InRecords if size.is_by_query else InPieces
        self.keys = store(problem, size, key, value, None if cut.kv is None else by_head(cut.kv))

    def _in_units(self, x: Array) -> Array:
        """From an owner's [heads, Lq, width] to [bands * held units, rows, width]."""
        size = self._size
        x = pad_to_multiple(x, size.bands * size.band * self.lists.queries, 1)
        x = jnp.moveaxis(x.reshape(len(x), size.bands, size.band, -1, x.shape[2]), 0, 2)
        x = pad_to_multiple(x.reshape(size.bands, size.band, -1, x.shape[4]), size.held, 1)
        x = pad_to_multiple(pad_to_multiple(x, size.rows, 2), CELL)
        return x.reshape(-1, *x.shape[2:])

    def from_units(self, x: Array) -> Array:
        size, (group, queries) = self._size, (self.lists.group, self.lists.queries)
        x = x.reshape(size.bands, size.held, *x.shape[1:])[:, : size.band, : group * queries]
        x = jnp.moveaxis(x.reshape(-1, group, queries, x.shape[3]), 1, 0)
        return x.reshape(group, -1, x.shape[3])[:, : self._scope.q_len]

    def run(self, vectors: dict[str, Array], statistics: Any, width: int, finish: Callable[..., Any]) -> Any:
        """`finish` takes an owner's totals of this width, and then its fields or else the sums of its keys."""
        size, scope, cores = self._size, self._scope, self._target.chip.cores
        owners, shape = len(self._sheets.sheets), (scope.batch, scope.heads, scope.q_len)
        words = [lax.bitcast_convert_type(x, jnp.int32) for x in statistics] + [
            jnp.arange(scope.q_len, dtype=jnp.int32)
        ]
        words += [] if self._features is None else jnp.unstack(self._features, axis=2)
        words = [jnp.broadcast_to(x, shape) for x in words]

        has_work = self._sheets.has_work.reshape(owners, size.chunks, -1, cores).any(3)
        has_work |= size.chunks == 1  # a lone launch writes every band's totals
        numbers = jnp.arange(has_work.shape[2], dtype=jnp.int32)
        ranks = jnp.cumsum(has_work, 2, dtype=jnp.int32)
        order = jnp.minimum((ranks[:, :, None] <= numbers[:, None]).sum(3, dtype=jnp.int32), numbers[-1])

        def one_owner(given: Any) -> Any:
            key_head, order, steps, sheets, (vectors, words) = given
            rows = {name: self._in_units(x.astype(self._dtype)) for name, x in vectors.items()}
            fields = self._in_units(jnp.stack(words, -1).repeat(FIELD, -1))
            carried = {"total": jnp.zeros((*fields.shape[:2], filled_width(width)), jnp.float32)}
            (rows if self._is_backward else carried)["fields"] = lax.bitcast_convert_type(fields, jnp.float32)

            def one_chunk(before: list[Array], at: Any) -> tuple[list[Array], list[Array]]:
                chunk, order, steps = at
                scalars = jnp.stack([chunk, key_head * size.chunks + chunk]), order
                results = self._launch(scalars, steps, sheets, rows, dict(zip(carried, before, strict=True)))
                return results[: len(carried)], [x.reshape(cores, -1, *x.shape[1:]) for x in results[len(carried) :]]

            chunks = jnp.arange(size.chunks, dtype=jnp.int32), order, jnp.maximum(steps, 1)
            if size.chunks == 1:
                after, sums = one_chunk(list(carried.values()), [x[0] for x in chunks])
                return finish(*after, *(_summed(x[None]) for x in sums))
            after, sums = lax.scan(one_chunk, list(carried.values()), chunks)
            return finish(*after, *map(_summed, sums))

        by_owner = jax.tree.map(lambda x: x.reshape(owners, -1, *x.shape[2:]), (vectors, words))
        key_heads = jnp.arange(owners, dtype=jnp.int32) // (owners // self._key_heads)
        return lax.map(one_owner, (key_heads, order, ranks[..., -1], self._sheets.sheets, by_owner))

    def _launch(
        self,
        scalars: tuple[Array, Array],
        steps: Array,
        sheets: Array,
        rows: dict[str, Array],
        carried: dict[str, Array],
    ) -> list[Array]:
        """The scalars are (the chunk, and its number among all heads'), and the bands that have work."""
        size, cores = self._size, self._target.chip.cores

        def of_band(x: Array) -> pl.BlockSpec:
            return pl.BlockSpec(
                (size.held, *x.shape[1:]), lambda core, step, _, order: (order[step] * cores + core, 0, 0)
            )

        def of_sheet(core: Array, step: Array, chunk: Any, order: Any) -> tuple[Any, ...]:
            return 0, 0, (chunk[0] * size.bands if len(sheets) > 1 else 0) + order[step] * cores + core, 0, 0

        flat = sheets.reshape(1, 1, -1, 1, sheets.shape[2])
        inputs = {"sheet": (flat, pl.BlockSpec((None, 1, 1, *flat.shape[3:]), of_sheet, memory_space=pltpu.SMEM))}
        inputs |= {name: (x, of_band(x)) for name, x in rows.items()}
        for name, x in self.keys.arrays.items():
            spec = pl.BlockSpec(
                x.shape[1:], lambda core, step, chunk, _: (chunk[1], 0, 0), pipeline_mode=pl.Buffered(1)
            )
            inputs[name] = x.reshape(-1, *x.shape[2:]), spec
        aliases = {}
        for number, (name, x) in enumerate(carried.items()):
            if size.chunks > 1 or name != "total":
                aliases[len(scalars) + len(inputs)], inputs[f"{name}_before"] = number, (x, of_band(x))
        outputs = {name: (like(x), of_band(x)) for name, x in carried.items()}
        for name, shape in self.keys.sums.items() if self._is_backward else ():
            whole = jax.ShapeDtypeStruct((cores * shape[0], *shape[1:]), jnp.float32)
            outputs[name] = whole, pl.BlockSpec(shape, lambda core, *_: (core, 0, 0), pipeline_mode=pl.Buffered(1))
        scratch = dict(list(self.keys.scratch.items())[: 1 + self._is_backward])

        def kernel(chunk: Any, _: Any, *given: Any) -> None:
            refs = SimpleNamespace(chunk=chunk[0], **dict(zip([*inputs, *outputs, *scratch], given, strict=True)))
            for name in carried:
                _begin(getattr(refs, name), getattr(refs, f"{name}_before", None), size.turn)
            for name in list(outputs)[len(carried) :]:
                pl.when(pl.program_id(1) == 0)(functools.partial(_begin, getattr(refs, name), None, 1))
            step = list_steps.backward if self._is_backward else list_steps.forward
            self._sheets.each_step(refs.sheet, refs.chunk, functools.partial(step, self._terms, self.keys, refs))

        call = pl.pallas_call(
            kernel,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(scalars),
                grid=(cores, steps),
                in_specs=[spec for _, spec in inputs.values()],
                out_specs=[spec for _, spec in outputs.values()],
                scratch_shapes=list(scratch.values()),
            ),
            out_shape=[x for x, _ in outputs.values()],
            input_output_aliases=aliases,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary"),  # type: ignore[arg-type]
                vmem_limit_bytes=budget.vmem_limit(self._target.chip),
                disable_bounds_checks=True,  # a sheet names only units and keys that are in VMEM, whatever was chosen
            ),
            interpret=self._target.interpret("tpu"),
            name="bsattn_lists_backward" if self._is_backward else "bsattn_lists_forward",
        )
        return list(call(*scalars, *(x for x, _ in inputs.values())))


def _begin(ref: Any, before: Any, count: int) -> None:
    """Fills an output's block with what came before, or with zeros, `count` of its first axis at a time."""

    def turn(number: Array) -> None:
        at = pl.ds(number * count, count)
        if before is None:
            for n in range(count):
                ref[number * count + n] = jnp.zeros(ref.shape[1:], jnp.float32)
        else:
            ref[at] = before[at]

    repeat(ref.shape[0] // count, turn)
