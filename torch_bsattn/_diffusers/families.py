"""The models that are served: where each keeps its self-attention, and where its tokens lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Given = dict[str, Any]  # the arguments of a model's forward


class Architecture(NamedTuple):
    blocks: tuple[str, ...]  # the model's lists of them
    attention: str  # of a block
    grid: Callable[[Any, Given], tuple[int, ...]]  # from the config
    prompt: str = ""  # "before" or "after" the grid, if self-attention sees it
    has_flat_input: bool = False  # of [batch, tokens, channels]

    def tokens(self, config: Any, given: Given) -> tuple[int, int]:
        """(where the grid starts, how many tokens self-attention has)."""
        count = given["hidden_states"].shape[1] if self.has_flat_input else math.prod(self.grid(config, given))
        prompt = given["encoder_hidden_states"].shape[1] if self.prompt else 0
        return prompt if self.prompt == "before" else 0, count + prompt


def _in_patches(sizes: Any, patch: Any) -> tuple[int, ...]:
    return tuple([size // side for size, side in zip(sizes, patch)])  # noqa: B905 - dynamo


def _of_wan(config: Any, given: Given) -> tuple[int, ...]:
    return _in_patches(given["hidden_states"].shape[2:], config["patch_size"])


def _of_hunyuan(config: Any, given: Given) -> tuple[int, ...]:
    return _in_patches(given["hidden_states"].shape[2:], (config["patch_size_t"], *[config["patch_size"]] * 2))


def _of_cogvideo(config: Any, given: Given) -> tuple[int, ...]:
    _, frames, _, height, width = given["hidden_states"].shape
    return _in_patches((frames, height, width), (config["patch_size_t"] or 1, *[config["patch_size"]] * 2))


def _of_ltx(config: Any, given: Given) -> tuple[int, ...]:
    sizes = [given.get(name) for name in ("num_frames", "height", "width")]
    if None in sizes or math.prod(sizes) != given["hidden_states"].shape[1]:  # type: ignore[arg-type]
        raise ValueError(
            f"LTX has {given['hidden_states'].shape[1]} tokens, and its num_frames, height and width are {sizes}, so "
            "they lie on no known grid; pass those three, with no other tokens, or apply a mask that needs no grid."
        )
    return tuple(sizes)  # type: ignore[arg-type]


def _of_flux(config: Any, given: Given) -> tuple[int, ...]:
    return _grid_of_ids(given["img_ids"])  # type: ignore[no-any-return]


@torch.compiler.disable(reason="only the values of Flux's img_ids give its grid; use `compile_repeated_blocks`")
def _grid_of_ids(ids: Tensor) -> tuple[int, int]:
    ids = (ids if ids.dim() == 2 else ids[0]).cpu()
    width = int((ids[:, 1] == ids[0, 1]).sum())
    rows = ids[: len(ids) // width * width].unflatten(0, (-1, width))
    is_regular = (rows[..., 1] == rows[:, :1, 1]).all() and (rows[..., 2] == rows[:1, :, 2]).all()
    if len(ids) % width or not is_regular or (ids[:, 0] != ids[0, 0]).any():
        raise ValueError(
            "Flux's img_ids are not those of one image in row-major order, so its tokens lie on no known grid; pass "
            "one image, or apply a mask that needs no grid."
        )
    return len(rows), width


_BOTH = ("transformer_blocks", "single_transformer_blocks")
FAMILIES = {
    "WanTransformer3DModel": Architecture(("blocks",), "attn1", _of_wan),
    "HunyuanVideoTransformer3DModel": Architecture(_BOTH, "attn", _of_hunyuan, "after"),
    "FluxTransformer2DModel": Architecture(_BOTH, "attn", _of_flux, "before", has_flat_input=True),
    "LTXVideoTransformer3DModel": Architecture(_BOTH[:1], "attn1", _of_ltx, has_flat_input=True),
    "CogVideoXTransformer3DModel": Architecture(_BOTH[:1], "attn1", _of_cogvideo, "before"),
}


def of(model: object) -> Architecture:
    for kind in type(model).__mro__:
        if kind.__name__ in FAMILIES:
            return FAMILIES[kind.__name__]
    raise TypeError(
        f"it is not known where a {type(model).__name__} has its self-attention and its grid; pass one of diffusers' "
        f"{', '.join(FAMILIES)}, such as a pipeline's `transformer`."
    )
