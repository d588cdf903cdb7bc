"""Every difference between the JAX versions that we support (0.7.1 and later)."""

from __future__ import annotations

from typing import Any

import jax


def single_device_sharding(device: Any) -> jax.sharding.Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)  # the class is deprecated from 0.12
    return (make or jax.sharding.SingleDeviceSharding)(device)
