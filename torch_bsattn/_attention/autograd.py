"""Autograd: saves the forward's results and dispatches the sparse backward kernel."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from jax_kernels.attention import BACKWARD_ARRAYS
from torch_bsattn import _transports
from torch_bsattn._attention import operators


def apply(function: Any, device: torch.device, *args: Any) -> Any:
    """Calls an autograd Function around an operator that has the same gradients registered.

    An exported program keeps only the operator, and a strict export would record it with gradients off.
    """
    if torch.compiler._is_exporting_flag:  # on torch 2.9, `is_exporting()` is true under torch.compile too
        return function.forward(*args)
    return _transports.apply(function, device, *args)


class Attention(torch.autograd.Function):
    """`apply(static, query, key, value, sinks, *operands) -> (out, lse, row_max, row_sum)`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *operands: Tensor) -> Any:
        return operators.forward(query, key, value, sinks, list(operands), *static)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.static = inputs[0]
        out, _, row_max, row_sum = output
        ctx.save_for_backward(*inputs[1:4], out, row_max, row_sum, *inputs[4:])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, d_row_max: Tensor, d_row_sum: Tensor) -> Any:
        query, key, value, out, row_max, row_sum, sinks, *operands = ctx.saved_tensors
        arguments = (ctx.static, query, key, value, out, row_max, row_sum, d_out, d_lse, sinks, *operands)
        run = _Gradients.apply if torch.is_grad_enabled() else _Gradients.forward
        d_query, d_key, d_value, d_sinks = run(*arguments)
        return (
            None,
            d_query,
            d_key,
            d_value,
            None if sinks is None else d_sinks.sum(0),
            *[None for _ in operands],
        )


# `apply` asks for the signature at every call, and working it out is a tenth of a small call's time.
Attention.forward.__signature__ = inspect.signature(Attention.forward)  # type: ignore[attr-defined]


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, sinks, operands, *static = inputs
    Attention.setup_context(ctx, (tuple(static), query, key, value, sinks, *operands), output)


def _differentiate_operator(ctx: Any, *d_results: Tensor) -> tuple[Any, ...]:
    _, d_query, d_key, d_value, d_sinks, *d_operands = Attention.backward(ctx, *d_results)
    return d_query, d_key, d_value, d_sinks, d_operands, *[None for _ in ctx.static]


operators.forward.register_autograd(_differentiate_operator, setup_context=_set_up_operator)


class _Gradients(torch.autograd.Function):
    """The backward as a node of its own, so that differentiating it raises instead of giving zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static: Any, *tensors: Any) -> Any:
        sinks, *operands = tensors[BACKWARD_ARRAYS:]
        return operators.backward(*tensors[:BACKWARD_ARRAYS], sinks, operands, *static)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(
            "block_sparse_attention does not support double backward; for second derivatives, use "
            "scaled_dot_product_attention's math backend with `mask.to_dense(...)`."
        )
