"""Autograd: saves the forward's results and dispatches the sparse backward kernel."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jax_kernels import records
from jax_kernels.records import Cotangents, Results, Saved
from torch_bsattn._operator import operators


class Attention(torch.autograd.Function):
    """`apply(static, *flattened Inputs)` gives the fields of `Results`. `static` is a plain tuple, for Dynamo."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static: Any, query: Tensor, *tensors: Tensor) -> Any:
        return tuple(operators.call_forward([query, *tensors], *static))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.static, results = inputs[0], Results(*output)
        ctx.saved_slots, saved = records.flatten(Saved(results.out, results.row_max, results.row_sum))
        ctx.save_for_backward(*inputs[1:], *saved)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> Any:
        return (None, *_gradients(ctx, ctx.needs_input_grad[1:], Results(*d_results)))


def _gradients(ctx: Any, are_wanted: Sequence[bool], d_results: Results) -> list[Tensor | None]:
    """Of each input. The kernels work out an operand's only if it is wanted."""
    static, kept = operators.Static(*ctx.static), ctx.saved_tensors
    first_operand = len(are_wanted) - len(static.bools)
    learned = [number for number in range(len(static.bools)) if are_wanted[first_operand + number]]
    marks = "".join(["g" if number in learned else mark for number, mark in enumerate(static.bools)])
    cotangent_slots, cotangents = records.flatten(Cotangents(d_results.out, d_results.lse))
    slots = f"{static.slots} {ctx.saved_slots} {cotangent_slots}"
    run = _Backward.apply if torch.is_grad_enabled() else _Backward.forward
    gradients = run((slots, *ctx.static[1:-1], marks), *kept, *cotangents)
    by_input: list[Tensor | None] = [None for _ in are_wanted]
    for place, gradient in zip(records.differentiable(static.slots, learned), gradients):  # noqa: B905 - dynamo
        by_input[place] = gradient if gradient.dim() == kept[place].dim() else gradient.sum(0)
    return by_input


# `apply` asks for the signature at every call, and working it out is a tenth of a small call's time.
Attention.forward.__signature__ = inspect.signature(Attention.forward)  # type: ignore[attr-defined]


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, *static = inputs
    Attention.setup_context(ctx, (tuple(static), *tensors), tuple(output))


def _differentiate_operator(ctx: Any, d_results: list[Tensor]) -> tuple[Any, ...]:
    return _gradients(ctx, ctx.needs_input_grad[0], Results(*d_results)), *[None for _ in ctx.static]


# An exported program keeps the operator, and not the Function round it.
operators.forward.register_autograd(_differentiate_operator, setup_context=_set_up_operator)


class _Backward(torch.autograd.Function):
    """The backward as a node of its own, so that differentiating it raises instead of giving zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static: Any, *tensors: Any) -> Any:
        return tuple(operators.backward(list(tensors), *static))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(
            "block_sparse_attention does not support double backward; for second derivatives, use "
            "scaled_dot_product_attention's math backend with `mask.to_dense(...)`."
        )
