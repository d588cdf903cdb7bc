"""Masks under torch.compile, and on the xla device, where a tensor is not always what it says."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import torch_bsattn as bsa
from tests.support.isolated import run_python
from tests.support.reference import dense_attention
from torch_bsattn import masks

SHARED = {
    "key_padding": lambda ids: masks.key_padding(ids < 2),
    "documents": masks.documents,
    "a function": lambda ids: masks.from_mask_mod(lambda b, h, q, kv: ids[b, kv] <= ids[b, q]),
}


@pytest.mark.xla
@pytest.mark.parametrize("name", SHARED)
def test_two_layers_share_a_mask_under_openxla(name):
    def model(x, mask):
        hidden = bsa.block_sparse_attention(x, x, x, mask)
        return bsa.block_sparse_attention(hidden, hidden, hidden, mask)

    def results(model, device):
        given = x.to(device).requires_grad_()
        out = model(given, SHARED[name](ids.to(device)))
        return out.cpu(), torch.autograd.grad(out.square().sum(), given)[0].cpu()

    x, ids = torch.randn(2, 2, 128, 32), (torch.arange(128) // torch.tensor([[50], [60]])).int()
    compiled = results(torch.compile(model, backend="openxla", fullgraph=True), "xla")
    torch.testing.assert_close(compiled, results(model, "cpu"), atol=1e-4, rtol=1e-4)


@pytest.mark.xla
def test_ids_that_say_int32_and_hold_more_stay_apart():
    """The last two agree with the first in the low word, and in the hash that one word would be."""
    wide = torch.tensor([7, 7, 7 + 2**32, 7 + 2**32 - 0x61C88647])
    ids = torch.where((wide == 7).to("xla"), wide.int().to("xla"), wide.to("xla"))
    narrow, expected = torch.tensor([7, 7, 0, 1], dtype=torch.int32), wide[:, None] == wide
    assert ids.dtype == torch.int32
    for mask in (masks.documents(ids), masks.from_mask_mod(lambda b, h, q, kv: ids[q] == ids[kv])):
        assert torch.equal(mask.to_dense(1, 1, 4, 4).cpu()[0, 0], expected)
    assert torch.equal(masks.documents(ids, narrow).to_dense(1, 1, 4, 4).cpu()[0, 0], wide[:, None] == narrow)


def test_a_function_that_closes_over_the_length_takes_one_graph():
    def rules(length):
        return lambda b, h, q, kv: (kv <= q) | (kv >= length - 3), lambda s, b, h, q, kv: s + (q - length) / length

    def attend(x):
        mask_mod, score_mod = rules(x.shape[2])
        return bsa.block_sparse_attention(x, x, x, masks.from_mask_mod(mask_mod), score_mod=score_mod)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (20, 21, 47):
        x, (mask_mod, score_mod) = torch.randn(1, 2, length, 8), rules(length)
        options = {"modify": lambda s, f=score_mod, n=length: f(s, 0, 0, torch.arange(n)[:, None], 0)}
        expected, _ = dense_attention(x, x, x, allowed=create_mask(mask_mod, 1, 1, length, length, "cpu"), **options)
        with torch.compiler.set_stance("default" if length == 20 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(x), expected)


@pytest.mark.parametrize(
    "name", ["attention_forward", "attention_backward", "route", "block_sparse_matmul", "sampled_block_matmul"]
)
def test_no_cuda_graph_captures_an_operator(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.torch_bsattn, name).default.tags


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float8_e4m3fn), (torch.float16, torch.float32)])
def test_flex_attention_takes_keys_and_values_of_another_dtype(dtypes):
    query, key, value = (torch.randn(1, 2, 128, 16).to(dtypes[number]) for number in (0, 1, 1))
    out = bsa.flex_attention(query, key, value)
    assert out.dtype == query.dtype
    exact, _ = dense_attention(query.double(), key.double(), value.double())
    assert (out - exact).abs().max() <= 2 * torch.finfo(out.dtype).eps * exact.abs().max()


@pytest.mark.release
def test_dynamo_is_left_alone_until_it_meets_a_mask_function():
    run_python(
        """
        import torch
        from torch._dynamo.variables import BuiltinVariable

        before = BuiltinVariable._make_handler
        import torch_bsattn as bsa

        x = torch.ones(1, 1, 8, 8)
        torch.compile(bsa.BlockSparseAttention(bsa.masks.causal()), backend="eager")(x, x, x)
        assert BuiltinVariable._make_handler is before
        torch.compile(bsa.BlockSparseAttention(score_mod=lambda s, *_: s + 1), backend="eager")(x, x, x)
        assert BuiltinVariable._make_handler is not before
        """
    )
