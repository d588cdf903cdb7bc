"""Autograd: saves the forward's results and dispatches the sparse backward kernel."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from torch_bsattn import _ops


class Attention(torch.autograd.Function):
    """`apply(static, query, key, value, sinks, *operands) -> (out, lse)`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *operands: Tensor) -> Any:
        return _ops.forward(query, key, value, sinks, list(operands), *static)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.static = inputs[0]
        ctx.save_for_backward(*inputs[1:4], *output, *inputs[4:])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        query, key, value, out, lse, sinks, *operands = ctx.saved_tensors
        arguments = (ctx.static, query, key, value, out, lse, d_out, d_lse, sinks, *operands)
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


class _Gradients(torch.autograd.Function):
    """The backward as a node of its own, so that differentiating it raises instead of giving zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static: Any, *tensors: Any) -> Any:
        return _ops.backward(*tensors[:8], list(tensors[8:]), *static)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(
            "block_sparse_attention does not support double backward; for second derivatives, use "
            "scaled_dot_product_attention's math backend with `mask.to_dense(...)`."
        )
