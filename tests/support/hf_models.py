"""Tiny random transformers models, all with the same attention shapes so that they share kernels."""

import copy
import inspect
import re

import pytest
import torch

import torch_bsattn as bsa
from tests.support.reference import assert_as_accurate
from torch_bsattn import masks

transformers = pytest.importorskip("transformers")

V5 = int(transformers.__version__.partition(".")[0]) >= 5
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
VOCABULARY, WINDOW = 97, 8
SPARSE = masks.sliding_window(left=4) | masks.global_tokens(2)

# Weights this large make attention sharp, so that a wrong mask, scale or cap shows.
_SHARED = {
    "vocab_size": VOCABULARY,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    **_SHARED,
}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16, **_ENCODER}
_WINDOWED = {"sliding_window": WINDOW, **_DECODER}
CONFIGS = {
    "llama": _DECODER,
    "mistral": _WINDOWED,
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9, **_WINDOWED},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, **_WINDOWED},
    "gpt2": {
        **{"n_embd": 64, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True, **_SHARED},
        **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    },
    "modernbert": {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2, **_ENCODER},
    "granitemoe": {"num_local_experts": 2, "num_experts_per_tok": 1, "attention_multiplier": 0.25, **_DECODER},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.15, **_ENCODER},
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "gpt2"]
EXPANDERS = ["granitemoe", "opt"]  # before transformers 5, they make a 4-D mask of their own from the 2-D one
KINDS = [
    *DECODERS,
    pytest.param("modernbert", marks=pytest.mark.skipif(not V5, reason="takes no custom attention")),
]


def build(kind, implementation="bsattn", **changes):
    """The same weights for every implementation."""
    bsa.hf.register()
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy({**CONFIGS.get(kind, {}), **changes}))
    auto = transformers.AutoModelForMaskedLM if kind == "modernbert" else transformers.AutoModelForCausalLM
    options = {"experts_implementation": "eager"} if V5 else {}  # the others have no float64
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=implementation, **options).eval()


def paligemma(implementation):
    bsa.hf.register()
    parts = {"vision_config": {"image_size": 16, "patch_size": 8, **VISION}, "text_config": dict(_DECODER)}
    config = transformers.PaliGemmaConfig(**parts, projection_dim=64, image_token_index=2, vocab_size=VOCABULARY)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=implementation).eval()


def text(batch=2, length=40, seed=0):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def positions_of(*rows):
    """Each row lists its documents' lengths."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def one_by_one(ids, rows, forward=lambda model, document: model(document).logits):
    """What runs each document alone, and lays the logits out as the packed rows."""

    def run(model):
        documents = [row.split(lengths) for row, lengths in zip(ids, rows, strict=True)]
        return torch.stack([torch.cat([forward(model, part[None])[0] for part in row]) for row in documents])

    return run


def under(allowed):
    """Runs an eager model on one document, with a pattern as a dense mask."""

    def run(model, ids):
        length = ids.shape[1]
        bias = torch.where(allowed[:length, :length].tril(), 0, -1e9)[None, None]
        return model(ids, attention_mask=bias, position_ids=positions_of([length])).logits

    return run


def logits_and_gradients(model, run, where=slice(None)):
    """By name, for a seeded loss on the logits `run(model)[where]`."""
    model.zero_grad()
    logits = run(model)[where]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    logits.backward(weights.to(logits))
    if logits.is_xla:  # else each read would compile a graph of its own
        pytest.importorskip("torch_xla").sync()
    grads = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    if mixers := [name for name in grads if re.search(r"[._]hc[._]", name)]:
        # Some have three numbers, whose error is by chance twice eager's as often as it is half.
        grads["hyper-connections"] = torch.cat([grads.pop(name).flatten() for name in mixers])
    return {"logits": logits.detach().cpu(), **grads}


def in_float64(eager):
    """Its softmax stays in float32, where float64's lowest number would make a row of padding NaN."""

    def soften(module, args, kwargs):
        mask = kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.is_floating_point():
            return args, {**kwargs, "attention_mask": mask.clamp(min=-1e30)}

    model = copy.deepcopy(eager).double()
    for module in model.modules():
        module.register_forward_pre_hook(soften, with_kwargs=True)
    return model


def assert_matches(got, eager, run, where=slice(None)):
    """Holds `logits_and_gradients` to those of the eager model, by the rule of all the other tests."""
    plain = logits_and_gradients(eager, run, where)
    exact = logits_and_gradients(in_float64(eager), run, where)
    assert got.keys() == exact.keys()
    for name in exact:
        assert_as_accurate(name, got[name], exact[name], plain[name], torch.float32)


def assert_same_logits(got, eager, run):
    with torch.no_grad():
        assert_as_accurate("logits", got, run(in_float64(eager)), run(eager), torch.float32)
