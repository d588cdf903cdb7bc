"""Stores a model's mask in its config.json, and applies it again when that is loaded.

diffusers ignores the keys of a config that it does not know, but refuses a method of quantisation that it does not. So
the mask is stored as one, whose name says what to do, and a diffusers without this library cannot load the model dense.
"""

from __future__ import annotations

import functools
import json
from types import ModuleType
from typing import Any

from torch_bsattn._diffusers import changes
from torch_bsattn._diffusers.changes import CONFIG_KEY
from torch_bsattn._mask import stored

_QUANTISATION = "quantization_config"
_METHOD = "torch_bsattn (this model has an attention mask; import torch_bsattn before loading it)"


def extend_configs(module: ModuleType) -> None:
    """Given `diffusers.configuration_utils`, which has no hook on saving or loading."""
    kind = module.ConfigMixin
    write, read, build = kind.to_json_string, kind.load_config.__func__, kind.from_config.__func__

    @functools.wraps(write)
    def to_json_string(self: Any) -> str:
        if not isinstance(change := vars(self).get("torch_bsattn"), changes.Change):
            return write(self)  # type: ignore[no-any-return]
        saved = json.loads(write(self))
        saved.pop(CONFIG_KEY, None)
        saved[_QUANTISATION] = {"quant_method": _METHOD, "attention": change.entry(), "inner": saved.get(_QUANTISATION)}
        return json.dumps(saved, indent=2, sort_keys=True) + "\n"

    @functools.wraps(read)
    def load_config(cls: type, *args: Any, **kwargs: Any) -> Any:
        found = read(cls, *args, **kwargs)
        saved = found[0] if isinstance(found, tuple) else found
        if isinstance(saved.get(_QUANTISATION), dict) and saved[_QUANTISATION].get("quant_method") == _METHOD:
            ours = saved.pop(_QUANTISATION)
            saved |= {CONFIG_KEY: ours.get("attention", {})} | (
                {_QUANTISATION: ours["inner"]} if ours.get("inner") else {}
            )
        return found

    @functools.wraps(build)
    def from_config(cls: type, *args: Any, **kwargs: Any) -> Any:
        found = build(cls, *args, **kwargs)
        model = found[0] if isinstance(found, tuple) else found
        if (entry := getattr(model, "config", {}).get(CONFIG_KEY)) is not None:
            _restore(model, entry)
        return found

    kind.to_json_string, kind.load_config, kind.from_config = (
        to_json_string,
        classmethod(load_config),
        classmethod(from_config),
    )


def missing_function(grid: tuple[int, ...]) -> None:
    raise RuntimeError(
        "this model was saved with a function for its mask, and code is never stored; pass that function to "
        "`torch_bsattn.diffusers.apply` again, or None for dense attention."
    )


def _restore(model: Any, entry: Any) -> None:
    try:
        if entry["format"] != 1:
            raise ValueError(f"it is in format {entry['format']}, which needs a newer torch-bsattn")
        mask = None if entry["mask"] is None else stored.from_text(entry["mask"])
        changes.apply(model, missing_function if entry["was_a_function"] else mask, entry["layers"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the attention mask in this model's config.json cannot be read ({error!r}); copy the saved model again."
        ) from error
