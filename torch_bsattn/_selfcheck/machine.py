"""Finds the accelerator, and the runtime through which torch reaches it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from torch_bsattn._transports import libtpu

_TORCH_XLA_CHIPS = ("v2", "v3", "v4", "v5e", "v5p", "v6e")  # its libtpu is older than the others


class Unfit(Exception):
    """`Unfit(cause, remedy)`."""


@dataclass(frozen=True)
class Machine:
    runtime: str
    device: str
    chip: str | None  # None without an accelerator
    tpu: str | None = None  # its kind, such as "v5e", or "unknown"; None on any other machine

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        """Inside, torch multiplies float32 as float32, which it does not on a TPU by default."""
        get, put = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
        if self.device == "xla":
            from torch_xla import backends

            get, put = backends.get_mat_mul_precision, backends.set_mat_mul_precision
        before = get()
        put("highest")
        try:
            yield
        finally:
            put(before)


def find() -> Machine:
    """Raises `Unfit` for an accelerator that torch cannot reach, rather than check the CPU in its place."""
    count, chip = libtpu.chips_on_bus()
    if count or (os.environ.get("PJRT_DEVICE") == "TPU" and find_spec("torch_xla")):
        return _on_tpu(chip, f"{count} x TPU {chip}" if count else "a TPU that is not on the PCI bus")
    if torch.cuda.is_available():
        return _on_gpu()
    if os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        raise Unfit(
            f"this host has an NVIDIA driver, and torch {torch.__version__} sees no GPU.",
            "Install a CUDA build of torch that the driver supports, and torch-bsattn's cuda extra. To check the CPU "
            "instead, set CUDA_VISIBLE_DEVICES=-1.",
        )
    return Machine("PyTorch", "cpu", None)


def _on_tpu(chip: str | None, chips: str) -> Machine:
    libtpu.check_versions()
    if find_spec("torch_tpu"):
        if getattr(torch.accelerator.current_accelerator(), "type", None) != "tpu":
            raise Unfit(
                f"this host has {chips}, and TorchTPU has not taken it.",
                "Unset TORCH_DEVICE_BACKEND_AUTOLOAD, and let this process see /dev/vfio; start a container with "
                "--privileged.",
            )
        return _opened(Machine("TorchTPU", "tpu", chips, chip or "unknown"))
    if not (find_spec("torch_xla") and find_spec("libtpu")) or (chip and chip not in _TORCH_XLA_CHIPS):
        either = ", or its xla extra for torch_xla" if chip in _TORCH_XLA_CHIPS else ""
        raise Unfit(
            f"this host has {chips}, and neither TorchTPU nor a torch_xla that can drive it.",
            f"Install torch-bsattn's torch-tpu extra for TorchTPU{either}. This check does not cover torchax.",
        )
    import torch_xla

    if (kind := torch_xla.runtime.device_type()) != "TPU":
        raise Unfit(f"this host has {chips}, and PJRT_DEVICE={kind} keeps torch_xla off it.", "Set PJRT_DEVICE=TPU.")
    os.environ.pop("XLA_USE_SPMD", None)  # one chip is checked
    return _opened(Machine("torch_xla", "xla", chips, chip or "unknown"))


def _on_gpu() -> Machine:
    name = torch.cuda.get_device_name()
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        raise Unfit(
            f"the GPU kernels need an NVIDIA GPU of Ampere or later, and this is a {name}.",
            "Use a newer GPU, or keep attention on the CPU, which CUDA_VISIBLE_DEVICES=-1 checks.",
        )
    return _opened(Machine(f"CUDA {torch.version.cuda}", "cuda", f"{torch.cuda.device_count()} x {name}"))


def _opened(machine: Machine) -> Machine:
    """So that a fault of the runtime's own is not taken for one of the kernels."""
    torch.ones(8).to(machine.device).sum().item()
    return machine
