"""`masks.neighborhood` against its definition, in the user's order and in bricks."""

import math
import pickle
import random

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels.compose import bricks
from jax_kernels.expr.neighborhoods import Axis
from jax_kernels.plan import inspection
from tests.support.biases import check_biases
from tests.support.neighborhoods import dense_neighborhood
from tests.support.reference import BACKENDS, check, inputs
from torch_bsattn import masks

pytestmark = [pytest.mark.newest_stack, pytest.mark.release_on_gpu]


@pytest.fixture
def in_bricks(monkeypatch):
    found, chosen = [], bricks._chosen
    monkeypatch.setattr(bricks, "_WORTH", math.inf)
    monkeypatch.setattr(bricks, "_chosen", lambda *args: found.append(chosen(*args)) or found[-1])
    yield
    assert found
    assert all(found), "the tokens stayed in their order"


def test_it_is_its_definition_on_any_grid():
    draw = random.Random(0).randint
    for _ in range(300):
        grid = tuple(draw(1, 9) for _ in range(draw(1, 3)))
        window, stride, dilation = (tuple(draw(1, most) for _ in grid) for most in (10, 5, 3))
        start, after = draw(0, 1) * 3, draw(0, 1) * 2
        mask = masks.neighborhood(grid, window, stride=stride, dilation=dilation, start=start)
        wanted = dense_neighborhood(grid, window, stride, dilation, start, after)
        found = inspection.dense_on_host(inspection.Question(mask._source, 1, 1, *wanted.shape), [])
        assert (torch.as_tensor(found) == wanted).all(), mask


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_ragged_grid_between_two_prompts_with_padding(in_bricks, backend):
    options, valid = (
        {"stride": (1, 2, 3), "dilation": (1, 1, 2), "start": 5},
        torch.arange(467) < torch.tensor([[467], [464]]),
    )
    mask = masks.neighborhood((5, 7, 13), (3, 4, 3), **options) & masks.key_padding(valid)
    allowed = dense_neighborhood((5, 7, 13), (3, 4, 3), after=7, **options) & valid[:, None, None]
    check([*inputs(2, 2, 467, width=8, kv_heads=1), torch.randn(2)], mask, allowed, backend=backend, spoil=True)


def test_scores_and_other_masks_keep_the_users_order(in_bricks):
    mask, allowed = masks.neighborhood((17, 18), 7) & masks.causal(), dense_neighborhood((17, 18), 7).tril()
    check_biases(["query", "key", "distance", "pair"], inputs(1, 2, 306, width=8), mask, allowed)


def test_it_shifts_repeats_for_each_document_pickles_and_counts():
    mask, allowed = pickle.loads(pickle.dumps(masks.neighborhood((6, 7), 3))), dense_neighborhood((6, 7), 3)
    assert mask.density(1, 1, 42, 42) == 9 / 42
    assert torch.equal(
        mask.per_document(torch.arange(84) // 42).to_dense(1, 1, 84, 84)[0, 0], torch.block_diag(allowed, allowed)
    )
    query, key, value = inputs(1, 2, 1, 30, 8)
    out = bsa.block_sparse_attention(query, key, value, mask.shift(29))
    torch.testing.assert_close(
        out, torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed[29:30, :30])
    )


def test_bricks_are_chosen_where_they_pay():
    assert bricks.brick_of((Axis(30, 18, 6, 1), Axis(48, 24, 8, 1), Axis(80, 24, 8, 1))) == (2, 8, 8)
    tensors = [torch.empty(1, 1, 16384, 128, dtype=torch.bfloat16, device="meta")] * 3
    video, line = masks.neighborhood((4, 64, 64), (4, 16, 16), stride=(4, 16, 16)), masks.neighborhood(16384, 999)
    bricked, plain = (bsa.estimate(lambda *x, m=m: bsa.block_sparse_attention(*x, m), *tensors) for m in (video, line))
    assert "100% of the computed pairs attend" in str(bricked)
    assert plain.seconds - plain.kernel_seconds < (bricked.seconds - bricked.kernel_seconds) / 4


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: masks.neighborhood((2, 2, 2, 2), 1), ValueError, "one to three axes"),
        (lambda: masks.neighborhood((4096, 4096), 1), ValueError, "within 4194304 tokens"),
        (lambda: masks.neighborhood((4, 4), (3, 3, 3)), ValueError, "the grid has 2 axes"),
        (lambda: masks.neighborhood((4, 4), 3, stride=0), ValueError, "stride is 0"),
        (lambda: masks.neighborhood((4, 4), 2.5), TypeError, "window is a float"),
        (
            lambda: bsa.block_sparse_attention(*inputs(1, 1, 15), masks.neighborhood((4, 4), 3)),
            ValueError,
            "has 15 keys",
        ),
    ],
)
def test_bad_input_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()
