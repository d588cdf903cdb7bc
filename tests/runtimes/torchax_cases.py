"""Run by test_runtimes.py in a process of its own, since importing torchax changes torch for good."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchax
from jax._src import config
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torchax import interop

import torch_bsattn as bsa
from jax_kernels.target import CHIPS, Target
from tests.support.reference import assert_as_accurate, dense_attention, inputs, positions, with_gradients
from torch_bsattn import masks

ENVIRONMENT = torchax.default_env()
IDS = torch.arange(160) // 70
Q, KV = positions(160)
ALLOWED = (KV <= Q) & (IDS[Q] == IDS[KV])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def to_torch(array):
    return torch.from_numpy(np.array(array, np.float32))


def by_backward(fn, tensors, seeds):
    with ENVIRONMENT:
        leaves = [tensor.to("jax").requires_grad_() for tensor in tensors]
        results = fn(*leaves)
        torch.autograd.backward(results, [seed.to("jax") for seed in seeds])
        return [to_torch(x.jax()) for x in (*results, *(leaf.grad for leaf in leaves))]


def by_jax_grad(fn, tensors, seeds):
    with ENVIRONMENT:
        arrays, weights = ([x.to("jax").jax() for x in group] for group in (tensors, seeds))

    def loss(*arrays):
        results = interop.jax_view(fn)(*arrays)
        return sum((result * weight).sum() for result, weight in zip(results, weights, strict=True)), results

    gradients, results = jax.jit(jax.grad(loss, range(len(arrays)), has_aux=True))(*arrays)
    return [to_torch(x) for x in (*results, *gradients)]


both_ways = pytest.mark.parametrize("differentiate", [by_backward, by_jax_grad])


@pytest.mark.parametrize(
    ("differentiate", "backend", "dtype"),
    [(by_backward, "auto", torch.float32), (by_jax_grad, "pallas_tpu", torch.bfloat16)],
)
def test_attention_matches_float64(differentiate, backend, dtype):
    tensors = [*inputs(heads=2, kv_heads=1, q_len=160, dtype=dtype), torch.tensor([0.5, -1.0], dtype=dtype)]

    def ours(query, key, value, sinks):
        mask = masks.documents(IDS.to("jax") if backend == "auto" else IDS + 2**40)
        options = {"is_causal": True, "enable_gqa": True, "return_lse": True, "backend": backend}
        return bsa.block_sparse_attention(query, key, value, mask, sinks=sinks, **options)

    def dense(*leaves):
        return dense_attention(*leaves, allowed=ALLOWED)

    exact, plain = with_gradients(dense, [x.double() for x in tensors]), with_gradients(dense, tensors)
    generator = torch.Generator().manual_seed(1)  # as with_gradients draws them
    d_out, d_lse = (torch.randn(x.shape, generator=generator).bfloat16() for x in exact[:2])
    got = differentiate(ours, tensors, (d_out.to(dtype), d_lse.float()))
    for index, results in enumerate(zip(got, exact, plain, strict=True)):
        assert_as_accurate(f"result {index}", *results, dtype)


@both_ways
def test_block_matmuls_match_the_cpu(differentiate):
    rows, cols = torch.tensor([0, 1, 1]), torch.tensor([1, 0, 1])
    tensors, seed = [torch.randn(32, 32) for _ in range(3)], torch.randn(32, 32)

    def chain(left, right, dense):
        where = rows.to(left.device), cols.to(left.device)
        blocks = bsa.sampled_block_matmul(left, right, *where, block_size=16)
        return (bsa.block_sparse_matmul(blocks, *where, dense, num_rows=32),)

    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    (result,) = chain(*leaves)
    expected = [result.detach(), *torch.autograd.grad(result, leaves, seed)]
    torch.testing.assert_close(differentiate(chain, tensors, [seed]), expected)


@pytest.mark.release
def test_a_module_with_views_a_shift_and_a_score_mod():
    packed, slopes = torch.randn(1, 64, 3, 2, 16), torch.tensor([0.1, 0.2])

    def run(packed, slopes):
        module = bsa.BlockSparseAttention(
            masks.sliding_window(left=9).shift(3), score_mod=lambda s, b, h, q, kv: s + slopes[h] * (kv - q)
        )
        return module(*(packed[:, :, i].transpose(1, 2) for i in range(3)))

    expected = run(packed, slopes)
    with ENVIRONMENT:
        got = run(packed.to("jax"), slopes.to("jax"))
    torch.testing.assert_close(to_torch(got.jax()), expected)


@both_ways
def test_a_learned_table_and_a_learned_float_mask(differentiate):
    tensors, seed = [*inputs(heads=2, q_len=40), torch.randn(2, 79), torch.randn(40, 40)], torch.randn(1, 2, 40, 32)

    def attend(query, key, value, table, bias):
        def score_mod(score, b, h, q, kv):
            return score + table[h, q - kv + 39] + table[0, kv // 2].lgamma().tanh()

        return (bsa.block_sparse_attention(query, key, value, bias, score_mod=score_mod),)

    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    (result,) = attend(*leaves)
    expected = [result.detach(), *torch.autograd.grad(result, leaves, seed)]
    torch.testing.assert_close(differentiate(attend, tensors, [seed]), expected)


@both_ways
@pytest.mark.release
def test_dropout_has_one_pattern_forward_and_backward(differentiate):
    query, key, _ = inputs(q_len=32)
    identity = torch.eye(32)[None, None]

    def weights(query, key, value):
        return (bsa.block_sparse_attention(query, key, value, dropout_p=0.5),)

    out, _, _, d_value = differentiate(weights, [query, key, identity], [identity])
    assert 0.4 < (out == 0).float().mean() < 0.6
    torch.testing.assert_close(d_value, out.mT)


def test_no_keys():
    with ENVIRONMENT:
        out = bsa.block_sparse_attention(*(x.to("jax") for x in inputs(q_len=4, kv_len=0)))
    assert torch.equal(to_torch(out.jax()), torch.zeros(1, 1, 4, 32))


@both_ways
@pytest.mark.release
def test_a_mask_mod_with_captured_tensors_and_integer_arithmetic(differentiate):
    tensors, seed = inputs(q_len=160), torch.randn(1, 1, 160, 32)

    def attend(query, key, value):
        ids = IDS.to(query.device)
        mask = masks.from_mask_mod(lambda b, h, q, kv: (ids[q] == ids[kv]) & (q * q // 50 >= kv))
        return (bsa.block_sparse_attention(query, key, value, mask),)

    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    (result,) = attend(*leaves)
    expected = [result.detach(), *torch.autograd.grad(result, leaves, seed)]
    torch.testing.assert_close(differentiate(attend, tensors, [seed]), expected)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.release
def test_int64_in_a_mask_mod_under_jax_jit_and_vmap(x64):
    """torchax's accuracy mode turns JAX's 64-bit types on."""
    tensors = [torch.stack([x, -x]) for x in inputs(q_len=40)]
    time = torch.arange(40) + (2**40 if x64 else 0)

    def mask_mod(b, h, q, kv):
        side = torch.stack([q // 8, q % 8]) - torch.stack([kv // 8, kv % 8])
        near = (side.abs() <= torch.tensor([3, 5])).all() & (time[q] * 2 - time[kv] * 2 < 33)
        return near & ((q * kv * 2654435761 >> 20) % 3 == 0)

    def attend(*tensors):
        return bsa.block_sparse_attention(*tensors, masks.from_mask_mod(mask_mod))

    with config.enable_x64(x64):
        got = jax.jit(jax.vmap(interop.jax_view(attend)))(*(jnp.asarray(x.numpy()) for x in tensors))
    torch.testing.assert_close(to_torch(got), torch.stack([attend(*example) for example in zip(*tensors, strict=True)]))


def test_a_captured_tensor_that_torchax_would_narrow_is_refused():
    time = 2**40 + torch.arange(8)
    mask = masks.from_mask_mod(lambda b, h, q, kv: time[q] >= time[kv])
    with ENVIRONMENT, pytest.raises(ValueError, match="jax_enable_x64"):
        bsa.block_sparse_attention(*(x.to("jax") for x in inputs(q_len=8)), mask)


MESH = jax.sharding.Mesh(np.array(jax.devices()[:4])[[2, 0, 3, 1]].reshape(2, 2), ("sequence", "data"))


def step_of(attend):
    """From query, key, value and the output's gradient, to the output and the three gradients."""

    def step(*arrays):
        out, backward = jax.vjp(attend, *arrays[:3])
        return out, *backward(arrays[3])

    return jax.jit(step)


def assert_is_the_whole_calls(got, tensors, mask):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
    out = bsa.block_sparse_attention(*leaves, mask, enable_gqa=True)
    torch.testing.assert_close(list(map(to_torch, got)), [out, *torch.autograd.grad(out, leaves, tensors[3])])


@pytest.mark.parametrize(
    ("spec", "collectives"),
    [(P("data", "sequence", None, None), set()), (P("data", None, "sequence", None), {"collective-permute"})],
)
def test_a_jax_mesh(spec, collectives):
    tensors, mask = [*inputs(2, 2, 512, width=8), torch.randn(2, 2, 512, 8)], masks.sliding_window(left=40)
    arrays = [jax.device_put(x.numpy(), NamedSharding(MESH, spec)) for x in tensors]
    step = step_of(interop.jax_view(bsa.BlockSparseAttention(mask, mesh=MESH, partition_spec=spec).forward))
    compiled = step.lower(*arrays).compile()
    assert set(re.findall(r" (all-\w+|all-to-all|collective-permute)\(", compiled.as_text())) == collectives
    assert_is_the_whole_calls(compiled(*arrays), tensors, mask)
    assert all(x.sharding.is_equivalent_to(arrays[0].sharding, 4) for x in compiled(*arrays))


@pytest.mark.release
def test_a_jax_mesh_with_the_usual_names_and_arrays_on_no_device_yet():
    tensors, mask = inputs(2, 1, 160, width=8), masks.documents(IDS) & masks.causal()
    attend = interop.jax_view(lambda *x: bsa.block_sparse_attention(*x, mask, mesh=MESH))
    out = attend(*(jnp.asarray(x.numpy()) for x in tensors))
    assert len(out.sharding.device_set) == 4
    torch.testing.assert_close(to_torch(out), dense_attention(*tensors, allowed=ALLOWED)[0])


@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
@pytest.mark.release
def test_inside_a_users_shard_map(backend):
    """The key's one head is on every shard of the heads, whose gradients must add up."""
    tensors = [*inputs(2, 2, 160, width=8, kv_heads=1), torch.randn(2, 2, 160, 8)]
    mask = masks.documents(IDS) & masks.from_mask_mod(lambda b, h, q, kv: q >= kv)
    attend = interop.jax_view(lambda *x: bsa.block_sparse_attention(*x, mask, backend=backend))
    specs = P("data", "sequence"), P("data"), P("data")
    step = step_of(jax.shard_map(attend, mesh=MESH, in_specs=specs, out_specs=specs[0]))
    assert_is_the_whole_calls(step(*(x.numpy() for x in tensors)), tensors, mask)


@pytest.mark.release
def test_a_sharded_call_lowers_for_a_tpu(monkeypatch):
    monkeypatch.setattr("torch_bsattn._transports.torchax.target", lambda _: Target("tpu", CHIPS["v5e"]))
    spec = P("data", "sequence", None, None)
    shapes = [jax.ShapeDtypeStruct((2, 2, 256, 128), jnp.bfloat16, sharding=NamedSharding(MESH, spec))] * 4
    divided = interop.jax_view(bsa.BlockSparseAttention(is_causal=True, mesh=MESH, partition_spec=spec).forward)
    whole = interop.jax_view(bsa.BlockSparseAttention(is_causal=True).forward)
    for attend in (divided, jax.shard_map(whole, mesh=MESH, in_specs=(spec,) * 3, out_specs=spec)):
        assert step_of(attend).trace(*shapes).lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition_spec": ("data", None, None, None)}, "pass mesh="),
        ({"mesh": MESH, "partition_spec": (("data", "sequence"), None, None, None)}, "reorder the mesh's axes"),
    ],
)
def test_a_sharding_that_cannot_work_is_explained(options, message):
    with ENVIRONMENT, pytest.raises(ValueError, match=message):
        bsa.block_sparse_attention(*(x.to("jax") for x in inputs(4, q_len=8)), **options)
