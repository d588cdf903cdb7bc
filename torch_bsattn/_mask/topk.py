"""`topk_blocks`: a mask that holds queries and keys, and becomes lists of blocks once the whole mask is known."""

from __future__ import annotations

import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_kernels import attention, records, routing
from jax_kernels.arrays import ceil_div
from jax_kernels.records import Inputs
from torch_bsattn import _checks, _transports
from torch_bsattn._geometry import buckets
from torch_bsattn._mask import syntax
from torch_bsattn._mask.flex import lowering
from torch_bsattn._mask.operands import Operand, Sizes, check, listed_blocks, mark_bools, prepare, with_bools
from torch_bsattn._transports import custom_ops

_NAME = "topk_blocks' routing"
_UNALIGNED = (
    "topk_blocks needs the first query of each block, but the shift starts inside one; give it the queries of the "
    "whole sequence and shift it too, shift by a multiple of its block_size, or route each token with (1, n)."
)


def unrouted(
    query: Tensor, key: Tensor, k: int, block_size: tuple[int, int], causal: bool, pool: str, per_group: bool
) -> tuple[str, tuple[Operand, ...]]:
    """The mask's source and operands."""
    _check(query, key)
    if block_size[0] not in (1, block_size[1]):
        raise ValueError(f"block_size is {block_size}; pass one size for both sides, or (1, n) to route each token.")
    if not isinstance(pool, str) or pool not in ("mean", "max"):
        raise ValueError(f'pool is {pool!r}; pass "mean" or "max".')
    return syntax.routed(k, block_size[1], block_size[0] == 1, causal, pool, per_group), (
        Operand(query.detach(), _NAME, ("batch", "groups", "q", "any"), "as it is"),
        Operand(key.detach(), _NAME, ("batch", "any", "kv", "any"), "as it is"),
    )


def routed(
    source: str, operands: tuple[Operand, ...], sizes: Sizes, device: torch.device
) -> tuple[str, tuple[Operand, ...]]:
    """The mask with each router's choice in its place. The other operands keep their numbers."""
    routers = syntax.routers(source)
    if not routers:
        return source, operands
    blank = Operand(torch.zeros(1, dtype=torch.int32, device=device), _NAME, ("any",))
    of_routers = [router[0] + step for router in routers for step in (0, 1)]
    for number in of_routers:
        check(operands[number], sizes, device)
    results = [blank if number in of_routers else operand for number, operand in enumerate(operands)]
    tables, leaves = prepare(tuple(results), sizes, device), []
    for first, text, context, is_shifted, (block_size, per_token, causal) in routers:
        query, key = (_prepared(operands[first + step].tensor, device) for step in (0, 1))
        if syntax.tells_examples_apart(context):
            query, key = query.expand(sizes.batch, -1, -1, -1), key.expand(sizes.batch, -1, -1, -1)
        q_len, kv_len = query.shape[2], key.shape[2]
        # Fewer queries than keys are the call's own, and lie where a shift says, if there is one.
        is_whole = not (syntax.is_shifted(context) and q_len == sizes.q_len and q_len != kv_len)
        may_straddle = not per_token and syntax.may_hold_documents(context)
        count = 2 if may_straddle and not causal else 1
        arguments = text, context, count, is_whole, mark_bools(tables), sizes.heads, sizes.q_len
        followed, *lists = custom_ops.call(choose, device, [query, key, *tables], *arguments)

        row, choices = syntax.Q if is_whole else syntax.OWN_Q, syntax.FALSE
        follows = syntax.take(len(results), syntax.B, row)
        results.append(Operand(followed, _NAME, ("any", "any"), "as it is"))
        for number, indices in enumerate(lists):
            sides = 1 if per_token else block_size, block_size
            listed, operand = listed_blocks(indices, _NAME, sides, (q_len, kv_len), row=row)
            choice = syntax.numbered_from(len(results), listed)
            results.append(operand.changed(indices, is_shifted))
            if may_straddle:
                block = syntax.apply("floordiv", row, block_size)
                own = block if is_whole else syntax.take(len(results) - 1, syntax.B, 0, block, 0)
                is_own = syntax.apply("eq", own, syntax.apply("floordiv", syntax.KV, block_size))
                may_follow = syntax.apply("eq", follows, number + 1)
                choice = syntax.apply(
                    "and", choice, syntax.apply("or", may_follow, is_own) if number == 0 else may_follow
                )
            choices = syntax.apply("or", choices, choice)
        if not is_whole and not per_token:
            is_unaligned = syntax.apply("eq", follows, routing.UNALIGNED)
            choices = syntax.checked(choices, is_unaligned, is_unaligned, _UNALIGNED)
        leaves.append(choices)
    return syntax.with_choices(source, tuple(leaves)), tuple(results)


def _prepared(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device) if tensor.dtype in _checks.FLOATS else tensor.to(device, torch.float32)


def _blank_choice(tensors: list[Tensor], text: str, context: str, count: int, *_: Any) -> list[Tensor]:
    """An axis that may have size 1 would tie an exported program to some lengths, so there are two rows or more."""
    (query, key), rule = tensors[:2], routing.Rule(*json.loads(text))
    rows = torch.sym_max(ceil_div(query.shape[2], 1 if rule.per_token else rule.block_size), 2)
    columns = 1 + torch.sym_min(rule.k, ceil_div(key.shape[2], rule.block_size))
    shapes = [(query.shape[0], (key if rule.per_group else query).shape[1], rows, columns)] * count
    return [query.new_empty(shape, dtype=torch.int32) for shape in [(query.shape[0], query.shape[2]), *shapes]]


@custom_ops.operator("route")
def choose(
    tensors: list[Tensor], text: str, context: str, count: int, is_whole: bool, bools: str, heads: int, q_len: int
) -> list[Tensor]:
    """`routing.choose`, of the query, the key and the context's operands, for a call of so many heads and queries."""
    (query, key, *operands), blanks = tensors, _blank_choice(tensors, text, context, count)
    if not query.numel() or not key.numel():
        return [blank.zero_() for blank in blanks]
    sizes = Sizes(query.shape[0], heads, q_len, key.shape[2])
    (context,), operands = lowering.lower([context], with_bools(operands, bools), sizes, query.device)
    is_self = query.shape[2] == key.shape[2] or not is_whole
    route = routing.Route(routing.Rule(*json.loads(text)), context, heads, count, is_whole, is_self)
    inputs = Inputs(query, key, key[..., :0], operands=tuple(operands))
    inputs = buckets.padded(attention.Options(mask=context, score_mod=text), inputs).inputs
    slots, given = records.flatten(inputs._replace(value=None))
    followed, *lists = _transports.call(routing.choose, route._replace(slots=slots), given)
    rows, columns = blanks[1].shape[2:]
    lists = [F.pad(x[:, :, :rows, :columns], (0, 0, 0, max(rows - x.shape[2], 0)), value=-1) for x in lists]
    return [x.contiguous() for x in (followed[:, : query.shape[2]], *lists)]


choose.register_fake(_blank_choice)
choose.register_vmap(custom_ops.one_by_one(choose))


def _check(query: Tensor, key: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key)):
        if not _checks.dense_tensor(name, tensor).is_floating_point():
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to float32, bfloat16 or float16.")
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; pass [batch, heads, length, width].")
    if key.device != query.device:
        raise ValueError(f"key is on {key.device} but query is on {query.device}; move them to one device.")
    same = key.shape[0] == query.shape[0] and key.shape[3] == query.shape[3]
    if not same or key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        raise ValueError(
            f"query has shape {list(query.shape)} and key {list(key.shape)}; pass the same batch size and width, "
            "and a number of key heads that divides the query's."
        )
