"""What a transport may carry, and the key under which it keeps a compiled function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jax_kernels.target import Target

JaxFunction = Callable[..., Sequence[jax.Array]]  # (static, target, *arrays) -> arrays
Signature = tuple[tuple[torch.Size, torch.dtype], ...]

CACHE_SIZE = 256  # compiled functions per transport

JAX_DTYPES = {
    torch.bfloat16: jnp.bfloat16,
    torch.float16: jnp.float16,
    torch.float32: jnp.float32,
    torch.int32: jnp.int32,
    torch.int16: jnp.int16,
    torch.int8: jnp.int8,
    torch.uint8: jnp.uint8,
    torch.bool: jnp.bool_,
}


def signature_of(tensors: Sequence[torch.Tensor]) -> Signature:
    return tuple([(tensor.shape, tensor.dtype) for tensor in tensors])


def abstract_arrays(signature: Signature, sharding: Any = None) -> list[jax.ShapeDtypeStruct]:
    for _, dtype in signature:
        if dtype not in JAX_DTYPES:  # JAX would narrow a 64-bit type without a word
            supported = ", ".join(str(dtype).removeprefix("torch.") for dtype in JAX_DTYPES)
            raise TypeError(f"a {dtype} tensor cannot be handed to JAX; convert it to one of {supported}.")
    return [jax.ShapeDtypeStruct(tuple(shape), JAX_DTYPES[dtype], sharding=sharding) for shape, dtype in signature]


def bind(fn: JaxFunction, static: Hashable, target: Target) -> Callable[..., tuple[jax.Array, ...]]:
    """`fn` as a function of its arrays alone, under its own name, which profiles and HLO dumps show."""

    def bound(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(fn(static, target, *arrays))

    bound.__name__ = bound.__qualname__ = getattr(fn, "__name__", "bsattn")
    return bound
