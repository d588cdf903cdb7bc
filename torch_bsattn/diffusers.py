"""Block-sparse attention in the video and image models of Hugging Face diffusers."""

from collections.abc import Callable as _Callable
from collections.abc import Iterable as _Iterable

import torch as _torch

from torch_bsattn import _on_import
from torch_bsattn._diffusers import changes as _changes
from torch_bsattn._diffusers import saving as _saving
from torch_bsattn._mask.mask import Mask as _Mask

__all__ = ["apply"]

_on_import.when_imported("diffusers.configuration_utils", _saving.extend_configs)


def apply(
    model: _torch.nn.Module,
    mask: _Mask | _Callable[[tuple[int, ...]], _Mask | None] | None,
    *,
    layers: _Iterable[int] | None = None,
) -> None:
    """Gives a model's self-attention a mask, in place. Applying again replaces it.

    The model's own padding mask still holds, and its cross-attention stays whole. `save_pretrained` stores the mask,
    and once torch_bsattn is imported, `from_pretrained` restores it. A function cannot be stored, so a model that was
    saved with one raises until it is given a mask again.

    Args:
        model: the transformer of Wan, HunyuanVideo, Flux, LTX or CogVideoX, such as a pipeline's `transformer`.
        mask: a `Mask`, or a function that returns one from each forward's grid of tokens: (frames, height, width), or
            for Flux (height, width). None is dense attention on the library's kernels. A mask sees the tokens in the
            model's own order. A `masks.neighborhood` needs no `start`, since it is put where the model has its grid.
        layers: the numbers of the blocks to change, by default all. Single-stream blocks come after the others.
    """
    _changes.apply(model, mask, layers)
