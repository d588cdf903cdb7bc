"""Find the objects that a step might change. It is a closure, so only the garbage collector knows them."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch


def live_objects(*classes: type) -> list[Any]:
    frozen = gc.get_freeze_count()
    gc.unfreeze()  # frozen objects are hidden
    objects = gc.get_objects()
    if frozen:
        gc.freeze()
    # isinstance would ask each object for its __class__, and wake lazy proxies.
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, classes)}
    return [obj for obj in objects if type(obj) in wanted]


def tensors_among(objects: Iterable[Any], *device_types: str) -> list[torch.Tensor]:
    """The tensors that hold data of their own on these devices, and their gradients."""
    tensors = {}
    for tensor in objects:
        if not _is_plain(tensor):
            continue
        with torch._C.DisableTorchFunction():
            if tensor.device.type not in device_types or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                continue
            if torch._is_functional_tensor(tensor) and not _is_plain(torch._from_functional_tensor(tensor)):
                continue  # a compiler's wrapper around a fake tensor
            tensor._fix_weakref()  # C++ may own this object alone, and must now share it
            tensors[id(tensor)] = tensor
            if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
                tensors[id(tensor.grad)] = tensor.grad
    return list(tensors.values())


def _is_plain(tensor: Any) -> bool:
    kind = type(tensor)
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
