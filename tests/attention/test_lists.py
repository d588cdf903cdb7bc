"""Keys that are chosen for each token: both ways of walking the lists, and the choice between those and tiles."""

import math
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import torch_bsattn as bsa
from jax_kernels import attention, backends, limits
from jax_kernels.backends import sorting
from jax_kernels.backends.tpu import list_plan
from jax_kernels.compose import lists as listed
from jax_kernels.expr import block_maps
from jax_kernels.plan import lists
from jax_kernels.target import CHIPS, Target
from tests.support.biases import score_mod_of, tables_of
from tests.support.inside import lowered
from tests.support.mask_mods import compilations
from tests.support.reference import (
    BACKENDS,
    assert_as_accurate,
    check,
    dense_attention,
    inputs,
    positions,
    with_gradients,
)
from tests.support.strict import strict_target
from torch_bsattn import masks
from torch_bsattn._operator import seeds
from torch_bsattn._transports import override_target

pytestmark = [pytest.mark.default_stack, pytest.mark.release_on_gpu, pytest.mark.release_on_xla]


@pytest.fixture(params=["by_query", "by_block"])
def walk(request, monkeypatch):
    """Whatever the costs. A test's widths differ with the walk, so that it never gets the other's executable."""
    chosen, choices = [], listed._choices

    def forced(*args):
        for choice in choices(*args):
            if choice.lists.is_by_query == (request.param == "by_query") and choice.cost < math.inf:
                chosen.append(choice.kernels)
                yield choice._replace(cost=0, pair_cost=0)

    monkeypatch.setattr(listed, "_choices", forced)
    yield 6 if request.param == "by_query" else 10
    backend = request.node.callspec.params.get("backend", "xla")
    assert set(chosen) == {backends.attention(backend)}, "the lists were not walked"


def random_lists(shape, kv_len, block):
    """With repeats, and numbers that are no block's."""
    return torch.randint(-2, -(-kv_len // block) + 1, shape)


def chosen_by(indices, block, heads, kv_len):
    allowed = (indices[..., None] == torch.arange(kv_len) // block).any(-2)
    return allowed.repeat_interleave(heads // allowed.shape[-3], -3) if allowed.dim() > 2 else allowed


@pytest.mark.parametrize(
    ("walk", "leading", "kv_heads", "block", "dtype", "backend"),
    [
        ("by_block", (2, 2), 2, 16, torch.float32, "xla"),
        ("by_query", (), 3, 1, torch.bfloat16, "xla"),
        ("by_query", (6,), 2, 7, torch.float16, "xla"),
        ("by_block", (1, 3), 2, 4, None, "xla"),
        ("by_block", (1, 3), 2, 40, torch.bfloat16, "pallas_tpu"),
        ("by_query", (2, 2), 2, 3, None, "pallas_tpu"),
    ],
    indirect=["walk"],
)
def test_lists_with_causality_documents_padding_and_sinks(walk, leading, kv_heads, block, dtype, backend):
    (q, kv), indices = positions(150), random_lists((*leading, 150, 5), 150, block)
    ids, valid = torch.stack([torch.arange(150) // 90, torch.zeros(150).long()]), torch.rand(2, 150) < 0.9
    mask = masks.from_block_indices(indices, (1, block)) & masks.causal() & masks.documents(ids)
    allowed = chosen_by(indices, block, 6, 150) & (kv <= q) & (ids[:, None, :, None] == ids[:, None, None])
    tensors = inputs(2, 6, 150, width=walk, kv_heads=kv_heads, v_width=4, dtype=dtype or torch.float32)
    tensors += [] if dtype else [torch.randn(6)]
    check(
        tensors,
        mask & masks.key_padding(valid),
        allowed & valid[:, None, None],
        spoil=backend == "xla",
        backend=backend,
    )


@pytest.mark.release_on_xla
def test_a_pair_in_a_window_or_in_two_lists_counts_once(walk, device):
    (q, kv), first, second = positions(200), random_lists((2, 200, 3), 200, 8), random_lists((200, 9), 200, 1)
    either = masks.from_block_indices(first, (1, 8)) | masks.from_block_indices(second, (1, 1))
    allowed = chosen_by(first, 8, 4, 200) | chosen_by(second, 1, 4, 200) | ((q - kv).abs() < 20)
    mask = (either | masks.sliding_window(left=19, right=19)) & masks.causal()
    check([*inputs(1, 4, 200, width=walk, kv_heads=2), torch.randn(4)], mask, allowed & (kv <= q), device=device)


@pytest.mark.both_stacks
def test_any_choice_is_safe_and_compiles_nothing(walk, monkeypatch):
    """The steps are cut short here, as wide heads and long lists cut them."""
    monkeypatch.setattr(lists, "_STEP_ELEMENTS", 256)
    tensors, counts = inputs(1, 2, 70, 1500, width=walk, kv_heads=1, v_width=8), []
    for indices in (random_lists((70, 40), 1500, 16), torch.full((70, 40), 93), torch.full((70, 40), -1)):
        check(tensors, masks.from_block_indices(indices, (1, 16)), chosen_by(indices, 16, 2, 1500))
        counts.append(compilations(torch.device("cpu")))
    assert counts[1:] == counts[:1] * 2


@pytest.mark.parametrize("walk", ["by_block", pytest.param("by_query", marks=pytest.mark.release)], indirect=True)
@pytest.mark.parametrize("backend", ["pallas_tpu"])
@pytest.mark.newest_stack
def test_any_choice_is_safe_in_the_strict_interpreter_on_a_chip_of_several_bands_and_chunks(walk, backend, capsys):
    block, tensors = 16 if walk == 10 else 1, inputs(1, 2, 40, 96, width=walk, kv_heads=1, dtype=torch.bfloat16)
    sizes, mask = list_plan.sizes, masks.sliding_window(left=99, right=60)
    near = positions(40, 96)[1] <= positions(40, 96)[0] + 60

    def small(*args, **options):
        return sizes(*args, **options)._replace(band=10, bands=4, chunk=48 // block, chunks=2, cells=1)

    with mock.patch.object(list_plan, "sizes", small), override_target(strict_target(CHIPS["v5p"], 2)):
        indices = torch.where(torch.arange(40)[:, None] < 20, 60 // block, random_lists((40, 3), 96, block))
        allowed = chosen_by(indices, block, 2, 96) & near
        check(tensors, masks.from_block_indices(indices, (1, block)) & mask, allowed, backend=backend)
    assert "RACE" not in capsys.readouterr().out


@pytest.mark.parametrize(("walk", "backend"), [("by_block", "pallas_tpu")], indirect=["walk"])
@pytest.mark.newest_stack
def test_long_blocks_a_score_function_dropout_and_garbage_in_the_tpu_kernels(walk, backend):
    (q, kv), indices, slopes = positions(24, 330), random_lists((24, 1), 330, 300), torch.tensor([0.01, 0.03])
    tensors, allowed = inputs(1, 2, 24, 330, walk, kv_heads=1), chosen_by(indices, 300, 2, 330) & (kv < 320)
    mask = masks.from_block_indices(indices, (1, 300)) & masks.key_padding(kv[0] < 320)
    with mock.patch.object(seeds, "draw", return_value=torch.tensor([1, 2]).int()):
        blank = torch.zeros(1, 2, 330, 1), torch.eye(330).expand(1, 2, -1, -1)
        keep = 2.0 * (bsa.block_sparse_attention(blank[0][:, :, :24], *blank, dropout_p=0.5) > 0)
        options = {"score_mod": lambda s, b, h, q, kv: s + slopes[h] * (q - kv), "dropout_p": 0.5, "backend": backend}
        check(
            tensors,
            mask,
            allowed,
            modify=lambda s: s + slopes[:, None, None] * (q - kv),
            keep=keep,
            spoil=True,
            **options,
        )


@pytest.mark.parametrize(("walk", "backend"), [("by_block", "pallas_tpu")], indirect=["walk"])
def test_a_map_of_small_blocks_is_gathered_at_their_own_size(walk, backend, monkeypatch):
    (q, kv), layout = positions(300), torch.rand(2, 5, 5) < 0.4
    monkeypatch.setattr(list_plan, "_MOST_MAPPED", 3)
    mask = masks.from_blocks(layout, 64) & masks.causal()
    check(
        inputs(1, 2, 300, width=walk, dtype=torch.bfloat16),
        mask,
        layout[:, q // 64, kv // 64] & (kv <= q),
        backend=backend,
    )


def test_heads_that_share_a_map_are_stacked_in_the_tpu_kernel():
    (q, kv), indices = positions(140), random_lists((2, 2, 140, 2), 140, 32)
    mask, slopes = masks.from_block_indices(indices, (1, 32)) & masks.causal(), torch.tensor([0.01, 0.02, 0.03, 0.04])
    tensors = [*inputs(2, 4, 140, width=8, kv_heads=2), torch.randn(4)]
    options = {"score_mod": lambda s, b, h, q, kv: s + slopes[h] * (kv - q) * b, "backend": "pallas_tpu"}
    bias = slopes[:, None, None] * (kv - q) * torch.arange(2)[:, None, None, None]
    check(tensors, mask, chosen_by(indices, 32, 4, 140) & (kv <= q), modify=lambda s: s + bias, **options)


@pytest.mark.parametrize(("walk", "block"), [("by_block", 8), ("by_query", 1)], indirect=["walk"])
def test_lists_for_each_document_are_walked_with_no_map(walk, block, monkeypatch):
    """Short documents share a block, and one lies in two stretches."""
    monkeypatch.setattr(block_maps, "listed", None)
    ids = torch.tensor([4, 0, 9, 2, 3, 0]).repeat_interleave(torch.tensor([3, 30, 2, 1, 45, 19]))
    places, indices = (ids[:, None] == ids).tril(-1).sum(1), random_lists((2, 50, 3), 50, block)
    allowed = (indices[:, places, :, None] == places // block).any(2).repeat_interleave(2, 0) & (ids[:, None] == ids)
    check(
        inputs(2, 4, 100, width=walk, kv_heads=2),
        masks.from_block_indices(indices, (1, block)).per_document(ids),
        allowed,
    )


@pytest.mark.parametrize("walk", ["by_block"], indirect=True)
def test_lists_of_packed_sequences_are_walked_with_no_map(walk, monkeypatch):
    lengths, indices = [3, 30, 1, 2, 45], random_lists((5, 1, 45, 3), 45, 8)
    starts, tensors = (
        torch.tensor([0, *lengths]).cumsum(0),
        [x[0].transpose(0, 1) for x in inputs(1, 2, 84, width=walk)],
    )
    monkeypatch.setattr(block_maps, "listed", None)
    out = bsa.varlen_attn(*tensors, starts, starts, 45, 45, attn_mask=masks.from_block_indices(indices, (1, 8)))
    for first, length, own in zip(starts, lengths, indices, strict=False):
        alone = [x[first : first + length].transpose(0, 1)[None] for x in (*tensors, out)]
        torch.testing.assert_close(
            alone[3], dense_attention(*alone[:3], allowed=chosen_by(own[0, :length], 8, 2, length))[0]
        )


@pytest.mark.parametrize("blocks", [1, 32, 33, 200])
def test_a_tpus_map_of_lists_has_the_listed_blocks(blocks, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda indices, tpu, default: tpu(indices))
    indices = torch.cat([random_lists((2, 9, 40), blocks, 1), torch.tensor([2**31 - 1, -(2**31)]).expand(2, 9, 2)], 2)
    assert np.array_equal(block_maps.listed(indices.int().numpy(), blocks), chosen_by(indices, 1, 2, blocks))


def test_long_rows_are_sorted_in_pieces():
    rows = np.random.default_rng(0).integers(-9, 99, (3, 75), np.int32)
    assert np.array_equal(sorting.merged_pieces(rows, 8), np.sort(rows))


@pytest.mark.parametrize(
    ("queries", "keys", "count", "block", "kernel"),
    [(512, 512, 2, 128, "forward"), (8192, 8192, 2, 128, "lists_forward"), (1, 1 << 16, 256, 1, None)],
)
def test_a_tpu_chooses_its_way_by_the_shapes(queries, keys, count, block, kernel):
    """One query gathers its single keys, and leaves the rest of the cache where it is."""
    mask = masks.from_block_indices(torch.randint(keys // block, (queries, count)), (1, block))
    shapes = [(1, 16, queries, 128), *[(1, 1, keys, 128)] * 2]
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    found = bsa.estimate(partial(bsa.block_sparse_attention, attn_mask=mask), *tensors)
    assert {name.removeprefix("bsattn_") for name, _ in found.kernels} == {kernel} - {None}
    assert kernel or found.seconds < 2 * keys * 128 * 2 / 820e9


@pytest.mark.parametrize("walk", ["by_block"], indirect=True)
def test_changing_lengths_shifted_queries_and_a_shared_key(walk):
    for kv_len in (100, 131, 140):
        indices, (query, key, value) = random_lists((2, 1, kv_len, 4), kv_len, 8), inputs(2, 2, 3, kv_len, walk)
        mask = (masks.from_block_indices(indices, (1, 8)) & masks.causal()).shift(kv_len - 3)
        allowed = chosen_by(indices, 8, 2, kv_len).tril()[:, :, -3:]
        check([query, key[:1], value[:1]], mask, allowed)


@pytest.mark.parametrize("walk", ["by_query"], indirect=True)
def test_learned_biases_softcap_and_dropout(walk):
    kinds, indices = ["head", "query", "key", "distance", "pair", "any"], random_lists((2, 64, 3), 64, 4)
    tensors, allowed = inputs(2, 4, 64, width=walk, kv_heads=2), chosen_by(indices, 4, 4, 64) | torch.eye(64).bool()
    mask = masks.from_block_indices(indices, (1, 4)) | masks.sliding_window(left=0, right=0)

    def seeded(*tensors, **options):
        torch.manual_seed(1)
        return bsa.block_sparse_attention(*tensors, dropout_p=0.5, enable_gqa=True, return_lse=True, **options)

    keep = 2.0 * (seeded(tensors[0] * 0, tensors[1], torch.eye(64).expand(2, 2, 64, 64))[0] > 0)

    def ours(query, key, value, *tables):
        return seeded(query, key, value, mask, softcap=3.0, score_mod=score_mod_of(kinds, tables))

    def dense(query, key, value, *tables):
        at, add = torch.meshgrid(*map(torch.arange, (2, 4, 64, 64)), indexing="ij"), score_mod_of(kinds, tables)
        return dense_attention(
            query, key, value, allowed=allowed, modify=lambda s: add(3 * (s / 3).tanh(), *at), keep=keep
        )

    given = [*tensors, *tables_of(kinds, tensors)]
    runs = (ours, given), (dense, [x.double() for x in given]), (dense, given)
    for number, three in enumerate(zip(*(with_gradients(*run) for run in runs), strict=True)):
        assert_as_accurate(f"result {number}", *three, torch.float32)


@pytest.mark.parametrize(
    ("backend", "limit", "width"),
    [*((backend, limits.TABLE_BYTES, 16) for backend in BACKENDS), ("pallas_tpu", 9000, 24)],
)
def test_on_every_backend_and_past_the_limit_of_a_kernels_tables(backend, limit, width, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BYTES", limit)
    (q, kv), indices = positions(140), random_lists((2, 140, 30), 140, 2)
    mask = masks.from_block_indices(indices, (1, 2)) | masks.sliding_window(left=5)
    allowed = chosen_by(indices, 2, 4, 140) | ((kv <= q) & (q - kv <= 5))
    check(inputs(1, 4, 140, width=width, kv_heads=2, dtype=torch.bfloat16), mask, allowed, backend=backend)


def test_keys_that_are_not_listed_go_by_tiles():
    indices = random_lists((600, 1), 600, 1)
    check(inputs(1, 2, 600, width=4), ~masks.from_block_indices(indices, (1, 1)), ~chosen_by(indices, 1, 2, 600))


@pytest.mark.parametrize(("heads", "kv_heads", "width", "k", "block"), [(32, 2, 128, 16, 64), (128, 1, 512, 2048, 1)])
def test_memory_is_linear_up_to_256k_tokens(heads, kv_heads, width, k, block):
    """The forward's temporaries as compiled for the CPU, over the bytes of its arguments."""
    mask = masks.from_block_indices(torch.zeros(kv_heads, 1, k).int(), (1, block)) & masks.causal()
    options = attention.Options("query key value operands", lowered(mask, (1, heads, 1, 1))[0])
    for length in (1 << 15, 1 << 18):
        shapes = [jax.ShapeDtypeStruct((1, count, length, width), "float32") for count in (heads, kv_heads, kv_heads)]
        shapes.append(jax.ShapeDtypeStruct((kv_heads, length, k), "int32"))
        memory = jax.jit(partial(attention.forward, options, Target("cpu"))).lower(*shapes).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 3 * memory.argument_size_in_bytes
