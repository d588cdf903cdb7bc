"""Masks to build attention patterns from. True means attend; combine them with `&`, `|` and `~`."""

import math as _math
from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence

import torch as _torch

from jax_kernels.limits import MAX_LENGTH as _MAX_LENGTH
from torch_bsattn import _checks
from torch_bsattn._mask import operands as _operands
from torch_bsattn._mask import syntax as _syntax
from torch_bsattn._mask import topk as _topk
from torch_bsattn._mask.flex import record as _record
from torch_bsattn._mask.mask import Mask as _Mask
from torch_bsattn._mask.operands import Operand as _Operand
from torch_bsattn._mask.syntax import KV as _KV
from torch_bsattn._mask.syntax import Q as _Q
from torch_bsattn._mask.syntax import apply as _apply

__all__ = [
    "bigbird",
    "causal",
    "documents",
    "from_block_indices",
    "from_blocks",
    "from_mask_mod",
    "global_tokens",
    "key_padding",
    "neighborhood",
    "sliding_window",
    "topk_blocks",
]

_ENDLESS = 2**30  # further than any two positions lie apart, and short of overflow


def causal() -> _Mask:
    """`kv <= q`."""
    return _Mask("causal()", _apply("le", _KV, _Q))


def sliding_window(*, left: int, right: int = 0) -> _Mask:
    """`q - left <= kv <= q + right`: with `left=1023`, a query sees itself and the 1023 keys before it."""
    left, right = _checks.integer("left", left), _checks.integer("right", right)
    first, last = _apply("sub", _Q, min(left, _ENDLESS)), _apply("add", _Q, min(right, _ENDLESS)) if right else _Q
    source = _apply("and", _apply("ge", _KV, first), _apply("le", _KV, last))
    return _Mask(f"sliding_window(left={left}, right={right})", source)


def neighborhood(
    grid: int | _Sequence[int],
    window: int | _Sequence[int],
    *,
    stride: int | _Sequence[int] = 1,
    dilation: int | _Sequence[int] = 1,
    start: int = 0,
) -> _Mask:
    """NATTEN's mask on a `grid` of one to three axes, whose tokens lie in row-major order from position `start` on.

    The options are ints, or one int for each axis. On an axis of n tokens, query i sees the `window` keys from
    `clamp(min(i // stride * stride + stride // 2, n - 1) - window // 2, 0, n - window)` on, or all if there are fewer.
    With a `dilation`, that holds within each class of positions modulo it. Tokens before or after the grid, such as a
    prompt's, see all and are seen by all.
    """
    sizes = _checks.for_each_axis("grid", grid, len(grid) if isinstance(grid, (tuple, list)) else 1)
    start = _checks.integer("start", start)
    if not 1 <= len(sizes) <= 3 or start + _math.prod(sizes) > _MAX_LENGTH:
        raise ValueError(
            f"grid is {sizes}, from {start} on; pass one to three axes that end within {_MAX_LENGTH} tokens."
        )
    named = ("window", window), ("stride", stride), ("dilation", dilation)
    options = [_checks.for_each_axis(name, value, len(sizes)) for name, value in named]
    axes = []
    for size, side, step, spacing in zip(sizes, *options):  # noqa: B905 - dynamo
        spacing = min(spacing, size)  # these bounds change no pair, and keep the arithmetic within int32
        axes.append([size, min(side, size), min(step, 2 * (size // spacing + 1)), spacing])
    label = f"neighborhood({sizes}, {options[0]}, stride={options[1]}, dilation={options[2]}, start={start})"
    return _Mask(label, _syntax.neighborhood(start, axes))


def global_tokens(count_or_bool_tensor: int | _torch.Tensor) -> _Mask:
    """The query or the key is global: among the first `count` tokens, or True in a bool [L] or [B, L]."""
    if not isinstance(count_or_bool_tensor, _torch.Tensor):
        count = _checks.integer("the count of global tokens", count_or_bool_tensor)
        end = min(count, _ENDLESS)
        source = _apply("or", _apply("lt", _Q, end), _apply("lt", _KV, end)) if count else _syntax.FALSE
        return _Mask(f"global_tokens({count})", source)
    if count_or_bool_tensor.dtype != _torch.bool:
        raise TypeError(
            f"global_tokens' tensor has dtype {count_or_bool_tensor.dtype} but must be bool, a flag for each token; "
            "pass a count as an int, and positions as `torch.isin(torch.arange(length), positions)`."
        )
    flags = _operands.per_token("global_tokens' tensor", count_or_bool_tensor, "bool")
    either = _apply("or", _operands.token(flags, _Q, 0), _operands.token(flags, _KV, 0))
    return _Mask(
        "global_tokens(flags)",
        _syntax.spans(_syntax.size(0, -1), either),
        (_Operand(flags, "global_tokens' tensor", _operands.token_axes(flags, "both")),),
    )


def documents(ids: _torch.Tensor, kv_ids: _torch.Tensor | None = None) -> _Mask:
    """Tokens with equal ids attend. `ids` is an integer [L] or [B, L], in any order.

    For cross-attention, `kv_ids` gives the keys their own.
    """
    label = "documents(ids)" if kv_ids is None else "documents(ids, kv_ids)"
    return _Mask(label, *_operands.same_ids("documents'", ids, kv_ids))


def key_padding(valid: _torch.Tensor) -> _Mask:
    """Only keys that are True in `valid`, a bool [B, Lkv] or [Lkv]."""
    valid = _operands.per_token("key_padding's valid", valid, "bool")
    operand = _Operand(valid, "key_padding's valid", _operands.token_axes(valid, "kv"))
    return _Mask("key_padding(valid)", _operands.token(valid, _KV, 0), (operand,))


def from_blocks(layout: _torch.Tensor, block_size: int | tuple[int, int]) -> _Mask:
    """Whole blocks attend where `layout`, a bool [..., q_blocks, kv_blocks], is True.

    The leading axes broadcast to [B, H]. `block_size` is any size, or (queries, keys). The last block of a
    side may be short.
    """
    shapes = "[q_blocks, kv_blocks], after [heads] or [batch, heads] if they differ"
    layout = _checks.tensor("layout", layout, "bool", (2, 3, 4), shapes)
    sizes = _checks.block_sizes(block_size)
    axes = ("batch", "heads", "q", "kv")[4 - layout.dim() :]
    operand = _Operand(layout, "from_blocks' layout", axes, "copy", sizes)
    return _Mask(f"from_blocks(layout, {block_size})", _syntax.by_blocks(0, layout.dim(), sizes), (operand,))


def from_block_indices(indices: _torch.Tensor, block_size: int | tuple[int, int]) -> _Mask:
    """Each query block attends to the key blocks listed in `indices`, an integer [..., q_blocks, k].

    The leading axes broadcast to [B, H], and the heads' may also count key heads. The order is free, a repeat counts
    once, and -1, like any number that is no block's, is unused. With `block_size=(1, n)` each token has its own list.
    """
    shapes = "[q_blocks, k], after [heads] or [batch, heads] if they differ"
    indices = _checks.tensor("indices", indices, "integer", (2, 3, 4), shapes)
    source, operand = _operands.listed_blocks(indices, "from_block_indices' indices", _checks.block_sizes(block_size))
    return _Mask(f"from_block_indices(indices, {block_size})", source, (operand,))


def topk_blocks(
    query: _torch.Tensor,
    key: _torch.Tensor,
    k: int,
    *,
    block_size: int | tuple[int, int],
    causal: bool = True,
    pool: str = "mean",
    per_group: bool = False,
) -> _Mask:
    """Each query block keeps its own key block and the `k` best others. With `block_size=(1, n)`, each token does.

    A key block's score is the mean, or with `pool="max"` the largest, of its keys' products with the query block's
    mean query. With `causal`, the query block's first query stands for it instead, and only earlier blocks compete;
    and-ed with `causal()`, no output then depends on a later token. Each example and query head has its own choice,
    or with `per_group`, the heads of a key head add up their scores and share one. The choice has no gradient.

    It is made when the mask is used, and follows all that is and-ed with it: only the keys that a query may see count,
    and a shift says where the queries lie.
    """
    k, sizes = _checks.integer("k", k), _checks.block_sizes(block_size)
    causal, per_group = _checks.flag("causal", causal), _checks.flag("per_group", per_group)
    bounded = min(sizes[0], _ENDLESS), min(sizes[1], _ENDLESS)
    source, operands = _topk.unrouted(query, key, min(k, _ENDLESS), bounded, causal, pool, per_group)
    options = (', pool="max"' if pool == "max" else "") + (", per_group=True" if per_group else "")
    return _Mask(f"topk_blocks(query, key, {k}, block_size={block_size}, causal={causal}{options})", source, operands)


def from_mask_mod(fn: _Callable[..., _torch.Tensor]) -> _Mask:
    """FlexAttention's `mask_mod`: `fn(b, h, q_idx, kv_idx)` gives a bool from four scalar tensors.

    `fn` is called once, here. The mask keeps the tensors that it captures and reads them at each forward.
    For other tensors of the same shapes, call `from_mask_mod` again: nothing recompiles.
    """
    source, operands = _record.mask_mod(fn)
    name = "fn" if _torch.compiler.is_compiling() else getattr(fn, "__name__", type(fn).__name__)
    return _Mask(f"from_mask_mod({name})", source, operands)


def bigbird(*, block_size: int, window_blocks: int, global_blocks: int, random_blocks: int, seed: int = 0) -> _Mask:
    """BigBird's pattern of blocks, for any length.

    Each query block sees the `window_blocks` centred on it (3 is itself and both neighbours), the first
    `global_blocks`, which also see everything, and `random_blocks` others. These depend only on `seed` and
    the lengths, in every version of this library.
    """
    block_size = _checks.integer("block_size", block_size, 1)
    window = _checks.integer("window_blocks", window_blocks)
    leading = _checks.integer("global_blocks", global_blocks)
    random = _checks.integer("random_blocks", random_blocks)
    seed = _checks.integer("seed", seed, None)
    counts = [min(count, _ENDLESS) for count in (block_size, window, leading, random)]
    return _Mask(
        f"bigbird(block_size={block_size}, window_blocks={window}, global_blocks={leading}, "
        f"random_blocks={random}, seed={seed})",
        _syntax.by_blocks(_syntax.bigbird(*counts, seed), 2, (block_size, block_size)),
    )
