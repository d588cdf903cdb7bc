"""The kernels that read biases and sum their gradients, built for devices that are not there.

`python -m kernel_proof` checks those of the TPU.
"""

import importlib.util

import jax
import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.target import CHIPS, Target
from tests.support import gpu_compile
from tests.support.biases import KINDS, score_mod_of, tables_of
from tests.support.kernel_calls import of_training_step
from torch_bsattn import masks

pytestmark = pytest.mark.newest_stack

LINEAR = ["head", "query", "key", "distance"]


def step(kinds, target, length=300, dtype=torch.bfloat16, width=128, is_learned=True, **options):
    tensors = [torch.empty(2, heads, length, width, dtype=dtype, requires_grad=True) for heads in (2, 1, 1)]
    tables = [table.requires_grad_(is_learned) for table in tables_of(kinds, tensors)]

    def attend(query, key, value, *tables):
        mask, score_mod = masks.sliding_window(left=200), score_mod_of(kinds, tables)
        return bsa.block_sparse_attention(query, key, value, mask, enable_gqa=True, score_mod=score_mod, **options)

    return of_training_step(attend, [*tensors, *tables], target)


def gpu_kernels(*arguments, **options):
    return [kernel for call in step(*arguments, Target("cuda"), **options) for kernel in gpu_compile.lower(*call)]


@pytest.mark.newest_stack  # a GPU's users have the newest JAX
@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton is not available")
@pytest.mark.parametrize(("kinds", "width"), [(["key", "distance"], 128), (["distance", "pair"], 128), ([], 512)])
@pytest.mark.release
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


@pytest.mark.default_stack
@pytest.mark.parametrize(
    "target", [Target("cpu"), Target("cuda"), Target("tpu", CHIPS["v5e"])], ids=lambda x: x.platform
)
def test_terms_by_token_and_by_distance_take_linear_memory(target):
    length = 1 << 15
    for function, *shapes in step(LINEAR, target, length):
        assert length <= largest_array(jax.make_jaxpr(function)(*shapes).jaxpr) <= 2048 * length
