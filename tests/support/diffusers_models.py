"""A tiny model of each family that `diffusers.apply` serves, its inputs, and its own attention under a dense mask."""

import math

import diffusers
import torch

from tests.support.neighborhoods import dense_neighborhood

PROMPT, WINDOW = 5, (2, 3, 3)
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
_MODELS = {
    "wan": (
        "WanTransformer3DModel",
        {
            "text_dim": 6,
            "freq_dim": 8,
            "ffn_dim": 16,
            "num_layers": 2,
            "rope_max_seq_len": 32,
            "out_channels": 4,
            "attention_head_dim": 12,
        },
    ),
    "hunyuan": (
        "HunyuanVideoTransformer3DModel",
        {
            "num_layers": 1,
            "num_single_layers": 1,
            "num_refiner_layers": 1,
            "text_embed_dim": 6,
            "pooled_projection_dim": 6,
            "rope_axes_dim": (2, 2, 4),
            "guidance_embeds": False,
            "out_channels": 4,
        },
    ),
    "flux": (
        "FluxTransformer2DModel",
        {
            "num_layers": 1,
            "num_single_layers": 1,
            "joint_attention_dim": 6,
            "pooled_projection_dim": 6,
            "axes_dims_rope": (2, 2, 4),
        },
    ),
    "ltx": (
        "LTXVideoTransformer3DModel",
        {"num_layers": 2, "cross_attention_dim": 16, "caption_channels": 6, "out_channels": 4},
    ),
    "cogvideo": (
        "CogVideoXTransformer3DModel",
        {
            "num_layers": 2,
            "text_embed_dim": 6,
            "time_embed_dim": 8,
            "max_text_seq_length": PROMPT,
            "sample_height": 8,
            "sample_width": 8,
            "sample_frames": 5,
            "out_channels": 4,
        },
    ),
}
FAMILIES = list(_MODELS)


def build(family):
    torch.manual_seed(0)
    name, config = _MODELS[family]
    return getattr(diffusers, name)(**_HEADS | config)


def grid_of(family, grid):
    return grid[1:] if family == "flux" else grid


def inputs_of(family, grid):
    """Of two examples, of which the second has a shorter prompt where the model takes that."""
    torch.manual_seed(1)
    (frames, height, width), valid = grid, torch.arange(PROMPT) < torch.tensor([[PROMPT], [2]])
    video, flat = torch.randn(2, 4, frames, 2 * height, 2 * width), torch.randn(2, math.prod(grid_of(family, grid)), 4)
    given = {
        "hidden_states": video,
        "encoder_hidden_states": torch.randn(2, PROMPT, 6),
        "timestep": torch.tensor([3, 7]),
    }
    ids = torch.cartesian_prod(*map(torch.arange, (1, height, width))).float()
    return (
        given
        | {
            "wan": {},
            "hunyuan": {"encoder_attention_mask": valid, "pooled_projections": torch.randn(2, 6)},
            "flux": {
                "hidden_states": flat,
                "pooled_projections": torch.randn(2, 6),
                "img_ids": ids,
                "txt_ids": torch.zeros(PROMPT, 3),
            },
            "ltx": {
                "hidden_states": flat,
                "encoder_attention_mask": valid,
                "num_frames": frames,
                "height": height,
                "width": width,
            },
            "cogvideo": {"hidden_states": video.transpose(1, 2)},
        }[family]
    )


class DenseMask(torch.overrides.TorchFunctionMode):
    """Adds the neighbourhood to the model's own calls of SDPA over all its tokens, or to those in `layers`."""

    def __init__(self, family, grid, layers=None):
        super().__init__()
        grid, around = grid_of(family, grid), {"flux": "start", "cogvideo": "start", "hunyuan": "after"}
        prompt = {around[family]: PROMPT} if family in around else {}
        self.allowed, self.layers, self.calls = dense_neighborhood(grid, WINDOW[-len(grid) :], **prompt), layers, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            key = kwargs["key"] if "key" in kwargs else args[1]
            self.calls += key.shape[2] == len(self.allowed)
            if key.shape[2] == len(self.allowed) and (self.layers is None or self.calls - 1 in self.layers):
                own, allowed = kwargs.get("attn_mask"), self.allowed.to(key.device)
                kwargs["attn_mask"] = allowed if own is None else own & allowed
        return func(*args, **kwargs)
