"""Compile a training step for a TPU, on a machine that has none."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from jax_kernels.target import CHIPS, GIB, Target
from torch_bsattn import _transports
from torch_bsattn._offline import training_state

_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|all-to-all|ragged-all-to-all|collective-broadcast|collective-permute|"
    r"reduce-scatter)(?:-start)?\("
)
_HOST_TRANSFER = re.compile(r" (?:infeed|outfeed)\(| (?:send|recv)\(.*is_host_transfer=true")


@dataclass(frozen=True)
class Report:
    """What `check_tpu` found."""

    chip: str
    chips: int
    peak_hbm_bytes: int  # on each chip
    fits: bool
    kernels: list[str]  # one name for each Pallas call
    host_transfers: int  # reads of a device tensor by the host
    collectives: list[str]  # one name for each, such as "all-gather"
    hlo: str = field(repr=False)

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return (
            f"{self.chips} x {self.chip}: {verdict}, peak HBM {self.peak_hbm_bytes / GIB:.3f} GiB a chip\n"
            f"kernels: {_tally(self.kernels)}\n"
            f"collectives: {_tally(self.collectives)}\n"
            f"host transfers: {self.host_transfers}"
        )


def check_tpu(step: Callable[[], object], *, chip: str = "v5e", topology: str | None = None) -> Report:
    """Compiles everything that `step()` returns or leaves pending with the TPU compiler. Nothing runs.

    Parameters, gradients, buffers, optimisers, schedulers and random state are left as they were.

    Args:
        step: takes no arguments and works on torch_xla tensors: usually forward, backward and optimiser.
        chip: "v4", "v5e", "v5p" or "v6e".
        topology: under SPMD, the slice, such as "2x2" or "4x4x4", with one chip for each of torch_xla's
            devices. The default is the squarest that has as many.
    """
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, got {type(step).__name__}.")
    if not isinstance(chip, str) or chip not in CHIPS:
        raise ValueError(f"unknown chip {chip!r}; pass one of {', '.join(CHIPS)}.")
    for package in ("torch_xla", "libtpu"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"check_tpu needs {package}; install torch-bsattn's xla extra, on Linux.")
    from torch_bsattn._transports import libtpu, xla_capture

    devices = _devices(chip, topology, _transports.of("xla").partitions())
    known = xla_capture.xla_tensors()
    # Autograd keeps a thread for each device, and counts them in an int8.
    threaded = torch.autograd.is_multithreading_enabled() and len(devices) < 128
    try:
        with (
            training_state.preserved(),
            _transports.override_target(Target("tpu", CHIPS[chip])),
            torch.autograd.set_multithreading_enabled(threaded),
        ):
            graph = xla_capture.capture(step, known)
    finally:
        xla_capture.discard_traced_values(known)
    if graph is None:
        raise ValueError(
            "the step left nothing to compute on the xla device; move the model and its inputs there with "
            '.to("xla"), and return the result if the step changes nothing in place.'
        )

    program = libtpu.compile_program(graph.stablehlo, devices)
    hlo = program.hlo or graph.hlo
    return Report(
        chip=chip,
        chips=len(devices),
        peak_hbm_bytes=program.peak_hbm_bytes,
        fits=program.hlo is not None and program.peak_hbm_bytes <= libtpu.USABLE_HBM_BYTES[chip],
        kernels=_kernels(hlo),
        host_transfers=graph.host_reads + len(_HOST_TRANSFER.findall(hlo)),
        collectives=collectives_in(hlo),
        hlo=hlo,
    )


def _devices(chip: str, topology: str | None, partitions: int) -> Sequence[Any]:
    from torch_bsattn._transports import libtpu

    if topology is None:
        return libtpu.devices(chip, libtpu.default_topology(chip, partitions))[:partitions]
    devices = libtpu.devices(chip, libtpu.parse_topology(chip, topology))
    if len(devices) != partitions:
        raise ValueError(
            f"topology {topology!r} has {len(devices)} devices, and torch_xla partitions over {partitions}; "
            f"start Python with CPU_NUM_DEVICES={len(devices)} and call torch_xla.runtime.use_spmd() first."
        )
    return devices


def _kernels(hlo: str) -> list[str]:
    calls = [line for line in hlo.splitlines() if 'custom_call_target="tpu_custom_call"' in line]
    names = [re.search(r'op_name="[^"]*?([^"/]+)/pallas_call', line) for line in calls]
    return [name[1] if name else "unnamed" for name in names]


def collectives_in(hlo: str) -> list[str]:
    names, chains = [], set()
    computation = ""
    for line in hlo.splitlines():
        if not line.startswith(" "):
            computation = line
        elif match := _COLLECTIVE.search(line):
            # A collective that overlaps other work is printed again in each fusion that carries it on.
            if chain := re.search(r'chain_id="(\d+)"', line):
                if chain[1] in chains:
                    continue
                chains.add(chain[1])
            # The TPU's reduce-scatter is printed as a fusion of an all-reduce and a slice.
            names.append("reduce-scatter" if computation.startswith("%all-reduce-scatter") else match[1])
    return names


def _tally(names: Sequence[str]) -> str:
    return ", ".join(f"{names.count(name)} {name}" for name in dict.fromkeys(names)) or "none"
