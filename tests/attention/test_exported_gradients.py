"""`.backward()` through exported programs, which name the operators and hold no autograd Function."""

import io

import pytest
import torch

import torch_bsattn as bsa
from tests.support.reference import assert_as_accurate, dense_attention, inputs, positions, with_gradients
from torch_bsattn import masks

ROWS, COLS = torch.tensor([0, 2, 1, 2]), torch.tensor([1, 0, 1, 2])


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def stored(function, tensors, strict=False):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Calls(function), tuple(tensors), strict=strict), file)
    file.seek(0)
    return torch.export.load(file).module()


def assert_dense_results(attend, tensors, allowed):
    def dense(*leaves):
        return dense_attention(*leaves, allowed=allowed)

    exact = with_gradients(dense, [x.double() for x in tensors])
    for number, three in enumerate(zip(*(with_gradients(f, tensors) for f in (attend, dense)), exact, strict=True)):
        assert_as_accurate(f"result {number}", three[0], three[2], three[1], torch.float32)


@pytest.mark.parametrize("strict", [False, True])
def test_attention_with_sinks_and_a_mask_of_tensors(strict):
    def attend(query, key, value, sinks):
        mask = masks.documents(torch.arange(70) // 30)
        return bsa.block_sparse_attention(query, key, value, mask, sinks=sinks, return_lse=True)

    q, kv = positions(70)
    tensors = [x.requires_grad_() for x in (*inputs(1, 2, 70, width=16), torch.tensor([0.5, -1.0]))]
    assert_dense_results(stored(attend, tensors, strict), tensors, q // 30 == kv // 30)


def released(query, key, value):
    """The call that a program exported by release 0.1.0 holds."""
    static = ('["le", "kv", "q"]', '["from", 0, "score"]', None, None, 0.0, "auto", "", "")
    return torch.ops.torch_bsattn.attention.default(query, key, value, None, [], *static)


def test_the_released_operator_keeps_its_schema_and_has_gradients():
    assert str(torch.ops.torch_bsattn.attention.default._schema) == (
        "torch_bsattn::attention(Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor[] operands, str mask, "
        "str score_mod, float? scale, float? softcap, float dropout_p, str backend, str placement, str bools) "
        "-> (Tensor, Tensor)"
    )
    q, kv = positions(70)
    tensors = inputs(1, 2, 70, width=16)
    for attend in (stored(released, tensors), torch.compile(released, fullgraph=True, backend="aot_eager")):
        assert_dense_results(attend, tensors, kv <= q)
    with torch.inference_mode():
        batched = torch.vmap(released)(*(x[None] for x in tensors))
    torch.testing.assert_close([x[0] for x in batched], list(dense_attention(*tensors, allowed=kv <= q)))


def test_double_backward_still_raises():
    tensors = [x.requires_grad_() for x in inputs(1, 2, 70, width=16)]
    (grad,) = torch.autograd.grad(released(*tensors)[0].sum(), tensors[0], create_graph=True)
    with pytest.raises(RuntimeError, match="does not support double backward"):
        grad.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_the_two_matmuls(strict):
    def sparse(left, right, dense, rows, cols):
        blocks = bsa.sampled_block_matmul(left, right, rows, cols, block_size=8)
        return bsa.block_sparse_matmul(blocks, rows, cols, dense, num_rows=24)

    def masked(left, right, dense, rows, cols):
        layout = torch.zeros(3, 3).index_put((rows, cols), torch.ones(()))
        return (left @ right * torch.kron(layout, torch.ones(8, 8))) @ dense

    tensors = [torch.randn(shape, requires_grad=True) for shape in ((24, 5), (5, 24), (24, 7))]
    d_out = torch.randn(24, 7)
    arguments = (*tensors, ROWS, COLS)
    got, wanted = (
        torch.autograd.grad(f(*arguments), tensors, d_out) for f in (stored(sparse, arguments, strict), masked)
    )
    torch.testing.assert_close(got, wanted)
