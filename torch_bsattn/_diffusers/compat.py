"""Every use of a private part of diffusers. Its dispatch has no public way to add a backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_NAME = "torch_bsattn"


@functools.cache
def backend(attend: Callable[..., Any]) -> Any:
    """Registers the function, under a new member of the enum of backends."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    member: Any = str.__new__(AttentionBackendName, _NAME)
    member._name_ = member._value_ = _NAME
    AttentionBackendName._value2member_map_[_NAME] = member
    _AttentionBackendRegistry.register(member)(attend)
    return member


def backend_of(processor: Any) -> Any:
    return getattr(processor, "_attention_backend", None)


def is_ours(processor: Any) -> bool:
    return backend_of(processor) == _NAME and getattr(processor, "_parallel_config", None) is None


def set_backend(processor: Any, member: Any) -> None:
    """By its name, which pickles and copies as any string does."""
    processor._attention_backend = _NAME if member == _NAME else member


def dispatches(processor: Any) -> bool:
    """Whether its code hands its own backend to diffusers' dispatch."""
    calls = (vars(kind).get("__call__") for kind in type(processor).__mro__)
    call = next((x for x in calls if x is not None), None)
    return {"dispatch_attention_fn", "_attention_backend"} <= set(
        getattr(getattr(call, "__code__", None), "co_names", ())
    )
