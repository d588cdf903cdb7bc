"""The public attention module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, overload

from torch import Tensor

from torch_bsattn import _checks, _compat
from torch_bsattn._attention import placements, validation
from torch_bsattn._attention.calls import block_sparse_attention
from torch_bsattn._mask.conversions import AnyMask, as_mask, intersect
from torch_bsattn._mask.flex import record


class BlockSparseAttention(_compat.MovableModule):
    """`block_sparse_attention` with its options fixed. It has no parameters and an empty `state_dict`.

    A mask given to `forward` is and-ed with the one given here. Dropout is off in `eval()`.
    """

    __module__ = "torch_bsattn"  # so that a pickle names it as users do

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
        partition_spec: placements.PartitionSpec | None = None,
    ) -> None:
        super().__init__()
        _checks.backend(backend)
        placements.check_arguments(mesh, partition_spec)
        if score_mod is not None:
            record.check_function("score_mod", score_mod)
        self.attn_mask = as_mask(attn_mask)
        self.scale, self.softcap, self.dropout_p = validation.check_numbers(scale, softcap, dropout_p)
        self.is_causal = _checks.flag("is_causal", is_causal)
        self.enable_gqa = _checks.flag("enable_gqa", enable_gqa)
        self.score_mod = score_mod
        self.backend = backend
        self.mesh, self.partition_spec = mesh, partition_spec

    @overload
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: AnyMask | None = ..., *,
        sinks: Tensor | None = ..., return_lse: Literal[False] = ...
    ) -> Tensor: ...  # fmt: skip
    @overload
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: AnyMask | None = ..., *,
        sinks: Tensor | None = ..., return_lse: Literal[True]
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip
    @overload
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: AnyMask | None = ..., *,
        sinks: Tensor | None = ..., return_lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: AnyMask | None = None,
        *,
        sinks: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The arguments and the result are those of `block_sparse_attention`."""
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

    def _move_own_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """The mask's tensors follow the module's device, but never its dtype, and never lose their values."""

        def follow(tensor: Tensor) -> Tensor:
            device = convert(tensor.new_empty(0)).device
            return tensor if device.type == "meta" else tensor.to(device)

        if (mask := as_mask(self.attn_mask)) is not None:
            self.attn_mask = mask._moved(follow)
