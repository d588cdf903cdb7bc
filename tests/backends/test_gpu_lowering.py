"""The GPU kernels without a GPU: that they lower for CUDA, compile, and fit. The shared suite has their numbers."""

import importlib.util
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kernels import attention, matmul
from jax_kernels.expr import precise, special
from jax_kernels.expr.nodes import OPERATIONS
from jax_kernels.target import Target
from tests.support.gpu_compile import SHARED_BYTES, compile_for, lower, shared_bytes

pytestmark = pytest.mark.newest_stack

CUDA = Target("cuda")
BF16, FP16, FP32 = jnp.bfloat16, jnp.float16, jnp.float32
HAS_TRITON = importlib.util.find_spec("triton") is not None  # torch brings it, on Linux with CUDA
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="triton is not available")
array = jax.ShapeDtypeStruct

CAUSAL = ["le", "kv", "q"]
DOCUMENTS = ["and", CAUSAL, ["eq", ["take", 0, "b", "q"], ["take", 0, "b", "kv"]]]
SEED = array((2,), jnp.int32)


def blocks(size):
    return ["take", 0, "h", ["floordiv", "q", size], ["floordiv", "kv", size]]


def training_step(
    dtype, width, mask, *extras, v_width=None, lengths=(512, 512), heads=(2, 2), score_mod="score", **options
):
    """The kernels that the backend "auto" gives a CUDA tensor."""
    named = ["sinks"] * options.pop("has_sinks", False), ["seed"] * ("dropout_p" in options)
    slots = " ".join(["query key value", *named[0], *["operands"] * (len(extras) - sum(map(len, named))), *named[1]])
    options = attention.Options(slots, json.dumps(mask), json.dumps(score_mod), **options, retries=False)

    def step(*arrays):
        out, lse, *state = attention.forward(options, CUDA, *arrays)
        with_results = options._replace(slots=f"{slots} out row_max row_sum d_out d_lse")
        return attention.backward(with_results, CUDA, *arrays, out, *state, out, lse)

    query, key = ((2, count, length) for count, length in zip(heads, lengths, strict=True))
    shapes = (*query, width), (*key, width), (*key, v_width or width)
    kernels = lower(step, *(array(shape, dtype) for shape in shapes), *extras)
    assert [kernel.name for kernel in kernels] == ["bsattn_forward", "bsattn_d_query", "bsattn_d_key_value"]
    return kernels


def assert_precision(kernel, dtype):
    """A CPU gives float32 accuracy whatever is asked, so no test of numbers can see a product in TF32."""
    products = [line for line in kernel.ir.splitlines() if "tt.dot" in line]
    assert products
    element = {BF16: "bf16", FP16: "f16", FP32: "f32"}[dtype]
    for line in products:
        assert re.findall(r"x(b?f\d+)>", line) == [element, element, "f32"]
        assert dtype != FP32 or "tf32" not in line


def assert_fit(kernels, is_tight=False):
    """On the GPUs with the least shared memory. Beside the newest JAX, whose Triton is slow, only if it is tight."""
    if not HAS_TRITON:
        pytest.skip("lowered, but triton is not available to compile it")
    if jax.__version__ != "0.7.1" and not is_tight:
        return
    for kernel in kernels:
        assert shared_bytes(86, kernel) <= SHARED_BYTES[86], kernel.name


# Each row of the table of tilings at its full size, with the options spread over them.
STEPS = {
    "fp16, 40 wide, a dense mask": (FP16, 40, blocks(1), array((2, 512, 512), bool), {}),
    "bf16, 128 wide, every option": (
        BF16, 128, DOCUMENTS, array((4,), FP32), array((2, 500), jnp.int32), SEED,
        {"lengths": (300, 500), "heads": (4, 2), "has_sinks": True, "softcap": 30.0, "dropout_p": 0.1},
    ),
    "bf16, 128 wide, blocks that cut tiles": (BF16, 128, blocks(200), array((2, 3, 3), bool), {}),
    "bf16, 192 and 128 wide": (BF16, 192, CAUSAL, {"v_width": 128, "lengths": (128, 128)}),
    "bf16, 256 wide": (BF16, 256, blocks(16), array((2, 32, 32), bool), {}),
    "fp32, 64 wide, all dropped": (FP32, 64, True, SEED, {"dropout_p": 1.0}),
    "fp32, 80 wide": (FP32, 80, True, {}),
    "fp32, 256 wide": (FP32, 256, True, {}),
    "one query and one key, 17 wide": (BF16, 17, CAUSAL, {"lengths": (1, 1)}),
}  # fmt: skip


@pytest.mark.parametrize("name", STEPS)
def test_dtypes_widths_and_options(name):
    *arguments, options = STEPS[name]
    kernels = training_step(*arguments, **options)
    for kernel in kernels:
        assert_precision(kernel, arguments[0])
    assert_fit(kernels, is_tight=name == "bf16, 128 wide, every option")


@pytest.mark.release
def test_every_operation_of_a_mask_or_a_score_mod():
    distance, real = ["sub", "q", "kv"], ["to_float", ["sub", "kv", "q"]]
    whole, score, truth = distance, "score", CAUSAL
    for op in ("add", "mul", "floordiv", "mod", "min", "max"):
        whole, score = [op, whole, ["add", "kv", 3]], [op, score, real]
    for op in ("shl", "shr", "xor"):
        whole = [op, whole, 3]
    for op in ("neg", "abs", "exp", "log", "log2", "log10", "log1p", "tanh", "sqrt", "floor", "kept", "magnified"):
        score = ["add", [op, score], "score"]
    score = ["with_slope", ["narrowed", score, 2.0**-7, 2.0**-126, 3e38], ["flat_with", score, "score"]]
    rounded = "score"
    for number, (op, function) in enumerate(precise.FUNCTIONS.items()):
        reals = [real] * (function.__code__.co_argcount - 1)
        limbs = [f"float64_{op}", *(limb for x in reals for limb in (x, 0.0, 0.0))]
        rounded = ["add", rounded, ["add", [f"rounded_{op}", *reals], [f"limb{number % 3}", limbs]]]
    for op in special.FUNCTIONS:
        args = ["score", real] if op in ("atan2", "hypot") else [["learned", "score"]]
        rounded = ["add", rounded, [op, *args]]
    rounded = ["where", ["is_negative", real], rounded, "score"]
    for op in ("eq", "ne", "lt", "gt", "ge"):
        truth = ["or", truth, [op, ["neg", ["abs", whole]], ["to_int", real]]]
    mask = ["where", ["ne", ["within", distance, -15, 15], 0], ["and", truth, ["not", CAUSAL]], ["eq", truth, True]]
    score_mod = ["where", CAUSAL, ["pow", ["div", score, real], "score"], -np.inf]
    assert set(OPERATIONS) <= set(re.findall(r'"(\w+)"', json.dumps([mask, score_mod, rounded])))
    training_step(BF16, 16, True, score_mod=rounded, lengths=(16, 16))  # only lowered: Triton takes a minute over it
    assert_fit(training_step(BF16, 16, mask, score_mod=score_mod, lengths=(16, 16)))


@pytest.mark.newest_stack
@needs_triton
@pytest.mark.release
def test_on_hopper_the_main_kernels_are_pipelined_on_tensor_cores_and_spill_nothing():
    for kernel in training_step(BF16, 128, CAUSAL):
        binary = compile_for(90, kernel)
        assert "wgmma.mma_async" in binary.ptx
        assert "cp.async" in binary.ptx
        assert binary.spilled_bytes == 0
        assert binary.shared_bytes <= SHARED_BYTES[90]


def test_a_layout_of_whole_tiles_is_never_read_by_a_kernel():
    for kernel in training_step(BF16, 128, blocks(256), array((2, 2, 2), bool)):
        assert kernel.ir.count("scf.for") == 1
        assert "ptr<i1>" not in kernel.ir


def test_arrays_past_32_bit_offsets():
    for kernel in training_step(
        BF16, 128, DOCUMENTS, array((2, 1 << 17), jnp.int32), lengths=(1 << 17,) * 2, heads=(128, 128)
    ):
        assert re.search(r"tt.addptr .*ptr<bf16>>, tensor<\w+xi64>", kernel.ir)
    with pytest.raises(ValueError, match=r"up to 2\*\*31 elements.*larger blocks"):
        training_step(BF16, 128, blocks(1), array((2, 40_000, 40_000), bool), lengths=(40_000, 40_000))


@pytest.mark.parametrize(
    ("dtype", "block", "width"), [(BF16, (128, 128), 512), (FP32, (128, 64), 130), (FP16, (7, 5), 3)]
)
def test_matmuls(dtype, block, width):
    problem = matmul.Product("auto", (1000, 900), block)

    def both(left, right, rows, cols):
        (sampled,) = matmul.sample(problem, CUDA, left, right, rows, cols)
        return matmul.multiply(problem, CUDA, sampled, rows, cols, right)

    kernels = lower(both, *(array((side, width), dtype) for side in problem.shape), *[array((9,), jnp.int32)] * 2)
    assert [kernel.name for kernel in kernels] == ["bsattn_sample", "bsattn_multiply"]
    for kernel in kernels:
        assert_precision(kernel, dtype)
    assert_fit(kernels)
