"""A read past a table's end raises, or gives NaN where nothing can be read back, unless its pair is hidden anyway."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import torch_bsattn as bsa
from tests.support.reference import check, inputs, positions
from torch_bsattn import masks

pytestmark = pytest.mark.newest_stack

TABLE = torch.arange(100) % 3 > 0
BIAS = torch.linspace(-1, 1, 100)
GROUPS = torch.arange(128)
TENSORS = inputs(1, 2, 128, width=16)
Q, KV = positions(128)
OUT_OF_RANGE = "indexes an axis of size 100 out of range"

READS = {  # (the read, whether it is in range)
    "at kv": (lambda table, q, kv: table[kv], KV < 100),
    "at kv + 8": (lambda table, q, kv: table[kv + 8], KV < 92),
    "by distance": (lambda table, q, kv: table[(q - kv).abs()], (Q - KV).abs() < 100),
    "from the end": (lambda table, q, kv: table[-1 - q], Q < 100),
    "through a table": (lambda table, q, kv: table[GROUPS[q]], Q < 100),
    "in a step for torch": (lambda table, q, kv: table[(kv.float().sinc() * 0).long() + kv].flip(()), KV < 100),
}


def as_mask(read):
    return masks.from_mask_mod(lambda b, h, q, kv: read(TABLE, q, kv))


def as_score(read):
    return lambda score, b, h, q, kv: score + read(BIAS, q, kv)


@pytest.mark.parametrize("name", READS)
def test_it_raises(name):
    read, _ = READS[name]
    with pytest.raises(ValueError, match=f"the mask_mod {OUT_OF_RANGE}"):
        bsa.block_sparse_attention(*TENSORS, as_mask(read))
    with pytest.raises(ValueError, match=f"the score_mod {OUT_OF_RANGE}"):
        bsa.block_sparse_attention(*TENSORS, score_mod=as_score(read))
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        as_mask(read).to_dense(1, 1, 128, 128)


def padded(table):
    return torch.cat([table, table.new_zeros(50)])


@pytest.mark.parametrize("name", ["at kv + 8", "by distance", "through a table"])
def test_it_is_harmless_where_another_mask_hides_the_pair(name):
    read, is_inside = READS[name]
    is_inside = is_inside.expand(128, 128)
    module = bsa.BlockSparseAttention(as_mask(read), score_mod=as_score(read))
    expected = torch.where(is_inside & read(padded(TABLE), Q, KV), read(padded(BIAS), Q, KV), -torch.inf)
    torch.testing.assert_close(
        module(*TENSORS, is_inside), torch.nn.functional.scaled_dot_product_attention(*TENSORS, expected)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda table, q, kv: (kv < 100) & table[kv],
        lambda table, q, kv: ~table[kv] | (kv >= GROUPS[100]),
        lambda table, q, kv: torch.where(q - kv < 100, table[(q - kv).clamp(min=0)], True),
        lambda table, q, kv: (table[kv + torch.arange(3)] & (kv + torch.arange(3) < 100)).any(),
    ],
)
def test_or_where_the_function_itself_does(function):
    expected = create_mask(lambda b, h, q, kv: function(padded(TABLE), q, kv), 1, 1, 128, 128, "cpu")[0, 0]
    assert torch.equal(as_mask(function).to_dense(1, 1, 128, 128)[0, 0], expected)


def test_two_such_reads_do_not_hide_each_other():
    never = torch.zeros(100, dtype=torch.bool)
    mask = masks.from_mask_mod(lambda b, h, q, kv: never[kv] & never[GROUPS[kv]])
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        (mask & mask).density(1, 1, 128, 128)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (masks.from_mask_mod(lambda b, h, q, kv: TABLE[q]), f"at query 4, the mask_mod {OUT_OF_RANGE}"),
        (masks.documents(GROUPS[:100] // 50, GROUPS // 50), "at query 4, the mask's tensors end before"),
        (masks.from_blocks(torch.ones(5, 7, dtype=torch.bool), 20), "at query 4, the mask's tensors end before"),
    ],
)
def test_under_a_shift(mask, message):
    query, key, value = TENSORS
    bsa.block_sparse_attention(query[:, :, :32], key, value, mask.shift(68))
    with pytest.raises(ValueError, match=message):
        bsa.block_sparse_attention(query[:, :, :32], key, value, mask.shift(96))


def test_a_shift_past_the_limit_raises_where_it_matters():
    far, periodic = torch.tensor(2**40), masks.from_mask_mod(lambda b, h, q, kv: q % 3 == kv % 3)
    assert masks.causal().shift(far).to_dense(1, 1, 8, 8).all()
    with pytest.raises(ValueError, match="shifted by more than 268435456"):
        periodic.shift(far).to_dense(1, 1, 8, 8)


def test_in_packed_sequences():
    query, key, value = (x[0].transpose(0, 1) for x in TENSORS)

    def attend(*offsets, **options):
        return bsa.varlen_attn(query, key, value, torch.tensor(offsets), torch.tensor(offsets), 128, 128, **options)

    assert attend(0, 28, 128, attn_mask=as_mask(READS["at kv"][0])).isfinite().all()
    with pytest.raises(ValueError, match=f"at query 27, the mask_mod {OUT_OF_RANGE}"):
        attend(0, 27, 128, attn_mask=as_mask(READS["at kv"][0]))
    with pytest.raises(ValueError, match=f"at query 127, the score_mod {OUT_OF_RANGE}"):
        attend(0, 27, 128, score_mod=as_score(READS["from the end"][0]))
    jagged = torch.nested.nested_tensor_from_jagged(query, torch.tensor([0, 27, 128])).transpose(1, 2)
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        bsa.block_sparse_attention(jagged, jagged, jagged, as_mask(READS["at kv"][0]))


def test_with_a_changing_length_and_compiled():
    def attend(x):
        return bsa.block_sparse_attention(x, x, x, as_mask(READS["at kv + 8"][0]))

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    for length in (80, 92):
        assert compiled(torch.randn(1, 2, length, 16)).isfinite().all()
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        compiled(torch.randn(1, 2, 93, 16))


def test_an_index_of_the_score_gives_nan():
    query, key, value = (x.clone() for x in TENSORS)
    query[0, 1, 5] *= 100
    steps = torch.arange(30.0)
    out = bsa.block_sparse_attention(query, key, value, score_mod=lambda s, *_: s + steps[s.abs().long()])
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 1, 5]]


@pytest.mark.xla
@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
def test_on_a_device_the_rows_are_nan(backend):
    groups = GROUPS.remainder(100).index_fill(0, torch.tensor([7, 90]), 100).to("xla")
    mask = masks.from_mask_mod(lambda b, h, q, kv: TABLE[groups[q]] | (q > 50))
    out, lse = bsa.block_sparse_attention(*(x.to("xla") for x in TENSORS), mask, return_lse=True, backend=backend)
    assert out.isnan().all(-1).cpu().nonzero().tolist() == [[0, 0, 7], [0, 1, 7]]
    assert out.isnan().sum() == lse.isnan().sum() * 16 == 32


def test_a_table_that_covers_the_call_is_not_checked(monkeypatch):
    monkeypatch.delattr("jax_kernels.plan.faulty.queries")
    window = masks.sliding_window(left=99)
    options = {"score_mod": as_score(READS["by distance"][0]), "modify": lambda s: s + padded(BIAS)[(Q - KV).abs()]}
    check(
        TENSORS,
        window & masks.documents(GROUPS // 110),
        (Q >= KV) & (Q - KV < 100) & (Q // 110 == KV // 110),
        **options,
    )
