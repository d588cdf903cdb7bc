"""One attention call, as a backend receives it beside its arrays."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np

from jax_kernels.addressing import Address
from jax_kernels.addressing.contiguous import Contiguous
from jax_kernels.arrays import Array
from jax_kernels.biases.kinds import Bias
from jax_kernels.expr.faults import Fault
from jax_kernels.expr.nodes import SCORE, TRUE, Expr
from jax_kernels.expr.scope import Scope
from jax_kernels.target import Target


@dataclass(frozen=True)
class Terms:
    """All that decides a pair's weight, but for its query and key."""

    scale: float
    mask: Expr = TRUE
    modify: Expr = SCORE  # softcap and score_mod, from the scaled score
    keep: Expr = TRUE  # whether dropout keeps the pair
    keep_scale: float = 1.0  # and what it then multiplies the weight by
    visible: Expr = TRUE  # of a key: false only if no query attends to it. A backend has `hidden` set it.
    in_base_2: bool = False  # calls exp2, an accelerator's own function, which saves it a product for each pair
    scales_first: bool = False  # a TPU schedules that better, and fuses no product with a sum
    has_rough_functions: bool = False  # the device's exp and log fall short of float32's accuracy

    @property
    def exprs(self) -> tuple[Expr, Expr, Expr, Expr]:
        return self.mask, self.visible, self.modify, self.keep

    @property
    def biases(self) -> dict[Bias, Expr]:
        """With their nodes, in the order of their tables."""
        nodes = (node for node in self.modify.walk() if isinstance(node.value, Bias))
        return {node.value: node for node in sorted(nodes, key=lambda node: node.value.table)}

    @property
    def learned(self) -> list[Bias]:
        return [bias for bias in self.biases if bias.is_learned]

    def with_exprs(self, mask: Expr, visible: Expr, modify: Expr, keep: Expr) -> Terms:
        return replace(self, mask=mask, visible=visible, modify=modify, keep=keep)


class Lists(NamedTuple):
    """The key blocks that each query, or each block of queries, chose. `plan.lists` says what an owner is."""

    blocks: Annotated[Array, "owners rows k"]  # int32; only its shape, while a way is being chosen
    block_size: int
    group: int  # the heads of an owner
    is_by_query: bool  # or else they are walked by key block
    queries: int = 1  # in a row
    is_map: bool = False  # a row has a place for each block, which holds that block's number or -1


@dataclass(frozen=True)
class Problem:
    terms: Terms
    scope: Scope
    target: Target
    hides_no_key: bool = False  # known of the whole problem, of which this is a view
    learned: tuple[int, ...] = ()  # the tables of the scope whose gradients the backward gives
    faults: tuple[Fault, ...] = ()  # the forward gives NaN to their queries
    lists: Lists | None = None  # a pair must also be in these; only for a backend that gathers
    address: type[Address] = Contiguous  # of the keys and of the values
    is_partial: bool = False  # its results will be merged with others

    def result_dtype(self, given: Array) -> np.dtype[Any]:
        """Of the output or the gradient that goes with this input."""
        return np.dtype(np.float32) if self.is_partial else given.dtype  # type: ignore[no-any-return]
