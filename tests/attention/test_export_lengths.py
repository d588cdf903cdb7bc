"""Exported programs whose length is dynamic."""

import pytest
import torch

import torch_bsattn as bsa
from torch_bsattn import masks

pytestmark = pytest.mark.newest_stack

MASKS = {
    "window": lambda query, key, ids: masks.sliding_window(left=9),
    "documents": lambda query, key, ids: masks.documents(ids),
    "topk_blocks": lambda query, key, ids: masks.topk_blocks(query, key, 2, block_size=16),
}


class Layer(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.projection, self.mask = torch.nn.Linear(32, 96), mask

    def forward(self, x, ids):
        query, key, value = self.projection(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        out = bsa.block_sparse_attention(query, key, value, self.mask(query, key, ids), is_causal=True)
        return out.transpose(1, 2).flatten(2)


def arguments(length):
    return torch.randn(2, length, 32), torch.arange(length) // 20


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_behind_a_projection(mask, strict, tmp_path):
    layer, length = Layer(MASKS[mask]), torch.export.Dim("length", min=2, max=4096)
    program = torch.export.export(layer, arguments(70), dynamic_shapes=({1: length}, {0: length}), strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    exported = torch.export.load(tmp_path / "layer.pt2").module()
    for given in map(arguments, (9, 96)):  # one short block, and whole ones
        assert torch.equal(exported(*given), layer(*given))
