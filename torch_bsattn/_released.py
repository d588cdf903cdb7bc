"""Opens what earlier releases stored. Every old name and every migration is here, and none may ever go.

Format 1 is that of release 0.1.0: pickled modules and masks, and programs from `torch.export`. Format 2 is that of
release 0.2.0.
"""

from __future__ import annotations

import functools
import json
import sys
import types
from typing import Any

import torch
from torch import Tensor

from jax_kernels import records
from jax_kernels.records import Inputs, Results
from torch_bsattn import _mask
from torch_bsattn._calls.module import BlockSparseAttention
from torch_bsattn._mask import syntax, topk
from torch_bsattn._mask.mask import Mask
from torch_bsattn._mask.operands import Operand
from torch_bsattn._offline.check_tpu import Report
from torch_bsattn._operator import operators
from torch_bsattn._transports import custom_ops


@functools.lru_cache(256)
def _upgraded(source: str) -> str:
    """Format 1 had a node "shift", and in a recorded function a step "stored" for what a write in place left."""

    def visit(node: Any) -> Any:
        match node:
            case ["shift", ["take", operand, *_], inner]:
                return json.loads(syntax.shifted(operand, json.dumps(visit(inner))))
            case {"steps": steps}:
                renamed = [["Tensor.type_as" if name == "stored" else name, *rest] for name, *rest in steps]
                return {**node, "steps": renamed}
            case list():
                return list(map(visit, node))
        return node

    return json.dumps(visit(json.loads(source)))


class _MaskOfFormat1(Mask):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = Mask  # type: ignore[assignment]
        Mask.__init__(self, state["_label"], _upgraded(state["_source"]), state["_operands"], state["_depth"])


# An operand named the function that converts it, and now holds that function's key.
_OLD_MODULES: dict[str, dict[str, Any]] = {
    "_module": {"BlockSparseAttention": BlockSparseAttention},
    "_check_tpu": {"Report": Report},
    "_mask_inputs": {"_without_repeats": "dense"},
    "_flex.record": {"_snapshot": "captured"},
    "_operands": {
        "Operand": Operand,
        "copied": "copy",
        "as_one_word": "one word",
        "as_two_words": "two words",
        "as_offsets": "offsets",
        "as_block_numbers": "block numbers",
    },
}
for _name, _contents in _OLD_MODULES.items():
    sys.modules[f"torch_bsattn.{_name}"] = types.ModuleType(f"torch_bsattn.{_name}")
    vars(sys.modules[f"torch_bsattn.{_name}"]).update(_contents)
vars(_mask)["Mask"] = _MaskOfFormat1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    operands: list[Tensor],
    mask: str,
    score_mod: str,
    scale: float | None,
    softcap: float | None,
    dropout_p: float,
    backend: str,
    placement: str,
    bools: str,
) -> tuple[Tensor, Tensor]:
    """Dropout's seed was the last operand."""
    count = len(operands) - bool(dropout_p)
    seed = operands[count] if dropout_p else None
    slots, tensors = records.flatten(Inputs(query, key, value, sinks, seed, operands=tuple(operands[:count])))
    sources = _upgraded(mask), _upgraded(score_mod)
    static = operators.Static(slots, *sources, scale, softcap, dropout_p, backend, placement, bools[:count])
    results = Results(*operators.forward(tensors, *static))
    return results.out, results.lse


torch.library.define(
    "torch_bsattn::attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor[] operands, str mask, str score_mod, float? scale, "
    "float? softcap, float dropout_p, str backend, str placement, str bools) -> (Tensor, Tensor)",
)
torch.library.impl("torch_bsattn::attention", "CompositeImplicitAutograd", _attention)
torch.library.register_vmap("torch_bsattn::attention", custom_ops.one_by_one(_attention))


def _best_blocks(
    query: Tensor, key: Tensor, k: int, block_size: int, causal: bool,
    per_token: bool = False, pool: str = "mean", per_group: bool = False,
) -> Tensor:  # fmt: skip
    """In formats 1 and 2, `topk_blocks` chose without the rest of its mask."""
    rule = json.dumps([k, block_size, per_token, causal, pool, per_group])
    return topk.choose([query, key], rule, syntax.TRUE, 1, True, "", query.shape[1], query.shape[2])[1].long()  # type: ignore[no-any-return]


torch.library.define(
    "torch_bsattn::best_blocks",
    "(Tensor query, Tensor key, SymInt k, SymInt block_size, bool causal, bool per_token=False, str pool='mean', "
    "bool per_group=False) -> Tensor",
)
torch.library.impl("torch_bsattn::best_blocks", "CompositeImplicitAutograd", _best_blocks)
