"""What a kernel's blocks and scratch take of VMEM and SMEM. The compiler's own temporaries come on top."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from jax_kernels.target import MIB
from kernel_proof.lowering import Kernel
from kernel_proof.module import Finding, Op, Type

VMEM_SHARE, SMEM_SHARE = 0.9, 0.5


def counted(kernel: Kernel, space: str) -> int:
    """In bytes. The grid keeps two buffers of each block, or as many as the block asks for."""
    module = kernel.module
    windows = re.findall(r"\{[^{}]*\}", module.main.attributes.partition("window_params")[2])
    buffers = dict(zip(module.blocks(), map(_buffers, windows), strict=False))
    held = [*module.arguments, *(op for op in module.ops if op.name == "memref.alloca")]
    return sum(buffers.get(op, 1) * _bytes(op.results[0]) for op in held if op.results[0].space == space)


def _buffers(window: str) -> int:
    return 1 if "synchronous" in window else max(Op("", attributes=window).numbers("buffer_count"), default=2)


def _bytes(kind: Type) -> int:
    sizes = list(kind.shape)
    for back, whole in enumerate(kind.tile[::-1] if kind.space == "vmem" or len(sizes) > 1 else (), 1):
        sizes[-back] += -sizes[-back] % whole
    return math.prod(sizes) * kind.bits // 8


def check(kernel: Kernel) -> Iterator[Finding]:
    chip, where = kernel.chip, kernel.first_line
    limit = kernel.launch["vmem_limit_bytes"] or (16 if kernel.generation < 6 else 32) * MIB  # the compiler's default
    if limit > chip.vmem_bytes:
        yield Finding("vmem", f"it asks for {limit / MIB:.0f} MiB, of the chip's {chip.vmem_bytes // MIB}", where)
    for space, share, room in (("vmem", VMEM_SHARE, limit), ("smem", SMEM_SHARE, chip.smem_bytes)):
        if (used := counted(kernel, space)) > share * room:
            yield Finding(space, f"it holds {used / MIB:.2f} MiB, over {share:.0%} of {room / MIB:.0f}", where)
