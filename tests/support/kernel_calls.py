"""What a public call hands to the kernels, as JAX functions to lower for any target. No kernel runs."""

import contextlib
import functools
from unittest import mock

import jax
import torch

from jax_kernels.target import Target
from torch_bsattn import _transports


@contextlib.contextmanager
def recorded(target):
    """Gives a list that gets (function, *shapes of its arguments) for each call."""
    calls = []

    def record(function, static, given, _):
        shapes = [jax.ShapeDtypeStruct(x.shape, str(x.dtype).removeprefix("torch.")) for x in given]
        calls.append((functools.partial(function, static, target), *shapes))
        results = jax.eval_shape(functools.partial(function, static._replace(backend="xla"), Target("cpu")), *shapes)
        return [torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name)) for x in results]

    with mock.patch.object(_transports, "call", record):
        yield calls


def of_training_step(attend, tensors, target):
    """The forward's call and the backward's."""
    with recorded(target) as calls:
        out = attend(*tensors)
        torch.autograd.grad(out, [x for x in tensors if x.requires_grad], torch.empty_like(out))
    return calls
