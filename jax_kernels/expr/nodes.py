"""What attends: a small hashable expression over positions and tables.

Masks, score modifiers and dropout are all written in this one form. Values are bool, int32 or float32, and
nothing converts by itself: the arguments of an operation have one type, unless it is a cast.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.arrays import Array
from jax_kernels.expr import precise, special

_READS = {name: (name,) for name in ("b", "h", "q", "kv", "score", "take", "learned")} | {"pair": ("q", "kv")}
MARKS = ("within", "learned")  # identities, which only the front end reads


_nodes: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Expr:
    """One node. Equal nodes are one object, so to compare two never walks them. `op` is a key of `OPERATIONS`, or:

    - "b", "h", "q", "kv", "score": an argument;
    - "bool", "int", "float": the constant `value`;
    - "take", "take_constant": one element of table number `value`, at the indices `args`, each clamped to
      its axis. The table of a "take" has run-time values; that of a "take_constant" is a numpy array;
    - "pair": a value of each pair that a backend provides in its own way, which `value` describes;
    - "checked": its first argument, which is undefined where the second holds. `faults` takes these out.
    """

    op: str
    args: tuple[Expr, ...]
    value: Any
    reads: frozenset[str]  # the arguments, "take" and "learned"
    depth: int

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        key = op, args, value.hex() if isinstance(value, float) else value  # -0.0 is not 0.0, and NaN is NaN
        with _lock:
            if (node := _nodes.get(key)) is None:
                node = _nodes[key] = super().__new__(cls)
                node.op, node.args, node.value = op, args, value
                node.reads = frozenset(_READS.get(op, ())).union(*(arg.reads for arg in args))
                node.depth = (op not in MARKS) + max((arg.depth for arg in args), default=0)
        return node

    def __repr__(self) -> str:
        return f"Expr({self.op!r}, {len(self.args)} args, {self.value!r})"

    @property
    def is_static(self) -> bool:
        """Whether the host can work it out, with no run-time value."""
        return "take" not in self.reads

    @property
    def is_pairwise(self) -> bool:
        """Whether it belongs to a (query, key) pair rather than to one token."""
        return "score" in self.reads or {"q", "kv"} <= self.reads

    @property
    def has_slope(self) -> bool:
        """Whether a gradient may flow through it, to the score or to a table that is marked as learned."""
        return "score" in self.reads or "learned" in self.reads

    @property
    def is_take(self) -> bool:
        return self.op in ("take", "take_constant")

    @property
    def side(self) -> str:
        """The token that a node which is not pairwise belongs to."""
        return "kv" if "kv" in self.reads else "q"

    def walk(self) -> Iterator[Expr]:
        """Each distinct node, this one first."""
        seen, stack = {self}, [self]
        while stack:
            node = stack.pop()
            yield node
            fresh = [arg for arg in dict.fromkeys(node.args) if arg not in seen]
            seen.update(fresh)
            stack += fresh


def constant(value: bool | int | float) -> Expr:
    return Expr(type(value).__name__, value=value)


B, H, Q, KV, SCORE = (Expr(name) for name in ("b", "h", "q", "kv", "score"))
TRUE, FALSE = constant(True), constant(False)
CONSTANTS = {"bool": np.bool_, "int": np.int32, "float": np.float32}


def apply(op: str, *args: Expr | bool | int | float) -> Expr:
    """Builds a node, folding `TRUE` and `FALSE` out of the logic."""
    nodes = tuple(arg if isinstance(arg, Expr) else constant(arg) for arg in args)
    if op in ("and", "or"):
        neutral, deciding = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        if deciding in nodes:
            return deciding
        if neutral in nodes or nodes[0] == nodes[1]:
            return nodes[1] if nodes[0] == neutral else nodes[0]
    if op == "not" and nodes[0].op == "bool":
        return constant(not nodes[0].value)
    return Expr(op, nodes)


def within(x: Expr, low: bool | int, high: bool | int) -> Expr:
    """x, which is promised to lie in these bounds."""
    return Expr("within", (x, constant(low), constant(high)))


def bare(x: Expr) -> Expr:
    """Without the promises round it."""
    return bare(x.args[0]) if x.op == "within" else x


def rewrite(expr: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    """Replaces each outermost node for which `replace` gives a result."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if (found := replace(node)) is not None:
                done[node] = found
            else:
                args = tuple(map(visit, node.args))
                done[node] = apply(node.op, *args) if node.op in OPERATIONS else Expr(node.op, args, node.value)
        return done[node]

    return visit(expr)


def quickly(expr: Expr) -> Expr:
    """Without the forms that only planning reads."""
    return rewrite(expr, lambda node: node.args[0] if node.op == "quick" else None)


def dependents(expr: Expr, source: Expr) -> set[Expr]:
    """The nodes of `expr` whose values follow from that of `source`."""

    @functools.cache
    def depends(node: Expr) -> bool:
        return node is source or any(map(depends, node.args))

    return set(filter(depends, expr.walk()))


def _is_bool(x: Array) -> bool:
    return x.dtype == np.bool_


def _where(xp: Any, condition: Array, left: Array, right: Array) -> Array:
    if _is_bool(left):  # Mosaic selects no booleans
        return (condition & left) | (~condition & right)
    return xp.where(condition, left, right)


def _comparison(name: str) -> Callable[..., Array]:
    def compare(xp: Any, *pair: Array) -> Array:  # Mosaic compares no booleans
        return getattr(xp, name)(*(_cast(xp, x, np.int32) if _is_bool(x) else x for x in pair))

    return compare


def _cast(xp: Any, x: Array, dtype: Any) -> Array:
    return xp.where(x, dtype(1), dtype(0)) if _is_bool(x) else x.astype(dtype)


def _truncated(left: Array, right: Array) -> tuple[Array, Array, Array, Array]:
    """Both operands at one shape, the remainder of C's division, and where flooring differs from it."""
    left, right = jnp.broadcast_arrays(left, right)
    rest = lax.rem(left, right)
    return left, right, rest, (rest != 0) & ((rest < 0) ^ (right < 0))


def _nearest(x: Array) -> Array:
    below = jnp.floor(x)  # Triton lowers no `round`
    return jnp.where(x - below > 0.5, below + 1, below)


# jnp's own floor_divide and remainder go through `sign`, which not every Mosaic lowers.
def _floor_divide(xp: Any, left: Array, right: Array) -> Array:
    if xp is np:
        return np.floor_divide(left, right)
    left, right, rest, differs = _truncated(left, right)
    whole = lax.div(left, right) if left.dtype == np.int32 else _nearest((left - rest) / right)
    return jnp.where(differs, whole - 1, whole)


def _remainder(xp: Any, left: Array, right: Array) -> Array:
    if xp is np:
        return np.remainder(left, right)
    _, right, rest, differs = _truncated(left, right)
    return jnp.where(differs, rest + right, rest)


@jax.custom_jvp
def _with_slope(value: Array, carrier: Array) -> Array:
    return value


@_with_slope.defjvp
def _slope_of_carrier(values: tuple[Array, Array], slopes: tuple[Array, Array]) -> tuple[Array, Array]:
    return values[0], jnp.broadcast_to(slopes[1], values[0].shape)


@jax.custom_jvp
def _flat_with(value: Array, *causes: Array) -> Array:
    """`value`, whose slope is 0 where those of its causes all are. The chain rule might give 0 * inf there."""
    return value


@_flat_with.defjvp
def _slope_unless_flat(values: tuple[Array, ...], slopes: tuple[Array, ...]) -> tuple[Array, Array]:
    is_flat = functools.reduce(jnp.logical_and, [slope == 0 for slope in slopes[1:]])
    return values[0], jnp.where(is_flat, 0.0, slopes[0])


def _named(name: str) -> Callable[..., Array]:
    return lambda xp, *args: getattr(xp, name)(*args)


# Each takes numpy or jax.numpy, then its arguments.
OPERATIONS: dict[str, Callable[..., Array]] = {
    "and": _named("bitwise_and"),
    "or": _named("bitwise_or"),
    "xor": _named("bitwise_xor"),
    "not": _named("invert"),
    "eq": _comparison("equal"),
    "ne": _comparison("not_equal"),
    "lt": _comparison("less"),
    "le": _comparison("less_equal"),
    "gt": _comparison("greater"),
    "ge": _comparison("greater_equal"),
    "add": _named("add"),
    "sub": _named("subtract"),
    "mul": _named("multiply"),
    "div": _named("true_divide"),
    "floordiv": _floor_divide,
    "mod": _remainder,
    "neg": _named("negative"),
    "abs": _named("abs"),
    "min": _named("minimum"),
    "max": _named("maximum"),
    "shl": _named("left_shift"),
    "shr": _named("right_shift"),
    "where": _where,
    "exp": _named("exp"),
    "log": _named("log"),
    "log2": lambda xp, x: xp.log(x) * np.float32(1 / math.log(2)),
    "log10": lambda xp, x: xp.log(x) * np.float32(1 / math.log(10)),
    "log1p": _named("log1p"),
    "tanh": _named("tanh"),
    "sqrt": _named("sqrt"),
    "pow": _named("power"),
    "floor": _named("floor"),
    "within": lambda xp, x, low, high: x,  # a promise, for `ranges`
    "quick": lambda xp, quick, plain: quick,  # one test in two forms: for kernels, and for `ranges`
    "to_int": lambda xp, x: _cast(xp, x, np.int32),
    "to_float": lambda xp, x: _cast(xp, x, np.float32),
}
IN_NUMPY = frozenset(OPERATIONS)  # the others call JAX, whatever they are given
OPERATIONS |= {
    **{name: lambda xp, *args, name=name: special.FUNCTIONS[name](*args) for name in special.FUNCTIONS},
    "is_negative": lambda xp, x: special.is_negative(x),
    "learned": lambda xp, x: x,  # a take whose table needs a gradient
    "with_slope": lambda xp, value, carrier: _with_slope(lax.stop_gradient(value), carrier),
    "flat_with": lambda xp, *args: _flat_with(*args),
    "kept": precise.kept,
    "magnified": precise.magnified,
    "narrowed": lambda xp, *args: precise.narrowed(*args),
    # Only these read a "float64_" operation, whose value is three arrays.
    **{f"limb{place}": lambda xp, limbs, place=place: limbs[place] for place in range(3)},
}
for _name in precise.FUNCTIONS:
    OPERATIONS[f"rounded_{_name}"] = functools.partial(precise.rounded, _name, OPERATIONS[_name])
    OPERATIONS[f"float64_{_name}"] = functools.partial(precise.in_float64, _name, OPERATIONS[_name])


def evaluate(
    expr: Expr, leaf: Callable[..., Array], xp: Any = jnp, known: dict[Hashable, Array] | None = None
) -> Array:
    """Works `expr` out. `leaf(node, *indices)` gives each node that is no constant and no operation."""
    known = {} if known is None else known

    def visit(node: Expr) -> Array:
        if node not in known:
            if node.op in CONSTANTS:
                known[node] = CONSTANTS[node.op](node.value)
            elif node.op in OPERATIONS:
                known[node] = OPERATIONS[node.op](xp, *map(visit, node.args))
            else:
                known[node] = leaf(node, *map(visit, node.args))
        return known[node]

    with np.errstate(all="ignore"):  # integers wrap on the host as they do on a device
        return visit(expr)
