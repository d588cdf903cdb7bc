"""Where a computation will run. A transport says so; JAX is never asked, since asking takes the chip."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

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

    def interpret(self, platform: str) -> Hashable:
        """The `interpret` argument for a Pallas kernel written for `platform`."""
        return False if self.platform == platform else self.interpreter
