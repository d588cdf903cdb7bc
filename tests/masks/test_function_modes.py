"""Mask and score functions under torch's modes: gradients on and off, custom Functions, and the compiler."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import torch_bsattn as bsa
from tests.support.mask_mods import dense, on_dense
from tests.support.reference import check, dense_attention, inputs, positions
from torch_bsattn import masks

pytestmark = pytest.mark.newest_stack

LENGTH = 24
TOKENS = torch.arange(LENGTH) % 4


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


EAGER_AND_COMPILED = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


def with_gradient(attend):
    query, key, value = inputs(1, 1, LENGTH, width=8)
    out = attend(query.requires_grad_(), key, value)
    return out, *torch.autograd.grad(out.square().sum(), query)


def test_a_compiled_mask_follows_its_python_numbers():
    """From the second call on, torch.compile takes them for symbols."""

    def rule(n, x):
        return lambda b, h, i, j: ((TOKENS[j] != n) & (i - j <= n) & (x > (j - i) / 4)) | (n == TOKENS[i] - j)

    attend = compiled(lambda n, x, *tensors: bsa.block_sparse_attention(*tensors, masks.from_mask_mod(rule(n, x))))
    tensors = inputs(1, 1, LENGTH, width=8)
    for numbers in ((2, 0.5), (3, 1.5), (0, 2.5)):
        wanted, _ = dense_attention(*tensors, allowed=dense(rule(*numbers), (1, 1, LENGTH, LENGTH)))
        torch.testing.assert_close(attend(*numbers, *tensors), wanted)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@EAGER_AND_COMPILED
@pytest.mark.parametrize("function", [StraightThrough, Reversed])
def test_a_custom_function_of_the_score_is_refused(function, wrap):
    def attend(*tensors):
        return bsa.block_sparse_attention(*tensors, score_mod=lambda s, b, h, i, j: function.apply(2 * s) + 1)

    with pytest.raises((TypeError, torch._dynamo.exc.Unsupported), match=r"autograd\.Function.*detach"):
        with_gradient(wrap(attend))


def test_a_custom_function_is_fine_where_its_backward_is_not_needed():
    def attend(score_mod, *tensors):
        return bsa.block_sparse_attention(*tensors, score_mod=score_mod)

    tensors = inputs(1, 1, LENGTH, width=8)
    wanted, _ = dense_attention(*tensors, modify=lambda s: s.clamp(-1, 1))
    torch.testing.assert_close(attend(lambda s, b, h, i, j: StraightThrough.apply(s), *tensors), wanted)
    q, kv = positions(LENGTH)
    options = {"score_mod": lambda s, b, h, i, j: s + StraightThrough.apply((i - j) / 8)}
    check(tensors, None, None, modify=lambda s: s + ((q - kv) / 8).clamp(-1, 1), **options)


def gated(s, b, h, i, j):
    with torch.no_grad():
        gate = s.sigmoid()
    return s * gate


def gated_in_inference_mode(s, b, h, i, j):
    with torch.inference_mode():
        gate = s.sigmoid()
    return s * gate.clone()


def straight_through(s, b, h, i, j):
    return s + (s.clamp(-1, 1) - s).detach()


@pytest.mark.parametrize("score_mod", [gated, gated_in_inference_mode, straight_through])
def test_no_gradient_flows_where_torch_stops_it(score_mod):
    check(inputs(1, 1, LENGTH, width=8), None, None, modify=lambda s: score_mod(s, 0, 0, 0, 0), score_mod=score_mod)


def test_nor_under_the_compiler():
    got = with_gradient(compiled(lambda *tensors: bsa.block_sparse_attention(*tensors, score_mod=gated)))
    torch.testing.assert_close(got, with_gradient(lambda *x: dense_attention(*x, modify=on_dense(gated))[0]))


def same_token(b, h, i, j):
    return TOKENS[i] == TOKENS[j]


BLOCK_MASK = create_block_mask(same_token, None, None, LENGTH, LENGTH, device="cpu")


@pytest.mark.parametrize(
    "attend",
    [
        lambda *x: bsa.block_sparse_attention(*x, BLOCK_MASK),
        lambda *x: bsa.block_sparse_attention(*x, masks.from_mask_mod(same_token)),
        lambda *x: bsa.block_sparse_attention(*x, score_mod=lambda s, *at: s.where(same_token(*at), -torch.inf)),
    ],
    ids=["BlockMask", "from_mask_mod", "score_mod"],
)
def test_one_graph_around_a_checkpoint(attend):
    got = with_gradient(compiled(lambda *tensors: checkpoint(attend, *tensors, use_reentrant=False)))
    allowed = TOKENS[:, None] == TOKENS
    torch.testing.assert_close(got, with_gradient(lambda *x: dense_attention(*x, allowed=allowed)[0]))


def test_a_mask_is_built_after_the_default_device_was_unset():
    def density():
        torch.set_default_device("cpu")
        torch.set_default_device(None)
        return masks.from_mask_mod(lambda b, h, i, j: j <= i + torch.tensor(1)).density(1, 1, 4, 4)

    with ThreadPoolExecutor(1) as pool:  # what it leaves behind belongs to the thread
        assert pool.submit(density).result() == 13 / 16
