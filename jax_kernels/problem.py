"""One attention call, as a backend receives it.

A backend is a module `attention` with two functions over [B, H, L, D] arrays, none of them empty:

    forward(problem, query, key, value, sinks) -> (out, lse)
    backward(problem, query, key, value, out, lse, d_out, d_lse) -> (d_query, d_key, d_value)

`sinks` is None or float32 [H]. `lse` is float32 [B, H, Lq], a natural logarithm that includes the sink.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_kernels.predicate import SCORE, TRUE, Expr
from jax_kernels.scope import Scope
from jax_kernels.target import Target


@dataclass(frozen=True)
class Terms:
    """All that decides a pair's weight, but for its query and key."""

    scale: float
    mask: Expr = TRUE
    modify: Expr = SCORE  # softcap and score_mod, from the scaled score
    keep: Expr = TRUE  # whether dropout keeps the pair
    keep_scale: float = 1.0  # and what it then multiplies the weight by
    in_base_2: bool = False  # saves an accelerator a product for each pair, and costs lse two roundings

    @property
    def exprs(self) -> tuple[Expr, Expr, Expr]:
        return self.mask, self.modify, self.keep

    def with_exprs(self, mask: Expr, modify: Expr, keep: Expr) -> Terms:
        return replace(self, mask=mask, modify=modify, keep=keep)


@dataclass(frozen=True)
class Problem:
    terms: Terms
    scope: Scope
    target: Target
