"""The times, measured on TPUs, that tokamax ships in its autotuning tables, and the functions that they timed."""

from __future__ import annotations

import importlib.resources
import json
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from tokamax._src.ops.attention import base as flash_base
from tokamax._src.ops.attention import pallas_mosaic_tpu as flash
from tokamax._src.ops.attention import pallas_mosaic_tpu_vjp as flash_vjp
from tokamax._src.ops.batched_rpa import arg_specs as paged_specs
from tokamax._src.ops.batched_rpa import pallas_mosaic_tpu as paged
from tokamax._src.ops.batched_rpa.kernel import configs as paged_configs
from tokamax._src.ops.splash_attention import base as splash_base
from tokamax._src.ops.splash_attention import pallas_mosaic_tpu as splash
from tokamax._src.ops.splash_attention import pallas_mosaic_tpu_vjp as splash_vjp

from benchmarks.model import tpu_model
from benchmarks.model.fitting import Measurement
from jax_kernels.model.program import Replayed

_FOLDERS = {"v5p": "tpu_v5", "v6e": "tpu_v6_lite", "tpu7x": "tpu7x"}
_DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32, "u32": jnp.uint32}
# table: (pass, tokamax's operator)
_TABLES = {
    "pallas_mosaic_tpu_flash_attention": ("forward", flash.PallasMosaicTpuFlashAttention),
    "pallas_mosaic_tpu_flash_attention_vjp": ("backward", flash_vjp.PallasMosaicTpuFlashAttentionVjp),
    "pallas_mosaic_tpu_splash_attention": ("forward", splash.PallasMosaicTpuSplashAttention),
    "pallas_mosaic_tpu_splash_attention_vjp": ("backward", splash_vjp.PallasMosaicTpuSplashAttentionVjp),
    "pallas_tpu_batched_rpa": ("paged", paged.PallasTpuBatchedRpa),
}


def measurements() -> Iterator[Measurement]:
    for chip, folder in _FOLDERS.items():
        for table, (direction, _) in _TABLES.items():
            path = importlib.resources.files("tokamax") / "data" / "autotuning" / folder / f"{table}.json"
            for key, timings in json.loads(path.read_text()).items() if path.is_file() else ():
                for tiles, timing in (timings or {}).items():
                    seconds = statistics.median(timing["evaluation_times_ms"]) / 1e3
                    yield Measurement(chip, direction, table, json.loads(key), json.loads(tiles), seconds)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text.partition("[")[2])))


def _array(text: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(_shape(text), _DTYPES[text.partition("[")[0]])


def replayed(timed: Measurement) -> Replayed:
    # The paged times were taken on a cache whose heads were not yet folded onto 128 lanes, as its recorded shape shows.
    with mock.patch.object(paged_configs, "num_lane_folds_in_head_dim", return_value=1):
        return tpu_model.replayed(*_function(timed), timed.chip)


def _function(timed: Measurement) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    operator = _TABLES[timed.table][1]()
    config, call = operator.config_cls(**timed.tiles), dict(timed.call)
    if timed.direction == "paged":  # the table has only the shapes of the lengths, and the benchmark has their values
        cache = _shape(call["kv_cache"])
        workload = next(
            spec.args
            for spec in paged_specs.ARG_SPECS
            if spec.args["kv_cache"].shape[0] == cache[0]
            and all(
                spec.args[name].shape == _shape(call[name]) for name in ("queries", "keys", "kv_lens", "page_indices")
            )
        )
        given = {name: np.array(x) if isinstance(x, np.ndarray) else x for name, x in workload.items()}
        given["kv_cache"] = jax.ShapeDtypeStruct(cache, workload["kv_cache"].dtype)
        return lambda arrays: operator._fwd(**arrays, config=config)[0], (given,)

    names = ("q", "k", "v", "out", "dout", "prng_key")
    arrays: dict[str, Any] = {name: _array(call.pop(name)) for name in names if call.get(name)}
    if "residuals" in call:
        arrays["residuals"] = tuple(map(_array, call.pop("residuals")))
    if "splash" in timed.table:
        call["mask"] = splash_base.Mask(is_causal=timed.is_causal)
    else:
        call["mask"] = flash_base.Mask(causal_mask=flash_base.CausalMask() if timed.is_causal else None)
        call |= {"logits_dtype": jnp.dtype("float32"), "precision": (jax.lax.DotAlgorithmPreset.DEFAULT,) * 2}

    return lambda arrays: operator._fwd(**arrays, **call, config=config), (arrays,)


def only_decodes(timed: Measurement) -> bool:
    """The other paged calls have chunks of prompts."""
    return timed.direction == "paged" and _shape(timed.call["queries"])[0] == _shape(timed.call["kv_lens"])[0]
