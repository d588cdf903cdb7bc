"""The shapes and strides of `scaled_dot_product_attention`, and the modules that call it."""

import functools
import re

import pytest
import torch

import torch_bsattn as bsa
from tests.support.isolated import ROOT
from tests.support.reference import inputs, positions
from tests.support.sdpa import assert_matches, sdpa
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.default_stack

SHAPES = {  # of query, key, value and mask
    "no heads": [(9, 8), (7, 8), (7, 4), ()],
    "heads alone, and one of keys": [(3, 9, 8), (1, 7, 8), (3, 7, 4), (3, 1, 7)],
    "one query for all": [(9, 8), (2, 3, 7, 8), (3, 7, 4), (2, 1, 9, 1)],
    "six axes": [(2, 3, 2, 2, 9, 8), (3, 1, 1, 7, 8), (2, 1, 2, 1, 7, 4), (2, 1, 2, 1, 9, 7)],
    "no example": [(2, 0, 2, 9, 8), (2, 7, 8), (2, 7, 4), (2, 1, 1, 9, 7)],
}


@pytest.fixture
def calls(monkeypatch):
    """The tensors of each call of the kernels."""
    made, call = [], _transports.call
    monkeypatch.setattr(_transports, "call", lambda *args: made.append(args[2]) or call(*args))
    return made


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_leading_axes_broadcast(shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    out = assert_matches(bsa.block_sparse_attention, sdpa, tensors)[0]
    assert bsa.block_sparse_attention(*(x.to("meta") for x in tensors), return_lse=True)[1].shape == out.shape[:-1]


def test_windows_with_a_bool_mask_each_and_unequal_groups(device):
    tensors = [torch.randn(2, 3, heads, 9, 8) for heads in (6, 2, 3)] + [torch.rand(3, 1, 9, 9) < 0.7]
    ours, theirs = (functools.partial(f, enable_gqa=True) for f in (bsa.block_sparse_attention, sdpa))
    assert_matches(ours, theirs, tensors, device)


def test_shared_keys_and_values_are_not_copied(calls):
    query, (_, key, value) = torch.randn(3, 2, 19, 8), inputs(1, 2, 19, 7, 8)
    out = assert_matches(bsa.block_sparse_attention, sdpa, [query, key, value])[0]
    assert torch.equal(bsa.block_sparse_attention(query, key.expand(3, -1, -1, -1), value.expand(3, -1, -1, -1)), out)
    assert [(call[1].shape, call[1].data_ptr()) for call in calls] == [(key.shape, key.data_ptr())] * 3


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 2, 0, 3), (0, 1, 3, 2, 4), (1, 0, 2)])
def test_the_output_has_the_querys_strides(order):
    query = torch.empty(*[2, 3, 4, 5][: len(order) - 1], 8, device="meta").permute(order)
    assert bsa.block_sparse_attention(query, query, query).stride() == query.stride()


@pytest.mark.both_stacks
def test_a_compiled_layer_views_its_output_and_keeps_its_lengths_dynamic():
    def layer(attend, merge, x, bias):
        query, key, value = x.unflatten(-1, (3, 2, 8)).permute(3, 0, 1, 4, 2, 5)
        return merge(attend(query, key, value, bias).transpose(2, 3), (*x.shape[:3], 16))

    ours = functools.partial(layer, bsa.block_sparse_attention, torch.Tensor.view)
    ours = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((9, "default"), (11, "fail_on_recompile")):
        tensors = [torch.randn(4, 3, length, 48), torch.randn(3, 1, length, length)]
        with torch.compiler.set_stance(stance):
            assert_matches(ours, functools.partial(layer, sdpa, torch.reshape), tensors)


@pytest.mark.both_stacks
@pytest.mark.parametrize("is_training", [True, False])
def test_the_manuals_recipe_moves_torchs_encoder_over(calls, is_training):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL | re.MULTILINE)
    (recipe,), names = [block for block in blocks if "def sparse_attention" in block], {}
    exec(recipe[: recipe.index("\nlayer = ")], names)
    layer = torch.nn.TransformerEncoderLayer(16, nhead=2, dim_feedforward=16, dropout=0.0, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, num_layers=2)
    x, is_padding, (q, kv) = torch.randn(2, 20, 16), torch.arange(20) >= torch.tensor([[20], [17]]), positions(20)
    expected = encoder(x, mask=(q - kv).abs() > 4, src_key_padding_mask=is_padding)
    with names["sparse_attention"](masks.sliding_window(left=4, right=4)), torch.set_grad_enabled(is_training):
        got = encoder.train(is_training)(x, src_key_padding_mask=is_padding)
    assert len(calls) == 2
    torch.testing.assert_close(got, expected)
    assert torch.backends.mha.get_fastpath_enabled()
