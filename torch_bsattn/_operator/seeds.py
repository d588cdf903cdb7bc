"""The seed of dropout's pattern: drawn from the device's generator, and found again by a recomputation.

Checkpointing runs a forward a second time, during the backward, and restores the generators for it. But
torch's own restores only the CPU's when the tensors are on xla, and either kind can be told to restore none.
So each draw also takes a ticket from the CPU's generator. A recomputation that gets a known ticket is given
that draw's seed, and one that gets another raises.
"""

from __future__ import annotations

import collections
import dataclasses

import torch
from torch import Tensor

from torch_bsattn import _compat, _transports

_REMEMBERED = 1 << 16  # draws; a checkpointed forward may lie this far before its backward


@dataclasses.dataclass
class _Draw:
    xla_state: int | None
    awaits_replay: bool
    ambiguous: bool = False  # the ticket also belongs to an earlier draw that awaits its replay


_draws: collections.OrderedDict[tuple[torch.device, int], _Draw] = collections.OrderedDict()


def draw(device: torch.device) -> Tensor:
    """int32 [2]. It is a value of the graph, so a new one never recompiles."""
    if torch.compiler.is_compiling():  # the compiler does its own recomputing
        return _random_words(device)
    _refuse_sharded_scan(device)
    key = device, _ticket()
    if not _compat.is_in_backward():
        _remember(key, _xla_state(device))
        return _random_words(device)
    return _replay(device, _draws.get(key))


def _refuse_sharded_scan(device: torch.device) -> None:
    """scan traces one layer on fake tensors. Under SPMD it then fails to find the seed that it should vary."""
    if device.type == "xla" and _compat.fake_mode() is not None and _transports.of(device.type).is_spmd():
        raise ValueError(
            "under SPMD, torch_xla's scan gives every layer the same random numbers, so dropout would drop the "
            "same pairs in each; pass dropout_p=0, or call the layers in a loop."
        )


def _random_words(device: torch.device) -> Tensor:
    return torch.randint(0, 2**31 - 1, (2,), dtype=torch.int32, device=device)


def _ticket() -> int:
    with _compat.real_tensors():
        return int(torch.randint(2**62, (), device="cpu"))


def _xla_state(device: torch.device) -> int | None:
    if device.type != "xla":
        return None
    from torch_xla.core import xla_model

    return int(xla_model.get_rng_state(str(device)))


def _remember(key: tuple[torch.device, int], xla_state: int | None) -> None:
    earlier = _draws.pop(key, None)
    if earlier and earlier.awaits_replay and (earlier.ambiguous or earlier.xla_state != xla_state):
        _draws[key] = _Draw(xla_state, awaits_replay=True, ambiguous=True)
    else:
        _draws[key] = _Draw(xla_state, _compat.is_in_checkpoint())
    if len(_draws) > _REMEMBERED:
        _draws.popitem(last=False)


def _replay(device: torch.device, earlier: _Draw | None) -> Tensor:
    if earlier is None:
        raise RuntimeError(
            "attention with dropout is being recomputed in a backward without its forward's random state, "
            "so the gradients would be wrong; checkpoint with preserve_rng_state=True."
        )
    earlier.awaits_replay = False
    if earlier.ambiguous:
        raise RuntimeError(
            "two forwards of attention with dropout began from one state of the CPU's generator and different "
            "states of the xla device's, so their recomputations cannot be told apart; wherever you call "
            "torch.manual_seed, call torch_xla.manual_seed too."
        )
    if earlier.xla_state is None or earlier.xla_state == _xla_state(device):
        return _random_words(device)
    from torch_xla.core import xla_model

    with xla_model.fork_rng(str(device)):
        xla_model.set_rng_state(earlier.xla_state, str(device))
        return _random_words(device)
