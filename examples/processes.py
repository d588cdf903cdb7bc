"""The language model over the processes that `torchrun` starts, with DTensors round its attention.

Each process holds all the weights, and its own examples and stretch of the sequence. Only attention divides the heads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from model import LanguageModel
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from torch_bsattn import masks

# By the mesh's axes: batch, heads and sequence.
OF_TOKENS = (Shard(0), Replicate(), Shard(1))
OF_ALL_HEADS = (Shard(0), Replicate(), Shard(2))
OF_OWN_HEADS = (Shard(0), Shard(1), Shard(2))


def open_mesh(device: torch.device, shape: Sequence[int]) -> DeviceMesh:
    dist.init_process_group(dist.get_default_backend_for_device(device))
    count = dist.get_world_size()
    if math.prod(shape) != count:
        raise ValueError(f"--mesh has {math.prod(shape)} devices but torchrun started {count}; make the two agree.")
    return init_device_mesh(device.type, tuple(shape))


def own_part(tokens: Tensor, mesh: DeviceMesh) -> Tensor:
    """Of [B, L], which is the same in every process."""
    return DTensor.from_local(tokens, mesh).redistribute(mesh, OF_TOKENS).to_local()


def mean(value: Tensor) -> Tensor:
    dist.all_reduce(value := value.clone())
    return value / dist.get_world_size()


class _OnShards(nn.Module):
    def __init__(self, attention: nn.Module, mesh: DeviceMesh) -> None:
        super().__init__()
        self.attention, self.mesh = attention, mesh

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        whole = (DTensor.from_local(x, self.mesh, OF_ALL_HEADS) for x in (query, key, value))
        out = self.attention(*(x.redistribute(self.mesh, OF_OWN_HEADS) for x in whole), mask)
        return out.redistribute(self.mesh, OF_ALL_HEADS).to_local()


def divided(model: LanguageModel, mesh: DeviceMesh) -> nn.Module:
    """It takes this process's part of the tokens and ids, and its backward averages the gradients."""
    for block in model.blocks:
        block.attention = _OnShards(block.attention, mesh)
    model.angles = model.angles.chunk(mesh.size(2))[mesh.get_local_rank(2)]
    model.document_mask = lambda ids: masks.documents(DTensor.from_local(ids, mesh, OF_TOKENS))
    return nn.parallel.DistributedDataParallel(model.to(mesh.device_type), broadcast_buffers=False)
