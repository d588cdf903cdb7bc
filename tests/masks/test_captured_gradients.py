"""A `score_mod` gives gradients to whatever it captures, through any of torch's pointwise functions."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_bsattn as bsa
from tests.support.captures import check_captures, random
from tests.support.reference import inputs, positions
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack

B, H, L = 2, 2, 48
BUCKETS = torch.randint(40, (L, L), generator=torch.manual_seed(0))
GROUPS = torch.randint(6, (B, L), generator=torch.manual_seed(1))


def t5_bucket(distance):
    far = 8 + (torch.log(distance.clamp(min=1) / 8) / math.log(128 / 8) * 8).long()
    return torch.where(distance < 8, distance, far.clamp(max=15))


# name: (the shapes of what it captures, the score_mod of those)
CAPTURES = {
    "a scalar": ([()], lambda t: lambda s, b, h, q, kv: s * t.exp() - t * (q - kv).abs() / 9),
    "T5's buckets": ([(16, H)], lambda t: lambda s, b, h, q, kv: s + t[t5_bucket((q - kv).abs()), h]),
    "a table of a table": ([(H, 40)], lambda t: lambda s, b, h, q, kv: s + t[h, BUCKETS[q, kv]]),
    "pairs of groups": ([(6, 6)], lambda t: lambda s, b, h, q, kv: s + t[GROUPS[b, q], GROUPS[b, kv]]),
    "a forget gate": (
        [(B, H, L)],
        lambda t: lambda s, b, h, q, kv: s + (c := F.logsigmoid(t).cumsum(2))[b, h, q] - c[b, h, kv],
    ),
    "a value for each query and distance": (
        [(B, H, L, 12)],
        lambda t: lambda s, b, h, q, kv: s + t[b, h, q, (q - kv).clamp(0, 11)],
    ),
    "a short dot": ([(L, 3), (H, L, 3)], lambda x, y: lambda s, b, h, q, kv: s + torch.dot(x[q], y[h, kv])),
    "distances in space": ([(L, 2)], lambda x: lambda s, b, h, q, kv: s - torch.linalg.vector_norm(x[q] - x[kv])),
    "one read twice, and one detached": (
        [(L,), (H,)],
        lambda x, y: lambda s, b, h, q, kv: s * x[q].sigmoid() + x[kv] * y[h].detach() + y[h] * 0,
    ),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_captured(name):
    shapes, make = CAPTURES[name]
    q, kv = positions(L)
    check_captures(make, inputs(B, H, L, width=8), random(*shapes), masks.causal(), kv <= q)


@pytest.mark.release_on_xla
def test_a_table_in_16_bits_is_summed_in_float32(device):
    tensors, tables = inputs(B, H, L, width=8, dtype=torch.bfloat16), random((H, 2 * L), dtype=torch.bfloat16)
    check_captures(lambda t: lambda s, b, h, q, kv: s + t[h, q - kv + L], tensors, tables, device=device)


FUNCTIONS = {
    "periodic": lambda x: x.sin() + (3 * x).cos() + (x.tanh()).tan(),
    "inverse": lambda x: (x.tanh() / 2).asin() + (x.tanh() / 2).acos() * x.atan() + torch.atan2(x, x.square() + 1),
    "hyperbolic": lambda x: (x / 4).sinh() + (x / 4).cosh() + x.asinh() + (x.tanh() / 2).atanh() + (x / 4).expm1(),
    "gaussian": lambda x: x.erf() + x.erfc() * x + F.gelu(x) + F.gelu(x, approximate="tanh"),
    "activations": lambda x: F.elu(x) + F.mish(x) + F.hardswish(x) + F.selu(x) + F.softshrink(x) + F.relu6(x),
    "of two": lambda x: torch.logaddexp(x, -x) + torch.hypot(x, x.cos()) + torch.lerp(x, x.sin(), 0.7),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_the_score(name):
    def make(t):
        return lambda s, b, h, q, kv: FUNCTIONS[name](s + t[kv]) / 4

    check_captures(make, inputs(1, H, L, width=8), random((L,)))


def test_a_table_too_short_for_a_pair_that_attends_is_an_error_but_not_for_one_that_is_masked():
    tensors, table = inputs(1, 1, L, width=8), torch.randn(40)

    def score_mod(score, b, h, q, kv):
        return score + table[q - kv]

    with pytest.raises(ValueError, match="40"):
        bsa.block_sparse_attention(*tensors, is_causal=True, score_mod=score_mod)
    assert bsa.block_sparse_attention(*tensors, masks.sliding_window(left=39), score_mod=score_mod).isfinite().all()
