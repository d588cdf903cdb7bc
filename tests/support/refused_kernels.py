"""Small kernels that fail on a real TPU, each written after a public report.

A builder gives a function and the shapes of its arguments. Where the report has a remedy that stays within the
precedents, `is_mended` applies it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

F32, BF16, I32, I8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.int8
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


class Report(NamedTuple):
    build: object
    source: str  # after https://github.com/
    chip: str
    rule: str  # that must refuse it


REPORTS = {}


def reported(source, chip, rule):
    def file(build):
        REPORTS[build.__name__] = Report(build, source, chip, rule)
        return build

    return file


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def elementwise(function, result, *arguments, **options):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(kernel, result, **options), *arguments


@reported("jax-ml/jax/issues/25379", "v5e", "lowering")
def a_block_of_one_row():
    x, block = array(F32, 16, 256), pl.BlockSpec((1, 128), lambda i, j: (i, j))
    return elementwise(jnp.negative, x, x, grid=(16, 2), in_specs=[block], out_specs=block)


@reported("jax-ml/jax/issues/36770", "v5e", "layout")
def a_run_time_slice_of_a_vector():
    def kernel(whole, part):
        part[...] = whole[pl.ds(pl.program_id(0) * 128, 128)]

    specs = {"in_specs": [pl.BlockSpec((512,), lambda i: (0,))], "out_specs": pl.BlockSpec((128,), lambda i: (i,))}
    return pl.pallas_call(kernel, array(F32, 512), grid=(4,), **specs), array(F32, 512)


@reported("pytorch/helion/pull/3204", "v6e", "precedent")
def a_load_of_float16():
    return elementwise(lambda x: x.astype(F32), array(F32, 1024, 256), array(jnp.float16, 1024, 256))


@reported("jax-ml/jax/issues/37367", "v4", "precedent")
def a_product_of_int8():
    x = array(I8, 128, 128)
    return elementwise(lambda a, b: jnp.dot(a, b, preferred_element_type=I32), array(I32, 128, 128), x, x)


@reported("jax-ml/jax/issues/29278", "v4", "precedent")
def a_transpose_of_int8():
    return elementwise(jnp.transpose, array(I8, 128, 128), array(I8, 128, 128))


@reported("jax-ml/jax/issues/30104", "v5p", "32 bits")
def a_comparison_of_bfloat16():
    x = array(BF16, 128, 128)
    return elementwise(lambda a, b: jnp.where(a == b, 1.0, 0.0), array(F32, 128, 128), x, x)


@reported("jax-ml/jax/issues/30104", "v5p", "32 bits")
def a_rounding_of_bfloat16():
    return elementwise(jnp.round, array(BF16, 128, 128), array(BF16, 128, 128))


@reported("jax-ml/jax/issues/38986", "v6e", "32 bits")
def a_shift_of_int8():
    x = array(jnp.uint8, 128, 128)
    return elementwise(lax.shift_right_logical, x, x, x)


@reported("pytorch/helion/pull/3126", "v6e", "whole tiles")
def a_copy_into_a_buffer_of_ragged_rows(is_mended=False):
    width = 1024 if is_mended else 1000

    def kernel(source, result, buffers, copied):
        pltpu.async_copy(source.at[0], buffers.at[1], copied).wait()
        result[...] = buffers[1]

    scratch = [pltpu.VMEM((2, 8, width), F32), pltpu.SemaphoreType.DMA]
    call = pl.pallas_call(kernel, array(F32, 8, width), in_specs=[IN_HBM], scratch_shapes=scratch)
    return call, array(F32, 4, 8, width)


@reported("jax-ml/jax/issues/24023", "v5e", "write first")
def an_aliased_output_that_is_left_alone(is_mended=False):
    def kernel(first, second, first_out, second_out):
        first_out[...] = first[...]
        if is_mended:
            second_out[...] = second[...]

    x = array(F32, 8, 128)
    return pl.pallas_call(kernel, (x, x), input_output_aliases={0: 0, 1: 1}), x, x


@reported("pytorch/xla/issues/8429", "v5e", "vmem")
def a_whole_weight_in_vmem(is_mended=False):
    x, block = array(F32, 4096, 4096), pl.BlockSpec((128, 4096), lambda i: (i, 0))
    return elementwise(jnp.exp, x, x, **({"grid": (32,), "in_specs": [block], "out_specs": block} if is_mended else {}))


@reported("keras-team/keras-io/pull/2284", "v5e", "vmem")
def blocks_that_fit_only_with_one_buffer(is_mended=False):
    def kernel(left, right, result):
        result[...] = jnp.dot(left[...], right[...], preferred_element_type=F32)

    depth = 2048 if is_mended else 8192
    specs = [pl.BlockSpec((128, depth), lambda i, j: (i, 0)), pl.BlockSpec((depth, 128), lambda i, j: (0, j))]
    result = pl.BlockSpec((128, 128), lambda i, j: (i, j))
    call = pl.pallas_call(kernel, array(F32, 256, 256), grid=(2, 2), in_specs=specs, out_specs=result)
    return call, array(F32, 256, depth), array(F32, depth, 256)


@reported("pytorch/helion/pull/3276", "v5p", "vmem")
def a_limit_above_the_chips_vmem(is_mended=False):
    x, limit = array(F32, 8, 128), (64 if is_mended else 128) << 20
    return elementwise(jnp.exp, x, x, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=limit))


@reported("vllm-project/vllm/pull/9350", "v5e", "smem")
def a_page_table_past_smem(is_mended=False):
    def kernel(table, page, result):
        result[...] = page[...]

    page, result = (pl.BlockSpec((8, 128), at) for at in (lambda i, table: (table[i], 0), lambda i, _: (i, 0)))
    grid = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(4,), in_specs=[page], out_specs=result)
    sequences = 16 if is_mended else 256
    return (
        pl.pallas_call(kernel, array(F32, 32, 128), grid_spec=grid),
        array(I32, sequences * 2048),
        array(F32, 64, 128),
    )


@reported("jax-ml/jax/issues/23181", "v5e", "lowering")
def blocks_of_half_a_register():
    specs = [pl.BlockSpec((16, 64), lambda k: (0, k)), pl.BlockSpec((64, 128), lambda k: (k, 0))]
    options = {"grid": (4,), "in_specs": specs, "out_specs": pl.BlockSpec((16, 128), lambda k: (0, 0))}
    return elementwise(jnp.dot, array(F32, 16, 128), array(F32, 16, 256), array(F32, 256, 128), **options)


@reported("jax-ml/jax/issues/25230", "v5e", "lowering")
def a_load_by_arrays_of_indices():
    def kernel(source, result):
        result[...] = source[tuple(lax.broadcasted_iota(I32, result.shape, axis) for axis in (0, 1))]

    return pl.pallas_call(kernel, array(I32, 4, 2)), array(I32, 4, 2)


@reported("jax-ml/jax/issues/29092", "v5e", "precedent")
def a_row_of_booleans_spread_over_a_tile():
    def masked(scores, of_queries, of_keys):
        return jnp.where((of_queries == of_keys) | (of_keys == 0), scores, 0.0)

    return elementwise(masked, *[array(F32, 128, 128)] * 2, array(I32, 128, 128), array(I32, 1, 128))


@reported("jax-ml/jax/issues/36750", "tpu7x", "layout")
def a_reshape_of_a_few_bfloat16():
    return elementwise(lambda x: x.reshape(16, 2), array(BF16, 16, 2), array(BF16, 2, 16))


@reported("pytorch/helion/pull/2002", "tpu7x", "lowering")
def a_load_straight_from_hbm():
    return elementwise(jnp.exp, array(F32, 8, 128), array(F32, 8, 128), in_specs=[IN_HBM])


@reported("jax-ml/jax/issues/32991", "v6e", "lowering")
def a_running_sum():
    return elementwise(partial(jnp.cumsum, axis=1), array(I32, 8, 128), array(I32, 8, 128))


@reported("jax-ml/jax/issues/34001", "v5e", "layout")
def a_gather_by_the_second_register_of_a_spread_row():
    def gathered(values, row):
        return jnp.take_along_axis(values, jnp.broadcast_to(row, (8, 256))[:, 128:], 1)

    return elementwise(gathered, array(F32, 8, 128), array(F32, 8, 128), array(I32, 1, 256))


@reported("jax-ml/jax/issues/20056", "v5e", "precedent")
def a_store_of_three_elements():
    def kernel(source, result):
        result[2:5] = source[2:5] * 3

    return pl.pallas_call(kernel, array(I32, 8)), array(I32, 8)


@reported("jax-ml/jax/issues/18897", "v5e", "lowering")
def a_run_time_row_of_a_value():
    def total(rows):
        return lax.fori_loop(0, 8, lambda number, so_far: so_far + rows[number], jnp.zeros((8, 128), F32))

    return elementwise(total, array(F32, 8, 128), array(F32, 8, 128))
