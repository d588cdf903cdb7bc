"""The kernels that read biases and sum their gradients, built for devices that are not there."""

import importlib.util

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl

import torch_bsattn as bsa
from jax_kernels.target import CHIPS, Target
from tests.support import gpu_compile, mosaic_layout
from tests.support.biases import KINDS, score_mod_of, tables_of
from tests.support.kernel_calls import of_training_step
from torch_bsattn import masks

needs_layout_passes = pytest.mark.skipif(not mosaic_layout.IS_AVAILABLE, reason="this jaxlib has no layout passes")
LINEAR = ["head", "query", "key", "distance"]


def step(kinds, target, length=300, dtype=torch.bfloat16, width=128, is_learned=True, **options):
    tensors = [torch.empty(2, heads, length, width, dtype=dtype, requires_grad=True) for heads in (2, 1, 1)]
    tables = [table.requires_grad_(is_learned) for table in tables_of(kinds, tensors)]

    def attend(query, key, value, *tables):
        mask, score_mod = masks.sliding_window(left=200), score_mod_of(kinds, tables)
        return bsa.block_sparse_attention(query, key, value, mask, enable_gqa=True, score_mod=score_mod, **options)

    return of_training_step(attend, [*tensors, *tables], target)


@needs_layout_passes
@pytest.mark.parametrize(
    ("chip", "kinds", "dtype"),
    [("v5e", list(KINDS), torch.bfloat16), ("v6e", ["distance", "key"], torch.float32), ("v4", ["pair"], torch.half)],
)
def test_a_tpu_can_lay_them_out(chip, kinds, dtype):
    calls = step(kinds, Target("tpu", CHIPS[chip]), length=200, dtype=dtype)
    assert [mosaic_layout.lay_out(CHIPS[chip], *call) for call in calls] == [1, 1]


@needs_layout_passes
def test_a_tpu_can_lay_out_wide_shared_keys_under_a_learned_float_mask():
    shapes = (2, 1, 200, 576), (1, 1, 200, 576), (1, 1, 200, 512), (200, 200)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    calls = of_training_step(bsa.block_sparse_attention, tensors, Target("tpu", CHIPS["v5e"]))
    assert [mosaic_layout.lay_out(CHIPS["v5e"], *call) for call in calls] == [1, 1]


@needs_layout_passes
def test_the_layout_passes_do_refuse_what_a_tpu_cannot_do():
    def kernel(source, result):
        result[...] = source[...].reshape(result.shape)

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((60, 7), jnp.float32))
    with pytest.raises(Exception, match="unsupported shape cast"):
        mosaic_layout.lay_out(CHIPS["v5e"], call, jax.ShapeDtypeStruct((12, 35), jnp.float32))


def gpu_kernels(*arguments, **options):
    return [kernel for call in step(*arguments, Target("cuda"), **options) for kernel in gpu_compile.lower(*call)]


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton is not available")
@pytest.mark.parametrize(("kinds", "width"), [(["key", "distance"], 128), (["distance", "pair"], 128), ([], 512)])
def test_they_fit_the_smallest_gpu_as_do_wide_heads(kinds, width):
    kernels = gpu_kernels(kinds, width=width)
    assert [kernel.name for kernel in kernels].count("bsattn_d_bias") == len(kinds)
    assert max(gpu_compile.shared_bytes(86, kernel) for kernel in kernels) <= gpu_compile.SHARED_BYTES[86]


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 576), (torch.float32, 257)])
def test_wider_heads_than_that_go_to_the_xla_backend(dtype, width):
    assert gpu_kernels(["any"], dtype=dtype, width=width) == []


def test_a_frozen_table_gets_no_kernel():
    names = [kernel.name for kernel in gpu_kernels(list(KINDS), is_learned=False)]
    assert names == ["bsattn_forward", "bsattn_d_query", "bsattn_d_key_value"]


def largest_array(jaxpr):
    """Its number of elements, outside the kernels."""
    sizes = [0]
    for equation in jaxpr.eqns:
        sizes += [getattr(var.aval, "size", 0) for var in equation.outvars]
        inner = [getattr(x, "jaxpr", x) for x in jax.tree.leaves(list(equation.params.values()))]
        sizes += [largest_array(x) for x in inner if hasattr(x, "eqns") and equation.primitive.name != "pallas_call"]
    return max(sizes)


@pytest.mark.parametrize(
    "target", [Target("cpu"), Target("cuda"), Target("tpu", CHIPS["v5e"])], ids=lambda x: x.platform
)
def test_terms_by_token_and_by_distance_take_linear_memory(target):
    length = 1 << 15
    for function, *shapes in step(LINEAR, target, length):
        assert length <= largest_array(jax.make_jaxpr(function)(*shapes).jaxpr) <= 2048 * length
