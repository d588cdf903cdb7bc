"""Keys that are chosen for each token: both ways of walking the lists, and the choice between those and tiles."""

from functools import partial

import jax
import pytest
import torch

import torch_bsattn as bsa
from jax_kernels import attention, limits
from jax_kernels.compose import lists as listed
from jax_kernels.plan import lists
from jax_kernels.target import Target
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
from torch_bsattn import masks

pytestmark = [pytest.mark.default_stack, pytest.mark.release_on_gpu, pytest.mark.release_on_xla]


@pytest.fixture(params=["by_query", "by_block"])
def walk(request, monkeypatch):
    """Whatever the costs. A test's widths differ with the walk, so that it never gets the other's executable."""
    chosen, choice = [], listed._choice

    def forced(*args):
        chosen.append(choice(*args)._replace(cost=0, is_by_query=request.param == "by_query"))
        return chosen[-1]

    monkeypatch.setattr(listed, "_choice", forced)
    yield 6 if request.param == "by_query" else 10
    assert chosen, "the lists were not walked"


def random_lists(shape, kv_len, block):
    """With repeats, and numbers that are no block's."""
    return torch.randint(-2, -(-kv_len // block) + 1, shape)


def chosen_by(indices, block, heads, kv_len):
    allowed = (indices[..., None] == torch.arange(kv_len) // block).any(-2)
    return allowed.repeat_interleave(heads // allowed.shape[-3], -3) if allowed.dim() > 2 else allowed


@pytest.mark.parametrize(
    ("walk", "leading", "kv_heads", "block", "dtype"),
    [
        ("by_block", (2, 2), 2, 16, torch.float32),
        ("by_query", (), 3, 1, torch.bfloat16),
        ("by_query", (6,), 2, 7, torch.float16),
        ("by_block", (1, 3), 2, 4, None),
    ],
    indirect=["walk"],
)
def test_lists_with_causality_documents_padding_and_sinks(walk, leading, kv_heads, block, dtype):
    (q, kv), indices = positions(150), random_lists((*leading, 150, 5), 150, block)
    ids, valid = torch.stack([torch.arange(150) // 90, torch.zeros(150).long()]), torch.rand(2, 150) < 0.9
    mask = masks.from_block_indices(indices, (1, block)) & masks.causal() & masks.documents(ids)
    allowed = chosen_by(indices, block, 6, 150) & (kv <= q) & (ids[:, None, :, None] == ids[:, None, None])
    tensors = inputs(2, 6, 150, width=walk, kv_heads=kv_heads, v_width=4, dtype=dtype or torch.float32)
    tensors += [] if dtype else [torch.randn(6)]
    check(tensors, mask & masks.key_padding(valid), allowed & valid[:, None, None], spoil=True)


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
