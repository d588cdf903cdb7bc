"""Packed documents stay apart, or are refused, in models that keep their boundaries from attention or get round it."""

import pytest
import torch

from tests.support.hf_models import (
    CACHE,
    CONFIGS,
    EXPANDERS,
    V5,
    assert_same_logits,
    build,
    logits_and_gradients,
    one_by_one,
    paligemma,
    positions_of,
    text,
    transformers,
)

DECODER = CONFIGS["llama"]
ROWS = ([13, 27], [22, 18])
ENDS = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 13, 40, 62, 80]))
HYBRIDS = {
    "qwen3_next": {
        **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, "mlp_only_layers": [0, 1]},
    },
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 4, "chunk_size": 8, "head_dim": 32},
    "minimax": {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2},
}


@pytest.mark.parametrize("kind", EXPANDERS)
def test_documents_stay_apart_where_the_model_expands_its_own_mask(kind):
    got = build(kind)(text(), torch.ones(2, 40, dtype=torch.long), position_ids=positions_of(*ROWS)).logits
    assert_same_logits(got, build(kind, "eager"), one_by_one(text(), ROWS))


@pytest.mark.parametrize("kind", ["llama", "granitemoe", "gpt2"])  # on 4.57, only the first passes them to its layers
def test_cu_seq_lens_separates_documents_whose_positions_run_on(kind):
    ids = positions_of(*ROWS).eq(0).cumsum(1)
    allowed = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
    got = build(kind)(text(), **ENDS, max_length_q=27, max_length_k=27).logits
    eager = build(kind, "eager")
    assert_same_logits(got, eager, lambda m: m(text(), attention_mask=torch.where(allowed, 0, -1e9)).logits)


def test_a_mask_that_a_model_builds_for_its_language_model_is_not_the_users():
    """PaliGemma's prefixes see each other's tokens in both directions, and its positions count from 1."""
    is_suffix = (positions_of(*ROWS) >= 5).long()

    def run(model, ids, positions, kinds):
        given = {"attention_mask": torch.ones_like(ids), "token_type_ids": kinds, "labels": ids}
        return model(ids, position_ids=positions + 1, **given).logits

    def alone(model, ids):
        positions = positions_of([ids.shape[1]])
        return run(model, ids, positions, (positions >= 5).long())

    got = run(paligemma("bsattn"), text(), positions_of(*ROWS), is_suffix)
    assert_same_logits(got, paligemma("eager"), one_by_one(text(), ROWS, alone))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recalls_the_documents_of_its_own_forward(reentrant):
    """Two forwards come before the backward. Before transformers 5, the model's mask is a plain tensor."""

    def run(model):
        return torch.cat([model(text(), **ENDS).logits, model(text(), position_ids=positions_of([9, 31])).logits])

    model = build("granitemoe", use_cache=False).train()
    wanted = logits_and_gradients(model, run)
    for layer in model.model.layers:

        def checkpointed(hidden, attention_mask, forward=layer.forward, **more):
            def inner(hidden, mask):
                return forward(hidden, attention_mask=mask, **more)

            return torch.utils.checkpoint.checkpoint(inner, hidden, attention_mask, use_reentrant=reentrant)

        layer.forward = checkpointed
    torch.testing.assert_close(logits_and_gradients(model, run), wanted)


def test_positions_that_reach_neither_the_mask_nor_the_attention_still_count():
    class Renaming(transformers.LlamaModel):
        def forward(self, input_ids, position_ids):
            hidden, steps = self.embed_tokens(input_ids), {} if V5 else {"cache_position": torch.arange(40)}
            mask = transformers.masking_utils.create_causal_mask(self.config, hidden, None, **{CACHE: None}, **steps)
            return self.layers[0].self_attn(hidden, self.rotary_emb(hidden, position_ids), mask)[0]

    model, other = Renaming(build("llama").config), torch.cat([text(seed=1)[:, :13], text()[:, 13:]], 1)
    first, second = (model.forward(ids, positions_of([13, 27])) for ids in (text(), other))
    assert torch.equal(first[:, 13:], second[:, 13:])


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize("packing", [{"position_ids": positions_of([40], [15, 25])}, ENDS])
def test_a_hybrid_model_refuses_packed_rows(kind, packing):
    with pytest.raises(ValueError, match=r"several documents.*would carry one into the next"):
        build(kind, **DECODER | HYBRIDS[kind])(text(), **packing)


def test_a_hybrid_model_takes_padding_and_a_cache_but_no_new_document_after_it():
    model, eager = (build("lfm2", name, **DECODER, **HYBRIDS["lfm2"]) for name in ("bsattn", "eager"))
    options = {"attention_mask": (torch.arange(40) >= torch.tensor([[7], [0]])).long(), "max_new_tokens": 3}
    assert torch.equal(model.generate(text(), **options), eager.generate(text(), **options))
    cache = getattr(model(text(), use_cache=True), CACHE)
    with pytest.raises(ValueError, match="several documents"):
        model(text(), position_ids=positions_of([40]), **{CACHE: cache})


@pytest.mark.default_stack
@pytest.mark.usefixtures("kernels")
def test_where_positions_cannot_be_read_a_hybrid_model_gives_nan_for_a_packed_row():
    torch.compiler.reset()
    model = build("lfm2", **DECODER, **HYBRIDS["lfm2"])
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        got = compiled(text(), position_ids=positions_of([40], [15, 25]), use_cache=False).logits
        torch.testing.assert_close(got[0], model(text()).logits[0])
    assert got[1].isnan().all()
