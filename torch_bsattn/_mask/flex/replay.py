"""Fills a translation's tables by running the program's own torch calls, on the attention's device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_kernels import limits
from jax_kernels.expr.scope import ceil_div
from torch_bsattn._mask.flex import on_xla, terms
from torch_bsattn._mask.flex.program import POSITIONS, Program
from torch_bsattn._mask.flex.translate import WORD, Table
from torch_bsattn._mask.operands import Sizes

# Elements at a time. A lazy graph fuses each chunk, and grows with their number.
_CHUNK = {"cpu": 1 << 22}
_LAZY_CHUNK = 1 << 27
_VMAP_KEYS = ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode")


@contextlib.contextmanager
def _vmap_allowed() -> Iterator[None]:
    """A dispatch mode, such as a FLOP counter's or the compiler's, runs our operator with functorch shut off."""
    with contextlib.ExitStack() as stack:
        for name in _VMAP_KEYS:
            key = torch._C._parse_dispatch_key(f"FuncTorch{name}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))  # type: ignore[arg-type]
        yield


def _float32_limbs(values: Tensor) -> Tensor:
    limbs = []
    for _ in range(3):
        limbs.append(values.float())
        # The `where` also keeps a compiler from dropping the two casts as a round trip.
        is_finite = limbs[-1].abs() < torch.inf
        values = torch.where(is_finite, values, 0) - torch.where(is_finite, limbs[-1], 0).to(values.dtype)
    return torch.stack(limbs)


class Replay:
    def __init__(
        self,
        source: Program,
        examples: dict[str, Any],
        operands: Sequence[Tensor],
        sizes: Sizes,
        offsets: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        """`offsets` are those of the shifts round the function, each [], [1] or [B]."""
        self._program = source
        self._examples = examples
        self._captured = source.captured(operands)
        self._sizes = sizes
        self._offsets = offsets
        self._device = device

    def table(self, table: Table) -> Tensor:
        """In a dtype that a transport carries."""
        if table.form == "bits":
            return self._bits(table.name)
        if table.form == "tokens":
            values = self._at(table.name, 0, self._sizes.q_len)
        else:
            values = self._run(table.name, {})
            values = values if values.dim() else values.reshape(1)
        dtype = self._examples[table.name].dtype
        if dtype == torch.int64:
            return torch.stack([limb.to(torch.int32) for limb in terms.split(values.long())])
        if dtype == torch.float64:
            return _float32_limbs(values)
        if values.dtype == torch.bool:
            return values
        return values.to(torch.float32 if values.is_floating_point() else torch.int32)

    def _run(self, name: str, positions: dict[str, Tensor]) -> Tensor:
        mend = functools.partial(on_xla.apply, self._examples, self._device) if self._device.type == "xla" else None
        return self._program.run(name, {**self._captured, **positions}, self._device, mend)

    def _at(self, name: str, first: int, last: int) -> Tensor:
        """For the queries `first:last`: [B or 1, H or 1, queries or 1, kv_len or 1, *the value's own axes]."""
        reads = self._program.reads[name]
        spans = ((0, self._sizes.batch), (0, self._sizes.heads), (first, last), (0, self._sizes.kv_len))
        b, h, q, kv = (
            torch.arange(*(span if position in reads else (0, 1)), device=self._device)
            for position, span in zip(POSITIONS, spans, strict=True)
        )
        q = q[None]
        for offset in self._offsets if "q" in reads else ():
            q = (q + offset.reshape(-1, 1)).clamp(-limits.MAX_POSITION, limits.MAX_POSITION)
        b, q = b.expand(max(len(b), len(q))), q.expand(max(len(b), len(q)), -1)

        def scalar(*positions: Tensor) -> Tensor:
            return self._run(name, dict(zip(POSITIONS, positions, strict=True)))

        mapped = scalar
        for axes in ((None, None, None, 0), (None, None, 0, None), (None, 0, None, None), (0, None, 0, None)):
            mapped = torch.vmap(mapped, axes)
        with _vmap_allowed():
            return mapped(b, h, q, kv)

    def _bits(self, name: str) -> Tensor:
        """int32 [B or 1, H or 1, q_len, words]: key `kv` is bit `kv % 32` of word `kv // 32`."""
        batch, heads, q_len, kv_len = self._sizes
        reads = self._program.reads
        by_example = "b" in reads[name] or any(offset.numel() > 1 for offset in self._offsets)
        groups = (batch if by_example else 1) * (heads if "h" in reads[name] else 1)
        words = ceil_div(kv_len, WORD)
        limits.check_table(
            "a bit for each pair of tokens, since a part of its mask_mod cannot run in the kernels",
            4 * groups * q_len * words,
        )
        pairwise = (self._examples[step] for step in self._program.needed(name) if {"q", "kv"} <= reads[step])
        widest = max(example.numel() for example in pairwise if isinstance(example, Tensor))
        rows = max(1, _CHUNK.get(self._device.type, _LAZY_CHUNK) // (groups * kv_len * max(widest, 1)))
        places = torch.arange(WORD, dtype=torch.int32, device=self._device)
        weights = torch.bitwise_left_shift(torch.ones_like(places), places)

        def packed(first: int) -> Tensor:
            pairs = self._at(name, first, min(first + rows, q_len)).flatten(3).to(torch.int32)
            pairs = F.pad(pairs, (0, -kv_len % WORD)).unflatten(3, (words, WORD))
            return (pairs * weights).sum(-1, dtype=torch.int32).int()  # torchax ignores the dtype

        return torch.cat([packed(first) for first in range(0, q_len, rows)], 2)
