"""Gives a model's processors our backend, and wraps its forward to work out each one's mask."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

from torch_bsattn import _checks
from torch_bsattn._diffusers import attention, compat, families
from torch_bsattn._diffusers.attention import Pass, Redirected
from torch_bsattn._mask import stored, syntax
from torch_bsattn._mask.mask import Mask

CONFIG_KEY = "_torch_bsattn"  # diffusers carries a config's private keys along, and passes none to the model
_CALLING_SDPA = ("CogVideoXAttnProcessor2_0", "FusedCogVideoXAttnProcessor2_0")


class Change:
    """What a model keeps as its `torch_bsattn`. It holds no module, so that copies of the model work too."""

    def __init__(self, model: Any) -> None:
        self.family = families.of(model)
        self.of_class, self.of_instance = type(model).forward, vars(model).get("forward")  # the forwards it had
        self.names = tuple(inspect.signature(self.of_class).parameters)[1:]
        self.mask: Any = None
        self.layers: tuple[int, ...] = ()
        self.earlier: dict[int, Any] = {}  # each changed layer's backend

    def __setstate__(self, state: dict[str, Any]) -> None:
        compat.backend(attention.attend)
        vars(self).update(state)

    def blocks(self, model: Any) -> list[Any]:
        return [block for name in self.family.blocks for block in getattr(model, name)]

    def entry(self) -> dict[str, Any]:
        """For config.json. A function is code, so only its absence is stored."""
        is_function = self.mask is not None and not isinstance(self.mask, Mask)
        mask = None if self.mask is None or is_function else stored.to_text(self.mask)
        return {"format": 1, "layers": list(self.layers), "mask": mask, "was_a_function": is_function}

    def mask_of(self, model: Any, given: dict[str, Any], start: int) -> Mask | None:
        mask = self.mask
        if mask is None or (isinstance(mask, Mask) and not syntax.grids(mask._source)):
            return mask  # type: ignore[no-any-return]
        grid = tuple([operator.index(size) for size in self.family.grid(model.config, given)])
        mask = mask if isinstance(mask, Mask) else mask(grid)
        if mask is None:
            return None
        if not isinstance(mask, Mask):
            raise TypeError(f"the function of the grid returned a {type(mask).__name__}; return a Mask, or None.")
        start = operator.index(start)
        for first, *sizes in syntax.grids(mask._source):
            merges_axes = all([x in [1, *_products(grid)] for x in _products(sizes)])  # noqa: C419 - dynamo
            if not merges_axes or math.prod(sizes) != math.prod(grid) or first not in (0, start):
                raise ValueError(
                    f"the mask has a grid of {tuple(sizes)} from token {first} on, but this forward has one of {grid} "
                    f"from {start} on; pass a function, such as `lambda grid: masks.neighborhood(grid, window)`."
                )
        return Mask(mask._label, syntax.with_grids_at(mask._source, start), mask._operands, mask._depth, mask._shifts)


def _products(sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(sizes, operator.mul))


def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    change: Change = model.torch_bsattn
    blocks, given = change.blocks(model), {**dict(zip(change.names, args)), **kwargs}  # noqa: B905 - dynamo
    for number in change.layers:
        processor = getattr(blocks[number], change.family.attention).processor
        if not isinstance(processor, Redirected) and not compat.is_ours(processor):
            raise RuntimeError(
                f"block {number} has been given another processor or backend, or context parallelism, and would attend "
                "without its mask; call `torch_bsattn.diffusers.apply` after any such change, on a model without "
                "context parallelism."
            )
    start, tokens = change.family.tokens(model.config, given)
    running, outer = Pass(change.mask_of(model, given, start), start, tokens), attention.current()
    attention.thread.current = running
    try:
        outputs = (change.of_instance or functools.partial(change.of_class, model))(*args, **kwargs)
        attention.resume_in_backward(outputs)
    finally:
        attention.thread.current = outer
    return outputs


def after_block(block: Any, args: Any, outputs: Any) -> None:
    """A loss may read a block's outputs and not the model's."""
    attention.resume_in_backward(outputs)


def _with_backend(processor: Any, number: int) -> Any:
    """A copy, since other layers or models may share the processor."""
    if type(processor).__name__ in _CALLING_SDPA:
        return Redirected(processor)
    if not compat.dispatches(processor):
        raise ValueError(
            f"block {number} has a {type(processor).__name__}, which does not attend through diffusers' dispatch, and "
            "would stay dense; use the model's own processor, or leave that block out of `layers`."
        )
    compat.set_backend(own := copy.copy(processor), compat.backend(attention.attend))
    return own


def apply(model: Any, mask: Any, layers: Iterable[int] | None) -> None:
    """Nothing changes unless all is well."""
    is_new = not hasattr(model, "torch_bsattn")
    change = Change(model) if is_new else copy.copy(model.torch_bsattn)
    if mask is not None and not isinstance(mask, Mask) and not callable(mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; pass a Mask, a function that returns one from a grid, or None."
        )
    if layers is not None and not isinstance(layers, Iterable):
        raise TypeError(
            f"layers is a {type(layers).__name__}; pass the blocks' numbers, such as [0, 1] or range(2, 30)."
        )
    owners = [getattr(block, change.family.attention) for block in change.blocks(model)]
    numbers = range(len(owners)) if layers is None else sorted({_checks.integer("a layer's number", x) for x in layers})
    if numbers and numbers[-1] >= len(owners):
        raise ValueError(f"layers names block {numbers[-1]}, but the model has {len(owners)}; number them from 0.")

    processors = {number: owners[number].processor for number in {*numbers, *change.layers}}
    for number in change.layers:
        if isinstance(processor := processors[number], Redirected):
            processors[number] = processor.processor
        elif compat.is_ours(processor):
            processors[number] = copy.copy(processor)
            compat.set_backend(processors[number], change.earlier[number])
    change.mask, change.layers = mask, tuple(numbers)
    change.earlier = {number: compat.backend_of(processors[number]) for number in numbers}
    processors |= {number: _with_backend(processors[number], number) for number in numbers}
    model.register_to_config(**{CONFIG_KEY: change.entry()})
    for number, processor in processors.items():
        owners[number].set_processor(processor)
    model.torch_bsattn = change
    if is_new:
        wrapper = functools.partial(forward, model)
        wrapper.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
        model.forward = wrapper
        for block in change.blocks(model):
            block.register_forward_hook(after_block)
