"""Imports JAX without letting it choose the settings of a chip that torch will open.

On a TPU host, importing JAX writes libtpu's settings into the environment, and torch_xla adds its own only where
there are none. One of JAX's can hang torch_xla (pytorch/xla issue 9084). The package imports this module first.
"""

from __future__ import annotations

import functools
import os
import sys
import warnings
from typing import Any

_SETTINGS = ("LIBTPU_INIT_ARGS", "TPU_ML_PLATFORM", "TPU_ML_PLATFORM_VERSION", "ENABLE_RUNTIME_UPTIME_TELEMETRY")
_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def _import_jax() -> None:
    before = {name: os.environ.get(name) for name in _SETTINGS}
    from jax._src import cloud_tpu_init, xla_bridge

    if all(os.environ.get(name) == value for name, value in before.items()):
        return
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    registration = xla_bridge._backend_factories["tpu"]
    open_chip = registration.factory

    def open_chip_with_jaxs_settings() -> Any:
        """If JAX opens the chip after all, as under torchax."""
        cloud_tpu_init.cloud_tpu_init()
        return open_chip()

    registration.factory = open_chip_with_jaxs_settings


def spoilt_flags() -> str | None:
    """What to tell a user of torch_xla who imported JAX before both it and us."""
    is_jaxs = os.environ.get("TPU_ML_PLATFORM") == "JAX"
    if not is_jaxs or f"{_BARRIER}=true" not in os.environ.get("LIBTPU_INIT_ARGS", "").split():
        return None
    return (
        f"jax was imported before torch_xla, in this process or its parent, and left {_BARRIER}=true in "
        "LIBTPU_INIT_ARGS. torch_xla needs it off, and can hang on one chip of a larger host. Import torch_xla or "
        f"torch_bsattn before jax and whatever imports it, or start Python with LIBTPU_INIT_ARGS={_BARRIER}=false."
    )


@functools.cache
def warn_of_spoilt_flags() -> None:
    if message := spoilt_flags():
        warnings.warn(message, RuntimeWarning, stacklevel=2)


_import_jax()
if "torch_xla" in sys.modules:  # else the chip may be meant for JAX, and the first call on xla tensors warns
    warn_of_spoilt_flags()
