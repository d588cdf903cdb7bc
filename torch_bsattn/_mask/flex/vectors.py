"""ATen's operators on short vectors and matrices, where `functions` would serve for single elements.

A rule has its operator's signature, and takes and gives arrays of typed values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_kernels.expr.arithmetic import Arithmetic, constant
from jax_kernels.expr.floats import with_slope
from jax_kernels.expr.typed import INT32, Typed
from torch_bsattn._mask.flex import rules
from torch_bsattn._mask.flex.elements import each, folded
from torch_bsattn._mask.flex.functions import choose, root


def _product(do: Arithmetic, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Without the axes of size 1 that a vector has in `matmul`."""
    left, right = left[..., None], right[:, None] if right.ndim == 1 else right[..., None, :, :]
    return folded(lambda row: do.fold("add", row), each(lambda x, y: do("mul", x, y), left, right), -2)


def _affine(do: Arithmetic, bias: np.ndarray, *factors: np.ndarray, beta: float = 1, alpha: float = 1) -> np.ndarray:
    def scaled(x: Typed, factor: float) -> Typed:
        return x if factor == 1 else do("mul", x, factor)

    product = _product(do, *factors)
    product = product[:, 0] if factors[1].ndim == 1 else product
    return each(lambda x, y: do("add", scaled(x, beta), scaled(y, alpha)) if beta else scaled(y, alpha), bias, product)


def _norm(do: Arithmetic, x: np.ndarray, order: Any = None, dim: Any = None, *_: Any, **__: Any) -> np.ndarray:
    def norm(row: np.ndarray) -> Typed:
        if order == 0:
            return do.fold("add", [do.cast(do("ne", x, 0), x.dtype) for x in row])
        if order in (None, 2):
            return root(do, do.fold("add", [do("mul", x, x) for x in row]))
        sizes = [rules.ELEMENTWISE["abs"](do, x) for x in row]
        if order == 1 or math.isinf(order):
            return do.fold({1: "add", math.inf: "max", -math.inf: "min"}[order], sizes)
        return root(do, do.fold("add", [root(do, size, 1 / order) for size in sizes]), order)

    return folded(norm, x, dim)


def _log_sum_exp(do: Arithmetic, x: np.ndarray, dim: Any, *_: Any) -> np.ndarray:
    def log_sum_exp(row: np.ndarray) -> Typed:
        top = with_slope(do.fold("max", list(row)))
        top = choose(do("eq", do("abs", top), math.inf), 0, top)
        return do("add", do("log", do.fold("add", [do("exp", do("sub", x, top)) for x in row])), top)

    return folded(log_sum_exp, x, dim)


def _bucket(do: Arithmetic, x: np.ndarray, boundaries: np.ndarray, *, right: bool = False, **_: Any) -> np.ndarray:
    def bucket(value: Typed) -> Typed:
        """NaN is past every boundary."""
        before = [do.cast(do("lt" if right else "le", value, end), INT32) for end in boundaries]
        return do("sub", constant(len(before), INT32), do.fold("add", before))

    return each(bucket, x)


RULES: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("dot", "vdot", "mv", "mm", "bmm"), _product),
    **dict.fromkeys(("addmv", "addmm"), _affine),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "dist": lambda do, x, y, order=2: _norm(do, each(lambda a, b: do("sub", a, b), x, y), order),
    "logsumexp": _log_sum_exp,
    "bucketize": _bucket,
}
