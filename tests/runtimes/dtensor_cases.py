"""DTensor inputs. Every one of test_dtensor.py's processes runs all of these, in order."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_bsattn as bsa
from jax_kernels import limits
from jax_kernels.compose import bricks, reach, ring
from tests.support.biases import score_mod_of, tables_of
from tests.support.neighborhoods import dense_neighborhood
from tests.support.reference import assert_as_accurate, dense_attention, inputs, positions, with_gradients
from torch_bsattn import masks
from torch_bsattn._transports import collectives

MESH = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("x", "y"))
BATCH, HEADS, SEQUENCE, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
IDS = torch.stack([torch.arange(160) // size for size in (50, 70, 160, 9)])
LAYOUT = torch.rand(4, 4, 5, 5, generator=torch.manual_seed(0)) < 0.8
Q, KV = positions(160)


def placed(tensor, *placements):
    """Differentiably, from the whole tensor that every process has."""
    return DTensor.from_local(tensor, MESH, [WHOLE, WHOLE]).redistribute(MESH, placements)


def check(attend, dense, tensors, placements):
    """`attend` gets the tensors placed, each in its own way."""

    def ours(*leaves):
        results = attend(*(placed(x, *own) for x, own in zip(leaves, placements, strict=True)))
        assert all(x.placements == tuple(placements[0]) for x in results)
        return [x.full_tensor() for x in results]

    runs = (ours, tensors), (dense, [x.double() for x in tensors]), (dense, tensors)
    for number, three in enumerate(zip(*(with_gradients(*run) for run in runs), strict=True)):
        assert_as_accurate(f"result {number}", *three, torch.float32)


def case_masks_and_sinks_are_those_of_the_whole_call():
    allowed = (IDS[:, None, :, None] == IDS[:, None, None]) & LAYOUT[:, :, Q // 32, KV // 32] & (KV <= Q)
    for own in ((BATCH, HEADS), (SEQUENCE, SEQUENCE)):
        ids = placed(IDS, *(Shard(1) if x == SEQUENCE else WHOLE if x == HEADS else x for x in own))
        mask = masks.documents(ids) & masks.from_blocks(placed(LAYOUT, BATCH, HEADS), 32)

        def attend(query, key, value, sinks, mask=mask):
            options = {"is_causal": True, "enable_gqa": True, "return_lse": True}
            return bsa.block_sparse_attention(query, key, value, mask, sinks=sinks, **options)

        tensors = [*inputs(4, 4, 160, width=8, kv_heads=2), torch.randn(4)]
        check(attend, lambda *x: dense_attention(*x, allowed=allowed), tensors, [own] * 3 + [(WHOLE, Shard(0))])


def case_learned_biases_and_a_key_head_that_all_share():
    kinds, tensors = ["head", "query", "distance", "any"], inputs(2, 4, 64, width=8, kv_heads=1)

    def attend(query, key, value, bias, *tables):
        return bsa.block_sparse_attention(
            query, key, value, bias, score_mod=score_mod_of(kinds, tables), return_lse=True
        )

    def dense(query, key, value, bias, *tables):
        at = torch.meshgrid(*map(torch.arange, (2, 4, 64, 64)), indexing="ij")
        return dense_attention(query, key, value, modify=lambda s: score_mod_of(kinds, tables)(s, *at) + bias)

    given = [*tensors, torch.randn(4, 64, 64), *tables_of(kinds, tensors)]
    check(attend, dense, given, [(HEADS, SEQUENCE), *[(WHOLE, SEQUENCE)] * 2, (Shard(0), WHOLE), *[(WHOLE, WHOLE)] * 4])


@contextlib.contextmanager
def exchanges(shortest_ring=reach.SHORTEST_RING):
    """Gives a list that gets the name and the shape of each collective's input."""
    made = []

    def noting(name, collective):
        return lambda peers, tensor, params: made.append((name, tensor.shape)) or collective(peers, tensor, params)

    noted = {name: noting(name, collective) for name, collective in collectives.BY_NAME.items()}
    with mock.patch.dict(collectives.BY_NAME, noted), mock.patch.object(reach, "SHORTEST_RING", shortest_ring):
        yield made


def attend_under(mask, **options):
    return lambda *x: bsa.block_sparse_attention(*x, mask, enable_gqa=True, return_lse=True, **options)


def case_a_ring_of_uneven_shards_with_documents_sinks_and_learned_biases():
    (q, kv), ids, kinds = positions(403), torch.arange(403) // 150, ["head", "key", "any"]
    tensors, allowed = inputs(1, 4, 403, width=8, kv_heads=2), (kv <= q) & (ids[q] == ids[kv])

    def attend(query, key, value, sinks, *tables):
        options = {"sinks": sinks, "score_mod": score_mod_of(kinds, tables)}
        return attend_under(masks.causal() & masks.documents(ids), **options)(query, key, value)

    def dense(query, key, value, sinks, *tables):
        at = torch.meshgrid(*map(torch.arange, (1, 4, 403, 403)), indexing="ij")
        return dense_attention(
            query, key, value, sinks, allowed=allowed, modify=lambda s: score_mod_of(kinds, tables)(s, *at)
        )

    given = [*tensors, torch.randn(4), *tables_of(kinds, tensors)]
    with exchanges(shortest_ring=1) as made, mock.patch.object(ring, "_GROUP_BYTES", 1):
        check(attend, dense, given, [(SEQUENCE, SEQUENCE)] * 3 + [(WHOLE, WHOLE)] * 4)
    assert {name for name, _ in made} == {"all_to_all", "ppermute"}


def case_a_window_with_global_tokens_moves_only_the_keys_in_reach():
    (q, kv), mask = positions(1024), (masks.sliding_window(left=99) | masks.global_tokens(3)) & masks.causal()
    allowed = (kv <= q) & ((q - kv < 100) | (kv < 3))
    with exchanges() as made:
        check(
            attend_under(mask),
            lambda *x: dense_attention(*x, allowed=allowed),
            inputs(1, 1, 1024, width=8),
            [(SEQUENCE, SEQUENCE)] * 3,
        )
    assert set(made) == {("ppermute", (1, 1, 128, 8)), ("psum", (1, 1, 128, 8))}


def case_fewer_key_heads_than_shards_and_uneven_examples_and_heads():
    for heads, kv_heads, own, of_keys in [
        (4, 2, (HEADS, HEADS), (WHOLE, WHOLE)),
        (3, 3, (BATCH, HEADS), (BATCH, HEADS)),
    ]:
        tensors = [*inputs(3, heads, 32, width=8, kv_heads=kv_heads), torch.randn(heads)]

        def attend(query, key, value, sinks):
            return attend_under(None, sinks=sinks)(query, key, value)

        check(attend, dense_attention, tensors, [own, of_keys, of_keys, (WHOLE, WHOLE)])


def case_a_neighborhood_by_heads_and_by_a_sequence_that_is_cut_inside_a_frame():
    mask, allowed = masks.neighborhood((5, 12, 17), (3, 5, 5)), dense_neighborhood((5, 12, 17), (3, 5, 5))
    with mock.patch.object(bricks, "_WORTH", math.inf):
        check(
            attend_under(mask),
            lambda *x: dense_attention(*x, allowed=allowed),
            inputs(1, 2, 1020, width=8),
            [(HEADS, SEQUENCE)] * 3,
        )


def case_lists_stay_lists():
    (q, kv), indices = positions(2048), torch.randint(2048 // 16, (1, 2048, 2))
    allowed = (indices[..., None] == kv // 16).any(-2) & (kv <= q)
    attend = attend_under(masks.from_block_indices(indices, (1, 16)) & masks.causal())
    with mock.patch.object(limits, "TABLE_BYTES", 1 << 14):
        check(
            attend,
            lambda *x: dense_attention(*x, allowed=allowed),
            inputs(1, 2, 2048, width=8, kv_heads=1),
            [(SEQUENCE, SEQUENCE)] * 3,
        )


def case_batch_and_heads_need_no_collective():
    """In the first case's shapes, so that it compiles nothing."""
    whole = inputs(4, 4, 160, width=8, kv_heads=2)
    tensors = [distribute_tensor(x.requires_grad_(), MESH, [BATCH, HEADS]) for x in whole]
    mask = masks.documents(placed(IDS, BATCH, WHOLE)) & masks.from_blocks(placed(LAYOUT, BATCH, HEADS), 32)
    with CommDebugMode() as collectives:
        out = bsa.block_sparse_attention(*tensors, mask, is_causal=True, enable_gqa=True, sinks=torch.zeros(4))
        gradients = torch.autograd.grad(out, tensors, out.detach())
    assert collectives.get_total_counts() == 0
    assert all(x.placements == (BATCH, HEADS) for x in gradients)


def case_flex_attention_takes_them_and_an_axis_of_the_mesh_may_replicate():
    tensors = inputs(2, 2, 32, width=8)
    out = bsa.flex_attention(*(placed(x, WHOLE, HEADS) for x in tensors))
    assert out.placements == (WHOLE, HEADS)
    torch.testing.assert_close(out.full_tensor(), dense_attention(*tensors)[0])


def case_dropout_has_the_pattern_of_the_whole_call():
    def dropped(*tensors):
        torch.manual_seed(0)
        return bsa.block_sparse_attention(*tensors, dropout_p=0.5)

    tensors = inputs(2, 2, 32, width=8)
    torch.testing.assert_close(dropped(*(placed(x, SEQUENCE, BATCH) for x in tensors)).full_tensor(), dropped(*tensors))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.attention = bsa.BlockSparseAttention(masks.from_blocks(LAYOUT[0], 8), is_causal=True)

    def forward(self, x):
        tensors = [project(x).view(len(x), 40, 4, 8).transpose(1, 2) for project in (self.query, self.key, self.value)]
        return self.out(self.attention(*tensors).transpose(1, 2).flatten(2))


def case_a_compiled_layer_under_fsdp2_and_tensor_parallelism():
    plain, x = Layer(), torch.randn(MESH.size(1), 2, 40, 32)
    layer = copy.deepcopy(plain)
    mesh = init_device_mesh("cpu", MESH.shape[::-1], mesh_dim_names=("data", "tensor"))
    plan = {name: ColwiseParallel(use_local_output=False) for name in ("query", "key", "value")}
    parallelize_module(layer, mesh["tensor"], plan | {"out": RowwiseParallel()})
    layer.attention.compile(fullgraph=True, backend="aot_eager")
    fully_shard(layer, mesh=mesh["data"])
    layer(x[mesh.get_local_rank("data")]).square().mean().backward()
    plain(x.flatten(0, 1)).square().mean().backward()
    for ours, theirs in zip(layer.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


def case_what_cannot_work_is_explained():
    x = torch.zeros(2, 4, 8, 4)
    good = placed(x, HEADS, WHOLE)
    for changes, error, message in [
        ({"query": placed(x, Shard(3), WHOLE)}, ValueError, "shards its batch, heads or length"),
        ({"query": DTensor.from_local(x, MESH, [Partial(), WHOLE])}, ValueError, "`redistribute` it"),
        ({"key": placed(x, BATCH, WHOLE)}, ValueError, "sharded like the query, or replicated"),
        ({"key": x}, TypeError, "key is not"),
        ({"query": x}, TypeError, "key is a DTensor but the query is not"),
        (
            {"key": placed(x[:, :1], HEADS, WHOLE), "value": placed(x[:, :1], HEADS, WHOLE)},
            ValueError,
            "do not lie with",
        ),
        ({"value": distribute_tensor(x, MESH["x"], [HEADS])}, ValueError, "use one mesh"),
        ({"attn_mask": torch.zeros(8, 8, requires_grad=True)}, TypeError, "only its own part"),
        ({"attn_mask": masks.from_blocks(LAYOUT[0, :2], 2)}, ValueError, "2 heads but the query has 4"),
    ]:
        with pytest.raises(error, match=message):
            bsa.block_sparse_attention(**{"query": good, "key": good, "value": good} | changes)
    if MESH.size() == 4:
        with pytest.raises(ValueError, match=r"sharded as \[2, 1, 1, 1\]"):
            bsa.block_sparse_attention(*[placed(x[:, :, :5], SEQUENCE, SEQUENCE)] * 3)


def run_all():
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            torch.manual_seed(0)
            case()
            print(name, "passed", flush=True)
