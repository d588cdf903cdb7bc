"""torch_xla tensors: the JAX computation becomes one node of the lazy graph.

DLPack cannot carry a buffer in a TPU's HBM, and a hand-over would cut the step in two. The spliced
kernels read torch's own buffers, with no sync.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.export
import torch
import torch_xla
from jax._src import config
from jax._src.lib import _jax
from torch_xla.core import xla_builder

from jax_kernels.target import Target
from torch_bsattn._transports import isolation, libtpu
from torch_bsattn._transports.signature import (
    CACHE_SIZE,
    JaxFunction,
    Signature,
    abstract_arrays,
    bind,
    signature_of,
)

# HloModuleProto.id comes from a process-wide counter and is part of the graph's hash. In a protobuf
# the last value of a field wins, so this suffix (field 5, value 0) resets it.
_ZERO_MODULE_ID = b"\x28\x00"
# HLO has no place for a kernel's name but the call's location, from which profiles and check_tpu read it.
_KERNEL_CALL = re.compile(r'(kernel_name = "([^"]+)".*) loc\(#\w+\)$', re.MULTILINE)


def target(tensor: torch.Tensor) -> Target:
    return runtime_target()


@functools.cache
def runtime_target() -> Target:
    device_type = torch_xla.runtime.device_type()
    if device_type == "CPU":
        return Target("cpu")
    if device_type != "TPU":
        raise ValueError(
            f"torch_xla is running on {device_type}, for which there are no kernels; set PJRT_DEVICE to TPU or CPU."
        )
    return Target("tpu", libtpu.attached_chip())


def call(
    fn: JaxFunction,
    static: Hashable,
    target: Target,
    tensors: Sequence[torch.Tensor],
    edit: Callable[[str], str] | None = None,
) -> tuple[torch.Tensor, ...]:
    """`edit` rewrites the exported module's text. It is part of the cache's key."""
    name, computation = _computation(fn, static, target, signature_of(tensors), edit)
    return tuple(torch_xla._XLAC._xla_user_computation(name, list(tensors), computation))


@functools.lru_cache(CACHE_SIZE)
def _computation(
    fn: JaxFunction, static: Hashable, target: Target, signature: Signature, edit: Callable[[str], str] | None
) -> tuple[str, Any]:
    if target.platform == "tpu":
        libtpu.check_versions()
    bound = bind(fn, static, target)
    # The caller's stack would land in the Mosaic payload, and so in the graph's hash. torch_xla
    # partitions with GSPMD, which cannot read Shardy's annotations.
    with (
        isolation.tracing(target),
        config.traceback_in_locations_limit(0),
        config.use_shardy_partitioner(False),
    ):
        export = jax.export.export(jax.jit(bound, keep_unused=True), platforms=[target.platform])
        exported = export(*abstract_arrays(signature))
    module = _KERNEL_CALL.sub(r'\1 loc("\2/pallas_call")', exported.mlir_module())
    if edit is not None:
        module = edit(module)
    hlo = _jax.mlir.mlir_module_to_xla_computation(module, use_tuple_args=False, return_tuple=True)
    proto = hlo.as_serialized_hlo_module_proto() + _ZERO_MODULE_ID
    return f"bsattn::{bound.__name__}", xla_builder.computation_from_module_proto(bound.__name__, proto)
