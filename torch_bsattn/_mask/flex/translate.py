"""From a graph to one expression for its result.

What can be is spelled out, so that a mask of positions alone is planned on the host, as a built-in one is. A node that
cannot be becomes a `Table` for torch to fill: one value a token if it depends on one side, and else, at the first
boolean that follows, one bit a pair.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from jax_kernels.expr import arithmetic, floats, integers, ranges, typed
from jax_kernels.expr.arithmetic import Arithmetic
from jax_kernels.expr.nodes import FALSE, SCORE, Expr, apply, bare, constant, rewrite, within
from jax_kernels.expr.typed import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INT32, INT64, Typed, Unsupported
from jax_kernels.limits import MAX_LENGTH
from torch_bsattn import _compat
from torch_bsattn._mask.flex import functions, graph, rules, vectors
from torch_bsattn._mask.flex.edges import where_bits_matter
from torch_bsattn._mask.flex.elements import Indexed, each, folded, indexed, selected
from torch_bsattn._mask.flex.graph import Graph, example
from torch_bsattn._mask.flex.script import POSITIONS, ROW, SHORT

WORD = 32
_MOST_CHOICES = 32  # a pairwise read of so few elements is cheaper as selects than as a table of pairs
_MOST_LEARNED_CHOICES = 4
_MAX_DEPTH = 150  # the kernels walk an expression recursively
_CPU = torch.device("cpu")
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in (BOOL, *typed.INTEGERS, *FLOATS)}
_OWN = {side: Expr(side, value=f"own_{side}") for side in ("b", "q", "kv")}


class Table(NamedTuple):
    """A node's value: "whole"; by "tokens", after axes for b, h, q and kv; or as "bits" of keys.

    One that is read for each pair may be large, and is `narrow` where it can be: 16-bit floats are not widened, and an
    int64 that serves as an index saturates in one word.
    """

    kind: str
    node: fx.Node
    is_narrow: bool = False


def varies_with(reads: frozenset[str], moves_b: bool) -> frozenset[str]:
    """Where each token has a `b` of its own, what reads it and no key is worked out for each query."""
    return reads | {"q"} if moves_b and "b" in reads and "kv" not in reads else reads


class Translation:
    """`result` is the expression. `ends` has the least and the greatest value of each position.

    A gradient flows through the nodes `learned` to captured tensors. That adds nodes for slopes, which must change no
    value, so the calls that are `too_deep` are then given, from a translation without it.
    """

    def __init__(
        self,
        source: Graph,
        is_mask: bool,
        ends: Mapping[str, tuple[int, int]],
        learned: Collection[fx.Node] = (),
        too_deep: Collection[fx.Node] = (),
        moves_b: bool = False,
    ) -> None:
        self._moves_b = moves_b
        self._graph, self._is_mask, self._learned = source, is_mask, learned
        self.too_deep = set(too_deep)
        self._at_edges, self._in_sums = where_bits_matter(source, is_mask)
        self.rows: list[int] = []  # how many queries each tensor covers that it indexes by a bare q, or its block
        self._values: dict[fx.Node, Any] = {}
        for node, name in source.arguments.items():
            if name in POSITIONS:
                self._values[node] = np.array(Typed(INT64, (within(Expr(name), *ends[name]),)))
            elif name == ROW:
                self._values[node] = np.array(Typed(INT64, (within(Expr("q", value=ROW), *ends[name]),)))
            else:
                self._values[node] = np.array(Typed(FLOAT32, (SCORE,))) if name == "score" else self._whole(node)
        for node in source.nodes[len(source.arguments) :]:
            try:
                self._values[node] = self._translate(node) if source.reads[node] else None
            except Unsupported as cause:
                self._values[node] = self._left_to_torch(node, cause)
        result = self._elements(source.result).item()
        self.result = Arithmetic(_beyond).cast(result, BOOL if is_mask else FLOAT32).expr

    def condition(self, node: fx.Node | None) -> Expr:
        """Whether any element of a bool node is true, without the parts that the call's sizes decide."""

        def decided(part: Expr) -> Expr | None:
            bounds = ranges.promised(part)
            is_decided = bounds is not None and bounds.low.dtype == BOOL and bounds.low == bounds.high
            return constant(bool(bounds.low)) if bounds and is_decided else None

        parts = [] if node is None else [rewrite(value.expr, decided) for value in self._elements(node).flat]
        return functools.reduce(functools.partial(apply, "or"), parts, FALSE)

    def _arithmetic(self, node: fx.Node) -> Arithmetic:
        is_at_edge, is_replayable = node in self._at_edges, self._is_mask or not self._graph.is_pairwise(node)
        return Arithmetic(_beyond, self._is_mask or is_at_edge or node in self._in_sums, is_at_edge, is_replayable)

    def _translate(self, node: Any) -> Any:
        op, like, first = rules.name_of(node), example(node), node.args[0]
        if op in rules.FILLS:
            return self._literal(graph.call(node, lambda used: _zeros(example(used)), _CPU))
        if self._graph.reads[node] == {"captured"}:
            return self._whole(node) if isinstance(like, Tensor) else Unsupported(op)
        if op == "getitem":
            return _usable(_usable(self._values[first])[node.args[1]])
        if op == "outside":
            return each(functools.partial(self._outside, *node.args[1:]), self._elements(first))
        if op in ("index", "select"):
            return self._index(node, op)
        is_ours = not self._arithmetic(node).is_replayable
        if op in ("embedding", "index_select", "gather", "take") and is_ours:
            return self._look_up(node, op, *node.args)
        if op == "detach" and like.is_floating_point() and isinstance(found := self._values[first], Indexed):
            return Indexed(lambda at: floats.with_slope(found.element(at)), found.shape)
        if op == "detach" and like.is_floating_point():
            return each(floats.with_slope, self._elements(first))
        if op in ("detach", "clone", "alias", "slice", "expand", "to_copy") and _form(like) == _form(example(first)):
            return self._values[first]
        if op == "to_copy":
            result = self._cast(node, self._elements(first), _dtype(like))
        elif op in rules.ELEMENTWISE or (op in functions.ELEMENTWISE and is_ours):
            result = self._elementwise(node, op)
        elif op in vectors.RULES and is_ours:
            result = self._of_vectors(node, op)
        elif op in rules.REDUCTIONS:
            return self._reduce(node, op, *node.args, **node.kwargs)
        elif op in rules.REARRANGEMENTS or (node.target.is_view and op != "as_strided"):
            return self._rearrange(node)
        else:
            raise Unsupported(op)
        if not self._learned and any(limb.depth > _MAX_DEPTH for value in result.flat for limb in value.limbs):
            self.too_deep.add(node)
        if node in self.too_deep:
            raise Unsupported(f"a chain of over {_MAX_DEPTH} operations")
        return result

    def _left_to_torch(self, node: fx.Node, cause: Unsupported) -> Any:
        like, reads = example(node), self._graph.reads[node]
        if not isinstance(like, Tensor) or "score" in reads or like.numel() > SHORT:
            return cause
        if not {"q", "kv"} <= reads:
            return self._by_tokens(node)
        if not self._is_mask or like.dtype != torch.bool or like.numel() != 1:
            return cause
        b, h, q, kv = self._own_positions(node)
        word = Expr("take", (b, h, q, typed.node("floordiv", kv, WORD)), Table("bits", node))
        bit = typed.node("and", typed.node("shr", word, typed.node("and", kv, WORD - 1)), 1)
        return np.array(typed.of(BOOL, "ne", bit, 0)).reshape(like.shape)

    def _elements(self, node: Any) -> np.ndarray:
        """A node's value as an array, if it is short. A constant's is worked out when first asked for."""
        if self._values[node] is None:
            self._values[node] = self._literal(self._graph.run(node, {}, _CPU))
        found = _usable(self._values[node])
        return found.spelled_out() if isinstance(found, Indexed) else found

    def _literal(self, value: Tensor) -> np.ndarray:
        if value.numel() > SHORT or (self._is_mask and value.dtype == torch.float64):
            raise Unsupported(f"a constant of {value.numel()} {value.dtype}")
        return each(lambda number: arithmetic.constant(number, _dtype(value)), np.array(value.tolist(), dtype=object))

    def _take(self, table: Table, indices: Sequence[Expr]) -> Typed:
        if (dtype := _dtype(example(table.node))) == FLOAT64 and self._is_mask:
            raise Unsupported(f"{dtype}")
        if dtype in HALVES and not self._is_mask and Expr("take", tuple(indices)).is_pairwise:
            table = table._replace(is_narrow=True)
        element = arithmetic.take(table, indices, dtype)
        return arithmetic.learned(element) if table.node in self._learned else element

    def _cast(self, node: fx.Node, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        return each(lambda value: self._arithmetic(node).cast(value, dtype), values)

    def _elementwise(self, node: fx.Node, op: str) -> np.ndarray:
        dtype = _dtype(example(node))
        settings: dict[str, Any] = dict(node.kwargs)
        if op in typed.COMPARISONS:
            dtype = _dtype(torch.result_type(*map(example, node.args)))
        if op in functions.PREDICATES:
            dtype = _dtype(example(node.args[0]))
        if op == "nan_to_num":
            settings["dtype"] = dtype
        if op.startswith("clamp"):
            settings["by_tensor"] = any(isinstance(bound, fx.Node) for bound in node.args[1:])
        if dtype in (*HALVES, FLOAT64) and self._arithmetic(node).is_exact and self._arithmetic(node).is_replayable:
            raise Unsupported(f"{dtype}")
        working = FLOAT32 if dtype in HALVES else dtype  # torch rounds only each call's result to 16 bits

        def operand(place: int, given: Any) -> Any:
            if isinstance(given, fx.Node):
                values = self._elements(given)
                is_condition = (op, place) == ("where", 0)
                return values if is_condition else self._cast(node, self._cast(node, values, dtype), working)
            # torch does not round a factor to 16 bits, though vmap does beside a scalar.
            rounded = working if op in ("mul", "div") and example(node).dim() else dtype
            return None if given is None else self._cast(node, np.array(arithmetic.constant(given, rounded)), working)

        def of_elements(*values: Typed) -> Typed:
            do = self._arithmetic(node)
            result = (rules.ELEMENTWISE.get(op) or functions.ELEMENTWISE[op])(do, *values, **settings)
            return result if op in (*typed.COMPARISONS, *functions.PREDICATES) else do.cast(result, dtype)

        return each(of_elements, *(operand(*pair) for pair in enumerate(node.args)))

    def _of_vectors(self, node: fx.Node, op: str) -> np.ndarray:
        like, tensors = example(node), [example(used) for used in node.all_input_nodes]
        dtype = _dtype(torch.promote_types(tensors[0].dtype, tensors[-1].dtype) if op == "bucketize" else like)
        if not all(x.numel() for x in tensors) or like.numel() > SHORT:
            raise Unsupported(f"{op} of no elements, or of over {SHORT},")
        working = FLOAT32 if dtype in HALVES else dtype
        args = [self._cast(node, self._elements(x), working) if isinstance(x, fx.Node) else x for x in node.args]
        result = vectors.RULES[op](self._arithmetic(node), *args, **node.kwargs)
        return self._cast(node, result.reshape(like.shape), _dtype(like))

    def _reduce(self, node: fx.Node, op: str, source: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
        like, do = _compat.tree_leaves(example(node))[0], self._arithmetic(node)
        dtype, fold = _dtype(like), rules.REDUCTIONS[op]
        order_matters = dtype in FLOATS and fold in ("add", "mul") and do.is_exact and do.is_replayable
        if order_matters or not example(source).numel():
            raise Unsupported(op)
        values = self._cast(node, self._elements(source), BOOL if op in ("any", "all") else dtype)
        values = self._cast(node, values, FLOAT32) if dtype in HALVES else values
        values = folded(
            lambda x: do("div", do.fold(fold, x), len(x)) if op == "mean" else do.fold(fold, x), values, dim
        )
        result = self._cast(node, values.reshape(like.shape), dtype)
        return result if like is example(node) else (result, Unsupported(f"the indices of {op}"))

    def _rearrange(self, node: fx.Node) -> Any:
        """Makes the same call on the elements' numbers."""
        if any(isinstance(arg, torch.dtype) for arg in node.args):
            raise Unsupported("a view as another dtype")
        pool: list[Typed] = []

        def numbered(used: fx.Node) -> Tensor:
            pool.extend((values := self._elements(used)).flat)
            return torch.arange(len(pool) - values.size, len(pool)).reshape(values.shape)

        def gathered(numbers: Tensor, like: Tensor) -> np.ndarray:
            return self._cast(node, each(pool.__getitem__, np.array(numbers.tolist(), dtype=object)), _dtype(like))

        numbers, like = graph.call(node, numbered, _CPU), example(node)
        return gathered(numbers, like) if isinstance(like, Tensor) else tuple(map(gathered, numbers, like))

    def _whole(self, node: fx.Node) -> Indexed:
        return self._indexed(Table("whole", node), ())

    def _by_tokens(self, node: fx.Node) -> Indexed:
        return self._indexed(Table("tokens", node), self._own_positions(node))

    def _own_positions(self, node: fx.Node) -> tuple[Expr, ...]:
        reads = varies_with(self._graph.reads[node], self._moves_b)
        return _OWN["b"], Expr("h"), *(_OWN[side] if side in reads else constant(0) for side in ("q", "kv"))

    def _indexed(self, table: Table, positions: Sequence[Expr]) -> Indexed:
        """The node's value, from a table that has an axis for each of `positions` before the value's own."""
        like = example(table.node)
        shape = (*[MAX_LENGTH] * len(positions), *like.shape)

        def element(at: Sequence[Expr]) -> Typed:
            indices = [*positions, *at]
            axes = [] if positions and self._is_mask else self._axes_to_unroll(table, indices, shape)
            return selected(functools.partial(self._take, table), indices or [constant(0)], shape, axes)

        return Indexed(element, tuple(like.shape))

    def _axes_to_unroll(self, table: Table, indices: Sequence[Expr], shape: Sequence[int]) -> list[int]:
        """Short axes to choose along by selects, so that what is left is read once a token."""
        q, kv = ([axis for axis, index in enumerate(indices) if index.reads & {side, "score"}] for side in ("q", "kv"))
        is_block_map = self._is_mask and example(table.node).dtype == torch.bool and len(q) == len(kv) == 1 and q != kv
        if not q or not kv or is_block_map:
            return []
        count, axes = min((math.prod(shape[axis] for axis in axes), axes) for axes in (q, kv))
        if any("score" in index.reads for index in indices):
            if not 0 < count <= _MOST_CHOICES:
                raise Unsupported(f"an index that depends on the score, into over {_MOST_CHOICES} elements,")
            return axes
        if not 0 < count <= _MOST_CHOICES:
            return []
        # Each choice has a gradient of its own. That pays only where it keeps a term by tokens from being one by pairs.
        return [] if table.node in self._learned and q == kv and count > _MOST_LEARNED_CHOICES else axes

    def _index(self, node: fx.Node, op: str) -> Any:
        args: Any = node.args
        table = self._table(args[0], node)
        if op == "select":
            axis = args[1] % len(table.shape)
            return table.at([*[None] * axis, constant(args[2] % table.shape[axis])])
        indices = [
            None if index is None else each(functools.partial(self._wrapped, size), self._elements(index))
            for index, size in zip(args[1], table.shape, strict=False)
        ]
        return table.gathered(indices)

    def _look_up(self, node: fx.Node, op: str, source: fx.Node, *args: Any) -> Any:
        """The operators that are an index by another name."""
        table = self._table(source, node)
        dim, index = args[:2] if op in ("index_select", "gather") else (0, args[0])
        table = table.flattened() if op == "take" or not table.shape else table
        axis = dim % len(table.shape)
        places = each(functools.partial(self._wrapped, table.shape[axis]), self._elements(index))
        if op == "gather":
            grid: list[Any] = [each(constant, numbers.astype(object)) for numbers in np.indices(places.shape)]
            return table.gathered([*grid[:axis], places, *grid[axis + 1 :]])
        found = table.gathered([*[None] * axis, places.reshape(-1) if op == "index_select" else places])
        if op != "embedding" or len(args) < 2 or args[1] < 0:
            return found

        def element(at: Sequence[Expr]) -> Typed:  # the row of `padding_idx` gets no gradient
            value, place = found.element(at), indexed(each(lambda x: Typed(INT64, (x,)), places)).element(at[:-1])
            return arithmetic.where(typed.of(BOOL, "eq", place.expr, args[1]), floats.with_slope(value), value)

        return Indexed(element, found.shape)

    def _table(self, source: fx.Node, reader: fx.Node) -> Indexed:
        """A value of one token, however long, is worked out by torch if the kernels are to index it."""
        found = self._values[source]
        is_long = isinstance(found, Unsupported) and not self._graph.is_pairwise(source)
        if is_long and not self._arithmetic(reader).is_replayable:
            return self._by_tokens(source)
        return found if isinstance(found, Indexed) else indexed(self._elements(source))

    def _in_one_word(self, index: Typed) -> Expr:
        first = bare(index.expr)
        is_pair_read = first.is_take and first.is_pairwise and index.span and not self._is_mask
        if is_pair_read and index.limbs == arithmetic.take(first.value, first.args[1:], INT64).limbs:
            return arithmetic.take(first.value._replace(is_narrow=True), first.args[1:], INT32).expr
        return integers.saturated(integers.wrapped(index))

    def _outside(self, low: int, high: int, index: Typed) -> Typed:
        expr = self._in_one_word(index)
        return typed.of(BOOL, "or", typed.node("lt", expr, low), typed.node("ge", expr, high))

    def _wrapped(self, size: int, index: Typed) -> Expr:
        """A negative index counts from the end."""
        expr = self._in_one_word(index)
        position, block = bare(expr).args if bare(expr).op == "floordiv" else (expr, constant(1))
        if bare(position).op in POSITIONS and block.op == "int" and block.value > 0:
            self.rows += [size * block.value] * (bare(position).op == "q")
            return expr  # a row that a shift makes negative is empty anyway
        if integers.ends(expr)[0] >= 0:
            return expr
        return typed.node("where", typed.node("lt", expr, 0), typed.node("add", expr, size), expr)


def _usable(value: Any) -> Any:
    if isinstance(value, Unsupported):
        raise Unsupported(*value.args)
    return value


def _form(like: Tensor) -> tuple[torch.Size, torch.dtype]:
    return like.shape, like.dtype


def _dtype(like: Any) -> np.dtype[Any]:
    dtype = like if isinstance(like, torch.dtype) else like.dtype
    if dtype not in _DTYPES:
        raise Unsupported(f"{dtype}")
    return _DTYPES[dtype]


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype).expand(like.shape)


def _beyond(dtype: np.dtype[Any]) -> list[int]:
    """What torch makes, on this host, of a float under an integer dtype's range, of one over it, and of NaN."""
    return torch.tensor([-math.inf, math.inf, math.nan], dtype=torch.float32).to(getattr(torch, dtype.name)).tolist()
