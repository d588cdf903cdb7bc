"""Checks a call, and turns its masks and functions into the operator's text and tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from jax_kernels import records
from jax_kernels.records import Inputs, Results
from torch_bsattn import _checks, _compat
from torch_bsattn._checks import autocast, needs_gradient
from torch_bsattn._geometry import dtensors, meshes, shapes, validation
from torch_bsattn._geometry.call import Call, Settings
from torch_bsattn._mask import syntax, topk
from torch_bsattn._mask.conversions import from_bias, intersect
from torch_bsattn._mask.flex import record
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, Sizes, mark_bools, prepare
from torch_bsattn._operator import on_host, operators, seeds
from torch_bsattn._operator.autograd import Attention
from torch_bsattn._transports import custom_ops

_Result = TypeVar("_Result")


def attend(call: Call, settings: Settings, plans: dict[Hashable, Any] | None = None) -> Results:
    """The results are contiguous.

    `plans` is for a caller that makes several calls on one mask with the same values, as a model's layers do when they
    decode. The first call that is planned on the host leaves its plan there.
    """
    if plans and (results := _as_planned(call, settings, plans)):
        return results
    query, key, value = autocast("query", call.query), autocast("key", call.key), autocast("value", call.value)
    division = dtensors.division_of(query)
    query, key, value = division.inputs(query, key, value)
    pages, sinks, device = call.pages, settings.sinks, query.device
    seen = (key, value) if pages is None else (_as_if_gathered(key, pages), _as_if_gathered(value, pages))
    sizes = division.sizes(validation.check_inputs(query, *seen, _checks.flag("enable_gqa", call.enable_gqa)))
    numbers = validation.check_numbers(settings.scale, settings.softcap, settings.dropout_p)
    _checks.backend(settings.backend)
    placement, (batch_shards, head_shards) = meshes.place(settings.mesh, settings.partition_spec, query)
    if pages is not None:
        validation.check_paged(placement)
    if batch_shards > 1 and key.shape[0] != sizes.batch:
        key, value = key.expand(sizes.batch, -1, -1, -1), value.expand(sizes.batch, -1, -1, -1)
    if key.shape[1] % head_shards:
        key, value = (shapes.repeated(x, math.lcm(x.shape[1], head_shards)) for x in (key, value))
    if sinks is not None:
        validation.check_sinks(sinks, sizes.heads, device)
        sinks = division.own_heads(division.table("sinks", sinks, ("heads",))).float()

    mask, score, of_score = _score(call, settings, query, key, sizes, division)
    source, of_mask = (syntax.TRUE, ()) if mask is None else (mask._source, division.operands(mask._operands))
    source, of_mask = _on_any_tensors(lambda: topk.routed(source, of_mask, sizes, device))
    operands = _on_any_tensors(
        lambda: prepare(of_mask, sizes, device) + prepare(of_score, sizes, device, is_differentiable=True)
    )
    seed = seeds.draw(device) if numbers[2] else None
    inputs = Inputs(query, key, value, sinks, seed, pages, tuple(operands))
    slots, tensors = records.flatten(inputs)
    score, placement = syntax.numbered_from(len(of_mask), score), placement or division.placement()
    backend, has_backward = settings.backend, needs_gradient(*tensors)
    if backend == "auto" and device.type == "cpu" and not has_backward and not _compat.is_exporting():
        backend = on_host.BACKEND
    static = operators.Static(slots, source, score, *numbers, backend, placement, mark_bools(operands))
    if backend == on_host.BACKEND and _compat.is_unwatched(*tensors):  # the operator would take a third of the time
        kept = operators.host_plan(static, inputs)
        if plans is not None and not call.biases and settings.score_mod is None:
            plans[_kind(call, settings)] = kept
        if results := on_host.attend(kept, inputs):
            return division.results(results)
    tensors = _distinct(tensors)
    if torch.compiler.is_dynamo_compiling() and not has_backward:
        # Dynamo would inline the forward itself, and miscount its *tensors into passing it a ctx.
        return division.results(Results(*Attention.forward(tuple(static), *tensors)))
    return division.results(Results(*custom_ops.apply(Attention, device, tuple(static), *tensors)))


def _kind(call: Call, settings: Settings) -> Hashable:
    """All that the checks and the plan depend on, but for the mask."""
    tensors = (*call[:3], *([] if settings.sinks is None else [settings.sinks]))
    return *settings[:3], len(call.biases), *[(x.shape, x.dtype, x.is_cpu, x.requires_grad) for x in tensors]


def _as_planned(call: Call, settings: Settings, plans: dict[Hashable, Any]) -> Results | None:
    if torch.is_grad_enabled() or _checks.is_autocast(call.query) or not _compat.is_unwatched(*call[:3]):
        return None
    return on_host.attend(plans.get(_kind(call, settings)), Inputs(*call[:3], settings.sinks))


def _score(
    call: Call, settings: Settings, query: Tensor, key: Tensor, sizes: Sizes, division: dtensors.Undivided
) -> tuple[Mask | None, str, tuple[Operand, ...]]:
    """(the call's mask, without the pairs that a bias puts at -inf; the score's source; its operands)."""
    mask, source = call.mask, syntax.SCORE
    operands: tuple[Operand, ...] = ()
    if settings.score_mod is not None:
        may_learn = needs_gradient(query, key) or _compat.is_exporting()  # a program may be differentiated later
        source, operands = record.score_mod(settings.score_mod, query.device, may_learn)
        operands = division.operands(operands)
        if call.positions is not None:
            source, operands = call.positions.score(source, operands)
    for name, table in call.biases:
        validation.check_bias_shape(name, _checks.dense_tensor(name, table), sizes, call.batch_axes)
        table = division.table(name, table, ("batch", "heads", "q", "kv")[-table.dim() :])
        table = autocast(name, shapes.shared_once(table, table.dim()))
        validation.check_bias_dtype(name, table, query)
        finite, term, operand = from_bias(table, len(operands), call.batch_axes)
        mask, source, operands = intersect(mask, finite), syntax.apply("add", source, term), (*operands, operand)
    return mask, source, operands


def _as_if_gathered(cache: Tensor, pages: Tensor) -> Tensor:
    """For its shape alone."""
    return cache[:1, :1].transpose(1, 2).expand(1, -1, pages.shape[1] * cache.shape[1], -1)


def _on_any_tensors(work: Callable[[], _Result]) -> _Result:
    """`scan_layers` traces on fake tensors, and fakes only parameters and buffers. A mask's become constants."""
    mode = None if torch.compiler.is_compiling() else _compat.fake_mode()
    if mode is None:
        return work()
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        return work()
    finally:
        mode.allow_non_fake_inputs = allowed


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    """torch.compile refuses to pass one tensor to an autograd Function twice."""
    return [
        x.view_as(x) if any([x is earlier for earlier in tensors[:place]]) else x  # noqa: C419 - dynamo
        for place, x in enumerate(tensors)
    ]
