"""The forward and backward as PyTorch operators, which compilers and transforms treat as opaque."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jax_kernels import attention
from jax_kernels.distributed import mapped
from torch_bsattn import _transports
from torch_bsattn._mask.flex import lowering
from torch_bsattn._mask.operands import Sizes
from torch_bsattn._transports import labels

# The fields of `attention.Options`, but for `has_sinks`; what `placement.place` gives; what `mark_bools` gives.
_STATIC = (
    "str mask, str score_mod, float? scale, float? softcap, float dropout_p, str backend, str placement, str bools"
)
_INPUTS = "Tensor query, Tensor key, Tensor value"
_EXTRAS = "Tensor? sinks, Tensor[] operands"
_RESULTS = "Tensor out, Tensor row_max, Tensor row_sum, Tensor d_out, Tensor d_lse"


def mark_bools(operands: Sequence[Tensor]) -> str:
    """torch_xla's scan multiplies its inputs by 1, so a traced graph may get int64 where it was promised bool."""
    return "".join(["b" if operand.dtype == torch.bool else "-" for operand in operands])


def _call(
    name: str,
    tensors: Sequence[Tensor],
    sinks: Tensor | None,
    operands: list[Tensor],
    static: Any,
) -> tuple[Tensor, ...]:
    """Where float32 is stored as bfloat16, the kernels are bfloat16's. Statistics, which have no width, stay."""
    said, stored = tensors[0].dtype, labels.stored_dtype(tensors[0])
    if stored != said:
        results = _call(name, [x.to(stored) if x.dim() == 4 else x for x in tensors], sinks, operands, static)
        return tuple(x.to(said) if x.dim() == 4 else x for x in results)
    *fields, placement, bools = static
    operands = [x.bool() if mark == "b" else x for x, mark in zip(operands, bools, strict=True)]
    options = attention.Options(*fields, has_sinks=sinks is not None)  # type: ignore[misc]
    options, operands = _lowered(options, tensors[0], tensors[1], operands)
    inputs = [*tensors, *([] if sinks is None else [sinks]), *operands]
    if not placement:
        return _transports.call(getattr(attention, name), options, inputs)
    from torch_bsattn._transports import spmd

    shards, devices = placement.read(placement)
    return spmd.call(getattr(mapped, name), (options, shards), devices, inputs)


def _lowered(
    options: attention.Options, query: Tensor, key: Tensor, operands: list[Tensor]
) -> tuple[attention.Options, list[Tensor]]:
    """With any mask_mod and score_mod as plain source and tables. Dropout's seed stays last."""
    count = len(operands) - bool(options.dropout_p)
    sizes = Sizes(query.shape[0], query.shape[1], query.shape[2], key.shape[2])
    sources, tables = lowering.lower((options.mask, options.score_mod), operands[:count], sizes, query.device)
    return options._replace(mask=sources[0], score_mod=sources[1]), [*tables, *operands[count:]]


def _blank_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    statistics = [query.new_empty(query.shape[:3], dtype=torch.float32) for _ in range(3)]
    return query.new_empty((*query.shape[:3], value.shape[3])), *statistics


def _blank_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return (
        *(x.new_empty(x.shape) for x in (query, key, value)),
        query.new_empty(query.shape[:2], dtype=torch.float32),
    )


@torch.library.custom_op(
    "torch_bsattn::attention_forward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_EXTRAS}, {_STATIC}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, operands: list[Tensor], *static: Any
) -> tuple[Tensor, ...]:
    """(out, lse, row_max, row_sum). The last two mean something only to `backward`."""
    if query.numel() and key.numel():
        return _call("forward", (query, key, value), sinks, operands, static)
    out, lse, row_max, row_sum = _blank_results(query, key, value)
    lse = lse.fill_(-torch.inf) if sinks is None else lse.copy_(sinks[:, None])
    return out.zero_(), lse, row_max.zero_(), row_sum.zero_()


@torch.library.custom_op(
    "torch_bsattn::attention_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_RESULTS}, {_EXTRAS}, {_STATIC}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def backward(*args: Any) -> tuple[Tensor, ...]:
    """The gradients of query, key and value, and that of the sinks in each example, [B, H]."""
    tensors, (sinks, operands, *static) = args[: attention.BACKWARD_ARRAYS], args[attention.BACKWARD_ARRAYS :]
    query, key, *_, d_lse = tensors
    if not (query.numel() and key.numel()):
        return (*(x.new_zeros(x.shape) for x in tensors[:3]), d_lse.sum(-1))
    grads = _call("backward", tensors, sinks, operands, static)
    return grads if sinks is not None else (*grads, d_lse.new_zeros(query.shape[:2]))


def _batching_rule(op: Any, batched_count: int) -> Callable[..., Any]:
    """The op's first `batched_count` arguments, and all its results, have the examples on their first axis."""

    def rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        def leading(tensor: Tensor, dim: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        tensors = list(map(leading, args[:batched_count], in_dims))
        sinks, operands, *static = args[batched_count:]
        sinks_dim, operand_dims = in_dims[batched_count : batched_count + 2]
        mask, score_mod, _, _, dropout_p = static[:5]
        tells_examples_apart = '"b"' in mask or '"b"' in score_mod or dropout_p
        if sinks_dim is None and all(dim is None for dim in operand_dims) and not tells_examples_apart:
            merged = op(*(tensor.flatten(0, 1) for tensor in tensors), sinks, operands, *static)
            results = tuple(result.unflatten(0, tensors[0].shape[:2]) for result in merged)
        else:
            calls = [
                op(
                    *(tensor[i] for tensor in tensors),
                    None if sinks is None else leading(sinks, sinks_dim)[i],
                    [operand[i] for operand in map(leading, operands, operand_dims)],
                    *static,
                )
                for i in range(info.batch_size)
            ]
            results = tuple(map(torch.stack, zip(*calls, strict=True)))
        return results, (0,) * len(results)

    return rule


forward.register_fake(_blank_results)
backward.register_fake(_blank_gradients)
forward.register_vmap(_batching_rule(forward, 3))
backward.register_vmap(_batching_rule(backward, attention.BACKWARD_ARRAYS))


def _out_and_lse(*args: Any) -> tuple[Tensor, ...]:
    return tuple(torch.ops.torch_bsattn.attention_forward(*args)[:2])


# Programs that release 0.1.0 exported name this operator, so its schema and results are fixed.
torch.library.define("torch_bsattn::attention", f"({_INPUTS}, {_EXTRAS}, {_STATIC}) -> (Tensor, Tensor)")
torch.library.impl("torch_bsattn::attention", "CompositeImplicitAutograd", _out_and_lse)
torch.library.register_vmap("torch_bsattn::attention", _batching_rule(_out_and_lse, 3))
