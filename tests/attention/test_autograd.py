"""The function and module under PyTorch's transforms. One shape serves them all, so it compiles once."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_bsattn as bsa
from jax_kernels import attention
from tests.support.reference import dense_attention, inputs, positions
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.release_on_xla

LENGTH = 160
IDS = torch.stack([torch.arange(LENGTH) // 50, torch.arange(LENGTH) // 70])


def attend(query, key, value, ids=IDS):
    return bsa.block_sparse_attention(query, key, value, masks.sliding_window(left=20) & masks.documents(ids))


def leaves(device="cpu", seed=0):
    return [x.to(device).requires_grad_() for x in inputs(2, 2, LENGTH, width=16, seed=seed)]


def results(fn, tensors):
    out = fn(*tensors)
    out.square().sum().backward()
    return [x.detach().cpu() for x in (out, *(tensor.grad for tensor in tensors))]


def expected(seed=0, ids=IDS):
    q, kv = positions(LENGTH)
    allowed = (kv <= q) & (q - kv <= 20) & (ids[:, None, :, None] == ids[:, None, None, :])
    tensors = [x.detach().double().requires_grad_() for x in leaves(seed=seed)]
    return [x.float() for x in results(lambda *xs: dense_attention(*xs, allowed=allowed)[0], tensors)]


def test_the_backward_runs_its_own_kernel_and_not_the_forward(monkeypatch):
    called, call = [], _transports.call
    monkeypatch.setattr(_transports, "call", lambda fn, *args: called.append(fn) or call(fn, *args))
    torch.testing.assert_close(results(attend, leaves()), expected())
    assert called == [attention.forward, attention.backward]


def test_the_backward_uses_the_mask_values_that_the_forward_saw(device):
    ids = IDS.clone().to(device)

    def attend_then_change(*tensors):
        out = attend(*tensors, ids)
        ids.zero_()
        return out

    torch.testing.assert_close(results(attend_then_change, leaves(device)), expected())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    got = results(lambda *tensors: checkpoint(attend, *tensors, use_reentrant=reentrant), leaves(device))
    torch.testing.assert_close(got, expected())


@pytest.mark.newest_stack
@pytest.mark.release
def test_compile_with_a_mask_built_inside(device):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="openxla" if device.type == "xla" else "inductor")
    for ids in (IDS, IDS.flip(0)):
        with torch.compiler.set_stance("default" if ids is IDS else "fail_on_recompile"):
            got = results(lambda *tensors, ids=ids: compiled(*tensors, ids.to(device)), leaves(device))
        torch.testing.assert_close(got, expected(ids=ids))


def test_compile_a_module_with_shifts_and_one_tensor_for_all_three(device):
    torch.compiler.reset()
    module = bsa.BlockSparseAttention(masks.causal().shift(3), scale=0.3).to(device)

    def self_attend(x, offset):
        return module(x, x, x, masks.sliding_window(left=9, right=2).shift(offset))

    compiled = torch.compile(self_attend, fullgraph=True, backend="openxla" if device.type == "xla" else "aot_eager")
    for offset in (0, 1, 5):
        got, wanted = (results(lambda x, f=f, n=offset: f(x, n), leaves(device)[:1]) for f in (compiled, self_attend))
        torch.testing.assert_close(got, wanted)


def test_compile_with_dynamic_shapes():
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, leaves()), expected())


def test_autocast(device):
    query, key, value = leaves(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = attend(query, key.bfloat16(), value)
    assert torch.equal(out.cpu(), attend(query.bfloat16(), key.bfloat16(), value.bfloat16()).cpu())
    assert torch.autograd.grad(out.sum(), query)[0].dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, mode):
    tensors = leaves(device)
    with mode():
        out = attend(*tensors)
    assert not out.requires_grad
    torch.testing.assert_close(out.cpu(), expected()[0])


def test_func_grad(device):
    tensors = [x.detach() for x in leaves(device)]
    grads = torch.func.grad(lambda *xs: attend(*xs).square().sum(), (0, 1, 2))(*tensors)
    torch.testing.assert_close([x.cpu() for x in grads], expected()[1:])


def test_vmap_of_grad_over_inputs_and_masks(device):
    ids = torch.stack([IDS, IDS.flip(0)])
    stacked = [torch.stack(pair, 1).detach() for pair in zip(leaves(device, 0), leaves(device, 1), strict=True)]
    gradient = torch.func.grad(lambda *xs: attend(*xs).square().sum(), (0, 1, 2))
    grads = torch.vmap(gradient, (1, 1, 1, 0))(*stacked, ids.to(device))
    for i in range(2):
        torch.testing.assert_close([x[i].cpu() for x in grads], expected(i, ids[i])[1:])


def test_vmap_with_shared_keys_is_one_call(monkeypatch):
    called, call = [], _transports.call
    monkeypatch.setattr(_transports, "call", lambda fn, *args: called.append(fn) or call(fn, *args))
    queries, key, value = torch.stack(leaves()[:2]).detach(), *leaves(seed=1)[:2]
    got = torch.vmap(lambda query: bsa.block_sparse_attention(query, key, value))(queries)
    assert called == [attention.forward]
    wanted = torch.stack([dense_attention(query, key, value)[0] for query in queries])
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), key) for out in (got, wanted)))


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda seed: results(attend, leaves(seed=seed)), range(8)))
    torch.testing.assert_close(got, [expected(seed) for seed in range(8)])


def test_double_backward_raises():
    tensors = leaves()
    (grad,) = torch.autograd.grad(attend(*tensors).sum(), tensors[0], create_graph=True)
    with pytest.raises(RuntimeError, match="does not support double backward"):
        grad.sum().backward()


def test_the_output_may_be_changed_in_place():
    with torch.no_grad():
        doubled = attend(*leaves()).mul_(2)
    torch.testing.assert_close(doubled, 2 * expected()[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_the_module_copies_and_moves_and_stores_nothing(device, clone):
    module = clone(bsa.BlockSparseAttention(masks.sliding_window(left=20) & masks.documents(IDS))).half().to(device)
    assert not module.state_dict()
    assert module.attn_mask.to_dense(2, 1, LENGTH, LENGTH).device.type == device.type
    torch.testing.assert_close(results(module, leaves(device)), expected())


def test_the_module_ands_its_two_masks_and_outlives_the_meta_device():
    module = bsa.BlockSparseAttention(masks.sliding_window(left=20)).to("meta")
    assert module(*leaves("meta")).shape == (2, 2, LENGTH, 16)
    module.to_empty(device="cpu")
    torch.testing.assert_close(results(lambda *xs: module(*xs, masks.documents(IDS)), leaves()), expected())
