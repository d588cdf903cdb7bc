"""Checks of single arguments, shared by the public functions."""

from __future__ import annotations

import numbers
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jax_kernels.backends import BACKENDS

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_CUMSUM_HINT = " torch_xla sums bools in 8 bits, so convert before a cumsum, as in `starts.long().cumsum(-1)`."


def is_readable(*tensors: Tensor, may_wait: bool = False) -> bool:
    """Whether a look at their values breaks no graph and stalls no accelerator. With `may_wait`, it may stall a GPU."""
    return not torch.compiler.is_compiling() and all(x.is_cpu or (may_wait and x.is_cuda) for x in tensors)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast(name: str, value: object) -> Tensor:
    """A dense tensor, cast as `scaled_dot_product_attention` casts its own."""
    value = dense_tensor(name, value)
    return (
        value.to(torch.get_autocast_dtype(value.device.type)) if value.dtype in FLOATS and is_autocast(value) else value
    )


def floats(name: str, value: object) -> Tensor:
    if (value := dense_tensor(name, value)).dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {value.dtype}; convert it to float32, bfloat16 or float16.")
    return value


def is_integer(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, numbers.Integral, torch.SymInt))


def size(name: str, value: Any, low: int | None = 0) -> int:
    """An int that torch.compile may keep symbolic."""
    if not is_integer(value):
        raise TypeError(f"{name} is a {type(value).__name__}; pass an int.")
    if low is not None and value < low:
        raise ValueError(f"{name} is {value}; pass {low} or more.")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def integer(name: str, value: object, low: int | None = 0) -> int:
    """An int that is compiled in."""
    return operator.index(size(name, value, low))


def for_each_axis(name: str, value: object, axes: int) -> tuple[int, ...]:
    """Positive ints, from one for all the axes or one for each."""
    given = value if isinstance(value, (tuple, list)) else [value] * axes
    if len(given) != axes:
        raise ValueError(f"{name} is {value}, but the grid has {axes} axes; pass an int, or one for each axis.")
    return tuple([integer(name, x, 1) for x in given])


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    if not isinstance(value, np.bool_):
        raise TypeError(f"{name} is a {type(value).__name__}; pass True or False.")
    return bool(value)


def backend(name: object) -> None:
    if not isinstance(name, str) or (name != "auto" and name not in BACKENDS):
        raise ValueError(f"backend is {name!r}; pass one of {['auto', *BACKENDS]}.")


def dense_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a torch.Tensor.")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor; pass a dense one, and describe its structure by a mask.")
    return value


def tensor(name: str, value: object, kind: str, ranks: tuple[int, ...], shapes: str) -> Tensor:
    """`kind` is "bool" or "integer"; `shapes` says in words what `ranks` allows."""
    value = dense_tensor(name, value)
    if value.dtype not in ((torch.bool,) if kind == "bool" else INTEGERS):
        cast = "bool" if kind == "bool" else "long"
        hint = _CUMSUM_HINT if value.device.type == "xla" and value.dtype == torch.bool else ""
        raise TypeError(f"{name} has dtype {value.dtype} but must be {kind}; convert it with `.{cast}()`.{hint}")
    if value.dim() not in ranks:
        raise ValueError(f"{name} has shape {list(value.shape)}; pass {shapes}.")
    return value


def block_sizes(value: object) -> tuple[int, int]:
    """(queries, keys) in a block, from one size or a pair."""
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return integer("block_size", value[0], 1), integer("block_size", value[1], 1)
    side = integer("block_size", value, 1)
    return side, side
