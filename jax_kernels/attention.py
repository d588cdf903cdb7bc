"""Attention as the transports call it: `fn(options, target, *arrays) -> arrays`, with the arrays of `records`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_kernels import backends, records
from jax_kernels.arrays import Array
from jax_kernels.backends import softmax
from jax_kernels.backends.contained import Contained
from jax_kernels.backends.listed import WithLists
from jax_kernels.backends.softmax import Running
from jax_kernels.biases.wrapped import WithBiases
from jax_kernels.distributed.mapped import OnEachShard
from jax_kernels.distributed.partition import Shards
from jax_kernels.distributed.single import OnOneShard
from jax_kernels.expr import block_maps, dropout, faults
from jax_kernels.expr.nodes import SCORE, TRUE, Expr, apply
from jax_kernels.expr.parse import ARGUMENTS, Reader
from jax_kernels.expr.scope import Scope
from jax_kernels.plan import faulty, hidden
from jax_kernels.plan.faulty import WithFaults
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem, Terms
from jax_kernels.records import Cotangents, Inputs, Results, Saved
from jax_kernels.target import Target


class Options(NamedTuple):
    """The static part of a call. The expressions are in `expr.parse`'s text, and share the call's operands."""

    slots: str = "query key value"  # of the arrays, from `records.flatten`
    mask: str = "true"
    score_mod: str = '"score"'
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    backend: str = "auto"
    shards: Shards | None = None
    learned: tuple[int, ...] = ()  # the operands whose gradients the backward gives
    shard: tuple[int, int, int] | None = None  # if the arrays are those of one shard alone, its numbers
    retries: bool | None = None  # whether results with a NaN are worked out again; by default, as `_retries` says

    def sizes(self, inputs: Inputs) -> tuple[int, int, int, int]:
        """The whole call's batch, heads, queries and keys."""
        counts = self.shards if self.shards and self.shard else (1, 1, 1)
        batch, heads, q_len = (size * count for size, count in zip(inputs.query.shape[:3], counts, strict=False))
        return batch, heads, q_len, inputs.kv_len()


def pose(options: Options, target: Target, inputs: Inputs) -> Problem:
    scope, width = Scope(*options.sizes(inputs)), inputs.query.shape[3]
    reader = Reader(scope, inputs.operands, inputs.extents)
    mask = reader.read(options.mask)
    for side, extent in scope.extents.items():
        mask = apply("and", mask, apply("lt", Expr(side), extent))
    score = SCORE
    if options.softcap is not None:
        score = apply("mul", apply("tanh", apply("mul", SCORE, 1 / options.softcap)), float(options.softcap))
    keep, keep_scale = TRUE, 1.0
    if options.dropout_p:
        keep = dropout.keep(options.dropout_p, inputs.seed, scope)
        keep_scale = 1 / (1 - options.dropout_p) if options.dropout_p < 1 else 0.0
    modify = reader.read(options.score_mod, {**ARGUMENTS, "score": score})
    is_16_bit = inputs.query.dtype != jnp.float32
    terms = Terms(
        scale=width**-0.5 if options.scale is None else options.scale,
        mask=faults.unchecked(mask),
        modify=faults.unchecked(modify),
        keep=keep,
        keep_scale=keep_scale,
        in_base_2=is_16_bit,
        scales_first=is_16_bit and _backend_name(options, target, inputs) == "pallas_tpu",
        has_rough_functions=target.chip.has_rough_functions,
    )
    if any(node.is_take and "score" in node.reads for node in terms.modify.walk()):
        raise ValueError("score_mod indexes a tensor by the score, which no kernel can do; index by the positions.")
    learned = tuple(_table_of(inputs.operands[n], scope) for n in options.learned)
    return Problem(terms, scope, target, learned=learned, faults=tuple(faults.found_in(mask, modify)))


def _table_of(operand: Array, scope: Scope) -> int:
    if not any(table is operand for table in scope.tables):  # no expression reads it
        scope.tables.append(operand)
    return next(number for number, table in enumerate(scope.tables) if table is operand)


def _backend_name(options: Options, target: Target, inputs: Inputs) -> str:
    head_bytes = max(inputs.key.shape[3], inputs.value.shape[3]) * inputs.key.dtype.itemsize
    return backends.name(options.backend, target, head_bytes) if inputs.pages is None else "xla"


def _retries(options: Options, problem: Problem, inputs: Inputs) -> bool:
    """A second pass takes room in the program, and in memory, even if it never runs.

    So it is left out where no NaN can cross between sequences, or come from a key that nothing attends to: on a paged
    cache, and under a mask of positions alone that shows each key to its own query.
    """
    mask = problem.terms.mask
    if options.retries is not None:
        return options.retries
    return inputs.pages is None and not (mask.is_static and hidden.holds_on_the_diagonal(mask, problem.scope))


def _backend(options: Options, problem: Problem, inputs: Inputs) -> Any:
    target, name = problem.target, _backend_name(options, problem.target, inputs)
    of_tiles: Any = WithBiases(backends.load(name, target, "attention"))
    of_lists: Any = WithBiases(backends.load("xla", target, "lists"))
    if _retries(options, problem, inputs):
        of_tiles, of_lists = Contained(of_tiles, TILE if name == "pallas_tpu" else 1), Contained(of_lists, 1)
    if options.shards is None and inputs.pages is None:
        return WithFaults(WithLists(of_tiles, of_lists, is_xla=name == "xla"))
    block_maps.check(problem.terms.mask, problem.scope)
    backend = WithFaults(of_tiles)
    if options.shards is None:
        return backend
    return OnOneShard(backend, options.shards, options.shard) if options.shard else OnEachShard(backend, options.shards)


def forward(options: Options, target: Target, *arrays: Array) -> Results:
    """From `Inputs`."""
    inputs = records.unflatten(Inputs, options.slots, arrays)
    problem = pose(options, target, inputs)
    problem = replace(problem, faults=faulty.undecided(problem.faults, problem.scope))
    saved: Saved = _backend(options, problem, inputs).forward(problem, inputs)
    return Results(lse=softmax.log_sum_exp(problem.terms, Running(saved.row_max, saved.row_sum)), **saved._asdict())


def backward(options: Options, target: Target, *arrays: Array) -> list[Array]:
    """From `Inputs`, `Saved` and `Cotangents`, the flattened `Gradients`."""
    inputs = records.unflatten(Inputs, options.slots, arrays)
    saved = records.unflatten(Saved, options.slots, arrays)
    cotangents = records.unflatten(Cotangents, options.slots, arrays)
    problem = replace(pose(options, target, inputs), faults=())
    gradients = _backend(options, problem, inputs).backward(problem, inputs, saved, cotangents)
    if inputs.sinks is not None:
        gradients = gradients._replace(sinks=_sink_gradient(problem.terms, inputs.sinks, saved, cotangents))
    of_operands = zip(gradients.operands, options.learned, strict=True)
    gradients = gradients._replace(
        key=_of_all_examples(gradients.key, inputs.key),
        value=_of_all_examples(gradients.value, inputs.value),
        operands=tuple(gradient.astype(inputs.operands[number].dtype) for gradient, number in of_operands),
    )
    return records.flatten(gradients)[1]


def _of_all_examples(gradient: Array, like: Array) -> Array:
    if gradient.shape == like.shape:
        return gradient
    return gradient.sum(0, jnp.float32, keepdims=True).astype(like.dtype)


def _sink_gradient(terms: Terms, sinks: Array, saved: Saved, cotangents: Cotangents) -> Array:
    weight = softmax.sink_weight(terms, Running(saved.row_max, saved.row_sum), sinks[None, :, None])
    delta = (saved.out.astype(jnp.float32) * cotangents.d_out.astype(jnp.float32)).sum(-1) - cotangents.d_lse
    return -(weight * delta).sum(-1)
