"""Our forward and backward as one JAX function: exactly what the public call hands to a TPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch

import torch_bsattn as bsa
from benchmarks.cases import Case
from benchmarks.model import tpu_model
from jax_kernels.records import Cotangents, Saved, flatten
from jax_kernels.target import CHIPS, Target
from torch_bsattn import _transports
from torch_bsattn._operator import cores


def training_step(
    chip: str, q_shape: tuple[int, ...], kv_shape: tuple[int, ...], mask: Any, **options: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """(fn, args) in bf16, for `tpu_model`. The public call is made for real and stopped at the transport."""
    calls = []

    def record(fn: Callable[..., Any], static: Any, tensors: list[torch.Tensor], _: None) -> Sequence[torch.Tensor]:
        calls.append((fn, static, tensors))
        if len(calls) == 1:
            return torch.zeros_like(tensors[0]), *(torch.zeros(q_shape[:3]) for _ in range(3))
        return tuple(torch.zeros_like(tensor) for tensor in tensors[:3])

    leaves = [torch.empty(shape, dtype=torch.bfloat16).requires_grad_() for shape in (q_shape, kv_shape, kv_shape)]
    with mock.patch.object(_transports, "call", record), mock.patch.object(cores, "LEAST_PAIRS", math.inf):
        out = bsa.block_sparse_attention(*leaves, mask, enable_gqa=True, **options)
        torch.autograd.grad(out, leaves, torch.empty_like(out))
    (forward, forward_static, tensors), (backward, backward_static, _) = calls
    target = Target("tpu", CHIPS[chip])

    def step(query: Any, key: Any, value: Any, d_out: Any, *extras: Any) -> Any:
        out, lse, row_max, row_sum = forward(forward_static, target, query, key, value, *extras)
        rest = flatten(Saved(out, row_max, row_sum), Cotangents(d_out, jnp.zeros_like(lse)))[1]
        return out, backward(backward_static, target, query, key, value, *extras, *rest)

    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (q_shape, kv_shape, kv_shape, q_shape)]
    return step, (*arrays, *(operand.numpy() for operand in tensors[3:]))


def build(case: Case, chip_name: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    step, (query, key, _, d_out, *operands) = training_step(chip_name, case.q_shape, case.kv_shape, case.mask())
    value, d_out = (jax.ShapeDtypeStruct((*x.shape[:3], case.v_shape[3]), x.dtype) for x in (key, d_out))
    return (lambda *arrays: step(*arrays)[0]) if case.decodes else step, (query, key, value, d_out, *operands)


def call(case: Case) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """(fn, tensors), for `bsa.estimate`."""
    options = {"dtype": torch.bfloat16, "device": "meta", "requires_grad": not case.decodes}
    tensors = [torch.empty(shape, **options) for shape in (case.q_shape, case.kv_shape, case.v_shape)]
    return functools.partial(bsa.block_sparse_attention, attn_mask=case.mask(), enable_gqa=True), tensors


def estimate(case: Case, chip: str) -> Any:
    fn, tensors = call(case)
    return bsa.estimate(fn, *tensors, chip=chip)


def modelled_us(chip: str, cases: Sequence[Case]) -> list[float]:
    """Microseconds a head, from the compiler's schedule: one compile for each case."""
    arguments = [{"case": case, "chip_name": chip} for case in cases]
    results = tpu_model.estimate_each("benchmarks.contenders.tpu_ours:build", chip, arguments)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [case.per_head_us(result.seconds) for case, result in zip(cases, results, strict=True)]
