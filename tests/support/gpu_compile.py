"""Compile Pallas GPU kernels for a GPU that is not there.

JAX lowers them to Triton's IR. On a GPU, XLA's own copy of Triton takes over from there; here the copy that
comes with torch does, down to machine code.
"""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple

import jax
from jax._src.lib.mlir import ir
from jax._src.pallas.triton import lowering

# compute capability: the shared memory that one program may have
SHARED_BYTES = {86: 99 << 10, 90: 227 << 10}


class Kernel(NamedTuple):
    name: str
    ir: str
    warps: int
    stages: int


class Binary(NamedTuple):
    ptx: str
    shared_bytes: int
    spilled_bytes: int  # for each thread


def _some_gpu():
    """With no GPU to ask, newer Pallas wants to be told of one."""
    if jax.__version_info__ < (0, 11):
        return contextlib.nullcontext()
    device = jax.sharding.AbstractDevice("NVIDIA A100", None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lower(fn, *shape_structs):
    """The Triton kernels of `fn`, in order."""
    with _some_gpu():
        module = jax.jit(fn).trace(*shape_structs).lower(lowering_platforms=("cuda",)).compiler_ir()
    kernels = []

    def collect(op):
        if op.name == "stablehlo.custom_call" and "triton" in op.attributes["call_target_name"].value:
            config = op.attributes["mhlo.backend_config"]
            with lowering._new_ir_context():
                text = str(ir.Module.parse(config["ir"].value_bytes))
            kernels.append(Kernel(config["name"].value, text, config["num_warps"].value, config["num_stages"].value))
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    return kernels


def _compile(capability, kernel, last_stage):
    """(what each of Triton's stages gave, what they noted of the kernel)."""
    import triton
    from triton._C.libtriton import ir as triton_ir
    from triton.backends.compiler import GPUTarget, Language

    backend = triton.compiler.make_backend(GPUTarget("cuda", capability, 32))
    options = backend.parse_options({"num_warps": kernel.warps, "num_stages": kernel.stages})
    context, stages, metadata, results = triton_ir.context(), {}, dict(vars(options)), {}
    triton_ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, Language.TRITON)
    with tempfile.NamedTemporaryFile("w", suffix=".ttir") as source:
        print(kernel.ir, file=source, flush=True)
        code = triton_ir.parse_mlir_module(source.name, context)
    code.context = context
    for name, stage in stages.items():
        results[name] = code = stage(code, metadata)
        if name == last_stage:
            break
    return results, metadata


def shared_bytes(capability, kernel):
    """Compiles only as far as LLVM's IR."""
    return _compile(capability, kernel, "llir")[1]["shared"]


def compile_for(capability, kernel):
    from triton import knobs

    results, metadata = _compile(capability, kernel, "cubin")
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as binary:
        binary.write(results["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    return Binary(results["ptx"], metadata["shared"], int(re.search(r"STACK:(\d+)", usage)[1]))
