"""The seed of dropout's pattern, drawn from the generator of the tensors' device."""

from __future__ import annotations

import torch
from torch import Tensor


def draw_seed(device: torch.device) -> Tensor:
    """int32 [2]."""
    return torch.randint(0, 2**31 - 1, (2,), dtype=torch.int32, device=device)
