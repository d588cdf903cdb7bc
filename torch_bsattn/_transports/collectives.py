"""JAX's collectives, made by `torch.distributed` without waiting for them.

TorchTPU has no stable way to send to one peer, so what goes to single peers is an all-to-all with empty parts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Arriving(NamedTuple):
    work: Any
    result: Callable[[], Tensor]


def arrived(held: Tensor | Arriving) -> Tensor:
    if isinstance(held, Tensor):
        return held
    held.work.wait()
    return held.result()


class Peers:
    """The processes along an axis. A group numbers them by rank, which may be another order."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.count, self.own = len(ranks), ranks.index(dist.get_rank())
        self.group = _group(dist.group.WORLD, tuple(sorted(ranks)))
        self.in_group = [sorted(ranks).index(rank) for rank in ranks]

    def ordered(self, parts: Tensor, by_rank: bool) -> Tensor:
        """From one of those orders to the other, along the first axis."""
        order = sorted(range(self.count), key=self.in_group.__getitem__) if by_rank else self.in_group
        return parts if order == sorted(order) else parts[order]


@functools.cache
def _group(world: Any, ranks: tuple[int, ...]) -> Any:
    return world if len(ranks) == world.size() else dist.new_group(list(ranks), use_local_synchronization=True)


def _permute(peers: Peers, tensor: Tensor, params: dict[str, Any]) -> Arriving:
    sent, received = [0] * peers.count, [0] * peers.count
    for source, target in params["perm"]:
        sent[peers.in_group[target]] += source == peers.own
        received[peers.in_group[source]] += target == peers.own
    result = (torch.empty_like if any(received) else torch.zeros_like)(tensor := tensor.contiguous())
    ends = result[None][: sum(received)], tensor[None][: sum(sent)]
    return Arriving(dist.all_to_all_single(*ends, received, sent, peers.group, async_op=True), lambda: result)


def _all_to_all(peers: Peers, tensor: Tensor, params: dict[str, Any]) -> Arriving:
    """Of the first axis, which has a part for each peer."""
    sent = peers.ordered(tensor, by_rank=True).contiguous()
    result = torch.empty_like(sent)
    work = dist.all_to_all_single(result, sent, group=peers.group, async_op=True)
    return Arriving(work, lambda: peers.ordered(result, by_rank=False))


def _all_gather(peers: Peers, tensor: Tensor, params: dict[str, Any]) -> Arriving:
    parts = [torch.empty_like(tensor := tensor.contiguous()) for _ in range(peers.count)]
    work = dist.all_gather(parts, tensor, peers.group, async_op=True)
    return Arriving(work, lambda: torch.cat([parts[n] for n in peers.in_group], params["all_gather_dimension"]))


def _reduce_scatter(peers: Peers, tensor: Tensor, params: dict[str, Any]) -> Arriving:
    axis = params["scatter_dimension"]
    parts = _all_to_all(peers, tensor.unflatten(axis, (peers.count, -1)).movedim(axis, 0), params)
    return Arriving(parts.work, lambda: parts.result().sum(0))


def _sum(peers: Peers, tensor: Tensor, params: dict[str, Any]) -> Arriving:
    result = tensor.clone(memory_format=torch.contiguous_format)
    return Arriving(dist.all_reduce(result, group=peers.group, async_op=True), lambda: result)


BY_NAME = {
    "ppermute": _permute,
    "all_to_all": _all_to_all,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "psum": _sum,
}
