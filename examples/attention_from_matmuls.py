"""Causal block-sparse attention built from the two block matmuls, checked against the fused kernel.

A starting point for variants that `score_mod` cannot express: the scores are an ordinary tensor here.
"""

from __future__ import annotations

import torch
from torch import Tensor

import torch_bsattn as bsa
from torch_bsattn import masks

LENGTH, HEADS, WIDTH, BLOCK = 1024, 2, 64, 64


def softmax_over_rows(scores: Tensor, rows: Tensor, block_rows: int) -> Tensor:
    """`scores` is [nnz, block, block], and a query's softmax spans all the blocks of its block row."""
    owners = rows[:, None].expand(scores.shape[:2])
    lowest = scores.new_full((block_rows, scores.shape[1]), -torch.inf)
    row_max = lowest.scatter_reduce(0, owners, scores.detach().amax(-1), "amax")
    weights = (scores - row_max[rows, :, None]).exp()
    row_sum = torch.zeros_like(row_max).scatter_add(0, owners, weights.sum(-1))
    return weights / row_sum[rows, :, None]


def attention(query: Tensor, key: Tensor, value: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """One head, [L, D]. Every block row must hold its diagonal block, so that each query sees a key."""
    length, width = query.shape
    scores = bsa.sampled_block_matmul(query * width**-0.5, key.T, rows, cols, block_size=BLOCK)
    within = torch.arange(BLOCK, device=rows.device)
    future = (cols[:, None, None] * BLOCK + within) > (rows[:, None, None] * BLOCK + within[:, None])
    weights = softmax_over_rows(scores.masked_fill(future, -torch.inf), rows, length // BLOCK)
    return bsa.block_sparse_matmul(weights, rows, cols, value, num_rows=length)


def main() -> None:
    torch.manual_seed(0)
    blocks = LENGTH // BLOCK
    layout = (torch.rand(blocks, blocks) < 0.25).tril() | torch.eye(blocks, dtype=torch.bool)
    rows, cols = layout.nonzero().unbind(1)
    inputs = [torch.randn(HEADS, LENGTH, WIDTH, requires_grad=True) for _ in range(3)]
    d_out = torch.randn(HEADS, LENGTH, WIDTH)

    built = torch.vmap(attention, in_dims=(0, 0, 0, None, None))(*inputs, rows, cols)
    mask = masks.from_blocks(layout, BLOCK) & masks.causal()
    fused = bsa.block_sparse_attention(*(x[None] for x in inputs), mask)[0]

    print(f"{len(rows)} of {blocks * blocks} blocks; largest difference from block_sparse_attention:")
    results = [(out, *torch.autograd.grad(out, inputs, d_out)) for out in (built, fused)]
    for name, got, wanted in zip(("output", "dQ", "dK", "dV"), *results, strict=True):
        print(f"  {name:<7}{(got - wanted).abs().max().item():.1e}")
        torch.testing.assert_close(got, wanted)


if __name__ == "__main__":
    main()
