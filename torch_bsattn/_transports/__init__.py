"""Run a JAX function on torch tensors, wherever they live. Nothing here knows of attention.

A transport is a module with `target(tensor)` and `call(fn, static, target, tensors)`, imported on first use.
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

# torch device type: module
_TRANSPORTS = {"cpu": "dlpack", "cuda": "cuda", "xla": "xla", "tpu": "torch_tpu", "jax": "torchax"}

_override: Target | None = None


def call(
    fn: Callable[..., Sequence[Any]], static: Hashable, tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """`fn(static, target, *arrays)` on the tensors' device, outside autograd. No result aliases an input.

    `fn` is traced once for each `static`, target, and set of shapes and dtypes.
    """
    device = tensors[0].device
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"got tensors on {device} and on {tensor.device}; move them to one device.")
    return _transport(device.type).call(fn, static, target_for(tensors[0]), tensors)


def apply(function: Any, device: torch.device, *args: Any) -> Any:
    """`function.apply(*args)`, for an autograd Function with `setup_context`, of tensors on `device`."""
    if device.type == "jax":  # which JAX may be differentiating too
        return _transport("jax").apply(function, *args)
    return function.apply(*args)


def target_for(tensor: torch.Tensor) -> Target:
    """The target that `call` gives a function of this tensor."""
    device_type = tensor.device.type
    native: Target = _transport(device_type).target(tensor)
    override = _override
    if override is None:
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
    """Raises unless tensors on this device can be carried. Meta tensors pass: they never reach `call`."""
    if device.type not in _TRANSPORTS and device.type != "meta":
        raise _no_transport(device.type)


def _no_transport(device_type: str) -> ValueError:
    return ValueError(f"tensors on {device_type} are not supported; move them to one of {', '.join(_TRANSPORTS)}.")


@functools.cache
def _transport(device_type: str) -> ModuleType:
    if device_type not in _TRANSPORTS:
        raise _no_transport(device_type)
    return importlib.import_module(f"{__name__}.{_TRANSPORTS[device_type]}")
