"""Compile JAX functions for a TPU that is not there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.export

from jax_kernels import compat
from jax_kernels.target import CHIPS, Target
from torch_bsattn._transports import isolation, libtpu


def compile_for(chip: str, fn: Callable[..., Any], *arguments: Any) -> Any:
    """A `jax.stages.Compiled`. The arguments are pytrees, of which only the shapes and dtypes are read."""
    sharding = compat.single_device_sharding(libtpu.devices(chip)[0])
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    # Exported, as in the splice: lowered directly, jax 0.7.1 writes Mosaic IR that its libtpu cannot read.
    with isolation.tracing(Target("tpu", CHIPS[chip])):
        exported = jax.export.export(jax.jit(fn), platforms=["tpu"])(*placed)
    with isolation.tracing():
        return jax.jit(exported.call).lower(*placed).compile()
