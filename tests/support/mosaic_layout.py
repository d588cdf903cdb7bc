"""Takes TPU kernels through the first half of the TPU's compiler, which jaxlib 0.7.1 carries. It needs no libtpu.

These passes lay each value out in registers, and refuse the shapes, slices and casts that a chip cannot do. They
allocate no memory and schedule nothing, so they show neither that a kernel fits nor how fast it is.
"""

import re
from unittest import mock

import jax
from jax._src import tpu_custom_call
from jaxlib.mlir.passmanager import PassManager

IS_AVAILABLE = jax.__version__ == "0.7.1"


def _pipeline(chip):
    generation = f"hardware-generation={re.search(r'[0-9]', chip.name)[0]}"
    register = "lane-count=128 sublane-count=8"
    matrix_unit = f"mxu-contracting-size={chip.mxu_width} mxu-noncontracting-size={chip.mxu_width}"
    passes = [
        f"func.func(tpu-infer-memref-layout{{{generation} {register}}})",
        "canonicalize,cse",
        f"func.func(tpu-canonicalize-mosaic{{{generation}}})",
        f"func.func(tpu-infer-vector-layout{{{generation} {register}}})",
        f"func.func(tpu-relayout-insertion{{{generation} {register}}})",
        f"func.func(tpu-apply-vector-layout{{{generation} {register} {matrix_unit} max-sublanes-in-scratch=32}})",
    ]
    return f"builtin.module({','.join(passes)})"


def lay_out(chip, function, *shapes):
    """The number of kernels in `function`. One that cannot be laid out raises an `MLIRError`."""
    modules, serialise = [], tpu_custom_call._lower_mosaic_module_to_asm

    def check(module, **options):
        with module.context, module.operation.location:
            modules.append(module.operation.clone(ip=False))
            PassManager.parse(_pipeline(chip)).run(modules[-1])
        return serialise(module, **options)

    with mock.patch.object(tpu_custom_call, "_lower_mosaic_module_to_asm", check):
        jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",))
    return len(modules)
