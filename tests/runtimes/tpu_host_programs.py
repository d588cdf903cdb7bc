"""What test_tpu_host.py runs on the mock of a TPU host. No target is overridden: each device makes its own choice.

Nothing is imported at the top, so that each program's order of imports is a user's.
"""

import contextlib
import re
import sys
from unittest import mock

from tests.support.isolated import ROOT

FORWARD, BACKWARD = "bsattn_forward", "bsattn_backward"


@contextlib.contextmanager
def tuned_for(chip):
    """Inside, TPU kernels are built, and all for this chip."""
    from jax_kernels.backends.tpu import cost

    with mock.patch.object(cost, "choose", wraps=cost.choose) as choose:
        yield
    targets = {call.args[0].target for call in choose.call_args_list}
    assert [(target.platform, target.chip.name) for target in targets] == [("tpu", chip)]


def compiled_kernels(stablehlo, chip):
    from jax._src import xla_bridge

    from torch_bsattn._transports import libtpu

    hlo = libtpu.compile_program(stablehlo, libtpu.devices(chip)[:1]).hlo
    assert not xla_bridge.backends_are_initialized()  # JAX would have taken the chip
    calls = [line for line in hlo.splitlines() if 'custom_call_target="tpu_custom_call"' in line]
    return sorted((re.search(f"{FORWARD}|{BACKWARD}", line)[0] for line in calls), reverse=True)


def readme_example(device):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert code.count('device = "cpu"') == 1
    return code.replace('device = "cpu"', f'device = "{device}"')


def examples_on_torch_xla(chip):
    sys.path.insert(0, str(ROOT / "examples"))
    import train  # which imports torch_bsattn before torch_xla

    step = train.Trainer.step

    def kernels_of(function):
        from torch_bsattn._transports import xla_capture

        known = xla_capture.xla_tensors()
        with tuned_for(chip):
            graph = xla_capture.capture(function, known)
        xla_capture.discard_traced_values(known)
        assert graph.host_reads == 0
        return compiled_kernels(graph.stablehlo, chip)

    def first_step(trainer, *inputs):
        assert (trainer.device.type, trainer.bfloat16) == ("xla", True)
        assert kernels_of(lambda: step(trainer, *inputs)) == [FORWARD] * 2 + [BACKWARD] * 2
        raise StopIteration

    with mock.patch.object(train.Trainer, "step", first_step), contextlib.suppress(StopIteration):
        train.main([])
        raise AssertionError("the example took no step")

    def readme():
        names = {}
        exec(readme_example("xla"), names)
        return names["qkv"].grad

    assert kernels_of(readme) == [FORWARD, BACKWARD]


def example_on_torch_tpu(chip):
    """With no chip, TorchTPU dispatches only on the placeholders of its compiler, and autograd's engine crashes."""
    import torch
    from torch_tpu._internal import execution_mode
    from torch_tpu._internal.compile.tpu_torch_compile import placeholder
    from torch_tpu._internal.pallas import tpu_torch_pallas

    sys.path.insert(0, str(ROOT / "examples"))
    import model
    import train

    device, _ = train.open_device("auto", None)
    assert device.type == "tpu"
    network = model.LanguageModel(layers=1, heads=4, length=2048, window=128)
    outputs = []
    network.blocks[0].attention.register_forward_hook(lambda module, inputs, out: outputs.append(out))
    register = tpu_torch_pallas.register_custom_kernel
    with (
        mock.patch.object(tpu_torch_pallas, "register_custom_kernel", wraps=register) as registered,
        execution_mode.set_eager_mode(execution_mode.EagerMode._INTERNAL_COMPILE_FX_GRAPH),
        tuned_for(chip),
    ):
        state = {**dict(network.named_parameters()), **dict(network.named_buffers())}
        state = {name: placeholder(x.shape, x.dtype, x.requires_grad) for name, x in state.items()}
        tokens, ids = (placeholder((2, 2048), torch.int32, False) for _ in range(2))
        with torch.autocast("tpu", torch.bfloat16):
            logits = torch.func.functional_call(network, state, (tokens, ids))
        (out,) = outputs
        assert (logits.device.type, out.dtype) == ("tpu", torch.bfloat16)
        with torch.no_grad():
            seeds = [torch.ones(x.shape, dtype=x.dtype, device="tpu") for x in out.grad_fn._input_metadata]
            gradients = [x for x in out.grad_fn.apply(*seeds) if x is not None]
    assert [(x.shape, x.dtype, x.device.type) for x in gradients] == [(out.shape, out.dtype, "tpu")] * 3

    from jax.extend.mlir import deserialize_portable_artifact
    from jax.interpreters.mlir import make_ir_context

    with make_ir_context() as context:
        artifacts = [call.kwargs["serialized_mlir_module"] for call in registered.call_args_list]
        modules = [deserialize_portable_artifact(artifact, context) for artifact in artifacts]
        assert [compiled_kernels(module, chip) for module in modules] == [[FORWARD], [BACKWARD]]


def lowered_by_jax_itself(chip):
    """torchax and the benchmark hand their kernels to a plain `jax.jit`, which here is given libtpu's devices."""
    import jax
    import jax.numpy as jnp
    import torchax.interop

    import torch_bsattn as bsa
    from benchmarks.contenders import tpu_ours
    from benchmarks.model import tpu_model
    from jax_kernels import compat
    from torch_bsattn._transports import libtpu

    def kernel_count(jitted, arguments):
        sharding = compat.single_device_sharding(libtpu.devices(chip)[0])
        placed = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arguments]
        return jitted.lower(*placed).compile().as_text().count('custom_call_target="tpu_custom_call"')

    def loss(*tensors):
        return bsa.block_sparse_attention(*tensors, is_causal=True).float().sum()

    shape = (1, 2, 256, 128)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3
    with mock.patch.object(jax, "default_backend", return_value="tpu"), tuned_for(chip):
        assert kernel_count(jax.jit(jax.grad(torchax.interop.jax_view(loss))), arrays) == 2

    step, arguments = tpu_ours.training_step(chip, shape, shape, bsa.masks.causal())
    assert kernel_count(tpu_model.as_measured(step, arguments, platform="tpu"), arguments) == 2
    assert tpu_model.estimate("tests.project.test_tpu_model:looping_kernel", chip).seconds > 0
