"""Attention under SPMD on 4 devices. SPMD is process-wide, so this file runs in a process of its own."""

import copy
import pickle
import re
import sys
from collections import Counter

import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch import nn
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

import torch_bsattn as bsa
from jax_kernels.compose import reach
from tests.support import hf_models, xla_activity
from tests.support.biases import KINDS, check_biases
from tests.support.isolated import ROOT
from tests.support.reference import check, inputs, positions, with_gradients
from tests.support.sdpa import assert_matches, sdpa
from torch_bsattn import masks
from torch_bsattn._hf.pattern import at_positions
from torch_bsattn._operator import seeds

pytestmark = pytest.mark.xla

RING = xs.Mesh([0, 1, 3, 2], (2, 2), ("x", "y"))  # the order of a real 2x2 slice, which is not JAX's
LINE = xs.Mesh([0, 1, 2, 3], (4,), ("data",))
SEQUENCE = (None, None, ("x", "y"), None)
MIB = 1 << 20
LAYOUT = torch.arange(8) % 3 != (torch.arange(8)[:, None] + 1) % 3


@pytest.fixture(autouse=True)
def no_global_mesh():
    yield
    xs.set_global_mesh(None)


def sharded(tensor, spec, mesh=RING):
    tensor = tensor.to("xla")
    xs.mark_sharding(tensor, mesh, spec)
    return tensor


def random_ids(batch, length, documents=4):
    return torch.randint(documents, (batch, length), generator=torch.Generator().manual_seed(2)).sort().values


def same(ids):
    return ids[:, None, :, None] == ids[:, None, None, :]


def random_layout(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(3)) < 0.7


def by_token(layout, block, q_len, kv_len):
    return layout.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :q_len, :kv_len]


def with_sinks(tensors):
    return [*tensors, torch.linspace(-1, 3, tensors[0].shape[1])]


def check_sharded(spec, tensors, mask, allowed, **options):
    check(tensors, mask, allowed, device="xla", mesh=RING, partition_spec=spec, **options)


class TestResults:
    def test_batch_and_heads_with_their_own_masks(self):
        ids, layout = random_ids(4, 160), random_layout(4, 8, 3, 3)
        mask = masks.documents(sharded(ids, ("y", None))) & masks.from_blocks(layout, 64)
        tensors = with_sinks(inputs(4, 8, 160, kv_heads=2))
        check_sharded(("y", "x", None, None), tensors, mask, same(ids) & by_token(layout, 64, 160, 160))

    @pytest.mark.release
    def test_batch_over_two_axes_with_a_shift_for_each_example(self):
        ids, offsets = random_ids(4, 160), torch.tensor([0, 100, 7, 128])
        mask = (masks.documents(ids) & masks.causal()).shift(offsets)
        q, kv = positions(160)
        allowed = torch.stack([(same(ids) & (kv <= q))[b, :, n : n + 32] for b, n in enumerate(offsets)])
        check_sharded(((1, 0), None, None, None), inputs(4, 1, 32, 160), mask, allowed)

    @pytest.mark.release
    def test_heads_over_two_axes_with_a_score_mod_for_each(self):
        slopes = torch.linspace(0.01, 0.2, 8)
        q, kv = positions(48)
        options = {
            "score_mod": lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx),
            "modify": lambda scores: scores + slopes[:, None, None] * (kv - q),
        }
        check_sharded((None, ("x", "y"), None, None), inputs(1, 8, 48, kv_heads=4), masks.causal(), kv <= q, **options)

    def test_gathered_keys_and_striped_queries(self):
        ids, layout = random_ids(1, 512), random_layout(2, 8, 8)
        mask = masks.causal() & masks.documents(sharded(ids, (None, ("x", "y")))) & masks.from_blocks(layout, 64)
        q, kv = positions(512)
        tensors = with_sinks(inputs(1, 2, 512, kv_heads=1, dtype=torch.bfloat16))
        check_sharded(SEQUENCE, tensors, mask, (kv <= q) & same(ids) & by_token(layout, 64, 512, 512))

    @pytest.mark.release
    def test_heads_and_sequence_with_a_derived_layout_and_ragged_shards(self):
        mask = masks.bigbird(block_size=16, window_blocks=3, global_blocks=1, random_blocks=2)
        allowed = mask.to_dense(1, 1, 150, 202)  # held to its definition in test_masks.py
        check_sharded((None, "y", "x", None), inputs(1, 2, 150, 202), mask, allowed)

    @pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
    def test_a_halo_with_global_keys(self, backend):
        ids, layout = random_ids(2, 512, documents=2), random_layout(4, 4) | torch.eye(4, dtype=torch.bool)
        near = masks.sliding_window(left=100) | masks.global_tokens(9)
        mask = near & masks.causal() & masks.documents(ids) & masks.from_blocks(layout, 128)
        q, kv = positions(512)
        allowed = ((q - kv <= 100) | (kv < 9)) & (kv <= q) & same(ids) & by_token(layout, 128, 512, 512)
        check_sharded((None, None, ("y", "x"), None), inputs(2, 1, 512), mask, allowed, backend=backend)

    @pytest.mark.release
    def test_a_halo_on_both_sides_that_spans_shards(self):
        valid = random_layout(1, 192)
        mask = masks.sliding_window(left=60, right=5) & masks.key_padding(valid)
        q, kv = positions(192)
        check_sharded(SEQUENCE, inputs(1, 1, 192), mask, (q - kv <= 60) & (kv - q <= 5) & valid)

    @pytest.mark.parametrize(
        ("spec", "left"),
        [(("y", "x", None, None), 99), (SEQUENCE, 20), ((None, "y", "x", None), 512)],
        ids=["batch and heads", "a halo", "gathered keys"],
    )
    def test_learned_biases(self, spec, left):
        length = 512 if left == 512 else 128  # long enough for stripes to pay
        q, kv = positions(length)
        mask, allowed = masks.sliding_window(left=left), (kv <= q) & (q - kv <= left)
        tensors = inputs(2, 2, length, width=8)
        check_biases(list(KINDS), tensors, mask, allowed, device="xla", mesh=RING, partition_spec=spec)

    @pytest.mark.release
    def test_a_learned_float_mask_and_keys_that_the_examples_share(self):
        query, key, value = inputs(2, 2, 64, width=8)
        bias = torch.randn(2, 64, 64).masked_fill(torch.rand(64, 64) < 0.3, -torch.inf)

        def ours(*tensors):
            return bsa.block_sparse_attention(*tensors, mesh=RING, partition_spec=("x", None, "y", None))

        assert_matches(ours, sdpa, [query, key[:1], value[:1], bias], "xla")

    @pytest.mark.parametrize("backend", ["xla", pytest.param("pallas_tpu", marks=pytest.mark.release)])
    def test_a_ring_of_uneven_shards_with_dropout_a_bias_by_distance_and_one_key_head(self, backend, monkeypatch):
        monkeypatch.setattr(reach, "SHORTEST_RING", 1)
        monkeypatch.setattr(seeds, "draw", lambda device: torch.tensor([5, 6]).int().to(device))
        mask, tensors = masks.causal() & masks.documents(random_ids(1, 131)), inputs(1, 2, 131, width=8, kv_heads=1)

        def attend(device, **options):
            def run(query, key, value, table):
                options["score_mod"] = lambda score, b, h, q, kv: score + table[h, (q - kv).abs()]
                return bsa.block_sparse_attention(query, key, value, mask, 0.3, return_lse=True, **options)

            return with_gradients(run, [x.to(device) for x in (*tensors, torch.linspace(-1, 1, 262).view(2, 131))])

        got = attend("xla", mesh=RING, partition_spec=(None, "x", "y", None), backend=backend)
        torch.testing.assert_close(got, attend("cpu"))

    @pytest.mark.parametrize(("is_causal", "is_padded"), [(True, True), (False, False)])
    def test_a_pattern_for_each_document_fetches_only_the_keys_near_it(self, is_causal, is_padded, monkeypatch):
        """One document spans three shards, and its padding stretches the window over a whole one."""
        index, plans, choose = torch.arange(160), [], reach.choose
        monkeypatch.setattr(reach, "choose", lambda *args: plans.append(choose(*args)) or plans[-1])
        valid = ((index < 37) | (index > 84) | (not is_padded))[None]
        rank = valid.cumsum(1).int() - valid.int()
        start = torch.where(index < 15, 0, torch.where(index < 130, 15, rank[0, 130])).int()[None]
        place, of_keys = rank - start, torch.where(valid, start, -1)
        pattern = masks.sliding_window(left=9, right=0 if is_causal else 5) | masks.global_tokens(2 * is_causal)
        mask = masks.documents(start, of_keys) & at_positions(pattern, place, place, (start, of_keys), is_padded)
        allowed = pattern.to_dense(1, 1, 160, 160)[0, 0][place.T, place] & (of_keys == start.T)
        mask, allowed = (mask & masks.causal(), allowed.tril()) if is_causal else (mask, allowed)
        check_sharded(SEQUENCE, inputs(1, 1, 160, width=8), mask, allowed, spoil=True)
        assert all(plan.nearby and sum(plan.nearby) <= 40 for plan in plans)

    def test_dropout_is_the_unsharded_pattern_and_differs_between_shards(self, monkeypatch):
        monkeypatch.setattr(seeds, "draw", lambda device: torch.tensor([5, 6]).int().to(device))
        query, key, value = (x.repeat(2, 1, 2, 1) for x in inputs(1, 1, 64))  # each shard has the same input

        def attend(device, **options):
            def run(*tensors):
                return bsa.block_sparse_attention(*tensors, dropout_p=0.5, return_lse=True, **options)

            return with_gradients(run, [x.to(device) for x in (query, key, value)])

        got = attend("xla", mesh=RING, partition_spec=("x", None, "y", None))
        torch.testing.assert_close(got, attend("cpu"))
        shards = got[0].reshape(4, -1)
        assert all((shards[i] - shards[j]).abs().mean() > 0.05 for i in range(4) for j in range(i))


def compiled(spec, make_mask, batch=1, heads=4, length=4096):
    """The report on a forward and backward whose inputs, ids among them, are sharded by `spec`."""
    shapes = [(batch, count, length, 128) for count in (2 * heads, heads, heads, 2 * heads)]
    *leaves, d_out = (sharded(torch.zeros(shape, dtype=torch.bfloat16), spec) for shape in shapes)
    mask = make_mask(sharded(random_ids(batch, length), (spec[0], spec[2])))

    def step():
        tensors = [leaf.requires_grad_() for leaf in leaves]
        out = bsa.block_sparse_attention(*tensors, mask, enable_gqa=True, mesh=RING, partition_spec=spec)
        return out, torch.autograd.grad(out, tensors, d_out)

    report = bsa.check_tpu(step, chip="v5e", topology="2x2")
    assert report.host_transfers == 0
    assert len(report.kernels) == 2
    return report


def window(ids):
    return masks.sliding_window(left=127) & masks.documents(ids)


@pytest.mark.libtpu
class TestOnV5e:
    # Unsharded, the inputs, the output and their gradients take 12 KiB for each token of each example.
    def test_batch_and_heads_need_no_collective(self):
        layout = sharded(random_layout(2, 8, 8, 8), ("y", "x", None, None))
        report = compiled(("y", "x", None, None), lambda ids: window(ids) & masks.from_blocks(layout, 512), 2)
        assert report.collectives == []
        assert 24 * MIB <= report.peak_hbm_bytes < 32 * MIB

    def test_a_window_exchanges_only_its_halo(self):
        report = compiled(SEQUENCE, window)
        assert set(report.collectives) == {"collective-permute"}
        sent = re.findall(r"= \((\w+\[[\d,]+\]).* collective-permute-start\(", report.hlo)
        assert Counter(shape for shape in sent if "bf16" in shape) == {"bf16[1,4,128,128]": 6}
        assert 12 * MIB <= report.peak_hbm_bytes < 20 * MIB

    def test_any_other_mask_sends_its_keys_round_a_ring(self):
        report = compiled(SEQUENCE, masks.documents)
        assert {"collective-permute", "all-to-all"} <= set(report.collectives)
        assert report.peak_hbm_bytes < 48 * MIB


class Layer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.attention = bsa.BlockSparseAttention(
            masks.sliding_window(left=9) & masks.from_blocks(LAYOUT, 8), **options
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(2, (3, 2, 16)).transpose(1, 3).unbind(2)
        return x + self.attention(query, key, value).transpose(1, 2).flatten(2)


def gradients(run, model, x):
    model.zero_grad()
    run(x).square().mean().backward()
    torch_xla.sync()
    return [parameter.grad.cpu() for parameter in model.parameters()]


def twins(layers, **options):
    """(a model on xla, an input, the gradients of the same model on the CPU)."""
    torch.manual_seed(0)
    model, plain = (nn.Sequential(*(Layer(**given) for _ in range(layers))) for given in (options, {}))
    model.load_state_dict(plain.state_dict())
    x = torch.randn(4, 64, 32)
    return model.to("xla"), x, gradients(plain, plain, x)


class TestWithTorchXla:
    @pytest.mark.release
    def test_fsdp_on_the_global_mesh_is_one_execution_a_step(self):
        mesh = xs.Mesh([0, 1, 2, 3], (2, 2), ("fsdp", "tensor"))
        xs.set_global_mesh(mesh)
        model, x, expected = twins(1)
        model = SpmdFullyShardedDataParallel(model)
        x = sharded(x, ("fsdp", None, None), mesh)
        torch.testing.assert_close(gradients(model, model, x), expected)
        model.zero_grad()
        with xla_activity.recorded() as activity:
            model(x).square().mean().backward()
            graph = torch_xla._XLAC._get_xla_tensors_hlo([parameter.grad for parameter in model.parameters()])
            torch_xla.sync()
        assert re.search(r'f32\[2,1,64,16\]\S* custom-call.*"SPMDFullToShardShape"', graph)
        assert activity == {"executions": 1}

    @pytest.mark.release
    def test_scan_layers(self):
        model, x, expected = twins(2, mesh=RING, partition_spec=("x", None, "y", None))
        got = gradients(lambda x: scan_layers(model, x), model, sharded(x, ("x", "y", None)))
        torch.testing.assert_close(got, expected)

    def test_scan_layers_refuses_dropout_which_it_would_repeat_in_every_layer(self):
        with pytest.raises(ValueError, match="same random numbers"):
            scan_layers([Layer(dropout_p=0.5, mesh=LINE).to("xla")], torch.ones(4, 64, 32).to("xla"))

    @pytest.mark.release
    def test_compile_after_pickling(self):
        model, x, expected = twins(1, mesh=RING, partition_spec=("x", "y", None, None))
        model[0].attention = copy.deepcopy(pickle.loads(pickle.dumps(model[0].attention)))
        run = torch.compile(model, backend="openxla", fullgraph=True)
        torch.testing.assert_close(gradients(run, model, sharded(x, ("x", None, None))), expected)


class TestModels:
    @pytest.mark.release
    @pytest.mark.parametrize("kind", ["mistral", "llama"])
    def test_a_transformers_model_exchanges_only_the_keys_in_its_window_or_its_patterns(self, kind):
        pattern = masks.sliding_window(left=3) | masks.global_tokens(2) if kind == "llama" else None
        bsa.hf.register(pattern, name="sharded", mesh=RING, partition_spec=("x", None, "y", None))
        ids, rows = hf_models.text(), ([13, 27], [22, 18])

        def run(model):
            inputs = [sharded(x, ("x", "y")) for x in (ids, hf_models.positions_of(*rows))]
            logits = model(inputs[0], position_ids=inputs[1], use_cache=False).logits
            graph = torch_xla._XLAC._get_xla_tensors_hlo([logits])
            assert "collective-permute" in graph
            assert "all-gather" not in graph
            return logits

        ours, eager = (hf_models.build(kind, name, num_hidden_layers=1) for name in ("sharded", "eager"))
        q, kv = positions(64)
        under_the_pattern = [hf_models.under((kv >= q - 3) | (kv < 2))] * (kind == "llama")
        got = hf_models.logits_and_gradients(ours.to("xla"), run)
        hf_models.assert_matches(got, eager, hf_models.one_by_one(ids, rows, *under_the_pattern))

    @pytest.mark.release
    def test_the_example_on_a_mesh_matches_its_dense_twin(self, capsys):
        sys.path.insert(0, str(ROOT / "examples"))
        import train

        flags = "--mesh batch=2,sequence=2 --length 256 --window 48 --layers 1 --heads 1 --steps 2"
        train.main([*flags.split(), "--text", str(ROOT / "examples/model.py")])
        assert "the first 2 steps match the dense twin" in capsys.readouterr().out


def attend(batch=4, heads=4, kv_heads=4, q_len=8, kv_len=8, device="xla", **options):
    tensors = (x.to(device) for x in inputs(batch, heads, q_len, kv_len, kv_heads=kv_heads))
    return bsa.block_sparse_attention(*tensors, enable_gqa=True, **options)


class TestArguments:
    @pytest.mark.parametrize(
        ("shape", "names", "shard"),
        [
            ((4,), None, "1,4,8,32"),
            ((4, 1), ("x", "y"), "1,4,8,32"),
            ((1, 4), ("data", "model"), "4,1,8,32"),
            ((2, 2), ("sequence", "fsdp"), "2,4,4,32"),
        ],
    )
    def test_a_clear_global_mesh_is_used(self, shape, names, shard):
        xs.set_global_mesh(xs.Mesh([0, 1, 2, 3], shape, names))
        graph = torch_xla._XLAC._get_xla_tensors_hlo([attend()])
        assert re.search(rf'f32\[{shard}\]\S* custom-call.*"SPMDFullToShardShape"', graph)

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({}, ValueError, "must be told how it is sharded.*set_global_mesh"),
            ({"partition_spec": SEQUENCE}, ValueError, "pass mesh="),
            ({"mesh": RING}, ValueError, "cannot tell whether mesh axis 'x'.*pass partition_spec"),
            ({"mesh": LINE, "batch": 2}, ValueError, "a batch of 2, which the mesh's default .* among 4"),
            ({"mesh": LINE, "device": "cpu"}, ValueError, "query is on cpu"),
            ({"mesh": (2, 2)}, TypeError, "mesh is a tuple"),
            ({"mesh": LINE, "partition_spec": "data"}, TypeError, "partition_spec is a str"),
            ({"mesh": LINE, "partition_spec": ("data",)}, ValueError, "has 1 entries; pass 4"),
            ({"mesh": LINE, "partition_spec": (None, None, None, 0)}, ValueError, "shards the head width"),
            ({"mesh": LINE, "partition_spec": ("data", 0, None, None)}, ValueError, "uses a mesh axis twice"),
            ({"mesh": LINE, "partition_spec": ("x", None, None, None)}, ValueError, "'x', which is no axis"),
            ({"mesh": LINE, "partition_spec": (None, 0, None, None), "heads": 2, "kv_heads": 2}, ValueError, "2 heads"),
        ],
    )
    def test_a_bad_one_is_explained(self, options, error, message):
        with pytest.raises(error, match=message):
            attend(**options)
