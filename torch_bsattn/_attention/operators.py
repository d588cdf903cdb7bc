"""The forward and backward as PyTorch operators, which compilers and transforms treat as opaque.

Each takes a flat list of tensors and the fields of `Static`. A new input therefore changes no schema.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_kernels import attention, records
from jax_kernels.plan import faulty
from jax_kernels.records import AXES, Cotangents, Gradients, Inputs, Results
from torch_bsattn import _transports
from torch_bsattn._attention import buckets, placements
from torch_bsattn._mask import syntax
from torch_bsattn._mask.flex import lowering
from torch_bsattn._mask.operands import Sizes, with_bools
from torch_bsattn._transports import labels


class Static(NamedTuple):
    """All of a call but its tensors. Exported programs hold these fields."""

    slots: str  # from `records.flatten`
    mask: str
    score_mod: str
    scale: float | None
    softcap: float | None
    dropout_p: float
    backend: str
    placement: str  # from `placements.place`
    bools: str  # from `operands.mark_bools`; the backward puts "g" for each operand whose gradient it wants

    @property
    def learned(self) -> list[int]:
        return [number for number, mark in enumerate(self.bools) if mark == "g"]


_SCHEMA = (
    "(Tensor[] tensors, str slots, str mask, str score_mod, float? scale, float? softcap, float dropout_p, "
    "str backend, str placement, str bools) -> Tensor[]"
)


def _options(static: Static) -> attention.Options:
    """But for what lowering and flattening add."""
    shards, _, shard = placements.read(static.placement)
    return attention.Options(
        "", "", "", static.scale, static.softcap, static.dropout_p, static.backend, shards, (), shard
    )


def _lowered(static: Static, inputs: Inputs) -> lowering.Lowered:
    """Any mask_mod and score_mod, as plain source and tables."""
    query, sources = inputs.query, (static.mask, static.score_mod)
    operands = with_bools(inputs.operands, static.bools)
    sizes = Sizes(*_options(static).sizes(inputs))
    return lowering.lower_with_gradients(sources, operands, static.learned, sizes, query.device)


def _call(
    kernel: Callable[..., Any], static: Static, lowered: lowering.Lowered, inputs: Inputs, *others: Any
) -> list[Tensor]:
    mask, score_mod = lowered.sources
    options = _options(static)._replace(mask=mask, score_mod=score_mod, learned=lowered.learned)
    inputs = inputs._replace(operands=tuple(lowered.operands))

    def run(retries: bool | None) -> list[Tensor]:
        devices = placements.read(static.placement).devices
        carry = functools.partial(_carry, kernel, options._replace(retries=retries), devices)
        return buckets.call(carry, options, inputs, *others)

    if inputs.query.device.type != "cpu":
        return run(False if inputs.query.is_meta else None)  # an estimate is for finite inputs
    results = run(False)  # these can be read, so the second pass is compiled only once a NaN calls for it
    if not any(math.isnan(x.sum()) for x in results[: 3 if others else 1]):
        return results
    if not others and len(rows := (Results(*results).row_sum == faulty.RAISED).nonzero()):
        raise faulty.error(syntax.messages(mask) + syntax.messages(score_mod), int(rows[0, 2]))
    return run(True)


def _carry(
    kernel: Callable[..., Any], options: attention.Options, devices: Any, inputs: Inputs, *others: Any
) -> list[Tensor]:
    """Hands the records to a transport."""
    slots, tensors = records.flatten(inputs, *others)
    query, options = inputs.query, options._replace(slots=slots)
    stored = labels.stored_dtype(query)
    if stored == query.dtype:
        return list(_transports.call(kernel, options, tensors, devices))
    # Where float32 is stored as bfloat16, the kernels are bfloat16's. Statistics, which have no width, stay.
    tensors = [x.to(stored) if len(AXES[name]) == 4 else x for name, x in zip(slots.split(), tensors, strict=True)]
    return [x.to(query.dtype) if x.dim() == 4 else x for x in _transports.call(kernel, options, tensors, devices)]


def _blank_results(tensors: list[Tensor], slots: str, *_: Any) -> list[Tensor]:
    inputs = records.unflatten(Inputs, slots, tensors)
    rows = inputs.query.shape[:3]
    statistics = [inputs.query.new_empty(rows, dtype=torch.float32) for _ in Results._fields[1:]]
    return [inputs.query.new_empty((*rows, inputs.value.shape[3])), *statistics]


def _blank_gradients(tensors: list[Tensor], *fields: Any) -> list[Tensor]:
    static = Static(*fields)
    batch, names = records.unflatten(Inputs, static.slots, tensors).query.shape[:1], static.slots.split()
    return [
        tensors[place].new_empty((*(batch if names[place] == "sinks" else ()), *tensors[place].shape))
        for place in records.differentiable(static.slots, static.learned)
    ]


@_transports.operator("attention_forward", _SCHEMA)
def forward(tensors: list[Tensor], *fields: Any) -> list[Tensor]:
    """From `Inputs` to `Results`."""
    static = Static(*fields)
    inputs = records.unflatten(Inputs, static.slots, tensors)
    if inputs.query.numel() and inputs.key.numel():
        return _call(attention.forward, static, _lowered(static, inputs), inputs)
    results = Results(*(blank.zero_() for blank in _blank_results(tensors, static.slots)))
    lse = results.lse.fill_(-torch.inf) if inputs.sinks is None else results.lse.copy_(inputs.sinks[:, None])
    return list(results._replace(lse=lse))


@_transports.operator("attention_backward", _SCHEMA)
def backward(tensors: list[Tensor], *fields: Any) -> list[Tensor]:
    """From `Inputs`, `Saved` and `Cotangents` to `Gradients`."""
    static = Static(*fields)
    inputs = records.unflatten(Inputs, static.slots, tensors)
    if inputs.pages is not None:
        raise RuntimeError("attention on a paged cache has no gradient; train on packed keys, with cu_seq_k.")
    cotangents = records.unflatten(Cotangents, static.slots, tensors)
    if inputs.query.numel() and inputs.key.numel():
        saved, lowered = records.unflatten(records.Saved, static.slots, tensors), _lowered(static, inputs)
        gradients = _call(attention.backward, static, lowered, inputs, saved, cotangents)
        first = len(gradients) - len(lowered.learned)
        of_tables = zip(gradients[first:], lowered.learned, strict=True)
        return gradients[:first] + lowered.pull_back([x.to(lowered.operands[n].dtype) for x, n in of_tables])
    zeros = [blank.zero_() for blank in _blank_gradients(tensors, *fields)]
    if inputs.sinks is not None:
        zeros[Gradients._fields.index("sinks")] = cotangents.d_lse.sum(-1)
    return zeros


def _batching_rule(op: Any) -> Callable[..., Any]:
    """One call serves if vmap only adds examples, and all results have those on their first axis."""

    def rule(info: Any, in_dims: Sequence[Any], tensors: list[Tensor], *fields: Any) -> tuple[list[Tensor], list[int]]:
        static, dims = Static(*fields), in_dims[0]
        mapped = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(tensors, dims, strict=True)
        ]
        has_examples = ["B" in AXES[name] for name in static.slots.split()]
        only_adds_examples = all(has or dim is None for has, dim in zip(has_examples, dims, strict=True))
        reads_example = static.dropout_p or any(map(syntax.tells_examples_apart, (static.mask, static.score_mod)))
        inputs = records.unflatten(Inputs, static.slots, mapped)
        sums_over_examples = static.learned or inputs.key.shape[1] != inputs.query.shape[1]
        if only_adds_examples and not reads_example and not sums_over_examples and inputs.pages is None:
            merged = [
                x.flatten(0, 1) if has else own for x, own, has in zip(mapped, tensors, has_examples, strict=True)
            ]
            results = [result.unflatten(0, mapped[0].shape[:2]) for result in op(merged, *static)]
        else:
            calls = [op([x[i] for x in mapped], *static) for i in range(info.batch_size)]
            results = list(map(torch.stack, zip(*calls, strict=True)))
        return results, [0] * len(results)

    return rule


forward.register_fake(_blank_results)
backward.register_fake(_blank_gradients)
forward.register_vmap(_batching_rule(forward))
backward.register_vmap(_batching_rule(backward))
