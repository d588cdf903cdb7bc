"""transformers models on the xla device."""

import pytest
import torch

import torch_bsattn as bsa
from tests.support import xla_activity
from tests.support.hf_models import (
    CACHE,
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
from torch_bsattn import masks

torch_xla = pytest.importorskip("torch_xla")
pytestmark = [pytest.mark.xla, pytest.mark.usefixtures("kernels")]


def trainer():
    """A step of Llama on padded, packed rows, under a pattern and with dropout. Each index has other documents."""
    bsa.hf.register(masks.sliding_window(left=15) | masks.global_tokens(2), name="sparse")
    model = build("llama", "sparse", attention_dropout=0.1, num_hidden_layers=1).to("xla").train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(index=0):
        ids, valid = text(seed=index), torch.arange(40) >= torch.tensor([[index], [0]])
        ends = torch.tensor([0, 40, 50 + index, 80])
        ids, valid, position_ids, ends = (
            x.to("xla") for x in (ids, valid, positions_of([9 + index, 31 - index]), ends)
        )
        optimizer.zero_grad()
        model(ids, valid, position_ids=position_ids, cu_seq_lens_q=ends, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    return model, step


@pytest.mark.release
def test_packed_rows_match_eager_on_the_cpu():
    rows = ([13, 27], [22, 18])

    def run(model):
        return model(text().to("xla"), torch.ones(2, 40).to("xla"), position_ids=positions_of(*rows).to("xla")).logits

    got = logits_and_gradients(build("llama", num_hidden_layers=1).to("xla"), run)
    assert_matches(got, build("llama", "eager", num_hidden_layers=1), one_by_one(text(), rows))


def test_a_training_step_is_one_execution_with_no_recompile_or_read_back():
    model, step = trainer()
    torch_xla.sync(wait=True)
    step()
    torch_xla.sync(wait=True)
    before = model.model.layers[0].self_attn.q_proj.weight.cpu()
    with xla_activity.recorded() as activity:
        for index in (1, 2, 3):
            step(index)
            torch_xla.sync(wait=True)
    assert activity == {"executions": 3}
    assert not torch.equal(model.model.layers[0].self_attn.q_proj.weight.cpu(), before)


@pytest.mark.libtpu
def test_a_training_step_compiles_for_a_tpu():
    report = bsa.check_tpu(trainer()[1])
    assert report.fits
    assert len(report.kernels) >= 2  # forward and backward
    assert report.host_transfers == 0


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=pytest.mark.release), "mistral"])
@pytest.mark.release
def test_a_fixed_size_cache_causes_no_recompile(kind):
    model, ids = build(kind, num_hidden_layers=1).to("xla"), text(length=16)
    cache, logits = transformers.StaticCache(config=model.config, max_cache_len=16), []
    valid = torch.arange(16) >= torch.tensor([[2], [0]])
    position_ids = (valid.cumsum(1) - 1).clamp(min=0)

    @torch.no_grad()
    def feed(start, stop):
        arguments = {
            "input_ids": ids[:, start:stop],
            "attention_mask": valid,
            "position_ids": position_ids[:, start:stop],
        }
        if not V5:
            arguments["cache_position"] = torch.arange(start, stop)
        logits.append(model(**{name: x.to("xla") for name, x in arguments.items()}, **{CACHE: cache}).logits)
        torch_xla.sync(wait=True)

    feed(0, 10)
    feed(10, 11)
    with xla_activity.recorded() as activity:
        for start in range(11, 16):
            feed(start, start + 1)
    assert activity == {"executions": 5}
    got = torch.cat([part.cpu() for part in logits], 1)[valid]
    eager = build(kind, "eager", num_hidden_layers=1)
    assert_same_logits(got, eager, lambda m: m(ids, valid, position_ids=position_ids).logits[valid])
