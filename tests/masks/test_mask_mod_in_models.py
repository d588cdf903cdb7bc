"""A mask function's life in a model: new captured values, autograd, copies and compilers."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_bsattn as bsa
from tests.support import mask_mods
from tests.support.inside import lowered
from tests.support.mask_mod_forms import FORMS, SMALL, T
from tests.support.mask_mods import compilations, dense
from tests.support.reference import dense_attention, inputs, positions
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.default_stack


def segments(ids, limit):
    """Has a captured scalar, and steps for torch to do: on captured tensors alone, per token and per pair."""

    def mask_mod(b, h, q, kv):
        same = ids.cumsum(0)[q] == ids.cumsum(0)[kv]
        return same & (torch.sin(kv + limit) < 0.5) | (torch.cos(q - kv + ids[q]) > 0.9)

    return mask_mod


def test_new_values_give_the_new_mask_and_compile_nothing(device):
    tensors = [x.to(device) for x in inputs(q_len=64, width=8)]
    ids, limit = torch.zeros(64, dtype=torch.int64), torch.tensor(0)
    kept = masks.from_mask_mod(segments(ids, limit))
    counts = []
    for step in range(4):
        ids.copy_(torch.arange(64) % (step + 7) == 0), limit.fill_(step)
        fresh = masks.from_mask_mod(segments(ids.clone().to(device), limit.clone()))
        outputs = [bsa.block_sparse_attention(*tensors, mask) for mask in (kept, fresh)]
        counts.append(compilations(device))
        expected, _ = dense_attention(*inputs(q_len=64, width=8), allowed=dense(segments(ids, limit), (1, 1, 64, 64)))
        for out in outputs:
            torch.testing.assert_close(out.cpu(), expected)
    assert counts[1:] == counts[:1] * 3


def test_lowering_leaves_no_tensor_to_the_garbage_collector():
    """On the xla device it would be one more output of the first step, and the second would compile again."""
    mask = masks.from_mask_mod(lambda b, h, q, kv: torch.tan(q - kv) * 2 > T.real[kv])
    gc.disable()
    try:
        tables = [weakref.ref(table) for table in lowered(mask, SMALL)[1]]
        assert [table() for table in tables] == [None, None]
    finally:
        gc.enable()


def test_the_backward_uses_the_forwards_values():
    query, key, value = inputs(q_len=64, width=8)
    ids, limit = (torch.arange(64) % 9 == 0).long(), torch.tensor(6)
    allowed = dense(segments(ids, limit), (1, 1, 64, 64))
    out = bsa.block_sparse_attention(query.requires_grad_(), key, value, masks.from_mask_mod(segments(ids, limit)))
    ids.zero_()
    expected = dense_attention(query, key, value, allowed=allowed)[0]
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), query) for x in (out, expected)))


def test_autocast_does_not_reach_the_function():
    """Else the backward, which runs outside it, would see another mask than the forward."""
    rows = 1 + T.real[:, None].expand(40, 3) / 100

    def mask_mod(b, h, q, kv):
        return (rows[q][None] @ rows[kv][:, None]).sum() > 3.03

    mask, tensors = masks.from_mask_mod(mask_mod), inputs(q_len=40, width=8, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        out = bsa.block_sparse_attention(*tensors, mask)
    assert torch.equal(out, bsa.block_sparse_attention(*tensors, mask))


def test_a_mask_may_be_built_with_a_model_on_the_meta_device():
    with torch.device("meta"):
        mask = masks.from_mask_mod(FORMS["own table"]) & masks.from_mask_mod(lambda b, h, q, kv: q > torch.tensor(3))
    expected = dense(FORMS["own table"], SMALL) & (positions(40)[0] > 3)
    assert torch.equal(mask.to_dense(*SMALL), expected)


def test_a_module_is_copied_pickled_and_compiled():
    tensors = inputs(q_len=64, width=8)
    ids, limit = (torch.arange(64) % 9 == 0).long(), torch.tensor(6)
    module = bsa.BlockSparseAttention(masks.from_mask_mod(segments(ids, limit)))
    expected = module(*tensors)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*tensors), expected)
    ids.zero_()
    assert not torch.equal(module(*tensors), expected)
    assert torch.equal(compiled(*tensors), module(*tensors))
    with FlopCounterMode(display=False):  # any dispatch mode
        assert all(torch.equal(twin(*tensors), expected) for twin in copies)


def test_a_mask_is_built_inside_a_compiled_function():
    def attend(query, key, value, ids):
        def mask_mod(b, h, q, kv):
            first, second = torch.stack([ids[b, q], ids.flip(1)[b][kv]])
            allowed = ~(first != second)
            allowed &= q.to(ids.dtype) - kv < query.shape[2] // 2
            return allowed

        return bsa.block_sparse_attention(query, key, value, masks.from_mask_mod(mask_mod))

    compiled, tensors = torch.compile(attend, fullgraph=True, backend="aot_eager"), inputs(2, 1, 40, width=8)
    torch.testing.assert_close(compiled(*tensors, T.ids), attend(*tensors, T.ids))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert not torch.equal(compiled(*tensors, T.ids.abs()), compiled(*tensors, T.ids))


def test_building_a_mask_leaves_jax_alone(monkeypatch):
    def refuse(*args):
        raise AssertionError("JAX was called")

    monkeypatch.setattr(_transports, "call", refuse)
    monkeypatch.setattr("jax._src.xla_bridge.backends", refuse)
    query, key, _ = inputs()
    built = [masks.from_mask_mod(build()) for build in mask_mods.ALL] + [
        masks.topk_blocks(query, key, 1, block_size=64)
    ]
    assert [repr(mask) for mask in pickle.loads(pickle.dumps(built))] == [repr(mask) for mask in built]
    assert repr(~masks.from_mask_mod(mask_mods.causal)) == "Mask(~from_mask_mod(causal))"
