"""PyTorch's own attention on a case's mask, and a timer that gives every contender the same machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_bsattn as bsa
from benchmarks.cases import Case

Attend = Callable[..., Tensor]


def mask_mod(case: Case, device: Any) -> Callable[..., Tensor]:
    if case.block_size:
        layout, size = torch.from_numpy(case.layout).to(device), case.block_size
        return lambda b, h, q, kv: layout[q // size, kv // size]
    if case.documents:
        ids = torch.from_numpy(case.document_ids).to(device)
        return lambda b, h, q, kv: case.attends(q, kv) & (ids[b, q] == ids[b, kv])
    return lambda b, h, q, kv: case.attends(q, kv)


def ours(case: Case, device: Any, backend: str = "auto") -> Attend:
    return bsa.BlockSparseAttention(case.mask(device), enable_gqa=True, backend=backend)


def flex(case: Case, device: Any, **compile_options: Any) -> Attend:
    """Compiled for this one shape. Its block mask is built beforehand, and so is never timed."""
    torch.compiler.reset()  # or, past a few cases, Dynamo would give up and run it eagerly
    build = torch.compile(create_block_mask) if case.length > 16384 else create_block_mask
    batch = case.batch if case.documents else None
    block_mask = build(mask_mod(case, device), batch, None, case.length, case.length, device=device)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True, **compile_options)
    return lambda *inputs: compiled(*inputs, block_mask=block_mask, enable_gqa=case.heads != case.kv_heads)


def masked_sdpa(case: Case, device: Any, dtype: torch.dtype) -> Attend:
    """With the additive mask made beforehand, which SDPA would otherwise make from a boolean one each call."""
    positions = torch.arange(case.length, device=device)
    attends = mask_mod(case, device)
    examples = range(case.batch if case.documents else 1)
    allowed = torch.stack([attends(b, 0, positions[:, None], positions[None]) for b in examples])[:, None]
    bias = torch.zeros(allowed.shape, dtype=dtype, device=device).masked_fill_(~allowed, -torch.inf)

    def attend(query: Tensor, *pair: Tensor) -> Tensor:
        # Its fused kernels take either a mask or grouped heads.
        group = case.heads // case.kv_heads
        key, value = (x.repeat_interleave(group, 1) if group > 1 else x for x in pair)
        return F.scaled_dot_product_attention(query, key, value, bias)

    return attend


def inputs(case: Case, width: int, dtype: torch.dtype, device: Any) -> list[Tensor]:
    """Query, key, value and the output's gradient."""
    generator = torch.Generator().manual_seed(0)
    heads = (case.heads, case.kv_heads, case.kv_heads, case.heads)
    shapes = [(case.batch, count, case.length, width) for count in heads]
    return [torch.randn(shape, generator=generator).to(dtype).to(device) for shape in shapes]


def forward(attend: Attend, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    return lambda: [attend(*tensors[:3])]


def training(attend: Attend, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """The last of `tensors` is the output's gradient."""

    def run() -> Sequence[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, tensors[-1])]

    return run


def assert_agree(runs: Mapping[str, Callable[[], Sequence[Tensor]]]) -> None:
    """Runs each once, which also compiles it: a time means nothing unless all compute the same thing."""
    (first, run), *others = runs.items()
    expected = [x.cpu() for x in run()]
    tolerance = max(4 * torch.finfo(expected[0].dtype).eps, 1e-4)
    for name, run in others:
        for got, wanted in zip(run(), expected, strict=False):
            error = (got.cpu().float() - wanted.float()).norm() / wanted.float().norm()
            if not error <= tolerance:
                raise AssertionError(f"{name} and {first} differ by {error:.2g} of their norm.")


def best_seconds(runs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The best time of each, taking turns so that a noisy spell hits all alike."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """In Markdown, with the rows' keys as headings."""

    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return "-" if value is None else str(value)
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([cell(x) for x in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
