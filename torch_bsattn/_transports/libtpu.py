"""The TPU compiler, which runs on any Linux host, with or without a chip."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import jax
import numpy as np
from jax._src import cloud_tpu_init, compiler, hardware_utils
from jax._src.lib import xla_client
from jax.experimental import topologies
from packaging.version import Version

from jax_kernels.target import CHIPS, GIB, UNKNOWN_CHIP, Chip
from torch_bsattn._transports import isolation

# What is left for a program beside the runtime's own reserve, as the compiler states it when it runs out.
USABLE_HBM_BYTES = {
    chip: int(gib * GIB)
    for chip, gib in {"v4": 30.75, "v5e": 15.75, "v5p": 95.73, "v6e": 31.24, "tpu7x": 94.74}.items()
}
_TORUS_RANK = {"v4": 3, "v5e": 2, "v5p": 3, "v6e": 2, "tpu7x": 3}

# libtpu asks a cloud metadata server for whatever of this it is not told.
_OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
}
_SHARING = {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}  # a compiler need not lock other processes out of the chip
_lock = threading.Lock()


def chips_on_bus() -> tuple[int, str | None]:
    """(how many chips this host has, their name). The runtimes cannot say under SPMD, or ask the network."""
    count, version = hardware_utils.num_available_tpu_chips_and_device_id()
    return count, None if version is None else version.name


def attached_chip() -> Chip:
    """The chip to tune for, in a process whose runtime is on a TPU."""
    name = chips_on_bus()[1]
    if name not in CHIPS:
        found = f"a {name} chip" if name else f"no chip that jax {jax.__version__} knows"
        warnings.warn(
            f"this host's PCI bus shows {found}, and the kernels are tuned for {', '.join(CHIPS)}. They will keep to "
            "the smallest chip's memory, which is slower. In a container, let it see /sys/bus/pci; for a newer chip, "
            "upgrade torch-bsattn and jax.",
            RuntimeWarning,
            stacklevel=2,
        )
    return CHIPS.get(name or "", UNKNOWN_CHIP)


def check_versions() -> None:
    """Raises if libtpu is older than the one that this jax is made for, which only the TPU would show.

    Like JAX, it takes a library that TPU_LIBRARY_PATH names in place of the package's to be new enough.
    """
    package = cloud_tpu_init.maybe_import_libtpu()
    if package is None or cloud_tpu_init.get_tpu_library_path() != package.get_library_path():
        return
    installed = metadata.version("libtpu")
    wanted = re.search(r"libtpu==(\d+(\.\d+)*)", " ".join(metadata.requires("jax") or ()))
    if wanted and Version(installed).release < Version(wanted[1]).release:
        raise ValueError(
            f"libtpu {installed} cannot read the TPU kernels of jax {metadata.version('jax')}, which needs libtpu "
            f"{wanted[1]} or newer. Install torch-bsattn's xla extra for torch_xla, or its torch-tpu extra for "
            "TorchTPU: each pins a jax and a libtpu that work together."
        )


def default_topology(chip: str, count: int) -> str:
    """The squarest slice of at least `count` chips. A host's 2x2 is the smallest there is."""
    sides = [2, 2, 1][: _TORUS_RANK[chip]]
    while math.prod(sides) < count:
        shortest = min(reversed(range(len(sides))), key=sides.__getitem__)
        sides[shortest] *= 2
    return "x".join(map(str, sides))


def parse_topology(chip: str, topology: str) -> str:
    """The sides of a slice, from "4x4" or "v5e:4x4"."""
    if not isinstance(topology, str):
        raise TypeError(f'topology must be a string such as "4x4", got {topology!r}.')
    named_chip, _, sides = topology.rpartition(":")
    if named_chip not in ("", chip):
        raise ValueError(f"topology {topology!r} is not a slice of {chip} chips; pass chip={named_chip!r}.")
    if not re.fullmatch("x".join([r"[1-9]\d*"] * _TORUS_RANK[chip]), sides):
        raise ValueError(
            f"a {chip} slice has {_TORUS_RANK[chip]} sides, as in {default_topology(chip, 4)!r} or "
            f"{default_topology(chip, 64)!r}; got topology {topology!r}."
        )
    return sides


@functools.lru_cache(16)
def devices(chip: str, topology: str | None = None) -> tuple[Any, ...]:
    """The devices of a slice, to compile for and not to run on."""
    check_versions()
    name = f"{chip}:{topology or default_topology(chip, 1)}"
    options = {"chip_config_name": "megacore"} if chip == "v4" else {}  # both cores as one device
    with _lock, _offline(), isolation.backends_held_back():
        try:
            return tuple(topologies.get_topology_desc(name, "tpu", **options).devices)
        except jax.errors.JaxRuntimeError as error:
            if "INVALID_ARGUMENT" not in str(error):
                raise
            raise ValueError(
                f"this libtpu has no slice {name} ({error}); choose another chip, or a topology made of 2x2 hosts."
            ) from None


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """libtpu reads its environment as it loads. A real TPU's describes real hardware, and is left alone."""
    wanted = _SHARING if chips_on_bus()[0] else _SHARING | _OFFLINE_ENVIRONMENT
    missing = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del os.environ[name]


@dataclass(frozen=True)
class Compiled:
    peak_hbm_bytes: int  # on one device; a lower bound if the compiler gave up
    hlo: str | None  # None if the compiler gave up for lack of HBM


def compile_program(stablehlo: bytes, targets: Sequence[Any]) -> Compiled:
    """Compiles a module as torch_xla would: one replica, partitioned over the devices by GSPMD."""
    options = compiler.get_compile_options(
        num_replicas=1, num_partitions=len(targets), device_assignment=np.array([[d.id for d in targets]])
    )
    build = options.executable_build_options
    build.use_shardy_partitioner = False
    build.allow_spmd_sharding_propagation_to_output = [True]  # else every output is all-gathered
    try:
        executable = targets[0].client.compile(stablehlo, xla_client.DeviceList(tuple(targets)), options)
    except jax.errors.JaxRuntimeError as error:
        needed = _hbm_needed(str(error))
        if needed is None:
            raise
        return Compiled(needed, None)
    memory = executable.get_compiled_memory_stats()
    buffers = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = buffers + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return Compiled(peak, executable.hlo_modules()[0].to_string())


def _hbm_needed(message: str) -> int | None:
    """The bytes that an out-of-memory message asks for, unless it is about VMEM or SMEM."""
    if match := re.search(r"Allocation \(size=(\d+)\) would exceed memory.*?space=hbm", message):
        return int(match[1])
    if match := re.search(r"memory space hbm\. Used ([\d.]+)([KMGT]) of", message):
        return int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1))
    return None
