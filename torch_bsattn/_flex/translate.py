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
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jax_kernels.limits import MAX_SHIFT
from torch_bsattn._flex import program, rules, terms
from torch_bsattn._flex.overruns import Reach
from torch_bsattn._flex.program import POSITIONS, SHORT, Layout, Program, Ref, Step
from torch_bsattn._flex.terms import Scalar, Term, Unsupported, compute
from torch_bsattn._operands import Sizes

WORD = 32
_MOST_CHOICES = 32  # a pairwise read of so few elements is cheaper as selects than as a table of pairs
_CPU = torch.device("cpu")


class Table(NamedTuple):
    """The program's value `name`: "whole"; by "tokens", after axes for b, h, q and kv; or as "bits" of keys."""

    form: str
    name: str


@dataclass(frozen=True)
class _Indexed:
    """A tensor of any size, of which `indices` has fixed some axes."""

    element: Callable[[Sequence[Term]], Scalar]
    sizes: tuple[int, ...]
    indices: tuple[Term | None, ...]

    @property
    def open_axes(self) -> list[int]:
        return [axis for axis, index in enumerate(self.indices) if index is None]

    def at(self, indices: Sequence[Term | None]) -> _Indexed:
        given = iter(indices)
        return replace(self, indices=tuple(next(given) if index is None else index for index in self.indices))


class Translation:
    """`result` is the term. Its argument "row" is the query's place in the call, before any shift."""

    def __init__(self, kind: str, source: Program, layouts: Sequence[Layout], sizes: Sizes, shifts: int) -> None:
        self._program = source
        self._is_mask = kind == "mask_mod"
        self._checked: set[int] = set()
        self._kept: list[Scalar] = []  # so that no id in `_checked` is reused
        self.examples = source.examples(layouts)
        self.reaches: list[Reach] = []
        self.guarded: list[Reach] = []  # the function itself minds these tensors' ends
        self._positions = {
            name: terms.argument(name, torch.int64, -reach, size - 1 + reach)
            for name, size, reach in zip(POSITIONS, sizes, (0, 0, shifts * MAX_SHIFT, 0), strict=True)
        }
        self._row = replace(self._positions["q"], value="row")
        self._values: dict[str, Any] = {name: _array(term) for name, term in self._positions.items()}
        self._values["score"] = _array(terms.argument("score", torch.float32))
        for number in range(len(source.ranks)):
            self._values[f"t{number}"] = self._whole(f"t{number}")
        for name in source.needed(source.result.name):
            try:
                self._values[name] = self._translate(name, source.steps[name])
            except Unsupported as cause:
                # Only copies are raised and kept: a traceback would keep the callers' tensors alive in a cycle.
                self._values[name] = self._left_to_torch(name, Unsupported(*cause.args))
        result = self._elements(source.result).item()
        self.result: Any = terms.cast(result, torch.bool if self._is_mask else torch.float32)

    def _translate(self, name: str, step: Step) -> Any:
        op, example, reads = _operation(step), self.examples[name], self._program.reads[name]
        if reads == {"captured"}:
            return self._whole(name) if isinstance(example, Tensor) else Unsupported(op)
        if not reads or (op in rules.FILLS and len(step.inputs()) == 1):
            return self._literal(name, step)
        first = step.args[0] if step.args else None
        if isinstance(first, Ref) and isinstance(self._values[first.name], tuple):
            if op in ("index", "values"):
                return self._values[first.name][step.args[1] if op == "index" else 0]
        elif op == "index" and len(step.inputs()) + isinstance(self._values[first.name], _Indexed) > 1:  # type: ignore[union-attr]
            return self._index(first, step.args[1])
        if op in rules.CASTS or (op in ("detach", "data") and "score" not in reads):
            if isinstance(first, Ref) and self.examples[first.name].dtype == example.dtype:
                return self._values[first.name]
            return self._cast(self._elements(first), example.dtype)
        if op in ("min", "max") and len(step.inputs()) == 2:
            op += "imum"
        if op in rules.ELEMENTWISE:
            return self._elementwise(op, step, example.dtype)
        if op in rules.REDUCTIONS:
            return self._reduce(op, step, example)
        if op in rules.REARRANGEMENTS:
            return self._rearrange(step, example)
        raise Unsupported(op)

    def _left_to_torch(self, name: str, cause: Unsupported) -> Any:
        example, reads = self.examples[name], self._program.reads[name]
        if not isinstance(example, Tensor) or "score" in reads or example.numel() > SHORT:
            return cause
        b, h, _, kv = self._positions.values()
        if not {"q", "kv"} <= reads:
            places = (b, h, self._row if "q" in reads else _int(0), kv if "kv" in reads else _int(0))
            table = Table("tokens", name)
            return _Indexed(
                lambda indices: self._take(table, (*places, *indices), example.dtype),
                tuple(example.shape),
                (None,) * example.dim(),
            )
        if not self._is_mask or example.dtype != torch.bool or example.numel() != 1:
            return cause
        word = terms.take(Table("bits", name), (b, h, self._row, compute("floordiv", kv, WORD)), torch.int32)
        bit = compute("and", compute("shr", word, compute("and", kv, WORD - 1)), 1)
        return _array(compute("ne", bit, 0)).reshape(example.shape)

    def _elements(self, value: Any) -> np.ndarray:
        """A value as an array of scalars, if it is short."""
        found = self._values[value.name] if isinstance(value, Ref) else Unsupported("a list")
        if isinstance(found, Unsupported):
            raise Unsupported(*found.args)
        return _spelled_out(found) if isinstance(found, _Indexed) else found

    def _literal(self, name: str, step: Step) -> np.ndarray:
        if not isinstance(self.examples[name], Tensor) or self.examples[name].numel() > SHORT:
            raise Unsupported("a long tensor")
        if self._program.reads[name]:
            value = program.call(step, lambda used: torch.zeros_like(self.examples[used], device=_CPU), _CPU)
        else:
            value = self._program.run(self._program.needed(name), {}, _CPU)[name]
        self._check_dtype(value.dtype, torch.float64)
        numbers = np.array(value.tolist(), dtype=object)
        return _each(lambda number: terms.constant(number, value.dtype), numbers)

    def _check_dtype(self, dtype: torch.dtype, *inexact: torch.dtype) -> None:
        if dtype.is_complex or (self._is_mask and dtype in inexact):
            raise Unsupported(f"{dtype}")

    def _exact(self, scalars: np.ndarray) -> np.ndarray:
        if not self._is_mask:
            return scalars
        self._kept += scalars.flat
        return _each(lambda scalar: rules.exact(scalar, self._checked), scalars)

    def _cast(self, scalars: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        def cast(x: Scalar) -> Scalar:
            if x.dtype != dtype:
                self._check_dtype(dtype, torch.float64, torch.float16, torch.bfloat16)
                # A float may be past int32, and limbs round more than once.
                if x.dtype.is_floating_point or isinstance(x, terms.Wide):
                    self._check_dtype(dtype, torch.int64, *[torch.float32] * isinstance(x, terms.Wide))
            return terms.cast(x, dtype)

        return _each(cast, scalars)

    def _elementwise(self, op: str, step: Step, dtype: torch.dtype) -> np.ndarray:
        rule, args = rules.ELEMENTWISE[op], step.args
        if step.function == "Tensor.where" and len(args) > 1:
            args = (args[1], args[0], *args[2:])
        given = _bind(rule, args, step.kwargs, op)
        settings = {key: given.pop(key) for key in list(given) if key in rules.SETTINGS or given[key] is None}
        if op in terms.COMPARISONS:
            dtype = torch.result_type(*(self.examples[x.name] if isinstance(x, Ref) else x for x in given.values()))

        def operand(key: str, value: Any) -> np.ndarray:
            if isinstance(value, Ref):
                return self._cast(self._elements(value), torch.bool if key in rules.CONDITIONS else dtype)
            self._check_dtype(dtype, torch.float64, torch.float16, torch.bfloat16)
            return _array(terms.constant(value, dtype))

        def apply(*scalars: Scalar) -> Scalar:
            return rule(**dict(zip(given, scalars, strict=True)), **settings)

        return self._exact(_each(apply, *itertools.starmap(operand, given.items())))

    def _reduce(self, op: str, step: Step, example: Any) -> Any:
        given = _bind(lambda input, dim=None, keepdim=False, *, dtype=None: None, step.args, step.kwargs, op)
        values = example if isinstance(example, Tensor) else example[0]
        if values.dtype.is_floating_point and op in ("sum", "prod", "mean") and self._is_mask:
            raise Unsupported(op)  # its order decides the last bit
        scalars = self._cast(self._elements(given["input"]), torch.bool if op in ("any", "all") else values.dtype)
        if not scalars.size:
            raise Unsupported("an empty tensor")
        dim = given.get("dim")
        axes = list(range(scalars.ndim)) if dim in (None, (), []) or not scalars.ndim else np.ravel(dim).tolist()
        rows = np.moveaxis(scalars, axes, range(-len(axes), 0)).reshape(values.numel(), -1)
        reduced = [terms.cast(rules.REDUCTIONS[op](list(row)), values.dtype) for row in rows]
        result = self._exact(np.array(reduced, dtype=object).reshape(values.shape))
        return result if values is example else (result, Unsupported(f"the indices of {op}"))

    def _rearrange(self, step: Step, example: Any) -> Any:
        """Makes the same call on the elements' numbers."""
        moved = [leaf for leaf in program.leaves(step.args[:1]) if isinstance(leaf, Ref)]
        if len(moved) != len(step.inputs()) or any(isinstance(arg, torch.dtype) for arg in step.args):
            raise Unsupported(_operation(step))
        pool: list[Scalar] = []

        def numbered(name: str) -> Tensor:
            scalars = self._elements(Ref(name))
            pool.extend(scalars.flat)
            return torch.arange(len(pool) - scalars.size, len(pool), device=_CPU).reshape(scalars.shape)

        def gathered(numbers: Tensor, like: Tensor) -> np.ndarray:
            return self._cast(_each(pool.__getitem__, np.array(numbers.tolist(), dtype=object)), like.dtype)

        numbers = program.call(step, numbered, _CPU)
        return gathered(numbers, example) if isinstance(example, Tensor) else tuple(map(gathered, numbers, example))

    def _whole(self, name: str) -> _Indexed:
        shape, dtype = tuple(self.examples[name].shape), self.examples[name].dtype

        def element(indices: Sequence[Term]) -> Scalar:
            if not shape:
                return self._take(Table("whole", name), [_int(0)], dtype)
            unrolled = self._axes_to_unroll(indices, shape, dtype)
            if not unrolled:
                return self._take(Table("whole", name), indices, dtype)
            return _selected(lambda fixed: self._take(Table("whole", name), fixed, dtype), indices, shape, unrolled)

        return _Indexed(element, shape, (None,) * len(shape))

    def _take(self, table: Table, indices: Sequence[Term], dtype: torch.dtype) -> Scalar:
        self._check_dtype(dtype, torch.float64)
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
        if not isinstance(source, _Indexed):
            scalars = self._elements(table)
            source = _Indexed(lambda at: _select_element(scalars, at), scalars.shape, (None,) * scalars.ndim)
        sizes = [source.sizes[axis] for axis in source.open_axes]
        items = program.spelled_out(index, len(sizes))
        arrays: list[Any] = []
        for item, size in zip((item for item in items if item is not None), sizes, strict=True):
            if isinstance(item, Ref) and self.examples[item.name].dtype in (torch.int32, torch.int64):
                arrays.append(_each(lambda x, size=size: self._wrapped(x, size), self._elements(item)))
            elif type(item) is int:
                arrays.append(_array(_int(item % max(size, 1))))
            elif isinstance(item, slice):
                arrays.append(None)
            else:
                raise Unsupported("an index by a list or a mask")
        if any(array is not None and array.ndim for array in arrays):
            if any(item is None or isinstance(item, slice) for item in items):
                raise Unsupported("an index by both tensors and slices")
            return _each(lambda *indices: _spelled_out(source.at(indices)).item(), *arrays)
        source = source.at([None if array is None else array.item() for array in arrays])
        rest = tuple(item for item in items if item is None or isinstance(item, slice))
        if source.open_axes and all(item == slice(None) for item in rest):
            return source
        return _spelled_out(source)[(*rest, ...)]

    def _wrapped(self, index: Scalar, size: int) -> Term:
        """A negative index counts from the end."""
        term = replace(terms.saturated(index), dtype=torch.int32)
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
            if _operation(step) in terms.COMPARISONS and len(step.args) == 2 and Ref(reach.position) in step.args:
                other = step.args[step.args[0] == Ref(reach.position)]
                if isinstance(other, Ref):
                    if not self._program.reads[other.name] & {"q", "kv"}:
                        return True
                elif reach.covered - reach.block <= other <= reach.covered:
                    return True
        return False


def _operation(step: Step) -> str:
    name = step.function.split(".")[-1]
    name = name.strip("_") if name.startswith("__") else name
    return step.function if step.function.startswith("ops.") else rules.ALIASES.get(name, name)


def _bind(rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], op: str) -> dict[str, Any]:
    try:
        return dict(inspect.signature(rule).bind(*args, **kwargs).arguments)
    except TypeError:
        raise Unsupported(f"this form of {op}") from None


def _int(value: int) -> Any:
    return terms.constant(value, torch.int64)


def _array(scalar: Scalar) -> np.ndarray:
    return np.array(scalar, dtype=object)


def _each(fn: Callable[..., Scalar], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(fn, len(arrays), 1)(*arrays), dtype=object)


def _spelled_out(tensor: _Indexed) -> np.ndarray:
    shape = [tensor.sizes[axis] for axis in tensor.open_axes]
    if math.prod(shape) > SHORT:
        raise Unsupported(f"an axis of over {SHORT} elements")
    places: list[Any] = [tensor.at(list(map(_int, place))).indices for place in np.ndindex(*shape)]
    return np.array(list(map(tensor.element, places)), dtype=object).reshape(shape)


def _selected(
    element: Callable[[Sequence[Term]], Scalar],
    indices: Sequence[Term],
    shape: Sequence[int],
    axes: Sequence[int],
) -> Scalar:
    """`element(indices)`, from calls in which `axes` have constant indices."""
    if not axes:
        return element(indices)
    axis = axes[0]
    fixed = ([*indices[:axis], _int(number), *indices[axis + 1 :]] for number in range(shape[axis]))
    return terms.select(indices[axis], [_selected(element, choice, shape, axes[1:]) for choice in fixed])


def _select_element(scalars: np.ndarray, indices: Sequence[Term]) -> Scalar:
    def element(fixed: Sequence[Term]) -> Scalar:
        return scalars[tuple(min(max(i.number, 0), n - 1) for i, n in zip(fixed, scalars.shape, strict=True))]

    return _selected(element, indices, scalars.shape, [a for a, index in enumerate(indices) if index.number is None])
