"""What a mask_mod or score_mod is called on, in place of tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_bsattn import _compat
from torch_bsattn._mask.flex import script

BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
READS_VALUES = ("__bool__", "__int__", "__float__", "__index__", "__contains__", "item", "tolist", "numpy")
GIVES_TENSORS = ("T", "mT", "data", "values", "indices")
_OTHER = (*MIRRORED, "neg", "pos", "abs", "invert", "getitem", "setitem", "matmul")
_ASKS_DEVICE = ("is_cpu", "is_cuda", "is_xla", "is_meta")
_METHODS = frozenset(name for name in dir(Tensor) if name[0] != "_" and callable(getattr(Tensor, name)))


class Symbol:
    """Stands for a tensor that depends on a position, on the score or on a captured tensor's values."""

    __array_ufunc__ = None  # so that a NumPy scalar leaves the operation to us
    requires_grad = False

    def __init__(self, recording: Any, name: str) -> None:
        self._recording = recording
        self._name = name

    @property  # type: ignore[misc]
    def __class__(self) -> type[Symbol]:
        """`Function.apply` asks whether each argument and result is a tensor, and calls nothing else of ours."""
        if vars(self):  # torch.compile asks too, of a blank one
            self._recording.note_type_check(self)
        return Symbol

    def _note_function(self) -> None:
        """torch.compile tells us outright that a Function is applied to this."""
        self._recording.applies_function |= self._recording.is_differentiated(self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return symbols_in([args, list(kwargs.values())])[0]._recording.add(_name_of(function), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in GIVES_TENSORS:
            return self._recording.add(f"attribute.{name}", [self], {})
        if name in _ASKS_DEVICE:
            return name == f"is_{self.device.type}"
        if name not in _METHODS:
            raise AttributeError(f"a tensor in a mask_mod or score_mod has no attribute {name!r}")
        return lambda *args, **kwargs: self._recording.add(f"Tensor.{name}", [self, *args], kwargs)

    @property
    def device(self) -> torch.device:
        return self._recording.device

    @property
    def dtype(self) -> torch.dtype:
        return self._recording.describe(self)[1]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._recording.describe(self)[0])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        if not self.ndim:
            self._recording.refuse_value()
        return self.shape[0]

    def __iter__(self) -> Iterator[Symbol]:
        return iter([self[number] for number in range(self.__len__())])  # type: ignore[index]

    def __hash__(self) -> int:
        return id(self)


def _operator(name: str, reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self._recording.add(f"operator.{name}", [*others, self] if reflected else [self, *others], {})

    return method


def _method(name: str) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self._recording.add(f"Tensor.{name}", [self, *others], {})

    return method


for _name in BINARY:
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(Symbol, f"__r{_name}__", _operator(f"__{_name}__", reflected=True))
    setattr(Symbol, f"__i{_name}__", _operator(f"__i{_name}__"))
for _name in (*[f"__{name}__" for name in _OTHER], *READS_VALUES):
    setattr(Symbol, _name, _method(_name))


@functools.cache
def _teach_dynamo() -> None:
    methods = {getattr(operator, name): (f"__{name}__", f"__{mirrored}__") for name, mirrored in MIRRORED.items()}
    methods |= {getattr(operator, f"__{i}{x}__"): (f"__{i}{x}__", f"__r{x}__") for x in BINARY for i in ("", "i")}
    methods |= dict.fromkeys((bool, operator.truth, operator.not_), ("__bool__", ""))
    _compat.teach_dynamo(Symbol, methods, on_function="_note_function")


@torch.compiler.assume_constant_result
def is_known_to_dynamo() -> bool:
    """Dynamo is taught only once it meets a mask_mod or a score_mod, and only what a `Symbol` does."""
    if _compat.DYNAMO_IS_KNOWN:
        _teach_dynamo()
    return _compat.DYNAMO_IS_KNOWN


def symbols_in(values: Any) -> list[Symbol]:
    if isinstance(values, (list, tuple)):
        return [symbol for value in values for symbol in symbols_in(value)]
    return [values] if isinstance(values, Symbol) else []


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    return script.name_of(function)
