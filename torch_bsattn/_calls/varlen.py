"""`torch.nn.attention.varlen`'s call, translated to ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypedDict, Unpack, overload

import torch
from torch import Tensor

from jax_kernels.limits import MAX_LENGTH
from torch_bsattn import _checks, _compat, masks
from torch_bsattn._geometry import packed, paged, sequences
from torch_bsattn._geometry.call import Arranged, Settings
from torch_bsattn._geometry.sequences import Sequences
from torch_bsattn._mask import syntax
from torch_bsattn._mask.conversions import AnyMask, as_mask, intersect
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Sizes
from torch_bsattn._operator import entry

_Size = int | Tensor
_FIXED_RUN_BITS = 4  # short runs, since most of a paged call's sequences have one query


class _Request(Protocol):
    @property
    def lse(self) -> bool: ...


class _Keywords(TypedDict, total=False):
    scale: float | None
    window_size: tuple[int, int]
    enable_gqa: bool
    seqused_k: Tensor | None
    block_table: Tensor | None
    num_splits: int | None
    attn_mask: AnyMask | None
    softcap: float | None
    sinks: Tensor | None
    score_mod: Callable[..., Tensor] | None
    dropout_p: float
    backend: str


@overload
def varlen_attn(
    query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None, max_q: _Size, max_k: _Size,
    *, return_aux: None = ..., **keywords: Unpack[_Keywords]
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attn(
    query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None, max_q: _Size, max_k: _Size,
    *, return_aux: _Request, **keywords: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: _Size,
    max_k: _Size,
    *,
    return_aux: _Request | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    attn_mask: AnyMask | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    dropout_p: float = 0.0,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.attention.varlen.varlen_attn`: attention within each of N sequences that lie end to end.

    A window, a mask and a `score_mod` see the sequence's number as `b`, and positions within the sequence, with its
    last query at its last key. The values of the lengths and of the table never cause a recompile.

    Args:
        query: [Tq, H, D], in float32, bfloat16 or float16.
        key: [Tk, Hkv, D], or with `block_table`, [pages, page size, Hkv, D].
        value: as `key`; its width may differ.
        cu_seq_q: integers [N + 1], where each sequence's queries start, and where the last one's end.
        cu_seq_k: the same for the keys. With `block_table` it is not read, and may be None.
        max_q: at least the number of queries in any sequence: an int, or a tensor with no axes.
        max_k: at least the number of keys that any sequence uses.
        return_aux: torch's `AuxRequest`. With `lse=True` each query's log-sum-exp is returned too.
        scale: of the scores; `D ** -0.5` by default.
        window_size: how many keys a query sees to its (left, right), where -1 is all. `(-1, 0)` is causal.
        enable_gqa: let Hkv be a divisor of H.
        seqused_k: integers [N]; only so many of each sequence's keys count, and the others may hold anything.
        block_table: integers [N, pages of a sequence], the pages that hold its keys. It needs `seqused_k`, and the call
            then has no gradient.
        num_splits: with 1, the bits of a sequence's output do not depend on the other sequences. Others are ignored.
        attn_mask: a `Mask`, a `BlockMask` or a bool tensor. Its tensors have N examples or 1, and cover `max_k`.
            They may instead have `max_q` rows, one for each new token.
        softcap: as in `block_sparse_attention`.
        sinks: likewise.
        score_mod: likewise.
        dropout_p: likewise.
        backend: likewise.

    Returns:
        The output [Tq, H, Dv], or (output, lse), where lse is float32 [H, Tq]. A query with no key gives 0.
    """
    wants_lse = _wants_lse(return_aux)
    is_fixed = num_splits is not None and _checks.integer("num_splits", num_splits) == 1
    _check_ranks(query, key, value, is_paged=block_table is not None)
    given = sequences.checked(query, key, cu_seq_q, cu_seq_k, max_q, max_k, seqused_k, block_table)
    mask = intersect(as_mask(attn_mask), _window(window_size))
    mask = None if mask is None else _routed(mask, given, query)
    settings = Settings(dropout_p, scale, softcap, sinks, score_mod, backend)
    if block_table is not None:
        bits = _FIXED_RUN_BITS if is_fixed else None
        out, lse = _results(paged.arrange(query, key, value, given, mask, enable_gqa, sinks, bits), settings)
    elif is_fixed and key.shape[0] and not dropout_p:
        out, lse = _in_a_fixed_order(query, key, value, given, mask, enable_gqa, settings)
    else:
        out, lse = _results(packed.arrange(query, key, value, given, mask, enable_gqa), settings)
    return (out, lse) if wants_lse else out


def _results(arranged: Arranged, settings: Settings) -> tuple[Tensor, Tensor]:
    call, restore = arranged
    return restore(entry.attend(call, settings))


def _in_a_fixed_order(
    query: Tensor, key: Tensor, value: Tensor, given: Sequences, mask: Mask | None, enable_gqa: bool, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Each sequence is summed from its own first key on, as in a paged cache. The gradients are the packed call's."""
    with torch.no_grad():
        pages = packed.as_pages(key, value, given)
        out, lse = _results(paged.arrange(query, *pages, mask, enable_gqa, settings.sinks, paged.TILE_BITS), settings)
    may_learn = _checks.needs_gradient(query, key, value, settings.sinks) or _compat.is_exporting()
    if not may_learn and not (settings.score_mod is not None and torch.is_grad_enabled()):
        return out, lse
    carriers = _results(packed.arrange(query, key, value, given, mask, enable_gqa), settings)
    zeros = [torch.where(x.isinf(), 0, x - x.detach()) for x in carriers]
    return out + zeros[0], lse + zeros[1]


def _routed(mask: Mask, given: Sequences, query: Tensor) -> Mask:
    """A router's tensors have a row for each sequence, and it chooses among the keys that the sequence has."""
    routers = syntax.routers(mask._source)
    if not routers:
        return mask
    q_len, kv_len = (mask._operands[routers[0][0] + step].tensor.shape[2] for step in (0, 1))
    mask &= masks.key_padding(torch.arange(kv_len, device=query.device) < given.kv_lengths[:, None])
    return mask._routed(Sizes(given.q_starts.shape[0], query.shape[1], q_len, kv_len), query.device)


def _wants_lse(return_aux: Any) -> bool:
    if return_aux is None:
        return False
    if not hasattr(return_aux, "lse") or getattr(return_aux, "max_scores", False):
        raise TypeError(f"return_aux is {return_aux!r}; pass None or torch's AuxRequest(lse=True).")
    return _checks.flag("return_aux.lse", return_aux.lse)


def _window(window_size: Any) -> Mask | None:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; pass (left, right), where -1 is no limit.")
    left, right = _checks.integer("window_size", window_size[0], -1), _checks.integer("window_size", window_size[1], -1)
    if left == -1 and right <= 0:
        return masks.causal() if right == 0 else None
    return masks.sliding_window(left=2 * MAX_LENGTH if left < 0 else left, right=2 * MAX_LENGTH if right < 0 else right)


def _check_ranks(query: Tensor, key: Tensor, value: Tensor, is_paged: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        has_pages = is_paged and name != "query"
        if _checks.dense_tensor(name, tensor).dim() != (4 if has_pages else 3):
            form = "with block_table, pass [pages, page size," if has_pages else "pass [tokens,"
            raise ValueError(f"{name} has shape {list(tensor.shape)}; {form} heads, width].")
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(
            f"key has shape {list(key.shape)} and value {list(value.shape)}; pass the same in both, but for the width."
        )
