"""The public calls whose kernels are checked, by family. Only the shapes and dtypes of their tensors matter."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import jax
import torch
from torch import Tensor

import torch_bsattn as bsa
from benchmarks.cases import CASES as BENCHMARKS
from jax_kernels.target import CHIPS, Chip, Target
from kernel_proof import functions
from kernel_proof.lowering import Kernel, lower
from torch_bsattn import _transports, masks
from torch_bsattn._geometry import buckets
from torch_bsattn._operator import cores

EVERY_CHIP = tuple(name for name in CHIPS if name != "tpu7x" or jax.__version__ != "0.7.1")  # which predates it
_TUNED = ("v5e", "v6e")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    run: Callable[[], object]
    chips: Sequence[str] = EVERY_CHIP
    is_routine: bool = True  # or else it is slow, differs from another only in size, and waits for `--all`
    has_second_pass: bool = False  # its kernels are then those that mend a NaN

    def lowered(self, chip: Chip, then: Callable[[jax.export.Exported], object] = id) -> list[Kernel]:
        """Makes the calls on the CPU's tensors, and stops each at the transport. `then` gets what it would run."""
        kernels: list[Kernel] = []

        def call(function: Any, static: Any, tensors: Sequence[Tensor], _: None = None) -> list[Tensor]:
            shapes = (jax.ShapeDtypeStruct(x.shape, str(x.dtype).removeprefix("torch.")) for x in tensors)
            static = static._replace(retries=True) if self.has_second_pass else static
            found, exported = lower(chip, partial(function, static, Target("tpu", chip)), *shapes)
            kernels.extend(found[-1:] if self.has_second_pass else found)
            then(exported)
            return [torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name)) for x in exported.out_avals]

        with (
            mock.patch.object(_transports, "call", call),
            mock.patch.object(buckets, "LONGEST", 0),
            mock.patch.object(cores, "LEAST_PAIRS", math.inf),
        ):  # as on a TPU
            self.run()
        return kernels


def _learned(*shape: int, dtype: torch.dtype = FP32) -> Tensor:
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def _flags(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bool)


def _documents(*shape: int) -> bsa.Mask:
    return masks.documents(torch.zeros(shape, dtype=torch.int64))


def step(
    q_shape: Sequence[int],
    kv_shape: Sequence[int] | None = None,
    mask: Any = None,
    dtype: torch.dtype = BF16,
    v_width: int | None = None,
    **options: Any,
) -> Callable[[], object]:
    """A forward and a backward. A mask that is slow to build may be given as a function of no arguments."""
    kv_shape = kv_shape or q_shape

    def run() -> None:
        shapes = q_shape, kv_shape, (*kv_shape[:3], v_width or kv_shape[3])
        query, key, value = leaves = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        built = mask if mask is None or isinstance(mask, (bsa.Mask, Tensor)) else mask()
        out = bsa.block_sparse_attention(query, key, value, built, enable_gqa=True, **options)
        torch.autograd.grad(out, leaves, torch.empty_like(out))

    return run


def _products(dtype: torch.dtype, shape: tuple[int, int], block: tuple[int, int], width: int, count: int) -> None:
    blocks, right, left = (torch.empty(x, dtype=dtype) for x in ((count, *block), (shape[1], width), (shape[0], width)))
    at = torch.zeros(count, dtype=torch.int32)
    bsa.block_sparse_matmul(blocks, at, at, right, num_rows=shape[0])
    bsa.sampled_block_matmul(left, right.T, at, at, block_size=block)


def _masks() -> Iterator[Case]:
    for family, names in {
        "positions": ("causal_8k", "window_32k", "window_global_16k", "gqa_window_32k"),
        "blocks": ("random128_16k", "random512_16k"),
        "documents": ("documents_32k",),
    }.items():
        for case in (BENCHMARKS[name] for name in names):
            yield Case(family, case.name, step(case.q_shape, case.kv_shape, case.mask), _TUNED)
    window = masks.sliding_window(left=100) | masks.global_tokens(4)
    yield Case("positions", "a ragged window", step((1, 2, 200, 64), (1, 1, 200, 64), window))
    video = masks.neighborhood((9, 30, 52), (3, 9, 9), start=77)
    yield Case("positions", "a neighborhood in bricks", step((1, 2, 77 + 9 * 30 * 52, 128), None, video), _TUNED)
    ragged = (2, 2, 333, 16), (2, 1, 333, 16)
    yield Case("documents", "16 wide", step(*ragged, _documents(2, 333) & masks.causal()))
    shifted = masks.from_blocks(_flags(2, 9, 13), 16).shift(7)
    yield Case("blocks", "float32, 192 and 80 wide", step((1, 2, 130, 192), (1, 2, 200, 192), shifted, FP32, 80))
    small = masks.from_blocks(_flags(1, 86), 3)
    yield Case("dense masks", "float16, 256 wide", step((1, 1, 1, 256), (1, 1, 257, 256), small, FP16))


def _long_keys() -> Iterator[Case]:
    family, mask = "long keys", _documents(20_000) & masks.causal()
    yield Case(family, "float32, 256 wide", step((1, 2, 20_000, 256), None, mask, FP32), ["v4"])
    others = [chip for chip in EVERY_CHIP if chip != "v4"]
    yield Case(family, "one strip of queries", step((1, 1, 128, 256), (1, 1, 1 << 17, 256), None, FP32), others)
    window = _documents(70_000) & masks.sliding_window(left=200)
    yield Case(family, "a window, 80 wide", step((1, 1, 70_000, 80), None, window), ["v4"])
    shape = (1, 4, 1 << 18, 128)
    yield Case(family, "causal_256k", step(shape, None, masks.causal()), ["v5e"])
    blocks = step(shape, None, lambda: masks.from_blocks(_flags(4, 2048, 2048), 128))
    yield Case(family, "blocks_256k", blocks, ["v5e"], is_routine=False)
    for length in (1 << 14, 1 << 16, 160 << 10, 1 << 20):
        mask = (masks.sliding_window(left=1023) | masks.global_tokens(128)) & _documents(length)
        name, run = f"window_documents_{length >> 10}k", step((1, 1, length, 128), None, mask)
        yield Case(family if length > 1 << 14 else "documents", name, run, ["v5e"], is_routine=False)


def _options() -> Iterator[Case]:
    shape = (2, 2, 128, 128)
    yield Case("score functions", "common", step(shape, score_mod=functions.common))
    yield Case("score functions", "rounded", step((1, 1, 48, 128), score_mod=functions.rounded), ["v4", "v5e"])
    yield Case("score functions", "special", step((1, 1, 128, 128), score_mod=functions.special), ["v4", "v6e"])
    again = step((1, 1, 128, 128), None, _documents(128), FP32, softcap=30.0)
    yield Case("score functions", "the second pass", again, ["v4", "v6e"], has_second_pass=True)
    yield Case("mask functions", "integers", step(shape, None, masks.from_mask_mod(functions.integers)))
    options: dict[str, Any] = {"dropout_p": 0.1, "softcap": 30.0, "sinks": _learned(2)}
    yield Case("dropout and sink logits", "padded", step(shape, None, masks.key_padding(_flags(2, 128)), **options))
    yield Case("wide heads", "float32, 576 wide", step((1, 4, 128, 576), (1, 1, 512, 576), None, FP32))
    yield Case(
        "wide heads", "shared by the batch", step((2, 1, 100, 576), (1, 1, 200, 576), v_width=512), ["v4", "v6e"]
    )


def _decode(
    q_shape: Sequence[int], kv_shape: Sequence[int], mask: Any, dtype: torch.dtype = BF16, **options: Any
) -> None:
    query, key = torch.empty(q_shape, dtype=dtype), torch.empty(kv_shape, dtype=dtype)
    bsa.block_sparse_attention(query, key, key, mask, enable_gqa=True, backend="pallas_tpu", **options)


def _paged(tokens: int, heads: int, pool: Sequence[int], dtype: torch.dtype = BF16, **options: Any) -> None:
    query, pages = torch.empty(tokens, heads, pool[3], dtype=dtype), torch.empty(pool, dtype=dtype)
    options |= {
        "backend": "pallas_tpu",
        "seqused_k": torch.full((2,), tokens),
        "block_table": torch.zeros(2, 64, dtype=torch.int32),
    }
    bsa.varlen_attn(query, pages, pages, torch.tensor([0, 1, tokens]), None, tokens, tokens, enable_gqa=True, **options)


def _decoding() -> Iterator[Case]:
    family, window, ends = "decoding", masks.sliding_window(left=1023), ["v4", EVERY_CHIP[-1]]
    yield Case(family, "a window", partial(_decode, (2, 8, 1, 128), (2, 2, 4096, 128), window.shift(4095)))
    table, options = torch.zeros(4, 2000), {"softcap": 30.0, "sinks": torch.zeros(4), "dropout_p": 0.1}
    every = partial(_decode, (2, 4, 3, 64), (2, 1, 1000, 64), _flags(3, 1000), FP32, **options)
    yield Case(family, "float32, 64 wide", partial(every, score_mod=lambda x, b, h, q, kv: x + table[h, q - kv]), ends)
    family = "paged caches"
    yield Case(family, "128 wide", partial(_paged, 2, 8, (64, 256, 2, 128), attn_mask=window))
    yield Case(family, "three heads of 64", partial(_paged, 40, 9, (64, 16, 3, 64), window_size=(-1, 0)), ends)
    yield Case(family, "float32, 256 wide", partial(_paged, 2, 2, (64, 64, 2, 256), FP32), ends)


def _chosen(heads: int, length: int, count: int, block: int) -> bsa.Mask:
    return masks.from_block_indices(torch.zeros(heads, length, count, dtype=torch.int32), (1, block)) & masks.causal()


def _lists() -> Iterator[Case]:
    family, length, newer = "chosen blocks", 1 << 15, EVERY_CHIP[1:]
    yield Case(family, "128 keys", step((1, 16, length, 128), (1, 1, length, 128), partial(_chosen, 1, length, 4, 128)))
    padded = (1, 6, 50_000, 64), (1, 1, 50_000, 64), lambda: _chosen(1, 50_000, 2, 40) & _documents(50_000), FP32
    yield Case(family, "float32, 40 keys", step(*padded, softcap=30.0, dropout_p=0.1), ["v4", "v6e"])
    yield Case(
        family, "a map of 64 by 64", step((1, 1, length, 128), None, masks.from_blocks(_flags(512, 512), 64)), ["v5e"]
    )
    family, shapes = "chosen keys", ((1, 128, length, 576), (1, 1, length, 576))
    yield Case(family, "576 wide", step(*shapes, partial(_chosen, 1, length, 256, 1), v_width=512), newer[::2])
    narrow = (1, 16, 2 * length, 64), (1, 1, 2 * length, 64), partial(_chosen, 1, 2 * length, 16, 2), FP32
    yield Case(family, "float32, runs of 2", step(*narrow), ["v4"])


def _biases() -> Iterator[Case]:
    shapes = (2, 2, 100, 128), (2, 1, 200, 128)
    gate, of_query, of_key, of_distance = _learned(2), _learned(2, 100), _learned(2, 200), _learned(2, 201)
    of_group, ranks = _learned(50), torch.zeros(100, 200, dtype=torch.int32)

    def by_token(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score * gate[h] * of_query[b, q] + of_key[h, kv]

    def by_distance(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + of_distance[h, (q - kv).clamp(-100, 100) + 100]

    def by_any_index(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + of_group[(q * 7 + kv * 3) % 50]

    def by_integers(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + ranks[q, kv] + ranks[0, (q - kv).abs()]

    yield Case("biases by token", "learned", step(*shapes, score_mod=by_token))
    yield Case("biases by distance", "learned", step(*shapes, score_mod=by_distance))
    yield Case("biases by distance", "integers", step(*shapes, score_mod=by_integers), ["v4"])
    yield Case("biases by pair", "a learned float mask", step(*shapes, _learned(100, 200, dtype=BF16)))
    yield Case("biases by pair", "any index, float32", step(*shapes, dtype=FP32, score_mod=by_any_index), ["v4", "v6e"])


def _matmuls() -> Iterator[Case]:
    for name, run in {
        "a ragged slab": partial(_products, BF16, (4096, 4096), (512, 512), 5000, 20),
        "float32": partial(_products, FP32, (4096, 4096), (1024, 1024), 1000, 4),
        "float16, small blocks": partial(_products, FP16, (100, 50), (7, 5), 3, 9),
        "odd blocks": partial(_products, BF16, (1000, 1000), (48, 200), 300, 9),
        "more blocks than SMEM holds": partial(_products, BF16, (65536, 65536), (16, 16), 128, 300_000),
    }.items():
        yield Case("matmuls", name, run)
    for dtype, side, width in itertools.product((BF16, FP32), (48, 128), (1, 300, 256)):
        name = f"{str(dtype).removeprefix('torch.')}, blocks {side} wide, {width} columns"
        yield Case("matmuls", name, partial(_products, dtype, (1024, 1024), (48, side), width, 9), ["v5e"])
    yield Case("matmuls", "16k", partial(_products, BF16, (16384, 16384), (512, 512), 16384, 102), ["v5e"])


CASES = [case for group in (_masks, _long_keys, _options, _decoding, _lists, _biases, _matmuls) for case in group()]
