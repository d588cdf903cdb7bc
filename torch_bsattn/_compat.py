"""Every use of a private part of torch outside the transports, each with its reason.

pyproject.toml bounds torch's version for the sake of this file. `tests/project/test_structure.py` keeps it complete.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from packaging.version import Version
from torch import Tensor
from torch._decomp import get_decompositions
from torch._dynamo import utils as dynamo_utils
from torch._dynamo import variables
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# These have no public names. The public table of decompositions is fixed, and cannot be asked for a few operators.
__all__ = ["OPERATOR_TYPES", "get_decompositions", "tree_leaves", "tree_map_only"]
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)

_TORCH = Version(torch.__version__).release[:2]
_VMAP_KEYS = ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode")


def is_exporting() -> bool:
    """On torch 2.9, the public function of this name is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def is_in_backward() -> bool:
    """Dropout must know a recomputation from a first forward, and only the engine can tell."""
    return torch._C._current_graph_task_id() != -1


def is_in_checkpoint() -> bool:
    """A reentrant one is a Function's forward, which turns forward AD off; the other kind hooks saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or not torch._C._is_fwd_grad_enabled()


def fake_mode() -> Any:
    """The mode under which torch_xla's `scan_layers` traces a layer, or None. Nothing else shows that it is tracing."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def is_unwatched(*tensors: Tensor) -> bool:
    """Whether no compiler, transform, mode or subclass would miss an operator if its function were called directly."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return False
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return not is_transformed and all(type(tensor) is Tensor for tensor in tensors)


autocast_off = torch._C._DisableAutocast  # `torch.autocast(enabled=False)` refuses device types that it does not know


def is_default_device_meta() -> bool:
    """`torch.get_default_device` raises after `set_default_device(None)`."""
    modes = _get_current_function_mode_stack()
    return any(isinstance(mode, DeviceContext) and mode.device.type == "meta" for mode in modes)


def autograd_nodes_made() -> int:
    """By this thread. It is the one trace that an autograd Function leaves when its arguments are no tensors."""
    return torch.autograd._get_sequence_nr()


def writes_to(tensor: Tensor) -> int:
    """How often it, or a view of it, was changed in place. Meta tensors have no values to compare."""
    return tensor._version


def ragged_axis(nested: Any) -> int:
    """Of a jagged tensor. Under torch.compile, nothing in its shape tells that axis from a dynamic one."""
    return nested._ragged_idx  # type: ignore[no-any-return]


def nested_like(nested: Any, values: Tensor) -> Tensor:
    """A jagged tensor of the same sequences. The extreme lengths, where known, spare later operations a read."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        nested.offsets(),
        nested.lengths(),
        ragged_axis(nested),
        nested._maybe_min_seqlen,
        nested._maybe_max_seqlen,
    )


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Inside, tensors have values, even under a tracer or vmap."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def vmap_on_and_autocast_off() -> Iterator[None]:
    """A dispatch mode, such as a FLOP counter's, runs our operator with vmap shut off."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(autocast_off())
        for name in _VMAP_KEYS:
            key = torch._C._parse_dispatch_key(f"FuncTorch{name}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))  # type: ignore[arg-type]
        yield


class MovableModule(torch.nn.Module):
    """`to`, `cuda` and their kin all go through `_apply`. The public way, a buffer, would be in the `state_dict`."""

    def _move_own_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move_own_tensors(fn)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]


# Calls a function. To push a function mode and pop it again would else count as a side effect inside a checkpoint.
with_side_effects = dynamo_utils._disable_side_effect_safety_checks_for_current_subtracer

DYNAMO_IS_KNOWN = _TORCH <= (2, 15)


def teach_dynamo(kind: type, methods: Mapping[Any, tuple[str, str]], on_function: str) -> None:
    """Makes torch.compile treat the objects of one class as Python would. Every other operand fares as before.

    In torch 2.9 to 2.15 it compares such an object with a changing number by identity or not at all, and runs an
    autograd Function's forward on it with no word to us. Before 2.15 it knows no `~` for it.

    `methods` has, for each operator, the method of an object on its left and of one on its right. `on_function` names
    the method to call when a Function is applied.
    """
    methods = {**methods, **({operator.invert: ("__invert__", "")} if _TORCH < (2, 15) else {})}
    builtin: Any = variables.BuiltinVariable
    function: Any = variables.AutogradFunctionVariable
    make_handler, call_apply = builtin._make_handler, function.call_apply
    numbers = (variables.ConstantVariable, variables.SymNodeVariable, variables.NumpyNdarrayVariable)

    def is_ours(variable: Any) -> bool:
        return type(variable) is variables.UserDefinedObjectVariable and type(variable.value) is kind

    def ours_first(op: Any, types: list[type], has_kwargs: bool) -> Any:
        usual = make_handler(op, types, has_kwargs)
        if variables.UserDefinedObjectVariable not in types or has_kwargs or op not in methods:
            return usual

        def handler(tx: Any, args: Any, kwargs: Any) -> Any:
            if is_ours(args[0]):
                return args[0].call_method(tx, methods[op][0], args[1:], {})
            if is_ours(args[-1]) and isinstance(args[0], numbers):
                return args[1].call_method(tx, methods[op][1], args[:1], {})
            return usual(tx, args, kwargs)

        return handler

    def noted(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        for ours in filter(is_ours, [*args, *kwargs.values()]):
            ours.call_method(tx, on_function, [], {})
        return call_apply(self, tx, args, kwargs)

    builtin._make_handler, function.call_apply = staticmethod(ours_first), noted
    builtin.call_function_handler_cache.clear()
