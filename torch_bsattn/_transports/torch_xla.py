"""torch_xla tensors: the JAX computation becomes one node of the lazy graph.

DLPack cannot carry a buffer in a TPU's HBM, and a hand-over would cut the step in two. The spliced
kernels read torch's own buffers, with no sync.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import torch
import torch_xla
from jax._src import config
from jax._src.lib import _jax, xla_client
from torch_xla.core import xla_builder
from torch_xla.distributed import spmd

from jax_kernels.target import Target
from torch_bsattn._transports import isolation, jax_import, labels, libtpu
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
_TILED = re.compile(r'(?<=mhlo\.sharding = ")\{devices=[^"]*')
_GROUPS = re.compile(r"(replica_groups|source_target_pairs) = dense<([^>]*)>")
_XLAC = torch_xla._XLAC
_eager_lock = threading.Lock()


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
    jax_import.warn_of_spoilt_flags()
    return Target("tpu", libtpu.attached_chip())


def is_spmd() -> bool:
    return bool(torch_xla.runtime.is_spmd())


def partitions() -> int:
    """The number of devices over which a graph is partitioned."""
    return torch_xla.runtime.global_runtime_device_count() if is_spmd() else 1


def check_can_shard() -> None:
    if not is_spmd():
        raise ValueError(
            "mesh and partition_spec need SPMD; call torch_xla.runtime.use_spmd() before making any tensor, "
            "or leave both out."
        )


def default_mesh() -> tuple[Any, Sequence[int], Sequence[str] | None]:
    """(the devices' numbers, the shape, the axes' names)."""
    if (mesh := spmd.get_global_mesh()) is None:
        raise ValueError(
            "under SPMD, a call must be told how it is sharded, or every device would compute all of it; pass mesh= "
            "and partition_spec=, or call torch_xla.distributed.spmd.set_global_mesh."
        )
    return mesh.device_ids, mesh.mesh_shape, mesh.axis_names


def call(
    fn: JaxFunction,
    static: Hashable,
    target: Target,
    tensors: Sequence[torch.Tensor],
    devices: tuple[int, ...] = (),
) -> tuple[torch.Tensor, ...]:
    stored = tuple([(tensor.shape, labels.stored_dtype(tensor)) for tensor in tensors])
    name, computation, is_bfloat16 = _computation(fn, static, target, signature_of(tensors), stored, devices)
    with _as_one_execution() as results:
        spliced = _XLAC._xla_user_computation(name, list(map(labels.settled, tensors)), computation)
        # Where float32 is stored as bfloat16, torch_xla calls every bfloat16 result float32.
        results += [x.bfloat16() if is_narrow else x for x, is_narrow in zip(spliced, is_bfloat16, strict=True)]
    return tuple(results)


@contextlib.contextmanager
def _as_one_execution() -> Iterator[list[torch.Tensor]]:
    """Yields a list for results. In eager mode, torch_xla would run the whole computation once for each."""
    results: list[torch.Tensor] = []
    with _eager_lock:  # the mode belongs to the process
        is_eager = _XLAC._get_use_eager_mode()
        _XLAC._set_use_eager_mode(False)
        try:
            yield results
        finally:
            _XLAC._set_use_eager_mode(is_eager)
    if is_eager:
        _XLAC._xla_sync_multi(results, devices=[], wait=False, sync_xla_data=False)


@functools.lru_cache(CACHE_SIZE)
def _computation(
    fn: JaxFunction,
    static: Hashable,
    target: Target,
    signature: Signature,
    stored: Signature,
    devices: tuple[int, ...],
) -> tuple[str, Any, list[bool]]:
    """(its name, the computation, which results are bfloat16). It takes the `stored` types, and `fn` their labels."""
    if target.platform == "tpu":
        libtpu.check_versions()
    bound = bind(fn, static, target)
    pairs = zip(signature, stored, strict=True)
    wanted = abstract_arrays(tuple(held if said[1] == torch.float64 else said for said, held in pairs))

    @functools.wraps(bound)
    def converting(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return bound(*(array.astype(like.dtype) for array, like in zip(arrays, wanted, strict=True)))

    # The caller's stack would land in the Mosaic payload, and so in the graph's hash. torch_xla
    # partitions with GSPMD, which cannot read Shardy's annotations.
    with (
        isolation.tracing(target),
        config.traceback_in_locations_limit(0),
        config.use_shardy_partitioner(False),
    ):
        export = jax.export.export(jax.jit(converting, keep_unused=True), platforms=[target.platform])
        exported = export(*abstract_arrays(stored))
    module = _KERNEL_CALL.sub(r'\1 loc("\2/pallas_call")', exported.mlir_module())
    if devices != tuple(range(len(devices))):
        module = _Renumbering(devices)(module)
    hlo = _jax.mlir.mlir_module_to_xla_computation(module, use_tuple_args=False, return_tuple=True)
    proto = hlo.as_serialized_hlo_module_proto() + _ZERO_MODULE_ID
    computation = xla_builder.computation_from_module_proto(bound.__name__, proto)
    return f"bsattn::{bound.__name__}", computation, [result.dtype == jnp.bfloat16 for result in exported.out_avals]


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
