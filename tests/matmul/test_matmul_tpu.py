"""The matmul kernels through the TPU compiler, and on the shapes that it is known to take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.model.tpu_compile import compile_for
from jax_kernels import matmul
from jax_kernels.backends.sorting import bitonic_sort_by
from jax_kernels.target import CHIPS, Target
from tests.support.strict import strict_target


def both(chip, dtype, shape, block, width, count, backend="pallas_tpu"):
    static = matmul.Product(backend, shape, block), Target("tpu", CHIPS[chip])

    def fn(blocks, right, left, rows, cols):
        return matmul.multiply(*static, blocks, rows, cols, right), matmul.sample(*static, left, right, rows, cols)

    floats = [jax.ShapeDtypeStruct(s, dtype) for s in ((count, *block), (shape[1], width), (shape[0], width))]
    return fn, *floats, *[jax.ShapeDtypeStruct((count,), jnp.int32)] * 2


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("chip", "dtype", "shape", "block", "width", "count"),
    [
        ("v4", jnp.bfloat16, (4096, 4096), (512, 512), 5000, 20),  # the least VMEM, and a ragged slab
        ("v4", jnp.float32, (4096, 4096), (1024, 1024), 1000, 4),
        ("v5e", jnp.float16, (100, 50), (7, 5), 3, 9),
        ("v5p", jnp.bfloat16, (1000, 1000), (48, 200), 300, 9),
        ("v6e", jnp.bfloat16, (65536, 65536), (16, 16), 128, 300_000),  # more coordinates than SMEM holds
    ],
)
def test_compiles(chip, dtype, shape, block, width, count):
    hlo = compile_for(chip, *both(chip, dtype, shape, block, width, count)).as_text()
    assert hlo.count('custom_call_target="tpu_custom_call"') == 2


@pytest.mark.default_stack
@pytest.mark.parametrize(("dtype", "side", "width"), [("float32", 48, 128), ("float32", 128, 1), ("bfloat16", 48, 50)])
def test_what_a_block_overhangs_never_reaches_the_result(dtype, side, width):
    """The strict interpreter fills it with NaN. Small integers make every sum exact."""
    static = matmul.Product("pallas_tpu", (32, 2 * side), (16, side)), strict_target(CHIPS["v5e"], cores=1)
    shapes = (2, 16, side), (2 * side, width), (32, width)
    blocks, right, left = (np.random.default_rng(0).integers(-1, 2, shape).astype(np.float32) for shape in shapes)
    at = np.array([0, 1], np.int32), np.array([1, 0], np.int32)

    @jax.jit
    def products(*arrays):
        blocks, right, left = (x.astype(dtype) for x in arrays)
        return matmul.multiply(*static, blocks, *at, right), matmul.sample(*static, left, right, *at)

    (product,), (sampled,) = products(blocks, right, left)
    swapped = right.reshape(2, side, width)[::-1]
    np.testing.assert_array_equal(product.astype(np.float32), (blocks @ swapped).reshape(32, width))
    np.testing.assert_array_equal(sampled.astype(np.float32), left.reshape(2, 16, width) @ swapped.swapaxes(1, 2))


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.tree.leaves(dict(eqn.params)):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


@pytest.mark.parametrize("backend", ["pallas_tpu", "xla"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_float32_dots_ask_for_full_precision(backend, dtype):
    fn, *shapes = both("v5e", dtype, (256, 256), (128, 128), 128, 3, backend)
    dots = [eqn for eqn in equations(jax.make_jaxpr(fn)(*shapes)) if eqn.primitive.name == "dot_general"]
    assert len(dots) >= 2
    for dot in dots:
        assert dot.invars[0].aval.dtype == jnp.float32
        assert set(dot.params["precision"]) == {jax.lax.Precision.HIGHEST}


@pytest.mark.parametrize("count", [1, 64, 1000])
def test_the_sort_of_long_tables_is_stable(count):
    key = np.random.default_rng(0).integers(-3, 20, count, dtype=np.int32)
    key[0] = np.iinfo(np.int32).max  # as the padding
    order = np.argsort(key, kind="stable")
    np.testing.assert_array_equal(jax.jit(bitonic_sort_by)(key, np.arange(count)), (key[order], order))
