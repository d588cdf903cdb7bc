"""CPU tensors: JAX reads torch's memory and torch reads JAX's, through DLPack."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import torch
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from jax_kernels import compat
from jax_kernels.target import Target
from torch_bsattn._transports import isolation
from torch_bsattn._transports.signature import JaxFunction, Signature, abstract_arrays, bind, signature_of

ALIGNMENT = 64  # bytes; XLA's kernels assume it
MOST_EXECUTABLES = 96  # each holds about 200 memory maps, and a Linux process crashes past 65,530

_HOST = Target("cpu")


def target(tensor: torch.Tensor) -> Target:
    return _HOST


def call(
    fn: JaxFunction, static: Hashable, target: Target, tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    with isolation.running():
        device = isolation.cpu_device()
        executable = _compile(fn, static, target, signature_of(tensors), device)
        results = executable(*[to_jax(tensor, device) for tensor in tensors])
        # JAX may still be reading the inputs, and torch is free to change them once we return.
        return tuple([to_torch(result.block_until_ready()) for result in results])


def call_each(
    fn: JaxFunction, static: Hashable, target: Target, calls: Sequence[Sequence[torch.Tensor]], threads: int
) -> list[tuple[torch.Tensor, ...]]:
    """Runs calls of one signature side by side. For each result, it gives that of every call."""

    def run(arrays: list[jax.Array]) -> Any:
        with isolation.running():
            return jax.block_until_ready(executable(*arrays))

    with isolation.running(), ThreadPoolExecutor(threads) as pool:
        device = isolation.cpu_device()
        executable = _compile(fn, static, target, signature_of(calls[0]), device)
        handed = functools.cache(lambda tensor: to_jax(tensor, device))  # what they share is copied once at most
        results = pool.map(run, [list(map(handed, tensors)) for tensors in calls])
        return [tuple(map(to_torch, arrays)) for arrays in zip(*results, strict=True)]


def compile_for(fn: JaxFunction, static: Hashable, target: Target, signature: Signature, device: Any) -> Any:
    with isolation.tracing(target, device):
        arrays = abstract_arrays(signature, compat.single_device_sharding(device))
        # Without keep_unused, a function that reads none of its inputs would not know its device.
        lowered = jax.jit(bind(fn, static, target), keep_unused=True).lower(*arrays)
        return lowered.compile(compat.compiler_options(target))


@functools.lru_cache(MOST_EXECUTABLES)
def _compile(fn: JaxFunction, static: Hashable, target: Target, signature: Signature, device: Any) -> Any:
    if _compile.cache_info().currsize == MOST_EXECUTABLES:
        pxla._cached_compilation.cache_clear()  # on jax 0.12 it would keep the one that is about to go
    return compile_for(fn, static, target, signature, device)


def to_jax(tensor: torch.Tensor, device: Any) -> jax.Array:
    # jax.dlpack.from_dlpack would look the device up among JAX's backends, and costs ten times as much.
    return _jax.dlpack_managed_tensor_to_buffer(torch.utils.dlpack.to_dlpack(row_major(tensor)), device, None)


def to_torch(array: jax.Array, stream: int | None = None) -> torch.Tensor:
    return torch.utils.dlpack.from_dlpack(_jax.buffer_to_dlpack_managed_tensor(array, stream))


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory if JAX would read it rightly, else a copy.

    JAX refuses gaps and repeats, before 0.10 reads a transposed tensor as if it were not, and knows
    nothing of torch's lazy negation.
    """
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.data_ptr() % ALIGNMENT:
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    if 1 in tensor.shape or 0 in tensor.shape:  # torch leaves the strides of such axes arbitrary
        tensor = tensor.detach().view(-1).view(tensor.shape)
    return tensor
