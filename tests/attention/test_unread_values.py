"""A bad offset, length or page that cannot be read back gives NaN to its own sequence, and changes no other."""

import pytest
import torch

import torch_bsattn as bsa
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack

ENDS = torch.tensor([0, 2, 5, 6, 8])
SEQUENCE = torch.repeat_interleave(ENDS.diff())
X = torch.randn(8, 2, 8, generator=torch.Generator().manual_seed(0))
POOL = torch.randn(8, 16, 2, 8, generator=torch.Generator().manual_seed(1))
TABLE, USED = torch.arange(8).view(4, 2), torch.tensor([20, 32, 3, 30])


@pytest.fixture(params=["compiled", pytest.param("xla", marks=pytest.mark.xla)])
def unread(request):
    """Runs a function where its tensors' values are not on the host."""
    if request.param == "xla":
        return lambda function, *tensors: function(*(x.to("xla") for x in tensors)).cpu()
    return lambda function, *tensors: torch.compile(function, fullgraph=True, backend="eager")(*tensors)


def changed(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


def assert_nan_in(out, expected, *sequences):
    is_broken = torch.isin(SEQUENCE, torch.tensor(sequences, dtype=torch.long))
    assert out[is_broken].isnan().all()
    torch.testing.assert_close(out[~is_broken], expected[~is_broken])


def packed(x, of_queries, of_keys, used):
    return bsa.varlen_attn(x, x, x, of_queries, of_keys, 8, 8, seqused_k=used)


def test_offsets_and_lengths(unread):
    used = ENDS.diff()
    expected = packed(X, ENDS, ENDS, used)
    assert_nan_in(unread(packed, X, ENDS, ENDS, used), expected)
    assert_nan_in(unread(packed, X, ENDS, changed(ENDS, 4, 9), used), expected, 3)
    assert_nan_in(unread(packed, X, changed(ENDS, 4, 2**40), ENDS, used), expected, 3)
    assert_nan_in(unread(packed, X, changed(ENDS, 1, -1), ENDS, used), expected, 0, 1)
    assert_nan_in(unread(packed, X, ENDS, changed(ENDS, 3, 4), used), expected, 1, 2, 3)
    assert_nan_in(unread(packed, X, ENDS, ENDS, changed(used, 1, 4)), expected, 1)


def paged(x, pool, ends, table, used):
    window = masks.sliding_window(left=9)
    return bsa.varlen_attn(x, pool, pool, ends, None, 3, 32, seqused_k=used, block_table=table, attn_mask=window)


def test_pages(unread):
    expected = paged(X, POOL, ENDS, TABLE, USED)
    for place, page, broken in [((0, 0), -1, [0]), ((3, 1), 8, [3]), ((1, 0), -1, []), ((2, 1), -1, [])]:
        assert_nan_in(unread(paged, X, POOL, ENDS, changed(TABLE, place, page), USED), expected, *broken)
    assert_nan_in(unread(paged, X, POOL, ENDS, TABLE, changed(USED, 1, 33)), expected, 1)


def test_jagged_values_of_other_lengths_than_their_keys():
    def attend(query, value):
        return bsa.block_sparse_attention(query.transpose(1, 2), query.transpose(1, 2), value.transpose(1, 2))

    query, value = (torch.nested.nested_tensor_from_jagged(X, ends) for ends in (ENDS, changed(ENDS, 1, 3)))
    out = torch.compile(attend, fullgraph=True, backend="eager")(query, value).values().transpose(0, 1)
    assert_nan_in(out, attend(query, query).values().transpose(0, 1), 0, 1)
