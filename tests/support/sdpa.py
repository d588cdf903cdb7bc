"""Holds a call to `scaled_dot_product_attention`, whatever its shapes, by the rule of `reference`."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.reference import assert_as_accurate


def sdpa(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


def results(function, tensors):
    """[out, the gradient of each floating tensor], on the CPU."""
    given = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    out = function(*given)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out.dtype)
    gradients = torch.autograd.grad(out, [x for x in given if x.requires_grad], d_out.to(out.device))
    if out.device.type == "xla":
        import torch_xla

        torch_xla.sync()
    return [x.detach().cpu() for x in (out, *gradients)]


def assert_matches(ours, theirs, tensors, device="cpu"):
    """Both are functions of the tensors."""
    got = results(ours, [x.to(device) for x in tensors])
    exact = results(theirs, [x.double() if x.is_floating_point() else x for x in tensors])
    plain = results(theirs, tensors)
    assert [x.dtype for x in got] == [x.dtype for x in plain]
    for number, three in enumerate(zip(got, exact, plain, strict=True)):
        assert_as_accurate(f"the gradient of tensor {number - 1}" if number else "out", *three, got[0].dtype)
    return got
