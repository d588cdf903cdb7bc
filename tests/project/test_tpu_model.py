"""The TPU benchmark's model, cases and peers: a wrong count here would be a wrong claim in the docs."""

import dataclasses
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks import matmul
from benchmarks.cases import ALL_CASES, CASES
from benchmarks.contenders import tpu_peers
from benchmarks.contenders.tpu_peer_configs import WINNERS, Config
from benchmarks.model import tpu_hlo, tpu_model
from benchmarks.model.tpu_cycles import Region

pytestmark = pytest.mark.default_stack

TILE_BYTES = 256 * 256 * 4


def looping_kernel(trips=(3, 0, 5, 1)):
    """Each step makes as many matmuls as a table computed in the graph says; one input stays for two steps."""

    def kernel(table, x, out):
        out[...] = x[...]

        @pl.loop(0, table[pl.program_id(0)])
        def _(_):
            out[...] = out[...] @ x[...]

        @pl.when(pl.program_id(0) == 2)
        def _():
            out[...] = jnp.exp(out[...])

    def fn(doubled, x):
        layout = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(4,),
            in_specs=[pl.BlockSpec((256, 256), lambda i, _: (jax.lax.div(i, 2), 0))],
            out_specs=pl.BlockSpec((256, 256), lambda i, _: (i, 0)),
        )
        out_shape = jax.ShapeDtypeStruct((1024, 256), jnp.float32)
        return pl.pallas_call(kernel, out_shape, grid_spec=layout, name="looping")(doubled // 2, x).T

    return fn, (2 * np.array(trips, np.int32), jax.ShapeDtypeStruct((512, 256), jnp.float32))


def test_the_compilers_regions_are_charged_for_their_runs():
    """A schedule as libtpu would write it: a prologue, and a loop over the grid with the kernel's two branches."""

    def region(kind, start, cycles, ops=(), children=()):
        return Region(kind, start, start + cycles, cycles, {"VALU": cycles / 2}, dict.fromkeys(ops, 1), list(children))

    loop, branch = region("loop", 100, 1000, ["matmul"]), region("if", 2000, 64)
    grid = Region("loop", 10, 3000, 200, {"VALU": 50}, {}, [loop, branch])
    (launch,) = tpu_model.replayed(*looping_kernel(), "v5e").kernels
    priced = tpu_model.price_launch(launch, region("kernel", 0, 10, children=[grid]), "v5e")
    assert [priced.runs[x.start, x.stop] for x in (grid, loop, branch)] == [4, 9, 1]
    assert priced.seconds > priced.compute_seconds == pytest.approx((10 + 4 * 200 + 9 * 1000 + 64) / 1.5e9)
    assert priced.hbm_bytes == 6 * TILE_BYTES + 512  # and the table's row


def test_a_schedule_given_only_as_a_shape_is_refused():
    fn, (_, x) = looping_kernel()
    with pytest.raises(ValueError, match="values were not given"):
        tpu_model.replayed(fn, (jax.ShapeDtypeStruct((4,), jnp.int32), x), "v5e")


def test_an_array_is_charged_with_its_padding():
    (op,) = tpu_hlo.parse("ENTRY %main () -> () {\n  %a = f32[3,1]{1,0:T(8,128)} iota()\n}")["ENTRY"].values()
    assert op.nbytes == 8 * 128 * 4


@pytest.mark.libtpu
def test_the_model_charges_each_compiled_region_for_its_runs():
    result = tpu_model.estimate("tests.project.test_tpu_model:looping_kernel", "v5e")
    (kernel,) = result.kernels
    regions = [region for _, region in kernel.root.walk()]
    for unit, runs in (("MXU", 9), ("EUP", 1)):  # the matmuls' and the exponential's
        assert [kernel.runs[r.start, r.stop] for r in regions if r.busy.get(unit)] == [runs]
    cycles = sum(r.cycles * kernel.runs[r.start, r.stop] for r in regions)
    assert kernel.seconds > kernel.compute_seconds == pytest.approx(cycles / 1.5e9)
    assert result.xla_seconds >= 2 * 4 * TILE_BYTES / 820e9  # the transpose reads and writes the output


@pytest.mark.libtpu
def test_the_matmul_kernel_keeps_the_matrix_unit_busy():
    problem = {"form": "block_sparse_matmul", "chip": "v5e", "size": 16384, "block": 512}
    floor = 102 * 2 * 512 * 512 * 16384 / 197e12
    assert floor < tpu_model.estimate("benchmarks.matmul:build", "v5e", **problem).seconds < 1.15 * floor


def test_the_plain_matmul_is_a_matmul():
    rows, cols = np.array([0, 0, 2], np.int32), np.array([0, 1, 1], np.int32)
    blocks, dense = np.arange(3 * 64.0).reshape(3, 8, 8), np.arange(256.0).reshape(16, 16)
    sparse = np.zeros((3, 8, 2, 8))
    sparse[rows, :, cols] = blocks
    got = matmul.plain_matmul(blocks, rows, cols, dense, jnp.zeros((24, 16)), interpret=True)
    np.testing.assert_array_equal(got, sparse.reshape(24, 16) @ dense)


def dense_mask(case):
    position = np.arange(case.length)
    if case.padded:
        return np.broadcast_to(case.real_keys[:, None], (case.batch, case.length, case.length))
    mask = case.attends(position[-case.q_shape[2] :, None], position)
    mask = mask if case.blocks_per_head else mask[None]
    return mask & (case.document_ids[:, :, None] == case.document_ids[:, None]) if case.documents else mask


@pytest.mark.parametrize("name", ALL_CASES)
def test_a_case_has_one_meaning(name):
    case = ALL_CASES[name]
    heads = 2 if case.blocks_per_head else 1
    case = dataclasses.replace(case, length=2048, batch=2 if case.documents or case.padded else 1, heads=heads)
    ours = case.mask().to_dense(case.batch, heads, case.q_shape[2], case.length).flatten(0, 1).numpy()
    assert np.array_equal(ours, dense_mask(case))
    assert case.pairs == ours.sum() / len(ours)
    assert case.decodes or all(name in winners for winners in WINNERS.values())


@pytest.mark.parametrize("name", ["window_global_16k", "random128_16k"])
def test_the_peer_computes_the_case(name):
    peer = "tokamax" if importlib.util.find_spec("tokamax") else "splash"
    case = dataclasses.replace(CASES[name], length=512, heads=1, kv_heads=1, window=100, density=0.5)
    tiles = (256, 128, 128)
    step, *_ = tpu_peers.build(peer, case, Config(tiles, tiles), interpret=True)
    q, k, v = torch.randn(3, 1, 512, 128, generator=torch.Generator().manual_seed(0)) / 4
    out = jax.jit(lambda *x: step(None, (*x, x[0], None))[0][0])(q.numpy(), k.numpy(), v.numpy())
    mask = torch.from_numpy(dense_mask(case))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=1.0)
    torch.testing.assert_close(torch.tensor(np.asarray(out)), wanted)
