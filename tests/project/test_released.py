"""What earlier releases stored still opens.

Commit 41d8d51 wrote the files of format 1, and b1ee4ec those of format 2, both with torch 2.9.1.
"""

import functools
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import torch_bsattn as bsa
from tests.support.reference import dense_attention, positions
from tests.support.sdpa import assert_matches

OBJECTS = {
    1: ["module", "tokens", "blocks", "shifted"],
    2: ["module", "shifted", "wide ids", "padding", "function", "lists", "blocks", "bigbird"],
}


def folder(version):
    return Path(__file__).with_name("released") / f"format_{version}"


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in OBJECTS for name in OBJECTS[version]])
def test_a_pickle_gives_its_old_result_and_is_stored_again_under_public_names(version, name):
    expected = torch.load(folder(version) / "expected.pt")
    stored = torch.load(folder(version) / "objects.pt", weights_only=False)[name]
    assert type(stored) in (bsa.Mask, bsa.BlockSparseAttention)
    again = pickle.dumps(stored)
    for opened in (stored, pickle.loads(again)):
        module = bsa.BlockSparseAttention(opened) if isinstance(opened, bsa.Mask) else opened
        torch.testing.assert_close(module(*expected["inputs"]), expected["outputs"][name])
    assert not [arg for _, arg, _ in pickletools.genops(io.BytesIO(again)) if str(arg).startswith("torch_bsattn.")]


def dense_program_1(constants, query, key, value):
    """Documents, a shifted mask function, a score_mod, sinks, and dropout that drops nothing."""
    sinks, ids, table, offset = (constants[f"lifted_tensor_{number}"] for number in range(4))
    q, kv = positions(40)
    allowed = (ids[q] == ids[kv]) & (q + offset - kv + 3 > 0) & (table[kv].sin() > -0.5)
    bias = table[kv] - (q - kv).abs() / 9
    return dense_attention(query, key, value, sinks, allowed=allowed, modify=lambda scores: scores + bias)[0]


def dense_program_2(constants, query, key, value, table, bias):
    """The sum of a module, `flex_attention` with a learned table, a learned float mask, and `varlen_attn`."""
    q, kv = positions(160)
    ids, sequence = constants["attention.lifted_tensor_0"], (torch.arange(160) >= 50)
    calls = (
        {"allowed": ((q - kv <= 31) | (q < 4) | (kv < 4)) & (kv <= q) & (ids[q] == ids[kv])},
        {"modify": lambda scores: scores + table[:, q - kv + 160]},
        {"modify": lambda scores: 20 * (scores / 20).tanh() + bias},
        {"allowed": (q - kv <= 16) & (kv <= q) & (sequence[q] == sequence[kv])},
    )
    return sum(dense_attention(query, key, value, **options)[0] for options in calls)


@pytest.mark.parametrize(("version", "dense"), [(1, dense_program_1), (2, dense_program_2)], ids=["1", "2"])
def test_an_exported_program_gives_its_old_result_and_the_gradients_of_dense_attention(version, dense):
    expected, program = torch.load(folder(version) / "expected.pt"), torch.export.load(folder(version) / "program.pt2")
    module = program.module()
    torch.testing.assert_close(module(*expected["inputs"]), expected["outputs"]["program"])
    learned = dict(module.named_parameters())

    def ours(query, key, value, *tables):
        return torch.func.functional_call(module, dict(zip(learned, tables, strict=True)), (query, key, value))

    assert_matches(ours, functools.partial(dense, program.constants), [*expected["inputs"], *learned.values()])


def test_a_mask_of_a_later_format_says_so():
    rebuild, arguments, state = bsa.masks.causal().__reduce__()
    with pytest.raises(ValueError, match=rf"format {state['format'] + 1}.*upgrade"):
        rebuild(*arguments).__setstate__({**state, "format": state["format"] + 1})
