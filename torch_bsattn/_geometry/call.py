"""The one form that every public attention function gives its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from jax_kernels.records import Results
from torch_bsattn._geometry.meshes import PartitionSpec
from torch_bsattn._geometry.packing import Positions
from torch_bsattn._mask.mask import Mask


class Call(NamedTuple):
    query: Annotated[Tensor, "B H Lq D"]
    key: Annotated[Tensor, "B Hkv Lkv D"]  # with `pages`, a pool of [pages, page size, Hkv, D]
    value: Annotated[Tensor, "B Hkv Lkv Dv"]
    mask: Mask | None
    enable_gqa: bool
    biases: tuple[tuple[str, Tensor], ...] = ()  # to add to the scores, each with the name of its argument
    batch_axes: tuple[int, ...] = ()  # that were merged into B; the biases broadcast to them
    positions: Positions | None = None  # what the score_mod sees
    pages: Annotated[Tensor | None, "B P"] = None


class Settings(NamedTuple):
    """As in `block_sparse_attention`."""

    dropout_p: float = 0.0
    scale: float | None = None
    softcap: float | None = None
    sinks: Annotated[Tensor | None, "H"] = None
    score_mod: Callable[..., Tensor] | None = None
    backend: str = "auto"
    mesh: Any = None
    partition_spec: PartitionSpec | None = None


Arranged = tuple[Call, Callable[[Results], tuple[Tensor, Tensor]]]  # the function gives the output and the lse
