"""Tiny transformers models on our attention, against the same weights on `eager`."""

import pytest
import torch

from tests.support.hf_models import (
    CACHE,
    DECODERS,
    KINDS,
    V5,
    assert_matches,
    assert_same_logits,
    build,
    logits_and_gradients,
    one_by_one,
    positions_of,
    text,
    transformers,
)

ROWS = ([13, 1, 1, 25], [22, 18])
DROPOUT = {  # with the same heads and scale, so that they share kernels
    "llama": {"attention_dropout": 0.25, "num_key_value_heads": 4},
    "gpt2": {"attn_pdrop": 0.25, "scale_attn_by_inverse_layer_idx": False},
}


def padding(kind):
    valid = torch.ones(2, 40, dtype=torch.long)
    valid[0, {"none": slice(0), "left": slice(11), "right": slice(27, None), "holes": slice(9, 14)}[kind]] = 0
    return valid


@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_match_eager(kind, side):
    valid = padding(side)
    inputs = {} if side == "none" else {"attention_mask": valid}
    if side in ("left", "holes"):  # as generate numbers them
        inputs["position_ids"] = (valid.cumsum(1) - 1).masked_fill(valid == 0, 1)

    def run(model):
        return model(text(), **inputs).logits

    got = logits_and_gradients(build(kind), run, valid.bool())
    assert_matches(got, build(kind, "eager"), run, valid.bool())


@pytest.mark.parametrize("all_ones_mask", [False, True])  # transformers itself leaks in both
@pytest.mark.parametrize("kind", KINDS)
def test_packed_documents_give_what_they_give_alone(kind, all_ones_mask):
    inputs = {"attention_mask": padding("none")} if all_ones_mask else {}
    got = logits_and_gradients(build(kind), lambda m: m(text(), position_ids=positions_of(*ROWS), **inputs).logits)
    assert_matches(got, build(kind, "eager"), one_by_one(text(), ROWS))


def test_packing_that_transformers_detects_itself():
    got = build("mistral")(text(), position_ids=positions_of(*ROWS), use_cache=False).logits
    assert_same_logits(got, build("mistral", "eager"), one_by_one(text(), ROWS))


@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_a_window_sink_logits_padding_and_documents_on_the_kernels():
    valid, rows = padding("left").bool(), ([11, 9, 20], [22, 18])
    model, eager = (build("gpt_oss", name, num_hidden_layers=1) for name in ("bsattn", "eager"))
    got = logits_and_gradients(model, lambda m: m(text(), valid, position_ids=positions_of(*rows)).logits, valid)
    assert_matches(got, eager, one_by_one(text(), rows), valid)


def test_one_row_of_positions_serves_the_batch_and_padding_may_follow():
    valid, rows = padding("right"), ([13, 27], [13, 27])
    with torch.no_grad():
        got = build("llama")(text(), valid, position_ids=positions_of(rows[0])).logits[valid.bool()]
    assert_same_logits(got, build("llama", "eager"), lambda m: one_by_one(text(), rows)(m)[valid.bool()])


def test_positions_that_jump_ahead_stay_one_document():
    positions = (torch.arange(40) + 100 * (torch.arange(40) > 20) + 7)[None]

    def run(model):
        return model(text(), padding("none"), position_ids=positions).logits

    assert_same_logits(run(build("llama")), build("llama", "eager"), run)


def test_a_cached_document_does_not_leak_into_the_next():
    model, ids, positions = build("llama"), text(), positions_of([13, 27], [30, 10])
    cache, chunks = transformers.DynamicCache(config=model.config), []
    for part in (slice(20), slice(20, 30), slice(30, 31), slice(31, 40)):
        chunks.append(model(ids[:, part], position_ids=positions[:, part], **{CACHE: cache}).logits)
    assert_same_logits(torch.cat(chunks, 1), build("llama", "eager"), one_by_one(ids, ([13, 27], [30, 10])))


@pytest.mark.parametrize("cache", ["dynamic", "static"])  # each slides in the layers that have a window
@pytest.mark.parametrize("kind", DECODERS)
def test_greedy_tokens_match_eager(kind, cache):
    prompt, valid = text(length=6), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    options = {
        "max_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got = build(kind).generate(prompt, attention_mask=valid, cache_implementation=cache, **options)
    eager = build(kind, "eager")
    assert torch.equal(got.sequences, eager.generate(prompt, attention_mask=valid, **options).sequences)

    whole = torch.cat([valid, torch.ones(2, 12, dtype=torch.long)], 1)
    inputs = {"attention_mask": whole, "position_ids": (whole.cumsum(1) - 1).clamp(min=0)}
    assert_same_logits(torch.stack(got.logits, 1), eager, lambda m: m(got.sequences, **inputs).logits[:, 5:-1])


def test_a_prompt_longer_than_the_window_and_beam_search():
    options = {"max_new_tokens": 5, "do_sample": False, "num_beams": 2}
    got, wanted = (build("mistral", name).generate(text(1), **options) for name in ("bsattn", "eager"))
    assert torch.equal(got, wanted)


@pytest.mark.parametrize(("kind", "additive"), [("llama", False), ("llama", True), ("granitemoe", True)])
def test_a_4d_mask_is_obeyed_as_it_is(kind, additive):
    allowed = (torch.rand(2, 1, 40, 40, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(40).bool()
    bias = torch.where(allowed, 0, torch.finfo(torch.float32).min)
    positions = positions_of(*ROWS)  # the mask alone decides
    got = build(kind)(text(), bias if additive else allowed, position_ids=positions).logits
    assert_same_logits(got, build(kind, "eager"), lambda m: m(text(), bias, position_ids=positions).logits)


@pytest.mark.parametrize("packed", [False, True])
def test_chunked_attention(packed):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = {
        "intermediate_size": 64,
        "intermediate_size_mlp": 64,
        "num_hidden_layers": 2,
        "moe_layers": [],
        **sizes,
    }
    config |= {"vocab_size": 97, "initializer_range": 0.15, "attention_chunk_size": 12, "pad_token_id": 0}
    valid = padding("none" if packed else "left")
    inputs = {"position_ids": positions_of(*ROWS), "use_cache": False} if packed else {"attention_mask": valid}

    def run(model):
        return model(text(), **inputs).logits[valid.bool()]

    assert_same_logits(run(build("llama4_text", **config)), build("llama4_text", "eager", **config), run)


def test_an_encoder_decoder_keeps_its_cross_attention_whole():
    sizes = {
        "d_model": 64,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
    }
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "vocab_size": 97, "init_std": 0.15}

    def bart(implementation):
        torch.manual_seed(0)
        config = transformers.BartConfig(**sizes, **heads)
        return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=implementation).eval()

    def run(model):
        return model(text(), padding("right"), decoder_input_ids=text(length=17, seed=1)).logits

    build("llama")
    assert_same_logits(run(bart("bsattn")), bart("eager"), run)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])  # one passes its mask by keyword, the other by position
@pytest.mark.usefixtures("kernels")
@pytest.mark.default_stack
def test_gradient_checkpointing_keeps_the_mask_and_the_dropout(kind, reentrant):
    def run(model):
        torch.manual_seed(3)
        return model(text(), position_ids=positions_of(*ROWS), attention_mask=padding("none"), use_cache=False).logits

    model = build(kind, **DROPOUT[kind])
    without_dropout = one_by_one(text(), ROWS)(build(kind, "eager", **DROPOUT[kind]))
    wanted = logits_and_gradients(model.train(), run)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(logits_and_gradients(model, run), wanted)
    assert not torch.allclose(wanted["logits"], without_dropout, atol=0.01)


@pytest.mark.skipif(not V5, reason="new in transformers 5")
def test_blocks_of_tokens_that_see_each_other():
    blocks = torch.full((2, 40), -1)
    blocks[0, 5:20], blocks[1, 10:15], blocks[1, 15:30] = 0, 0, 1

    def run(model):
        embeddings = model.model.embed_tokens(text())
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embeddings, None, None, block_sequence_ids=blocks
        )
        return model(text(), mask).logits

    assert_same_logits(run(build("llama")), build("llama", "eager"), run)
