"""What a public call hands to the kernels, as JAX functions to lower for any target. No kernel runs."""

import functools
from unittest import mock

import jax
import torch

from jax_kernels.target import Target
from torch_bsattn import _transports


def of_training_step(attend, tensors, target):
    """[(function, *shapes of its arguments)], for the forward and then the backward."""
    calls = []

    def record(function, static, given, _):
        shapes = [jax.ShapeDtypeStruct(x.shape, str(x.dtype).removeprefix("torch.")) for x in given]
        calls.append((functools.partial(function, static, target), *shapes))
        results = jax.eval_shape(functools.partial(function, static._replace(backend="xla"), Target("cpu")), *shapes)
        return [torch.empty(x.shape, dtype=getattr(torch, x.dtype.name)) for x in results]

    with mock.patch.object(_transports, "call", record):
        out = attend(*tensors)
        torch.autograd.grad(out, [x for x in tensors if x.requires_grad], torch.empty_like(out))
    return calls
