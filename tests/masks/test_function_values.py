"""Mask and score functions at the places where arithmetic has traps: the result is torch's."""

import math

import pytest
import torch

import torch_bsattn as bsa
from benchmarks.contenders import tpu_ours
from benchmarks.model.tpu_compile import compile_for
from benchmarks.scale import lengths
from tests.support import random_functions
from tests.support.mask_mods import dense, on_dense
from tests.support.reference import check, inputs, positions
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack

LENGTH = 48
GENERATOR = torch.Generator().manual_seed(0)
TABLE = torch.randn(1, 32, generator=GENERATOR)
TIMES = 1.7e9 + 0.037 * torch.arange(LENGTH, dtype=torch.float64)
INTS = torch.arange(LENGTH) % 5
WORDS = torch.tensor([-(2**31), 5, -7], dtype=torch.int32).repeat(LENGTH // 3)
ODD = torch.tensor([math.inf, -math.inf, 2.5, math.nan]).repeat(LENGTH // 4)
TINY = torch.tensor([1e-20, 0, -1e-21]).repeat(LENGTH // 3)


def by_41(s, b, h, i, j):
    return s + TABLE[h, ((i - j).abs() / 41).long()]


def t5_buckets(s, b, h, i, j):
    """Bidirectional, with 32 buckets and a maximum distance of 800. A distance of 80 lies exactly on an edge."""
    distance = (i - j).abs()
    far = 8 + (torch.log(distance.float() / 8) / math.log(800 / 8) * 8).long()
    return s + TABLE[h, (j > i).long() * 16 + torch.where(distance < 8, distance, far.clamp(max=15))]


@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
def test_the_edges_of_buckets(backend):
    def score_mod(s, *places):
        return t5_buckets(by_41(s, *places), *places)

    tensors = inputs(1, 1, 8, 900 if backend == "xla" else 256, width=8)
    check(tensors, None, None, modify=on_dense(score_mod), score_mod=score_mod, backend=backend)


@pytest.mark.libtpu
def test_what_rounds_precisely_compiles_for_the_tpu():
    def score_mod(s, *places):
        i, j = places[2:]
        s = s.relu().sqrt() + (TIMES[i] - TIMES[j] - 0.3)
        s = SCORE_MODS["a denormal product"](SCORE_MODS["a float past int32"](s.float(), *places), *places)
        return t5_buckets(by_41(s, *places), *places).bfloat16().float()

    shape = (1, 1, LENGTH, 128)
    step, arguments = tpu_ours.training_step("v5e", shape, shape, None, score_mod=score_mod)
    assert lengths.kernels(compile_for("v5e", step, *arguments)) == 2


def added_in_place(s, b, h, i, j):
    distance = i - j
    distance.long().add_(5)  # the same tensor, since it is int64 already
    return s + distance.abs() / 16


SCORE_MODS = {
    "float64 times": lambda s, b, h, i, j: s - (TIMES[i] - TIMES[j]).abs().float(),
    "a float past int32": lambda s, b, h, i, j: s + ((i - j).abs() * 1e8).long() / 2**31,
    "abs of the least int32": lambda s, b, h, i, j: s + ((WORDS[i] + (j % 2).int()).abs() < 0),
    "infinity as an int": lambda s, b, h, i, j: s + ((ODD[i] + j).int() < 0),
    "a denormal product": lambda s, b, h, i, j: s + (TINY[i] * TINY[j] > 0),
    "a truncated quotient": lambda s, b, h, i, j: s + torch.div((i - j).float(), 0.1, rounding_mode="trunc") % 3,
    "a root where the score is flat": lambda s, b, h, i, j: (s.relu() ** 4).sqrt(),
    "a write through a cast": added_in_place,
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_functions(name, device):
    score_mod = SCORE_MODS[name]
    check(inputs(1, 1, LENGTH, width=8), None, None, modify=on_dense(score_mod), score_mod=score_mod, device=device)


def test_the_slope_on_a_kink_is_torchs():
    def score_mod(s, b, h, i, j):
        clamped = s.clamp(min=0) + 2 * s.clamp(-1, 0) + 4 * s.clamp(min=s * 3) + 8 * s.clamp_max(TINY[1])
        return clamped + 16 * s.abs() + 32 * s.relu() + 64 * torch.maximum(s, -2 * s)

    query, key, value = inputs(1, 1, 8, width=8)
    check([query * 0, key, value], None, None, modify=on_dense(score_mod), score_mod=score_mod)


MASK_MODS = {
    "a float bound on ints": lambda b, h, i, j: INTS.clamp(min=2.5)[i] > INTS[j],
    "a float bound on a token's int": lambda b, h, i, j: (INTS[i].clamp(min=2.5) + 1).sin() > j / 100,
    "a number past the dtype": lambda b, h, i, j: INTS.to(torch.uint8)[j] + 255 > i % 4,
    "two int types": lambda b, h, i, j: torch.where(INTS > 2, INTS.int(), INTS)[i] == INTS[j],
    "abs of the least int32": lambda b, h, i, j: (WORDS[i] + (j % 2).int()).abs() < 0,
    "a square that wraps": lambda b, h, i, j: ((i - j).int() * 9999).square() < 0,
    "both, of a whole tensor": lambda b, h, i, j: (WORDS.abs() < 0)[i] ^ ((INTS.int() * 20000).square() < 0)[j],
    "infinity as an int": lambda b, h, i, j: (ODD[i] + j).int() < 0,
    "a denormal product": lambda b, h, i, j: TINY[i] * TINY[j] > 0,
    "float64 times": lambda b, h, i, j: TIMES[i] - TIMES[j] > 0.1,
}


@pytest.mark.parametrize("name", MASK_MODS)
def test_mask_functions(name, device):
    sizes = (1, 1, LENGTH, LENGTH)
    mask = bsa.BlockSparseAttention(masks.from_mask_mod(MASK_MODS[name])).to(device).attn_mask
    assert torch.equal(mask.to_dense(*sizes).cpu(), dense(MASK_MODS[name], sizes))


@pytest.mark.parametrize("step", [2**28, -(2**28)])
def test_nested_shifts_never_wrap(step):
    mask = masks.causal()
    for _ in range(8):
        mask = mask.shift(torch.tensor(step))
    assert mask.density(1, 1, 8, 8) == (step > 0)
    with pytest.raises(ValueError, match="nested shifts add up to"):
        masks.causal().shift(step).shift(step).shift(step).shift(step)


def test_nested_shifts_that_cancel_are_exact():
    q, kv = positions(8)
    mask = masks.causal()
    for step in (2**28, -(2**28)) * 4:
        mask = mask.shift(step)
    assert torch.equal(mask.shift(2).to_dense(1, 1, 8, 8)[0, 0], kv <= q + 2)


@pytest.mark.parametrize("kind", ["B", "S"], ids=["mask_mod", "score_mod"])
@pytest.mark.parametrize(("seed", "compiled"), [(0, False), (3, True)])
@pytest.mark.release
def test_random_functions(seed, compiled, kind):
    _, wrong = random_functions.trial(seed, kind, compiled)
    assert not wrong
