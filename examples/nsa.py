"""Native Sparse Attention as a module, checked against dense attention and trained on retrieval.py's task.

Each token mixes three branches by gates that it predicts:

- compressed: it attends to one learned summary of each block of keys that has ended;
- selected: it attends to all keys of its own block, and of the blocks whose summaries it weighed most;
- window: it attends to the most recent keys.

The method is that of Yuan et al. (2025), arXiv:2502.11089, simplified: the summaries' blocks do not overlap, and the
branches share their keys and values.

Without a TPU, `--device xla --backend pallas_tpu --steps 0` makes the check through the TPU's kernels, interpreted.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import sys
from collections.abc import Sequence

import retrieval
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_bsattn as bsa
from torch_bsattn import masks

BAND = 1024  # queries that rank the summaries at once


class NativeSparseAttention(nn.Module):
    """Causal self-attention, from [B, L, width] to the same. A key head's query heads share their selection."""

    def __init__(
        self, width: int, heads: int, kv_heads: int, block: int, selected: int, window: int, backend: str = "auto"
    ) -> None:
        super().__init__()
        self.attention = bsa.BlockSparseAttention(enable_gqa=True, backend=backend)
        self.block, self.selected, self.window, self.head_width = block, selected, window, width // heads
        self.query, self.gates, self.out = nn.Linear(width, width), nn.Linear(width, 3 * heads), nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * kv_heads * self.head_width)
        self.places = nn.Parameter(torch.zeros(2, 1, 1, 1, block, 1))  # how much each place counts in a summary
        with torch.no_grad():  # a token at first selects blocks that are like itself; from chance, it learns far slower
            of_keys = self.key_value.weight[: kv_heads * self.head_width].unflatten(0, (kv_heads, -1))
            self.query.weight.copy_(of_keys.repeat_interleave(heads // kv_heads, 0).flatten(0, 1))

    def forward(self, x: Tensor) -> Tensor:
        query = self.query(x).unflatten(2, (-1, self.head_width)).transpose(1, 2)
        key_value = self.key_value(x).unflatten(2, (2, -1, self.head_width)).permute(2, 0, 3, 1, 4)
        blocks = F.pad(key_value, (0, 0, 0, -x.shape[1] % self.block)).unflatten(3, (-1, self.block))
        summaries = (blocks * self.places.softmax(4)).sum(4)
        branches = torch.stack(self.branches(query, key_value, summaries, self.select(query, summaries[0])), -1)
        gates = self.gates(x).sigmoid().unflatten(2, (-1, 1, 3))
        return self.out((branches.transpose(1, 2) * gates).sum(-1).flatten(2))

    @torch.no_grad()
    def select(self, query: Tensor, summaries: Tensor) -> Tensor:
        """[B, key heads, L, 1 + selected]: each token's own block, and the earlier ones of most weight, or -1."""
        lists, numbers = [], torch.arange(summaries.shape[2], device=query.device)
        owners = numbers.repeat_interleave(self.block)[: query.shape[2], None]
        for band, own in zip(query.split(BAND, 2), owners.split(BAND), strict=True):
            scores = band.unflatten(1, (summaries.shape[1], -1)) @ summaries[:, :, None].mT / self.head_width**0.5
            weights = scores.masked_fill(numbers >= own, torch.finfo(scores.dtype).min).softmax(-1).sum(2)
            best = weights.masked_fill(numbers >= own, -1).topk(min(self.selected, len(numbers))).indices
            lists.append(torch.cat([own.expand(*best.shape[:3], 1), best.masked_fill(best >= own, -1)], 3))
        return torch.cat(lists, 2)

    def branches(self, query: Tensor, key_value: Tensor, summaries: Tensor, lists: Tensor) -> list[Tensor]:
        block = self.block
        patterns = (
            (summaries, masks.from_mask_mod(lambda b, h, q, number: (number + 1) * block <= q + 1)),
            (key_value, masks.from_block_indices(lists, (1, block)) & masks.causal()),
            (key_value, masks.sliding_window(left=self.window - 1)),
        )
        return [self.attention(query, *keys, mask) for keys, mask in patterns]


class DenseTwin(NativeSparseAttention):
    """It builds every mask whole, and uses nothing of torch_bsattn."""

    def branches(self, query: Tensor, key_value: Tensor, summaries: Tensor, lists: Tensor) -> list[Tensor]:
        kv = torch.arange(query.shape[2], device=query.device)
        q, is_listed = kv[:, None], (lists[..., None] == kv // self.block).any(3)
        patterns = (
            (summaries, kv[: summaries.shape[3]] < (q + 1) // self.block),
            (key_value, is_listed.repeat_interleave(query.shape[1] // lists.shape[1], 1) & (kv <= q)),
            (key_value, (kv <= q) & (q - kv < self.window)),
        )
        return [F.scaled_dot_product_attention(query, *keys, mask, enable_gqa=True) for keys, mask in patterns]


def difference_from_dense(module: NativeSparseAttention, x: Tensor) -> float:
    """The largest in the output and the parameters' gradients, over the largest of those values."""
    twin, results = copy.deepcopy(module), []
    twin.__class__ = DenseTwin
    for each in (module, twin):
        out = each(x)
        gradients = torch.autograd.grad(out.square().sum(), list(each.parameters()))
        results.append((out.detach(), torch.cat([gradient.flatten() for gradient in gradients])))
    return max(((ours - dense).abs().max() / dense.abs().max()).item() for ours, dense in zip(*results, strict=True))


def modelled_seconds(chip: str, length: int = 1 << 16) -> tuple[float, float]:
    """(of the three branches, of dense attention): a training step of the paper's 16 heads on one key head."""
    module = NativeSparseAttention(16 * 128, 16, 1, block=64, selected=15, window=512)
    own = torch.arange(length)[:, None] // module.block
    lists = torch.cat([own, (torch.rand(length, module.selected) * own).long()], 1)[None, None]
    shapes = (1, 16, length, 128), (2, 1, 1, length, 128), (2, 1, 1, length // module.block, 128)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    sparse = bsa.estimate(functools.partial(module.branches, lists=lists), *tensors, chip=chip)
    dense = bsa.estimate(lambda query, pair: module.attention(query, *pair, masks.causal()), *tensors[:2], chip=chip)
    return sparse.seconds, dense.seconds


def main(argv: Sequence[str] | None = None) -> float | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--chip", default="v5e", help="for the modelled times")
    args = parser.parse_args(argv)
    if args.device == "xla":
        importlib.import_module("torch_xla.backends").set_mat_mul_precision("highest")

    torch.manual_seed(args.seed)
    module = NativeSparseAttention(16 * 32, 16, 1, block=64, selected=2, window=64, backend=args.backend)
    difference = difference_from_dense(module.to(args.device), torch.randn(1, 2048, 16 * 32).to(args.device))
    print(f"The output and the gradients differ from dense attention's by {difference:.1e} of their size.")
    if not difference < 1e-5:
        sys.exit("That is more than float32's rounding.")
    sparse, dense = (1e3 * seconds for seconds in modelled_seconds(args.chip))
    print(
        f"Modelled on {args.chip}, a step on 64k tokens takes {sparse:.0f} ms, and with dense attention {dense:.0f} ms."
    )
    if not args.steps:
        return None

    sizes = retrieval.WIDTH, 2, 1, retrieval.BLOCK, retrieval.ROUTED, retrieval.BLOCK
    layer = functools.partial(NativeSparseAttention, *sizes, args.backend)
    accuracy = retrieval.accuracy_after_training("nsa", layer, args.steps, args.seed, args.device)
    print(f"\nRight answers on new sequences: {accuracy:.1%}, where guessing gets {1 / retrieval.ANSWERS:.1%}.")
    return accuracy


if __name__ == "__main__":
    main()
