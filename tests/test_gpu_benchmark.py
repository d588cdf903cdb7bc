"""The GPU benchmark, as far as a CPU can take it."""

import pytest
import torch

from benchmarks import gpu, torch_peers
from benchmarks.cases import Case


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu.main([])


def test_a_tiny_case_in_the_interpreter(monkeypatch):
    # FlexAttention has no backward on a CPU.
    monkeypatch.setattr(torch_peers, "flex", lambda case, device: torch_peers.masked_sdpa(case, device, gpu.DTYPE))
    row = gpu.measure(Case("tiny", 128, heads=1, kv_heads=1), torch.device("cpu"), repeats=1, steps=1)
    assert row["density"] == 129 / 256
    assert row["x_flex"] == row["flex_ms"] / row["ours_ms"]
    assert row["x_sdpa"] == row["sdpa_ms"] / row["ours_ms"]
