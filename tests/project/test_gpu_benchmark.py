"""The GPU benchmark, as far as a CPU can take it."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from benchmarks import gpu
from benchmarks.cases import Case
from benchmarks.contenders import torch_peers
from torch_bsattn import _transports

pytestmark = pytest.mark.default_stack


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu.main([])


def test_a_tiny_case_times_whole_steps_of_the_gpu_kernels_in_the_interpreter(monkeypatch):
    # FlexAttention has no backward on a CPU.
    monkeypatch.setattr(torch_peers, "flex", lambda case, device: torch_peers.masked_sdpa(case, device, gpu.DTYPE))
    events, call, sdpa = [], _transports.call, F.scaled_dot_product_attention

    def ours(function, options, tensors, *others):
        events.append((function.__name__, options.backend, tensors[0].dtype))
        return call(function, options, tensors, *others)

    monkeypatch.setattr(_transports, "call", ours)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args: events.append("peer") or sdpa(*args))
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: events.append("wait"))
    clock = iter([0, 0.004, 0, 0.012, 0, 0.002, 0, 0.005, 0, 0.013, 0, 0.003])  # two rounds of ours, flex and sdpa
    monkeypatch.setattr(torch_peers, "time", Mock(perf_counter=lambda: events.append("clock") or next(clock)))

    row = gpu.measure(Case("tiny", 128, heads=1, kv_heads=1), torch.device("cpu"), repeats=2, steps=2)
    step = [(name, "pallas_gpu", torch.bfloat16) for name in ("forward", "backward")]
    one_round = [event for run in (step, ["peer"], ["peer"]) for event in ("clock", *run, *run, "wait", "clock")]
    assert events == ["peer", *step, "peer", "peer", *one_round, *one_round]  # each is compiled before it is timed
    # 8,256 pairs, in seven products of width 128, are 14,794,752 operations.
    times = {"ours_ms": 2, "flex_ms": 6, "sdpa_ms": 1, "x_flex": 3, "x_sdpa": 0.5, "tflops": 0.007397376}
    assert row == pytest.approx({"case": "tiny", "density": 129 / 256, **times})


def test_it_refuses_to_time_a_peer_that_disagrees(monkeypatch):
    monkeypatch.setattr(torch_peers, "flex", lambda case, device: F.scaled_dot_product_attention)
    with pytest.raises(AssertionError, match="flex"):
        gpu.measure(Case("tiny", 128, heads=1, kv_heads=1), torch.device("cpu"), repeats=1, steps=1)
