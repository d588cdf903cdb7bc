"""The manual's recipes give the results that it promises."""

import re

import torch

from tests.support.isolated import ROOT
from torch_bsattn import masks


def test_the_pattern_reaches_self_attention_alone_in_a_transformer():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL | re.MULTILINE)
    names = {}
    exec(next(block for block in blocks if "def sparse_attention" in block).partition("\nlayer = ")[0], names)
    model = torch.nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True).eval()
    source, target = torch.randn(2, 1, 128, 16)
    window = masks.sliding_window(left=3, right=3)
    is_hidden = ~window.to_dense(1, 1, 128, 128)[0, 0]
    with torch.no_grad():
        expected = model(source, target, src_mask=is_hidden, tgt_mask=is_hidden)
        with names["sparse_attention"](window):
            torch.testing.assert_close(model(source, target), expected)
