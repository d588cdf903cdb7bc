"""transformers models whose configs, layers or masks are out of the ordinary."""

import pytest
import torch

import torch_bsattn as bsa
from tests.support.hf_models import (
    CONFIGS,
    SPARSE,
    V5,
    VISION,
    assert_matches,
    assert_same_logits,
    build,
    logits_and_gradients,
    text,
    transformers,
)

masking_utils = pytest.importorskip("transformers.masking_utils")

DECODER = CONFIGS["llama"]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
EXPERTS["shared_expert_intermediate_size"] = 16


@pytest.mark.skipif(not V5, reason="before transformers 5, this model computes attention itself")
def test_a_config_whose_unused_window_is_zero():
    model, eager = (build("qwen2_moe", name, **DECODER, **EXPERTS) for name in ("bsattn", "eager"))
    assert model.config.sliding_window == 0
    assert_same_logits(model(text()).logits, eager, lambda m: m(text()).logits)


def test_chunks_count_from_the_first_real_token():
    options = {"attention_chunk_size": 7, "intermediate_size_mlp": 64, "moe_layers": [], **DECODER}
    model, eager = (build("llama4_text", name, **options) for name in ("bsattn", "eager"))
    valid = torch.arange(40) >= torch.tensor([[3], [0]])
    assert_same_logits(model(text(), valid).logits[valid], eager, lambda m: m(text(), valid).logits[valid])


def test_a_model_with_a_table_of_its_own_layers_is_refused_as_it_loads():
    options = {"vision_config": {"image_size": 16, "patch_size": 8, **VISION}, **CONFIGS["opt"]}
    with pytest.raises(ValueError, match=r"Git\w+ computes attention itself.*\"eager\""):
        build("git", **options)
    assert build("git", "eager", **options)(text()).logits.isfinite().all()


@pytest.mark.skipif("gemma4_text" not in transformers.CONFIG_MAPPING, reason="this transformers has no Gemma 4")
def test_layers_that_share_keys_and_keep_only_the_last_queries():
    options = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 8, "global_head_dim": 16}
    options |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}
    model, eager = (build("gemma4_text", name, **DECODER | options) for name in ("bsattn", "eager"))
    valid = torch.arange(40) >= torch.tensor([[7], [0]])
    for keep in (0, 3):
        got = model(text(), valid, logits_to_keep=keep).logits[:, -3:]
        assert_same_logits(got, eager, lambda m: m(text(), valid).logits[:, -3:])
    bsa.hf.register(SPARSE, name="sparse")
    model.set_attn_implementation("sparse")
    kept, whole = (model(text(), valid, logits_to_keep=keep).logits[:, -3:] for keep in (3, 0))
    torch.testing.assert_close(kept, whole)


@pytest.mark.skipif("inkling2_text" not in transformers.CONFIG_MAPPING, reason="this transformers has no Inkling 2")
@pytest.mark.usefixtures("kernels")
def test_a_sink_logit_for_each_token(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", lambda x: x if x.dtype == torch.float64 else x.to(torch.float32))
    sliding = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16, "sliding_window_size": 8}
    options = {"n_routed_experts": 2, "num_experts_per_tok": 1, "d_rel": 4, "rel_extent": 24, "unpadded_vocab_size": 97}
    model, eager = (build("inkling2_text", name, **DECODER, **sliding, **options) for name in ("bsattn", "eager"))
    valid = torch.arange(40) >= torch.tensor([[7], [0]])

    def run(m):
        return m(text(), valid.long()).logits

    got = logits_and_gradients(model, run, valid)
    assert [x.abs().max() > 0.01 for name, x in got.items() if "sink_proj.weight" in name] == [True, True]
    assert_matches(got, eager, run, valid)


@pytest.mark.xla
@pytest.mark.usefixtures("kernels")
@pytest.mark.release
def test_gemma_3_with_an_image_on_the_xla_device():
    """Its mask is made by a `torch.where` of int32 and int64."""
    bsa.hf.register()
    vision = {"image_size": 16, "patch_size": 4, **VISION}
    options = {"mm_tokens_per_image": 4, "image_token_index": 2}

    def logits(implementation, device):
        config = transformers.Gemma3Config({**DECODER, "sliding_window": 8}, vision, **options)
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=implementation)
        ids, pixels = text(batch=1), torch.randn(1, 3, 16, 16)
        ids[:, 5:9] = 2
        given = {"input_ids": ids, "pixel_values": pixels, "token_type_ids": (ids == 2).long()}
        with torch.no_grad():
            return model.eval().to(device)(**{name: x.to(device) for name, x in given.items()}).logits.cpu()

    torch.testing.assert_close(logits("bsattn", "xla"), logits("eager", "cpu"))


def test_a_building_block_that_has_changed_its_meaning_is_refused(monkeypatch):
    def sliding_window_overlay(sliding_window):
        def inner_mask(b, h, q, kv):
            return kv >= q - sliding_window

        inner_mask.__module__, inner_mask.__qualname__ = masking_utils.__name__, "sliding_window_overlay.inner_mask"
        return inner_mask

    monkeypatch.setattr(masking_utils, "sliding_window_overlay", sliding_window_overlay)
    with pytest.raises(RuntimeError, match=r"sliding_window_overlay masks other pairs.*upgrade"):
        bsa.hf.register()
