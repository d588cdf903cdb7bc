"""A Mask as JSON and named tensors, for files that are opened without running anything in them."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from torch_bsattn._mask import syntax
from torch_bsattn._mask.flex import script
from torch_bsattn._mask.flex.symbol import BINARY, GIVES_TENSORS, MIRRORED
from torch_bsattn._mask.mask import Mask

# Operations on tensors that ATen has under no such name, or that take no tensor.
_METHODS = "bfloat16 bool byte char cpu cuda double float half int long short type new_tensor new_full new_ones"
_METHODS += " new_zeros __getitem__ __neg__ __pos__ __abs__ __invert__ __matmul__"
_FUNCTIONS = "tensor as_tensor scalar_tensor arange linspace eye full ones zeros"
_WITH_SIDE_EFFECTS = ("backward", "record_stream", "requires_grad", "resize", "resize_as", "retain_grad", "set")


def to_plain(mask: Mask, tensors: dict[str, Tensor]) -> Any:
    """What `json` can write. The mask's tensors are added to `tensors`, under the names that it gives them."""
    _check_functions(mask)

    def plain(value: Any) -> Any:
        match value:
            case Tensor():
                tensors[name := str(len(tensors))] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
                return {"tensor": name}
            case tuple():
                return {"tuple": [plain(item) for item in value]}
            case list():
                return [plain(item) for item in value]
            case dict():
                return {key: plain(item) for key, item in value.items()}
        return value

    return plain(mask.__reduce__()[2])


def from_plain(stored: Any, tensors: dict[str, Tensor]) -> Mask:
    def restored(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name]
            case {"tuple": items}:
                return tuple(restored(items))
            case list():
                return [restored(item) for item in value]
            case dict():
                return {key: restored(item) for key, item in value.items()}
        return value

    mask = Mask.__new__(Mask)
    mask.__setstate__(restored(stored))
    _check_functions(mask)
    return mask


def to_text(mask: Mask) -> dict[str, Any]:
    """The same with its tensors in it, as safetensors in base 64, and a digest that shows any damage."""
    import safetensors.torch

    tensors: dict[str, Tensor] = {}
    parts = [to_plain(mask, tensors), base64.b64encode(safetensors.torch.save(tensors)).decode()]
    return {"structure": parts[0], "tensors": parts[1], "digest": digest(parts)}


def from_text(stored: dict[str, Any]) -> Mask:
    import safetensors.torch

    if digest([stored["structure"], stored["tensors"]]) != stored["digest"]:
        raise ValueError("it was damaged or edited")
    return from_plain(stored["structure"], safetensors.torch.load(base64.b64decode(stored["tensors"])))


def digest(plain: Any, data: bytes = b"") -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode() + data).hexdigest()[:16]


def _check_functions(mask: Mask) -> None:
    """A mask function is a script of torch calls by name, and torch also has calls that read files or run code."""

    def check_value(value: dict[str, Any]) -> dict[str, Any]:
        if "torch" in value:
            found = vars(torch).get(value["torch"])
            if not isinstance(found, (torch.dtype, torch.layout, torch.memory_format)):
                _refuse(f"torch.{value['torch']}")
        return value

    def check(kind: str, text: str, *_: Any) -> str:
        for function, *_ in json.loads(text, object_hook=check_value)["steps"]:
            if not _is_pure(function.removeprefix(script.NO_GRAD)):
                _refuse(function)
        return syntax.TRUE

    syntax.without_functions(mask._source, check)


def _refuse(name: str) -> None:
    raise ValueError(
        f"a mask function uses {name}, and a stored one may use only torch's own operations on tensors; write it "
        "with those, or work the result out beforehand and index it."
    )


def _is_pure(function: str) -> bool:
    match function.split("."):
        case ["ops", "aten", name] | ["ops", "aten", name, _]:
            return f"torch.{name}" in _pure_functions() or f"Tensor.{name}" in _pure_functions()
    return function in _pure_functions()


@functools.cache
def _pure_functions() -> frozenset[str]:
    """As a script names them: what a tensor may override, if it is also an operator of ATen or a layer's function."""
    overridable = torch.overrides.get_overridable_functions()
    names = {
        script.name_of(function)
        for module in (torch.nn.functional, torch.special, torch.linalg)
        for function in overridable[module]
    }
    for prefix, owner in (("torch", torch), ("torch", torch.functional), ("Tensor", Tensor)):
        for name in (function.__name__ for function in overridable[owner]):
            if name[0] != "_" and name.rstrip("_") not in _WITH_SIDE_EFFECTS and hasattr(torch.ops.aten, name):
                names.add(f"{prefix}.{name}")
    operators = [f"__{side}{name}__" for name in BINARY for side in ("", "i", "r")]
    names.update(f"{prefix}.{name}" for prefix in ("operator", "Tensor") for name in operators)
    names.update(f"Tensor.{name}" for name in (*_METHODS.split(), *(f"__{name}__" for name in MIRRORED)))
    names.update(f"torch.{name}" for name in _FUNCTIONS.split())
    names.update(f"attribute.{name}" for name in GIVES_TENSORS)
    return frozenset(names)
