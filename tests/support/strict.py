"""The TPU interpreter that checks bounds, fills fresh memory with NaN, and looks for races between cores."""

import dataclasses

from jax.experimental.pallas import tpu as pltpu

from jax_kernels.target import Target

_CORES = next(field.name for field in dataclasses.fields(pltpu.InterpretParams) if field.name.startswith("num_cores"))


def strict_target(chip, cores):
    """Before jax 0.12 a race is only printed, so the caller reads the output too."""
    options = {"uninitialized_memory": "nan", "out_of_bounds_reads": "raise", "random_seed": 0, _CORES: cores}
    return Target("cpu", chip, pltpu.InterpretParams(detect_races=cores > 1, **options))
