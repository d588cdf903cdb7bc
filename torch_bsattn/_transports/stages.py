"""Runs a JAX function with collectives as one of several processes, where those are torch's to make.

The function is traced once, and cut at its collectives into *stages*, which the device's transport runs. A stage holds
only what the next collective needs, so an exchange starts as early as it can. It is awaited when its result is read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import torch
from jax._src import core
from torch import Tensor

from jax_kernels.compat import scan_parts
from jax_kernels.target import Target
from torch_bsattn import _transports
from torch_bsattn._transports import collectives, isolation
from torch_bsattn._transports.collectives import Arriving, Peers
from torch_bsattn._transports.signature import (
    CACHE_SIZE,
    JaxFunction,
    Signature,
    abstract_arrays,
    bind,
    signature_of,
)

Held = Tensor | Arriving


def call(
    fn: JaxFunction, static: Hashable, tensors: Sequence[Tensor], ranks: tuple[int, ...], axis: str
) -> list[Tensor]:
    """`axis` is the collectives' name for these ranks, all of which make the same call."""
    program = _traced(fn, static, _transports.target_for(tensors[0]), signature_of(tensors), (axis, len(ranks)))
    return list(map(collectives.arrived, program.run(list(tensors), Peers(ranks), tensors[0].new_zeros(1))))


@functools.lru_cache(CACHE_SIZE)
def _traced(fn: JaxFunction, static: Hashable, target: Target, signature: Signature, axis: tuple[str, int]) -> _Program:
    with isolation.tracing(target):
        return _Program(jax.make_jaxpr(bind(fn, static, target), axis_env=[axis])(*abstract_arrays(signature)))


def _exchanges(eqn: Any) -> bool:
    inner = (x for jaxpr in core.jaxprs_in_params(eqn.params) for x in jaxpr.eqns)
    return eqn.primitive.name in collectives.BY_NAME or any(map(_exchanges, inner))


def stage(static: Callable[..., list[Any]], target: Target, *arrays: Any) -> list[Any]:
    """The last array only says where it runs."""
    return [jax.numpy.asarray(x) for x in static(*arrays[:-1])]


def _function(jaxpr: Any, constants: dict[Any, Any], eqns: list[Any], inputs: list[Any], outputs: list[Any]) -> Any:
    info = jaxpr.debug_info._replace(arg_names=("",) * len(inputs), result_paths=("",) * len(outputs))
    part = core.Jaxpr(list(constants), inputs, outputs, eqns, core.join_effects(*(x.effects for x in eqns)), info)
    return functools.partial(core.eval_jaxpr, part, list(constants.values()))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(x for x in atoms if not isinstance(x, core.Literal)))


class _Program:
    """Its steps are stages, collectives, and the loops and calls that hold some."""

    def __init__(self, traced: Any) -> None:
        jaxpr = getattr(traced, "jaxpr", traced)
        constants = dict(zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True))
        self._inputs, self._outputs = jaxpr.invars, jaxpr.outvars
        self._steps: list[tuple[list[Any], list[Any], Callable[..., Sequence[Held]]]] = []
        waiting = _needed(jaxpr.eqns, jaxpr.outvars)
        for eqn in [*filter(_exchanges, waiting), None]:
            wanted = jaxpr.outvars if eqn is None else eqn.invars
            due = _needed(waiting, wanted)
            done = set(map(id, [*due, eqn]))
            waiting = [x for x in waiting if id(x) not in done]
            later = set(_variables([*wanted, *jaxpr.outvars, *(x for other in waiting for x in other.invars)]))
            made = {x: None for other in due for x in other.outvars}
            outputs = [x for x in made if x in later] + [
                x for x in wanted if isinstance(x, core.Literal) or x in constants
            ]
            inputs = [
                x
                for x in _variables([x for other in due for x in other.invars])
                if x not in made and x not in constants
            ]
            if outputs:
                self._steps.append(
                    (inputs, outputs, functools.partial(_run_stage, _function(jaxpr, constants, due, inputs, outputs)))
                )
            if eqn is not None:
                self._steps.append((eqn.invars, eqn.outvars, _runner(eqn)))
        self._last_read = {id(x): number for number, (inputs, _, _) in enumerate(self._steps) for x in inputs}
        self._last_read |= dict.fromkeys(map(id, self._outputs), len(self._steps))

    def run(self, given: list[Held], peers: Peers, anchor: Tensor) -> list[Held]:
        """It empties `given`, so that each tensor is freed after its last use."""
        held = dict(zip(map(id, self._inputs), given, strict=True))
        given.clear()
        for number, (inputs, outputs, step) in enumerate(self._steps):
            arguments = [held[id(x)] for x in inputs]
            held = {key: x for key, x in held.items() if self._last_read.get(key, 0) > number}
            held.update(zip(map(id, outputs), step(arguments, peers, anchor), strict=True))
        return [held[id(x)] for x in self._outputs]


def _needed(eqns: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    needed, found = set(_variables(wanted)), []
    for eqn in reversed(eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(_variables(eqn.invars))
            found.append(eqn)
    return found[::-1]


def _runner(eqn: Any) -> Callable[..., Sequence[Held]]:
    if (collective := collectives.BY_NAME.get(eqn.primitive.name)) is not None:
        return lambda given, peers, _: [collective(peers, collectives.arrived(x), eqn.params) for x in given]
    inner = _Program(eqn.params["jaxpr"])
    return functools.partial(_run_scan, inner, eqn.params) if eqn.primitive.name == "scan" else inner.run


def _run_stage(static: Hashable, given: list[Held], peers: Peers, anchor: Tensor) -> Sequence[Held]:
    return _transports.call(stage, static, [*map(collectives.arrived, given), anchor])


def _run_scan(body: _Program, params: dict[str, Any], given: list[Any], peers: Peers, anchor: Tensor) -> list[Held]:
    constants, carry, sliced = scan_parts(params, given)
    given.clear()
    count, turns = len(carry), []
    for turn in range(params["length"]):
        carry[:] = [*constants, *carry, *(collectives.arrived(x)[turn] for x in sliced)]
        carry = body.run(carry, peers, anchor)
        turns.append([collectives.arrived(carry.pop(count)) for _ in carry[count:]])
    return [*carry, *(torch.stack(parts) for parts in zip(*turns, strict=True))]
