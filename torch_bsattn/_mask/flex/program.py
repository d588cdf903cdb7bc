"""A recorded function: its text, and how to make its calls again.

    {"ranks": [rank of each captured tensor], "steps": [[function, args, kwargs], ...], "result": value}

A value is JSON's own, or {"ref": name}, {"tuple": [...]}, {"slice": [...]}, {"torch": "int32"}, {"device": 0} or
{"ellipsis": 0}. A name is an argument ("score", "b", "h", "q", "kv"), a captured tensor ("t0") or a step ("v0").
The step "stored" is what an in-place operation leaves, and "no_grad" marks a value made with gradients off.
"""

from __future__ import annotations

import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

POSITIONS = ("b", "h", "q", "kv")
SHORT = 64  # elements; a longer tensor is never spelled out
Layout = tuple[tuple[int, ...], torch.dtype]

_NAMESPACES = {
    "Tensor": torch.Tensor,
    "torch": torch,
    "functional": torch.nn.functional,
    "special": torch.special,
    "linalg": torch.linalg,
    "ops": torch.ops,
    "operator": operator,
}


@dataclass(frozen=True)
class Ref:
    name: str


class Step(NamedTuple):
    function: str  # "Tensor.add", "torch.where"; "attribute.T" reads an attribute; also "stored" and "no_grad"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def inputs(self) -> list[str]:
        return [leaf.name for leaf in leaves((self.args, tuple(self.kwargs.values()))) if isinstance(leaf, Ref)]

    def filled(self, value_of: Callable[[str], Any], device: torch.device) -> Step:
        """With values for its names."""

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return value_of(leaf.name)
            return device if isinstance(leaf, torch.device) else leaf

        return Step(self.function, mapped(fill, self.args), {key: mapped(fill, x) for key, x in self.kwargs.items()})


class Program:
    def __init__(self, text: str) -> None:
        parsed = json.loads(text)
        self.ranks: list[int] = parsed["ranks"]
        self.result = _decode(parsed["result"])
        self.steps = {
            f"v{number}": Step(function, tuple(_decode(args)), {key: _decode(x) for key, x in kwargs.items()})
            for number, (function, args, kwargs) in enumerate(parsed["steps"])
        }
        # The arguments that each name depends on, and "captured" if it reads a captured tensor.
        self.reads = {name: frozenset([name]) for name in ("score", *POSITIONS)}
        self.reads.update({f"t{number}": frozenset(["captured"]) for number in range(len(self.ranks))})
        for name, step in self.steps.items():
            self.reads[name] = frozenset().union(*(self.reads[used] for used in step.inputs()))

    def needed(self, name: str) -> list[str]:
        """The steps that `name` takes, in order."""
        wanted = {name}
        for earlier in reversed(self.steps):
            if earlier in wanted:
                wanted.update(self.steps[earlier].inputs())
        return [step for step in self.steps if step in wanted]

    def captured(self, operands: Sequence[Tensor]) -> dict[str, Tensor]:
        """A scalar travels as [1]: torch_xla would turn a 0-d 0 or 1 into a constant of its graph."""
        pairs = zip(operands, self.ranks, strict=False)
        return {f"t{number}": x if rank else x.reshape(()) for number, (x, rank) in enumerate(pairs)}

    def run(self, name: str, given: Mapping[str, Any], device: torch.device, mend: Any = None) -> Any:
        """The value `name`. `mend(name, function, args, kwargs)` makes each call in place of `apply`."""
        values = dict(given)
        for step in self.needed(name):
            filled = self.steps[step].filled(values.__getitem__, device)
            values[step] = mend(step, *filled) if mend else apply(*filled, device)
        return values[name]

    def examples(self, layouts: Sequence[Layout]) -> dict[str, Any]:
        """Every value as a meta tensor, which has its shape and dtype. Positions are int64, as in `create_mask`."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():  # torchax's would narrow them
            return self._examples(layouts)

    def _examples(self, layouts: Sequence[Layout]) -> dict[str, Any]:
        meta = torch.device("meta")
        given = self.captured([torch.empty(shape, dtype=dtype, device=meta) for shape, dtype in layouts])
        given.update({name: torch.empty((), dtype=torch.int64, device=meta) for name in POSITIONS})
        given["score"] = torch.empty((), dtype=torch.float32, device=meta)
        for name, step in self.steps.items():
            try:
                given[name] = call(step, given.__getitem__, meta)
            except (RuntimeError, IndexError) as error:
                raise ValueError(
                    f"{step.function} fails in the mask_mod or score_mod, whose arguments are scalar tensors, and "
                    f"in which no shape may depend on a value: {error}"
                ) from error
        return given

    def layout_of_result(self, layouts: Sequence[Layout]) -> tuple[tuple[int, ...], torch.dtype | None]:
        """((how many,), None) for several tensors."""
        example = self.examples(layouts)[self.result.name]
        return (tuple(example.shape), example.dtype) if isinstance(example, Tensor) else ((len(example),), None)

    def overlaps(self, layouts: Sequence[Layout]) -> tuple[str, ...]:
        """For a result of several tensors, what each after the first shares with it: "same", "some" or "none"."""
        examples = self.examples(layouts)
        target, *others = (examples[ref.name] for ref in self.result)

        def shares(other: Any) -> bool:
            if not isinstance(other, Tensor) or other.untyped_storage()._cdata != target.untyped_storage()._cdata:
                return False
            return max(other.numel(), target.numel()) > SHORT or bool(_addresses(other) & _addresses(target))

        return tuple("same" if x is target else "some" if any(map(shares, leaves(x))) else "none" for x in others)


def _addresses(tensor: Tensor) -> set[int]:
    places = itertools.product(*map(range, tensor.shape))
    return {tensor.storage_offset() + sum(map(operator.mul, place, tensor.stride())) for place in places}


parse = functools.lru_cache(256)(Program)


@functools.lru_cache(1024)
def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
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


def call(step: Step, value_of: Callable[[str], Any], device: torch.device) -> Any:
    return apply(*step.filled(value_of, device), device)


def apply(function: str, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    prefix, *path = function.split(".")
    if prefix == "attribute":
        return getattr(args[0], path[0])
    if function == "Tensor.__getitem__":
        return _index(*args)
    if function == "torch.tensor":
        return constant(*args, **{**kwargs, "device": device})
    if function == "Tensor.new_tensor" and not isinstance(args[-1], Tensor):
        return constant(args[1], kwargs.get("dtype") or args[0].dtype, device=device)
    if function in ("Tensor.cpu", "Tensor.cuda", "no_grad"):  # everything is on the attention's device
        return args[0]
    if function == "stored":
        return _stored(*args)
    found: Any = functools.reduce(getattr, path, _NAMESPACES[prefix])
    return found(*args, **kwargs)


def constant(data: Any, dtype: torch.dtype | None = None, *, device: torch.device) -> Tensor:
    """`torch.tensor`, but with no copy from the host, which TorchTPU cannot make while it compiles our operator."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        on_host = torch.tensor(data, dtype=dtype, device="cpu")
        numbers = on_host.flatten().tolist()
    if device.type in ("cpu", "meta"):
        return on_host.to(device)
    parts = [torch.full((1,), number, dtype=on_host.dtype, device=device) for number in numbers or [0]]
    return torch.cat(parts)[: len(numbers)].reshape(on_host.shape)


def on_host(number: float, dtype: torch.dtype, cast_to: torch.dtype) -> Any:
    """A number after torch's own cast."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return torch.tensor(number, dtype=dtype, device="cpu").to(cast_to).item()


def _stored(result: Tensor, target: Tensor) -> Tensor:
    """What an in-place operation leaves in `target`."""
    if not torch.can_cast(result.dtype, target.dtype):
        raise TypeError(
            f"a mask_mod or score_mod stores {result.dtype} in place in a tensor of {target.dtype}; "
            "make a new one instead, as in `x = x / 2`."
        )
    return result.to(target.dtype)


def spelled_out(index: Any, rank: int) -> list[Any]:
    """An index as a list, with no ellipsis, and with an entry for each of `rank` axes beside any None."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    at = next(place for place, item in enumerate(items) if item is ...)
    spare = rank - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of {rank} axes")
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _index(table: Any, index: Any) -> Any:
    """`table[index]`, with indices clamped, and with no scalar index read by the host, as torch's own would be."""
    if not isinstance(table, Tensor):
        return table[index]
    items = spelled_out(index, table.dim())
    axes = [place for place, item in enumerate(items) if item is not None]
    scalars = {}
    for axis, (place, size) in enumerate(zip(axes, table.shape, strict=True)):
        item = items[place]
        if isinstance(item, (list, tuple)) and not any(isinstance(x, (Tensor, bool)) for x in leaves(item)):
            item = constant(item, torch.int64, device=table.device)
        if isinstance(item, Tensor) and item.dtype != torch.bool and not item.is_floating_point():
            item = item.long()
            items[place] = torch.where(item < 0, item + size, item).clamp(0, size - 1)
            if item.dim() == 0:
                scalars[place] = axis
    if scalars:
        table = table.movedim(list(scalars.values()), list(range(len(scalars))))
        table = torch.ops.aten.index(table, [items[place].reshape(1) for place in scalars]).squeeze(0)
    return table[tuple(item for place, item in enumerate(items) if place not in scalars)]


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def mapped(fn: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(mapped(fn, item) for item in value)
    return fn(value)


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"ref": name}:
            return Ref(name)
        case {"tuple": items}:
            return tuple(_decode(items))
        case {"slice": items}:
            return slice(*items)
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": _}:
            return torch.device("cpu")
        case {"ellipsis": _}:
            return ...
    return value
