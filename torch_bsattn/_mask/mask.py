"""The Mask: an expression in the text of `syntax`, and the tensors that it names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from jax_kernels.limits import MAX_DEPTH, MAX_LENGTH, MAX_POSITION, MAX_SHIFT
from jax_kernels.plan import faulty, inspection
from torch_bsattn import _checks, _transports
from torch_bsattn._mask import drawing, syntax, topk
from torch_bsattn._mask.flex import lowering
from torch_bsattn._mask.operands import Operand, Sizes, of_any_length, prepare, same_ids, token_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Mask:
    """Says which queries attend to which keys. Build one with `torch_bsattn.masks`; combine with `&`, `|`, `~`.

    Its structure never changes. Its tensors are read at each forward, and the backward uses those values.
    """

    __module__ = "torch_bsattn"  # so that a pickle names it as users do

    # Plain strings and tuples, so that torch.compile can trace a mask's construction and a worker process
    # can build and pickle one without starting JAX.
    def __init__(
        self,
        label: str,
        source: str,
        operands: tuple[Operand, ...] = (),
        depth: int = 0,
        shifts: tuple[int, int] = (0, 0),  # how far back and ahead its int shifts may move a query
    ) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(
                f"this mask nests more than {MAX_DEPTH} operators; say the same with one `masks.from_blocks`, "
                "`masks.documents` or `masks.from_mask_mod`, or combine the parts in halves."
            )
        if max(shifts) > MAX_POSITION + 1 - MAX_LENGTH:
            raise ValueError(
                f"this mask's nested shifts add up to {max(shifts)} in one direction, and positions are int32; "
                f"keep their sum within {MAX_POSITION + 1 - MAX_LENGTH}."
            )
        self._depth = depth
        self._shifts = shifts
        self._label = label
        self._source = source
        self._operands = operands

    def __and__(self, other: Mask) -> Mask:
        return self._combine("and", "&", other)

    def __or__(self, other: Mask) -> Mask:
        return self._combine("or", "|", other)

    # Python would fall back on these by itself, but torch.compile of torch 2.9 does not.
    __iand__, __ior__ = __and__, __or__

    def __invert__(self) -> Mask:
        return Mask(f"~{self._label}", syntax.apply("not", self._source), self._operands, self._depth + 1, self._shifts)

    def __bool__(self) -> bool:
        raise TypeError("a Mask has no truth value; combine masks with &, | and ~, not `and`, `or` and `not`.")

    def __repr__(self) -> str:
        return f"Mask({self._label})"

    def __reduce__(self) -> tuple[Any, ...]:
        """What is stored names no private class."""
        state = self._label, self._source, [tuple(operand) for operand in self._operands], self._depth, self._shifts
        return Mask, ("", ""), {"format": 3, "state": state}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] > 3:  # format 3 has the same state as 2, and more kinds of node
            raise ValueError(f"this mask was stored in format {stored['format']}, by a newer torch-bsattn; upgrade it.")
        label, source, operands, depth, shifts = stored["state"]
        Mask.__init__(self, label, source, tuple(Operand(*operand) for operand in operands), depth, shifts)

    def shift(self, q_offset: int | Tensor) -> Mask:
        """The mask as seen at `(q + q_offset, kv)`, for queries that start at `q_offset`, as in decoding.

        The offset is an int, or an integer tensor of shape [] or [B]; a new one never recompiles. The mask's
        query-side tensors then span absolute positions. A query before position 0 attends to nothing.
        """
        shifts = self._shifts
        if isinstance(q_offset, Tensor):
            offsets = _checks.tensor("q_offset", q_offset, "integer", (0, 1), "[] or [batch]")
        else:
            if not _checks.is_integer(q_offset):
                raise TypeError(f"q_offset is a {type(q_offset).__name__}; pass an int or an integer tensor.")
            if not -MAX_SHIFT <= q_offset <= MAX_SHIFT:
                raise ValueError(f"q_offset is {q_offset}; pass one between -{MAX_SHIFT} and {MAX_SHIFT}.")
            shifts = (max(0, shifts[0] - q_offset), max(0, shifts[1] + q_offset))
            # Not 0-d: torch_xla would turn a scalar 0 or 1 into a constant of the graph.
            offsets = torch.full((1,), q_offset, dtype=torch.int32, device="cpu")
        axes = ("batch",) * offsets.dim()
        operands = tuple([operand.changed(operand.tensor, shifted=True) for operand in self._operands])
        shown = "offset" if isinstance(q_offset, Tensor) or torch.compiler.is_compiling() else q_offset
        return Mask(
            f"({self._label}).shift({shown})" if self._label[0] == "~" else f"{self._label}.shift({shown})",
            syntax.shifted(len(operands), self._source),
            (*operands, Operand(offsets, "q_offset", axes, "offsets")),
            self._depth + 1,
            shifts,
        )

    def per_document(self, ids: Tensor) -> Mask:
        """The mask within each document, as if that document were alone. Documents do not see each other.

        `ids` is as in `masks.documents`. The mask sees a token's place in its own document as its position, so every
        document has its own global tokens, and the mask's tensors need only cover the longest one.
        """
        if syntax.depends_on_length(self._source):
            raise ValueError("bigbird depends on the length, and documents have many; pass `masks.from_blocks`.")
        apart = Mask("", *same_ids("per_document's", ids, None))
        places, starts = (Operand(ids, "per_document's ids", token_axes(ids, "both"), x) for x in ("places", "starts"))
        both = apart & self._at([places], [starts, starts] if syntax.counts_key_blocks(self._source) else [])
        label = f"({self._label})" if self._label[0] == "~" else self._label
        return Mask(f"{label}.per_document(ids)", both._source, both._operands, both._depth, self._shifts)

    def to_dense(self, batch: int, heads: int, q_len: int, kv_len: int) -> Tensor:
        """The mask as a bool tensor [batch, heads, q_len, kv_len], on its tensors' device."""
        sizes = _sizes(batch, heads, q_len, kv_len)
        if 0 in sizes:
            return torch.zeros(sizes, dtype=torch.bool, device=self._device())
        return self._inspect(inspection.dense, sizes)[0].expand(sizes).contiguous()

    def density(self, batch: int, heads: int, q_len: int, kv_len: int) -> float:
        """The exact share of pairs that attend, counted without a dense mask."""
        sizes = _sizes(batch, heads, q_len, kv_len)
        if 0 in sizes:
            return 0.0
        counts = self._inspect(inspection.pair_counts, sizes)[0].cpu()
        return int(counts.sum(dtype=torch.int64)) / (counts.shape[0] * counts.shape[1] * q_len * kv_len)

    def plot(
        self,
        batch: int,
        heads: int,
        q_len: int,
        kv_len: int,
        *,
        example: int = 0,
        head: int = 0,
        tile: int = 128,
        ax: Axes | None = None,
    ) -> Axes:
        """Draws one head's pairs over its empty, partial and full tiles, and returns matplotlib's Axes.

        `tile` is the side of the tiles shown; the kernels choose their own. A long mask is drawn at screen
        resolution, with no dense mask: a pixel is partial unless all its tiles are empty, or all full.
        """
        sizes = _sizes(batch, heads, q_len, kv_len)
        picture = functools.partial(self._inspect, inspection.picture, sizes)
        return drawing.plot(self._label, picture, sizes, example, head, tile, ax)

    def _combine(self, op: str, symbol: str, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            raise TypeError(
                f"cannot combine a Mask with a {type(other).__name__}; build both sides with torch_bsattn.masks."
            )
        return Mask(
            f"({self._label} {symbol} {other._label})",
            syntax.apply(op, self._source, syntax.numbered_from(len(self._operands), other._source)),
            self._operands + other._operands,
            max(self._depth, other._depth) + 1,
            (max(self._shifts[0], other._shifts[0]), max(self._shifts[1], other._shifts[1])),
        )

    def _at(self, positions: Sequence[Operand], starts: Sequence[Operand] = (), layout: str = "scattered") -> Mask:
        """Read at these positions: the queries' and the keys', or one for both. `starts` are of their documents."""
        given = (*positions, *starts)
        source = syntax.numbered_from(len(given), self._source)
        source = syntax.in_documents(source, len(positions), layout) if starts else source
        source = syntax.moved(source, (syntax.KV, len(positions) - 1, False), (syntax.Q, 0, False))
        return Mask(self._label, source, (*given, *[of_any_length(x) for x in self._operands]), self._depth + 1)

    def _device(self) -> torch.device:
        devices = (operand.tensor.device for operand in self._operands)
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def _routed(self, sizes: Sizes, device: torch.device) -> Mask:
        """With the choices of `topk_blocks` made."""
        return Mask(self._label, *topk.routed(self._source, self._operands, sizes, device), self._depth, self._shifts)

    def _lowered(self, sizes: Sizes, device: torch.device) -> tuple[str, Sequence[Tensor]]:
        """The source and operands as `jax_kernels` reads them."""
        mask = self._routed(sizes, device)
        sources, operands = lowering.lower([mask._source], prepare(mask._operands, sizes, device), sizes, device)
        return sources[0], operands

    def _inspect(self, fn: Callable[..., Any], sizes: Sizes, *details: int) -> tuple[Tensor, ...]:
        source, operands = self._lowered(sizes, self._device())
        operands = operands or [torch.zeros(1, device="cpu")]  # a transport takes its device from the tensors
        if syntax.has_checks(source):  # a bool cannot be NaN, so these are read back
            (is_faulty,) = _transports.call(inspection.faulty_queries, inspection.Question(source, *sizes), operands)
            if len(queries := is_faulty.cpu().nonzero()):
                raise faulty.error(syntax.messages(source), int(queries[0]))
        return _transports.call(fn, inspection.Question(source, *sizes, details), operands)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Mask:
        operands = tuple(operand.changed(move(operand.tensor), operand.shifted) for operand in self._operands)
        return Mask(self._label, self._source, operands, self._depth, self._shifts)


def _sizes(*values: int) -> Sizes:
    sizes = Sizes(*(_checks.integer(name, value) for name, value in zip(Sizes._fields, values, strict=True)))
    check_lengths(sizes)
    return sizes


def check_lengths(sizes: Sizes) -> None:
    if sizes.q_len > MAX_LENGTH or sizes.kv_len > MAX_LENGTH:
        raise ValueError(
            f"{sizes.q_len} queries on {sizes.kv_len} keys is past the limit of {MAX_LENGTH} tokens a side; "
            "split the sequence, and merge the parts by their `return_lse`."
        )
