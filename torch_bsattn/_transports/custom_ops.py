"""How our PyTorch operators are made, and called on each kind of device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bsattn import _compat, _transports


def operator(name: str, schema: str | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Makes one of a function that uses `_transports.call`, which no CUDA graph can capture."""
    options: dict[str, Any] = {"mutates_args": (), "schema": schema, "tags": (torch.Tag.cudagraph_unsafe,)}
    return torch.library.custom_op(f"torch_bsattn::{name}", **options)  # type: ignore[no-any-return]


def apply(function: Any, device: torch.device, *args: Any) -> Any:
    """`function.apply(*args)`, for an autograd Function with `setup_context`, of tensors on `device`."""
    # An exported program keeps only the operator inside, and a strict export would record it with gradients off.
    if _compat.is_exporting():
        return function.forward(*args)
    # JAX may be differentiating too, and `estimate` notes which calls have a backward.
    if device.type == "jax" or (device.type == "meta" and not torch.compiler.is_compiling()):
        return _transports.of(device.type).apply(function, *args)
    return function.apply(*args)


def call(op: Any, device: torch.device, *args: Any) -> Any:
    """An operator that has no gradient, of tensors on `device`."""
    return _transports.of("jax").call_operator(op, *args) if device.type == "jax" else op(*args)


def one_by_one(op: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A vmap rule that calls the operator for each example. Those share one compiled kernel."""

    def rule(info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
        def example(number: int, given: Any, dim: Any) -> Any:
            if isinstance(given, (list, tuple)):
                return [example(number, *pair) for pair in zip(given, dim, strict=True)]
            if dim is None:
                return given
            # With no example, a sum over nothing is one of zeros, which gives the shapes.
            return given.select(dim, number) if info.batch_size else given.sum(dim, dtype=given.dtype)

        calls = [op(*example(number, args, in_dims)) for number in range(max(info.batch_size, 1))]
        if isinstance(calls[0], Tensor):
            return torch.stack(calls)[: info.batch_size], 0
        results = type(calls[0])(torch.stack(parts)[: info.batch_size] for parts in zip(*calls, strict=True))
        return results, type(results)([0] * len(results))

    return rule
