"""Meta tensors, which reach a transport only while a `Log` runs: the call is written down, and nothing is computed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

from jax_kernels.target import Target
from torch_bsattn._transports import dlpack, isolation, tape
from torch_bsattn._transports.signature import JAX_DTYPES, JaxFunction, abstract_arrays, bind, signature_of

_AUTOCAST = ("cpu", "cuda", "xla")
_TORCH_DTYPES = {jax.numpy.dtype(theirs): ours for ours, theirs in JAX_DTYPES.items()}


class Handover(NamedTuple):
    """One call of a JAX function, from one of the library's operators."""

    fn: JaxFunction
    static: Hashable
    traced: Any  # its closed jaxpr
    tensors: list[Tensor]
    names: list[Hashable]  # of the tensors, and then of the results; equal where they hold the same
    moment: int  # the length of the tape


class TorchStep(NamedTuple):
    """One of ATen's operators that the library runs around its JAX functions."""

    func: Any
    inputs: list[Tensor]
    results: list[Tensor]
    has_backward: bool


class Log(tape.Tape):
    """While it runs, every tensor is taken to be on its target."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.handovers: list[Handover] = []
        self.steps: list[TorchStep] = []
        self.traces: dict[Hashable, Any] = {}
        self._awaiting: dict[Any, Tensor] = {}  # each backward that has not run, with its forward's output
        self._has_seen_gradients = False

    def on_step(self, func: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
        if not func.is_view and _is_called_by_library():
            has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            self.steps.append(TorchStep(func, inputs, results, has_backward))

    def on_call(self, results: Any) -> None:
        wrapped = tape.tensors_in(results)[0]
        output = tape.unwrapped(wrapped)
        node = output.grad_fn

        def has_run(_: Any) -> None:
            self._awaiting.pop(node, None)

        if node is not None:
            self._awaiting[node], self._has_seen_gradients = output, True
            for own in {node, wrapped.grad_fn} - {None}:  # `func.grad` has a node of its own
                own.register_prehook(has_run)  # type: ignore[union-attr]

    def run_backwards(self, returned: object) -> None:
        """Of the library's calls alone. Only if autograd saw none, as under a reentrant checkpoint, of all the code."""
        outputs = [x for x in tape.tensors_in(returned) if x.grad_fn is not None]
        if outputs and not self._has_seen_gradients:
            torch.autograd.backward(outputs, [x.new_empty(x.shape) for x in outputs])
        for node in reversed(list(self._awaiting)):
            if (output := self._awaiting.get(node)) is not None:
                # By edges, and not by tensors, which would switch the twinning off for a checkpoint's recomputation.
                inputs = [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]
                torch.autograd.grad(
                    [GradientEdge(node, 0)], inputs, [output.new_empty(output.shape)], allow_unused=True
                )


def _is_called_by_library() -> bool:
    """Rather than by the function that is being logged."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not tape.Tape.run.__code__:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch_bsattn.") and module not in (__name__, tape.__name__):
            return True
        frame = frame.f_back
    return False


def _running() -> Log | None:
    return next((mode for mode in _get_current_dispatch_mode_stack()[::-1] if isinstance(mode, Log)), None)


def _log() -> Log:
    if (log := _running()) is None:
        raise ValueError("tensors on meta are not supported, since they have no values; move them to a real device.")
    return log


def target(tensor: Tensor) -> Target:
    return _log().target


def apply(function: Any, *args: Any) -> Any:
    """An autograd Function's arguments pass no function mode, so they get their twins here.

    Meta has no autocast of its own, so the call follows that of any other device.
    """
    if (log := _running()) is None:
        return function.apply(*args)
    given = tape.tensors_in(args)[0].dtype
    lower = next((torch.get_autocast_dtype(kind) for kind in _AUTOCAST if torch.is_autocast_enabled(kind)), given)

    def cast(tensor: Tensor, old: torch.dtype, new: torch.dtype) -> Tensor:
        return tensor.to(new) if tensor.dtype == old and tensor.dim() > 1 else tensor

    results = function.apply(*tree_map_only(Tensor, lambda x: cast(log.twin(x), given, lower), args))
    log.on_call(results)
    return tree_map_only(Tensor, lambda x: cast(x, lower, given), results)


def call(fn: JaxFunction, static: Hashable, target: Target, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    log = _log()
    tensors = [log.twin(x) for x in tensors]
    with tape.untaped():
        key = fn, static, signature_of(tensors)
        if key not in log.traces:
            with isolation.tracing(target):
                log.traces[key] = jax.make_jaxpr(bind(fn, static, target))(*abstract_arrays(key[2]))
        traced = log.traces[key]
        results = [torch.empty(x.shape, dtype=_TORCH_DTYPES[x.dtype], device="meta") for x in traced.out_avals]
        moment, names = len(log.entries), [*map(log.identity, tensors)]
        log.record(functools.partial(_on_cpu, fn, static), (tensors, {}), results)
        if log.operators:  # and not, say, a mask that is asked for its density
            names += map(log.identity, results)
            log.handovers.append(Handover(fn, static, traced, [x.detach() for x in tensors], names, moment))
    return tuple(results)


def _on_cpu(fn: JaxFunction, static: Hashable, *tensors: Tensor) -> tuple[Tensor, ...]:
    return dlpack.call(fn, static, dlpack.target(tensors[0]), tensors)
