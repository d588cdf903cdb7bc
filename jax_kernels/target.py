"""Where a computation will run. A transport says so; JAX is never asked, since asking takes the chip."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    """What the kernels and `check_tpu` need to know of one TPU device."""

    name: str
    hbm_bytes: int
    vmem_bytes: int  # per core
    cores: int  # that share one grid
    mxu_width: int
    smem_bytes: int = MIB
    has_rough_functions: bool = False  # its exp and log are off by tens of units in the last place, or more


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", 32 * GIB, 16 * MIB, cores=2, mxu_width=128, has_rough_functions=True),
        Chip("v5e", 16 * GIB, 128 * MIB, cores=1, mxu_width=128, has_rough_functions=True),
        Chip("v5p", 95 * GIB, 64 * MIB, cores=2, mxu_width=128, has_rough_functions=True),
        Chip("v6e", 32 * GIB, 128 * MIB, cores=1, mxu_width=256),
        Chip("tpu7x", 96 * GIB, 64 * MIB, cores=1, mxu_width=256),
    )
}
UNKNOWN_CHIP = Chip("unknown", 16 * GIB, 16 * MIB, cores=2, mxu_width=128)  # the smallest of each budget


@dataclass(frozen=True)
class Target:
    platform: str  # "cpu", "cuda" or "tpu"
    chip: Chip = UNKNOWN_CHIP  # whose budgets the TPU kernels keep to, in the interpreter too
    interpreter: Hashable = True  # `pallas_call`'s `interpret` for a kernel away from its platform
    has_one_core: bool = False  # of a CPU whose other cores run other shards

    def interpret(self, platform: str) -> Hashable:
        """The `interpret` argument for a Pallas kernel written for `platform`."""
        return False if self.platform == platform else self.interpreter


class Shards(NamedTuple):
    """How a call is divided among devices, which each runtime fills in from its own mesh."""

    batch: int = 1
    heads: int = 1
    sequence: int = 1
    copies: int = 1
    order: tuple[int, ...] = (0, 1, 2, 3)  # of those four axes, along which the shards are numbered in row-major order
    devices: tuple[int, ...] = ()  # of each shard; with `sizes`, the ranks of their processes
    own: tuple[int, ...] = ()  # the shard's numbers along the batch, the heads and the sequence, in place of the ranks
    sizes: tuple[int, ...] = ()  # the whole batch, heads, queries and keys, if the call's tensors are one shard's

    @property
    def is_local(self) -> bool:
        """Whether a process holds one shard, and not all."""
        return bool(self.own or self.sizes)

    def text(self) -> str:
        """To cross a PyTorch operator. It is JSON, written in a way that torch.compile can follow."""
        order, devices, sizes = [", ".join([f"{x}" for x in part]) for part in (self.order, self.devices, self.sizes)]
        return f"[[{self.batch}, {self.heads}, {self.sequence}, {self.copies}, [{order}]], [{devices}], [], [{sizes}]]"


@functools.lru_cache(64)
def read_shards(text: str) -> Shards | None:
    """None for a call on one device, whose text is empty."""
    if not text:
        return None
    (batch, heads, sequence, copies, *order), devices, *others = json.loads(text)  # the last ones may be left out
    return Shards(
        batch, heads, sequence, copies, tuple(*order or [range(4)]), tuple(devices or ()), *map(tuple, others)
    )
