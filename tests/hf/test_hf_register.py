"""`hf.register`: the user's pattern, what is refused, and what compiles."""

import gc
import weakref

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

import torch_bsattn as bsa
from jax_kernels import limits
from jax_kernels.expr import block_maps
from tests.support.hf_models import (
    CACHE,
    EXPANDERS,
    SPARSE,
    V5,
    WINDOW,
    assert_matches,
    assert_same_logits,
    build,
    logits_and_gradients,
    one_by_one,
    positions_of,
    text,
    transformers,
    under,
)
from tests.support.inside import jax_compiles
from tests.support.reference import BACKENDS, assert_as_accurate, dense_attention, inputs, positions
from torch_bsattn import masks

Q, KV = positions(64)
LAYOUT = torch.eye(16).bool() | (torch.rand(16, 16, generator=torch.Generator().manual_seed(0)) < 0.3)
LISTS = torch.stack([torch.arange(16), torch.arange(16) // 3], 1)
COLOURS = torch.arange(64) * 7 % 3


def same_colour(b, h, q, kv):
    return COLOURS[q] == COLOURS[kv]


# name: (what builds the mask, the same on Q and KV)
PATTERNS = {
    "window": (lambda: SPARSE, (KV >= Q - 4) | (KV < 2)),
    "blocks and mask_mod": (
        lambda: masks.from_blocks(LAYOUT, 4) & (masks.from_block_indices(LISTS, 4) | masks.from_mask_mod(same_colour)),
        LAYOUT[Q // 4, KV // 4] & ((LISTS[Q // 4] == KV[..., None] // 4).any(-1) | same_colour(0, 0, Q, KV)),
    ),
    "BlockMask": (
        lambda: create_block_mask(same_colour, None, None, 64, 64, "cpu", BLOCK_SIZE=16),
        same_colour(0, 0, Q, KV),
    ),
    "bigbird": (lambda: masks.bigbird(block_size=4, window_blocks=3, global_blocks=1, random_blocks=1), None),
}


@pytest.mark.parametrize("name", ["window", "blocks and mask_mod", "BlockMask"])
def test_a_pattern_counts_from_each_documents_first_real_token(name):
    make, allowed = PATTERNS[name]
    bsa.hf.register(make(), name="sparse")
    ids, valid = text(), torch.tensor([[0] * 7 + [1] * 33, [1] * 40])
    position_ids = positions_of([7, 33], [22, 18])
    got = build("llama", "sparse")(ids, valid, position_ids=position_ids).logits[valid.bool()]
    alone = one_by_one(ids, ([7, 33], [22, 18]), under(allowed))
    assert_same_logits(got, build("llama", "eager"), lambda model: alone(model)[valid.bool()])


@pytest.mark.parametrize("backend", [x if x == "xla" else pytest.param(x, marks=pytest.mark.release) for x in BACKENDS])
@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_gradients_under_a_pattern(backend):
    bsa.hf.register(SPARSE, name="sparse", backend=backend)
    rows = ([13, 27], [22, 18])
    model = build("llama", "sparse")
    got = logits_and_gradients(model, lambda m: m(text(), position_ids=positions_of(*rows)).logits)
    assert_matches(got, build("llama", "eager"), one_by_one(text(), rows, under(PATTERNS["window"][1])))


@pytest.mark.default_stack
@pytest.mark.usefixtures("kernels")
def test_a_patterns_lists_for_each_token_are_walked_with_no_map(monkeypatch):
    lists, rows = torch.stack([Q[:, 0] // 4, Q[:, 0] // 12], 1), ([13, 27], [22, 18])
    monkeypatch.setattr(block_maps, "listed", None)
    monkeypatch.setattr(limits, "TABLE_BYTES", 512)
    bsa.hf.register(masks.from_block_indices(lists, (1, 4)), name="listed")
    got = logits_and_gradients(build("llama", "listed"), lambda m: m(text(), position_ids=positions_of(*rows)).logits)
    allowed = (lists[..., None] == KV // 4).any(1)
    assert_matches(got, build("llama", "eager"), one_by_one(text(), rows, under(allowed)))


def test_bigbird_is_laid_out_for_the_true_length_and_refuses_any_other():
    mask = PATTERNS["bigbird"][0]()
    bsa.hf.register(mask, name="sparse")
    run = under(mask.to_dense(1, 1, 40, 40)[0, 0])
    model = build("llama", "sparse")
    whole = model(text(), torch.ones(2, 40))
    assert_same_logits(whole.logits, build("llama", "eager"), lambda m: run(m, text()))
    padded, packed = {"attention_mask": (torch.arange(40) < 30).expand(2, -1)}, {"position_ids": positions_of([9, 31])}
    for arguments in (padded, packed, {CACHE: getattr(whole, CACHE)}):
        with pytest.raises(ValueError, match=r"bigbird lays its blocks out.*from_blocks"):
            model(text(), **arguments)


def test_a_pattern_for_each_layer():
    bsa.hf.register({0: SPARSE, 1: None, 3: SPARSE}, name="sparse")
    eager, rows = build("llama", "eager", num_hidden_layers=4), ([13, 27], [22, 18])

    def narrow(layer, args, kwargs):
        length = kwargs["attention_mask"].shape[2]
        hidden = ~PATTERNS["window"][1][:length, :length]
        return args, {**kwargs, "attention_mask": kwargs["attention_mask"][..., :length].masked_fill(hidden, -1e9)}

    for number in (0, 3):
        eager.model.layers[number].register_forward_pre_hook(narrow, with_kwargs=True)
    with torch.no_grad():
        got = build("llama", "sparse", num_hidden_layers=4)(text(), position_ids=positions_of(*rows)).logits
    assert_same_logits(got, eager, one_by_one(text(), rows))
    with pytest.raises(ValueError, match=r"for layer 3, but .* has 2 layers"):
        build("llama", "sparse")(text())
    with pytest.raises(ValueError, match="Module has no layer_idx"):
        attend(*inputs(1, 4, 8), name="sparse")


def test_under_a_users_4d_mask_a_pattern_still_counts_from_each_document():
    bsa.hf.register(SPARSE, name="sparse")
    rows = ([13, 27], [22, 18])
    ids = positions_of(*rows).eq(0).cumsum(1)
    allowed = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
    got = build("llama", "sparse")(text(), allowed, position_ids=positions_of(*rows)).logits
    assert_same_logits(got, build("llama", "eager"), one_by_one(text(), rows, under(PATTERNS["window"][1])))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_pattern_keeps_its_place_in_a_sliding_cache(cache):
    bsa.hf.register(SPARSE, name="sparse")
    options = {
        "max_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    valid = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    got = build("mistral", "sparse").generate(
        text(length=6), attention_mask=valid, cache_implementation=cache, **options
    )
    alone = one_by_one(got.sequences, ([2, 16], [18]), under(PATTERNS["window"][1] & (KV > Q - WINDOW)))
    assert_same_logits(torch.stack(got.logits, 1), build("mistral", "eager"), lambda m: alone(m)[:, 5:-1])


@pytest.mark.parametrize("kind", EXPANDERS)
def test_a_pattern_skips_padding_where_the_model_expands_its_own_mask(kind):
    bsa.hf.register(SPARSE, name="sparse")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    valid = torch.tensor([[0] * 3 + [1] * 9, [1] * 12])
    got = build(kind, "sparse").generate(text(length=12), attention_mask=valid, **options)
    alone = one_by_one(got.sequences, ([3, 12], [15]), under(PATTERNS["window"][1]))
    assert_same_logits(torch.stack(got.logits, 1), build(kind, "eager"), lambda m: alone(m)[:, 11:-1])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("is_cross", [False, True])
@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_a_layer_that_serves_both_kinds_gets_the_pattern_only_in_self_attention(is_cross, compiled):
    bsa.hf.register(SPARSE, name="sparse")
    function = transformers.AttentionInterface()["sparse"]

    class SomeAttention(torch.nn.Module):  # the flags of NLLB-MoE's decoder, for either kind
        is_decoder, is_causal = True, False

        def forward(self, query, key, value, key_value_states=None):
            return function(self, query, key, value, None)[0].transpose(1, 2)

    def built():
        layer = SomeAttention()
        layer.config, layer.projection = (
            transformers.PretrainedConfig(attn_implementation="sparse"),
            torch.nn.Identity(),
        )
        return layer

    tensors = inputs(2, 4, 40, 40, 16, kv_heads=2)
    with pytest.raises(ValueError, match="set its `is_cross_attention`"):  # it has no config, and is in no model
        SomeAttention()(*tensors)
    q, kv = positions(40)
    allowed = ((kv <= q) & (kv >= q - 4)) | (q < 2) | (kv < 2) | is_cross
    exact, plain = (
        dense_attention(*(x.to(t) for x in tensors), allowed=allowed)[0] for t in (torch.float64, torch.float32)
    )
    torch.compiler.reset()
    layer = torch.compile(built(), backend="eager", fullgraph=True) if compiled else built()
    assert_as_accurate("out", layer(*tensors, tensors[1] if is_cross else None), exact, plain, torch.float32)


def test_a_models_own_overlay_is_traced():
    def run(model):
        embeddings = model.model.embed_tokens(text())
        past = (None,) if V5 else (torch.arange(40), None)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embeddings, None, *past, or_mask_function=same_colour
        )
        return model(text(), mask).logits

    assert_same_logits(run(build("llama")), build("llama", "eager"), run)


def attend(*tensors, name="bsattn", is_causal=True, **arguments):
    """The registered function, as a layer with no mask of transformers' making calls it."""
    bsa.hf.register()
    layer = torch.nn.Module()
    layer.is_causal = is_causal
    return transformers.AttentionInterface()[name](layer, *tensors, **arguments)[0].transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_without_a_mask_the_arguments_say_what_attends(is_causal):
    tensors = inputs(2, 4, 10, 30, 16, kv_heads=2)
    q, kv = positions(10, 30)
    allowed = ((q + 20 - kv).abs() < 5) & ((kv <= q + 20) | (not is_causal))
    exact, plain = (
        dense_attention(*(x.to(t) for x in tensors), allowed=allowed)[0] for t in (torch.float64, torch.float32)
    )
    got = attend(*tensors, None, is_causal=is_causal, sliding_window=5)
    assert_as_accurate("out", got, exact, plain, torch.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"head_mask": torch.ones(4)}, ValueError, "head_mask"),
        ({"position_bias": torch.ones(1, 4, 8, 9)}, ValueError, r"position_bias .* \[1, 4, 8, 8\]"),
        ({"position_bias": torch.ones(1, 4, 8, 8).long()}, TypeError, "position_bias .* convert it to float32"),
        ({"sinks": torch.ones(4)}, ValueError, r"sinks .* \[1, 4, 8, 1\]"),
        ({"attention_mask": torch.rand(1, 3, 8, 8)}, ValueError, "attention_mask .* broadcasts"),
        ({"attention_mask": torch.ones(1, 1, 8, 8).long()}, TypeError, "pass a bool one"),
        ({"attention_mask": torch.zeros(1, 1, 8, 5)}, ValueError, "8 queries on 8 keys"),
        ({"attention_mask": torch.ones(1, 8, 8)}, ValueError, "4-D mask"),
        ({"attention_mask": torch.ones(3, 8)}, ValueError, "3 rows and the input has 1"),
        ({"attention_mask": masks.causal()}, TypeError, "hf.register"),
        ({"cu_seq_lens_q": [0, 8]}, TypeError, "1-D integer tensors"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 9])}, ValueError, "running total"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 3, 8]), "cu_seq_lens_k": torch.tensor([0, 4, 8])},
            ValueError,
            "same lengths",
        ),
    ],
)
def test_what_cannot_be_honoured_raises(arguments, error, words, kernels):
    with pytest.raises(error, match=words):
        attend(*inputs(1, 4, 8), **arguments)


def test_asking_for_the_weights_raises():
    with pytest.raises(ValueError, match="output_attentions"):
        build("llama")(text(), output_attentions=True)
    model = build("llama", "eager")
    model.config.output_attentions = True
    model.set_attn_implementation("bsattn")
    with pytest.raises(ValueError, match="output_attentions"):
        model(text())


def test_patterns_that_do_not_fit_raise():
    bsa.hf.register(masks.from_blocks(LAYOUT, 2), name="sparse")
    with pytest.raises(ValueError, match=r"covers 32 tokens .* has 40"):
        build("llama", "sparse")(text())
    bsa.hf.register(masks.from_block_indices(LISTS, 4), name="sparse")
    model = build("mistral", "sparse")
    cache = transformers.DynamicCache(config=model.config)
    build("mistral", "eager")(text(), **{CACHE: cache})
    with pytest.raises(ValueError, match="sliding cache"):
        model(text(length=1), **{CACHE: cache})


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"name": "eager"}, ValueError, "meaning of its own"),
        ({"name": "my_sdpa"}, ValueError, "meaning of its own"),
        ({"name": "owner/kernel"}, ValueError, "meaning of its own"),
        ({"name": "torch_bsattn_0"}, ValueError, "meaning of its own"),
        ({"name": 3}, TypeError, "pass a string"),
        ({"mask": {-1: SPARSE}}, ValueError, "layer's number"),
        ({"mask": {"0": SPARSE}}, TypeError, "layer's number"),
        ({"mask": "window"}, TypeError, "pass a Mask"),
        ({"mask": masks.causal().shift(1)}, ValueError, "shift"),
        ({"backend": "tpu"}, ValueError, "pallas_tpu"),
        ({"mesh": (2, 2)}, TypeError, "Mesh"),
        ({"partition_spec": ("data",)}, ValueError, "pass 4"),
    ],
)
def test_bad_registrations(arguments, error, words):
    with pytest.raises(error, match=words):
        bsa.hf.register(**arguments)


@pytest.mark.usefixtures("kernels")
def test_the_partition_spec_reaches_the_attention():
    bsa.hf.register(name="sharded", partition_spec=("data", None, None, None))
    with pytest.raises(ValueError, match="SPMD"):
        build("llama", "sharded")(text())


@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_kernels_compile_once_for_each_bucket():
    model = build("llama")

    def compiles(run):
        before = jax_compiles()
        run()
        return jax_compiles() - before

    def generate(length, count):
        return lambda: model.generate(text(length=length), max_new_tokens=count, do_sample=False)

    def train(length):
        return lambda: model(text(length=length), position_ids=positions_of([5, length - 5])).logits.sum().backward()

    compiles(generate(30, 2)), compiles(generate(31, 2)), compiles(train(40)), compiles(train(41))
    assert compiles(generate(50, 30)) == compiles(train(77)) == compiles(train(128)) == 0
    assert compiles(generate(120, 12)) == 0  # a new token is planned on the host
    assert compiles(generate(130, 1)) == 1


@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_a_forward_leaves_no_tensor_to_the_garbage_collector():
    model, embeddings = build("llama"), []
    model.model.embed_tokens.register_forward_hook(lambda module, args, out: embeddings.append(weakref.ref(out)))
    model(text())  # compiling leaves garbage of its own
    gc.disable()
    try:
        model(text())
        assert embeddings[1]() is None
    finally:
        gc.enable()


def test_a_router_is_no_pattern():
    with pytest.raises(ValueError, match="one input's queries"):
        bsa.hf.register(masks.topk_blocks(*torch.zeros(2, 1, 1, 8, 4), 1, block_size=4), name="routed")


@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_no_tensor_is_quadratic():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            for tensor in torch.utils._pytree.tree_leaves(result):
                self.elements = max(self.elements, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
            return result

    length, model = 2048, build("mistral")
    with Largest() as largest, torch.no_grad():
        model(text(1, length), torch.ones(1, length), position_ids=positions_of([length // 2] * 2))
    assert length <= largest.elements <= 128 * length


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        pytest.param("llama", {}, marks=pytest.mark.default_stack),
        pytest.param(
            "llama", {"attention_mask": torch.arange(40) >= torch.tensor([[7], [0]])}, marks=pytest.mark.newest_stack
        ),
        pytest.param(
            "mistral", {"position_ids": positions_of([13, 27]), "use_cache": False}, marks=pytest.mark.newest_stack
        ),
    ],
)
@pytest.mark.usefixtures("kernels")
def test_torch_compile_makes_one_graph(kind, arguments):
    torch.compiler.reset()
    bsa.hf.register(SPARSE, name="sparse")
    model = build(kind, "sparse", num_hidden_layers=1)
    with torch.no_grad():
        got = torch.compile(model, backend="eager", fullgraph=True)(text(), **arguments).logits
        torch.testing.assert_close(got, model(text(), **arguments).logits)


@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_a_compiled_part_gets_its_documents_and_its_mask_from_outside():
    """As `generate` makes masks for a static cache. On 4.57, GPT-2's layers get no positions."""
    torch.compiler.reset()
    model, rows = build("gpt2", n_layer=1), ([13, 27], [22, 18])
    model.transformer.compile(backend="eager", fullgraph=True)
    past = (None,) if V5 else (torch.arange(40), None)
    with torch.no_grad():
        mask = transformers.masking_utils.create_causal_mask(model.config, model.transformer.wte(text()), None, *past)
        got = model(text(), attention_mask=mask, position_ids=positions_of(*rows)).logits
    assert_same_logits(got, build("gpt2", "eager", n_layer=1), one_by_one(text(), rows))
