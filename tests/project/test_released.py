"""What earlier releases stored still opens. Commit 41d8d51 wrote the files of format 1, with torch 2.9.1."""

import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import torch_bsattn as bsa

FORMAT_1 = Path(__file__).with_name("released") / "format_1"
EXPECTED = torch.load(FORMAT_1 / "expected.pt")


def stored_object(name):
    return torch.load(FORMAT_1 / "objects.pt", weights_only=False)[name]


def output_of(stored):
    return (bsa.BlockSparseAttention(stored) if isinstance(stored, bsa.Mask) else stored)(*EXPECTED["inputs"])


@pytest.mark.parametrize("name", ["module", "tokens", "blocks", "shifted"])
def test_a_pickle_gives_its_old_result_and_is_stored_again_under_public_names(name):
    stored = stored_object(name)
    assert type(stored) in (bsa.Mask, bsa.BlockSparseAttention)
    torch.testing.assert_close(output_of(stored), EXPECTED["outputs"][name])
    again = pickle.dumps(stored)
    torch.testing.assert_close(output_of(pickle.loads(again)), EXPECTED["outputs"][name])
    assert not [arg for _, arg, _ in pickletools.genops(io.BytesIO(again)) if str(arg).startswith("torch_bsattn.")]


def test_an_exported_program_gives_its_old_result_and_now_has_gradients():
    """It has a shifted mask function, a score_mod, sinks, and dropout that drops nothing."""
    leaves = [x.clone().requires_grad_() for x in EXPECTED["inputs"]]
    out = torch.export.load(FORMAT_1 / "program.pt2").module()(*leaves)
    torch.testing.assert_close(out, EXPECTED["outputs"]["program"])
    assert all(gradient.any() for gradient in torch.autograd.grad(out.square().sum(), leaves))


def test_a_mask_of_a_later_format_says_so():
    rebuild, arguments, state = bsa.masks.causal().__reduce__()
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        rebuild(*arguments).__setstate__({**state, "format": 3})
