"""Block-sparse matmuls. Each one's gradients are the two of them again, so every order is sparse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jax_kernels import matmul as kernels
from jax_kernels.arrays import ceil_div
from torch_bsattn import _checks, _transports
from torch_bsattn._transports import custom_ops, labels

_MAX_SIDE = 2**30  # of the sparse matrix, so that padded positions fit in int32


def block_sparse_matmul(
    blocks: Tensor, rows: Tensor, cols: Tensor, dense: Tensor, *, num_rows: int, backend: str = "auto"
) -> Tensor:
    """`sparse @ dense`, where `sparse` is `[num_rows, K]` with `blocks[i]` at block `(rows[i], cols[i])`.

    Args:
        blocks: `[nnz, bm, bk]`. Any part of a block that overhangs the matrix is ignored.
        rows: integer `[nnz]`, counted in blocks, in any order. Repeats add up. A coordinate out of range is an
            error for CPU tensors; on a device its block has no effect, and gradient 0.
        cols: the same for the columns.
        dense: `[K, N]`.
        num_rows: of the result, in elements.
        backend: as for `block_sparse_attention`.

    Returns:
        `[num_rows, N]`, accumulated in float32. Rows without a block are zero.
    """
    blocks, dense = _check_operands(("blocks", blocks, "nnz, bm, bk"), ("dense", dense, "K, N"), backend)
    _check_coordinates(rows, cols, dense.device)
    if rows.shape[0] != blocks.shape[0]:
        raise ValueError(
            f"there are {blocks.shape[0]} blocks but {rows.shape[0]} coordinates; give one row and one "
            "column for each block."
        )
    num_rows = _checks.size("num_rows", num_rows)
    _check_sides((num_rows, dense.shape[0]), blocks.shape[1:])
    return custom_ops.apply(_Multiply, dense.device, blocks, rows, cols, dense, num_rows, backend)


def sampled_block_matmul(
    left: Tensor,
    right: Tensor,
    rows: Tensor,
    cols: Tensor,
    *,
    block_size: int | Sequence[int],
    backend: str = "auto",
) -> Tensor:
    """The blocks `(rows[i], cols[i])` of `left @ right`; the rest of the product is never computed.

    Args:
        left: `[M, K]`.
        right: `[K, N]`. The transpose of a contiguous tensor, such as `key.T`, needs no copy.
        rows: integer `[nnz]`, counted in blocks, in any order. A coordinate out of range is an error for CPU
            tensors; on a device its block is zero, and adds nothing to any gradient.
        cols: the same for the columns.
        block_size: `(bm, bn)`, or one int for both.
        backend: as for `block_sparse_attention`.

    Returns:
        `[nnz, bm, bn]`, accumulated in float32. Any part of a block that overhangs the product is zero.
    """
    left, right = _check_operands(("left", left, "M, K"), ("right", right, "K, N"), backend)
    _check_coordinates(rows, cols, left.device)
    if left.shape[1] != right.shape[0]:
        raise ValueError(
            f"left is {list(left.shape)} and right is {list(right.shape)}, but they must be [M, K] and "
            "[K, N]; for attention scores, pass key.T as right."
        )
    sides = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sides) != 2:
        raise ValueError(f"block_size is {block_size}; pass one int, or a pair (bm, bn).")
    height, width = (_checks.size("block_size", side, 1) for side in sides)
    _check_sides((left.shape[0], right.shape[1]), (height, width))
    return custom_ops.apply(_Sample, left.device, left, right.mT, rows, cols, height, width, backend)


def _check_tensor(name: str, tensor: Any, axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor of shape [{axes}].")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass an ordinary one of shape [{axes}].")
    if tensor.dim() != len(axes.split(",")):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass [{axes}], and use torch.vmap to batch.")


def _check_operands(first: tuple[str, Any, str], second: tuple[str, Any, str], backend: str) -> list[Tensor]:
    """Takes each float operand's name, value and axes. Returns the two, cast if autocast is on."""
    _checks.backend(backend)
    operands = []
    for name, tensor, axes in (first, second):
        _check_tensor(name, tensor, axes)
        _transports.check_device(tensor.device)
        operands.append(_checks.autocast(name, _checks.floats(name, tensor)))
    a, b = operands
    if a.device != b.device:
        raise ValueError(f"{first[0]} is on {a.device} and {second[0]} on {b.device}; move them to one device.")
    if a.dtype != b.dtype:
        raise TypeError(f"{first[0]} is {a.dtype} and {second[0]} is {b.dtype}; convert them to one dtype.")
    return operands


def _check_coordinates(rows: Any, cols: Any, device: torch.device) -> None:
    for name, tensor in (("rows", rows), ("cols", cols)):
        _check_tensor(name, tensor, "nnz")
        if tensor.dtype not in _checks.INTEGERS:
            raise TypeError(f"{name} is {tensor.dtype}; pass block coordinates as int32 or int64.")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} and the operands on {device}; move it there.")
    if rows.shape != cols.shape:
        raise ValueError(f"rows has {rows.shape[0]} entries and cols {cols.shape[0]}; give as many of each.")


def _check_sides(shape: Sequence[int], block: Sequence[int]) -> None:
    if min(block) < 1:
        raise ValueError(f"a block is {block[0]} by {block[1]}; both sides must be at least 1.")
    if max(*shape, *block) > _MAX_SIDE:
        raise ValueError(
            f"the sparse matrix is {shape[0]} by {shape[1]}, in blocks of {block[0]} by {block[1]}, but no "
            f"side may exceed {_MAX_SIDE}; split it."
        )


def _narrow_coordinates(rows: Tensor, cols: Tensor, product: kernels.Product) -> list[Tensor]:
    """As int32. What is out of range stays so: a plain cast would wrap 2**32 round to block 0."""
    narrowed = []
    for name, tensor, length, side in zip(("rows", "cols"), (rows, cols), *product[1:], strict=True):
        count = ceil_div(length, side)
        tensor = labels.as_int64(tensor)
        if _checks.is_readable(tensor) and (outside := (tensor < 0) | (tensor >= count)).any():
            at = int(outside.nonzero()[0])
            raise ValueError(
                f"{name}[{at}] is {int(tensor[at])}, but {length} elements make {count} blocks of {side}; "
                f"coordinates count blocks, from 0 to below {count}."
            )
        narrowed.append(tensor.clamp(-1, count).int())
    return narrowed


def _call(kernel: Callable[..., Any], product: kernels.Product, *tensors: Tensor) -> Tensor:
    """In the type in which the first tensor is stored."""
    said, stored = tensors[0].dtype, labels.stored_dtype(tensors[0])
    return _transports.call(kernel, product, [x.to(stored) if x.dtype == said else x for x in tensors])[0].to(said)


@custom_ops.operator("block_sparse_matmul")
def _multiply(blocks: Tensor, rows: Tensor, cols: Tensor, dense: Tensor, num_rows: int, backend: str) -> Tensor:
    product = kernels.Product(backend, (num_rows, dense.shape[0]), (blocks.shape[1], blocks.shape[2]))
    rows, cols = _narrow_coordinates(rows, cols, product)
    if 0 in (len(blocks), num_rows, dense.numel()):
        return dense.new_zeros(num_rows, dense.shape[1])
    return _call(kernels.multiply, product, blocks, rows, cols, dense)


@custom_ops.operator("sampled_block_matmul")
def _sample(left: Tensor, right: Tensor, rows: Tensor, cols: Tensor, height: int, width: int, backend: str) -> Tensor:
    """Blocks of `left @ right.T`."""
    product = kernels.Product(backend, (left.shape[0], right.shape[0]), (height, width))
    rows, cols = _narrow_coordinates(rows, cols, product)
    if 0 in (len(rows), left.numel(), right.numel()):
        return left.new_zeros(len(rows), height, width)
    return _call(kernels.sample, product, left, right, rows, cols)


@_multiply.register_fake
def _(blocks: Tensor, rows: Tensor, cols: Tensor, dense: Tensor, num_rows: int, backend: str) -> Tensor:
    return dense.new_empty(num_rows, dense.shape[1])


@_sample.register_fake
def _(left: Tensor, right: Tensor, rows: Tensor, cols: Tensor, height: int, width: int, backend: str) -> Tensor:
    return left.new_empty(rows.shape[0], height, width)


_multiply.register_vmap(custom_ops.one_by_one(_multiply))
_sample.register_vmap(custom_ops.one_by_one(_sample))


class _Multiply(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(blocks: Tensor, rows: Tensor, cols: Tensor, dense: Tensor, num_rows: int, backend: str) -> Tensor:
        return _multiply(blocks, rows, cols, dense, num_rows, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.backend = inputs[-1]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        blocks, rows, cols, dense = ctx.saved_tensors
        d_blocks = d_dense = None
        if ctx.needs_input_grad[0]:
            d_blocks = _Sample.apply(d_out, dense, rows, cols, blocks.shape[1], blocks.shape[2], ctx.backend)
        if ctx.needs_input_grad[3]:
            d_dense = _Multiply.apply(blocks.mT, cols, rows, d_out, dense.shape[0], ctx.backend)
        return d_blocks, None, None, d_dense, None, None


class _Sample(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        left: Tensor, right: Tensor, rows: Tensor, cols: Tensor, height: int, width: int, backend: str
    ) -> Tensor:
        return _sample(left, right, rows, cols, height, width, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.backend = inputs[-1]

    @staticmethod
    def backward(ctx: Any, d_blocks: Tensor) -> tuple[Tensor | None, ...]:
        left, right, rows, cols = ctx.saved_tensors
        d_left = d_right = None
        if ctx.needs_input_grad[0]:
            d_left = _Multiply.apply(d_blocks, rows, cols, right, left.shape[0], ctx.backend)
        if ctx.needs_input_grad[1]:
            d_right = _Multiply.apply(d_blocks.mT, cols, rows, left, right.shape[0], ctx.backend)
        return d_left, d_right, None, None, None, None, None


# An exported program keeps the operators, and not the Functions around them.
_multiply.register_autograd(_Multiply.backward, setup_context=_Multiply.setup_context)
_sample.register_autograd(_Sample.backward, setup_context=_Sample.setup_context)
