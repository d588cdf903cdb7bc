"""Refuses a model that would never call the registered function and so would stay dense.

transformers takes any registered name for any model, and has no hook on loading. torch's hook on adding a
submodule runs right after the model's config is set, and costs a forward nothing.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import traceback
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from torch_bsattn._hf import parts
from torch_bsattn._hf.pattern import REGISTERED

_LAYER = re.compile("Attention|Attn")
_BUILDS_ANY_MODEL = ("AutoModel", "AutoBackbone", "load_backbone")
_FRAMEWORK = re.compile(r"(torch|builtins|transformers(?!\.models))(\.|$)")

_NAME_A_PART = 'name only the parts that take it, as in attn_implementation={"text_config": name}, or use "eager".'


def refuse_from_now_on() -> None:
    nn.modules.module.register_module_module_registration_hook(_check)
    switch = PreTrainedModel.set_attn_implementation

    @functools.wraps(switch)
    def switch_or_refuse(self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        """transformers only logs that it leaves a model as it was."""
        models = [model for model in self.modules() if isinstance(model, PreTrainedModel)]
        before = [model.config._attn_implementation for model in models]
        switch(self, attn_implementation, *args, **kwargs)
        asked = _asked_of_each(self.config, attn_implementation)
        for model in models:
            name = asked.get(id(model.config), "")
            if REGISTERED.get(name) and model.config._attn_implementation != name:
                for each, earlier in zip(models, before, strict=True):
                    each.config._attn_implementation = {"": earlier}
                raise ValueError(
                    f"transformers cannot switch {type(model).__name__} to {name!r}, so it would stay dense and ignore "
                    f"the pattern; pass the name to from_pretrained instead, or {_NAME_A_PART}"
                )

    PreTrainedModel.set_attn_implementation = switch_or_refuse  # type: ignore[method-assign]


def _asked_of_each(config: Any, choice: Any) -> dict[int, Any]:
    """By the id of the config."""
    asked = {id(config): choice.get("") if isinstance(choice, dict) else choice}
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            asked |= _asked_of_each(part, choice.get(key) if isinstance(choice, dict) else choice)
    return asked


def check_layers(model: PreTrainedModel) -> None:
    """As it is called. Only its layers show a part that shares its source file with others that use the interface."""
    for layer, config in parts.of(model).own_attention:
        if REGISTERED.get(getattr(config, "_attn_implementation", "")):
            raise ValueError(
                f"the {layer} of {type(model).__name__} computes attention itself, outside the attention interface, "
                f"so it would stay dense and ignore the pattern; {_NAME_A_PART}"
            )


def _check(model: nn.Module, *_: Any) -> None:
    name: Any = getattr(vars(model).get("config"), "_attn_implementation", None)
    kind: type = type(model)
    if name not in REGISTERED:
        return
    if not isinstance(model, PreTrainedModel):
        parts.kind_of(kind)  # so that a layer is watched even if no model calls it
        return
    for table in _tables_of_layers(kind):
        table.setdefault(name, functools.partial(_eager_layer, table))
    is_vouched_for = model.is_backend_compatible() and not _wraps_other_models(kind)  # a shell vouches for a part
    if not is_vouched_for and _has_own_attention(kind):
        _refuse(model, may_be_a_shell=_wraps_other_models(kind))


def _eager_layer(table: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in a model's own table of attention layers, where the name would be a KeyError."""
    _refuse(_being_built()[0], may_be_a_shell=False)
    return table["eager"](*args, **kwargs)


def _refuse(model: PreTrainedModel, may_be_a_shell: bool) -> None:
    """Another part than the language model is right as it is, unless it is given a pattern."""
    cause = (
        f"{type(model).__name__} computes attention itself in this version of transformers, outside the "
        f"attention interface, so under attn_implementation={model.config._attn_implementation!r}"
    )
    whole = [model, *_being_built()][-1].config
    is_main = type(model.config) in (type(whole), type(whole.get_text_config(decoder=True)))
    if is_main and not may_be_a_shell:
        raise ValueError(
            f'{cause} it would stay dense and ignore any pattern; load it with attn_implementation="eager", '
            "or with a newer transformers if that has moved it to the interface."
        )
    if REGISTERED[model.config._attn_implementation] and not may_be_a_shell:
        raise ValueError(f"{cause} it would stay dense and ignore the pattern; {_NAME_A_PART}")


def _being_built() -> list[PreTrainedModel]:
    """The models whose constructors are running, each a part of the next."""
    owners = (
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"
    )
    return [owner for owner in owners if isinstance(owner, PreTrainedModel) and hasattr(owner, "config")]


@functools.lru_cache(64)
def _tables_of_layers(kind: type) -> list[dict[str, Any]]:
    """Some models choose a layer's class by the implementation's name, as in `{"eager": GitSelfAttention}`."""
    tables = (value for file in _source_files(kind) for value in vars(file).values() if type(value) is dict)
    return [table for table in tables if _is_module_class(table.get("eager"))]


@functools.lru_cache(64)
def _has_own_attention(kind: type) -> bool:
    """Many models that use the interface do not say so. Their layers do not exist yet, so this
    goes by its source files, as transformers itself does."""
    files = _source_files(kind)
    if not any(_LAYER.search(layer.__name__) for file in files for layer in _module_classes(file)):
        return False
    try:
        return not any(parts.INTERFACE.search(inspect.getsource(file)) for file in files)
    except (OSError, TypeError):  # defined at a prompt, where there is no source to go by
        return False


def _wraps_other_models(kind: type) -> bool:
    """Those may use the interface, and are checked as they are built."""
    return any(name.startswith(_BUILDS_ANY_MODEL) for file in _source_files(kind) for name in vars(file))


def _source_files(kind: type) -> set[ModuleType]:
    """Those that define the class, its bases, and the layers that these files import."""
    files: set[ModuleType] = set()
    classes = [kind]
    while classes:
        for base in classes.pop().__mro__:
            file = sys.modules.get(base.__module__)
            if file is not None and file not in files and not _FRAMEWORK.match(base.__module__):
                files.add(file)
                classes += _module_classes(file)
    return files


def _module_classes(file: ModuleType) -> list[type]:
    return list(filter(_is_module_class, vars(file).values()))


def _is_module_class(value: Any) -> bool:
    return issubclass(type(value), type) and issubclass(value, nn.Module)
