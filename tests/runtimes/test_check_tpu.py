"""check_tpu on a toy model, so that what is tested is the capture, the report and the restoring."""

import os
import random

import numpy as np
import pytest
import torch

from jax_kernels.target import GIB
from tests.support import xla_activity
from tests.support.isolated import run_python
from tests.support.toy_kernels import Model, Square
from torch_bsattn._offline.check_tpu import check_tpu, collectives_in

torch_xla = pytest.importorskip("torch_xla")
xm = pytest.importorskip("torch_xla.core.xla_model")
pytestmark = [pytest.mark.xla, pytest.mark.libtpu]

BOTH_KERNELS = ["square_backward", "square_forward"]


class Training:
    def __init__(self):
        for seed in (torch.manual_seed, torch_xla.manual_seed, random.seed, np.random.seed):
            seed(0)
        self.model = Model().to("xla")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.offset = torch.rand(128, device="xla")  # left pending, with the generator mid-step

    def step(self):
        batch = torch.randn(8, 128) * (2 + random.random() + np.random.rand())
        loss = self.model(batch.to("xla") + self.offset).mean()
        loss.backward()  # onto what is there
        self.optimizer.step()
        self.scheduler.step()
        return loss

    def run(self, steps):
        for _ in range(steps):
            self.step()
            torch_xla.sync()

    def state(self):
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        gradients = [parameter.grad for parameter in self.model.parameters()]
        tensors = [*self.model.state_dict().values(), *moments, *gradients]
        return [t.cpu().tolist() for t in tensors], self.model.calls, self.scheduler.get_last_lr()


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e"])
def test_compiles_forward_and_backward_and_runs_nothing(chip):
    training = Training()
    environment = dict(os.environ)
    with xla_activity.recorded() as activity:
        report = check_tpu(training.step, chip=chip)
    assert "executions" not in activity
    assert dict(os.environ) == environment
    assert sorted(report.kernels) == BOTH_KERNELS
    assert (report.fits, report.host_transfers, report.collectives) == (True, 0, [])
    assert "sqrt" in report.hlo  # Adam's
    assert f"1 x {chip}: fits" in str(report)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_training_goes_on_as_if_there_had_been_no_check(steps_before):
    twin = Training()
    twin.run(steps_before + 2)
    expected = twin.state()

    training = Training()
    training.run(steps_before)
    check_tpu(training.step)
    assert bool(training.optimizer.state) == bool(steps_before)
    training.run(2)
    assert training.state() == expected


def test_a_failing_step_is_undone_too():
    twin = Training()
    twin.run(1)
    training = Training()

    def step():
        loss = training.step()
        raise KeyError(loss.shape)

    with pytest.raises(KeyError) as caught:  # whose traceback keeps the loss alive
        check_tpu(step)
    training.run(1)
    assert training.state() == twin.state()
    assert caught.traceback[-1].locals["loss"].cpu().isnan()


def test_a_model_left_on_the_cpu_is_refused_and_unchanged():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    before = {name: value.clone() for name, value in model.state_dict().items()}

    def step():
        model(torch.randn(8, 128)).sum().backward()
        optimizer.step()

    with pytest.raises(ValueError, match=r'\.to\("xla"\)'):
        check_tpu(step)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert model.linear.weight.grad is None


def test_what_the_step_keeps_cannot_break_the_next_sync():
    x = torch.full((8, 128), 3.0).to("xla").requires_grad_()
    view = x.detach()[:2]
    kept = {}

    def step():
        kept["table"] = x.detach() + 1
        kept["loss"] = Square.apply(Square.apply(x).exp()).sum().view(1)  # no backward: its graph is alive
        with torch.no_grad():
            x.copy_(Square.apply(x))

    check_tpu(step)
    torch_xla.sync(wait=True)
    assert kept["loss"].cpu().isnan()
    assert (kept["table"].cpu() == 4).all()
    with torch.no_grad():
        x += 1
    assert (view.cpu() == 4).all()


def test_a_graph_recorded_before_the_check_can_still_be_differentiated():
    x = torch.full((8, 128), 3.0).to("xla").requires_grad_()
    loss = Square.apply(x).sum()
    with torch.no_grad():
        check_tpu(lambda: x.mul_(2))
    loss.backward()
    assert (x.grad.cpu() == 6).all()


def test_syncs_closures_and_compiled_modules_inside_the_step():
    training = Training()
    training.model = torch.compile(training.model, backend="openxla")
    logged = []

    @torch_xla.compile
    def step():
        for _ in range(2):
            xm.add_step_closure(logged.append, (training.step(),))
            torch_xla.sync()

    with xla_activity.recorded() as activity:
        assert sorted(check_tpu(step).kernels) == sorted(2 * BOTH_KERNELS)
    assert "executions" not in activity
    torch_xla.sync(wait=True)
    assert not logged


def test_reads_by_the_host_are_counted_and_compiled():
    x = torch.ones(8, 128).to("xla")

    def step():
        loss = Square.apply(x).sum()
        assert not loss.isnan()
        moved = loss.to("cpu"), loss.type_as(torch.ones(1)), torch.as_tensor(loss, device="cpu")
        return loss.item(), f"{loss:.2f}", moved, loss.to(torch.bfloat16).cpu().numel()

    report = check_tpu(step)
    assert (report.host_transfers, report.kernels) == (7, ["square_forward"])


@pytest.mark.parametrize("use", [torch.nonzero, lambda tensor: tensor.type(torch.FloatTensor)])
def test_a_step_that_depends_on_values_is_refused(use):
    x, kept = torch.ones(8, 128).to("xla"), []

    def step():
        kept.append(Square.apply(x))
        return use(kept[0])

    with pytest.raises(ValueError, match="needs a tensor's value"):
        check_tpu(step)
    assert kept[0].cpu().isnan().all()
    assert Square.apply(x).sum().item() == 1024


def test_peak_counts_inputs_and_an_update_in_place_once():
    weights = torch.zeros(10 * GIB // 4096, 1024, device="xla")  # lazy, so it takes no memory here
    try:
        in_place, copied = check_tpu(lambda: weights.mul_(3)), check_tpu(lambda: weights * 3)
        larger_chip = check_tpu(lambda: weights * 3, chip="v6e")
    finally:
        weights.data = torch.zeros(1, device="xla")
    assert (round(in_place.peak_hbm_bytes / GIB, 1), in_place.fits) == (10, True)
    assert (round(copied.peak_hbm_bytes / GIB, 1), copied.fits) == (20, False)
    assert larger_chip.fits


@pytest.mark.parametrize(("count", "side"), [(1, 1 << 17), (6, 1 << 15)])
def test_a_step_that_the_compiler_gives_up_on_does_not_fit(count, side):
    x = torch.ones(side // 128, 128).to("xla")

    def step():
        vector = Square.apply(x).flatten()
        squares = [torch.outer(vector + i, vector) for i in range(count)]
        xm.optimization_barrier_(squares)
        return sum(square.amax() for square in squares)

    report = check_tpu(step)
    assert not report.fits
    assert report.peak_hbm_bytes > 16 * GIB
    assert report.kernels == ["square_forward"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"step": None}, TypeError, "function of no arguments"),
        ({"chip": "v9"}, ValueError, "unknown chip 'v9'.*v5e"),
        ({"topology": 4}, TypeError, "string"),
        ({"topology": "2x2x2"}, ValueError, "2 sides"),
        ({"topology": "0x2"}, ValueError, "2 sides"),
        ({"topology": "3x3"}, ValueError, "no slice v5e:3x3"),
        ({"topology": "v6e:2x2"}, ValueError, "chip='v6e'"),
        ({"topology": "4x4"}, ValueError, "CPU_NUM_DEVICES=16"),
    ],
)
def test_bad_arguments_are_refused_before_the_step_is_called(arguments, error, message):
    with pytest.raises(error, match=message):
        check_tpu(**{"step": pytest.fail, **arguments})


def test_collectives_are_named_once_each_whatever_form_the_compiler_gives_them():
    hlo = """
%all-reduce-scatter.1 (input: bf16[64,8]) -> bf16[16,8] {
  %all-reduce.5 = bf16[64,8] all-reduce(%pad.1), channel_id=11
}
%async_collective_fusion.17 (param: bf16[16,8]) -> bf16[64,8] {
  %all-gather.13 = bf16[64,8] all-gather(%param), channel_id=3, frontend_attributes={chain_id="0"}
  %all-gather.15 = bf16[64,8] all-gather(%param), channel_id=3, frontend_attributes={chain_id="0"}
  %collective-permute-start = (bf16[8], bf16[8]) collective-permute-start(%slice), channel_id=10
  %collective-permute-done = bf16[8] collective-permute-done(%collective-permute-start)
  %all-reduce = f32[] all-reduce(%loss), channel_id=1
}"""
    assert collectives_in(hlo) == ["reduce-scatter", "all-gather", "collective-permute", "all-reduce"]


def test_spmd_on_64_chips():
    run_python(
        """
        import numpy as np, torch, torch_xla
        from torch_xla.distributed import spmd
        from torch_bsattn._offline.check_tpu import check_tpu

        torch_xla.runtime.use_spmd()
        mesh = spmd.Mesh(np.arange(64), (64,), ("data",))
        batch = torch.zeros(1 << 24, 1024, device="xla")  # 64 GiB
        weight = torch.nn.Parameter(torch.ones(1024, 128).to("xla"))
        spmd.mark_sharding(batch, mesh, ("data", None))
        spmd.mark_sharding(weight, mesh, ("data", None))
        sharding = torch_xla._XLAC._get_xla_sharding_spec(weight)
        optimizer = torch.optim.SGD([weight], lr=0.1)

        def step():
            (batch @ weight).square().mean().backward()
            optimizer.step()

        for options in ({"topology": "8x8"}, {"chip": "v4"}):
            report = check_tpu(step, **options)
            assert (report.chips, report.fits) == (64, True), report
            assert 1 <= report.peak_hbm_bytes / 2**30 < 1.5, report
            # One gathers the weight and one sums its gradient; the compiler chooses their forms.
            assert len(report.collectives) >= 2 and {"all-reduce", "reduce-scatter"} & {*report.collectives}
        assert check_tpu(lambda: batch.add_(1), topology="v5e:4x16").collectives == []
        assert torch_xla._XLAC._get_xla_sharding_spec(weight) == sharding
        assert (weight.cpu() == 1).all() and weight.grad is None
        """,
        CPU_NUM_DEVICES="64",
    )
