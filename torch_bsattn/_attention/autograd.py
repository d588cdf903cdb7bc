"""Autograd: saves the forward's results and dispatches the sparse backward kernel."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from jax_kernels import records
from jax_kernels.records import Cotangents, Results, Saved
from torch_bsattn._attention import operators


class Attention(torch.autograd.Function):
    """`apply(static, *flattened Inputs)` gives the fields of `Results`. `static` is a plain tuple, for Dynamo."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static: Any, query: Tensor, *tensors: Tensor) -> Any:
        return tuple(operators.forward([query, *tensors], *static))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.static, results = inputs[0], Results(*output)
        ctx.saved_slots, saved = records.flatten(Saved(results.out, results.row_max, results.row_sum))
        ctx.save_for_backward(*inputs[1:], *saved)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> Any:
        static, d_named, kept = operators.Static(*ctx.static), Results(*d_results), ctx.saved_tensors
        cotangent_slots, cotangents = records.flatten(Cotangents(d_named.out, d_named.lse))
        slots = f"{static.slots} {ctx.saved_slots} {cotangent_slots}"
        run = _Backward.apply if torch.is_grad_enabled() else _Backward.forward
        gradients = run((slots, *ctx.static[1:]), *kept, *cotangents)
        by_input: list[Tensor | None] = [None for _ in static.slots.split()]
        for place, gradient in zip(records.differentiable(static.slots), gradients):  # noqa: B905 - dynamo
            by_input[place] = gradient if gradient.dim() == kept[place].dim() else gradient.sum(0)
        return (None, *by_input)


# `apply` asks for the signature at every call, and working it out is a tenth of a small call's time.
Attention.forward.__signature__ = inspect.signature(Attention.forward)  # type: ignore[attr-defined]


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, *static = inputs
    Attention.setup_context(ctx, (tuple(static), *tensors), tuple(output))


def _differentiate_operator(ctx: Any, d_results: list[Tensor]) -> tuple[Any, ...]:
    _, *gradients = Attention.backward(ctx, *d_results)
    return gradients, *[None for _ in ctx.static]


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
