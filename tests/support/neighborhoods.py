"""A neighbourhood as its definition says, token by token."""

import functools
import math

import torch


def _axis(size, window, stride, dilation):
    allowed = torch.zeros(size, size, dtype=torch.bool)
    for members in (list(range(first, size, dilation)) for first in range(dilation)):
        for i, query in enumerate(members):
            n = len(members)
            first = max(min(min(i // stride * stride + stride // 2, n - 1) - window // 2, n - window), 0)
            allowed[query, members[first : first + window]] = True
    return allowed


def dense_neighborhood(grid, window, stride=1, dilation=1, start=0, after=0):
    options = (x if isinstance(x, tuple) else (x,) * len(grid) for x in (window, stride, dilation))
    end = start + math.prod(grid)
    allowed = torch.ones(end + after, end + after, dtype=torch.bool)
    allowed[start:end, start:end] = functools.reduce(torch.kron, map(_axis, grid, *options))
    return allowed
