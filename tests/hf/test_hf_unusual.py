"""transformers models whose configs, layers or masks are out of the ordinary."""

import warnings

import pytest
import torch

import torch_bsattn as bsa
from tests.support.hf_models import CACHE, CONFIGS, V5, assert_same_logits, build, positions_of, text, transformers
from torch_bsattn._hf import hybrids

masking_utils = pytest.importorskip("transformers.masking_utils")

DECODER = CONFIGS["llama"]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
EXPERTS["shared_expert_intermediate_size"] = 16
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
HYBRIDS = {
    "qwen3_next": {
        **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, **EXPERTS},
    },
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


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


@pytest.fixture
def hybrid_warnings(monkeypatch):
    monkeypatch.setattr(hybrids, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught if "packed documents" in str(warning.message)]


@pytest.mark.parametrize("kind", [*HYBRIDS, "llama"])
def test_packed_documents_in_a_hybrid_model_warn_once(kind, hybrid_warnings):
    model = build(kind, **DECODER, **HYBRIDS.get(kind, {}))
    model(text(), position_ids=positions_of([40], [40]), use_cache=False)
    assert not hybrid_warnings()
    for _ in range(2):
        model(text(), position_ids=positions_of([40], [15, 25]), use_cache=False)
    assert [message.split()[0] for message in hybrid_warnings()] == ([kind] if kind in HYBRIDS else [])


def test_a_compiled_hybrid_model_warns_without_reading_the_positions(hybrid_warnings):
    model = torch.compile(build("lfm2", **DECODER, **HYBRIDS["lfm2"]), backend="eager")
    model(text(), position_ids=positions_of([40], [15, 25]), use_cache=False)
    (message,) = hybrid_warnings()
    assert "If its rows hold" in message


@pytest.mark.xla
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


def test_a_model_that_loses_its_positions_raises_rather_than_mixing_documents():
    class Renaming(transformers.LlamaModel):
        def forward(self, input_ids, position_ids):
            places = position_ids
            del position_ids
            hidden, steps = self.embed_tokens(input_ids), {} if V5 else {"cache_position": places[0].sort().indices}
            mask = masking_utils.create_causal_mask(self.config, hidden, None, **{CACHE: None}, **steps)
            return self.layers[0].self_attn(hidden, self.rotary_emb(hidden, places), mask)

    with pytest.raises(ValueError, match=r"Renaming takes position_ids.*would see each other"):
        Renaming(build("llama").config)(text(1), positions_of([13, 27]))
