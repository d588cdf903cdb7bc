"""Masks that are chosen at run time: lists of blocks, top-k routing, BlockMasks and dense tensors."""

import importlib
import itertools
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import torch_bsattn as bsa
from jax_kernels import limits
from jax_kernels.backends.tpu import list_plan
from tests.support import mask_mods
from tests.support.inside import lowered
from tests.support.isolated import ROOT
from tests.support.mask_mods import compilations
from tests.support.reference import BACKENDS, check, dense_attention, inputs, positions
from torch_bsattn import masks
from torch_bsattn._mask.conversions import as_mask

pytestmark = [pytest.mark.release_on_gpu, pytest.mark.release_on_xla, pytest.mark.newest_stack]


def spread(layout, block, q_len, kv_len):
    q, kv = positions(q_len, kv_len)
    return layout[..., q // block[0], kv // block[1]]


def layout_of(indices, kv_blocks):
    return (indices[..., None] == torch.arange(kv_blocks)).any(-2)


def routed(query, key, k, block, causal):
    """The documented rule, one query block at a time."""
    group = query.shape[1] // key.shape[1]
    q_blocks, kv_blocks = query.double().split(block, 2), key.double().split(block, 2)
    layout = torch.zeros(*query.shape[:2], len(q_blocks), len(kv_blocks), dtype=torch.bool)
    for b, h, row in itertools.product(*map(range, layout.shape[:3])):
        probe = q_blocks[row][b, h, 0] if causal else q_blocks[row][b, h].mean(0)
        others = [n for n in range(len(kv_blocks)) if (n < row if causal else n != row)]
        others.sort(key=lambda n: -(probe @ kv_blocks[n][b, h // group].mean(0)))
        layout[b, h, row, [n for n in (row, *others[:k]) if n < len(kv_blocks)]] = True
    return spread(layout, (block, block), query.shape[2], key.shape[2])


@pytest.mark.parametrize(("leading", "k", "block"), [((), 3, (7, 5)), ((3,), 90, (16, 1)), ((2, 1), 0, (32, 32))])
def test_listed_blocks_attend_and_other_numbers_are_unused(leading, k, block):
    rows, columns = -(-60 // block[0]), -(-100 // block[1])
    indices = torch.randint(-2, columns + 2, (*leading, rows, k), generator=torch.Generator().manual_seed(0))
    indices[..., :1] += 2**32
    expected = spread(layout_of(indices, columns), block, 60, 100).expand(2, 3, 60, 100)
    assert torch.equal(masks.from_block_indices(indices, block).to_dense(2, 3, 60, 100), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_routing_differs_by_example_and_head_on_every_backend(backend):
    tensors = inputs(2, 2, 250, width=16, kv_heads=1)
    q, kv = positions(250)
    repeats = torch.tensor([[0, 0], [-1, -1]])
    mask = (masks.topk_blocks(*tensors[:2], 1, block_size=64) | masks.from_block_indices(repeats, 128)) & masks.causal()
    allowed = routed(*tensors[:2], 1, 64, True) | spread(layout_of(repeats, 2), (128, 128), 250, 250)
    check(tensors, mask, allowed & (kv <= q), backend=backend)


@pytest.mark.parametrize(
    ("k", "causal", "lengths"),
    [(2, True, (75, 75)), (2, False, (75, 44)), (0, True, (5, 75)), (99, False, (44, 75))],
)
def test_topk_follows_its_rule(k, causal, lengths):
    query, key, _ = inputs(2, 4, *lengths, width=8, kv_heads=2, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        mask = masks.topk_blocks(query.requires_grad_(), key, k, block_size=8, causal=causal)
    assert torch.equal(mask.to_dense(2, 4, *lengths), routed(query.detach(), key, k, 8, causal))


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(
    ("pool", "per_group", "causal"), [("mean", True, True), ("max", True, False), ("max", False, True)]
)
def test_topk_for_each_token_by_maxima_and_by_groups(rows, pool, per_group, causal, monkeypatch):
    monkeypatch.setattr(limits, "BAND_BYTES", 5000)
    query, key, _ = inputs(2, 4, 75, width=8, kv_heads=2)
    probes = torch.stack([x[:, :, 0] if causal else x.mean(2) for x in query.double().split(rows, 2)], 2)
    products = (probes @ key.double().repeat_interleave(2, 1).mT).split(8, 3)
    scores = torch.stack([x.mean(3) if pool == "mean" else x.amax(3) for x in products], 3)
    scores = scores.unflatten(1, (2, 2)).sum(2).repeat_interleave(2, 1) if per_group else scores
    own, block = torch.arange(0, 75, rows)[:, None] // 8, torch.arange(10)
    competes = block < own if causal else block != own
    best = layout_of(scores.masked_fill(~competes, -torch.inf).topk(3).indices, 10) & competes
    mask = masks.topk_blocks(query, key, 3, block_size=(rows, 8), causal=causal, pool=pool, per_group=per_group)
    assert torch.equal(mask.to_dense(2, 4, 75, 75), spread(best | (block == own), (rows, 8), 75, 75))


def test_a_block_may_be_longer_than_any_sequence():
    query, key, _ = inputs(q_len=9, width=8)
    assert masks.topk_blocks(query, key, 1, block_size=2**70).to_dense(1, 1, 9, 9).all()


@pytest.mark.parametrize("options", [{"block_size": 8}, {"block_size": (1, 8), "pool": "max", "per_group": True}])
def test_no_output_depends_on_a_later_token(options):
    def attend(query, key, value):
        mask = masks.topk_blocks(query, key, 2, **options) & masks.causal()
        return bsa.block_sparse_attention(query, key, value, mask)

    tensors, others = inputs(2, 2, 75, width=8), inputs(2, 2, 75, width=8, seed=1)
    out = attend(*tensors)
    for first in range(1, 75):
        changed = attend(
            *(torch.cat([x[:, :, :first], 9 * y[:, :, first:]], 2) for x, y in zip(tensors, others, strict=True))
        )
        assert torch.equal(changed[:, :, :first], out[:, :, :first]), first
        assert not torch.equal(changed[:, :, first], out[:, :, first])


def test_new_routes_compile_nothing_and_read_nothing_back(device):
    q, kv = positions(75)
    counts = []
    for step in range(3):
        tensors = inputs(2, 2, 75, width=8, seed=step)
        moved = [x.to(device) for x in tensors]
        out = bsa.block_sparse_attention(*moved, masks.topk_blocks(*moved[:2], 2, block_size=8) & masks.causal())
        counts.append(compilations(device))
        allowed = routed(*tensors[:2], 2, 8, True) & (kv <= q)
        torch.testing.assert_close(out.cpu(), dense_attention(*tensors, allowed=allowed)[0])
    assert counts[1:] == counts[:1] * 2


def test_routing_and_a_block_mask_are_compiled():
    ids = torch.arange(75) // 30
    block_mask = create_block_mask(lambda b, h, q, kv: ~(ids[q] != ids[kv]), None, None, 75, 75, "cpu", 16)

    def attend(query, key, value, block_mask):
        route = masks.topk_blocks(query, key, 2, block_size=8)
        route |= masks.topk_blocks(query, key[:, :1], 1, block_size=(1, 4), pool="max", per_group=True)
        return module(query, key, value, route) + module(query, key, value, block_mask)

    module, tensors = bsa.BlockSparseAttention(is_causal=True), inputs(2, 2, 75, width=8)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*tensors, block_mask), attend(*tensors, block_mask))


def test_a_block_mask_is_its_mask_mod():
    mask_mod, sizes = mask_mods.prefix_lm(), (2, 2, 288, 600)
    block_mask = create_block_mask(mask_mod, 2, None, 288, 600, "cpu", (32, 64))
    check(inputs(*sizes, width=8), block_mask, mask_mods.dense(mask_mod, sizes))


def test_a_block_masks_lists_are_obeyed_and_its_full_blocks_skip_the_mask_mod():
    counts, indices = torch.tensor([[[1, 2, 0]]]), torch.tensor([[[[0, 2, 1], [1, 0, 2], [2, 1, 0]]]])
    full_counts, full_indices = (
        torch.tensor([[[1, 0, 0]]]),
        torch.tensor([[[[2, 0, 1], [0, 1, 2], [0, 1, 2]]]]),
    )
    lists = (x.int() for x in (counts, indices, full_counts, full_indices))
    block_mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=16, mask_mod=mask_mods.causal)
    q, kv = positions(48)
    expected = (kv <= q) & (q < 32) | (q < 16) & (kv >= 32)
    assert torch.equal(as_mask(block_mask).to_dense(2, 2, 48, 48), expected.expand(2, 2, 48, 48))


@pytest.mark.parametrize("shape", [(), (50,), (40, 1), (3, 40, 50), (2, 1, 1, 50), (2, 3, 40, 50)])
def test_a_bool_tensor_broadcasts(shape):
    dense = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.6
    assert torch.equal(as_mask(dense).to_dense(2, 3, 40, 50), dense.expand(2, 3, 40, 50))


def test_attention_under_a_bool_tensor():
    dense = torch.rand(2, 1, 100, 250, generator=torch.Generator().manual_seed(0)) < 0.5
    dense[0, :, :, 128:], dense[1, :, :, :128] = False, True
    check(inputs(2, 2, 100, 250, width=8), dense, dense)


def test_padding_is_never_spread_over_the_queries():
    length = 2**20
    padding = (torch.arange(length) < 1000).view(1, 1, 1, length)
    for dense in (padding, padding.expand(1, 8, length, length)):
        _, operands = lowered(as_mask(dense), (1, 8, length, length))
        assert [operand.shape for operand in operands] == [padding.shape]


QUERY, KEY, _ = inputs(1, 4, 64, width=8)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: masks.from_block_indices(torch.zeros(4, 2), 16), TypeError, "must be integer"),
        (lambda: masks.from_block_indices(torch.zeros(4).long(), 16), ValueError, r"shape \[4\]"),
        (lambda: masks.from_block_indices(torch.zeros(3, 2).long(), 16), ValueError, "48 queries.*has 64"),
        (lambda: masks.topk_blocks(QUERY, KEY, -1, block_size=8), ValueError, "k is -1"),
        (lambda: masks.topk_blocks(QUERY, KEY, 1, block_size=0), ValueError, "block_size is 0"),
        (lambda: masks.topk_blocks(QUERY, KEY, 1, block_size=(2, 8)), ValueError, r"or \(1, n\)"),
        (lambda: masks.topk_blocks(QUERY, KEY, 1, block_size=8, pool="sum"), ValueError, 'pass "mean" or "max"'),
        (lambda: masks.from_block_indices(torch.zeros(3, 4, 2).long(), 16), ValueError, "3 heads.*a divisor"),
        (lambda: masks.topk_blocks(QUERY, KEY[:, :3], 1, block_size=8), ValueError, "divides"),
        (lambda: masks.topk_blocks(QUERY[0], KEY, 1, block_size=8), ValueError, "query has shape"),
        (lambda: masks.topk_blocks(QUERY, KEY.long(), 1, block_size=8), TypeError, "key has dtype"),
        (lambda: masks.topk_blocks(QUERY, KEY[:, :, :40], 1, block_size=8), ValueError, "40 keys.*has 64"),
        (lambda: create_block_mask(mask_mods.causal, 1, 1, 100, 100, "cpu"), ValueError, "100 keys.*has 64"),
        (lambda: torch.ones(64, 65, dtype=torch.bool), ValueError, "65 keys.*has 64"),
        (lambda: mask_mods.causal, TypeError, "from_mask_mod"),
    ],
)
def test_bad_input_is_told_what_to_do(build, error, message):
    with pytest.raises(error, match=message):
        bsa.block_sparse_attention(QUERY, KEY, KEY, build())


@pytest.mark.libtpu
@pytest.mark.xla
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_routing_compiles_for_the_tpu(chip):
    tensors = [x.to("xla").requires_grad_() for x in inputs(2, 2, 1000, width=128, dtype=torch.bfloat16)]
    padding = torch.ones(2, 1, 1, 1000, dtype=torch.bool).to("xla")

    def step():
        module = bsa.BlockSparseAttention(masks.topk_blocks(*tensors[:2], 2, block_size=128), is_causal=True)
        return torch.autograd.grad(module(*tensors, padding).sum(), tensors)

    report = bsa.check_tpu(step, chip=chip)
    assert len(report.kernels) >= 2
    assert report.host_transfers == 0


@pytest.mark.release
def test_the_example_retrieves_with_routing_and_not_with_a_window(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    retrieval = importlib.import_module("retrieval")
    for name, value in {"BLOCK": 4, "TOPICS": 12, "SUBJECTS": 1, "BATCH": 8, "WIDTH": 32}.items():
        monkeypatch.setattr(retrieval, name, value)
    accuracy = retrieval.main(["--steps", "150"])
    assert accuracy["routing"] > 0.9
    assert accuracy["window"] < 0.25


@pytest.mark.release
def test_native_sparse_attention_matches_its_dense_twin_and_retrieves(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    nsa = importlib.import_module("nsa")
    for name, value in {"BLOCK": 4, "TOPICS": 12, "SUBJECTS": 1, "BATCH": 8}.items():
        monkeypatch.setattr(nsa.retrieval, name, value)
    monkeypatch.setattr(nsa, "BAND", 24)
    assert nsa.main(["--steps", "60"]) > 0.9


@pytest.mark.release
@pytest.mark.xla
def test_native_sparse_attention_goes_through_the_tpus_kernels_for_lists(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    nsa = importlib.import_module("nsa")
    monkeypatch.setattr(nsa, "modelled_seconds", lambda chip: (1, 1))
    with mock.patch.object(list_plan, "Sheets", wraps=list_plan.Sheets) as sheets:
        nsa.main(["--device", "xla", "--backend", "pallas_tpu", "--steps", "0"])
    assert sheets.call_count >= 2
    assert "differ from dense" in capsys.readouterr().out
