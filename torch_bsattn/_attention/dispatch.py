"""The checked call on [batch, heads, length, width], which every public attention function ends in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from jax_kernels import records
from jax_kernels.records import Inputs, Results
from torch_bsattn import _checks, _compat, _transports, masks
from torch_bsattn._attention import dtensors, operators, placements, seeds, validation
from torch_bsattn._attention.autograd import Attention
from torch_bsattn._attention.packing import Places
from torch_bsattn._mask import syntax, topk
from torch_bsattn._mask.conversions import from_bias, intersect
from torch_bsattn._mask.flex import record
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand, mark_bools, prepare, without_repeats

_Result = TypeVar("_Result")


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | None,
    bias: Tensor | tuple[Tensor, ...] | None = None,
    batch_axes: tuple[int, ...] = (),
    places: Places | None = None,
    pages: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    backend: str = "auto",
    mesh: Any = None,
    partition_spec: placements.PartitionSpec | None = None,
) -> Results:
    """The options are `block_sparse_attention`'s. The results are contiguous.

    `bias` is a float `attn_mask`, or several. It broadcasts to `batch_axes`, if those were merged into the batch.
    `places` is what the `score_mod` sees. With `pages`, the key and the value are a paged cache, as in `Inputs`.
    """
    query, key, value = _autocast("query", query), _autocast("key", key), _autocast("value", value)
    division = dtensors.division_of(query)
    query, key, value = division.inputs(query, key, value)
    seen = (key, value) if pages is None else (_as_if_gathered(key, pages), _as_if_gathered(value, pages))
    sizes = division.sizes(validation.check_inputs(query, *seen, _checks.flag("enable_gqa", enable_gqa)))
    scale, softcap, dropout_p = validation.check_numbers(scale, softcap, dropout_p)
    _checks.backend(backend)
    placement, batch_shards = placements.place(mesh, partition_spec, query, seen[0])
    if batch_shards > 1 and key.shape[0] != sizes.batch:
        key, value = key.expand(sizes.batch, -1, -1, -1), value.expand(sizes.batch, -1, -1, -1)
    if sinks is not None:
        validation.check_sinks(sinks, sizes.heads, query.device)
        sinks = division.own_heads(division.table("sinks", sinks, ("heads",))).float()

    mask = intersect(mask, masks.causal() if _checks.flag("is_causal", is_causal) else None)
    mod_source = syntax.SCORE
    of_mod: tuple[Operand, ...] = ()
    if score_mod is not None:  # an exported program may be differentiated later
        mod_source, of_mod = record.score_mod(
            score_mod, query.device, _needs_gradient(query, key) or _compat.is_exporting()
        )
        of_mod = division.operands(of_mod)
        if places is not None:
            mod_source, of_mod = places.moved(mod_source, of_mod)
    for table in () if bias is None else bias if isinstance(bias, tuple) else (bias,):
        validation.check_bias_shape(_checks.dense_tensor("attn_mask", table), sizes, batch_axes)
        table = division.table("attn_mask", table, ("batch", "heads", "q", "kv")[-table.dim() :])
        table = _autocast("attn_mask", shared_once(table, table.dim()))
        validation.check_bias_dtype(table, query)
        finite, term, operand = from_bias(table, len(of_mod), batch_axes)
        mask, mod_source, of_mod = intersect(mask, finite), syntax.apply("add", mod_source, term), (*of_mod, operand)
    mask_source, of_mask = (syntax.TRUE, ()) if mask is None else (mask._source, division.operands(mask._operands))
    mask_source, of_mask = _on_any_tensors(lambda: topk.routed(mask_source, of_mask, sizes, query.device))
    operands = _on_any_tensors(
        lambda: prepare(of_mask, sizes, query.device) + prepare(of_mod, sizes, query.device, is_differentiable=True)
    )
    seed = seeds.draw(query.device) if dropout_p else None
    slots, tensors = records.flatten(Inputs(query, key, value, sinks, seed, pages, tuple(operands)))
    if pages is not None:
        validation.check_paged(backend, placement)
    tensors = _distinct(tensors)
    static = operators.Static(
        slots=slots,
        mask=mask_source,
        score_mod=syntax.numbered_from(len(of_mask), mod_source),
        scale=scale,
        softcap=softcap,
        dropout_p=dropout_p,
        backend=backend,
        placement=placement or division.placement,
        bools=mark_bools(operands),
    )
    if torch.compiler.is_dynamo_compiling() and not _needs_gradient(*tensors):
        # Dynamo would inline the forward itself, and miscount its *tensors into passing it a ctx.
        return division.results(Results(*Attention.forward(tuple(static), *tensors)))
    return division.results(Results(*_transports.apply(Attention, query.device, tuple(static), *tensors)))


def _as_if_gathered(cache: Tensor, pages: Tensor) -> Tensor:
    """For its shape alone."""
    return cache[:1, :1].transpose(1, 2).expand(1, -1, pages.shape[1] * cache.shape[1], -1)


def shared_once(tensor: Tensor, axes: int) -> Tensor:
    """Those of its first axes that `expand` made go back to size 1, where that changes no result.

    Each repeat has a gradient of its own, and an exported program may later be given other strides.
    """
    return tensor if _needs_gradient(tensor) or _compat.is_exporting() else without_repeats(tensor, axes)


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


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _autocast(name: str, tensor: Tensor) -> Tensor:
    """Follows autocast as `scaled_dot_product_attention` does."""
    kind = _checks.dense_tensor(name, tensor).device.type
    if kind != "meta" and tensor.dtype in _checks.FLOATS and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    """torch.compile refuses to pass one tensor to an autograd Function twice."""
    return [
        x.view_as(x) if any([x is earlier for earlier in tensors[:place]]) else x  # noqa: C419 - dynamo
        for place, x in enumerate(tensors)
    ]
