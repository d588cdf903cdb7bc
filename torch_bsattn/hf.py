"""Block-sparse attention in Hugging Face transformers models."""

import re as _re
from typing import Any as _Any

from torch_bsattn import _checks
from torch_bsattn._attention import placements as _placements
from torch_bsattn._mask.conversions import AnyMask as _AnyMask
from torch_bsattn._mask.conversions import as_mask as _as_mask

__all__ = ["register"]

_RESERVED = _re.compile(r"^eager$|sdpa|flash|flex_attention|paged")  # transformers acts on such names itself


def register(
    mask: _AnyMask | None = None,
    *,
    name: str = "bsattn",
    backend: str = "auto",
    mesh: _Any = None,
    partition_spec: _placements.PartitionSpec | None = None,
) -> None:
    """Lets models be loaded with `attn_implementation=name`. Registering a name again replaces it.

    Each layer keeps its model's scale, window, softcap, sinks, bias and dropout. Padding is never attended to, and
    packed documents, from `position_ids` or `cu_seq_lens_q`, never see each other. A model that computes
    attention outside transformers' attention interface raises as it is loaded.

    Args:
        mask: a pattern to and with the mask of every self-attention layer. Its positions count a document's
            real tokens from 0, so a text gives the same result however it is padded, packed or cached.
        name: for `attn_implementation`.
        backend: as in `block_sparse_attention`.
        mesh: likewise.
        partition_spec: likewise.
    """
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; pass a string.")
    if not _re.fullmatch(r"[\w.-]+", name) or _RESERVED.search(name):
        raise ValueError(
            f"transformers gives the name {name!r} a meaning of its own, or cannot take it; pass one of letters, "
            'digits, "_" and "-", such as "bsattn_window".'
        )
    _checks.backend(backend)
    _placements.check_arguments(mesh, partition_spec)
    pattern = _as_mask(mask)
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            "torch_bsattn.hf needs transformers 4.57 or newer; install torch-bsattn's hf extra."
        ) from error
    from torch_bsattn._hf import attention, building_blocks, continuous, own_attention
    from torch_bsattn._hf.pattern import Pattern

    building_blocks.check_meanings()
    options: dict[str, _Any] = {"backend": backend, "mesh": mesh, "partition_spec": partition_spec}
    implementation = attention.Implementation(None if pattern is None else Pattern(pattern), options)
    AttentionInterface.register(name, implementation.attend)
    AttentionMaskInterface.register(name, implementation.model_mask)
    own_attention.refuse_under(name)
    continuous.admit(name)
