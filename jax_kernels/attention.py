"""Attention as the transports call it: `fn(options, target, *arrays) -> arrays`, with the arrays of `records`."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from jax_kernels import addressing, backends, records
from jax_kernels.addressing.contiguous import Contiguous
from jax_kernels.arrays import Array
from jax_kernels.backends import Backend, Kernels, softmax
from jax_kernels.backends.softmax import Running
from jax_kernels.biases.separation import WithBiases
from jax_kernels.compose.bands import InBands
from jax_kernels.compose.bricks import InBricks
from jax_kernels.compose.contained import Contained
from jax_kernels.compose.lists import WithLists
from jax_kernels.compose.shards import OnEachShard, OnOneShard
from jax_kernels.expr import dropout, faults
from jax_kernels.expr.nodes import TRUE, Expr, apply
from jax_kernels.expr.parse import Reader
from jax_kernels.expr.scope import Scope
from jax_kernels.plan import faulty, hidden
from jax_kernels.plan.faulty import WithFaults
from jax_kernels.plan.planner import TILE
from jax_kernels.problem import Problem, Terms
from jax_kernels.records import Cotangents, Inputs, Results, Saved
from jax_kernels.target import Shards, Target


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
    address: str = "contiguous"  # of the keys and the values: a module of `addressing`
    retries: bool | None = None  # whether results with a NaN are worked out again; by default, as `_retries` says

    def sizes(self, inputs: Inputs) -> tuple[int, int, int, int]:
        """The whole call's batch, heads, queries and keys."""
        if self.shards and self.shards.sizes:
            return self.shards.sizes  # type: ignore[return-value]
        counts = self.shards[:3] if self.shards and self.shards.is_local else (1, 1, 1)
        batch, heads, q_len = (size * count for size, count in zip(inputs.query.shape[:3], counts, strict=True))
        return batch, heads, q_len, addressing.load(self.address)(inputs.key, inputs.pages).shape[2]


def pose(options: Options, target: Target, inputs: Inputs) -> Problem:
    scope, width = Scope(*options.sizes(inputs)), inputs.query.shape[3]
    reader = Reader(scope, inputs.operands, inputs.extents)
    mask = reader.read(options.mask)
    for side, extent in scope.extents.items():
        mask = apply("and", mask, apply("lt", Expr(side), extent))
    keep, keep_scale = TRUE, 1.0
    if options.dropout_p:
        keep = dropout.keep(options.dropout_p, inputs.seed, scope)
        keep_scale = 1 / (1 - options.dropout_p) if options.dropout_p < 1 else 0.0
    modify = reader.read_score(options.score_mod, options.softcap)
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
    found = tuple(faults.found_in(mask, modify))
    return Problem(terms, scope, target, learned=learned, faults=found, address=addressing.load(options.address))


def _table_of(operand: Array, scope: Scope) -> int:
    if not any(table is operand for table in scope.tables):  # no expression reads it
        scope.tables.append(operand)
    return next(number for number, table in enumerate(scope.tables) if table is operand)


def _backend_name(options: Options, target: Target, inputs: Inputs) -> str:
    head_bytes = max(inputs.key.shape[-1], inputs.value.shape[-1]) * inputs.key.dtype.itemsize
    return backends.name(options.backend, target, head_bytes)


def _retries(options: Options, problem: Problem, decodes: bool) -> bool:
    """A second pass takes room in the program, and in memory, even if it never runs.

    So it is left out where no NaN can cross between sequences, or come from a key that nothing attends to: in decoding
    one sequence to an example, and under a mask of positions alone that shows each key to its own query.
    """
    mask, scope = problem.terms.mask, problem.scope
    if options.retries is not None:
        return options.retries
    if decodes:
        may_pack = any(node.is_pairwise and (node.op == "eq" or node.is_take) for node in mask.walk())
        return may_pack and scope.q_len > 1 and not problem.address.is_pool
    return not (mask.is_static and hidden.holds_on_the_diagonal(mask, scope))


def _composed(options: Options, problem: Problem, inputs: Inputs, is_forward: bool) -> tuple[Backend, Problem, Inputs]:
    """The kernels inside all that the call needs, and the call in a form that they can read."""
    name = _backend_name(options, problem.target, inputs)
    if problem.address.is_pool and not backends.attention(name).decodes(problem, inputs):
        if options.backend != "auto":
            raise ValueError(
                f"the backend {name!r} reads pages of a multiple of 16 tokens, in bfloat16 or float32, with widths "
                f"of a multiple of 16, if a tile of all heads fits on the chip, and got {inputs.key.dtype} "
                f'{list(inputs.key.shape)}; pass backend="auto".'
            )
        name, problem = "xla", replace(problem, terms=replace(problem.terms, scales_first=False))
    kernels = backends.attention(name)
    decodes = is_forward and kernels.decodes(problem, inputs)
    retries = _retries(options, problem, decodes)

    def around(kernels: Kernels, stride: int = 1, in_bands: bool = False) -> Backend:
        backend: Backend = InBands(WithBiases(kernels)) if in_bands else WithBiases(kernels)
        return Contained(backend, stride) if retries else backend

    needs_order = not kernels.GATHERS and not decodes
    if needs_order:
        key, value = (problem.address(x, inputs.pages).in_order(x) for x in (inputs.key, inputs.value))
        problem, inputs = replace(problem, address=Contiguous), inputs._replace(key=key, value=value)
    of_tiles = around(kernels, TILE if name == "pallas_tpu" and not decodes else 1, in_bands=needs_order)
    backend = WithLists(InBricks(of_tiles, kernels.GATHERS), kernels, around)
    if options.shards is None:
        return WithFaults(backend), problem, inputs
    return (OnOneShard if options.shards.is_local else OnEachShard)(backend, options.shards), problem, inputs


def forward(options: Options, target: Target, *arrays: Array) -> Results:
    """From `Inputs`."""
    inputs = records.unflatten(Inputs, options.slots, arrays)
    problem = pose(options, target, inputs)
    problem = replace(problem, faults=faulty.undecided(problem.faults, problem.scope))
    backend, problem, inputs = _composed(options, problem, inputs, is_forward=True)
    out, *running = backend.forward(problem, inputs)
    return Results(out.astype(inputs.query.dtype), softmax.log_sum_exp(problem.terms, Running(*running)), *running)


def backward(options: Options, target: Target, *arrays: Array) -> list[Array]:
    """From `Inputs`, `Saved` and `Cotangents`, the flattened `Gradients`. Those of the keys are contiguous."""
    inputs = records.unflatten(Inputs, options.slots, arrays)
    saved = records.unflatten(Saved, options.slots, arrays)
    cotangents = records.unflatten(Cotangents, options.slots, arrays)
    problem = replace(pose(options, target, inputs), faults=())
    backend, problem, inputs = _composed(options, problem, inputs, is_forward=False)
    gradients = backend.backward(problem, inputs, saved, cotangents)
    if inputs.sinks is not None:
        gradients = gradients._replace(sinks=_sink_gradient(problem.terms, inputs.sinks, saved, cotangents))
    examples = problem.address(inputs.key, inputs.pages).shape[0]
    of_keys = (x if len(x) == examples else x.sum(0, jnp.float32, keepdims=True) for x in gradients[1:3])
    query, key, value = (x.astype(inputs.query.dtype) for x in (gradients.query, *of_keys))
    learned = zip(gradients.operands, options.learned, strict=True)
    operands = tuple(gradient.astype(inputs.operands[number].dtype) for gradient, number in learned)
    return records.flatten(gradients._replace(query=query, key=key, value=value, operands=operands))[1]


def _sink_gradient(terms: Terms, sinks: Array, saved: Saved, cotangents: Cotangents) -> Array:
    weight = softmax.sink_weight(terms, Running(saved.row_max, saved.row_sum), sinks[None, :, None])
    delta = (saved.out.astype(jnp.float32) * cotangents.d_out.astype(jnp.float32)).sum(-1) - cotangents.d_lse
    return -(weight * delta).sum(-1)
