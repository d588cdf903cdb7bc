"""transformers models that add a bias to their scores, by `position_bias` or in their mask."""

import pytest
import torch

import torch_bsattn as bsa
from tests.support.hf_models import (
    CONFIGS,
    V5,
    assert_matches,
    assert_same_logits,
    build,
    in_float64,
    logits_and_gradients,
    one_by_one,
    positions_of,
    text,
    transformers,
)
from tests.support.reference import assert_as_accurate, dense_attention, inputs, positions
from torch_bsattn import masks

needs_v5 = pytest.mark.skipif(not V5, reason="before transformers 5, this model computes attention itself")

DECODER = CONFIGS["llama"]
T5 = {"vocab_size": 97, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0, "eos_token_id": None, "tie_word_embeddings": False}
IMAGES = {"image_size": 16, "patch_size": 2, "initializer_range": 0.15, "num_labels": 5}
VISION = {
    "swin": {"embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 4, **IMAGES},
    "beit": {
        **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, **IMAGES},
        **{
            "use_relative_position_bias": True,
            "use_shared_relative_position_bias": True,
            "layer_scale_init_value": 1.0,
        },
    },
}
VALID = torch.arange(40) >= torch.tensor([[7], [0]])
PLACES = VALID.cumsum(1).sub(1).clamp(min=0)


def pair(kind, auto=transformers.AutoModelForCausalLM, name="bsattn", **options):
    """(ours, eager), with the same weights. Those that start at 0, as tables of biases do, are drawn too."""
    bsa.hf.register()
    models = []
    for implementation in (name, "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **options)
        models.append(auto.from_config(config, attn_implementation=implementation).eval())
        for parameter in models[-1].parameters():
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=0.5)
    return models


def unpadded(ids):
    """In float64, Doge's own eager attention makes NaN of a row of padding."""
    return lambda model: torch.cat([model(ids[:1, 7:]).logits[0], model(ids[1:]).logits[0]])


@needs_v5
def test_t5():
    model, eager = pair("t5", transformers.AutoModelForSeq2SeqLM, **T5)

    def run(m):
        return m(text(), VALID.flip(1), decoder_input_ids=text(length=9, seed=1)).logits

    got = logits_and_gradients(model, run)
    assert [x.abs().max() > 0.01 for name, x in got.items() if "relative_attention_bias" in name] == [True, True]
    assert_matches(got, eager, run)
    ours, theirs = (m.generate(text(), attention_mask=VALID.flip(1), max_new_tokens=4) for m in (model, eager))
    assert torch.equal(ours, theirs)


@pytest.mark.skipif(V5, reason="they use the attention interface")
@pytest.mark.parametrize("kind", ["t5", "swin"])
def test_where_they_compute_attention_themselves_they_are_refused(kind):
    with pytest.raises(ValueError, match="computes attention itself"):
        pair(kind, transformers.AutoModel, **{"t5": T5, **VISION}[kind])


@needs_v5
@pytest.mark.parametrize("kind", VISION)
def test_a_bias_that_comes_in_the_mask(kind):
    """Swin's is a tensor, with -100 between its shifted windows. BEiT adds two to the mask that it asks for."""
    model, eager = pair(kind, transformers.AutoModelForImageClassification, **VISION[kind])
    pixels = torch.randn(2, 3, 16, 16)

    def run(m):
        return m(pixels.to(m.dtype)).logits

    assert_matches(logits_and_gradients(model, run), eager, run)


@needs_v5
def test_inkling():
    sliding = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16, "sliding_window_size": 8}
    layers = {"local_layer_ids": [0], "mlp_layer_types": ["dense", "dense"], "logits_mup_width_multiplier": 1.0}
    model, eager = pair("inkling_text", d_rel=4, rel_extent=24, **sliding, **layers, **DECODER)

    def run(m):
        return m(text(), VALID.long()).logits

    assert_matches(logits_and_gradients(model, run, VALID), eager, run, VALID)


def test_doge_keeps_its_best_keys_among_those_that_its_mask_allows():
    model, eager = pair("doge", keep_window_size=12, **DECODER)
    for layer in (*model.model.layers, *eager.model.layers):
        layer.self_attn.A.data.abs_().neg_()  # the bias is exp(A * x) for x > 0, which would magnify one rounding
    exact, draws = in_float64(eager), []
    for _ in range(8):  # a layer's `A` has two numbers, too few to tell eager's error from one input
        ids = torch.randperm(80).view(2, 40) + 3  # a token that came twice would tie with itself
        got = logits_and_gradients(model, lambda m, ids=ids: m(ids, VALID, position_ids=PLACES).logits, VALID)
        draws.append([got, *(logits_and_gradients(m, unpadded(ids)) for m in (exact, eager))])
    for name in draws[0][1]:
        stacks = (torch.stack([results[name] for results in side]) for side in zip(*draws, strict=True))
        assert_as_accurate(name, *stacks, torch.float32)
    rows = [[15, 25], [40]]
    assert_same_logits(model(ids, position_ids=positions_of(*rows)).logits, eager, one_by_one(ids, rows))


def test_a_pattern_counts_from_the_first_real_token_of_a_model_that_folds_its_mask_into_a_bias():
    bsa.hf.register(masks.sliding_window(left=4) | masks.global_tokens(2), name="sparse")
    model, eager = pair("doge", name="sparse", **DECODER)
    q, kv = positions(33)
    allowed = (kv <= q) & ((kv >= q - 4) | (kv < 2))
    got = model(text(), VALID, position_ids=PLACES).logits[:1, 7:]
    assert_same_logits(got, eager, lambda m: m(text()[:1, 7:], allowed[None, None]).logits)


def test_a_layer_that_drops_its_block_mask_for_a_bias_is_still_masked():
    model, eager = pair("doge", **DECODER)
    del model.config.keep_window_size  # so that, like any other model, it gets no dense mask
    assert_same_logits(model(text(), VALID, position_ids=PLACES).logits[VALID], eager, unpadded(text()))


@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_a_users_mask_may_hold_a_bias_and_gets_its_gradient(device):
    model, eager = build("llama").to(device), build("llama", "eager")
    q, kv = positions(40)
    given = torch.randn(1, 4, 40, 40).masked_fill(kv > q, torch.finfo(torch.float32).min)

    def gradient(m):
        bias = given.to(m.device, m.dtype, copy=True).requires_grad_()
        return torch.autograd.grad(m(text().to(m.device), bias).logits.square().mean(), bias)[0].cpu()

    assert_as_accurate("d_bias", gradient(model), gradient(in_float64(eager)), gradient(eager), torch.float32)


@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_two_biases_add_up_and_what_the_model_masks_is_skipped():
    """With one axis of each to broadcast, a dtype that the kernels do not take, and NaN behind the mask."""
    tensors = inputs(2, 4, 40, 40, 16, kv_heads=2)
    by_pair, by_key = torch.randn(4, 40, 40).double(), torch.randn(2, 1, 1, 40)
    options = {"allowed": VALID[:, None, None], "modify": lambda scores: scores + by_pair + by_key}
    exact, plain = (dense_attention(*(x.to(t) for x in tensors), **options)[0] for t in (torch.float64, torch.float32))
    tensors[2] = tensors[2].masked_fill(~VALID[:, None, :, None], torch.nan)
    bsa.hf.register()
    mask = by_key.masked_fill(~VALID[:, None, None], -1e9)
    got = transformers.AttentionInterface()["bsattn"](torch.nn.Module(), *tensors, mask, position_bias=by_pair)[0]
    assert_as_accurate("out", got.transpose(1, 2), exact, plain, torch.float32)
