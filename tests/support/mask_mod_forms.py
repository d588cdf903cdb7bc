"""Small mask functions, one for each form that a function may take, and the tensors that they capture."""

import numpy as np
import torch
from torch.nn.attention.flex_attention import noop_mask

SMALL = (2, 3, 40, 40)


def _tensors():
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=generator, dtype=dtype)

    return {
        "ids": integers(-3, 4, 2, 40),
        "ids32": integers(-(2**31), 2**31 - 1, 40, dtype=torch.int32),
        "bytes": integers(0, 256, 40, dtype=torch.uint8),
        "huge": integers(-(2**61), 2**61, 40),
        "high_bits": integers(0, 3, 40) << integers(32, 62, 40),
        "ends": torch.tensor([-(2**63), 2**63 - 1, 2**32 + 5, 7] * 10),
        "ends32": torch.tensor([-(2**31), 2**31 - 1, -9, 0] * 10, dtype=torch.int32),
        "xy": integers(0, 9, 40, 2),
        "rank5": integers(0, 2, 2, 3, 5, 40, 2).bool(),
        "pairs": integers(0, 9, 40, 40),
        "near": integers(0, 2, 5).bool(),
        "real": torch.rand(40, generator=generator),
        "close": 1 + integers(0, 9, 40).double() * 1e-12,
        "scalar": torch.tensor(5),
        "tenths": integers(0, 12, 2, 40) * 0.1,
    }


def in_place_operators(b, h, q, kv):
    """Each keeps its dtype, and is seen under every name of the tensor."""
    distance = other_name = (q - kv).int()
    distance += 5
    distance *= kv * 2**28
    return other_name > 0


def write_to_a_view(b, h, q, kv):
    both = torch.stack([q, kv])
    both.select(0, 0).add_(3)
    return both[0] > both[1]


T = type("Tensors", (), _tensors())
FORMS = {
    "floor rules": lambda b, h, q, kv: ((q - kv) // -3 + (kv - q) % 7 + (q - kv) % -4 + (q - 20) // 3) % 2 == 0,
    "truncation": lambda b, h, q, kv: torch.div(q - kv, -3, rounding_mode="trunc") > torch.fmod(kv - q, 5),
    "truncation of int32's end": lambda b, h, q, kv: (
        (torch.div(T.ends32[q], -7, rounding_mode="trunc") > kv) ^ (torch.fmod(T.ends32[kv], 7) < q % 3 - 2)
    ),
    "bits": lambda b, h, q, kv: (((q ^ kv) >> 1 | ~q << 2) & (1 << kv % 5)).bool(),
    "long shifts": lambda b, h, q, kv: (T.ids32[q] >> kv) + (T.ids32[q] << kv.int()) > 0,
    "reflected": lambda b, h, q, kv: (30 - q > 100 // (kv + 1)) ^ (np.int64(7) % (h + 1) + 2 ** (q % 4) < kv),
    "keywords": lambda b, h, q, kv: torch.clamp(input=q, max=kv + 3).sub(kv, alpha=2).where(q > 9, h) >= 0,
    "logic": lambda b, h, q, kv: torch.logical_xor(q % 3, kv % 2) * (q > 2) + torch.logical_not(kv - q),
    "in place": lambda b, h, q, kv: (q - kv).abs_().mul_(2) < 7,
    "in-place operators": in_place_operators,
    "a write that torch replays": lambda b, h, q, kv: (
        (q - kv + h).bitwise_xor_(kv).float().sin_().gt(0).logical_or_(h > 1)
    ),
    "a write to a view": write_to_a_view,
    "rearranged": lambda b, h, q, kv: torch.stack(T.xy[q].unbind()).flip(0).roll(1)[0] > T.xy[kv].chunk(2)[1][0],
    "a list of indices": lambda b, h, q, kv: (T.pairs[q][..., [0, 2]] > T.xy[kv]).all(),
    "Python's dtypes": lambda b, h, q, kv: q.new_ones((), dtype=bool) & ((q > kv).sign().to(int) + q.to(float) > 9),
    "devices": lambda b, h, q, kv: T.ids.cpu()[b, q.cpu()] + (9 if q.is_cuda else 0) > T.ids[b, kv],
    "norm": lambda b, h, q, kv: torch.norm((T.xy[q] - T.xy[kv]).float()) < 3,
    "constant": noop_mask,
    "new_ones": lambda b, h, q, kv: q.new_ones((), dtype=torch.bool) & (kv > torch.full_like(q, 7)),
    "own table": lambda b, h, q, kv: (q - kv).abs() < torch.tensor([2, 5, 9], device=q.device)[h],
    "own tables for torch": lambda b, h, q, kv: (
        (torch.tensor([0.5, 2.0]) * q + q.new_tensor([[1], [-3]])).sin().sum() > T.real[kv]
    ),
    "chained index": lambda b, h, q, kv: T.ids[b][q] == T.ids[b, kv],
    "negative index": lambda b, h, q, kv: T.xy[T.ids[b, q]][-1] < T.xy[:, 0][kv - 40],
    "rank 5": lambda b, h, q, kv: T.rank5[b, h, q // 8, kv].any() & T.rank5[1, :, 0][h, q, kv % 2],
    "unpacking": lambda b, h, q, kv: sum((x - y) ** 2 for x, y in zip(T.xy[q], T.xy[kv], strict=True)) < 9,
    "reductions": lambda b, h, q, kv: (T.xy[q] - T.xy[kv]).abs().max(0).values + T.xy[q][:1].sum() < 7,
    "layout": lambda b, h, q, kv: q.to(T.xy[q].dtype) // len(T.xy[q]) < kv - T.ids.shape[0],
    "captured alone": lambda b, h, q, kv: (T.ids > 0).cumsum(1)[b, q] + T.scalar > kv - T.xy[T.scalar].sum(),
    "long axis": lambda b, h, q, kv: (T.pairs.flatten() == q).sum() % 9 > kv % 9,
    "pair table": lambda b, h, q, kv: T.pairs[q, kv] + T.pairs[kv][q] > 8,
    "short pair table": lambda b, h, q, kv: T.near[(q - kv).clamp(-2, 2)] & (T.pairs[:3, :4][q % 3, kv % 4] > 2),
    "floats": lambda b, h, q, kv: T.real[q] * 2 - T.real[kv] > (q / 7).floor() / 8,
    "rounded floats": lambda b, h, q, kv: ((q - kv).abs() / 3).sqrt().long() % 2 == 0,
    "float64": lambda b, h, q, kv: T.close[q] < T.close[kv],
    "bfloat16": lambda b, h, q, kv: T.real.bfloat16()[q] + T.real.bfloat16()[kv] >= 1,
    "uint8 wraps": lambda b, h, q, kv: T.bytes[q] + T.bytes[kv] < 128,
    "int32 wraps": lambda b, h, q, kv: T.ids32[q] * 31 + T.ids32[kv] > 0,
    "int32 widens": lambda b, h, q, kv: T.ids32[q].long() + T.ids32[kv] + kv > 2**31,
    "high bits": lambda b, h, q, kv: T.high_bits[q] == T.high_bits[kv],
    "int64 ends": lambda b, h, q, kv: (T.ends[q] < T.ends[kv]) ^ (kv < T.ends[q]),
    "int64 sums": lambda b, h, q, kv: torch.maximum(3 * T.huge[q] // 4 - T.huge[kv], -T.huge[q]) > 2**59,
    "int64 remainder": lambda b, h, q, kv: (T.huge[q] - T.huge[kv]) % 11 < (T.huge[q] + kv).int() % 11,
    "int64 bits": lambda b, h, q, kv: (T.huge[q] >> kv) & 1 == 1,
    "hash": lambda b, h, q, kv: (q * 2654435761 + kv * 40503) % 97 < 30,
    "wide product": lambda b, h, q, kv: (q * 10**6) * (kv * 10**4) > 2**40,
    "deep": lambda b, h, q, kv: sum((q + n == 2 * kv).int() for n in range(160)) > 0,
}
