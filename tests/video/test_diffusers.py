"""`diffusers.apply`, against each model's own attention under the same dense mask."""

import copy
import importlib
import json

import pytest
import torch

import torch_bsattn as bsa
from tests.support.diffusers_models import FAMILIES, PROMPT, WINDOW, DenseMask, build, inputs_of
from tests.support.isolated import ROOT, run_python
from tests.support.reference import assert_as_accurate
from torch_bsattn import masks

pytestmark = pytest.mark.newest_stack

WIDE, TALL = (3, 4, 6), (3, 6, 4)  # as many tokens, so that only the grid tells them apart


def near(grid):
    return masks.neighborhood(grid, WINDOW[-len(grid) :])


def results(model, outputs):
    learned = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(sum(x.square().mean() for x in outputs), learned, materialize_grads=True)
    return [x.detach().cpu() for x in (*outputs, torch.cat([x.flatten() for x in gradients]))]


def run(model, family, grid, to="cpu"):
    given = {name: x.to(to) if isinstance(x, torch.Tensor) else x for name, x in inputs_of(family, grid).items()}
    return model(**given, return_dict=False)[0]


def expected(plain, family, grids, layers, to):
    def one(grid):
        with DenseMask(family, grid, layers) as mode:
            out = run(plain, family, grid, to)
        assert mode.calls == 2
        return out

    return results(plain, list(map(one, grids)))


def assert_matches(model, plain, family, grids=(WIDE,), layers=None, to="cpu"):
    """Not all of these models run in float64, so the two may differ by float32's rounding term alone."""
    got = results(model, [run(model, family, grid, to) for grid in grids])
    for number, pair in enumerate(zip(got, expected(plain, family, grids, layers, to), strict=True)):
        assert_as_accurate(f"result {number}", pair[0], pair[1].double(), pair[1], torch.float32)


@pytest.mark.both_stacks
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_at_two_resolutions_with_checkpoints(family):
    model, plain = build(family), build(family)
    bsa.diffusers.apply(model, near)
    model.enable_gradient_checkpointing()
    assert_matches(model, plain, family, [WIDE, TALL])
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert not torch.allclose(run(model, family, WIDE), run(plain, family, WIDE), atol=1e-4)


@pytest.mark.parametrize("family", ["hunyuan", "cogvideo"])
def test_some_layers_a_copy_and_no_mask(family):
    model, plain = build(family), build(family)
    bsa.diffusers.apply(model, near)
    twin = copy.deepcopy(model)
    bsa.diffusers.apply(model, near(WIDE), layers=[1])
    assert_matches(model, plain, family, layers=[1])
    assert_matches(twin, plain, family)
    bsa.diffusers.apply(model, None)
    assert_matches(model, plain, family, layers=[])


def test_a_shared_processor_and_lora():
    from peft import LoraConfig

    model, plain = build("wan"), build("wan")
    model.set_attn_processor(plain.blocks[0].attn1.processor)
    bsa.diffusers.apply(model, near)
    for each in (model, plain):
        torch.manual_seed(2)
        each.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    assert_matches(model, plain, "wan")


@pytest.mark.parametrize(
    "family", [x if x in ("wan", "cogvideo") else pytest.param(x, marks=pytest.mark.release) for x in FAMILIES]
)
def test_compiled(family):
    torch.compiler.reset()
    model, plain = build(family), build(family)
    bsa.diffusers.apply(model, near)
    model.enable_gradient_checkpointing()
    if family == "flux":
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    assert_matches(torch.compile(model, backend="aot_eager", fullgraph=family != "flux"), plain, family, [WIDE, TALL])


@pytest.mark.xla
def test_on_the_xla_device():
    model = build("flux").to("xla")
    bsa.diffusers.apply(model, near)
    assert_matches(model, build("flux").to("xla"), "flux", to="xla")


def test_what_would_stay_dense_or_does_not_fit_raises():
    model, apply = build("flux"), bsa.diffusers.apply
    for arguments, layers, error, message in [
        ((torch.nn.Linear(1, 1), near), None, TypeError, "a Linear has its self-attention"),
        ((model, 3), None, TypeError, "mask is a int"),
        ((model, near), [2], ValueError, "the model has 2"),
        ((model, near), 1, TypeError, "layers is a int"),
    ]:
        with pytest.raises(error, match=message):
            apply(*arguments, layers=layers)
    for mask, message in [
        (near(TALL[1:]), r"one of \(4, 6\)"),
        (masks.neighborhood((4, 6), 3, start=2), f"from {PROMPT} on"),
    ]:
        apply(model, mask)
        with pytest.raises(ValueError, match=message):
            run(model, "flux", WIDE)
    with pytest.raises(ValueError, match="not those of one image"):
        model(**inputs_of("flux", WIDE) | {"img_ids": torch.randn(24, 3)})
    apply(model, near)
    model.set_attention_backend("native")
    with pytest.raises(RuntimeError, match="would attend without its mask"):
        run(model, "flux", WIDE)
    model.set_attn_processor(lambda *args: None)
    with pytest.raises(ValueError, match="would stay dense"):
        apply(model, near)


@pytest.mark.both_stacks
def test_a_saved_model_keeps_its_mask_or_says_what_it_lacks(tmp_path):
    model, config = build("wan"), tmp_path / "config.json"
    bsa.diffusers.apply(model, near(WIDE) & masks.key_padding(torch.arange(72) < 72), layers=[0])
    model.save_pretrained(tmp_path)
    assert_matches(type(model).from_pretrained(tmp_path), build("wan"), "wan", layers=[0])

    config.write_text(config.read_text().replace("[3, 2, 1, 1]", "[3, 3, 1, 1]"))
    with pytest.raises(ValueError, match="damaged or edited"):
        type(model).from_pretrained(tmp_path)
    bsa.diffusers.apply(model, near)
    model.save_pretrained(tmp_path)
    assert json.loads(config.read_text())["quantization_config"]["attention"]["was_a_function"]
    with pytest.raises(RuntimeError, match="pass that function"):
        run(type(model).from_pretrained(tmp_path), "wan", WIDE)


def test_without_the_library_a_saved_model_does_not_load(tmp_path):
    bsa.diffusers.apply(model := build("wan"), near(WIDE))
    model.save_pretrained(tmp_path)
    run_python(f"""
        import diffusers, pytest
        with pytest.raises(ValueError, match="import torch_bsattn before loading"):
            diffusers.AutoModel.from_pretrained({str(tmp_path)!r})
        import torch_bsattn
        assert diffusers.AutoModel.from_pretrained({str(tmp_path)!r}).torch_bsattn.layers == (0, 1)
    """)


@pytest.mark.release
def test_the_example_differs_from_the_models_own_attention_only_under_a_smaller_window(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    main, small = importlib.import_module("video").main, ["--frames", "9", "--height", "96", "--width", "128"]
    assert main([*small, "--window", "3", "6", "8"]) < 1e-6 < 1e-4 < main([*small, "--window", "1", "3", "3"])
