"""Draws a mask with matplotlib."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import Any

from torch import Tensor

from jax_kernels.arrays import ceil_div
from torch_bsattn import _checks
from torch_bsattn._mask.operands import Sizes

_EMPTY, _MASKED, _ATTENDS, _FULL = "#ffffff", "#fbd9a5", "#b85c00", "#1f5fa8"
_LEGEND = {"empty": _EMPTY, "partial: masked": _MASKED, "partial: attends": _ATTENDS, "full": _FULL}
_PIXELS = 512  # a side, at most
_TILE_PIXELS = 256  # fewer, so that a thin band stays visible
_GRID_LINES = 40
_MOST_TILES = 1 << 30  # each is classified; the longest mask has so many of 128


def plot(
    label: str,
    picture: Callable[..., tuple[Tensor, ...]],
    sizes: Sizes,
    example: int,
    head: int,
    tile: int,
    ax: Any,
) -> Any:
    """`picture` takes the details of `inspection.picture`."""
    for name, index, count in (("example", example, sizes.batch), ("head", head, sizes.heads)):
        if _checks.integer(name, index) >= count:
            raise ValueError(f"{name} is {index} but there are {count}; count from 0.")
    if 0 in sizes:
        raise ValueError(f"a mask of {sizes.q_len} queries on {sizes.kv_len} keys has nothing to draw.")
    try:
        from matplotlib import colors, patches, pyplot
    except ImportError as error:
        raise ImportError("Mask.plot needs matplotlib; install torch-bsattn's plot extra.") from error

    longest = max(sizes.q_len, sizes.kv_len)
    tile = min(_checks.integer("tile", tile, 1), longest)
    if ceil_div(sizes.q_len, tile) * ceil_div(sizes.kv_len, tile) > _MOST_TILES:
        raise ValueError(
            f"{sizes.q_len} queries on {sizes.kv_len} keys make over {_MOST_TILES} tiles of {tile}; pass a larger tile."
        )
    span, stride = ceil_div(ceil_div(longest, tile), _TILE_PIXELS), ceil_div(longest, _PIXELS)
    pairs, some, full = (x.cpu().numpy() for x in picture(int(example), int(head), tile, span, stride))
    kinds = some.astype(int) + full

    def draw(pixels: Any, tokens: int, palette: list[str]) -> None:
        extent = (0, pixels.shape[1] * tokens, pixels.shape[0] * tokens, 0)
        shades = colors.ListedColormap(palette)
        ax.imshow(pixels, shades, extent=extent, vmin=0, vmax=2, interpolation="nearest", aspect="auto")

    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    under = [[(place * stride) // (tile * span) for place in range(count)] for count in pairs.shape]
    draw(kinds, tile * span, [_EMPTY, _MASKED, _FULL])
    draw(pairs * (1 + full[under[0]][:, under[1]]), stride, ["none", _ATTENDS, _FULL])
    if longest <= _GRID_LINES * tile:
        ax.hlines(range(tile, sizes.q_len, tile), 0, sizes.kv_len, "0.6", linewidth=0.4)
        ax.vlines(range(tile, sizes.kv_len, tile), 0, sizes.q_len, "0.6", linewidth=0.4)
    ax.set(xlim=(0, sizes.kv_len), ylim=(sizes.q_len, 0), xlabel="key", ylabel="query")
    ax.set_box_aspect(min(max(sizes.q_len / sizes.kv_len, 0.25), 4))
    ax.set_title(textwrap.fill(label, 60), fontsize="medium")
    handles = [patches.Patch(facecolor=colour, edgecolor="0.6", label=name) for name, colour in _LEGEND.items()]
    ax.legend(handles=handles, title=f"tiles of {tile}", loc="upper left", bbox_to_anchor=(1.02, 1))
    return ax
