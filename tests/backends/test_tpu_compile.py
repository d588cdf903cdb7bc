"""The TPU kernels through the real compiler: that they compile, fit and stay fast."""

import jax
import jax.numpy as jnp
import pytest
import torch

from benchmarks.cases import CASES
from benchmarks.contenders import tpu_ours
from benchmarks.model.tpu_compile import compile_for
from benchmarks.scale import lengths
from torch_bsattn import masks

OLD_STACK = jax.__version__ == "0.7.1"
EVERY_CHIP = ["v4", "v5e", "v5p", "v6e"] if OLD_STACK else ["v5e", "v6e", "tpu7x"]


def flags(*shape):
    return torch.ones(shape, dtype=torch.bool)


def documents(*shape):
    return masks.documents(torch.zeros(shape, dtype=torch.int64))


def step(chip, q_shape, kv_shape, mask, dtype=jnp.bfloat16, v_width=None, **options):
    fn, args = tpu_ours.training_step(chip, q_shape, kv_shape, mask, **options)
    v_width = v_width or q_shape[3]
    shapes = (q_shape, kv_shape, (*kv_shape[:3], v_width), (*q_shape[:3], v_width))
    return fn, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), *args[4:]


SMALL = {
    "bf16, 16 wide, documents": ((2, 2, 333, 16), (2, 1, 333, 16), documents(2, 333) & masks.causal()),
    "fp32, 192 and 80 wide, blocks": (
        (1, 2, 130, 192), (1, 2, 200, 192), masks.from_blocks(flags(2, 9, 13), 16).shift(7), jnp.float32, 80,
    ),
    "fp16, 256 wide, bits": ((1, 1, 1, 256), (1, 1, 257, 256), masks.from_blocks(flags(1, 86), 3), jnp.float16),
}  # fmt: skip


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", EVERY_CHIP)
@pytest.mark.parametrize("name", SMALL)
def test_dtypes_widths_and_ragged_lengths(chip, name):
    assert lengths.kernels(compile_for(chip, *step(chip, *SMALL[name]))) == 2


@pytest.mark.libtpu
def test_long_wide_keys_fit_the_smallest_vmem():
    shape, dtype = (1, 2, 20_000, 256), jnp.float32
    compiled = compile_for("v4", *step("v4", shape, shape, documents(20_000) & masks.causal(), dtype))
    assert lengths.kernels(compiled) == 2


def dots(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            yield eqn
        for inner in jax.tree.leaves(list(eqn.params.values())):
            if hasattr(getattr(inner, "jaxpr", inner), "eqns"):
                yield from dots(getattr(inner, "jaxpr", inner))


@pytest.mark.default_stack
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("backend", ["pallas_tpu", "xla"])
def test_every_float32_product_asks_for_full_precision(dtype, backend):
    """A CPU gives float32 accuracy whatever is asked, so no test of numbers can see this."""
    fn, *args = step("v5e", (1, 2, 100, 64), (1, 1, 100, 64), documents(100), dtype, backend=backend)
    found = list(dots(jax.make_jaxpr(fn)(*args).jaxpr))
    assert len(found) >= 7
    for eqn in found:
        assert all(var.aval.dtype == jnp.float32 for var in eqn.invars)
        assert eqn.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2


@pytest.mark.libtpu
def test_lists_past_smem_and_keys_past_vmem_take_two_kernels_and_linear_memory():
    length = 1 << 18
    row = lengths.measure("causal", length)
    assert row.kernels == 2
    assert row.peak_bytes < 2 * (8 * row.heads * length * 128 * 2)  # twice q, k, v, out and their gradients


@pytest.mark.libtpu
@pytest.mark.skipif(not OLD_STACK, reason="the figures are those of libtpu 0.0.21")
@pytest.mark.parametrize(("chip", "name", "held"), [("v5e", "random128_16k", 356), ("v6e", "causal_8k", 196)])
def test_the_main_kernels_keep_their_cycles(chip, name, held):
    """Modelled microseconds a head. A change that moves one by 2% updates it here and in the docs."""
    assert tpu_ours.modelled_us(chip, [CASES[name]]) == pytest.approx([held], rel=0.02)
