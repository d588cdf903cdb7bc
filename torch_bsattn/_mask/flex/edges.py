"""The nodes of a graph whose floats must have torch's last bits."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from torch_bsattn import _compat
from torch_bsattn._mask.flex import functions, rules
from torch_bsattn._mask.flex.graph import Graph, example

_MAY_CANCEL = (*functions.PERIODIC, "dot", "mv", "mm", "bmm", "dist")


def where_bits_matter(source: Graph, is_mask: bool) -> tuple[set[fx.Node], set[fx.Node]]:
    """(the edges and the nodes that lead to them, the float64 sums and the float64 nodes that lead to those).

    At an edge, such as a comparison, a last bit can change the result by a whole step. One that reads the score does
    not count, since the score's own last bits are not torch's.
    """

    def dtypes(*nodes: fx.Node) -> set[torch.dtype]:
        return {x.dtype for x in _compat.tree_leaves(list(map(example, nodes))) if isinstance(x, Tensor)}

    at_edges, in_sums = set(), set()
    for node in reversed(source.nodes):
        op, inputs = rules.name_of(node), node.all_input_nodes
        has_functions = not is_mask and source.is_pairwise(node)  # else torch makes those calls
        is_stepped = op in rules.STEPPED or node.kwargs.get("rounding_mode")
        is_stepped = is_stepped or (has_functions and op in functions.STEPPED)
        is_edge = is_stepped or not any(dtype.is_floating_point for dtype in dtypes(node))
        adds_a_score = any("score" in source.reads[used] and torch.float64 not in dtypes(used) for used in inputs)
        may_cancel = (op in rules.SUMS and not adds_a_score) or (has_functions and op in _MAY_CANCEL)
        if (is_edge and "score" not in source.reads[node]) or node in at_edges:
            at_edges.update([node, *inputs])
        elif node in in_sums or ((is_edge or may_cancel) and torch.float64 in dtypes(node, *inputs)):
            in_sums.update([node, *(used for used in inputs if torch.float64 in dtypes(used))])
    return at_edges, in_sums
