"""TorchTPU tensors: `torch.tpu.pallas.jax_op` puts the JAX computation into TorchTPU's own graph."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence

import jax
import torch
from jax._src import config

from jax_kernels.target import Target
from torch_bsattn._transports import isolation, libtpu
from torch_bsattn._transports.signature import (
    CACHE_SIZE,
    JaxFunction,
    Signature,
    abstract_arrays,
    bind,
    signature_of,
)

# An operator takes only tensors and plain values, and stays registered for good. So there is one, and it
# is told by number which function to trace.
_functions: weakref.WeakValueDictionary[int, Callable[..., Sequence[jax.Array]]] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _numbered(arrays: list[jax.Array], number: int) -> list[jax.Array]:
    return list(_functions[number](*arrays))


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*jax_op is experimental")  # our concern, not the user's
    _operator = torch.tpu.pallas.jax_op("torch_bsattn_transport::call", _numbered)  # type: ignore


def target(tensor: torch.Tensor) -> Target:
    return _runtime_target()


@functools.cache
def _runtime_target() -> Target:
    libtpu.check_versions()
    return Target("tpu", libtpu.attached_chip())


def call(
    fn: JaxFunction, static: Hashable, target: Target, tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    number, _alive = _register(fn, static, target, signature_of(tensors))
    # The caller's stack would land in the Mosaic payload, and so in TorchTPU's compilation cache key.
    with isolation.tracing(target), config.traceback_in_locations_limit(0), torch.no_grad():
        return tuple(_operator(list(tensors), number))


@functools.lru_cache(CACHE_SIZE)
def _register(fn: JaxFunction, static: Hashable, target: Target, signature: Signature) -> tuple[int, object]:
    abstract_arrays(signature)  # refuses the dtypes that JAX would narrow
    number, bound = next(_numbers), bind(fn, static, target)
    _functions[number] = bound
    return number, bound
