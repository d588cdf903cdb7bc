"""The kernels that JAX and tokamax ship, in the dtypes and options that they offer. Their forms are precedents."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

Built = tuple[Any, ...]  # a function, and then the shapes of its arguments
_LENGTH = 1024


def _jax(name: str) -> Any:
    return importlib.import_module(f"jax.experimental.pallas.ops.tpu.{name}")


def _tokamax(name: str) -> Any:
    return importlib.import_module(f"tokamax._src.ops.{name}")


def _shapes(dtype: Any, *shapes: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _trained(attend: Callable[..., Any]) -> Callable[..., Any]:
    def step(query: Any, key: Any, value: Any, *others: Any) -> Any:
        out, backward = jax.vjp(lambda *x: attend(*x, *others), query, key, value)
        return out, backward(out)

    return step


def _splash(dtype: Any, is_stored: bool) -> Built:
    splash = _jax("splash_attention")
    mask = splash.CausalMask((_LENGTH, _LENGTH))
    if is_stored:
        mask = splash.NumpyMask(mask[:, :])
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", *("block_q_dq", "block_kv_dq") * is_stored)
    sizes = splash.BlockSizes(**dict.fromkeys(names, 256), block_kv_compute=128, use_fused_bwd_kernel=not is_stored)

    def attend(query: Any, key: Any, value: Any, ids: Any) -> Any:
        options = {"block_sizes": sizes, "attn_logits_soft_cap": 30.0}
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * 2), **options)
        return kernel(query, key, value, splash.SegmentIds(ids, ids))

    return _trained(attend), *_shapes(dtype, *[(2, _LENGTH, 128)] * 3), *_shapes(jnp.int32, (_LENGTH,))


def _flash(dtype: Any, width: int) -> Built:
    flash = _jax("flash_attention")

    def attend(query: Any, key: Any, value: Any, bias: Any, ids: Any) -> Any:
        return flash.flash_attention(query, key, value, bias, flash.SegmentIds(ids, ids), causal=True)

    arrays = _shapes(dtype, *[(1, 2, _LENGTH, width)] * 3, (1, 2, _LENGTH, _LENGTH))
    return _trained(attend), *arrays, *_shapes(jnp.int32, (1, _LENGTH))


def _paged(dtype: Any) -> Built:
    attend = functools.partial(_jax("paged_attention").paged_attention, pages_per_compute_block=8)
    return attend, *_shapes(dtype, (4, 16, 128), *[(2, 64, 16, 128)] * 2), *_shapes(jnp.int32, (4,), (4, 16))


def _ragged_paged(dtype: Any) -> Built:
    sizes = {"num_kv_pages_per_block": 8, "num_queries_per_block": 32}
    attend = functools.partial(_jax("ragged_paged_attention").ragged_paged_attention, **sizes)
    return attend, *_shapes(dtype, (64, 16, 128), (64, 16, 8, 128)), *_shapes(jnp.int32, (4,), (4, 16), (5,), (1,))


def _threefry() -> Built:
    shape = (_LENGTH, _LENGTH)
    count = _jax("random.threefry").threefry_2x32_count
    return (lambda key: count(key, shape, shape, (256, 256))), *_shapes(jnp.uint32, (2,))


def _cross_entropy(dtype: Any) -> Built:
    kernels = _tokamax("linear_softmax_cross_entropy_loss.pallas_mosaic_tpu_kernel")
    sizes = {"b_block_size": 1024, "h_block_size": 512, "v_block_size": 512}
    backward = functools.partial(kernels.linear_softmax_cross_entropy_loss_bwd_pallas_mosaic_tpu, **sizes)
    x, weights = _shapes(dtype, (2048, 1024), (1024, 2048))
    return backward, *_shapes(jnp.float32, (), (2048,)), x, *_shapes(jnp.int32, (2048,)), weights


def _batched_paged(dtype: Any) -> Built:
    """With the tokens of a page on the lanes."""
    operator = _tokamax("batched_rpa.pallas_mosaic_tpu")
    attend = functools.partial(operator.PallasTpuBatchedRpa(bypass_device_check=True), kv_layout="SEQ_ALONG_LANE")
    packing = 4 // jnp.dtype(dtype).itemsize
    arrays = _shapes(dtype, (256, 8, 128), *[(256, 2, 128)] * 2, (64, 4, 128 // packing, packing, 128))
    return attend, *arrays, *_shapes(jnp.int32, (8,), (64,), (9,), (3,))


_JAX = {
    "splash_attention": functools.partial(_splash, is_stored=False),
    "splash_attention with a stored mask": functools.partial(_splash, is_stored=True),
    "flash_attention": functools.partial(_flash, width=128),
    "flash_attention at width 64": functools.partial(_flash, width=64),
    "paged_attention": _paged,
    "ragged_paged_attention": _ragged_paged,
}
_TOKAMAX = {"linear_softmax_cross_entropy_loss": _cross_entropy, "batched_rpa": _batched_paged}


def of_jax() -> Iterator[tuple[str, str, Callable[[], Built]]]:
    """(name, the oldest chip that it is shipped for, its builder)."""
    yield from _in_each_dtype("jax", "v4", _JAX)
    yield "jax threefry", "v4", _threefry


def of_tokamax() -> Iterator[tuple[str, str, Callable[[], Built]]]:
    """The same; none where tokamax is not installed."""
    return _in_each_dtype("tokamax", "v5e", _TOKAMAX if importlib.util.find_spec("tokamax") else {})


def _in_each_dtype(package: str, chip: str, builders: dict[str, Any]) -> Iterator[tuple[str, str, Callable[[], Built]]]:
    for name, build in builders.items():
        for dtype in ("bfloat16", "float32"):
            yield f"{package} {name}, {dtype}", chip, functools.partial(build, dtype)
