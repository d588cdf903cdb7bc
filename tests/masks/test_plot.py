"""`Mask.plot`."""

import sys

import numpy as np
import pytest
import torch

from tests.support.reference import positions
from torch_bsattn import masks

pytestmark = pytest.mark.default_stack

Figure = pytest.importorskip("matplotlib.figure").Figure
EMPTY, PARTIAL, FULL = range(3)


def drawn(mask, *sizes, **options):
    """(the kind of each tile, whether each pair attends), as the images hold them."""
    ax = mask.plot(*sizes, ax=Figure().subplots(), **options)
    tiles, pairs = (np.asarray(image.get_array()) for image in ax.images)
    return tiles, pairs > 0


def test_it_draws_the_chosen_heads_pairs_and_tiles():
    reach = torch.tensor([[0, 0], [0, 70]], dtype=torch.int32)
    mask = masks.from_mask_mod(lambda b, h, q, kv: kv <= q + reach[b, h])
    tiles, pairs = drawn(mask, 2, 2, 128, 256, example=1, head=1, tile=64)
    q, kv = positions(128, 256)
    assert np.array_equal(pairs, kv <= q + 70)
    assert tiles.tolist() == [[FULL, PARTIAL, PARTIAL, EMPTY], [FULL, FULL, PARTIAL, PARTIAL]]


def test_a_thin_band_shows_at_a_million_tokens():
    tiles, _ = drawn(masks.sliding_window(left=16), 1, 1, 2**20, 2**20, tile=512)
    assert np.array_equal(tiles, PARTIAL * (np.eye(256) + np.eye(256, k=-1)))


def test_a_period_that_divides_the_pixel_is_not_drawn_solid():
    _, pairs = drawn(masks.from_mask_mod(lambda b, h, q, kv: (q - kv) % 4 == 0), 1, 1, 8192, 8192)
    assert pairs.mean() == pytest.approx(0.25, abs=0.01)


def test_bad_input_and_a_missing_matplotlib_are_explained(monkeypatch):
    with pytest.raises(ValueError, match="head is 2 but there are 2"):
        masks.causal().plot(1, 2, 8, 8, head=2)
    with pytest.raises(ValueError, match="nothing to draw"):
        masks.causal().plot(1, 1, 0, 8)
    with pytest.raises(ValueError, match="tiles of 1; pass a larger tile"):
        masks.causal().plot(1, 1, 2**20, 2**20, tile=1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="plot extra"):
        masks.causal().plot(1, 1, 8, 8)
