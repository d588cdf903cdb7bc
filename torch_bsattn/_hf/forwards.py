"""Wraps the forward of every transformers model, to learn what it is called with. Other names pass straight through.

A hook on the instance would miss a call of `model.forward`, as PEFT makes, and a name that is set on the config.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from torch_bsattn._hf import calls, hybrids, model_mask, own_attention, refusals
from torch_bsattn._hf.pattern import REGISTERED


def watch_every_model() -> None:
    on_subclass = PreTrainedModel.__init_subclass__.__func__  # type: ignore[attr-defined]

    def and_watch(kind: type, **options: Any) -> None:
        on_subclass(kind, **options)
        _watch(kind)

    PreTrainedModel.__init_subclass__ = classmethod(and_watch)  # type: ignore[assignment, method-assign]
    kinds: list[Any] = [PreTrainedModel]
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if child not in kinds]
        _watch(kind)


def _watch(kind: Any) -> None:
    forward = vars(kind).get("forward")
    if not inspect.isfunction(forward):
        return
    names = tuple(inspect.signature(forward).parameters)[1:]
    is_of_transformers = kind.__module__.startswith("transformers.")

    @functools.wraps(forward)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _uses_our_names(getattr(self, "config", None)):
            return forward(self, *args, **kwargs)
        return _run(self, forward, names[: len(args)], args, kwargs, is_of_transformers)

    kind.forward = watched


def _uses_our_names(config: Any) -> bool:
    if getattr(config, "_attn_implementation", None) in REGISTERED:
        return True
    return any([_uses_our_names(getattr(config, key, None)) for key in getattr(config, "sub_configs", ())])  # noqa: C419


def _run(
    model: Any,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_of_transformers: bool,
) -> Any:
    given, outer = {**dict(zip(names, args)), **kwargs}, calls.running()  # noqa: B905 - dynamo
    call, factor = _describe(model.config, given, outer, is_of_transformers), None
    if model.config._attn_implementation in REGISTERED:
        refusals.check_arguments({"output_attentions": _asks_for_weights(model.config, given)})
        own_attention.check_layers(model)
        more, factor = hybrids.keep_apart(model, call, given)
        kwargs = {**kwargs, **more}
    if call.packing:  # for a mask that was made before the call, as `generate` makes them
        args = tuple([model_mask.with_packing(x, call.packing) for x in args])
        kwargs = {name: model_mask.with_packing(x, call.packing) for name, x in kwargs.items()}
    calls.set_running(call)
    try:
        return refusals.applied(factor, forward(model, *args, **kwargs))
    finally:
        calls.set_running(outer)


def _describe(
    config: Any, given: dict[str, Any], outer: calls.ModelCall | None, is_of_transformers: bool
) -> calls.ModelCall:
    packing = {name: given[name] for name in calls.PACKING if given.get(name) is not None}
    positions = packing.get("position_ids")
    if isinstance(positions, Tensor) and positions.dim() == 3 and len(positions) == 4:
        packing["position_ids"] = positions[0]  # of the text, before three coordinates in an image
    if outer is not None and calls.is_for(outer, config) and not getattr(outer.config, "is_encoder_decoder", False):
        packing = {**outer.packing, **packing} if outer.is_of_transformers else packing
    is_made_outside = outer is not None and outer.is_of_transformers and not outer.has_users_mask
    has_4d = any([_is_4d(x) for name, x in given.items() if name.endswith("attention_mask")])  # noqa: C419
    return calls.ModelCall(config, packing, has_4d and not is_made_outside, is_of_transformers)


def _is_4d(mask: Any) -> bool:
    if isinstance(mask, dict):
        return any([_is_4d(part) for part in mask.values()])  # noqa: C419
    return isinstance(mask, Tensor) and mask.dim() == 4


def _asks_for_weights(config: Any, given: dict[str, Any]) -> Any:
    asked = given.get("output_attentions")
    return getattr(config, "output_attentions", False) if asked is None else asked
