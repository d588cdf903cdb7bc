"""Put back what a training step changes on the host. xla tensors' values are the transport's business."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torch_bsattn._transports.heap import live_objects, tensors_among

_HOLDERS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores modules, optimisers, schedulers, gradients and the host's random generators."""
    containers: dict[int, tuple[Any, Any]] = {}
    values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def remember(obj: Any) -> None:
        if isinstance(obj, torch.Tensor):
            if _is_plain_host_tensor(obj) and id(obj) not in values:
                values[id(obj)] = obj, obj.detach().clone()
        elif isinstance(obj, tuple):
            for item in obj:
                remember(item)
        elif isinstance(obj, dict | list | set) and id(obj) not in containers:
            containers[id(obj)] = obj, list(obj.items() if isinstance(obj, dict) else obj)
            remember(tuple(obj.values() if isinstance(obj, dict) else obj))

    objects = live_objects(torch.Tensor, *_HOLDERS)
    remember(tuple(vars(obj) for obj in objects if isinstance(obj, _HOLDERS)))
    gradients = [(t, t.grad) for t in tensors_among(objects, "xla", "cpu") if t.is_leaf and t.requires_grad]
    remember(tuple(gradients))
    python_random, numpy_random, torch_random = (
        random.getstate(),
        np.random.get_state(),
        torch.get_rng_state(),
    )
    try:
        yield
    finally:
        for container, items in containers.values():
            _refill(container, items)
        for tensor, value in values.values():
            if tensor.shape != value.shape or not torch.equal(tensor, value):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.resize_as_(value).copy_(value)
        for tensor, gradient in gradients:
            tensor.grad = gradient
        random.setstate(python_random)
        np.random.set_state(numpy_random)
        torch.set_rng_state(torch_random)


def _is_plain_host_tensor(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        now, before = [x for item in container.items() for x in item], [x for item in items for x in item]
    else:
        now, before = list(container), items
    if list(map(id, now)) == list(map(id, before)):  # some containers refuse to be written to
        return
    container.clear()
    if isinstance(container, list):
        container.extend(items)
    elif isinstance(container, set):
        container.update(items)
    else:
        for key, value in items:
            container[key] = value
