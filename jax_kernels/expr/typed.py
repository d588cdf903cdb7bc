"""A value of any of torch's real dtypes, as expressions in the kernels' bool, int32 and float32."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_kernels.expr.nodes import Expr, constant
from jax_kernels.expr.ranges import Interval

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, (np.bool_, np.int32, np.int64, np.float32, np.float64))
HALVES = (np.dtype(np.float16), np.dtype(jnp.bfloat16))
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = (*map(np.dtype, (np.uint8, np.int8, np.uint16, np.int16)), INT32, INT64)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Unsupported(Exception):
    """The kernels cannot give torch's answer. The message names what they lack."""


@dataclass(frozen=True, eq=False)
class Typed:
    """It has one limb or three. `integers` says how three hold an int64, and `precise` how they hold a float64."""

    dtype: np.dtype[Any]
    limbs: tuple[Expr, ...]
    number: Any = None  # of a constant
    span: Interval | None = None  # of an int64 in three limbs, in Python's ints
    is_canonical: bool = False  # equal values of that kind then have equal limbs

    @property
    def expr(self) -> Expr:
        """Its one limb, or the float32 nearest to a float64."""
        return self.limbs[0]

    @property
    def reads(self) -> frozenset[str]:
        return frozenset().union(*(limb.reads for limb in self.limbs))


def of(dtype: np.dtype[Any], op: str, *args: Expr | int | float) -> Typed:
    return Typed(dtype, (node(op, *args),))


def node(op: str, *args: Expr | int | float) -> Expr:
    return Expr(op, tuple(arg if isinstance(arg, Expr) else constant(arg) for arg in args))
