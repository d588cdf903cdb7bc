"""Packed queries against a paged cache, which the kernels read in place.

A tile of queries from many sequences would meet the keys of them all. So the queries are cut into *runs* of one size,
each from a single sequence, and each run is an example of the call, with its sequence's row of the table.
"""

from __future__ import annotations

import torch
from torch import Tensor

from jax_kernels.arrays import ceil_div
from jax_kernels.plan.faulty import QUIET
from jax_kernels.records import Results
from torch_bsattn import _checks
from torch_bsattn._geometry.call import Arranged, Call
from torch_bsattn._geometry.packing import Positions, packing
from torch_bsattn._geometry.sequences import Sequences
from torch_bsattn._mask import syntax
from torch_bsattn._mask.conversions import intersect
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand

TILE_BITS = 7
_MOST_ELEMENTS = 1 << 17  # of a run's queries in all heads, which a TPU keeps in VMEM
_FEWEST_FIXED_KEYS = 1024  # a backend sums the keys of a narrower table in another way


def arrange(
    query: Tensor, key: Tensor, value: Tensor, given: Sequences, mask: Mask | None, enable_gqa: bool,
    sinks: Tensor | None, fixed_bits: int | None = None,
) -> Arranged:  # fmt: skip
    """With `fixed_bits`, a run has 2 to that power of queries, and its sums do not depend on the other sequences."""
    assert given.pages is not None
    tokens, count, table = query.shape[0], given.q_starts.shape[0], given.pages
    bits = 0  # the runs are no longer than the mean sequence, so their padding is less than the queries
    while (
        bits < (fixed_bits or TILE_BITS) and query.shape[1] * max(query.shape[2], 128) * (2 << bits) <= _MOST_ELEMENTS
    ):
        if fixed_bits is None and count * (2 << bits) > tokens:
            break
        bits += 1
    if fixed_bits is not None and (missing := ceil_div(_FEWEST_FIXED_KEYS, key.shape[1]) - table.shape[1]) > 0:
        table = torch.nn.functional.pad(table, (0, missing))
    size = 1 << bits
    run_counts = torch.bitwise_right_shift(given.q_lengths.long() + (size - 1), bits).int()  # torch_xla's `//` rounds
    first_runs = run_counts.cumsum(0, dtype=torch.int32).int() - run_counts
    runs = packing(first_runs, run_counts, (tokens + count * (size - 1)) // size)
    sequence, first = runs.sequence, runs.position * size
    left = given.q_lengths[sequence] - first  # of the sequence's queries, from the run's first on
    rows = (given.q_starts[sequence] + first)[:, None] + torch.arange(size, dtype=torch.int32, device=query.device)

    offsets = given.kv_lengths[sequence] - left, left.new_zeros(1)
    positions = Positions(
        (sequence[:, None], sequence[:, None]), *offsets, given.surplus()[sequence][:, None], count, given.max_k
    )
    pages, present = table[sequence], _below(left, given.kv_lengths[sequence])
    starts = torch.arange(table.shape[1], dtype=torch.int32, device=table.device) * key.shape[1]
    is_missing = (table < 0) & (starts < given.kv_lengths[:, None])
    may_miss = not _checks.is_readable(is_missing) or bool(is_missing.any())
    if may_miss:
        present &= _in_the_cache(is_missing[sequence], key.shape[1])

    def restore(results: Results) -> tuple[Tensor, Tensor]:
        queries, is_broken = packing(given.q_starts, given.q_lengths, tokens), given.is_broken
        slot = (first_runs[queries.sequence] * size + queries.position).clamp(0, max(rows.numel() - 1, 0))
        out, lse = results.out.transpose(1, 2).flatten(0, 1)[slot], results.lse.transpose(0, 1).flatten(1)[:, slot]
        no_keys = -torch.inf if sinks is None else sinks.float()[:, None]
        out, lse = torch.where(queries.is_used[:, None, None], out, 0), torch.where(queries.is_used, lse, no_keys)
        if may_miss:
            misses = (results.row_sum == QUIET).flatten(1).any(1) & runs.is_used
            lacks_a_page = torch.zeros_like(first_runs).index_add(0, sequence.long(), misses.int()) > 0
            if _checks.is_readable(lacks_a_page) and lacks_a_page.any():
                raise ValueError(
                    f"sequence {int(lacks_a_page.nonzero()[0])} attends to a key whose page in block_table is -1; free "
                    "only the pages that the mask hides from all of a sequence's queries."
                )
            is_broken = lacks_a_page if is_broken is None else is_broken | lacks_a_page
        return queries.spoilt(is_broken, out, lse)

    in_runs = query[rows.clamp(0, max(tokens - 1, 0))].transpose(1, 2)
    mask = intersect(present, positions.mask(mask, given.own_rows(mask, sequence[:, None])))
    return Call(in_runs, key, value, mask, enable_gqa, positions=positions, pages=pages.clamp(min=0)), restore


def _in_the_cache(is_missing: Tensor, page_size: int) -> Mask:
    """All pairs, but undefined for a key whose page is missing. That is harmless if no query attends to it."""
    of_key = syntax.take(0, syntax.B, syntax.apply("floordiv", syntax.KV, _checks.integer("the page size", page_size)))
    operands = (
        Operand(is_missing, "block_table", ("batch", "any")),
        Operand(is_missing.any(1), "block_table", ("batch",)),
    )
    return Mask("pages", syntax.checked(syntax.TRUE, of_key, syntax.take(1, syntax.B), None), operands)


def _below(queries: Tensor, keys: Tensor) -> Mask:
    """Each example has so many of both."""
    ends = [
        syntax.apply("lt", side, syntax.take(number, syntax.B)) for number, side in enumerate((syntax.Q, syntax.KV))
    ]
    operands = tuple([Operand(x, "lengths", ("batch",), "positions") for x in (queries, keys)])
    return Mask("lengths", syntax.apply("and", *ends), operands)
