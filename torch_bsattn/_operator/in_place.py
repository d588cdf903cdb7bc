"""Finds the address at which keys and values can be read where they lie, since a transport copies what has gaps."""

from __future__ import annotations

import torch
from torch import Tensor

from jax_kernels.attention import Options
from jax_kernels.records import Inputs


def addressed(options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
    """Only a CPU's and a GPU's strides say where a tensor's elements are."""
    key, value = inputs.key, inputs.value
    if not (key.is_cpu or key.is_cuda):
        return options, inputs
    is_gathered = key.is_cpu and options.backend in ("auto", "xla")
    if inputs.pages is None:
        by_token = key.transpose(1, 2), value.transpose(1, 2)
        if is_gathered and not key.is_contiguous() and all(x.is_contiguous() for x in by_token):
            return options._replace(address="packed"), inputs._replace(key=by_token[0], value=by_token[1])
        return options, inputs
    pages, stride = inputs.pages, _pages_apart(key)
    if stride > 1 and _pages_apart(value) == stride:  # such as the two halves of [pages, 2, page size, Hkv, D]
        key, value, pages = _with_gaps(key, stride), _with_gaps(value, stride), pages * stride
    if is_gathered and key.dtype == torch.bfloat16:
        key, value = key.view(torch.int16), value.view(torch.int16)
    return options, inputs._replace(key=key, value=value, pages=pages)


def _pages_apart(pool: Tensor) -> int:
    """How many pages' room lies from one page to the next, or 0 if that is no whole number."""
    count, rest = divmod(pool.stride(0), pool[0].numel())
    return count if pool[0].is_contiguous() and not rest else 0


def _with_gaps(pool: Tensor, stride: int) -> Tensor:
    shape = ((len(pool) - 1) * stride + 1, *pool.shape[1:])
    return pool.as_strided(shape, (pool[0].numel(), *pool.stride()[1:]))
