"""Mask functions as people write them for FlexAttention, for 2 examples, 2 heads and 128 tokens."""

import jax.numpy as jnp
import numpy as np
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import and_masks, create_mask, or_masks

from jax_kernels.plan import planner
from jax_kernels.plan.classifier import Classifier
from jax_kernels.target import Target
from tests.support.inside import expression, jax_compiles

BATCH, HEADS, LENGTH = 2, 2, 128
SIZES = (BATCH, HEADS, LENGTH, LENGTH)


def dense(mask_mod, sizes=SIZES):
    return create_mask(mask_mod, *sizes, device="cpu")


def on_dense(score_mod):
    """`score_mod` over [B, H, Lq, Lkv], mapped as FlexAttention maps it."""

    def modify(scores):
        mapped = score_mod
        for axis in (4, 3, 2, 1):
            mapped = torch.vmap(mapped, tuple(0 if place in (0, axis) else None for place in range(5)))
        with TransformGetItemToIndex():
            return mapped(scores, *map(torch.arange, scores.shape))

    return modify


def plan_of(mask, sizes, tile=512):
    expr, scope = expression(mask, sizes, jnp.asarray)
    return planner.plan(expr, scope, Target("cpu"), tile, tile)


def assert_tiles_are_safe(mask, expected, tile):
    """No tile with a pair is dropped, and none with a gap called full. Returns the share of empty ones found.

    Its tables are constants here, so that the host does most of it with no compile.
    """
    expr, scope = expression(mask, expected.shape)
    some, full = (torch.tensor(np.array(kind)) for kind in Classifier(expr, scope, tile, tile).classify())
    tiles = expected.unfold(2, tile, tile).unfold(3, tile, tile).flatten(4)
    assert (some >= tiles.any(4)).all()
    assert (full <= tiles.all(4)).all()
    return (~some).float().mean() / (~tiles.any(4)).float().mean()


def one_a_head(mask_mods):
    """Many masks in one, since it is the compile that takes the time."""
    return or_masks(*(and_masks(lambda b, h, q, kv, head=head: h == head, fn) for head, fn in enumerate(mask_mods)))


def compilations(device):
    """Runs what is pending, and counts what has been compiled, and on xla read back by the step, so far."""
    if device.type != "xla":
        return jax_compiles()
    import torch_xla
    from torch_xla.debug import metrics

    torch_xla.sync(wait=True)
    fallbacks = {name: metrics.counter_value(name) for name in metrics.counter_names() if "aten::" in name}
    return metrics.counter_value("UncachedCompile"), fallbacks


def causal(b, h, q, kv):
    return q >= kv


def prefix_lm():
    prefix = torch.tensor([40, 90])
    return or_masks(lambda b, h, q, kv: kv < prefix[b], causal)


def dilated_window():
    def mask_mod(b, h, q, kv):
        distance = torch.abs(q - kv)
        return (distance <= 60) & ((q - kv) % (h + 2) == 0)

    return mask_mod


def neighbourhood_2d(rows=8, columns=16, radius=2):
    def mask_mod(b, h, q, kv):
        row = (q // columns).clamp(radius, rows - 1 - radius)
        column = (q % columns).clamp(radius, columns - 1 - radius)
        return ((row - kv // columns).abs() <= radius) & ((column - kv % columns).abs() <= radius)

    return mask_mod


def neighbourhood_3d():
    def place(token):
        return torch.stack([token // 24, token // 4 % 6, token % 4])

    return lambda b, h, q, kv: ((place(q) - place(kv)).abs() <= torch.tensor([1, 2, 1])).all()


def block_diffusion(half=LENGTH // 2, block=8):
    def mask_mod(b, h, q, kv):
        q_clean, kv_clean = q >= half, kv >= half
        q_block = torch.where(q_clean == 1, (q - half) // block, q // block)
        kv_block = torch.where(kv_clean == 1, (kv - half) // block, kv // block)
        own = (q_block == kv_block) & (q_clean == kv_clean)
        return own | (kv_clean & ~q_clean & (q_block > kv_block)) | (kv_clean & q_clean & (q_block >= kv_block))

    return mask_mod


def shared_prefix(dtype=torch.int64):
    """Packed answers, each of which sees itself and its own prompt."""
    lengths = torch.tensor([22, 13, 20, 40, 18, 15])
    document = torch.repeat_interleave(torch.arange(6, dtype=dtype), lengths)
    offsets, prompt = (lengths.cumsum(0) - lengths).to(dtype), torch.tensor([0, 0, 0, 3, 3, 3], dtype=dtype)

    def mask_mod(b, h, q, kv):
        own = (document[q] == document[kv]) & (q - offsets[document[q]] >= kv - offsets[document[kv]])
        return own | ((prompt[document[q]] == document[kv]) & (kv <= q))

    return mask_mod


def _ancestors(nodes):
    """int [nodes, depth] of a binary tree: a node, its parent and so on, then -1."""
    return torch.stack([((torch.arange(nodes) + 1) >> up) - 1 for up in range(nodes.bit_length())], 1)


def speculative_tree(dtype=torch.int64, context=LENGTH - 63):
    ancestors = _ancestors(63).to(dtype)

    def mask_mod(b, h, q, kv):
        in_tree = (ancestors[(q - context).clamp(min=0)] == kv - context).any()
        return torch.where(kv < context, kv <= q, (q >= context) & in_tree)

    return mask_mod


def tree_table(context=LENGTH - 63):
    table = (_ancestors(63)[:, :, None] == torch.arange(63)).any(1)

    def mask_mod(b, h, q, kv):
        in_tree = table[(q - context).clamp(min=0), (kv - context).clamp(min=0)]
        return (kv <= q) & ((kv < context) | in_tree)

    return mask_mod


def timestamps():
    """Nanoseconds since 1970, which need all of int64."""
    gaps = torch.randint(2**31, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    time = 1_800_000_000 * 10**9 + gaps.cumsum(1)
    return lambda b, h, q, kv: (time[b, q] - time[b, kv]).abs() < 30 * 10**9


def clusters():
    """An operation that the kernels lack, on one side at a time."""
    centres = torch.tensor([10, 41, 42, 111])
    return and_masks(lambda b, h, q, kv: (centres - q).abs().argmin() == (centres - kv).abs().argmin(), causal)


def hashed():
    """Arithmetic that the kernels lack, on each pair."""
    return lambda b, h, q, kv: (q - kv < 70) & (((q + h) * kv * 2654435761 >> 20) % 3 == 0)


PUBLISHED = [
    prefix_lm,
    dilated_window,
    neighbourhood_2d,
    neighbourhood_3d,
    block_diffusion,
    shared_prefix,
    speculative_tree,
]
PACKED = [tree_table, hashed]
ALL = [*PUBLISHED, timestamps, clusters, *PACKED]


def for_kernels(build):
    """With its larger tables as int32, which compile in a third of the time."""
    return build(torch.int32) if build in (shared_prefix, speculative_tree) else build()
