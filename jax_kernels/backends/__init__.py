"""The table of backends, and the choice among them.

A backend is a package with the modules `attention` and `matmul`. The first has two functions, over the records of
`jax_kernels.records`, in which no array is empty. The sinks' gradient is worked out for it.

    forward(problem, inputs) -> Saved
    backward(problem, inputs, saved, cotangents) -> Gradients

Its `GATHERS` says whether it takes biases of the kind "any". For `Gradients.operands` it gives the float32 gradient of
each learned bias's table. The xla backend's `lists` has the same two functions, for a problem with `lists`.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from jax_kernels.target import Target

# name: (package, the platform that it is tuned for)
BACKENDS = {
    "pallas_tpu": ("jax_kernels.backends.tpu", "tpu"),
    "pallas_gpu": ("jax_kernels.backends.gpu", "cuda"),
    "xla": ("jax_kernels.backends.xla", "cpu"),
}
_GPU_HEAD_BYTES = 1024  # of one token; the least tiles of a wider head overflow most GPUs' shared memory


def name(backend: str, target: Target, head_bytes: int = 0) -> str:
    """With "auto", that of the backend tuned for the target, if a head of this size fits its kernels."""
    if backend != "auto":
        return backend
    if target.platform == "cuda" and head_bytes > _GPU_HEAD_BYTES:
        return "xla"
    return next((name for name, (_, home) in BACKENDS.items() if home == target.platform), "xla")


def load(backend: str, target: Target, module: str) -> ModuleType:
    """One module of a backend, such as "attention"."""
    return importlib.import_module(f"{BACKENDS[name(backend, target)][0]}.{module}")
