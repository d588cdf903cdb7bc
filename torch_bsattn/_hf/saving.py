"""Stores a model's pattern in its config.json, and registers it again when that is loaded.

The pattern is stored under a name made of its digest, which the config gives as its attention implementation. So two
loaded models never share a name by accident, and a transformers without this library refuses the name that it does
not know. The pattern's tensors, if it has any, lie in `<name>.safetensors`.
"""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.version import Version

from torch_bsattn._compat import tree_leaves
from torch_bsattn._hf.pattern import REGISTERED, Patterns
from torch_bsattn._mask import stored

PREFIX = "torch_bsattn_"
_PATTERNS = "torch_bsattn"  # the key in config.json
_CHOICES = ("attn_implementation", "_attn_implementation")  # transformers 5 reads the first, and 4.57 the second
_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "subfolder")
_REMEDY = 'copy the saved model again, or load it without its pattern by passing attn_implementation="eager".'


def extend_configs(module: ModuleType) -> None:
    """Given `transformers.configuration_utils`, which has no hook on saving or loading."""
    if Version(module.__version__).release < (4, 57):
        return
    kind = module.PretrainedConfig
    write, read, choice = kind.to_json_file, kind.get_config_dict.__func__, kind._attn_implementation

    @functools.wraps(write)
    def to_json_file(self: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
        path, names = Path(json_file_path), _names_with_patterns(self)
        packed = {name: _packed(REGISTERED[name]) for name in tree_leaves(names)}  # first, since it may refuse
        write(self, json_file_path, *args, **kwargs)
        if packed:
            _add_patterns(path, names, packed)

    @functools.wraps(read)
    def get_config_dict(cls: type, pretrained_model_name_or_path: Any, **kwargs: Any) -> tuple[Any, Any]:
        saved, unused = read(cls, pretrained_model_name_or_path, **kwargs)
        entries, explicit = saved.pop(_PATTERNS, {}), kwargs.get("attn_implementation")
        names = {name for name in tree_leaves([saved.get(key) for key in _CHOICES]) if _is_stored(name)}
        for name in names & {explicit} if isinstance(explicit, str) else names:
            _restore(name, entries, pretrained_model_name_or_path, kwargs)
        if names and unused.pop("attn_implementation", None) is not None:
            unused["_attn_implementation"] = explicit  # under this name it is applied last, and None is not at all
        return saved, unused

    def choose(self: Any, value: Any) -> None:
        """None asks for the model's default, which is the pattern that it was saved with."""
        current = getattr(self, "_attn_implementation", None)
        choice.fset(self, {} if value is None and _is_stored(current) else value)

    kind.to_json_file, kind.get_config_dict = to_json_file, classmethod(get_config_dict)
    kind._attn_implementation = choice.setter(choose)


def _is_stored(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def _names_with_patterns(config: Any) -> dict[str, Any]:
    """In the form that `attn_implementation` takes for a model of several parts, where "" is the whole."""
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    names: dict[str, Any] = {key: _names_with_patterns(part) for key, part in parts.items() if part is not None}
    name = config._attn_implementation
    names[""] = name if REGISTERED.get(name) else None
    return {key: value for key, value in names.items() if value}


def _packed(patterns: Patterns) -> tuple[str, dict[str, Any], bytes]:
    """(the stored name, the JSON, the file of tensors)."""
    import safetensors.torch

    tensors: dict[str, Any] = {}
    layers = {
        "all" if layer is None else str(layer): stored.to_plain(mask, tensors) for layer, mask in patterns.masks.items()
    }
    entry = {"format": 1, "layers": layers, "has_tensors": bool(tensors)}
    data = safetensors.torch.save(tensors) if tensors else b""
    return _name_of(entry, data), entry, data


def _name_of(entry: Any, data: bytes) -> str:
    return PREFIX + stored.digest(entry, data)


def _add_patterns(path: Path, names: dict[str, Any], packed: dict[str, tuple[str, dict[str, Any], bytes]]) -> None:
    def mark(saved: dict[str, Any], names: dict[str, Any]) -> Any:
        """Each part gets its own choice too, since it may be loaded alone."""
        choice = {key: mark(saved.setdefault(key, {}), part) if key else packed[part][0] for key, part in names.items()}
        saved.update(dict.fromkeys(_CHOICES, choice[""] if choice.keys() == {""} else choice))
        return saved[_CHOICES[0]]

    saved = json.loads(path.read_text(encoding="utf-8"))
    mark(saved, names)
    saved[_PATTERNS] = {name: entry for name, entry, _ in packed.values()}
    for name, _, data in packed.values():
        if data:
            path.with_name(f"{name}.safetensors").write_bytes(data)
    path.write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _restore(name: str, entries: Any, source: Any, options: dict[str, Any]) -> None:
    import safetensors.torch

    from torch_bsattn._hf import registry

    entry = entries.get(name) if isinstance(entries, dict) else None
    if not isinstance(entry, dict):
        raise ValueError(
            f'the config of {source} names the pattern {name}, but "{_PATTERNS}" there lacks it; {_REMEDY}'
        )
    if entry.get("format") != 1:
        raise ValueError(f"the pattern of {source} is in format {entry.get('format')}; upgrade torch-bsattn.")
    data = _tensor_file(f"{name}.safetensors", source, options) if entry.get("has_tensors") else b""
    if _name_of(entry, data) != name:
        where = f"config.json or {name}.safetensors" if entry.get("has_tensors") else "config.json"
        raise ValueError(f"the pattern of {source} was damaged or edited, in {where}; {_REMEDY}")
    tensors = safetensors.torch.load(data) if data else {}
    layers = {
        None if layer == "all" else int(layer): stored.from_plain(mask, tensors)
        for layer, mask in entry["layers"].items()
    }
    registry.add(name, Patterns(layers))


def _tensor_file(filename: str, source: Any, options: dict[str, Any]) -> bytes:
    from transformers.utils import cached_file

    folder = Path(source).parent if os.path.isfile(source) else source  # a config may be named by its file
    try:
        found = cached_file(str(folder), filename, **{key: options[key] for key in _HUB_OPTIONS if key in options})
    except OSError as error:
        raise OSError(f"the pattern of {source} needs {filename}, which was not found there; {_REMEDY}") from error
    return Path(str(found)).read_bytes()
