"""Calls a mask_mod or score_mod on symbols, and writes down what it does.

This is plain Python over strings and lists, so that torch.compile can trace it, a worker process can run it
without JAX, and a score_mod can be recorded afresh at every call. `make_fx` can do none of the three.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_bsattn import _arguments
from torch_bsattn._flex import program
from torch_bsattn._operands import Operand

_PARAMETERS = {"mask_mod": "b, h, q_idx, kv_idx", "score_mod": "score, b, h, q_idx, kv_idx"}
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OTHER = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "matmul")
_READS_VALUES = ("__bool__", "__int__", "__float__", "__index__", "__contains__", "item", "tolist", "numpy")
_READS_LAYOUT = ("shape", "dtype", "ndim", "size", "dim", "numel", "is_floating_point", "__len__")
_PRINTS = ("__repr__", "__format__")
_WRITES = ("__setitem__", *[f"__i{name}__" for name in _BINARY])
_GIVES_TENSORS = ("T", "mT", "data", "values", "indices")
_ASKS_DEVICE = ("is_cpu", "is_cuda", "is_xla", "is_meta")
_DRAWS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson")
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Recording:
    def __init__(self, kind: str, device: torch.device) -> None:
        self.kind = kind
        self.device = device
        self.steps: dict[str, str] = {}  # the text of each, and its name
        self.captured: list[Tensor] = []
        self.constants: list[Tensor] = []  # made by the function itself, from no captured tensor

    def add(self, function: str, args: Any, kwargs: Any) -> Symbol:
        name = function.split(".")[-1]
        if name in _READS_VALUES:
            self.refuse_value()
        self.refuse_draw(name)
        if name in _WRITES or kwargs.get("out") is not None or (name.endswith("_") and not name.endswith("__")):
            raise TypeError(
                f"the {self.kind} changes a tensor in place ({name}); make a new one instead, as in "
                "`x = x.clamp(...)` or `x = torch.where(...)`."
            )
        if function == "torch.tensor" and args and isinstance(args[0], (Symbol, Tensor)):
            function = "torch.as_tensor"
        named = ", ".join([f'"{key}": {self.encode(value)}' for key, value in kwargs.items()])
        step = f'["{function}", {self.encode(list(args))}, ' + "{" + named + "}]"
        if step not in self.steps:
            self.steps[step] = f"v{len(self.steps)}"
        return Symbol(self, self.steps[step])

    def refuse_value(self) -> NoReturn:
        raise TypeError(
            f"the {self.kind} uses a tensor in Python control flow or as a Python number, but it runs once for all "
            "positions. Write `a & b`, `a | b` and `~a` for `and`, `or` and `not`; `(a < b) & (b < c)` for "
            "`a < b < c`; `torch.where(c, x, y)` for `if`; `torch.minimum` and `torch.maximum` for `min` and `max`; "
            "index a tensor rather than a list; and leave out `.item()`."
        )

    def refuse_draw(self, name: str) -> None:
        if name in _DRAWS or name.removesuffix("_like") in _DRAWS:
            raise TypeError(
                f"the {self.kind} draws random numbers ({name}), but the forward and the backward must agree on "
                "each pair; draw a tensor outside the function, and index it inside."
            )

    def encode(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return _tagged("ref", f'"{value._name}"')
        if isinstance(value, Tensor):
            return self._encode_tensor(value)
        if isinstance(value, (list, tuple)):
            items = "[" + ", ".join([self.encode(item) for item in value]) + "]"
            return items if isinstance(value, list) else _tagged("tuple", items)
        if isinstance(value, slice):
            ends = [None if end is None else operator.index(end) for end in (value.start, value.stop, value.step)]
            return _tagged("slice", self.encode(ends))
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            return f"{operator.index(value)}"
        if isinstance(value, (float, torch.SymFloat)) and torch.compiler.is_compiling():
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        return _encode_constant(value)

    def _encode_tensor(self, tensor: Tensor) -> str:
        if self.is_constant(tensor) and tensor.device.type == "cpu" and 0 < tensor.numel() <= program.SHORT:
            return self.encode(self.add("torch.tensor", [tensor.tolist()], {"dtype": tensor.dtype}))
        for number, known in enumerate(self.captured):
            if known is tensor:
                return _tagged("ref", f'"t{number}"')
        self.captured.append(_arguments.dense_tensor(f"a tensor that the {self.kind} captures", tensor))
        return _tagged("ref", f'"t{len(self.captured) - 1}"')

    def is_constant(self, tensor: Tensor) -> bool:
        return any([tensor is constant for constant in self.constants])  # noqa: C419 - dynamo

    def text(self, result: Any) -> str:
        encoded = self.encode(result)
        ranks = self.encode([tensor.dim() for tensor in self.captured])
        return '{"ranks": ' + ranks + ', "steps": [' + ", ".join(list(self.steps)) + '], "result": ' + encoded + "}"

    def describe(self, value: Any) -> tuple[Any, ...]:
        """(shape, dtype) of a tensor; ((length,), None) of several."""
        text = self.text(value)
        layouts = [(tuple([operator.index(size) for size in x.shape]), x.dtype) for x in self.captured]
        return _describe(text, tuple(layouts))


class Symbol:
    """Stands for a tensor that depends on a position, on the score or on a captured tensor's values."""

    __array_ufunc__ = None  # so that a NumPy scalar leaves the operation to us
    requires_grad = False

    def __init__(self, recording: Recording, name: str) -> None:
        self._recording = recording
        self._name = name

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return _symbols([args, list(kwargs.values())])[0]._recording.add(_name_of(function), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _GIVES_TENSORS:
            return self._recording.add(f"attribute.{name}", [self], {})
        if name in _ASKS_DEVICE:
            return name == f"is_{self.device.type}"
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")

        def method(*args: Any, **kwargs: Any) -> Symbol:
            if not (name.endswith("_") and hasattr(Tensor, name[:-1])):
                return self._recording.add(f"Tensor.{name}", [self, *args], kwargs)
            return self._store(self._recording.add(f"Tensor.{name[:-1]}", [self, *args], kwargs))

        return method

    def _store(self, result: Symbol) -> Symbol:
        """In place: the dtype stays, and every name for this tensor sees the change."""
        self._name = self._recording.add("stored", [result, self], {})._name
        return self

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


def _in_place(name: str) -> Callable[..., Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        return self._store(self._recording.add(f"operator.{name}", [self, other], {}))

    return method


def _method(name: str) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self._recording.add(f"Tensor.{name}", [self, *others], {})

    return method


for _name in _BINARY:
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(Symbol, f"__r{_name}__", _operator(f"__{_name}__", reflected=True))
    setattr(Symbol, f"__i{_name}__", _in_place(f"__{_name}__"))
for _name in (*[f"__{name}__" for name in _OTHER], "__setitem__", *_READS_VALUES):
    setattr(Symbol, _name, _method(_name))


class _Indexing(TorchFunctionMode):
    """Shows us `ids[b, q]`, in which torch.compile would look for no symbol, before any other mode sees it."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _symbols([args, list(kwargs.values())]):
            return Symbol.__torch_function__(function, types, args, kwargs)
        if not torch.compiler.is_compiling():
            self._recording.refuse_draw(function.__name__)
        return function(*args, **kwargs)


class _Deferring(TorchFunctionMode):
    """Records what is done to captured tensors alone too, as in `ids.long()[q]`, so that it is done afresh."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        inputs = [x for x in program.leaves([args, list(kwargs.values())]) if isinstance(x, (Tensor, Symbol))]
        if all(isinstance(x, Tensor) and recording.is_constant(x) for x in inputs):
            recording.refuse_draw(function.__name__)
            result = function(*args, **kwargs)
            recording.constants += [x for x in program.leaves(result) if isinstance(x, Tensor)]
            return result
        name = program.name_of(function)
        prefix, last = name.split(".")[0], name.split(".")[-1]
        asks_layout = last in _READS_LAYOUT or (prefix == "attribute" and last not in _GIVES_TENSORS)
        if (asks_layout or last in _PRINTS) and isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        return recording.add(name, args, kwargs)


def mask_mod(fn: Callable[..., Any]) -> tuple[str, tuple[Operand, ...]]:
    """(source, captured tensors). The tensors are kept, and read at each forward."""
    check_function("mask_mod", fn)
    recording = Recording("mask_mod", torch.device("cpu"))
    arguments = [Symbol(recording, name) for name in program.POSITIONS]
    if torch.compiler.is_compiling():  # the compiled graph itself redoes what is done to captured tensors
        return _finish(recording, _call(fn, arguments))
    # A model may be built on the meta device, where the function's own constants would have no values.
    is_meta = torch.get_default_device().type == "meta"
    with recording.device if is_meta else contextlib.nullcontext(), _Deferring(recording):
        result = fn(*arguments)
    check_result("mask_mod", *recording.describe(_checked(recording, result)))
    return _finish(recording, result)


def score_mod(fn: Callable[..., Any], device: torch.device) -> tuple[str, tuple[Operand, ...]]:
    """(source, captured tensors), good for one call."""
    check_function("score_mod", fn)
    recording = Recording("score_mod", device)
    return _finish(recording, _call(fn, [Symbol(recording, name) for name in ("score", *program.POSITIONS)]))


def check_function(kind: str, fn: Any) -> None:
    parameters = _PARAMETERS[kind]
    if not callable(fn):
        raise TypeError(f"the {kind} is a {type(fn).__name__}; pass a function of ({parameters}).")
    if torch.compiler.is_compiling() or not inspect.isfunction(fn):
        return
    signature = inspect.signature(fn, follow_wrapped=False)
    try:
        signature.bind(*parameters.split())
    except TypeError:
        raise TypeError(
            f"the {kind} takes ({', '.join(signature.parameters)}); pass a function of ({parameters})."
        ) from None


def _call(fn: Callable[..., Any], arguments: list[Symbol]) -> Any:
    with _Indexing(arguments[0]._recording):
        return fn(*arguments)


def check_result(kind: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> None:
    if any(size != 1 for size in shape) or dtype is None:
        raise ValueError(
            f"the {kind} returns shape {list(shape)}; return one value for the pair, reducing with `.any()`, "
            "`.all()` or `.sum()` if need be."
        )
    if kind == "mask_mod" and dtype != torch.bool:
        raise TypeError(f"the mask_mod returns {dtype}; return a bool, such as a comparison, True to attend.")


def _checked(recording: Recording, result: Any) -> Any:
    if not isinstance(result, (Symbol, Tensor, bool, int, float)):
        raise TypeError(f"the {recording.kind} returns a {type(result).__name__}; return a scalar tensor.")
    return result if isinstance(result, (Symbol, Tensor)) else recording.add("torch.tensor", [result], {})


def _finish(recording: Recording, result: Any) -> tuple[str, tuple[Operand, ...]]:
    text = recording.text(_checked(recording, result))
    name = f"a tensor that the {recording.kind} captures"
    operands = [Operand(tensor, name, ("any",) * tensor.dim(), _snapshot) for tensor in recording.captured]
    return f'["{recording.kind}", {text}]', tuple(operands)


def _snapshot(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dim() else tensor.reshape(1)).clone(memory_format=torch.contiguous_format)


def _symbols(values: Any) -> list[Symbol]:
    if isinstance(values, (list, tuple)):
        return [symbol for value in values for symbol in _symbols(value)]
    return [values] if isinstance(values, Symbol) else []


def _tagged(tag: str, text: str) -> str:
    return '{"' + tag + '": ' + text + "}"


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    return program.name_of(function)


@torch.compiler.assume_constant_result
def _encode_constant(value: Any) -> str:
    value = _PYTHON_DTYPES.get(value, value) if isinstance(value, type) else value
    if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "xla", "cuda"))):
        return _tagged("device", "0")
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return _tagged("torch", json.dumps(str(value).removeprefix("torch.")))
    if value is ...:
        return _tagged("ellipsis", "0")
    if value is None or isinstance(value, (str, numbers.Real, np.bool_)):
        return json.dumps(value.item() if isinstance(value, np.generic) else value)
    raise TypeError(
        f"a mask_mod or score_mod passes a {type(value).__name__} to a torch function; pass a tensor or a number."
    )


@torch.compiler.assume_constant_result
def _describe(text: str, layouts: tuple[program.Layout, ...]) -> tuple[Any, ...]:
    return _layout_of_result(text, layouts)


@functools.lru_cache(256)
def _layout_of_result(text: str, layouts: tuple[program.Layout, ...]) -> tuple[Any, ...]:
    return program.parse(text).layout_of_result(layouts)


def _teach_dynamo_inversion() -> None:
    """torch 2.9's compiler knows `-x` for a Python object but not `~x`. Any other operand fares as before."""
    builtin: Any = torch._dynamo.variables.BuiltinVariable

    def call_invert(self: Any, tx: Any, operand: Any) -> Any:
        is_symbol = type(getattr(operand, "value", None)) is Symbol
        return operand.call_method(tx, "__invert__", [], {}) if is_symbol else None

    if torch.__version__ < "2.15" and not hasattr(builtin, "call_invert"):
        builtin.call_invert = call_invert


_teach_dynamo_inversion()
