"""A recorded function: its text, and how to make its calls again.

    {"ranks": [rank of each captured tensor], "steps": [[function, args, kwargs], ...], "result": value}

A value is JSON's own, or {"ref": name}, {"tuple": [...]}, {"slice": [...]}, {"torch": "int32"}, {"device": 0},
{"ellipsis": 0} or {"size": name}. The last is an int that changes from call to call: the length of an empty captured
tensor, less `SIZE_OF_ZERO`.
A name is an argument ("score", "b", "h", "q", "kv"), a captured tensor ("t0") or a step ("v0").
A function is named as in "Tensor.add", "torch.where" or "attribute.T", after "no_grad." if gradients were off.
"""

from __future__ import annotations

import functools
import json
import operator
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from torch_bsattn import _compat

POSITIONS = ("b", "h", "q", "kv")
SHORT = 64  # elements; a longer tensor is never spelled out
ROW = "row"  # no script names it, but a graph has it as an argument; `syntax` says what it is
SIZE_OF_ZERO = 1 << 30
NO_GRAD = "no_grad."
Form = tuple[tuple[int, ...], torch.dtype]  # of a tensor
Result = TypeVar("Result")

META = torch.device("meta")
_NAMESPACES = {
    "Tensor": torch.Tensor,
    "torch": torch,
    "functional": torch.nn.functional,
    "special": torch.special,
    "linalg": torch.linalg,
    "ops": torch.ops,
    "operator": operator,
}


def apart(function: Callable[..., Result], *args: Any) -> Result:
    """Calls it on a new thread, where none of the caller's modes, transforms or autocast holds."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


@functools.lru_cache(1024)
def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, _compat.OPERATOR_TYPES):
        return f"ops.{function}"
    name = function.__name__
    if name == "__get__":
        return f"attribute.{function.__self__.__name__}"  # type: ignore[attr-defined]
    for prefix, namespace in _NAMESPACES.items():
        for spelling in (name, name.removeprefix(f"{prefix}_"), name.replace("_", "")):
            if prefix != "ops" and getattr(namespace, spelling, None) is function:
                return f"{prefix}.{spelling}"
    if hasattr(Tensor, name):  # a method that Tensor wraps in Python
        return f"Tensor.{name}"
    raise TypeError(f"{name} cannot be called on a position or a score; use torch's tensor operations.")


def refuse_draw(name: str) -> NoReturn:
    raise TypeError(
        f"a mask_mod or score_mod draws random numbers ({name}), but the forward and the backward must agree on "
        "each pair; draw a tensor outside the function, and index it inside."
    )


def ranks(text: str) -> list[int]:
    return json.loads(text)["ranks"]


def blank_arguments(text: str, forms: Sequence[Form]) -> dict[str, Tensor]:
    """As meta tensors. Positions are int64, as in `create_mask`. A captured scalar may have travelled as [1]."""
    pairs = zip(ranks(text), forms, strict=True)
    every: dict[str, Form] = {"score": ((), torch.float32), **dict.fromkeys((*POSITIONS, ROW), ((), torch.int64))}
    every |= {f"t{number}": (shape[:rank], dtype) for number, (rank, (shape, dtype)) in enumerate(pairs)}
    return {name: torch.empty(shape, dtype=dtype, device=META) for name, (shape, dtype) in every.items()}


def run(text: str, arguments: dict[str, Tensor]) -> Any:
    """The function's result. It refuses writes that the kernels could not follow."""
    script = json.loads(text)
    values: dict[str, Any] = {name: x if name[0] == "t" else x.clone() for name, x in arguments.items()}
    kept = [(x, _compat.writes_to(x), "that it captures") for name, x in arguments.items() if name[0] == "t"]
    for number, (function, *given) in enumerate(script["steps"]):
        args, kwargs = _decode(given[0], values), {key: _decode(x, values) for key, x in given[1].items()}
        inputs = [x for x in _compat.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if function.startswith(NO_GRAD) or function.endswith((".detach", ".data")):
            kept += [(x, _compat.writes_to(x), "whose gradient it has stopped") for x in inputs if x.requires_grad]
        try:
            result = _call(function.removeprefix(NO_GRAD), args, kwargs)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"{function} fails in the mask_mod or score_mod, whose arguments are scalar tensors, and in which no "
                f"shape may depend on a value: {error}"
            ) from error
        if function.startswith(NO_GRAD) and not any(result is x for x in inputs):
            result = _compat.tree_map_only(Tensor, Tensor.detach, result)
        values[f"v{number}"] = result
    for tensor, writes, which in kept:
        if _compat.writes_to(tensor) != writes:
            raise TypeError(
                f"a mask_mod or score_mod changes in place a tensor {which}; make a new one instead, as in `x = x * 2`."
            )
    return _decode(script["result"], values)


@functools.lru_cache(256)
def form_of_result(text: str, forms: tuple[Form, ...], default: torch.dtype) -> tuple[tuple[int, ...], Any]:
    """((how many,), None) for several tensors. The default dtype is that of `q / 2`."""
    result = apart(lambda: run(text, blank_arguments(text, forms)))
    return (tuple(result.shape), result.dtype) if isinstance(result, Tensor) else ((len(result),), None)


def _store(result: Tensor, target: Tensor) -> Tensor:
    """Every write in place takes this one form. torch cannot functionalize all, and on meta tensors checks no dtype."""
    if not torch.can_cast(result.dtype, target.dtype):
        raise TypeError(
            f"a mask_mod or score_mod stores {result.dtype} in place in a tensor of {target.dtype}; "
            "make a new one instead, as in `x = x / 2`."
        )
    return target.copy_(result)


def _call(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    prefix, *path = function.split(".")
    pure = re.sub(r"(?<=[a-z\d])_$|(?<=^operator\.__)i", "", function)
    if pure != function and (prefix == "operator" or hasattr(Tensor, pure.split(".")[-1])):
        return _store(_call(pure, args, kwargs), args[0])
    if prefix == "attribute":
        return getattr(args[0], path[0])
    if function == "Tensor.__getitem__":
        return _index(*args) if isinstance(args[0], Tensor) else args[0][args[1]]
    if function == "torch.tensor":
        return _constant(args[0], kwargs.get("dtype"))
    if function == "Tensor.new_tensor" and not isinstance(args[-1], Tensor):
        return _constant(args[1], kwargs.get("dtype") or args[0].dtype)
    if function in ("Tensor.cpu", "Tensor.cuda"):  # everything is on the attention's device
        return args[0]
    found: Any = functools.reduce(getattr, path, _NAMESPACES[prefix])
    return found(*args, **kwargs)


def _constant(data: Any, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor`, but with no copy from the host, which TorchTPU cannot make while it compiles our operator."""
    with _compat.real_tensors():
        on_host = torch.tensor(data, dtype=dtype)
        numbers = on_host.flatten().tolist()
    parts = [torch.full((1,), number, dtype=on_host.dtype, device=META) for number in numbers or [0]]
    return torch.cat(parts)[: len(numbers)].reshape(on_host.shape)


def _index(table: Tensor, index: Any) -> Tensor:
    """`table[index]`. torch's own would have the host read each scalar tensor among the indices."""
    items = list(index) if isinstance(index, tuple) else [index]
    items += [...] * (not any(item is ... for item in items))
    spare = table.dim() - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of {table.dim()} axes")
    items = [part for item in items for part in ([slice(None)] * spare if item is ... else [item])]
    scalars, rest = [], []
    for item in items:
        if isinstance(item, (list, tuple)) and not any(
            isinstance(x, (Tensor, bool)) for x in _compat.tree_leaves(item)
        ):
            item = _constant(item, torch.int64)
        is_number = isinstance(item, Tensor) and item.dtype != torch.bool and not item.is_floating_point()
        item = item.long() if is_number and item.dtype != torch.int32 else item
        is_scalar = is_number and item.dim() == 0
        scalars += [] if item is None else [item if is_scalar else None]
        rest += [] if is_scalar else [item]
    return (torch.ops.aten.index(table, scalars) if len(rest) < len(items) else table)[tuple(rest)]


def _decode(value: Any, values: dict[str, Any]) -> Any:
    match value:
        case list():
            return [_decode(item, values) for item in value]
        case {"ref": name}:
            return values[name]
        case {"size": name}:
            return values[name].shape[0] - SIZE_OF_ZERO
        case {"tuple": items}:
            return tuple(_decode(items, values))
        case {"slice": items}:
            return slice(*items)
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": _}:
            return META
        case {"ellipsis": _}:
            return ...
    return value
