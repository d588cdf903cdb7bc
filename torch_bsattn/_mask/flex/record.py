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
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.overrides import _get_current_function_mode_stack as _function_modes
from torch.utils._device import DeviceContext

from torch_bsattn import _checks
from torch_bsattn._mask.flex import dynamo, program, rules
from torch_bsattn._mask.flex.symbol import BINARY, GIVES_TENSORS, READS_VALUES, Symbol, symbols_in
from torch_bsattn._mask.operands import Operand

_PARAMETERS = {"mask_mod": "b, h, q_idx, kv_idx", "score_mod": "score, b, h, q_idx, kv_idx"}
_READS_LAYOUT = ("shape", "dtype", "ndim", "size", "dim", "numel", "is_floating_point", "__len__")
_PRINTS = ("__repr__", "__format__")
_WRITES = ("__setitem__", *[f"__i{name}__" for name in BINARY])
_DRAWS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson")
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Recording:
    def __init__(self, kind: str, device: torch.device) -> None:
        self.kind = kind
        self.device = device
        self.steps: list[str] = []
        self.captured: list[Tensor] = []
        self.constants: list[Tensor] = []  # made by the function itself, from no captured tensor
        self.applies_function = False  # a custom autograd one, to the score
        self._names: dict[str, str] = {}  # of the steps, by their text
        self._carry_gradient = {"score"} if kind == "score_mod" and torch.is_grad_enabled() else set()
        self._nodes_at_check: int | None = None

    def add(self, function: str, args: Any, kwargs: Any) -> Symbol:
        name = function.split(".")[-1]
        if name in READS_VALUES:
            self.refuse_value()
        self.refuse_draw(name)
        if kwargs.get("inplace") and isinstance(args[0], Symbol):
            return self.store(args[0], self.add(function, args, {**kwargs, "inplace": False}))
        if _writes(name, kwargs):
            self.refuse_write(name)
        first = args[0] if args and isinstance(args[0], (Symbol, Tensor)) else None
        if function == "torch.tensor" and first is not None:
            return self.add("torch.as_tensor", args, kwargs).detach().clone()

        relatives: list[Any] = []
        if first is not None and _may_alias(name, len(symbols_in(args[1:])) > 0):
            relatives = first._relatives if isinstance(first, Symbol) else [first]
        result = self._step(function, args, kwargs, relatives)
        if any([x._name in self._carry_gradient for x in symbols_in([args, list(kwargs.values())])]):  # noqa: C419
            if not torch.is_grad_enabled():
                result._name = self._step("no_grad", [result], {}, [])._name
            if name not in ("detach", "data"):
                self._carry_gradient.add(result._name)
        self.note_type_check(None)
        return result

    def _step(self, function: str, args: Any, kwargs: Any, relatives: list[Any]) -> Symbol:
        """A repeated call is written once, unless `store` may have to tell its two results apart."""
        named = ", ".join([f'"{key}": {self.encode(value)}' for key, value in kwargs.items()])
        step = f'["{function}", {self.encode(list(args))}, ' + "{" + named + "}]"
        if step not in self._names or self._names[step] in [x._name for x in symbols_in(relatives)]:
            self._names[step] = f"v{len(self.steps)}"
            self.steps.append(step)
        symbol = Symbol(self, self._names[step])
        relatives.append(symbol)
        symbol._relatives = relatives
        return symbol

    def store(self, target: Symbol, result: Symbol) -> Symbol:
        """In place: the dtype stays, and every name for this tensor sees the change, as `x.long()` may be."""
        others: list[Any] = [x for x in target._relatives if x is not target and x is not result]
        others = [x for x in others if not isinstance(x, Symbol) or x._name]
        overlaps = _overlaps(self.text([target, *others]), self._layouts()) if others else ()
        target._name = self.add("stored", [result, target], {})._name
        for other, overlap in zip(others, overlaps):  # noqa: B905 - dynamo
            if overlap != "none":
                if not isinstance(other, Symbol):
                    self.refuse_write("a captured one")
                other._name = target._name if overlap == "same" else ""
        return target

    def note_type_check(self, symbol: Symbol | None) -> None:
        """A Function checks its arguments' types, and then makes an autograd node. None is any other call."""
        if torch.compiler.is_dynamo_compiling():
            return
        nodes = torch.autograd._get_sequence_nr()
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

    def refuse_draw(self, name: str) -> None:
        if name in _DRAWS or name.removesuffix("_like") in _DRAWS:
            raise TypeError(
                f"the {self.kind} draws random numbers ({name}), but the forward and the backward must agree on "
                "each pair; draw a tensor outside the function, and index it inside."
            )

    def encode(self, value: Any) -> str:
        if isinstance(value, Symbol):
            if not value._name:
                self.refuse_write("and then reads a view of it, or what it is a view of")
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
        layout = _describe(self.text(value), self._layouts())
        self.note_type_check(None)
        return layout

    def _layouts(self) -> tuple[program.Layout, ...]:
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
            recording.refuse_draw(name)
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
        inputs = [x for x in program.leaves([args, list(kwargs.values())]) if isinstance(x, (Tensor, Symbol))]
        if all(isinstance(x, Tensor) and recording.is_constant(x) for x in inputs):
            recording.refuse_draw(function.__name__)
            result = function(*args, **kwargs)
            recording.constants += [x for x in program.leaves(result) if isinstance(x, Tensor)]
            return result
        name = program.name_of(function)
        prefix, last = name.split(".")[0], name.split(".")[-1]
        asks_layout = last in _READS_LAYOUT or (prefix == "attribute" and last not in GIVES_TENSORS)
        if (asks_layout or last in _PRINTS) and isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        return recording.add(name, args, kwargs)


def mask_mod(fn: Callable[..., Any]) -> tuple[str, tuple[Operand, ...]]:
    """(source, captured tensors). The tensors are kept, and read at each forward."""
    check_function("mask_mod", fn)
    recording = Recording("mask_mod", torch.device("cpu"))
    if torch.compiler.is_compiling():  # the compiled graph itself redoes what is done to captured tensors
        return dynamo.with_side_effects(_record, fn, recording, program.POSITIONS)
    # A model may be built on the meta device, where the function's own constants would have no values.
    is_meta = any(isinstance(mode, DeviceContext) and mode.device.type == "meta" for mode in _function_modes())
    with recording.device if is_meta else contextlib.nullcontext(), _Deferring(recording):
        result = fn(*[Symbol(recording, name) for name in program.POSITIONS])
    check_result("mask_mod", *recording.describe(_checked(recording, result)))
    return _finish(recording, result)


def score_mod(fn: Callable[..., Any], device: torch.device, needs_gradient: bool) -> tuple[str, tuple[Operand, ...]]:
    """(source, captured tensors), good for one call."""
    check_function("score_mod", fn)
    recording = Recording("score_mod", device)
    recorded = dynamo.with_side_effects(_record, fn, recording, ("score", *program.POSITIONS))
    if recording.applies_function and needs_gradient:
        raise TypeError(
            "the score_mod applies a torch.autograd.Function to the score, and the kernels cannot run its backward; "
            "write it with torch's operations, as in `s + (s.clamp(-1, 1) - s).detach()` for a gradient that "
            "passes straight through."
        )
    return recorded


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
    operands = [Operand(tensor, name, ("any",) * tensor.dim(), _snapshot) for tensor in recording.captured]
    return f'["{recording.kind}", {text}]', tuple(operands)


def _snapshot(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dim() else tensor.reshape(1)).clone(memory_format=torch.contiguous_format)


def _writes(name: str, kwargs: Any) -> bool:
    in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


@torch.compiler.assume_constant_result
def _may_alias(name: str, takes_symbols: bool) -> bool:
    """False where a call is known to give a new tensor."""
    op = rules.operation(name)
    return not (op in rules.ELEMENTWISE or op == "stored" or (op == "index" and takes_symbols))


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
def _describe(text: str, layouts: tuple[program.Layout, ...]) -> tuple[Any, ...]:
    return _ask(program.Program.layout_of_result, text, layouts, torch.get_default_dtype())


@torch.compiler.assume_constant_result
def _overlaps(text: str, layouts: tuple[program.Layout, ...]) -> tuple[Any, ...]:
    return _ask(program.Program.overlaps, text, layouts, torch.get_default_dtype())


@functools.lru_cache(256)
def _ask(question: Any, text: str, layouts: tuple[program.Layout, ...], default: torch.dtype) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():  # the recording's own mode would write these calls down too
        return question(program.parse(text), layouts)
