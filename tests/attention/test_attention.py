"""Output, lse and gradients against dense references, on every backend and transport.

A new shape, dtype or kind of mask compiles new kernels, and new values do not. So these tests share what they can.
"""

import pytest
import torch

import torch_bsattn as bsa
from tests.support.reference import BACKENDS, check, inputs, positions
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack
# A GPU's users have the newest JAX.
every_backend = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[pytest.mark.newest_stack] * (name == "pallas_gpu")) for name in BACKENDS]
)
BF16, FP16 = torch.bfloat16, torch.float16


def same(q_ids, kv_ids):
    return q_ids[..., None, :, None] == kv_ids[..., None, None, :]


def runs(*lengths):
    return torch.repeat_interleave(torch.arange(len(lengths)), torch.tensor(lengths))


@every_backend
def test_ragged_causal_edge(backend, device):
    q, kv = positions(1025)
    check(
        inputs(1, 1, 1025, width=64, dtype=BF16),
        None,
        kv <= q,
        is_causal=True,
        backend=backend,
        device=device,
    )


@every_backend
@pytest.mark.release_on_xla
@pytest.mark.parametrize(
    ("q_len", "kv_len", "dtype"), [(128, 600, torch.float32), (1, 200, torch.float32), (130, 1, FP16)], ids=str
)
def test_padding_gets_no_weight(backend, device, q_len, kv_len, dtype):
    check(inputs(1, 1, q_len, kv_len, dtype=dtype), None, None, backend=backend, device=device)


@every_backend
@pytest.mark.release_on_xla
def test_narrow_heads_without_lse_in_the_loss(backend, device):
    tensors = inputs(1, 8, 192, width=16, dtype=FP16)
    check(tensors, None, None, scale=0.4, use_lse=False, backend=backend, device=device)


def check_documents(q_ids, kv_ids, backend, device):
    """Of 300 queries and 500 keys, in two examples."""
    q_ids, kv_ids = q_ids.expand(2, 300), kv_ids.expand(2, 500)
    mask = masks.documents(q_ids.to(device), kv_ids.to(device))
    return check(inputs(2, 1, 300, 500), mask, same(q_ids, kv_ids), backend=backend, device=device)


@every_backend
@pytest.mark.release_on_xla
def test_cross_attention_with_ids_that_differ_above_32_bits(backend, device):
    labels = torch.tensor([3 << 32, -3, (1 << 32) - 3])
    q_ids = labels[torch.stack([runs(100, 30, 170), runs(200, 90, 10)])]
    kv_ids = labels[torch.stack([runs(129, 300, 71), runs(5, 5, 490).flip(0)])]
    check_documents(q_ids, kv_ids, backend, device)


@every_backend
@pytest.mark.release_on_xla
def test_empty_rows(backend, device):
    empty = torch.zeros(300, dtype=torch.bool)
    empty[5] = empty[128:256] = True
    out, lse, d_query, *_ = check_documents(empty.long(), runs(500), backend, device)
    assert not out[:, :, empty].any()
    assert not d_query[:, :, empty].any()
    assert (lse[:, :, empty] == -torch.inf).all()


@every_backend
@pytest.mark.release_on_xla
def test_unseen_keys(backend, device):
    *_, d_key, d_value = check_documents(2 * runs(60, 240), runs(50, 350, 100), backend, device)
    assert not d_key[:, :, 50:400].any()
    assert not d_value[:, :, 50:400].any()


@every_backend
@pytest.mark.release_on_xla
def test_documents_with_one_key(backend, device):
    check_documents(runs(76, 34, 190), runs(1, 1, 1, 497), backend, device)


@every_backend
@pytest.mark.release_on_xla
def test_queries_before_the_first_key(backend, device):
    q, kv = positions(2048, 1024)
    mask = masks.causal().shift(-1024)
    out, *_ = check(inputs(1, 1, 2048, 1024, 16), mask, kv <= q - 1024, backend=backend, device=device)
    assert not out[:, :, :1024].any()


@every_backend
@pytest.mark.release_on_xla
def test_grouped_heads_of_unequal_widths(backend, device):
    q, kv = positions(256)
    mask = (masks.sliding_window(left=40) | masks.global_tokens(3)) & masks.causal()
    allowed = ((q - kv <= 40) | (q < 3) | (kv < 3)) & (kv <= q)
    tensors = inputs(1, 8, 256, width=192, kv_heads=2, v_width=128, dtype=BF16)
    check(tensors, mask, allowed, backend=backend, device=device)


@every_backend
@pytest.mark.release_on_xla
def test_blocks_per_example_and_head_or_a_window(backend, device):
    q, kv = positions(300)
    layout = torch.rand(2, 2, 7, 15, generator=torch.Generator().manual_seed(0)) < 0.3
    mask = (masks.sliding_window(left=9) | masks.from_blocks(layout.to(device), (48, 20))) & masks.causal()
    allowed = ((q - kv <= 9) | layout[:, :, q // 48, kv // 20]) & (kv <= q)
    check(inputs(2, 2, 300, kv_heads=1), mask, allowed, backend=backend, device=device)


@every_backend
@pytest.mark.release_on_xla
def test_blocks_that_are_whole_tiles(backend, device):
    (q, kv), layout = positions(384), torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 1]]).bool()
    mask, allowed = masks.from_blocks(layout, 128) & masks.causal(), layout[q // 128, kv // 128] & (kv <= q)
    check(inputs(q_len=384), mask, allowed, backend=backend, device=device)


@every_backend
@pytest.mark.release_on_xla
def test_large_logits(backend, device):
    """The online softmax rescales as the maximum moves, and the scale is applied in float32."""
    query, key, value = inputs(1, 1, 128, 600, dtype=BF16)
    check([query * 40, key, value], None, None, backend=backend, device=device)


@every_backend
@pytest.mark.release_on_xla
def test_large_logits_in_float32(backend, device):
    query, key, value = inputs(1, 1, 128, 600)
    if backend == "pallas_gpu" and device.type == "cpu":
        # Its kernels differ in their tiles, and some CPUs round a product by its shape. These products are exact.
        query, key = ((x * 16).round() / 16 for x in (query, key))
    check([query * 40, key, value], None, None, backend=backend, device=device)


@every_backend
def test_rows_whose_scores_are_all_huge(backend):
    """As under a float mask: a third of the rows get -1e9 and a third the lowest number, and the scores round away."""
    dtype, kv_len = (torch.float32, 600) if backend == "xla" else (BF16, 200)  # of which the logits are in base 2
    q, kv = positions(70, kv_len)
    bias = torch.tensor([0, -1e9, torch.finfo(dtype).min]).to(dtype).float()[q[:, 0] % 3]

    def modify(scores):
        """float64 would keep a score beside -1e9, so it is dropped here, and its gradient kept."""
        return scores - scores.detach() * (bias != 0)[:, None] + bias[:, None].to(scores.dtype)

    options = {"score_mod": lambda score, b, h, i, j: score + bias[i], "modify": modify, "backend": backend}
    got = check(inputs(1, 1, 70, kv_len, dtype=dtype), masks.causal().shift(100), kv <= q + 100, **options)
    assert got[2].float().abs().amax(-1).min() > 0


@every_backend
def test_products_that_are_all_huge(backend):
    """Of both signs, with no score_mod, in a full tile and in a partial one. Powers of two keep the products exact."""
    query, key, value = inputs(1, 1, 128, 600, dtype=BF16)
    query[:], key[..., 0] = 0, 2.0**15
    query[..., 0] = torch.tensor([-(2.0**17), 2.0**17] * 64)
    check([query, key, value], None, None, backend=backend)


@pytest.mark.parametrize(("backend", "scale"), [*((backend, -0.3) for backend in BACKENDS), ("auto", 0.0)])
def test_a_scale_that_is_not_positive(backend, scale):
    q, kv = positions(40)
    check([*inputs(q_len=40), torch.tensor([0.5])], masks.causal(), kv <= q, scale=scale, backend=backend)


@pytest.mark.release_on_xla
def test_a_changing_batch(device):
    for lengths in ([100, 130], [7, 0, 129]):
        valid = torch.arange(130) < torch.tensor(lengths)[:, None]
        mask = masks.key_padding(valid.to(device))
        check(inputs(len(lengths), 1, 16, 130), mask, valid[:, None, None], device=device)


def test_layouts_give_the_contiguous_result(device):
    def attend(*tensors):
        leaves = [tensor.requires_grad_() for tensor in tensors]
        out = bsa.block_sparse_attention(*leaves, is_causal=True)
        return [x.cpu() for x in (out, *torch.autograd.grad(out, leaves, out.detach().mT.contiguous().mT))]

    fused = torch.randn(1, 64, 2, 3 * 16, generator=torch.Generator().manual_seed(0)).to(device)
    query, key, value = fused.transpose(1, 2).chunk(3, -1)
    misaligned = torch.cat([value.new_zeros(1), value.flatten()])[1:].view(value.shape)
    views = [query.contiguous().mT.contiguous().mT, key[:, :1].expand(key.shape), misaligned]
    for tensors in ((query, key, value), views):
        got = attend(*(x.detach() for x in tensors))
        wanted = attend(*(x.detach().clone(memory_format=torch.contiguous_format) for x in tensors))
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@every_backend
@pytest.mark.parametrize(
    ("batch", "heads", "q_len", "kv_len"), [(0, 2, 4, 4), (1, 0, 4, 4), (1, 2, 0, 4), (1, 2, 4, 0)]
)
def test_zero_lengths_behave_as_in_pytorch(backend, device, batch, heads, q_len, kv_len):
    shapes = [(batch, heads, q_len, 16), (batch, heads, kv_len, 16), (batch, heads, kv_len, 24)]
    leaves = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
    out, lse = bsa.block_sparse_attention(*leaves, is_causal=True, return_lse=True, backend=backend)
    wanted = torch.nn.functional.scaled_dot_product_attention(*(torch.ones(shape) for shape in shapes))
    assert torch.equal(out.cpu(), wanted)
    assert torch.equal(lse.cpu(), torch.full(wanted.shape[:3], -torch.inf))
    for grad, shape in zip(torch.autograd.grad(out.sum(), leaves), shapes, strict=True):
        assert torch.equal(grad.cpu(), torch.zeros(shape))
