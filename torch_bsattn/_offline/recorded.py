"""From the log of a run on shapes to what a TPU would do. A forward and its backward are one program, as in a step."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import jaxpr_as_fun

from jax_kernels import attention, matmul
from jax_kernels.model import demand, fusions, program, timing
from jax_kernels.model.fusions import Fusion
from jax_kernels.model.operations import Operation
from jax_kernels.model.program import Replayed
from torch_bsattn._transports import isolation, tape
from torch_bsattn._transports.meta import Handover, Log, TorchStep
from torch_bsattn._transports.signature import JAX_DTYPES

_aten = torch.ops.aten
_BY_ELEMENT = {  # which a TPU does not do at the speed of its memory
    **dict.fromkeys((_aten.index, _aten.index_select, _aten.gather, _aten.embedding), "gather"),
    **dict.fromkeys((_aten.sort, _aten.topk), "sort"),
    **dict.fromkeys((_aten.mm, _aten.bmm), "dot_general"),
}


@dataclass
class Recorded:
    replayed: Replayed = field(default_factory=Replayed)
    demands: list[demand.Demand] = field(default_factory=list)
    attended_pairs: float = 0  # of the forwards
    computed_pairs: float = 0

    def add(self, other: Recorded) -> None:
        self.replayed.kernels += other.replayed.kernels
        self.replayed.fusions += other.replayed.fusions
        self.demands += other.demands
        self.attended_pairs += other.attended_pairs
        self.computed_pairs += other.computed_pairs


class _Program:
    """Some calls, in which a tensor that several take is one argument, and one that they pass on is none."""

    def __init__(self, log: Log, calls: Sequence[Handover]) -> None:
        self._log, self._calls = log, calls
        numbers: dict[Hashable, int] = {}
        self._given: dict[int, tuple[Handover, int]] = {}
        for call in calls:
            for place, name in enumerate(call.names):
                if name not in numbers and place < len(call.tensors):
                    self._given[len(numbers)] = call, place
                numbers.setdefault(name, len(numbers))
        self._wiring = [tuple(numbers[name] for name in call.names) for call in calls]
        self.form = tuple(zip((id(call.traced) for call in calls), self._wiring, strict=True))
        self.read: dict[int, np.ndarray] = {}  # the values that its price depends on

    def value(self, number: int) -> np.ndarray:
        if number not in self.read:
            call, place = self._given[number]
            held = self._log.value(call.tensors[place], call.moment)
            self.read[number] = np.asarray(
                (held.float() if held.is_floating_point() else held).numpy(), JAX_DTYPES[held.dtype]
            )
        return self.read[number]

    def _run(self, *arguments: Any) -> list[Any]:
        held, results = dict(zip(self._given, arguments, strict=True)), []
        for call, wires in zip(self._calls, self._wiring, strict=True):
            own = jaxpr_as_fun(call.traced)(*(held[number] for number in wires[: len(call.tensors)]))
            held.update(zip(wires[len(call.tensors) :], own, strict=True))
            results += own
        return results

    def replay(self) -> Recorded:
        target, numbers = self._log.target, list(self._given)
        shapes = [_shapes(call.traced.in_avals)[place] for call, place in self._given.values()]
        with isolation.tracing(target):
            traced = jax.make_jaxpr(self._run)(*shapes)
        with isolation.running(), isolation.tracing():
            found = Recorded(program.replay(traced, lambda at: self.value(numbers[at]), target.chip))
            found.demands = list(self._demands())
        if self._calls[0].fn is attention.forward:
            found.attended_pairs = found.demands[0].pairs
            found.computed_pairs = self._computed_pairs(found)
        return found

    def _demands(self) -> Iterator[demand.Demand]:
        target, seen = self._log.target, None
        for call, wires in zip(self._calls, self._wiring, strict=True):
            static: Any = call.static
            arrays = _shapes(call.traced.in_avals)
            if call.fn in (matmul.multiply, matmul.sample):
                yield demand.of_matmul(call.fn, static, target, arrays, call.traced.out_avals[0])
            elif call.fn in (attention.forward, attention.backward):  # a backward has its forward's mask
                seen = seen or demand.attended(static, target, arrays, functools.partial(self._argument, wires))
                yield demand.of_attention(call.fn, static, target, arrays, seen)

    def _argument(self, wires: Sequence[int], place: int) -> np.ndarray:
        return self.value(wires[place])

    def _computed_pairs(self, found: Recorded) -> float:
        """From the products that ran. A kernel says how many a pair takes, since it may pad a head's width."""
        counts, kernels = timing.Counts(found.replayed, self._log.target.chip), found.replayed.kernels
        of_forward = (flops for x, flops in zip(kernels, counts.work.flops, strict=True) if x.name == kernels[0].name)
        in_kernels = sum(of_forward) / (kernels[0].flops_a_pair or found.demands[0].flops_a_pair) if kernels else 0
        return float(in_kernels + counts.fused_flops / sum(x.flops_a_pair for x in found.demands))


def _shapes(avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]


def _programs(log: Log) -> list[_Program]:
    groups: list[list[Handover]] = []
    by_result: dict[Hashable, list[Handover]] = {}
    for call in log.handovers:
        saved = [by_result[x] for x in call.names[: len(call.tensors)] if x in by_result]
        if call.fn is attention.backward and saved:
            saved[-1].append(call)  # its last such tensor is a statistic of its own forward
        else:
            groups.append([call])
            by_result |= dict.fromkeys(call.names[len(call.tensors) + 1 :], groups[-1])
    return [_Program(log, group) for group in groups]


def replayed(log: Log) -> Recorded:
    """A model's layers are replayed once, if their shapes and their masks' values are the same."""
    total = Recorded()
    done: dict[Hashable, list[tuple[_Program, Recorded]]] = collections.defaultdict(list)
    for new in _programs(log):
        alike = (
            found
            for old, found in done[new.form]
            if all(np.array_equal(new.value(number), array) for number, array in old.read.items())
        )
        if (found := next(alike, None)) is None:
            done[new.form].append((new, found := new.replay()))
        total.add(found)
    for call in log.handovers:  # in a backward, the transpose of an input stands for that of its gradient
        strided = (x for x in call.tensors if not x.is_contiguous())
        total.replayed.fusions += [(fusions.transposition(tuple(x.shape), x.element_size()), 1) for x in strided]
    steps = ((_fusion(step), 1 + step.has_backward) for step in log.steps)
    total.replayed.fusions += [(fusion, runs) for fusion, runs in steps if fusion.moved]
    return total


def _bytes(tensor: torch.Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _fusion(step: TorchStep) -> Fusion:
    """Of one of ATen's operators. One that goes element by element is taken to fuse with what makes its operands."""
    kind, inputs, results = step.func.overloadpacket, step.inputs, step.results
    if not inputs or not results or kind in tape.BY_SHAPE_ALONE:
        return Fusion("", 0)
    shape = tuple(results[0].shape)
    if kind is _aten.clone and results[0].dim() > 2 and inputs[0].stride(-1) == 1 and not inputs[0].is_contiguous():
        return fusions.transposition(shape, results[0].element_size())
    name, written = _BY_ELEMENT.get(kind, kind.__name__), sum(map(_bytes, results))
    operands = tuple((tuple(x.shape), "float32") for x in inputs)
    batch = tuple(range(len(shape) - 2))
    details: dict[str, Callable[[], Any]] = {
        "gather": lambda: (max(results[0].numel() // max(x.numel() for x in inputs[1:] or inputs), 1),),
        "sort": lambda: None,
        "dot_general": lambda: (((len(shape) - 1,), (len(shape) - 2,)), (batch, batch)),
    }
    code = [Operation(name, shape, "float32", operands, details[name]())] if kind in _BY_ELEMENT else []
    is_fused = torch.Tag.pointwise in step.func.tags
    read = written if name == "gather" else 0 if is_fused else sum(map(_bytes, inputs))
    return Fusion(name, read + written, collections.Counter(code))
