"""The GPU benchmark, as far as a CPU can take it."""

import pytest
import torch

from benchmarks import gpu
from benchmarks.cases import Case
from benchmarks.contenders import torch_peers


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu.main([])


def test_a_tiny_case_in_the_interpreter(monkeypatch):
    # FlexAttention has no backward on a CPU.
    monkeypatch.setattr(torch_peers, "flex", lambda case, device: torch_peers.masked_sdpa(case, device, gpu.DTYPE))
    seconds = {"ours": 0.004, "flex": 0.012, "sdpa": 0.002}  # of two steps

    def best_seconds(runs, repeats):
        for run in runs.values():
            run()
        return {name: seconds[name] for name in runs}

    monkeypatch.setattr(torch_peers, "best_seconds", best_seconds)
    row = gpu.measure(Case("tiny", 128, heads=1, kv_heads=1), torch.device("cpu"), repeats=1, steps=2)
    # 8,256 pairs, in seven products of width 128, are 14,794,752 operations.
    times = {"ours_ms": 2, "flex_ms": 6, "sdpa_ms": 1, "x_flex": 3, "x_sdpa": 0.5, "tflops": 0.007397376}
    assert row == pytest.approx({"case": "tiny", "density": 129 / 256, **times})


def test_it_refuses_to_time_a_peer_that_disagrees(monkeypatch):
    monkeypatch.setattr(torch_peers, "flex", lambda case, device: torch.nn.functional.scaled_dot_product_attention)
    with pytest.raises(AssertionError, match="flex"):
        gpu.measure(Case("tiny", 128, heads=1, kv_heads=1), torch.device("cpu"), repeats=1, steps=1)
