"""The table of backends, and the choice among them."""

from __future__ import annotations

import importlib
from types import ModuleType

from jax_kernels.target import Target

# name: (package, the platform that it is tuned for)
BACKENDS = {
    "pallas_tpu": ("jax_kernels.tpu", "tpu"),
    "pallas_gpu": ("jax_kernels.gpu", "cuda"),
    "xla": ("jax_kernels.xla", "cpu"),
}


def load(backend: str, target: Target, module: str) -> ModuleType:
    """One module of a backend, such as "attention". "auto" takes the backend tuned for the target."""
    if backend == "auto":
        backend = next((name for name, (_, home) in BACKENDS.items() if home == target.platform), "xla")
    return importlib.import_module(f"{BACKENDS[backend][0]}.{module}")
