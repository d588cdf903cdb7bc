"""Run a JAX function on torch tensors, wherever they live. Nothing here knows of attention.

A transport is a module with `target(tensor)` and `call(fn, static, target, tensors)`, imported on first use. One that
can shard also takes `devices` in `call`, and has `partitions()`, `check_can_shard()` and `default_mesh()`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from jax_kernels.target import Target
from torch_bsattn._transports import xla_operators

# torch device type: module
_TRANSPORTS = {"cpu": "dlpack", "cuda": "cuda", "xla": "torch_xla", "tpu": "torch_tpu", "jax": "torchax"}
_RECORDER = "meta"  # such tensors reach `call` only under `estimate`
_CAN_SHARD = ("xla", "jax")

_override: Target | None = None


def call(
    fn: Callable[..., Sequence[Any]],
    static: Hashable,
    tensors: Sequence[torch.Tensor],
    devices: tuple[int, ...] | None = None,
) -> tuple[torch.Tensor, ...]:
    """`fn(static, target, *arrays)` on the tensors' device, outside autograd. No result aliases an input.

    `fn` is traced once for each `static`, target, and set of shapes and dtypes. If it uses `shard_map`, the n-th
    place of its mesh, in row-major order, is on `devices[n]`.
    """
    device = tensors[0].device
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"got tensors on {device} and on {tensor.device}; move them to one device.")
    return of(device.type).call(fn, static, target_for(tensors[0]), tensors, *([devices] if devices else []))


def can_shard(device_type: str) -> bool:
    return device_type in _CAN_SHARD


def call_aten(op: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One of ATen's operators, with the result that torch itself gives. That has this dtype."""
    return xla_operators.apply(op, args, kwargs, dtype) if device.type == "xla" else op(*args, **kwargs)


def target_for(tensor: torch.Tensor) -> Target:
    """The target that `call` gives a function of this tensor."""
    device_type = tensor.device.type
    native: Target = of(device_type).target(tensor)
    override = _override
    if override is None or device_type == _RECORDER:
        return native
    if device_type == "xla" and override.platform == "tpu":  # a lazy graph can be built for absent hardware
        return override
    return dataclasses.replace(override, platform=native.platform)


@contextlib.contextmanager
def override_target(target: Target) -> Iterator[None]:
    """Gives every call this target's chip and interpreter, and with platform "tpu", xla tensors TPU kernels.

    It holds for the whole process, because autograd runs the backward on threads of its own.
    """
    global _override
    previous, _override = _override, target
    try:
        yield
    finally:
        _override = previous


def check_device(device: torch.device) -> None:
    """Raises unless tensors on this device can be carried. Meta tensors pass."""
    if device.type not in _TRANSPORTS and device.type != _RECORDER:
        raise _no_transport(device.type)


def _no_transport(device_type: str) -> ValueError:
    return ValueError(f"tensors on {device_type} are not supported; move them to one of {', '.join(_TRANSPORTS)}.")


@functools.cache
def of(device_type: str) -> ModuleType:
    """The transport of this kind of device."""
    if device_type not in (*_TRANSPORTS, _RECORDER):
        raise _no_transport(device_type)
    return importlib.import_module(f"{__name__}.{_TRANSPORTS.get(device_type, _RECORDER)}")
