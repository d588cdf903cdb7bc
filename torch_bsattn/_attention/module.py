"""The public attention module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bsattn import _checks
from torch_bsattn._attention import placement, validation
from torch_bsattn._attention.calls import block_sparse_attention, intersect
from torch_bsattn._mask.conversions import AnyMask, as_mask
from torch_bsattn._mask.flex import record


class BlockSparseAttention(torch.nn.Module):
    """`block_sparse_attention` with its options fixed. It has no parameters and an empty `state_dict`.

    A mask given to `forward` is and-ed with the one given here. Dropout is off in `eval()`.
    """

    def __init__(
        self,
        attn_mask: AnyMask | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        softcap: float | None = None,
        score_mod: Callable[..., Tensor] | None = None,
        backend: str = "auto",
        mesh: Any = None,
        partition_spec: placement.PartitionSpec | None = None,
    ) -> None:
        super().__init__()
        validation.check_backend(backend)
        placement.check_arguments(mesh, partition_spec)
        if score_mod is not None:
            record.check_function("score_mod", score_mod)
        self.attn_mask = as_mask(attn_mask)
        self.scale, self.softcap, self.dropout_p = validation.check_numbers(scale, softcap, dropout_p)
        self.is_causal = _checks.flag("is_causal", is_causal)
        self.enable_gqa = _checks.flag("enable_gqa", enable_gqa)
        self.score_mod = score_mod
        self.backend = backend
        self.mesh, self.partition_spec = mesh, partition_spec

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: AnyMask | None = None,
        *,
        sinks: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        return block_sparse_attention(
            query,
            key,
            value,
            intersect(as_mask(self.attn_mask), as_mask(attn_mask)),
            self.dropout_p if self.training else 0.0,
            self.is_causal,
            scale=self.scale,
            enable_gqa=self.enable_gqa,
            softcap=self.softcap,
            sinks=sinks,
            score_mod=self.score_mod,
            return_lse=return_lse,
            backend=self.backend,
            mesh=self.mesh,
            partition_spec=self.partition_spec,
        )

    def extra_repr(self) -> str:
        names = (
            "attn_mask",
            "dropout_p",
            "is_causal",
            "scale",
            "enable_gqa",
            "softcap",
            "score_mod",
            "backend",
            "partition_spec",
        )
        values = ((name, getattr(self, name)) for name in names)
        return ", ".join(f"{name}={value!r}" for name, value in values if value not in (None, False, "auto"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> BlockSparseAttention:
        """The mask's tensors follow the module's device, but never its dtype, and never lose their values."""

        def follow(tensor: Tensor) -> Tensor:
            device = fn(tensor.new_empty(0)).device
            return tensor if device.type == "meta" else tensor.to(device)

        if (mask := as_mask(self.attn_mask)) is not None:
            self.attn_mask = mask._moved(follow)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]
