"""The TPU kernels under the strict interpreter, on every path that a large problem or a small chip takes."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu

import torch_bsattn as bsa
from benchmarks.scale import lengths
from jax_kernels.backends.tpu import cost, grid
from jax_kernels.backends.tpu.ladder import Ladder
from jax_kernels.backends.tpu.tiling import RowShape, Tiling
from jax_kernels.model import graph
from jax_kernels.target import CHIPS, MIB, Target
from tests.support.biases import check_biases
from tests.support.kernel_calls import of_training_step
from tests.support.reference import check, inputs, positions
from tests.support.strict import strict_target
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.default_stack
RACE = r"\bRACE DETECTED\b"


@contextlib.contextmanager
def strictly(capfd, chip, cores=1):
    with _transports.override_target(strict_target(chip, cores)):
        yield
    printed = capfd.readouterr()
    assert not re.search(RACE, printed.out + printed.err), "the interpreter printed RACE DETECTED"


def named(request, chip=CHIPS["v4"], **budgets):
    """A chip of this test's own, so that it finds no kernel that another test compiled."""
    return dataclasses.replace(chip, name=request.node.name, **budgets)


@pytest.fixture
def force(monkeypatch):
    return lambda tiling: monkeypatch.setattr(cost, "choose", lambda problem, load: tiling)


def test_two_cores_do_not_race(capfd, request, force):
    force(Tiling(RowShape(stack=1, strips=1, abreast=1), Ladder(0, (1,)), band_rows=1, chunk_tiles=2))
    q, kv = positions(200)
    with strictly(capfd, named(request), cores=2):
        check(inputs(2, 2, 200, kv_heads=1), masks.causal(), kv <= q, backend="pallas_tpu")


def test_every_kind_of_step_with_stacked_heads_and_a_short_last_band(capfd, request, force):
    force(Tiling(RowShape(stack=2, strips=1, abreast=2), Ladder(1, (3, 1)), band_rows=4, chunk_tiles=5))
    q, kv = positions(600, 600)
    mask = masks.causal().shift(100) & ~masks.sliding_window(left=0, right=200)
    allowed = (kv <= q + 100) & ~((kv >= q) & (kv <= q + 200)) | (q < 2) | (kv < 2)
    with strictly(capfd, named(request)):
        check(inputs(1, 2, 600, 600, kv_heads=1), mask | masks.global_tokens(2), allowed, backend="pallas_tpu")


@pytest.mark.parametrize("planned", ["on the host", "in the graph"])
def test_keys_in_chunks(capfd, request, force, planned):
    """The middle chunk has no work at all, and some rows have none in the others."""
    force(Tiling(RowShape(stack=1, strips=2, abreast=1), Ladder(0, (2,)), band_rows=1, chunk_tiles=2))
    q, kv = positions(300, 600)
    if planned == "on the host":
        mask = ~masks.sliding_window(left=600, right=511) | masks.sliding_window(left=30) & masks.global_tokens(200)
        allowed = (kv > q + 511) | (kv <= q) & (q - kv <= 30) & (kv < 200)
    else:
        layout = torch.rand(2, 5, 10, generator=torch.manual_seed(0)) < 0.5
        layout[:, :, 4:8] = layout[:, 4, 8:] = False
        valid = torch.arange(600) % 7 > 0
        mask, allowed = (
            masks.from_blocks(layout, 64) & masks.key_padding(valid),
            layout[:, q // 64, kv // 64] & valid,
        )
    with strictly(capfd, named(request)):
        check([*inputs(1, 2, 300, 600), torch.tensor([0.5, -1.0])], mask, allowed, backend="pallas_tpu")


@pytest.mark.parametrize(("has_documents", "width"), [(True, 24), pytest.param(False, 128, marks=pytest.mark.release)])
def test_a_window_keeps_partial_results_only_for_the_bands_between_chunks(capfd, request, force, has_documents, width):
    force(Tiling(RowShape(stack=1, strips=1, abreast=1), Ladder(0, (1,)), band_rows=1, chunk_tiles=3))
    (q, kv), grids, planned = positions(850), [], grid.planned
    mask, allowed = masks.sliding_window(left=50), (kv <= q) & (kv >= q - 50)
    if has_documents:
        mask, allowed = mask & masks.documents(kv // 400), allowed & (q // 400 == kv // 400)
    with (
        strictly(capfd, named(request)),
        mock.patch.object(grid, "planned", lambda *x: grids.append(planned(*x)) or grids[-1]),
    ):
        check([*inputs(1, 1, 850, 850, width), torch.tensor([0.5])], mask, allowed, backend="pallas_tpu")
    assert [(found.slots, found.sheets.shape[2]) for found, _ in grids] == [(3, 9)] * 2  # of 7 bands, and 21 blocks


@pytest.mark.parametrize(("width", "length"), [(64, 256), (80, 200), (192, 333), (128, 200)])
def test_no_pad_of_an_input_or_a_result_stands_at_a_kernels_edge(width, length):
    tensors = [x.requires_grad_() for x in inputs(1, 2, length, length, width, dtype=torch.bfloat16)]
    attend = bsa.BlockSparseAttention(masks.causal(), backend="pallas_tpu")
    for function, *shapes in of_training_step(attend, tensors, Target("tpu", CHIPS["v5e"])):
        nodes = graph.read(jax.make_jaxpr(function)(*shapes)).nodes
        of_tensors = {node.name for node in nodes if any(x.size >= tensors[0].numel() for x in node.outputs)}
        assert of_tensors == {"reshape", "pallas_call", *["transpose"] * (width != 128)}  # XLA stores those turned


def test_memory_a_token_is_the_same_at_a_million():
    short, long = (lengths.counted("window", length).peak_bytes / length for length in (1 << 14, 1 << 20))
    assert 2048 < short < long * 1.2 < short * 1.2**2


def test_a_bit_for_each_pair(capfd, request, force):
    force(Tiling(RowShape(stack=1, strips=1, abreast=1), Ladder(0, (2,)), band_rows=1, chunk_tiles=2))
    allowed = torch.rand(2, 1, 130, 300, generator=torch.manual_seed(0)) < 0.2
    with strictly(capfd, named(request)):
        check(inputs(2, 1, 130, 300, dtype=torch.bfloat16), allowed, allowed, backend="pallas_tpu")


@pytest.mark.parametrize(
    ("stack", "cores", "kinds"), [(1, 2, ["key", "distance"]), (2, 1, ["query", "distance", "pair"])]
)
def test_biases_over_several_bands_and_chunks(capfd, request, force, stack, cores, kinds):
    force(Tiling(RowShape(stack=stack, strips=1, abreast=1), Ladder(0, (1,)), band_rows=1, chunk_tiles=2))
    q, kv = positions(140, 270)
    with strictly(capfd, named(request), cores):
        tensors = inputs(cores, stack, 140, 270, 8, kv_heads=1)
        check_biases(kinds, tensors, masks.causal().shift(130), kv <= q + 130, backend="pallas_tpu")


@pytest.mark.release
def test_a_table_of_integers_keeps_its_bits_among_floats(capfd, request):
    """As float32, small integers are denormals, and negative ones are NaNs."""
    table = torch.randint(-3, 4, (140, 140), dtype=torch.int32)

    def score_mod(score, b, h, q, kv):
        return score + table[q, kv] + table[0, (q - kv).abs()]

    with strictly(capfd, named(request)):
        options = {"modify": lambda scores: score_mod(scores, 0, 0, *positions(100, 140)), "score_mod": score_mod}
        check(inputs(1, 1, 100, 140, 8), None, None, backend="pallas_tpu", **options)


@pytest.mark.parametrize(
    ("device", "budget"),
    [("cpu", {"vmem_bytes": 4 * MIB}), pytest.param("xla", {"smem_bytes": 32}, marks=pytest.mark.xla)],
    ids=["vmem", "smem"],
)
@pytest.mark.release
def test_a_lower_budget_cuts_the_keys_into_chunks(request, monkeypatch, device, budget):
    chosen, choose = [], cost.choose
    monkeypatch.setattr(cost, "choose", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    ids = torch.arange(512) // 200
    with _transports.override_target(Target("cpu", named(request, **budget))):
        check(inputs(q_len=512), masks.documents(ids), ids[:, None] == ids, backend="pallas_tpu", device=device)
    assert len(chosen) >= 2
    assert all(tiling.chunk_tiles < 4 for tiling in chosen)


@pytest.mark.release
def test_the_strict_interpreter_does_catch_a_race(capfd, request, force, monkeypatch):
    """With every axis marked parallel, two cores write one head's dK."""
    force(Tiling(RowShape(stack=1, strips=1, abreast=1), Ladder(0, (1,)), band_rows=1, chunk_tiles=1))
    params = pltpu.CompilerParams
    monkeypatch.setattr(pltpu, "CompilerParams", lambda **kw: params(**kw | {"dimension_semantics": ("parallel",) * 3}))
    leaves = [x.requires_grad_() for x in inputs(1, 1, 256, 128)]
    with pytest.raises(Exception, match=RACE), strictly(capfd, named(request), cores=2):
        bsa.block_sparse_attention(*leaves, backend="pallas_tpu").sum().backward()


@pytest.mark.parametrize("ladder", [Ladder(4, (5, 3, 1)), Ladder(0, (3, 2)), Ladder(2, (2,))])
def test_a_ladders_steps_cover_every_list(ladder):
    full, count = np.triu_indices(20)
    unmasked, masked, rest = ladder.cut(full, count)
    covered = unmasked * ladder.unmasked + masked * ladder.masked[0] + sum(n * taken for n, taken in ladder.tails(rest))
    assert np.all(unmasked * ladder.unmasked <= full)
    assert np.all((count <= covered) & (covered < count + ladder.masked[0]))
