"""A differentiable Pallas function on the transports, to test them apart from attention."""

import jax
import torch
from jax.experimental import pallas as pl

from torch_bsattn import _transports


def _elementwise(name, target, op, *arrays):
    def kernel(*refs):
        *inputs, output = refs
        output[...] = op(*(ref[...] for ref in inputs))

    shape = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    return (pl.pallas_call(kernel, out_shape=shape, name=name, interpret=target.interpret("tpu"))(*arrays),)


def forward(static, target, x):
    return _elementwise("square_forward", target, lambda x: x * x, x)


def backward(static, target, x, grad):
    return _elementwise("square_backward", target, lambda x, grad: 2 * x * grad, x, grad)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _transports.call(forward, None, [x])[0]

    @staticmethod
    def backward(ctx, grad):
        return _transports.call(backward, None, [*ctx.saved_tensors, grad])[0]


class Model(torch.nn.Module):
    """Has parameters, buffers updated in place and by rebinding, a counter, and randomness."""

    def __init__(self, width=128):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
        self.norm = torch.nn.BatchNorm1d(width)
        self.register_buffer("mean", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = Square.apply(torch.nn.functional.dropout(self.norm(self.linear(x)), 0.25))
        self.mean = self.mean + hidden.detach().mean()
        return hidden
