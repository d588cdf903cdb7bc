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
from jax_kernels.compose.exchanges import AXIS
from jax_kernels.plan import faulty, host
from jax_kernels.records import AXES, Cotangents, Gradients, Inputs, Results
from jax_kernels.target import read_shards
from torch_bsattn import _checks, _compat, _transports
from torch_bsattn._geometry import buckets, dtensors
from torch_bsattn._mask import syntax
from torch_bsattn._mask.flex import lowering
from torch_bsattn._mask.operands import Sizes, with_bools
from torch_bsattn._operator import cores, in_place, on_host
from torch_bsattn._transports import custom_ops, labels, stages


class Static(NamedTuple):
    """All of a call but its tensors. Exported programs hold these fields."""

    slots: str  # from `records.flatten`
    mask: str
    score_mod: str
    scale: float | None
    softcap: float | None
    dropout_p: float
    backend: str
    placement: str  # the text of its `Shards`
    bools: str  # from `operands.mark_bools`; the backward puts "g" for each operand whose gradient it wants

    @property
    def learned(self) -> list[int]:
        return [number for number, mark in enumerate(self.bools) if mark == "g"]


_SCHEMA = (
    "(Tensor[] tensors, str slots, str mask, str score_mod, float? scale, float? softcap, float dropout_p, "
    "str backend, str placement, str bools) -> Tensor[]"
)


def _lowered(static: Static, inputs: Inputs) -> tuple[attention.Options, Inputs, lowering.Lowered]:
    """With any mask_mod and score_mod as plain source and tables."""
    address, shards = "contiguous" if inputs.pages is None else "paged", read_shards(static.placement)
    backend = "auto" if static.backend == on_host.BACKEND else static.backend
    options = attention.Options("", "", "", *static[3:6], backend, shards, address=address)
    operands, sizes = with_bools(inputs.operands, static.bools), Sizes(*options.sizes(inputs))
    lowered = lowering.lower_with_gradients(static[1:3], operands, static.learned, sizes, inputs.query.device)
    options = options._replace(mask=lowered.sources[0], score_mod=lowered.sources[1], learned=lowered.learned)
    return options, inputs._replace(operands=tuple(lowered.operands)), lowered


def host_plan(static: Static, inputs: Inputs) -> host.Kept | None:
    return on_host.plan(*_lowered(static, inputs)[:2]) if inputs.query.numel() and inputs.key.numel() else None


def _run(kernel: Callable[..., Any], options: attention.Options, inputs: Inputs, *others: Any) -> list[Tensor]:
    """Where the results can be read, the second pass for NaN is compiled only once one calls for it."""
    if not _checks.is_readable(inputs.query):  # an estimate is for finite inputs
        return _carry(kernel, options._replace(retries=False if inputs.query.is_meta else None), inputs, *others)
    is_alone = not _exchanges(options)  # a process that ran again by itself would wait for the others for ever
    results = _carry(kernel, options._replace(retries=False if is_alone else None), inputs, *others)
    if not any(math.isnan(x.sum()) for x in results[: 3 if others else 1]):
        return results
    if not others and len(rows := (Results(*results).row_sum == faulty.RAISED).nonzero()):
        raise faulty.error(syntax.messages(options.mask) + syntax.messages(options.score_mod), int(rows[0, 2]))
    return _carry(kernel, options._replace(retries=True), inputs, *others) if is_alone else results


def _exchanges(options: attention.Options) -> bool:
    """Whether the call trades tokens with other processes."""
    return options.shards is not None and bool(options.shards.sizes) and options.shards.sequence > 1


def _carry(kernel: Callable[..., Any], options: attention.Options, inputs: Inputs, *others: Any) -> list[Tensor]:
    """Hands the records to a transport."""
    if split := cores.split_of(options, inputs):
        return cores.run(split, kernel, options, inputs, *others)
    query, shards, call = inputs.query, options.shards, _transports.call
    if not _exchanges(options):
        options, inputs = in_place.addressed(options, inputs)
    devices = shards.devices if shards else None
    if shards is not None and shards.is_local:
        numbers, peers = dtensors.place_of(shards)
        inputs = inputs._replace(shard=torch.tensor(numbers, dtype=torch.int32, device=query.device))
        call, devices = (functools.partial(stages.call, axis=AXIS), peers) if _exchanges(options) else (call, None)  # type: ignore[assignment]
    slots, tensors = records.flatten(inputs, *others)
    options, stored = options._replace(slots=slots), labels.stored_dtype(query)
    if stored == query.dtype:
        return list(call(kernel, options, tensors, devices))
    # Where float32 is stored as bfloat16, the kernels are bfloat16's. Statistics, which have no width, stay.
    tensors = [x.to(stored) if len(AXES[name]) == 4 else x for name, x in zip(slots.split(), tensors, strict=True)]
    return [x.to(query.dtype) if x.dim() == 4 else x for x in call(kernel, options, tensors, devices)]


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


def _forward(tensors: list[Tensor], *fields: Any) -> list[Tensor]:
    """From `Inputs` to `Results`."""
    static = Static(*fields)
    inputs = records.unflatten(Inputs, static.slots, tensors)
    if inputs.query.numel() and inputs.key.numel():
        options, inputs, _ = _lowered(static, inputs)
        if static.backend == on_host.BACKEND and (results := on_host.attend(on_host.plan(options, inputs), inputs)):
            return list(results)
        padded = buckets.padded(options, inputs)
        return list(padded.results(Results(*_run(attention.forward, options, padded.inputs))))
    results = Results(*(blank.zero_() for blank in _blank_results(tensors, static.slots)))
    lse = results.lse.fill_(-torch.inf) if inputs.sinks is None else results.lse.copy_(inputs.sinks[:, None])
    return list(results._replace(lse=lse))


def _backward(tensors: list[Tensor], *fields: Any) -> list[Tensor]:
    """From `Inputs`, `Saved` and `Cotangents` to `Gradients`."""
    static = Static(*fields)
    inputs = records.unflatten(Inputs, static.slots, tensors)
    if inputs.pages is not None:
        raise RuntimeError("attention on a paged cache has no gradient; train on packed keys, with cu_seq_k.")
    cotangents = records.unflatten(Cotangents, static.slots, tensors)
    if inputs.query.numel() and inputs.key.numel():
        options, inputs, lowered = _lowered(static, inputs)
        padded, saved = buckets.padded(options, inputs), records.unflatten(records.Saved, static.slots, tensors)
        flat: Any = _run(attention.backward, options, padded.inputs, padded.alike(saved), padded.alike(cotangents))
        tables, count = [inputs.operands[n] for n in lowered.learned], len(flat) - len(lowered.learned)
        gradients = padded.gradients(Gradients(*flat[:count])._replace(operands=tuple(flat[count:])), tables)
        of_tables = [x.to(table.dtype) for x, table in zip(gradients.operands, tables, strict=True)]
        return [*gradients[:count], *lowered.pull_back(of_tables)]  # type: ignore[list-item]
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
        if not only_adds_examples or reads_example or sums_over_examples or inputs.pages is not None:
            return custom_ops.one_by_one(op)(info, in_dims, tensors, *fields)
        merged = [x.flatten(0, 1) if has else own for x, own, has in zip(mapped, tensors, has_examples, strict=True)]
        results = [result.unflatten(0, mapped[0].shape[:2]) for result in op(merged, *static)]
        return results, [0] * len(results)

    return rule


def call_forward(tensors: list[Tensor], *fields: Any) -> list[Tensor]:
    """Past the dispatcher where nothing could tell, since that takes a fifth of a small call's time on a CPU."""
    if _compat.is_unwatched(*tensors) and tensors[0].is_cpu and not torch.is_grad_enabled():
        return _forward([tensor.detach() for tensor in tensors], *fields)
    return forward(tensors, *fields)  # type: ignore[no-any-return]


forward = custom_ops.operator("attention_forward", _SCHEMA)(_forward)
backward = custom_ops.operator("attention_backward", _SCHEMA)(_backward)
forward.register_fake(_blank_results)
backward.register_fake(_blank_gradients)
forward.register_vmap(_batching_rule(forward))
backward.register_vmap(_batching_rule(backward))
