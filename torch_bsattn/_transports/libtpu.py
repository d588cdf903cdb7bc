"""The TPU compiler, which runs on any Linux host, with or without a chip."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from jax.experimental import topologies

from jax_kernels.target import CHIPS, UNKNOWN_CHIP, Chip
from torch_bsattn._transports import isolation

_CHIP_OF_KIND = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7x": "tpu7x",
}
_ONE_HOST = {"v4": "2x2x1", "v5e": "2x2", "v5p": "2x2x1", "v6e": "2x2", "tpu7x": "2x2x1"}

_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}
_lock = threading.Lock()


def chip_of_kind(device_kind: str) -> Chip:
    """The chip that PJRT calls `device_kind`."""
    return CHIPS.get(_CHIP_OF_KIND.get(device_kind, ""), UNKNOWN_CHIP)


@functools.lru_cache(16)
def devices(chip: str, topology: str | None = None) -> tuple[Any, ...]:
    """Devices of a slice that can be compiled for and not run on."""
    with _lock, isolation.backends_held_back():
        for name, value in _OFFLINE.items():
            os.environ.setdefault(name, value)
        return tuple(topologies.get_topology_desc(f"{chip}:{topology or _ONE_HOST[chip]}", "tpu").devices)
