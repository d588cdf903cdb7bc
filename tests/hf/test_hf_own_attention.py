"""A model that computes attention itself would ignore a pattern, and is refused."""

import importlib

import pytest
import torch

import torch_bsattn as bsa
from tests.support.hf_models import SPARSE, build, text, transformers

BLOOM = {"vocab_size": 97, "hidden_size": 16, "n_layer": 1, "n_head": 2}


def test_a_model_with_attention_of_its_own_is_refused_as_it_loads(tmp_path):
    build("bloom", "eager", **BLOOM).save_pretrained(tmp_path)
    bsa.hf.register(SPARSE, name="sparse")
    with pytest.raises(ValueError, match=r"BloomModel computes attention itself.*'sparse'.*stay dense"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sparse")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"cannot switch BloomForCausalLM.*stay dense"):
        model.set_attn_implementation("sparse")


def test_a_composite_model_is_refused_for_its_decoder_and_for_another_part_with_a_pattern():
    def composite(encoder, decoder, implementation="bsattn"):
        parts = {"encoder": {**BLOOM, "model_type": encoder}, "decoder": {**BLOOM, "model_type": decoder}}
        config = transformers.VisionEncoderDecoderConfig(**parts)
        return transformers.VisionEncoderDecoderModel._from_config(config, attn_implementation=implementation)

    bsa.hf.register()
    bsa.hf.register(SPARSE, name="sparse")
    assert composite("bloom", "gpt2").decoder.config._attn_implementation == "bsattn"
    with pytest.raises(ValueError, match=r"BloomModel computes attention itself.*name only the parts"):
        composite("bloom", "gpt2", "sparse")
    with pytest.raises(ValueError, match="BloomModel computes attention itself"):
        composite("gpt2", "bloom")
    assert composite("gpt2", "bloom", {"encoder": "bsattn", "decoder": "eager"}).decoder is not None


def test_a_layer_with_attention_of_its_own_among_others_refuses_a_pattern():
    bsa.hf.register(SPARSE, name="sparse")
    model = build("llama", "sparse")
    model.model.layers[1].self_attn = build("bloom", "eager", **BLOOM).transformer.h[0].self_attention
    with pytest.raises(ValueError, match="BloomAttention of LlamaModel computes attention itself"):
        model(text())


def test_a_users_model_may_add_attention_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "pooled_llama.py").write_text(
        "from torch.nn import MultiheadAttention\n"
        "from transformers import LlamaModel\n"
        "class Pooled(LlamaModel):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.pool = MultiheadAttention(config.hidden_size, 1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("pooled_llama").Pooled(build("llama").config)
    assert model.config._attn_implementation == "bsattn"


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (torch.zeros(1).add, TypeError),
        (lambda mask: mask.float(), AttributeError),
        (lambda mask: torch.softmax(torch.zeros(2, 4, 40, 40) + mask, -1), TypeError),
    ],
)
def test_a_layer_that_computes_with_its_mask_raises_rather_than_going_unmasked(use, error):
    model = build("llama")
    model.model.layers[0].self_attn.forward = lambda attention_mask, **_: use(attention_mask)
    with pytest.raises(error, match="outside transformers' attention interface"):
        model(text())
