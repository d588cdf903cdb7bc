"""Softcap, sinks and dropout."""

import functools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_bsattn as bsa
from tests.support import xla_activity
from tests.support.inside import jax_compiles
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

pytestmark = [pytest.mark.default_stack, pytest.mark.release_on_xla, pytest.mark.release_on_gpu]

P = 0.25
CPU = torch.device("cpu")
LARGE = (2, 2, 384, 640)


def seed_all(seed, device=CPU):
    torch.manual_seed(seed)
    if device.type == "xla":
        import torch_xla

        torch_xla.manual_seed(seed)


def capped(softcap):
    return lambda scores: softcap * torch.tanh(scores / softcap)


def next_pattern(device=CPU, shape=(2, 2, 128, 128), p=P, first_key=0):
    """What the next call multiplies each weight by, for up to 128 keys: equal scores on one-hot values."""
    batch, heads, q_len, kv_len = shape
    value = (torch.arange(kv_len)[:, None] == first_key + torch.arange(128)).float().repeat(batch, heads, 1, 1)
    tensors = torch.zeros(batch, heads, q_len, 8), torch.zeros(batch, heads, kv_len, 8), value
    out = bsa.block_sparse_attention(*(x.to(device) for x in tensors), dropout_p=p, backend="xla")
    return (out * kv_len).cpu()[..., : kv_len - first_key]


@functools.cache
def kept(seed, device=CPU, shape=(2, 2, 128, 128), p=P):
    """Which pairs the first call after seeding keeps."""
    parts = []
    for first_key in range(0, shape[3], 128):
        seed_all(seed, device)
        parts.append(next_pattern(device, shape, p, first_key) != 0)
    return torch.cat(parts, -1)


@pytest.mark.parametrize(
    ("backend", "device"),
    [*((backend, CPU) for backend in BACKENDS), pytest.param("auto", torch.device("xla"), marks=pytest.mark.xla)],
    ids=str,
)
def test_all_three_options_together(backend, device):
    """The pattern is read from another backend, mask, length and head width, so none of those may change it."""
    tensors = [*inputs(2, 2, 150, 600, kv_heads=1), torch.tensor([1.5, -0.5])]
    q, kv = positions(150, 600)
    keep = kept(5, device, LARGE)[:, :, :150, :600].double() / (1 - P)
    late = torch.arange(150) >= 10
    mask = masks.sliding_window(left=20, right=400) & masks.documents(late.int(), torch.ones(600, dtype=torch.int32))
    allowed = (kv >= q - 20) & (kv <= q + 400) & late[:, None]
    seed_all(5, device)
    options = {"softcap": 1.5, "dropout_p": P, "backend": backend, "device": device}
    got = check(tensors, mask, allowed, modify=capped(1.5), keep=keep, **options)
    assert not got[0][:, :, :10].any()  # these rows have only their sink
    torch.testing.assert_close(got[1][:, :, :10], tensors[3][:, None].expand(2, 2, 10))


def test_the_gradient_of_bfloat16_sinks_is_summed_in_float32():
    """That sum is taken outside the backends."""
    tensors = [*inputs(1, 4, 2048, width=16, dtype=torch.bfloat16), torch.tensor([3.0, 0.5, -2.0, 6.0]).bfloat16()]
    diagonal = masks.from_blocks(torch.eye(16, dtype=torch.bool), 128)

    def attend(query, key, value, sinks):
        return bsa.block_sparse_attention(query, key, value, diagonal, sinks=sinks, return_lse=True)

    def block_by_block(*leaves):
        blocks = (x[0].unflatten(1, (16, 128)).transpose(0, 1) for x in leaves[:3])
        return [x.transpose(0, 1).flatten(1, 2)[None] for x in dense_attention(*blocks, leaves[3])]

    exact = with_gradients(block_by_block, [x.double() for x in tensors])
    results = zip(with_gradients(attend, tensors), exact, with_gradients(block_by_block, tensors), strict=True)
    for name, result in zip(("out", "lse", "d_query", "d_key", "d_value", "d_sinks"), results, strict=True):
        assert_as_accurate(name, *result, torch.bfloat16)

    # 2048 terms of one sign, of which a bfloat16 sum would lose most.
    sinks = tensors[3].clone().requires_grad_()
    lse = attend(*tensors[:3], sinks)[1]
    lse.sum().backward()
    exact = (sinks.detach().double()[:, None] - lse.detach()[0].double()).exp().sum(1)
    torch.testing.assert_close(sinks.grad.double(), exact, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_huge_scores_under_a_softcap_and_extreme_sinks(backend):
    """One sink takes all the weight, one none, and -inf is no sink at all."""
    query, key, value = inputs(1, 3, 100, dtype=torch.bfloat16)
    tensors = [query * 64, key, value, torch.tensor([200.0, -200.0, -math.inf]).bfloat16()]
    q, kv = positions(100)
    check(tensors, masks.causal().shift(-3), kv <= q - 3, modify=capped(30), softcap=30, backend=backend)


def sigmas(events, probability):
    """How far the count of independent events lies from its mean, along the last axis."""
    count = events.shape[-1]
    return (events.sum(-1) - count * probability) / math.sqrt(count * probability * (1 - probability))


@pytest.mark.parametrize("p", [0.01, 0.9])
def test_the_share_dropped_and_the_scale_of_the_rest(p):
    seed_all(0)
    factors = torch.stack([next_pattern(p=p) for _ in range(8)])
    assert sigmas(factors.flatten() == 0, p).abs() < 4
    rest = factors[factors != 0]
    torch.testing.assert_close(rest, torch.full_like(rest, 1 / (1 - p)))


def test_the_pattern_has_no_structure():
    dropped = ~torch.stack([kept(seed, CPU, LARGE) for seed in (5, 6)])
    for axis, size in enumerate(dropped.shape):  # seeds, examples, heads, queries, keys
        for lag in {1, 2, 8, 128} & set(range(size)):
            both = dropped.narrow(axis, 0, size - lag) & dropped.narrow(axis, lag, size - lag)
            assert sigmas(both.flatten(), P**2).abs() < 5, (axis, lag)
    assert (
        sigmas(
            (dropped[..., :384] & dropped[..., :384].mT)[..., torch.ones(384, 384).bool().triu(1)].flatten(),
            P**2,
        ).abs()
        < 5
    )

    # The hash adds a query's word to a key's, so a weak one would show in the corners of rectangles.
    corners = dropped[..., ::2, ::2] ^ dropped[..., 1::2, ::2] ^ dropped[..., ::2, 1::2] ^ dropped[..., 1::2, 1::2]
    assert sigmas(corners.flatten(), (1 - (1 - 2 * P) ** 4) / 2).abs() < 5

    for lines in (dropped, dropped.mT):  # each row's and column's count is binomial
        deviations = sigmas(lines, P).flatten()
        assert abs(deviations.var() - 1) < 5 * math.sqrt(2 / len(deviations))

    rows = (dropped[0, 0, 0].float() - P) / math.sqrt(P * (1 - P))  # no two rows are alike
    assert (rows @ rows.T / math.sqrt(640)).fill_diagonal_(0).abs().max() < 6


def test_a_probability_of_one_drops_everything_but_the_lse():
    tensors = inputs(2, 2, 128, width=8, v_width=128)
    got = check(tensors, None, None, keep=torch.zeros(()), dropout_p=1.0)
    assert not got[0].any()


def test_the_pattern_follows_the_seed_and_changes_with_each_call(device):
    def two_calls(seed):
        seed_all(seed, device)
        return torch.stack([next_pattern(device), next_pattern(device)])

    first = two_calls(1)
    assert torch.equal(first, two_calls(1))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[0], two_calls(2)[0])


@pytest.mark.xla
def test_on_xla_the_seed_is_the_devices():
    import torch_xla

    def pattern(cpu_seed, xla_seed):
        torch.manual_seed(cpu_seed)
        torch_xla.manual_seed(xla_seed)
        return next_pattern(torch.device("xla"))

    assert torch.equal(pattern(1, 7), pattern(2, 7))
    assert not torch.equal(pattern(1, 7), pattern(1, 8))


def test_the_module_drops_only_in_training():
    tensors, module = inputs(2, 2, 128, width=8, v_width=128), bsa.BlockSparseAttention(dropout_p=P)
    plain = bsa.block_sparse_attention(*tensors)
    assert not torch.equal(module(*tensors), plain)
    state = torch.get_rng_state()
    assert torch.equal(module.eval()(*tensors), plain)
    assert torch.equal(torch.get_rng_state(), state)


def layer(x):
    """Its last operation needs attention's output, so a recomputation cannot stop early."""
    return bsa.block_sparse_attention(x, x * 0.5, x + 1, dropout_p=P).sin()


def two_layers(wrap, device, seed=3):
    """[out, the gradient, the pattern of the next call], with each layer inside `wrap`."""
    x = inputs(q_len=64, width=8)[0].to(device).requires_grad_()
    seed_all(seed, device)
    out = wrap(layer, wrap(layer, x))
    out.sum().backward()
    return torch.stack([out.detach(), x.grad, layer(x.detach())]).cpu()


def directly(function, x):
    return function(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_replays_the_pattern(reentrant, device):
    wrap = functools.partial(checkpoint, use_reentrant=reentrant)
    torch.testing.assert_close(two_layers(wrap, device), two_layers(directly, device))


@pytest.mark.xla
def test_torch_xlas_checkpoint_replays_the_pattern():
    from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

    device = torch.device("xla")
    torch.testing.assert_close(two_layers(xla_checkpoint, device), two_layers(directly, device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_keeps_no_random_state_raises(reentrant, device):
    torch.manual_seed(21 + reentrant + 2 * (device.type == "xla"))  # no earlier forward has drawn from this state
    with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
        two_layers(functools.partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=False), device)


@pytest.mark.xla
@pytest.mark.parametrize("reentrant", [False, True])
def test_forwards_that_a_recomputation_could_not_tell_apart_raise(reentrant):
    x = inputs(q_len=64, width=8)[0].to("xla").requires_grad_()

    def forward():
        torch.manual_seed(11 + reentrant)  # and not the device's generator
        return checkpoint(layer, x, use_reentrant=reentrant).sum()

    forward().backward()
    forward().backward()  # one at a time they are no problem
    first, _ = forward(), forward()
    with pytest.raises(RuntimeError, match=r"torch_xla\.manual_seed"):
        first.backward()


def test_new_patterns_do_not_recompile_on_the_cpu():
    two_layers(directly, CPU)
    before = jax_compiles()
    two_layers(directly, CPU, seed=4)
    assert jax_compiles() == before


@pytest.mark.xla
@pytest.mark.parametrize("wrap", [directly, functools.partial(checkpoint, use_reentrant=False)])
def test_each_step_on_xla_has_a_new_pattern_and_no_recompile_or_read_back(wrap):
    import torch_xla

    x = inputs(q_len=64, width=8)[0].to("xla").requires_grad_()

    def step():
        (gradient,) = torch.autograd.grad(wrap(layer, x).sum(), x)
        torch_xla.sync(wait=True)
        return gradient

    torch_xla.sync(wait=True)
    step()
    with xla_activity.recorded() as activity:
        gradients = [step() for _ in range(3)]
    assert activity == {"executions": 3}
    assert len({tuple(gradient.cpu().flatten().tolist()) for gradient in gradients}) == 3


@pytest.mark.xla
def test_scan_layers_has_a_new_pattern_in_each_layer():
    from torch_xla.experimental.scan_layers import scan_layers

    class Layer(torch.nn.Module):
        """On one-hot values, attention gives its weights. The carry keeps the last two layers'."""

        def __init__(self):
            super().__init__()
            self.zero = torch.nn.Parameter(torch.zeros(1))

        def forward(self, value, ids, older, newer):  # scan carries only floats
            zeros = value * self.zero
            return value, ids, newer, bsa.block_sparse_attention(zeros, zeros, value, masks.documents(ids.int()), P)

    ids, value = torch.arange(64) // 40, torch.eye(64)[None, None]
    same = ids[:, None] == ids
    seed_all(0, torch.device("xla"))
    carry = tuple(x.to("xla") for x in (value, ids.float(), value, value))
    dropped = torch.cat(scan_layers([Layer().to("xla") for _ in range(2)], carry)[2:]).cpu()[:, 0] == 0
    assert dropped[:, ~same].all()
    assert (sigmas(dropped[:, same], P).abs() < 4).all()
    assert sigmas(dropped.all(0)[same], P**2).abs() < 4


def weights(value):
    """On one-hot values the output is the weights, and so shows which pattern the backward must have used."""
    zeros = torch.zeros_like(value[..., :8])
    return bsa.block_sparse_attention(zeros, zeros, value, dropout_p=P)


def checkpointed_weights(value):
    return checkpoint(weights, value, use_reentrant=False)


@pytest.mark.newest_stack
@pytest.mark.release
def test_torch_compile(device):
    torch.compiler.reset()
    on_xla = device.type == "xla"
    layers = [weights, weights, weights if on_xla else checkpointed_weights]
    compiled = torch.compile(
        lambda a, b, c: (layers[0](a), layers[1](b), layers[2](c)),
        fullgraph=True,
        backend="openxla" if on_xla else "inductor",
    )
    seen = []
    for call in range(2):
        values = [torch.eye(32)[None, None].to(device).requires_grad_() for _ in layers]
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            outs = compiled(*values)
        torch.autograd.backward(outs, [torch.ones(1, 1, 32, 32).to(device)] * 3)
        for out, value in zip(outs, values, strict=True):
            torch.testing.assert_close(value.grad.cpu()[..., 0], out.detach().cpu().sum(2))
            seen.append(tuple(out.cpu().flatten().tolist()))
    assert len(set(seen)) == 6


@pytest.mark.xla
@pytest.mark.libtpu
def test_a_checkpoint_inside_openxla_raises_as_for_any_random_operation():
    torch.compiler.reset()
    compiled = torch.compile(checkpointed_weights, fullgraph=True, backend="openxla")
    with pytest.raises(AssertionError, match="Backend not supported for xla") as caught:
        compiled(torch.eye(32)[None, None].to("xla").requires_grad_())

    # The traceback keeps the compiler's fake tensors alive, and check_tpu must not take them for real ones.
    x = torch.ones(8).to("xla")
    assert bsa.check_tpu(lambda: x + 1).fits
    del caught


def test_vmap_gives_each_example_its_own_pattern_or_all_the_same():
    x = inputs(q_len=64, width=8)[0].expand(2, 1, 1, 64, 8)
    assert not torch.equal(*torch.vmap(layer, randomness="different")(x))
    assert torch.equal(*torch.vmap(layer, randomness="same")(x))
