"""A pattern is saved and loaded with its model."""

import importlib
import json
import sys

import pytest
import torch

import torch_bsattn as bsa
from tests.support.hf_models import CONFIGS, SPARSE, V5, build, paligemma, text, transformers
from tests.support.isolated import run_python
from torch_bsattn import _on_import, masks
from torch_bsattn._hf.pattern import REGISTERED
from torch_bsattn._mask import stored, syntax

Auto = transformers.AutoModelForCausalLM
LAYOUT = torch.eye(16).bool() | (torch.rand(16, 16, generator=torch.Generator().manual_seed(0)) < 0.3)


def saved(folder, pattern=SPARSE):
    """Its logits. The name then comes to mean something else, which must not matter."""
    bsa.hf.register(pattern, name="sparse")
    model = build("llama", "sparse")
    model.save_pretrained(folder)
    logits = logits_of(model)
    bsa.hf.register(name="sparse")
    return logits


@torch.no_grad()
def logits_of(model):
    return model(text()).logits


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.release
def test_a_new_process_needs_the_library_and_nothing_more(tmp_path):
    """transformers is imported first here, and the library first in the next test."""
    wanted = saved(tmp_path / "sparse", {1: masks.from_blocks(LAYOUT, 4)})
    build("llama").save_pretrained(tmp_path / "dense")
    assert sorted(path.suffix for path in (tmp_path / "sparse").iterdir()) == [".json"] * 2 + [".safetensors"] * 2
    torch.save(text(), tmp_path / "ids.pt")
    eager = "attn_implementation" if V5 else "_attn_implementation"
    run_python(
        f"""
        import os, pytest, torch
        from transformers import AutoModelForCausalLM as Auto

        os.chdir({str(tmp_path)!r})
        Auto.from_pretrained("dense")
        Auto.from_pretrained("sparse", {eager}="eager")
        with pytest.raises(ValueError, match="torch_bsattn"):
            Auto.from_pretrained("sparse")
        import torch_bsattn
        torch.save(Auto.from_pretrained("sparse")(torch.load("ids.pt")).logits, "logits.pt")
        """
    )
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), wanted)
    assert not torch.allclose(wanted, logits_of(build("llama", "eager")), atol=0.01)


@pytest.mark.release
def test_the_library_may_be_imported_first_and_does_not_import_transformers(tmp_path):
    saved(tmp_path)
    run_python(
        f"""
        import sys, torch_bsattn
        assert "transformers" not in sys.modules
        from transformers import AutoModel
        assert AutoModel.from_pretrained({str(tmp_path)!r}).config._attn_implementation.startswith("torch_bsattn")
        """
    )


def test_a_function_runs_when_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.meta_path", [*sys.meta_path])
    seen = []
    _on_import.when_imported("imported_late", lambda module: seen.append(module.value))
    assert not seen
    importlib.import_module("imported_late")
    assert seen == [3]


@pytest.mark.parametrize("loader", [Auto, transformers.LlamaForCausalLM])
def test_an_explicit_choice_wins_and_is_what_is_saved_next(tmp_path, loader):
    wanted, dense = saved(tmp_path), logits_of(build("llama", "eager"))
    assert torch.equal(logits_of(loader.from_pretrained(tmp_path, attn_implementation=None)), wanted)
    model = loader.from_pretrained(tmp_path, attn_implementation="eager")
    assert torch.equal(logits_of(model), dense)
    model.save_pretrained(tmp_path)
    assert "bsattn" not in (tmp_path / "config.json").read_text()


def test_saving_again_keeps_the_pattern_until_the_model_is_switched(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    wanted = saved(first)
    model = Auto.from_pretrained(first)
    saved(second, masks.sliding_window(left=1))
    Auto.from_pretrained(second)  # another pattern, saved under the same name
    assert torch.equal(logits_of(model), wanted)
    model.save_pretrained(second)
    assert config_in(second) == config_in(first)
    model.set_attn_implementation("eager")
    model.save_pretrained(second)
    assert torch.equal(logits_of(Auto.from_pretrained(second)), logits_of(build("llama", "sdpa")))


@pytest.mark.usefixtures("kernels")
def test_a_loaded_pattern_takes_the_options_of_the_default_name(tmp_path):
    bsa.hf.register(SPARSE, name="sparse")
    build("llama", "sparse").save_pretrained(tmp_path)
    bsa.hf.register(partition_spec=("data", None, None, None))
    model = Auto.from_pretrained(tmp_path)
    bsa.hf.register()
    with pytest.raises(ValueError, match="SPMD"):
        model(text())


@pytest.mark.newest_stack
@pytest.mark.usefixtures("kernels")
def test_a_trainers_checkpoint_holds_the_pattern(tmp_path):
    bsa.hf.register(SPARSE, name="sparse")
    model, rows = build("llama", "sparse"), [{"input_ids": ids, "labels": ids} for ids in text()]
    options = {"max_steps": 1, "save_steps": 1, "use_cpu": True, "report_to": [], "optim": "sgd"}
    transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows).train()
    assert torch.equal(logits_of(Auto.from_pretrained(tmp_path / "checkpoint-1")), logits_of(model.cpu().eval()))


def test_each_part_of_a_model_keeps_its_own_choice(tmp_path):
    bsa.hf.register(SPARSE, name="sparse")
    paligemma({"text_config": "sparse"}).save_pretrained(tmp_path)
    config = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).config
    assert REGISTERED[config.text_config._attn_implementation].masks[None]._source == SPARSE._source
    assert config.vision_config._attn_implementation == "sdpa"
    assert transformers.GemmaConfig.from_pretrained(tmp_path)._attn_implementation in REGISTERED


def edit(folder, old, new):
    path = folder / "config.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def tensor_file(folder):
    return next(folder.glob("torch_bsattn_*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (lambda folder: tensor_file(folder).unlink(), OSError, r"needs torch_bsattn_\w+.safetensors"),
        (lambda folder: tensor_file(folder).write_bytes(b"version https://git-lfs"), ValueError, "damaged"),
        (lambda folder: edit(folder, "floordiv", "mod"), ValueError, "damaged or edited"),
        (lambda folder: edit(folder, '"torch_bsattn":', '"other":'), ValueError, "lacks it"),
        (lambda folder: edit(folder, '"format": 1', '"format": 9'), ValueError, "upgrade"),
    ],
)
def test_a_damaged_pattern_is_refused_unless_it_is_not_asked_for(tmp_path, damage, error, words):
    bsa.hf.register(masks.from_blocks(LAYOUT, 4), name="sparse")
    transformers.LlamaConfig(**CONFIGS["llama"], attn_implementation="sparse").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config_in(tmp_path), indent="\t"), newline="\r\n")
    transformers.AutoConfig.from_pretrained(tmp_path / "config.json")  # as an editor may leave it
    damage(tmp_path)
    with pytest.raises(error, match=words):
        transformers.AutoConfig.from_pretrained(tmp_path)
    assert (
        transformers.AutoConfig.from_pretrained(tmp_path, attn_implementation="eager")._attn_implementation == "eager"
    )


def test_a_masks_plain_form_holds_all_of_it():
    colours = torch.arange(64) % 3

    def function(b, h, q, kv):
        near = torch.nn.functional.softplus((q - kv).float().abs()) < torch.tensor(3.0)
        return torch.where(q % 2 == 0, near, colours.to(torch.int32)[q] == colours[kv])

    mask, tensors = ~masks.from_blocks(LAYOUT.T, 4) | masks.from_mask_mod(function).shift(2), {}
    back = stored.from_plain(json.loads(json.dumps(stored.to_plain(mask, tensors))), tensors)
    ours, theirs = (torch.utils._pytree.tree_flatten(x.__reduce__()[2]) for x in (back, mask))
    assert ours[1] == theirs[1]
    assert all(torch.equal(a, b) if torch.is_tensor(a) else a == b for a, b in zip(ours[0], theirs[0], strict=True))


@pytest.mark.parametrize(
    "step",
    [
        ["torch.load", ["weights.pt"], {}],
        ["no_grad.torch.save", [1, "weights.pt"], {}],
        ["ops.aten.from_file.default", ["weights.pt"], {}],
        ["torch.add.__globals__", [], {}],
        ["attribute.__class__", [{"ref": "q"}], {}],
        ["operator.call", [{"ref": "q"}], {}],
        ["Tensor.apply_", [{"ref": "q"}, 1], {}],
        ["Tensor.to", [{"ref": "q"}, {"torch": "load"}], {}],
    ],
)
def test_a_stored_function_may_use_only_operations_on_tensors(step):
    script = json.dumps({"ranks": [], "steps": [step], "result": {"ref": "v0"}})
    source = (masks.causal() & bsa.Mask("f", syntax.function("mask_mod", script)))._source
    plain = json.dumps(stored.to_plain(masks.causal(), {}))
    plain = plain.replace(json.dumps(masks.causal()._source), json.dumps(source))
    with pytest.raises(ValueError, match="only torch's own operations on tensors"):
        stored.from_plain(json.loads(plain), {})
