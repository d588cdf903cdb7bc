"""The model behind `estimate`, on kernels and programs small enough to count by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.model import tpu_model
from jax_kernels.model import copies, timing
from jax_kernels.model.rates import CORES, LATENCY_S, RATES
from jax_kernels.target import CHIPS
from tests.project.test_tpu_model import TILE_BYTES, looping_kernel


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def counts(fn, arguments, chip="v5e"):
    return timing.Counts(tpu_model.replayed(fn, arguments, chip), CHIPS[chip])


def moved(fn, *arguments):
    return [(x.name, x.moved * runs) for x, runs in tpu_model.replayed(fn, arguments, "v5e").fusions]


def test_trips_branches_and_blocks_are_counted():
    found = counts(*looping_kernel())
    assert found.steps == 4
    assert found.work.passes == 9 * 4 * 256 / 8  # each product has four tiles of weights
    assert found.work.special == 256 * 256 / 1024
    assert found.kernel_bytes == (2 + 4) * TILE_BYTES + 512


def copying_kernel(ahead, pages=64, rows=512):
    """It fetches as many rows of each page as a table says, `ahead` pages before it takes their exponentials."""

    def kernel(sizes, pool, out, buffers, semaphores):
        def copy(page):
            part, slot = pl.ds(0, sizes[page]), page % 3
            return pltpu.make_async_copy(pool.at[page, part], buffers.at[slot, part], semaphores.at[slot])

        for page in range(ahead):
            copy(page).start()

        @pl.loop(0, pages)
        def _(page):
            pl.when(page + ahead < pages)(lambda: copy(page + ahead).start())
            copy(page).wait()
            out[...] = lax.fori_loop(0, 16, lambda _, x: jnp.exp2(x), buffers[page % 3], unroll=True)

    layout = pltpu.PrefetchScalarGridSpec(
        1,
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM((3, 512, 128), jnp.float32), pltpu.SemaphoreType.DMA((3,))],
    )
    fn = pl.pallas_call(kernel, shape(512, 128), grid_spec=layout)
    return fn, (np.full(pages, rows, np.int32), shape(pages, 512, 128))


def test_copies_by_hand_overlap_the_work_only_if_they_start_before_it():
    working = 64 * 16 * 64 / CORES["v5e"].clock_hz
    starting = 64 * RATES["v5e"].copy / CORES["v5e"].clock_hz
    copying = 64 * (512 * 512 / (CORES["v5e"].hbm_bytes_per_s * RATES["v5e"].copy_share) + LATENCY_S)
    waited, *early = (counts(*copying_kernel(ahead)).times().total for ahead in (0, 1, 2))
    assert waited == pytest.approx(working + starting + copying, rel=0.05)
    assert early == pytest.approx([max(working + starting, copying)] * 2, rel=0.1)


def test_a_copy_has_the_size_that_it_gets_at_run_time():
    whole, part = (counts(*copying_kernel(1, rows=rows)) for rows in (512, 8))
    assert whole.kernel_bytes - part.kernel_bytes == 64 * 504 * 512
    assert whole.work.copies == part.work.copies == 64


def test_narrow_and_strided_transfers():
    assert copies.transfer((64, 256), (1024, 256), 2) == (32768, 32768, 1)
    assert copies.transfer((64, 128), (1024, 256), 2).pieces == 8  # one for each row of tiles
    assert copies.transfer((64, 1, 8, 128), (64, 4, 8, 128), 2).pieces == 64
    assert copies.transfer((64, 64), (1024, 64), 2)[:2] == (8192, 16384)


@pytest.mark.parametrize(("semantics", "cores"), [("parallel", 2), ("arbitrary", 1)])
def test_two_cores_share_a_parallel_axis(semantics, cores):
    def kernel(x, out):
        out[...] = jnp.exp(x[...])

    block = pl.BlockSpec((512, 128), lambda i: (i, 0))
    options = pltpu.CompilerParams(dimension_semantics=(semantics,))
    fn = pl.pallas_call(
        kernel, shape(512 * 64, 128), grid=(64,), in_specs=[block], out_specs=block, compiler_params=options
    )
    arguments = (shape(512 * 64, 128),)
    alone = timing.Counts(tpu_model.replayed(fn, arguments, "v5p", cores=1), CHIPS["v5p"]).times().total
    assert counts(fn, arguments, "v5p").times().total == pytest.approx(alone / cores, rel=0.05)


def test_a_kernel_may_plan_for_the_next():
    def plan(table, out, scratch, semaphore):
        for step in range(4):
            scratch[step] = 4 * table[step]
        copy = pltpu.make_async_copy(scratch, out, semaphore)
        copy.start()
        copy.wait()

    scratch = [pltpu.SMEM((4,), jnp.int32), pltpu.SemaphoreType.DMA(())]
    layout = pltpu.PrefetchScalarGridSpec(1, out_specs=pl.BlockSpec(memory_space=pl.ANY), scratch_shapes=scratch)
    planner, (looping, arguments) = pl.pallas_call(plan, shape(4, dtype=jnp.int32), grid_spec=layout), looping_kernel()
    found = counts(lambda table, x: looping(planner(table), x), arguments)
    assert found.work.products.tolist() == [0, 4 * 9]


def test_operations_are_fused_merged_and_dropped_as_by_xla():
    size = 1024 * 128 * 4
    assert moved(lambda x, y: jnp.exp(x) * y + 1, shape(1024, 128), shape(1024, 128)) == [("fusion", 3 * size)]
    assert moved(lambda x: (x + 1, x + 1, jnp.sort(x))[:2], shape(1024, 128)) == [("add", 2 * size)]
    assert moved(lambda x: x.reshape(8, 128, 128), shape(1024, 128)) == []
    assert moved(lambda x: x[:256] * 2, shape(1024, 128)) == [("fusion", size / 2)]


def test_a_loop_is_charged_for_the_trips_that_its_values_give():
    def repeated(lengths, x):
        return lax.scan(lambda x, length: (lax.fori_loop(0, length, lambda _, x: jnp.exp(x), x), None), x, lengths)[0]

    found = dict(moved(repeated, np.array([3, 0, 4], np.int32), shape(8, 128)))
    assert found["exp"] == 7 * 2 * 4096


def test_gathers_and_sorts_cost_more_than_their_bytes():
    table, places = shape(1 << 20), shape(1 << 20, dtype=jnp.int32)
    added, gathered, ordered = (
        counts(fn, (table, places)).times().total for fn in (jnp.add, lambda x, i: x[i], lambda x, i: jnp.sort(x))
    )
    assert min(gathered, ordered) > 10 * added
