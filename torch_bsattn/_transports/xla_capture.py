"""Trace a step into torch_xla's lazy graph and take the graph out, with nothing run and nothing changed.

Every xla tensor that Python can reach gets a stand-in for its value, so the step never touches the real
one. A stand-in is the value passed through a marked identity function. In the captured module each
mark becomes an argument, which cuts off whatever was pending before the step.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch_xla
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax._src.lib.mlir import ir
from torch.overrides import TorchFunctionMode
from torch_xla.core import xla_builder, xla_model

from torch_bsattn._transports.heap import live_objects, tensors_among

_XLAC = torch_xla._XLAC
_MARK = "bsattn_input_"
_MAX_RANDOM_OPS = 100_000  # since the last sync
_UNEXPECTED_EXECUTION = "Unexpected execution"  # torch_xla's words for a refused run


@dataclass(frozen=True)
class Captured:
    stablehlo: bytes
    hlo: str
    host_reads: int


@dataclass
class _Input:
    tensor: torch.Tensor
    value: torch.Tensor  # what the tensor held before the step
    version: int | None
    sharding: str
    untouched: str = ""  # the description of its stand-in


def capture(step: Callable[[], object], known: Sequence[torch.Tensor]) -> Captured | None:
    """All that `step` and a sync after it would run, or None if that is nothing. `known`: `xla_tensors()`."""
    with _random_state_kept(), _stand_ins(known) as inputs, _execution_refused(inputs):
        with _HostReads() as reads:
            returned = step()  # alive until the graph is taken, as it would be at a sync
        outputs = _pending(inputs, reads.tensors)
        del returned
        if not outputs:
            return None
        # torch_xla donates the buffer of a tensor that is updated in place.
        updated = {_alias_id(_describe(output)) for output in outputs}
        donated = [_alias_id(given.untouched) in updated for given in inputs]
        proto = _XLAC._get_xla_tensors_hlo_proto(outputs)
    stablehlo = _marks_to_arguments(proto, [given.sharding for given in inputs], donated)
    hlo = _jax.mlir.mlir_module_to_xla_computation(stablehlo, use_tuple_args=False, return_tuple=True)
    return Captured(stablehlo, hlo.get_hlo_module().to_string(), len(reads.tensors))


def xla_tensors() -> list[torch.Tensor]:
    """Every xla tensor that Python can reach."""
    # A custom op is handed the tensor inside functionalization's wrapper, which is not the user's.
    wrapped = torch._is_functional_tensor(torch.empty(0, device="xla"))
    return [t for t in tensors_among(live_objects(torch.Tensor), "xla") if torch._is_functional_tensor(t) == wrapped]


def _describe(tensor: torch.Tensor) -> str:
    """Changes when the tensor is written to, by torch or by one of torch_xla's own functions."""
    return _XLAC._get_xla_tensor_debug_info(tensor)


def _alias_id(description: str) -> str:
    return description.partition("AliasID: ")[2].partition("\n")[0]


def _pending(inputs: Sequence[_Input], also: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
    """The tensors that a sync would compute now."""
    untouched = {given.untouched for given in inputs} | {_describe(given.value) for given in inputs}
    described = {_describe(tensor): tensor for tensor in [*xla_tensors(), *also]}
    tensors = [tensor for description, tensor in described.items() if description not in untouched]
    needed = _XLAC._check_tensor_need_materialization(tensors)
    pending = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
    return sorted(pending, key=_XLAC._xla_get_tensor_id)


def _assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Swaps the storage. A copy would write through to views, and leave the step's graph in their base."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = value


@contextlib.contextmanager
def _stand_ins(tensors: Sequence[torch.Tensor]) -> Iterator[list[_Input]]:
    inputs: list[_Input] = []
    try:
        for tensor in tensors:
            version = None if tensor.is_inference() else tensor._version
            inputs.append(_Input(tensor, tensor.data, version, _XLAC._get_xla_sharding_spec(tensor)))
        for index, given in enumerate(inputs):
            with torch.inference_mode(given.tensor.is_inference()):
                _assign(given.tensor, _marked(given.value, index, sharded=bool(given.sharding)))
            given.untouched = _describe(given.tensor)
        yield inputs
    finally:
        for given in inputs:
            _assign(given.tensor, given.value)
            if given.version is not None:
                torch._C._autograd._unsafe_set_version_counter((given.tensor,), (given.version,))


def _marked(value: torch.Tensor, index: int, *, sharded: bool) -> torch.Tensor:
    identity = xla_builder.create_computation(f"{_MARK}{index}", lambda x: x, xla_builder.tensor_shape([value]))
    (stand_in,) = _XLAC._xla_user_computation("xla::bsattn_input", [value], identity)
    if sharded:
        _XLAC._xla_mark_sharding(stand_in, _XLAC._get_xla_op_sharding(value))
    return stand_in


@contextlib.contextmanager
def _execution_refused(inputs: Sequence[_Input]) -> Iterator[None]:
    """Inside, a sync becomes a barrier in the graph, and anything else that would run a graph raises."""
    context = xla_model._get_device_context()
    token = _XLAC._get_all_reduce_token(str(context.device))
    allowed, eager = _XLAC._get_allow_execution(), _XLAC._get_use_eager_mode()

    def barrier(*args: Any, **kwargs: Any) -> None:
        if tensors := _pending(inputs):
            _XLAC._xla_optimization_barrier_(tensors)

    def ignore(*args: Any) -> None:
        pass

    with contextlib.ExitStack() as stack:
        stack.callback(_XLAC._set_all_reduce_token, str(context.device), token)
        stack.callback(_XLAC._set_allow_execution, allowed)
        stack.callback(_XLAC._set_use_eager_mode, eager)
        _XLAC._set_allow_execution(False)
        _XLAC._set_use_eager_mode(False)
        stack.enter_context(  # torch_xla.compile calls all three
            mock.patch.multiple(
                _XLAC, _xla_step_marker=barrier, _set_allow_execution=ignore, _set_use_eager_mode=ignore
            )
        )
        # Closures wait for values, which there will never be.
        stack.enter_context(mock.patch.object(xla_model, "_run_step_closures", return_value=context))
        stack.enter_context(mock.patch.dict(vars(context), step_closures=[], async_step_closures=[]))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # openxla would run what it compiles
        try:
            yield
        except RuntimeError as error:
            if _UNEXPECTED_EXECUTION not in str(error):
                raise
            raise ValueError(
                "the step needs a tensor's value to go on, as nonzero(), indexing by a mask and operations "
                "that fall back to the CPU do; on a TPU each stalls the step. The traceback above shows "
                "where. Use operations whose result has a fixed shape, such as torch.where."
            ) from error


def discard_traced_values(known: Sequence[torch.Tensor]) -> None:
    """Blanks the tensors that outlive the step and wait on a kernel; they would break the next sync."""
    keep = {id(tensor) for tensor in known}
    for tensor in xla_tensors():
        if id(tensor) in keep:
            continue
        try:
            if "bsattn::" in _XLAC._get_xla_tensors_text([tensor]):
                _blank(tensor, tensor.shape)
        except RuntimeError:  # a refused read has left it with no graph, no data and no shape
            _blank(tensor, ())


def _blank(tensor: torch.Tensor, shape: Sequence[int]) -> None:
    blank = torch.nan if tensor.is_floating_point() else 0
    value = torch.full((), blank, dtype=tensor.dtype, device=tensor.device).expand(shape)
    _assign(tensor, value)
    if tensor.grad_fn is not None:  # which holds saved tensors, out of our reach
        torch._C._swap_tensor_impl(tensor, value.detach())


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """torch_xla has two seeds: a running one, and the one from which the next sync derives a new one."""
    device = str(torch_xla.device())
    running = _XLAC._xla_get_rng_seed(device)
    base = int(_XLAC._get_base_seed_as_tensor(device).item()) % 2**64

    def restore() -> None:
        _XLAC._xla_set_rng_seed(base, device)
        for _ in range(_MAX_RANDOM_OPS):
            if _XLAC._xla_get_rng_seed(device) == running:
                return
            torch.rand((), device=device)
        _XLAC._xla_set_rng_seed(running, device)

    try:
        yield
    finally:
        restore()


class _HostReads(TorchFunctionMode):
    """Records each read of an xla tensor by the host, and answers it with ones, or False."""

    _BY_VALUE = re.compile(
        "item|tolist|numpy|cpu|equal|allclose|is_nonzero|__(array|bool|int|float|index|repr|format|contains)__"
    )

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._reads(getattr(func, "__name__", ""), args, kwargs):
            args = [self._answer(arg) if getattr(arg, "is_xla", False) else arg for arg in args]
        return func(*args, **kwargs)

    def _reads(self, name: str, args: Any, kwargs: Any) -> bool:
        if name == "to":
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device = torch._C._nn._parse_to(*args[1:], **options)[0]
            return device is not None and device.type == "cpu"
        if name in ("as_tensor", "asarray", "tensor"):
            return kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
        if name == "type_as":
            return bool([*args, *kwargs.values()][1].is_cpu)
        return args[0].is_cpu if name == "copy_" else bool(self._BY_VALUE.fullmatch(name))

    def _answer(self, tensor: torch.Tensor) -> torch.Tensor:
        self.tensors.append(tensor.detach().clone())
        value = torch.full((), tensor.dtype != torch.bool, dtype=tensor.dtype, device="cpu")
        return value.expand(tensor.shape).clone()


def _marks_to_arguments(proto: bytes, shardings: Sequence[str], donated: Sequence[bool]) -> bytes:
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(proto))
        main: Any = ir.SymbolTable(module.operation)["main"]
        block = main.regions[0].blocks[0]
        attributes = [ir.DictAttr.get({})] * len(block.arguments)
        if "arg_attrs" in main.attributes:
            attributes = list(main.attributes["arg_attrs"])

        for op in block.operations:
            callee = op.attributes["callee"].value if "callee" in op.attributes else ""
            if match := re.match(rf"{_MARK}(\d+)", callee):
                index = int(match[1])
                op.result.replace_all_uses_with(block.add_argument(op.result.type, ir.Location.unknown()))
                named: dict[str, Any] = {"mhlo.sharding": ir.StringAttr.get(shardings[index] or "{replicated}")}
                if donated[index]:
                    named["jax.buffer_donor"] = ir.BoolAttr.get(True)
                attributes.append(ir.DictAttr.get(named))

        def unused(value: ir.Value) -> bool:
            return next(iter(value.uses), None) is None

        *body, terminator = block.operations
        for op in reversed(body):
            if all(map(unused, op.results)):
                op.erase()
        for index in reversed(range(len(attributes))):
            if unused(block.arguments[index]):
                block.erase_argument(index)
                del attributes[index]

        types = [argument.type for argument in block.arguments], [value.type for value in terminator.operands]
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)
        return mlir.module_to_bytecode(module)
