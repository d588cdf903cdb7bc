"""`score_mod` against dense attention in float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import torch_bsattn as bsa
from tests.support.mask_mods import compilations, on_dense
from tests.support.reference import BACKENDS, check, dense_attention, inputs, positions
from torch_bsattn import masks

pytestmark = [pytest.mark.default_stack, pytest.mark.release_on_gpu]

BATCH, HEADS, LENGTH = 2, 2, 160
GENERATOR = torch.Generator().manual_seed(0)
SLOPES = torch.tensor([0.25, 0.02])
PER_TOKEN = torch.randn(BATCH, LENGTH, generator=GENERATOR)
BUCKETS = torch.randn(HEADS, 8, generator=GENERATOR)
TIME = 2**50 + torch.randint(9, (BATCH, LENGTH), generator=GENERATOR).cumsum(1)


def alibi(score, b, h, q, kv):
    return score + SLOPES[h] * (kv - q)


def everything(score, b, h, q, kv):
    """ALiBi, decay with int64 time, a per-token term that torch works out, and a short table of distances."""
    decay = torch.exp(-(TIME[b, q] - TIME[b, kv]).abs() / 300)
    bucket = (q - kv).abs().clamp(max=7)
    score = alibi(score * decay, b, h, q, kv)
    score += torch.erf(PER_TOKEN[b, kv])
    return score + BUCKETS[h, bucket]


def functions(score, b, h, q, kv):
    distance = (q - kv).abs()
    smooth = F.softplus(score) + torch.sigmoid(3 * score) + F.logsigmoid(score) + F.silu(score) + score.tanh()
    kinked = score.relu() + F.leaky_relu(score, 0.2) + score.clamp(-1, 1) + score.sign() * score.square()
    powers = torch.exp2(-(h + 1) * 2.0) * distance**0.5 + 0.9**distance + (1 + score.abs()).rsqrt()
    logs = torch.log1p(distance) - torch.log2(distance + 2.0) + (distance / 8).ceil() % 3 + (kv - q) // 7 / 9
    return ((smooth + kinked) / 4 + powers + logs).to(score.dtype)


def masking(score, b, h, q, kv):
    """Leaves the first rows with no key at all."""
    return torch.where(q - kv > 3, score, -float("inf"))


def undefined_where_masked(score, b, h, q, kv):
    return score / torch.sqrt(q - kv + 1.0) - torch.log(q - kv + 1.0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_on_every_backend_after_the_softcap(backend):
    q, kv = positions(LENGTH)
    tensors = inputs(BATCH, HEADS, LENGTH, width=16, kv_heads=1)

    def modify(scores):
        return on_dense(everything)(2 * torch.tanh(scores / 2))

    check(tensors, masks.causal(), kv <= q, modify=modify, score_mod=everything, softcap=2.0, backend=backend)


@pytest.mark.parametrize("score_mod", [functions, masking], ids=lambda fn: fn.__name__)
def test_output_and_gradients(score_mod):
    check(inputs(1, HEADS, 64, width=8), None, None, modify=on_dense(score_mod), score_mod=score_mod)


def test_what_is_masked_may_be_undefined():
    q, kv = positions(64)
    defined = on_dense(lambda score, b, h, q, kv: undefined_where_masked(score, b, h, q, torch.minimum(q, kv)))
    check(inputs(1, 1, 64, width=8), masks.causal(), kv <= q, modify=defined, score_mod=undefined_where_masked)


def test_captured_values_are_never_stale_and_compile_nothing(device):
    """Changed in place, derived anew, and bound to a new tensor; with a mask's operands and dropout's seed."""
    tensors = inputs(1, HEADS, 64, width=8)
    moved = [x.to(device) for x in tensors]
    slopes, valid = SLOPES.clone(), torch.arange(64) % 5 > 0

    def score_mod(score, b, h, q, kv):
        return score * gain + (2 * slopes)[h] * (kv - q)

    module = bsa.BlockSparseAttention(masks.key_padding(valid), dropout_p=1e-12, score_mod=score_mod)
    counts = []
    for step in range(3):
        gain = torch.tensor(float(step))
        slopes /= 2
        out = module(*moved)
        counts.append(compilations(device))
        torch.testing.assert_close(out.cpu(), dense_attention(*tensors, allowed=valid, modify=on_dense(score_mod))[0])
    assert counts[2] == counts[1]


@pytest.mark.both_stacks
@pytest.mark.release
def test_a_module_is_copied_pickled_and_compiled():
    tensors = [x.requires_grad_() for x in inputs(BATCH, HEADS, LENGTH, width=16, kv_heads=1)]
    module = bsa.BlockSparseAttention(is_causal=True, enable_gqa=True, softcap=2.0, score_mod=everything)

    def results(attend):
        out = attend(*tensors)
        return out, *torch.autograd.grad(out.square().sum(), tensors)

    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        torch.testing.assert_close(results(twin), results(module))


@pytest.mark.both_stacks
def test_a_compiled_function_follows_its_python_numbers():
    def attend(query, key, value, slope, reach):
        def score_mod(score, b, h, q, kv):
            return score - slope * (q - kv).clamp(max=reach)

        return bsa.block_sparse_attention(query, key, value, score_mod=score_mod)

    tensors, compiled = inputs(1, 1, 16, width=8), torch.compile(attend, fullgraph=True, backend="aot_eager")
    for numbers in ((0.5, 2), (0.25, 3)):
        assert torch.equal(compiled(*tensors, *numbers), attend(*tensors, *numbers))


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, q, kv: s + torch.ones(128)[s.long()], ValueError, "an index that depends on the score"),
        (lambda s, b, h, q, kv: torch.i0(s) + 1, ValueError, "needs i0"),
        (lambda s, b, h, q, kv: s + TIME[b, q] * TIME[b, kv], ValueError, r"int64.*\.int\(\)"),
        (lambda s, b, h, q, kv: s if q > kv else -s, TypeError, "score_mod.*control flow"),
        (lambda s, b, h, q, kv: s + SLOPES, ValueError, r"returns shape \[2\]"),
        (lambda s, b, h, q, kv: s + torch.ones(9)[kv], ValueError, "axis of size 9 out"),
        (lambda b, h, q, kv: q > kv, TypeError, r"takes \(b, h, q, kv\); pass a function of \(score, b"),
        (lambda s, b, h, q, kv: s + torch.randn(()), TypeError, "random numbers"),
        (lambda s, b, h, q, kv: F.dropout(s, 0.5), TypeError, r"random numbers \(bernoulli\)"),
        (lambda s, b, h, q, kv: s + kv.float().uniform_(), TypeError, "random numbers"),
        (lambda s, b, h, q, kv: s.sub_(s.detach() / 2), TypeError, "in place a tensor whose gradient it has stopped"),
        (torch.ones(3), TypeError, "is a Tensor"),
    ],
)
def test_what_the_kernels_cannot_do_is_an_error(score_mod, error, message):
    with pytest.raises(error, match=message):
        bsa.block_sparse_attention(*inputs(1, HEADS, 64, width=8), score_mod=score_mod)


@pytest.mark.libtpu
@pytest.mark.xla
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_every_function_compiles_for_the_tpu(chip):
    tensors = [x.to("xla").requires_grad_() for x in inputs(BATCH, HEADS, 128, width=128, dtype=torch.bfloat16)]

    def score_mod(score, *places):
        return masking(functions(everything(score, *places), *places), *places)

    def step():
        return torch.autograd.grad(bsa.block_sparse_attention(*tensors, score_mod=score_mod).sum(), tensors)

    report = bsa.check_tpu(step, chip=chip)
    assert len(report.kernels) >= 2
    assert report.host_transfers == 0
