"""One attention call, as a backend receives it beside its arrays."""

from __future__ import annotations

from dataclasses import dataclass, replace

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

    def with_exprs(self, mask: Expr, visible: Expr, modify: Expr, keep: Expr) -> Terms:
        return replace(self, mask=mask, visible=visible, modify=modify, keep=keep)


@dataclass(frozen=True)
class Problem:
    terms: Terms
    scope: Scope
    target: Target
    hides_no_key: bool = False  # known of the whole problem, of which this is a shard
