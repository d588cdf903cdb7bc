"""A float `attn_mask` and torch's causal objects, against `scaled_dot_product_attention`."""

import copy
import functools
import pickle

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

import torch_bsattn as bsa
from tests.support.reference import BACKENDS, dense_attention, inputs, positions
from tests.support.sdpa import assert_matches, sdpa
from torch_bsattn import _transports, masks

pytestmark = [pytest.mark.default_stack, pytest.mark.release_on_gpu]


@pytest.fixture
def carried(monkeypatch):
    """The tensors that reach the kernels."""
    tensors, call = [], _transports.call
    monkeypatch.setattr(_transports, "call", lambda *args: tensors.extend(args[2]) or call(*args))
    return tensors


def holed(*shape, dtype=torch.float32):
    return torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -torch.inf).to(dtype)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_learned_mask_with_empty_rows_and_rows_of_the_least_float(backend):
    bias = holed(2, 40, 150)
    bias[:, 3], bias[:, 5], bias[:, 7, 20:] = -torch.inf, torch.finfo().min, torch.finfo().min
    ours = functools.partial(bsa.block_sparse_attention, backend=backend)
    got = assert_matches(ours, sdpa, [*inputs(2, 2, 40, 150, 8), bias])
    assert not got[4][bias == -torch.inf].any()


def test_it_is_added_after_the_softcap_and_the_score_mod(device):
    def ours(*tensors):
        return bsa.block_sparse_attention(*tensors, is_causal=True, softcap=2.0, score_mod=lambda s, b, h, q, kv: s * 3)

    def dense(query, key, value, bias):
        q, kv = positions(20, 30)
        return dense_attention(query, key, value, allowed=kv <= q, modify=lambda s: (s / 2).tanh() * 6 + bias)[0]

    tensors = [*inputs(2, 2, 20, 30, 8, dtype=torch.bfloat16), holed(2, 1, 1, 30, dtype=torch.bfloat16)]
    assert_matches(ours, dense, tensors, device)


def test_tiles_at_minus_infinity_are_never_read():
    query, key, value = inputs(1, 1, 1024, 1024, 8)
    q, kv = positions(1024)
    bias = torch.randn(1024, 1024).masked_fill(q // 512 != kv // 512, -torch.inf)
    value[:, :, 512:] = torch.nan
    out = bsa.block_sparse_attention(query, key, value, bias)
    torch.testing.assert_close(out[:, :, :512], sdpa(*(x[:, :, :512] for x in (query, key, value)), bias[:512, :512]))


def test_it_is_neither_copied_nor_expanded_and_a_change_before_the_backward_raises(carried):
    query, key, value = inputs(2, 2, 20, 30, 8)
    bias = holed(2, 1, 1, 30)
    out = bsa.block_sparse_attention(query.requires_grad_(), key, value, bias.expand(2, 2, 20, 30))
    torch.testing.assert_close(out, sdpa(query, key, value, bias))
    assert [x.shape for x in carried[3:]] == [bias.shape] * 2
    assert carried[-1].data_ptr() == bias.data_ptr()
    bias.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_each_repeat_of_an_expanded_tensor_gets_its_own_gradient():
    query, key, value = inputs(2, 2, 20, 30, 8)
    expanded = [key[:1].expand_as(key), value[:1].expand_as(value), torch.randn(30).expand(2, 2, 20, 30)]
    assert_matches(bsa.block_sparse_attention, sdpa, [query, *expanded])


@pytest.mark.both_stacks
def test_compiled_and_checkpointed_under_autocast():
    def mixed(attend, *tensors):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(attend, *tensors, use_reentrant=False)

    ours = torch.compile(functools.partial(mixed, bsa.block_sparse_attention), fullgraph=True, backend="aot_eager")
    assert_matches(ours, functools.partial(mixed, sdpa), [*inputs(2, 2, 20, 30, 8), holed(20, 30)])


def test_the_module_adds_a_frozen_mask_and_a_learned_one_without_joining_them(carried):
    frozen = torch.nn.Parameter(holed(2, 20, 30), requires_grad=False)
    module = pickle.loads(pickle.dumps(copy.deepcopy(bsa.BlockSparseAttention(frozen)))).bfloat16().to("cpu")
    assert not module.state_dict()
    assert repr(module) == "BlockSparseAttention(attn_mask=Tensor([2, 20, 30]))"
    tensors = [*inputs(3, 2, 20, 30, 8), holed(3, 1, 1, 30)]
    assert_matches(module, lambda query, key, value, bias: sdpa(query, key, value, bias + frozen), tensors)
    assert max(x.numel() for x in carried) < 3 * 2 * 20 * 30


@pytest.mark.parametrize(("build", "offset"), [(causal_upper_left, 0), (causal_lower_right, 60)])
def test_torchs_causal_objects_build_no_table(carried, build, offset):
    q, kv = positions(4, 64)
    ours = functools.partial(bsa.block_sparse_attention, attn_mask=build(4, 64))
    assert_matches(ours, functools.partial(sdpa, attn_mask=kv <= q + offset), inputs(2, 2, 4, 64, 8))
    assert all(x.numel() == 1 for x in carried if x.dim() < 3 or not x.is_floating_point())


def test_a_block_mask_of_one_endless_block_fits_any_length():
    one = torch.ones(1, 1, 1, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(one, one[None] - 1, BLOCK_SIZE=2**30, mask_mod=lambda b, h, q, kv: kv <= q)
    tensors = inputs(2, 2, 4, 64, 8)
    expected = bsa.block_sparse_attention(*tensors, masks.causal())
    torch.testing.assert_close(bsa.block_sparse_attention(*tensors, mask), expected)
