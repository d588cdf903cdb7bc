"""From a program to one term for its result.

What can be is spelled out in terms, so that a mask of positions alone is planned on the host, as a built-in
one is. A step that cannot be becomes a `Table` for torch to fill: one value a token if it depends on one side,
and else, at the first boolean that follows, one bit a pair.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jax_kernels.limits import MAX_POSITION, MAX_SHIFT
from torch_bsattn._mask.flex import edges, floats, program, rules, terms
from torch_bsattn._mask.flex.arrays import Indexed, array, each, integer, select_element, selected, spelled_out
from torch_bsattn._mask.flex.overruns import Reach
from torch_bsattn._mask.flex.program import POSITIONS, SHORT, Layout, Program, Ref, Step
from torch_bsattn._mask.flex.terms import Scalar, Term, Unsupported, compute
from torch_bsattn._mask.operands import Sizes

WORD = 32
_MOST_CHOICES = 32  # a pairwise read of so few elements is cheaper as selects than as a table of pairs
_CPU = torch.device("cpu")


class Table(NamedTuple):
    """The program's value `name`: "whole"; by "tokens", after axes for b, h, q and kv; or as "bits" of keys."""

    form: str
    name: str


class Translation:
    """`result` is the term. Its argument "row" is the query's place in the call, before any shift."""

    def __init__(self, kind: str, source: Program, layouts: Sequence[Layout], sizes: Sizes, shifts: int) -> None:
        self._program = source
        self._is_mask = kind == "mask_mod"
        self.examples = source.examples(layouts)
        self._at_edges, self._in_sums = edges.find(source, self.examples)
        # Of the step at hand: whether it must give torch's bits, and whether torch can take it over if need be.
        self._is_exact = self._has_torch = self._is_at_edge = False
        self.reaches: list[Reach] = []
        self.guarded: list[Reach] = []  # the function itself minds these tensors' ends
        self._positions = {
            name: terms.argument(name, torch.int64, -reach, size - 1 + reach)
            for name, size, reach in zip(
                POSITIONS, sizes, (0, 0, min(shifts * MAX_SHIFT, MAX_POSITION), 0), strict=True
            )
        }
        self._row = replace(self._positions["q"], value="row")
        self._values: dict[str, Any] = {name: array(term) for name, term in self._positions.items()}
        self._values["score"] = array(terms.argument("score", torch.float32))
        for number in range(len(source.ranks)):
            self._values[f"t{number}"] = self._whole(f"t{number}")
        for name in source.needed(source.result.name):
            reads = source.reads[name]
            self._is_at_edge = name in self._at_edges
            self._is_exact = self._is_mask or self._is_at_edge or name in self._in_sums
            self._has_torch = self._is_mask or not ("score" in reads or {"q", "kv"} <= reads)
            try:
                self._values[name] = self._translate(name, source.steps[name])
            except Unsupported as cause:
                # Only copies are raised and kept: a traceback would keep the callers' tensors alive in a cycle.
                self._values[name] = self._left_to_torch(name, Unsupported(*cause.args))
        result = self._elements(source.result).item()
        self.result: Any = terms.cast(result, torch.bool if self._is_mask else torch.float32)

    def _translate(self, name: str, step: Step) -> Any:
        op, example, reads = rules.operation(step.function), self.examples[name], self._program.reads[name]
        if reads == {"captured"}:
            return self._whole(name) if isinstance(example, Tensor) else Unsupported(op)
        if not reads or (op in rules.FILLS and len(step.inputs()) == 1):
            return self._literal(name, step)
        first = step.args[0] if step.args else None
        if op in ("detach", "data", "no_grad") and isinstance(first, Ref):
            return self._detached(first.name, op == "no_grad")
        if isinstance(first, Ref) and isinstance(self._values[first.name], tuple):
            if op in ("index", "values"):
                return self._values[first.name][step.args[1] if op == "index" else 0]
        elif op == "index" and len(step.inputs()) + isinstance(self._values[first.name], Indexed) > 1:  # type: ignore[union-attr]
            return self._index(first, step.args[1])
        if op in rules.CASTS:
            if isinstance(first, Ref) and self.examples[first.name].dtype == example.dtype:
                return self._values[first.name]
            return self._cast(self._elements(first), example.dtype)
        if op in ("min", "max") and len(step.inputs()) == 2:
            op += "imum"
        if op in rules.ELEMENTWISE:
            return self._elementwise(op, step, example)
        if op in rules.REDUCTIONS:
            return self._reduce(op, step, example)
        if op in rules.REARRANGEMENTS:
            return self._rearrange(step, example)
        raise Unsupported(op)

    def _detached(self, name: str, by_mode: bool) -> Any:
        """With gradients off, a tensor that is changed in place, or that a cast returns as it is, keeps its own."""
        value = self._values[name]
        if "score" not in self._program.reads[name]:
            return value
        if by_mode:
            step = self._program.steps[name]
            if step.function == "stored":
                return each(floats.with_slope, self._elements(Ref(name)), self._elements(step.args[1]))
            if any(self.examples[name] is self.examples[used] for used in step.inputs()):
                return value
        if isinstance(value, tuple):
            return tuple(part if isinstance(part, Unsupported) else each(floats.with_slope, part) for part in value)
        return each(floats.with_slope, self._elements(Ref(name)))

    def _left_to_torch(self, name: str, cause: Unsupported) -> Any:
        example, reads = self.examples[name], self._program.reads[name]
        if not isinstance(example, Tensor) or "score" in reads or example.numel() > SHORT:
            return cause
        b, h, _, kv = self._positions.values()
        if not {"q", "kv"} <= reads:
            places = (b, h, self._row if "q" in reads else integer(0), kv if "kv" in reads else integer(0))
            table = Table("tokens", name)
            return Indexed(
                lambda indices: self._take(table, (*places, *indices), example.dtype),
                tuple(example.shape),
                (None,) * example.dim(),
            )
        if not self._is_mask or example.dtype != torch.bool or example.numel() != 1:
            return cause
        word = terms.take(Table("bits", name), (b, h, self._row, compute("floordiv", kv, WORD)), torch.int32)
        bit = compute("and", compute("shr", word, compute("and", kv, WORD - 1)), 1)
        return array(compute("ne", bit, 0)).reshape(example.shape)

    def _elements(self, value: Any) -> np.ndarray:
        """A value as an array of scalars, if it is short."""
        found = self._values[value.name] if isinstance(value, Ref) else Unsupported("a list")
        if isinstance(found, Unsupported):
            raise Unsupported(*found.args)
        return spelled_out(found) if isinstance(found, Indexed) else found

    def _literal(self, name: str, step: Step) -> np.ndarray:
        if not isinstance(self.examples[name], Tensor) or self.examples[name].numel() > SHORT:
            raise Unsupported("a long tensor")
        if self._program.reads[name]:
            value = program.call(step, lambda used: torch.zeros_like(self.examples[used], device=_CPU), _CPU)
        else:
            value = self._program.run(name, {}, _CPU)
        self._check_table(value.dtype)
        numbers = np.array(value.tolist(), dtype=object)
        return each(lambda number: terms.constant(number, value.dtype), numbers)

    def _check_table(self, dtype: torch.dtype) -> None:
        if dtype.is_complex or (self._is_mask and dtype == torch.float64):
            raise Unsupported(f"{dtype}")

    def _check_dtype(self, dtype: torch.dtype, *inexact: torch.dtype) -> None:
        if dtype.is_complex or (self._is_exact and self._has_torch and dtype in inexact):
            raise Unsupported(f"{dtype}")

    def _exact(self, result: Scalar, operands: Sequence[Scalar]) -> Scalar:
        if not self._is_exact or not any(operand.dtype.is_floating_point for operand in operands):
            return result
        return floats.exact(result, operands, may_call=not self._has_torch, at_edge=self._is_at_edge)

    def _cast(self, scalars: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        def cast(x: Scalar) -> Scalar:
            if x.dtype != dtype:
                self._check_dtype(dtype, torch.float64, *floats.HALVES)
                # A float may be past int32, and limbs round more than once.
                if x.dtype.is_floating_point or isinstance(x, terms.Wide):
                    self._check_dtype(dtype, torch.int64, *[torch.float32] * isinstance(x, terms.Wide))
            return floats.cast(x, dtype, self._is_exact)

        return each(cast, scalars)

    def _elementwise(self, op: str, step: Step, example: Tensor) -> np.ndarray:
        rule, args, dtype = rules.ELEMENTWISE[op], step.args, example.dtype
        if step.function == "Tensor.where" and len(args) > 1:
            args = (args[1], args[0], *args[2:])
        if self._is_at_edge and not self._has_torch:
            is_reflected = step.function == "operator.__truediv__" and not isinstance(args[0], Ref)
            rule = rules.AS_IN_TORCH.get("number / tensor" if is_reflected else op, rule)
        given = _bind(rule, args, step.kwargs, op)
        settings = {key: given.pop(key) for key in list(given) if key in rules.SETTINGS or given[key] is None}
        if op.startswith("clamp"):
            settings["by_tensor"] = len(step.inputs()) > 1
        if op in terms.COMPARISONS:
            dtype = torch.result_type(*(self.examples[x.name] if isinstance(x, Ref) else x for x in given.values()))
        self._check_dtype(dtype, torch.float64, *floats.HALVES)
        inner = floats.working(dtype)

        def operand(key: str, value: Any) -> np.ndarray:
            if key in rules.CONDITIONS:
                return self._cast(self._elements(value), torch.bool)
            if isinstance(value, Ref):
                return self._cast(self._cast(self._elements(value), dtype), inner)
            # torch does not round a factor to 16 bits, though vmap does beside a scalar.
            is_factor = op == "leaky_relu" or (op in ("mul", "div") and example.dim() > 0)
            return self._cast(array(floats.constant(value, inner if is_factor else dtype)), inner)

        def apply(*scalars: Scalar) -> Scalar:
            scalars = floats.balanced(*scalars) if op == "mul" else scalars
            result = self._exact(rule(**dict(zip(given, scalars, strict=True)), **settings), scalars)
            return result if op in terms.COMPARISONS else floats.cast(result, dtype, self._is_exact)

        return each(apply, *itertools.starmap(operand, given.items()))

    def _reduce(self, op: str, step: Step, example: Any) -> Any:
        given = _bind(lambda input, dim=None, keepdim=False, *, dtype=None: None, step.args, step.kwargs, op)
        values = example if isinstance(example, Tensor) else example[0]
        if values.dtype.is_floating_point and op in ("sum", "prod", "mean") and self._is_exact and self._has_torch:
            raise Unsupported(op)  # its order decides the last bit
        scalars = self._cast(self._elements(given["input"]), torch.bool if op in ("any", "all") else values.dtype)
        scalars = self._cast(scalars, floats.working(values.dtype)) if values.dtype in floats.HALVES else scalars
        if not scalars.size:
            raise Unsupported("an empty tensor")
        dim = given.get("dim")
        axes = list(range(scalars.ndim)) if dim in (None, (), []) or not scalars.ndim else np.ravel(dim).tolist()
        rows = np.moveaxis(scalars, axes, range(-len(axes), 0)).reshape(values.numel(), -1)
        reduced = [self._exact(rules.REDUCTIONS[op](list(row)), list(row)) for row in rows]
        result = self._cast(np.array(reduced, dtype=object).reshape(values.shape), values.dtype)
        return result if values is example else (result, Unsupported(f"the indices of {op}"))

    def _rearrange(self, step: Step, example: Any) -> Any:
        """Makes the same call on the elements' numbers."""
        moved = [leaf for leaf in program.leaves(step.args[:1]) if isinstance(leaf, Ref)]
        if len(moved) != len(step.inputs()) or any(isinstance(arg, torch.dtype) for arg in step.args):
            raise Unsupported(rules.operation(step.function))
        pool: list[Scalar] = []

        def numbered(name: str) -> Tensor:
            scalars = self._elements(Ref(name))
            pool.extend(scalars.flat)
            return torch.arange(len(pool) - scalars.size, len(pool), device=_CPU).reshape(scalars.shape)

        def gathered(numbers: Tensor, like: Tensor) -> np.ndarray:
            return self._cast(each(pool.__getitem__, np.array(numbers.tolist(), dtype=object)), like.dtype)

        numbers = program.call(step, numbered, _CPU)
        return gathered(numbers, example) if isinstance(example, Tensor) else tuple(map(gathered, numbers, example))

    def _whole(self, name: str) -> Indexed:
        shape, dtype = tuple(self.examples[name].shape), self.examples[name].dtype

        def element(indices: Sequence[Term]) -> Scalar:
            if not shape:
                return self._take(Table("whole", name), [integer(0)], dtype)
            unrolled = self._axes_to_unroll(indices, shape, dtype)
            if not unrolled:
                return self._take(Table("whole", name), indices, dtype)
            return selected(lambda fixed: self._take(Table("whole", name), fixed, dtype), indices, shape, unrolled)

        return Indexed(element, shape, (None,) * len(shape))

    def _take(self, table: Table, indices: Sequence[Term], dtype: torch.dtype) -> Scalar:
        self._check_table(dtype)
        return terms.take(table, indices, dtype)

    def _axes_to_unroll(self, indices: Sequence[Term], shape: Sequence[int], dtype: torch.dtype) -> list[int]:
        """Short axes to choose along by selects, so that what is left is read once a token."""
        q, kv = ([axis for axis, index in enumerate(indices) if index.reads & {side, "score"}] for side in ("q", "kv"))
        is_layout = self._is_mask and dtype == torch.bool and len(q) == len(kv) == 1 and q != kv
        if not q or not kv or is_layout:
            return []
        axes = min(q, kv, key=lambda axes: math.prod(shape[axis] for axis in axes))
        if 0 < math.prod(shape[axis] for axis in axes) <= _MOST_CHOICES:
            return axes
        if self._is_mask:
            return []
        raise Unsupported(f"an index of both the query and the key into over {_MOST_CHOICES} elements")

    def _index(self, table: Any, index: Any) -> Any:
        source = self._values[table.name]
        if not isinstance(source, Indexed):
            scalars = self._elements(table)
            source = Indexed(lambda at: select_element(scalars, at), scalars.shape, (None,) * scalars.ndim)
        sizes = [source.sizes[axis] for axis in source.open_axes]
        items = program.spelled_out(index, len(sizes))
        arrays: list[Any] = []
        for item, size in zip((item for item in items if item is not None), sizes, strict=True):
            if isinstance(item, Ref) and self.examples[item.name].dtype in (torch.int32, torch.int64):
                arrays.append(each(lambda x, size=size: self._wrapped(x, size), self._elements(item)))
            elif type(item) is int:
                arrays.append(array(integer(item % max(size, 1))))
            elif isinstance(item, slice):
                arrays.append(None)
            else:
                raise Unsupported("an index by a list or a mask")
        if any(part is not None and part.ndim for part in arrays):
            if any(item is None or isinstance(item, slice) for item in items):
                raise Unsupported("an index by both tensors and slices")
            return each(lambda *indices: spelled_out(source.at(indices)).item(), *arrays)
        source = source.at([None if part is None else part.item() for part in arrays])
        rest = tuple(item for item in items if item is None or isinstance(item, slice))
        if source.open_axes and all(item == slice(None) for item in rest):
            return source
        return spelled_out(source)[(*rest, ...)]

    def _wrapped(self, index: Scalar, size: int) -> Term:
        """A negative index counts from the end."""
        term = replace(terms.saturated(terms.wrapped(index)), dtype=torch.int32)
        bare, block = (term.args[0], term.args[1].number) if term.op == "floordiv" else (term, 1)
        if bare.op == "leaf" and bare.value in POSITIONS and block and block > 0:
            reach = Reach(bare.value, size, block, term)
            (self.guarded if self._is_guarded(reach) else self.reaches).append(reach)
            return term  # a row that a shift makes negative is empty anyway
        if term.low >= 0:
            return term
        return terms.where(compute("lt", term, 0), compute("add", term, size), term)  # type: ignore[return-value]

    def _is_guarded(self, reach: Reach) -> bool:
        """Whether the function compares the position with what may be the tensor's end, as in `kv < length`."""
        for step in self._program.steps.values():
            if (
                rules.operation(step.function) in terms.COMPARISONS
                and len(step.args) == 2
                and Ref(reach.position) in step.args
            ):
                other = step.args[step.args[0] == Ref(reach.position)]
                if isinstance(other, Ref):
                    if not self._program.reads[other.name] & {"q", "kv"}:
                        return True
                elif reach.covered - reach.block <= other <= reach.covered:
                    return True
        return False


def _bind(rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], op: str) -> dict[str, Any]:
    try:
        return dict(inspect.signature(rule).bind(*args, **kwargs).arguments)
    except TypeError:
        raise Unsupported(f"this form of {op}") from None
