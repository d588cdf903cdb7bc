"""Draws the pictures of masks into this folder: `python docs/images/draw.py`."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image

from torch_bsattn import masks

LENGTH, TILE = 512, 32


def built_in():
    torch.manual_seed(0)
    query, key = torch.randn(2, 1, 1, LENGTH, 16)
    ids = torch.repeat_interleave(torch.tensor([150, 60, 210, 92]))
    window = masks.sliding_window(left=79)
    return {
        "causal()": masks.causal(),
        "sliding_window(left=79)": window,
        "(window | global_tokens(20))\n& causal()": (window | masks.global_tokens(20)) & masks.causal(),
        "documents(ids) & causal()": masks.documents(ids) & masks.causal(),
        "key_padding(valid)": masks.key_padding(torch.arange(LENGTH) < 370),
        "from_blocks(layout, 48)": masks.from_blocks(torch.rand(11, 11) < 0.25, 48),
        "bigbird(block_size=32, ...)": masks.bigbird(block_size=32, window_blocks=3, global_blocks=1, random_blocks=2),
        "topk_blocks(query, key, 2, ...)\n& causal()": masks.topk_blocks(query, key, 2, block_size=32) & masks.causal(),
    }


def mask_mods():
    """Each function's name is its title."""
    document = torch.repeat_interleave(torch.tensor([120, 60, 70, 110, 80, 72]))
    prompt = torch.tensor([0, 0, 0, 3, 3, 3])
    ancestors = torch.stack([(torch.arange(1, 256) >> up) - 1 for up in range(8)], 1)

    def prefix_lm(b, h, q, kv):
        return (kv < 150) | (kv <= q)

    def dilated_window(b, h, q, kv):
        return ((q - kv).abs() <= 120) & ((q - kv) % 12 == 0)

    def neighbourhood_2d(b, h, q, kv):
        return ((q // 64 - kv // 64).abs() <= 1) & ((q % 64 - kv % 64).abs() <= 8)

    def neighbourhood_3d(b, h, q, kv):
        places = [torch.stack([token // 128, token // 16 % 8, token % 16]) for token in (q, kv)]
        return ((places[0] - places[1]).abs() <= torch.tensor([1, 1, 3])).all()

    def block_diffusion(b, h, q, kv):
        q_block, kv_block, q_clean, kv_clean = q % 256 // 16, kv % 256 // 16, q >= 256, kv >= 256
        return ((q_block == kv_block) & (q_clean == kv_clean)) | (kv_clean & (kv_block < q_block))

    def shared_prefix(b, h, q, kv):
        return (kv <= q) & ((document[kv] == document[q]) | (document[kv] == prompt[document[q]]))

    def speculative_tree(b, h, q, kv):
        in_tree = (ancestors[(q - 257).clamp(min=0)] == kv - 257).any()
        return (kv <= q) & ((kv < 257) | in_tree)

    def chunked(b, h, q, kv):
        return (kv <= q) & (q // 128 == kv // 128)

    functions = (prefix_lm, dilated_window, neighbourhood_2d, neighbourhood_3d)
    functions += (block_diffusion, shared_prefix, speculative_tree, chunked)
    return {fn.__name__: masks.from_mask_mod(fn) for fn in functions}


def neighborhoods():
    """As the user's tokens lie, and as the kernels see them, in bricks of one tile."""
    video, image = ((4, 16, 32), (4, 4, 4)), ((32, 64), (8, 8))
    kinds = {
        "32 x 64, window 13": (*image, {"window": 13}),
        "4 x 16 x 32, window 7": (*video, {"window": 7}),
        "window 12, stride 4": (*video, {"window": 12, "stride": 4}),
    }
    in_rows, in_bricks = {}, {}
    for title, (grid, brick, options) in kinds.items():
        in_rows[f"{title}\nrow-major"] = mask = masks.neighborhood(grid, **options)
        split = [n for size, side in zip(grid, brick, strict=True) for n in (size // side, side)]
        order = (
            torch.arange(4 * LENGTH).view(split).permute(*range(0, len(split), 2), *range(1, len(split), 2)).flatten()
        )
        pairs = mask.to_dense(1, 1, len(order), len(order))[0, 0][order[:, None], order]
        in_bricks[f"{title}\nin bricks of {brick}"] = masks.from_blocks(pairs, 1)
    return in_rows | in_bricks


def draw(name, gallery, length=LENGTH, tile=TILE):
    figure = Figure(figsize=(1.25 * len(gallery), 6.4), layout="constrained")
    for ax, (title, mask) in zip(figure.subplots(2, len(gallery) // 2).flat, gallery.items(), strict=True):
        mask.plot(1, 1, length, length, tile=tile, ax=ax)
        ax.set(xticks=[], yticks=[], xlabel="", ylabel="")
        ax.set_title(title, fontsize=10)
        legend = ax.get_legend()
        legend.remove()
    figure.legend(handles=legend.legend_handles, loc="outside lower center", ncols=4, frameon=False)
    path = Path(__file__).with_name(f"{name}.png")
    figure.savefig(path, dpi=110)
    Image.open(path).convert("RGB").quantize(32, Image.Quantize.FASTOCTREE).save(path, optimize=True)


if __name__ == "__main__":
    draw("built_in", built_in())
    draw("mask_mods", mask_mods())
    draw("neighborhoods", neighborhoods(), 4 * LENGTH, 2 * TILE)
