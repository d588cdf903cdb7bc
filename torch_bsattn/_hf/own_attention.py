"""Refuses, as it is built, a model that would never call the registered function and so would stay dense.

transformers takes any registered name for any model, and has no hook on loading. torch's hook on adding a
submodule runs right after the model's config is set, and costs a forward nothing.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import warnings
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from torch_bsattn._hf import caller

_LAYER = re.compile("Attention|Attn")
_INTERFACE = re.compile("ALL_ATTENTION_FUNCTIONS|AttentionInterface")
_BUILDS_ANY_MODEL = ("AutoModel", "AutoBackbone", "load_backbone")
_FRAMEWORK = re.compile(r"(torch|builtins|transformers(?!\.models))(\.|$)")

_names: set[str] = set()


def refuse_under(name: str) -> None:
    if not _names:
        nn.modules.module.register_module_module_registration_hook(_check)
    _names.add(name)


def _check(model: nn.Module, *_: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        return
    name: Any = getattr(getattr(model, "config", None), "_attn_implementation", None)
    kind: type = type(model)
    if name not in _names:
        return
    for table in _tables_of_layers(kind):
        table.setdefault(name, functools.partial(_eager_layer, table))
    is_vouched_for = model.is_backend_compatible() and not _wraps_other_models(kind)  # a shell vouches for a part
    if not is_vouched_for and _has_own_attention(kind):
        _refuse_or_warn(model, may_be_a_shell=_wraps_other_models(kind))


def _eager_layer(table: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in a model's own table of attention layers, where the name would be a KeyError."""
    _refuse_or_warn(_being_built()[0], may_be_a_shell=False)
    return table["eager"](*args, **kwargs)


def _refuse_or_warn(model: PreTrainedModel, may_be_a_shell: bool) -> None:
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
    warnings.warn(f"{cause} those layers stay dense and ignore any pattern.", stacklevel=1)


def _being_built() -> list[PreTrainedModel]:
    """The models whose constructors are running, each a part of the next."""
    owners = (frame.f_locals.get("self") for frame in caller.frames() if frame.f_code.co_name == "__init__")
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
        return not any(_INTERFACE.search(inspect.getsource(file)) for file in files)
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
