"""transformers models that choose keys for each token."""

import inspect

import pytest
import torch

import torch_bsattn as bsa
from tests.support.hf_models import (
    CONFIGS,
    assert_matches,
    assert_same_logits,
    build,
    logits_and_gradients,
    one_by_one,
    positions_of,
    text,
    transformers,
)
from torch_bsattn import masks

INDEXED = CONFIGS["llama"] | {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 16}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "q_lora_rank": 16}
LATENT = INDEXED | EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 16, "n_group": 1, "topk_group": 1}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "head_dim": 8}
MODELS = {
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "hy_v4", "axk2"), LATENT),
    "qwen4_text": {
        **CONFIGS["llama"],
        **{"layer_types": ["indexed_attention"] * 2, "hc_lowrank": 8, "indexer_head_dim": 16, "indexer_budget": 8},
    },
    "minimax_m3_vl_text": {
        **INDEXED,
        **{"layer_types": ["full_attention", "indexed_attention"], "rotary_dim": 8, "index_n_heads": 2},
        **{"index_block_size": 4, "index_topk_blocks": 3, "mlp_layer_types": ["dense"] * 2},
        "dense_intermediate_size": 64,
    },
    "deepseek_v4": {
        **(INDEXED | EXPERTS),
        **{"num_key_value_heads": 1, "sliding_window": 8, "o_groups": 2, "o_lora_rank": 8, "index_topk": 3},
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "mlp_layer_types": ["moe"] * 2,
    },
}
VALID = torch.arange(40) >= torch.tensor([[7], [0]])


def pair(kind, name="bsattn", **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return [build(kind, implementation, **MODELS[kind] | changes) for implementation in (name, "eager")]


def generated(model, **options):
    return model.generate(text(), attention_mask=VALID.long(), max_new_tokens=5, do_sample=False, **options)


@pytest.mark.parametrize("kind", MODELS)
def test_logits_gradients_and_tokens_are_eagers(kind, monkeypatch):
    model, eager = pair(kind)
    source = inspect.getmodule(eager)
    attend = source.eager_attention_forward  # in float64, its lowest number would make a row of padding NaN
    monkeypatch.setattr(source, "eager_attention_forward", lambda *x, **k: attend(*x[:4], x[4].clamp(min=-1e30), **k))

    def run(m):
        return m(text(), VALID.long()).logits

    assert_matches(logits_and_gradients(model, run, VALID), eager, run, VALID)
    assert torch.equal(generated(model), generated(eager))


@pytest.mark.parametrize("kind", ["deepseek_v32", "minimax_m3_vl_text"])
def test_a_static_cache(kind):
    model, eager = pair(kind)
    assert torch.equal(generated(model, cache_implementation="static"), generated(eager))


@pytest.mark.parametrize("more", [{}, {"cu_seq_lens_q": torch.tensor([0, 15, 40])}])
def test_an_indexer_is_told_where_documents_start(more):
    (model, eager), rows = pair("deepseek_v32"), [[15, 25]]
    got = model(text(1), position_ids=positions_of(*rows), **more)
    assert_same_logits(got.logits, eager, one_by_one(text(1), rows))
    with pytest.raises(ValueError, match="only in a batch of one row"):
        model(text(), position_ids=positions_of(*rows), **more)


@pytest.mark.parametrize(
    "packing", [{"position_ids": positions_of([15, 25])}, {"cu_seq_lens_q": torch.tensor([0, 15, 40])}]
)
def test_compressed_keys_would_join_documents_and_are_refused(packing):
    with pytest.raises(ValueError, match=r"Compressor layers of DeepseekV4Model.*a row of its own"):
        pair("deepseek_v4")[0](text(1), **packing)


@pytest.mark.usefixtures("kernels")
def test_a_pattern_applies_after_the_choice():
    """Each token is left with itself alone, which its own block always holds."""
    bsa.hf.register(masks.sliding_window(left=0), name="itself")
    model, eager = pair("minimax_m3_vl_text", "itself")
    assert_same_logits(model(text(1, 12)).logits, eager, one_by_one(text(1, 12), [[1] * 12]))
