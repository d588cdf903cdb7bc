"""Calls a mask_mod or score_mod on symbols, and writes down what it does.

This is plain Python over strings and lists, so that torch.compile can trace it, a worker process can run it
without JAX, and a score_mod can be recorded afresh at every call. `make_fx` can do none of the three.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.overrides import TorchFunctionMode

from torch_bsattn import _checks, _compat
from torch_bsattn._mask import syntax
from torch_bsattn._mask.flex import script
from torch_bsattn._mask.flex.symbol import BINARY, GIVES_TENSORS, READS_VALUES, Symbol, is_known_to_dynamo, symbols_in
from torch_bsattn._mask.operands import Operand

_PARAMETERS = {"mask_mod": "b, h, q_idx, kv_idx", "score_mod": "score, b, h, q_idx, kv_idx"}
_READS_FORM = ("shape", "dtype", "ndim", "size", "dim", "numel", "is_floating_point", "__len__")
_PRINTS = ("__repr__", "__format__")
_WRITES = ("__setitem__", *[f"__i{name}__" for name in BINARY])
_DRAWS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson")
_REACH = script.SIZE_OF_ZERO // 2  # of an int that may change under torch.compile
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Recording:
    def __init__(self, kind: str, device: torch.device, needs_gradient: bool = False) -> None:
        self.kind = kind
        self.device = device
        self.steps: list[str] = []
        self.captured: list[Tensor] = []
        self.constants: list[Tensor] = []  # made by the function itself, from no captured tensor
        self.applies_function = False  # a custom autograd one, to a value that carries a gradient
        self._has_gradients = torch.is_grad_enabled()
        self._carry_gradient = {"score"} if needs_gradient and torch.is_grad_enabled() else set()
        self._nodes_at_check: int | None = None

    def add(self, function: str, args: Any, kwargs: Any) -> Symbol:
        name = function.split(".")[-1]
        if name in READS_VALUES:
            self.refuse_value()
        _check_draw(name)
        writes = _writes(name, kwargs)
        if writes and (name == "__setitem__" or "out" in kwargs or not isinstance(args[0], Symbol)):
            self.refuse_write(name)
        if function == "torch.tensor" and isinstance(args[0], (Symbol, Tensor)):
            return self.add("torch.as_tensor", args, kwargs).detach().clone()
        given = self.encode(list(args)), ", ".join([f'"{key}": {self.encode(x)}' for key, x in kwargs.items()])
        result = Symbol(self, f"v{len(self.steps)}")
        if self._carries_gradient([args, list(kwargs.values())]):
            function = function if torch.is_grad_enabled() else script.NO_GRAD + function
            # A write may reach any earlier value, through a view.
            earlier = [*script.POSITIONS, *[f"v{number}" for number in range(len(self.steps))]] if writes else []
            self._carry_gradient.update([result._name, *earlier])
        self.steps.append(f'["{function}", {given[0]}, ' + "{" + given[1] + "}]")
        self.note_type_check(None)
        return args[0] if writes else result

    def _carries_gradient(self, value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return any([self._carries_gradient(item) for item in value])  # noqa: C419 - dynamo
        if isinstance(value, Symbol):
            return value._name in self._carry_gradient
        if self.kind != "score_mod" or not self._has_gradients or not isinstance(value, Tensor):
            return False
        return value.requires_grad

    def note_type_check(self, symbol: Symbol | None) -> None:
        """A Function checks its arguments' types, and then makes an autograd node. None is any other call."""
        if torch.compiler.is_dynamo_compiling():
            return
        nodes = _compat.autograd_nodes_made()
        if self._nodes_at_check is not None and self._nodes_at_check != nodes:
            self.applies_function = True
        if symbol is None or self.is_differentiated(symbol):
            self._nodes_at_check = None if symbol is None else nodes

    def is_differentiated(self, symbol: Symbol) -> bool:
        return symbol._name in self._carry_gradient and torch.is_grad_enabled()

    def refuse_write(self, what: str) -> NoReturn:
        raise TypeError(
            f"the {self.kind} changes a tensor in place ({what}); make a new one instead, as in "
            "`x = x.clamp(...)` or `x = torch.where(...)`."
        )

    def refuse_value(self) -> NoReturn:
        raise TypeError(
            f"the {self.kind} uses a tensor in Python control flow or as a Python number, but it runs once for all "
            "positions. Write `a & b`, `a | b` and `~a` for `and`, `or` and `not`; `(a < b) & (b < c)` for "
            "`a < b < c`; `torch.where(c, x, y)` for `if`; `torch.minimum` and `torch.maximum` for `min` and `max`; "
            "index a tensor rather than a list; and leave out `.item()`."
        )

    def encode(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return _tagged("ref", f'"{value._name}"')
        if isinstance(value, Tensor):
            return self._encode_tensor(value)
        if torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):  # as it makes a NumPy scalar
            return self._encode_tensor(torch.as_tensor(value))
        if isinstance(value, (list, tuple)):
            items = "[" + ", ".join([self.encode(item) for item in value]) + "]"
            return items if isinstance(value, list) else _tagged("tuple", items)
        if isinstance(value, slice):
            ends = [None if end is None else operator.index(end) for end in (value.start, value.stop, value.step)]
            return _tagged("slice", self.encode(ends))
        if isinstance(value, (bool, torch.SymBool)):
            return "true" if value else "false"
        if isinstance(value, (int, torch.SymInt)):
            if torch.compiler.is_compiling() and not has_static_value(value) and -_REACH < value < _REACH:
                self.captured.append(torch.empty(value + script.SIZE_OF_ZERO, 0, dtype=torch.uint8, device=self.device))
                return _tagged("size", f'"t{len(self.captured) - 1}"')
            return f"{operator.index(value)}"
        if isinstance(value, (float, torch.SymFloat)) and torch.compiler.is_compiling():
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        return _encode_constant(value)

    def _encode_tensor(self, tensor: Tensor) -> str:
        if self.is_constant(tensor) and tensor.device.type == "cpu" and 0 < tensor.numel() <= script.SHORT:
            return self.encode(self.add("torch.tensor", [tensor.tolist()], {"dtype": tensor.dtype}))
        for number, known in enumerate(self.captured):
            if known is tensor:
                return _tagged("ref", f'"t{number}"')
        self.captured.append(_checks.dense_tensor(f"a tensor that the {self.kind} captures", tensor))
        return _tagged("ref", f'"t{len(self.captured) - 1}"')

    def is_constant(self, tensor: Tensor) -> bool:
        return any([tensor is constant for constant in self.constants])  # noqa: C419 - dynamo

    def text(self, result: Any) -> str:
        encoded = self.encode(result)
        ranks = self.encode([tensor.dim() for tensor in self.captured])
        return '{"ranks": ' + ranks + ', "steps": [' + ", ".join(self.steps) + '], "result": ' + encoded + "}"

    def describe(self, value: Any) -> tuple[Any, ...]:
        """(shape, dtype) of a tensor; ((length,), None) of several."""
        form = _describe(self.text(value), self._forms())
        self.note_type_check(None)
        return form

    def _forms(self) -> tuple[script.Form, ...]:
        return tuple([(tuple([operator.index(size) for size in x.shape]), x.dtype) for x in self.captured])


class _Indexing(TorchFunctionMode):
    """Shows us `ids[b, q]`, in which torch.compile would look for no symbol, before any other mode sees it."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if symbols_in([args, list(kwargs.values())]):
            return Symbol.__torch_function__(function, types, args, kwargs)
        recording, name = self._recording, _short_name(function)
        if not torch.compiler.is_compiling():
            _check_draw(name)
        if args and _writes(name, kwargs) and any([args[0] is x for x in recording.captured]):  # noqa: C419
            recording.refuse_write(name)
        recording.note_type_check(None)
        return function(*args, **kwargs)


class _Deferring(TorchFunctionMode):
    """Records what is done to captured tensors alone too, as in `ids.long()[q]`, so that it is done afresh."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        inputs = [x for x in _compat.tree_leaves([args, list(kwargs.values())]) if isinstance(x, (Tensor, Symbol))]
        if all(isinstance(x, Tensor) and recording.is_constant(x) for x in inputs):
            _check_draw(function.__name__)
            result = function(*args, **kwargs)
            recording.constants += [x for x in _compat.tree_leaves(result) if isinstance(x, Tensor)]
            return result
        name = script.name_of(function)
        prefix, last = name.split(".")[0], name.split(".")[-1]
        asks_form = last in _READS_FORM or (prefix == "attribute" and last not in GIVES_TENSORS)
        if (asks_form or last in _PRINTS) and isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        return recording.add(name, args, kwargs)


def mask_mod(fn: Callable[..., Any]) -> tuple[str, tuple[Operand, ...]]:
    """(source, captured tensors). The tensors are kept, and read at each forward."""
    check_function("mask_mod", fn)
    recording = Recording("mask_mod", torch.device("cpu"))
    if torch.compiler.is_compiling():  # the compiled graph itself redoes what is done to captured tensors
        return _compat.with_side_effects(_record, fn, recording, script.POSITIONS)
    # A model may be built on the meta device, where the function's own constants would have no values.
    with recording.device if _compat.is_default_device_meta() else contextlib.nullcontext(), _Deferring(recording):
        result = fn(*[Symbol(recording, name) for name in script.POSITIONS])
    check_result("mask_mod", *recording.describe(_checked(recording, result)))
    return _finish(recording, result)


def score_mod(fn: Callable[..., Any], device: torch.device, needs_gradient: bool) -> tuple[str, tuple[Operand, ...]]:
    """(source, captured tensors), good for one call, so that nothing it captures goes stale."""
    check_function("score_mod", fn)
    recording = Recording("score_mod", device, needs_gradient)
    source, operands = _compat.with_side_effects(_record, fn, recording, ("score", *script.POSITIONS))
    if recording.applies_function:
        raise TypeError(
            "the score_mod applies a torch.autograd.Function to the score or to a learned value, and the kernels "
            "cannot run its backward; write it with torch's operations, as in `s + (s.clamp(-1, 1) - s).detach()` for "
            "a gradient that passes straight through, or apply it to a captured tensor before the call."
        )
    return source, operands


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


def _record(fn: Callable[..., Any], recording: Recording, names: tuple[str, ...]) -> tuple[str, tuple[Operand, ...]]:
    if torch.compiler.is_dynamo_compiling() and not is_known_to_dynamo():
        raise RuntimeError(
            f"this torch is too new to trace a {recording.kind} faithfully under torch.compile; upgrade torch-bsattn, "
            "or make the call outside the compiled function."
        )
    with _Indexing(recording):
        result = fn(*[Symbol(recording, name) for name in names])
    recording.note_type_check(None)
    return _finish(recording, result)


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
    operands = [Operand(tensor, name, ("any",) * tensor.dim(), "captured") for tensor in recording.captured]
    return syntax.function(recording.kind, text), tuple(operands)


def _check_draw(name: str) -> None:
    if name in _DRAWS or name.removesuffix("_like") in _DRAWS:
        script.refuse_draw(name)


def _writes(name: str, kwargs: Any) -> bool:
    in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


@torch.compiler.assume_constant_result
def _short_name(function: Any) -> str:
    return str(function.__name__)


def _tagged(tag: str, text: str) -> str:
    return '{"' + tag + '": ' + text + "}"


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
def _describe(text: str, forms: tuple[script.Form, ...]) -> tuple[Any, ...]:
    return script.form_of_result(text, forms, torch.get_default_dtype())
