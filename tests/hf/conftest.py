"""Most tests here ask which pairs a model's layers attend to, and compiling a kernel for each would take ten times as
long as the answer. So they work the library's mask out in NumPy, and attend with the tests' dense reference.

A test that asks for `kernels` runs the real ones, and each form of mask has such a test. With `--release` all do.
"""

from types import SimpleNamespace

import pytest
import torch

from jax_kernels.plan import inspection
from tests.support.reference import dense_attention
from torch_bsattn._mask.operands import Sizes
from torch_bsattn._operator import entry


def _reference(call, settings, plans=None):
    if call.pages is not None:
        return entry.attend(call, settings)
    (query, key, value, mask), scale, softcap, sinks = call[:4], settings.scale, settings.softcap, settings.sinks
    sizes, allowed = Sizes(*query.shape[:3], key.shape[2]), None
    if mask is not None:
        source, operands = mask._lowered(sizes, query.device)
        allowed = torch.tensor(
            inspection.dense_on_host(inspection.Question(source, *sizes), [x.numpy() for x in operands])
        )

    def modify(scores):
        capped = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        return sum((bias for _, bias in call.biases), capped)

    out, lse = dense_attention(query, key, value, sinks, allowed=allowed, scale=scale, modify=modify)
    return out, lse


@pytest.fixture
def kernels():
    """See `_dense_unless_asked`."""


@pytest.fixture(autouse=True)
def _dense_unless_asked(request, monkeypatch):
    if not ("kernels" in request.fixturenames or request.config.getoption("--release")):
        monkeypatch.setattr("torch_bsattn._hf.attention.entry", SimpleNamespace(attend=_reference))
