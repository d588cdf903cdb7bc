"""torch_xla's SPMD: splice a function that uses `shard_map` over an abstract mesh."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_xla
from jax._src.lib import xla_client
from torch_xla.distributed import spmd

from torch_bsattn import _transports
from torch_bsattn._transports import xla
from torch_bsattn._transports.signature import JaxFunction

_TILED = re.compile(r'(?<=mhlo\.sharding = ")\{devices=[^"]*')
_GROUPS = re.compile(r"(replica_groups|source_target_pairs) = dense<([^>]*)>")


def is_on() -> bool:
    return bool(torch_xla.runtime.is_spmd())


def partitions() -> int:
    """The number of devices over which a graph is partitioned."""
    return torch_xla.runtime.global_runtime_device_count() if is_on() else 1


def global_mesh() -> Any:
    return spmd.get_global_mesh()


def call(
    fn: JaxFunction, static: Hashable, devices: tuple[int, ...], tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """`_transports.call`, with the mesh's n-th place, in row-major order, on `devices[n]`."""
    edit = None if devices == tuple(range(len(devices))) else _Renumbering(devices)
    return xla.call(fn, static, _transports.target_for(tensors[0]), tensors, edit)


@dataclass(frozen=True)
class _Renumbering:
    """JAX numbers devices along its mesh. Left so, tensors on a mesh in another order would all be moved."""

    devices: tuple[int, ...]

    def __call__(self, module: str) -> str:
        return _GROUPS.sub(self._groups, _TILED.sub(self._sharding, module))

    def _sharding(self, match: re.Match[str]) -> str:
        sharding = xla_client.HloSharding.from_string(match[0])
        tiles = sharding.tile_assignment_dimensions()
        devices = np.take(self.devices, sharding.tile_assignment_devices())
        copies = ""
        if sharding.replicate_on_last_tile_dim():
            devices, copies = np.sort(devices.reshape(-1, tiles[-1])).ravel(), " last_tile_dim_replicate"
        return f"{{devices=[{','.join(map(str, tiles))}]{','.join(map(str, devices))}{copies}}}"

    def _groups(self, match: re.Match[str]) -> str:
        text = match[2]  # MLIR prints more than 100 numbers as their bytes
        places = np.frombuffer(bytes.fromhex(text[3:-1]), "<i8") if text[0] == '"' else json.loads(text)
        devices = np.take(self.devices, places).astype("<i8")
        printed = f'"0x{devices.tobytes().hex()}"' if text[0] == '"' else json.dumps(devices.tolist())
        return f"{match[1]} = dense<{printed}>"
