"""Every kernel tells XLA's scheduler what it costs, counting only the tiles that run."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
import torch

from benchmarks.contenders import tpu_ours
from jax_kernels import matmul
from jax_kernels.target import CHIPS, MIB, Target
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack

LENGTH, HEADS, WIDTH = 8192, 2, 128
SHAPE = (1, HEADS, LENGTH, WIDTH)
ARRAY_BYTES = 2 * HEADS * LENGTH * WIDTH
PRODUCTS = {"pallas_tpu": [2, 5], "pallas_gpu": [2, 3, 4]}  # for each pair, in each kernel


def launches(jaxpr, repeats=1):
    """Each kernel's estimate, and how often it is launched."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "pallas_call":
            yield eqn.params["cost_estimate"], repeats
        else:
            for inner in eqn.params.values():
                if hasattr(inner, "eqns"):
                    yield from launches(inner, repeats * eqn.params.get("length", 1))


def of_attention(mask, backend="pallas_tpu", chip="v5e"):
    step, arguments = tpu_ours.training_step(chip, SHAPE, SHAPE, mask, backend=backend)
    return list(launches(jax.make_jaxpr(step)(*arguments).jaxpr))


@pytest.mark.parametrize("backend", PRODUCTS)
def test_attention_counts_the_tiles_of_its_mask(backend):
    pairs = HEADS * LENGTH * 512
    found = of_attention(masks.from_mask_mod(lambda b, h, i, j: i // 512 == j // 512), backend)
    assert [estimate.flops for estimate, _ in found] == [2 * pairs * WIDTH * n for n in PRODUCTS[backend]]
    assert all(estimate.transcendentals == pairs for estimate, _ in found)
    assert found[0][0].bytes_accessed == pytest.approx(4 * ARRAY_BYTES, rel=0.02)  # q, k, v and the output


def test_a_layout_of_run_time_values_counts_as_a_typical_one():
    (forward, _), _ = of_attention(masks.from_blocks(torch.ones(16, 16, dtype=torch.bool), 512))
    assert 0.05 < forward.transcendentals / (HEADS * LENGTH**2) < 0.15


def test_the_launches_of_keys_in_chunks_add_up(monkeypatch):
    monkeypatch.setitem(CHIPS, "small", dataclasses.replace(CHIPS["v5e"], vmem_bytes=6 * MIB))
    found = of_attention(None, chip="small")
    assert all(repeats > 1 for _, repeats in found)
    wanted = [2 * HEADS * LENGTH**2 * WIDTH * n for n in PRODUCTS["pallas_tpu"]]
    assert [estimate.flops * repeats for estimate, repeats in found] == pytest.approx(wanted)


@pytest.mark.parametrize("backend", PRODUCTS)
def test_the_matmuls_count_their_blocks(backend):
    static = matmul.Product(backend, (4096, 4096), (128, 128)), Target("tpu", CHIPS["v5e"])

    def both(dense, rows, cols):
        (blocks,) = matmul.sample(*static, dense, dense, rows, cols)
        return matmul.multiply(*static, blocks, rows, cols, dense)

    coordinates = jax.ShapeDtypeStruct((40,), jnp.int32)
    traced = jax.make_jaxpr(both)(jax.ShapeDtypeStruct((4096, 256), jnp.bfloat16), coordinates, coordinates)
    found = [estimate for estimate, _ in launches(traced.jaxpr)]
    assert [estimate.flops for estimate in found] == [2 * 40 * 128 * 128 * 256] * 2
    assert all(2 * 40 * 128 * 128 < estimate.bytes_accessed < 8 * MIB for estimate in found)
