"""The public attention module."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from torch_bsattn import _checks, _compat
from torch_bsattn._calls import sdpa
from torch_bsattn._geometry import meshes, validation
from torch_bsattn._geometry.call import Settings
from torch_bsattn._mask.conversions import AnyMask, as_mask, is_bias
from torch_bsattn._mask.flex import record
from torch_bsattn._mask.mask import Mask


class BlockSparseAttention(_compat.MovableModule):
    """`block_sparse_attention` with its options fixed. It has no parameters and an empty `state_dict`.

    A mask given to `forward` holds together with the one given here: pairs must pass both, and float masks add up.
    A float mask given here is frozen; pass a learned one to `forward`. Dropout is off in `eval()`.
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
        partition_spec: meshes.PartitionSpec | None = None,
    ) -> None:
        super().__init__()
        _checks.backend(backend)
        meshes.check_arguments(mesh, partition_spec)
        if score_mod is not None:
            record.check_function("score_mod", score_mod)
        self.attn_mask = _kept(attn_mask)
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
        dropout_p, sharding = self.dropout_p if self.training else 0.0, (self.mesh, self.partition_spec)
        settings = Settings(dropout_p, self.scale, self.softcap, sinks, self.score_mod, self.backend, *sharding)
        both = self.attn_mask, attn_mask
        return sdpa.under_masks(query, key, value, both, self.is_causal, self.enable_gqa, return_lse, settings)

    def extra_repr(self) -> str:
        names = [name for name in inspect.signature(BlockSparseAttention).parameters if name != "mesh"]
        values = ((name, getattr(self, name)) for name in names)
        return ", ".join(
            f"{name}=Tensor({list(value.shape)})" if isinstance(value, Tensor) else f"{name}={value!r}"
            for name, value in values
            if isinstance(value, Tensor) or value not in (None, False, "auto")
        )

    def _move_own_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """The mask's tensors follow the module's device, but never its dtype, and never lose their values."""

        def follow(tensor: Tensor) -> Tensor:
            device = convert(tensor.new_empty(0)).device
            return tensor if device.type == "meta" else tensor.to(device)

        if not isinstance(self.attn_mask, nn.Parameter) and (mask := _kept(self.attn_mask)) is not None:
            self.attn_mask = follow(mask) if isinstance(mask, Tensor) else mask._moved(follow)


def _kept(attn_mask: AnyMask | None) -> Mask | Tensor | None:
    """A tensor stays one if it is added to the scores, or if only the call can say how its batch broadcasts."""
    if not isinstance(attn_mask, Tensor):
        return as_mask(attn_mask)
    if not is_bias(attn_mask):
        return attn_mask if attn_mask.dtype == torch.bool and attn_mask.dim() > 4 else as_mask(attn_mask)
    if _checks.floats("attn_mask", attn_mask).requires_grad:
        raise ValueError(
            "attn_mask requires a gradient, but this module has no parameters; keep a learned bias in your own "
            "module and pass it to `forward`, or detach it."
        )
    return attn_mask.detach()  # a frozen Parameter would else enter the state_dict
