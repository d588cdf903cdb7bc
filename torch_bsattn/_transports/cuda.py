"""CUDA tensors: DLPack both ways, ordered by events on torch's current stream. The host never waits."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import torch
from jax._src import xla_bridge
from jax._src.lib import _jax, xla_client

from jax_kernels.target import Target
from torch_bsattn._transports import dlpack, isolation
from torch_bsattn._transports.signature import CACHE_SIZE, JaxFunction, Signature, signature_of

_GPU = Target("cuda")
_DEFAULT_STREAM = 1  # DLPack's name for the stream that torch calls 0
_lock = threading.Lock()


def target(tensor: torch.Tensor) -> Target:
    return _GPU


def call(
    fn: JaxFunction, static: Hashable, target: Target, tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    index = tensors[0].device.index
    with _lock:
        device = _client(index).local_devices()[0]
    with torch.cuda.device(index), isolation.running():
        if torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "a CUDA graph cannot capture these kernels, which run on JAX's stream; capture around the "
                'call, and give torch.compile a mode without CUDA graphs, such as "default".'
            )
        executable = _compile(fn, static, target, signature_of(tensors), device, index)
        # JAX waits for what torch's stream holds now, and torch's stream then waits for JAX. So torch
        # cannot change an input too early, nor JAX reuse a freed result that torch has yet to read.
        results = executable(*[to_jax(tensor, device) for tensor in tensors])
        stream = torch.cuda.current_stream().cuda_stream or _DEFAULT_STREAM
        return tuple([dlpack.to_torch(result, stream) for result in results])


def to_jax(tensor: torch.Tensor, device: Any) -> Any:
    stream = device.get_stream_for_external_ready_events()
    capsule = dlpack.row_major(tensor).detach().__dlpack__(stream=stream)
    return _jax.dlpack_managed_tensor_to_buffer(capsule, device, stream)


@functools.lru_cache(CACHE_SIZE)
def _compile(fn: JaxFunction, static: Hashable, target: Target, signature: Signature, device: Any, index: int) -> Any:
    torch.cuda.synchronize(index)  # compiling writes to JAX's free memory without waiting for any input
    return dlpack.compile_for(fn, static, target, signature, device)


def open_client(index: int) -> Any:
    """Our own client for one GPU. JAX's would open every GPU, and reserve three quarters of each."""
    xla_bridge._discover_and_register_pjrt_plugins()
    if not xla_client.pjrt_plugin_loaded("cuda"):
        major = (torch.version.cuda or "12").partition(".")[0]
        raise ImportError(
            f"CUDA tensors need JAX's CUDA plug-in; run: pip install 'jax[cuda{major}]=={jax.__version__}'"
        )
    if not xla_client.pjrt_plugin_initialized("cuda"):
        xla_client.initialize_pjrt_plugin("cuda")
    options = {
        **xla_client.generate_pjrt_gpu_plugin_options(),
        "preallocate": False,
        "visible_devices": [index],
    }
    return xla_client.make_c_api_client("cuda", options, None)


_client = functools.cache(open_client)
