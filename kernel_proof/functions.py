"""The score and mask functions of the cases. To change one changes its kernels, and so takes them off the ledger."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_SLOPES, _BY_TOKEN, _NEAR, _BUCKETS = torch.ones(2), torch.ones(2, 160), torch.ones(2, 8), torch.ones(1, 32)
_NANOSECONDS, _SECONDS = torch.zeros(2, 160, dtype=torch.int64), torch.zeros(48, dtype=torch.float64)
_TINY = torch.ones(48)


def common(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """A decay in time, ALiBi and a short table by distance; then activations, powers and logarithms."""
    fading = torch.exp(-(_NANOSECONDS[b, q] - _NANOSECONDS[b, kv]).abs() / 300)
    near = (q - kv).abs().clamp(max=7)
    x = score * fading + _SLOPES[h] * (kv - q)
    x += torch.erf(_BY_TOKEN[b, kv])
    x, gap = x + _NEAR[h, near], (q - kv).abs()
    soft = F.softplus(x) + torch.sigmoid(3 * x) + F.logsigmoid(x) + F.silu(x) + x.tanh()
    hard = x.relu() + F.leaky_relu(x, 0.2) + x.clamp(-1, 1) + x.sign() * x.square()
    powers = torch.exp2(-(h + 1) * 2.0) * gap**0.5 + 0.9**gap + (1 + x.abs()).rsqrt()
    logs = torch.log1p(gap) - torch.log2(gap + 2.0) + (gap / 8).ceil() % 3 + (kv - q) // 7 / 9
    return torch.where(q - kv > 3, (soft + hard) / 4 + powers + logs, -math.inf)


def rounded(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """What is rounded as torch rounds it: float64, floats past int32, denormals, and the edges of T5's buckets."""
    gap = (q - kv).abs()
    x = (score.relu().sqrt() + (_SECONDS[q] - _SECONDS[kv] - 0.3)).float()
    x = x + (gap * 1e8).long() / 2**31 + (_TINY[q] * _TINY[kv] > 0) + _BUCKETS[h, (gap / 41).long()]
    far = 8 + (torch.log(gap.float() / 8) / math.log(800 / 8) * 8).long()
    return (x + _BUCKETS[h, (kv > q).long() * 16 + torch.where(gap < 8, gap, far.clamp(max=15))]).bfloat16().float()


def special(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """One of each group of the inverse trigonometric, hyperbolic and error functions."""
    unary = (torch.asin, torch.sinh, torch.asinh, torch.erf, torch.erfinv)
    return sum((function(score) for function in unary), torch.atan2(score, q - kv) + score.half())


def integers(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """Division, bits and comparisons, also in 64 bits."""
    dilated = ((q - kv) % (h + 2) == 0) | (torch.div(q - kv, 3, rounding_mode="trunc") == kv // 16)
    hashed = ((q ^ kv) >> 1 | ~q << 2) & 5 == torch.minimum(q, kv) % 8
    return (dilated ^ hashed) & (_NANOSECONDS[b, q] - _NANOSECONDS[b, kv] < 2**40)
