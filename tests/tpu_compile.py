"""Compile JAX functions for a TPU that is not there. Tests that do so carry the `libtpu` marker."""

import jax
import jax.export

from jax_kernels import compat
from jax_kernels.target import CHIPS, Target
from torch_bsattn._transports import isolation, libtpu


def export_for(chip, fn, *shape_structs):
    """`fn` lowered for the TPU, as the splice lowers it; `.mlir_module()` is its text."""
    with isolation.tracing(Target("tpu", CHIPS.get(chip, chip))):
        return jax.export.export(jax.jit(fn), platforms=["tpu"])(*_placed(chip, shape_structs))


def compile_for(chip, fn, *shape_structs):
    """A `jax.stages.Compiled` for the chip, given by name or as a Chip. Arguments may be pytrees."""
    # Lowered directly on a CPU host, jax 0.7.1 writes Mosaic IR that its libtpu cannot read.
    exported = export_for(chip, fn, *shape_structs)
    with isolation.tracing():
        return jax.jit(exported.call).lower(*_placed(chip, shape_structs)).compile()


def _placed(chip, shape_structs):
    sharding = compat.single_device_sharding(libtpu.devices(getattr(chip, "name", chip))[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shape_structs)
