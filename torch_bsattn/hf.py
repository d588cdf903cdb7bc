"""Block-sparse attention in Hugging Face transformers models."""

import re as _re
from collections.abc import Mapping as _Mapping
from typing import Any as _Any

from torch_bsattn import _checks, _on_import
from torch_bsattn._geometry import meshes as _meshes
from torch_bsattn._hf import saving as _saving
from torch_bsattn._hf.pattern import Patterns as _Patterns
from torch_bsattn._mask.conversions import AnyMask as _AnyMask
from torch_bsattn._mask.conversions import as_mask as _as_mask

__all__ = ["register"]

_RESERVED = _re.compile(r"^eager$|sdpa|flash|flex_attention|paged")  # transformers acts on such names itself

_on_import.when_imported("transformers.configuration_utils", _saving.extend_configs)


def register(
    mask: _AnyMask | _Mapping[int, _AnyMask | None] | None = None,
    *,
    name: str = "bsattn",
    backend: str = "auto",
    mesh: _Any = None,
    partition_spec: _meshes.PartitionSpec | None = None,
) -> None:
    """Lets models be loaded with `attn_implementation=name`. Registering a name again replaces it.

    Each layer keeps its model's scale, window, softcap, sinks, bias and dropout. Padding is never attended to, and
    packed documents, from `position_ids` or `cu_seq_lens_q`, never see each other. A model that computes
    attention outside transformers' attention interface raises as it is loaded.

    `save_pretrained` stores a model's pattern. Once torch_bsattn is imported, `from_pretrained` restores it, with
    the `backend`, `mesh` and `partition_spec` that are then registered under the default name.

    Args:
        mask: a pattern to and with the mask of every self-attention layer. Its positions count a document's
            real tokens from 0, so a text gives the same result however it is padded, packed or cached. A dict such
            as `{0: window, 3: window}` gives a pattern to each numbered layer, and the others keep their own mask.
        name: for `attn_implementation`.
        backend: as in `block_sparse_attention`.
        mesh: likewise.
        partition_spec: likewise.
    """
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}; pass a string.")
    if not _re.fullmatch(r"[\w.-]+", name) or _RESERVED.search(name) or name.startswith(_saving.PREFIX):
        raise ValueError(
            f"the name {name!r} has a meaning of its own, or transformers cannot take it; pass one of letters, "
            'digits, "_" and "-", such as "bsattn_window".'
        )
    _checks.backend(backend)
    _meshes.check_arguments(mesh, partition_spec)
    given: dict[_Any, _Any] = {None: mask}
    if isinstance(mask, _Mapping):
        given = {_checks.integer("a layer's number", layer): of_layer for layer, of_layer in mask.items()}
    patterns = _Patterns({layer: found for layer, x in given.items() if (found := _as_mask(x)) is not None})
    try:
        from torch_bsattn._hf import registry
    except ImportError as error:
        raise ImportError(
            "torch_bsattn.hf needs transformers 4.57 or newer; install torch-bsattn's hf extra."
        ) from error
    registry.add(name, patterns, {"backend": backend, "mesh": mesh, "partition_spec": partition_spec})
