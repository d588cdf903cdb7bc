"""Every difference between the JAX versions that we support (0.7.1 and later)."""

from __future__ import annotations

from typing import Any

import jax

from jax_kernels.target import Target

_DEVICE_KINDS = {"v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}


def single_device_sharding(device: Any) -> jax.sharding.Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)  # the class is deprecated from 0.12
    return (make or jax.sharding.SingleDeviceSharding)(device)


def abstract_mesh(target: Target | None) -> jax.sharding.AbstractMesh:
    """An empty mesh. Newer Pallas lowers differently for each chip, and reads from the mesh which it is."""
    if target is None or target.platform != "tpu" or jax.__version_info__ < (0, 11):
        return jax.sharding.AbstractMesh((), ())
    sharding: Any = jax.sharding
    device = sharding.AbstractDevice(_DEVICE_KINDS.get(target.chip.name, "TPU v4"), target.chip.cores, "tpu")
    return jax.sharding.AbstractMesh((), (), abstract_device=device)


def compiler_options(target: Target) -> dict[str, Any]:
    """On 0.7.1, XLA:CPU's newer code generator takes twice as long, and its code is faster only on one core."""
    if target.has_one_core:
        return {"xla_cpu_multi_thread_eigen": False, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    old_cpu = target.platform == "cpu" and jax.__version_info__ < (0, 7, 2)
    return {"xla_cpu_use_fusion_emitters": False} if old_cpu else {}


def scan_parts(params: dict[str, Any], inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's constants, carry and sliced inputs."""
    if "num_consts" in params:
        consts, carry = params["num_consts"], params["num_carry"]
    else:
        consts, carry, _ = map(len, params["ft_in"].unpack())
    return inputs[:consts], inputs[consts : consts + carry], inputs[consts + carry :]
