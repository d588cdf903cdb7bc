"""Attention as the transports call it: `fn(static, target, *arrays) -> arrays`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_kernels import backends
from jax_kernels.backends import softmax
from jax_kernels.backends.softmax import Running
from jax_kernels.expr import dropout
from jax_kernels.expr.nodes import SCORE, TRUE, Array, apply
from jax_kernels.expr.parse import ARGUMENTS, Reader
from jax_kernels.expr.scope import Scope
from jax_kernels.problem import Problem, Terms
from jax_kernels.target import Target

BACKWARD_ARRAYS = 8  # that come before the extras; each has the examples on its first axis


class Options(NamedTuple):
    """The static part of a call. The expressions are in `source`'s text and share the call's operands."""

    mask: str = "true"
    score_mod: str = '"score"'
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0  # if not 0, the last operand is the seed, int32 [2]
    backend: str = "auto"
    has_sinks: bool = False  # if so they come before the operands, float32 [H]


def pose(options: Options, target: Target, query: Array, key: Array, operands: Sequence[Array]) -> Problem:
    batch, heads, q_len, width = query.shape
    scope = Scope(batch, heads, q_len, key.shape[2])
    reader = Reader(scope, operands)
    score = SCORE
    if options.softcap is not None:
        score = apply("mul", apply("tanh", apply("mul", SCORE, 1 / options.softcap)), float(options.softcap))
    keep, keep_scale = TRUE, 1.0
    if options.dropout_p:
        low, high = (reader.read(f'["take", {len(operands) - 1}, {word}]') for word in (0, 1))
        keep = dropout.keep(options.dropout_p, (low, high), ARGUMENTS)
        keep_scale = 1 / (1 - options.dropout_p) if options.dropout_p < 1 else 0.0
    is_16_bit = query.dtype != jnp.float32
    terms = Terms(
        scale=width**-0.5 if options.scale is None else options.scale,
        mask=reader.read(options.mask),
        modify=reader.read(options.score_mod, {**ARGUMENTS, "score": score}),
        keep=keep,
        keep_scale=keep_scale,
        in_base_2=is_16_bit,
        scales_first=is_16_bit and backends.name(options.backend, target) == "pallas_tpu",
        has_rough_functions=target.chip.has_rough_functions,
    )
    if any(node.is_take and node.is_pairwise for node in terms.modify.walk()):
        raise ValueError(
            "score_mod indexes a tensor by both the query and the key, or by the score, which no kernel can do; "
            "index by one side at a time, as in `f(a[q_idx], b[kv_idx])`, or compute the value from the positions."
        )
    return Problem(terms, scope, target)


def split(options: Options, extras: Sequence[Array]) -> tuple[Array | None, Sequence[Array]]:
    """(sinks, operands)."""
    return (extras[0], extras[1:]) if options.has_sinks else (None, extras)


def forward(
    options: Options, target: Target, query: Array, key: Array, value: Array, *extras: Array
) -> tuple[Array, ...]:
    """(out, lse, row_max, row_sum). The last two are for `backward`."""
    sinks, operands = split(options, extras)
    problem = pose(options, target, query, key, operands)
    out, *state = backends.load(options.backend, target, "attention").forward(problem, query, key, value, sinks)
    return out, softmax.log_sum_exp(problem.terms, Running(*state)), *state


def backward(options: Options, target: Target, *arrays: Array) -> tuple[Array, ...]:
    """From query, key, value, out, row_max, row_sum, d_out, d_lse and the extras, the gradients of the first three.

    With sinks a fourth result is their gradient in each example, float32 [B, H].
    """
    query, key, value, *results = arrays[:BACKWARD_ARRAYS]
    sinks, operands = split(options, arrays[BACKWARD_ARRAYS:])
    problem = pose(options, target, query, key, operands)
    grads = tuple(backends.load(options.backend, target, "attention").backward(problem, query, key, value, *results))
    return grads if sinks is None else (*grads, sink_gradient(problem.terms, sinks, *results))


def sink_gradient(
    terms: Terms, sinks: Array, out: Array, row_max: Array, row_sum: Array, d_out: Array, d_lse: Array
) -> Array:
    weight = softmax.sink_weight(terms, Running(row_max, row_sum), sinks[None, :, None])
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1) - d_lse
    return -(weight * delta).sum(-1)
