"""transformers' continuous batching gives the tokens of `generate`."""

import pytest
import torch

import torch_bsattn as bsa
from tests.support.hf_models import CONFIGS, V5, build, text, transformers
from torch_bsattn import masks

pytestmark = pytest.mark.skipif(not V5, reason="before transformers 5, continuous batching takes no custom attention")

PROMPTS = [text(1, length, seed=length)[0].tolist() for length in (3, 41, 17, 9, 26)]


def batched(model, prompts=PROMPTS):
    """The steps are so short that prompts are cut, and mix with other requests' single tokens."""
    config = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=16, max_requests_per_batch=4)
    generation = transformers.GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, generation, continuous_batching_config=config, progress_bar=False)
    return list(results.values())


def singly(model):
    return [
        model.generate(torch.tensor([x]), max_new_tokens=10, do_sample=False)[0, len(x) :].tolist() for x in PROMPTS
    ]


@pytest.mark.parametrize(("kind", "like"), [("llama", "llama"), ("gpt_oss", "gpt_oss"), ("phimoe", "mistral")])
def test_the_models_own_masks(kind, like):
    """PhiMoE's layers do not pass on their window."""
    model, eager = (build(kind, name, **CONFIGS[like]) for name in ("bsattn", "eager"))
    assert [result.generated_tokens for result in batched(model)] == singly(eager)


def test_a_pattern_sees_true_positions_where_a_sliding_layer_has_dropped_keys():
    layout = torch.rand(20, 20, generator=torch.manual_seed(0)) < 0.5
    bsa.hf.register(masks.from_blocks(layout, 3) | masks.sliding_window(left=1), name="pattern")
    model = build("gemma2", "pattern")
    assert [result.generated_tokens for result in batched(model)] == singly(model) != singly(build("gemma2", "eager"))


@pytest.mark.parametrize("pads", [False, True])
def test_single_tokens_read_the_pages_in_place_and_a_tpus_steps_have_few_shapes(pads, monkeypatch):
    from torch_bsattn._hf import continuous

    bsa.hf.register(masks.sliding_window(left=5) | masks.global_tokens(2), name="pattern")
    model, on_pages, paged, shapes = build("llama", "pattern"), continuous.on_pages, [], set()
    expected = singly(model)
    monkeypatch.setattr(continuous, "on_pages", lambda *args: paged.append(1) or on_pages(*args))
    monkeypatch.setattr(continuous, "COMPILES_EACH_SHAPE", ["cpu"] * pads)

    def note(_, args, kwargs):
        shapes.add((kwargs["input_ids"].shape[1], len(kwargs.get("read_index", [[]])[0])))

    model.model.register_forward_pre_hook(note, with_kwargs=True)
    assert [result.generated_tokens for result in batched(model)] == expected
    assert paged
    assert (len(shapes) <= 6) == pads, shapes


def test_other_names_are_still_transformers_to_judge():
    model = build("llama", "flex_attention")
    with pytest.raises(ValueError, match="not supported for continuous batching"):
        batched(model)
