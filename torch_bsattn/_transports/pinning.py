"""Call a JAX function under options of our own, inside a computation that the user's `jax.jit` will lower.

A plain call would be traced under our options and lowered under theirs. Where the two differ on 64-bit types,
JAX gives constants the wrong width, and the module is invalid. So the call is a primitive, whose rules set them.
It is also lowered as an export would be: otherwise JAX writes a newer Mosaic IR than the pinned libtpu reads.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from torch_bsattn._transports import isolation


def call(fn: Callable[..., Sequence[jax.Array]], arrays: Sequence[jax.Array], *, x64: bool) -> list[jax.Array]:
    """`fn(*arrays)`, which JAX cannot differentiate. `fn` may be traced again, and closes over no tracer."""
    return _pinned.bind(*varying_alike(arrays), fn=fn, x64=x64)


def varying_alike(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Inside a user's `shard_map`, each then varies over all axes that any does. Elsewhere nothing changes."""
    return core.standard_insert_pvary(*arrays)  # type: ignore[no-any-return]


def _with_options(rule: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*args: Any, fn: Any, x64: bool) -> Any:
        with isolation.default_options(), config.enable_x64(x64), config._check_vma(False):
            return rule(fn, *args)

    return wrapped


def _unvarying(types: Sequence[Any]) -> list[Any]:
    """Neither loops nor Pallas would take a constant for a value that varies, so `fn` is not told."""
    return [kind.update(vma=frozenset()) for kind in types]


def _result_types(fn: Callable[..., Any], *types: Any) -> list[Any]:
    varying = frozenset().union(*(kind.vma for kind in types))
    return [kind.update(vma=varying) for kind in jax.make_jaxpr(fn)(*_unvarying(types)).out_avals]


def _lowered(fn: Callable[..., Any], context: Any, *values: Any) -> Any:
    module = context.module_context
    parameters = dataclasses.replace(module.lowering_parameters, for_export=True)
    types = {"avals_in": _unvarying(context.avals_in), "avals_out": _unvarying(context.avals_out)}
    context = context.replace(module_context=module.replace(lowering_parameters=parameters), **types)
    return mlir.lower_fun(fn)(context, *values)


def _batched(arrays: Sequence[jax.Array], axes: Sequence[int | None], *, fn: Any, x64: bool) -> tuple[Any, list[int]]:
    results = call(jax.vmap(fn, tuple(axes)), arrays, x64=x64)
    return results, [0] * len(results)


_pinned = Primitive("bsattn_call")
_pinned.multiple_results = True
_pinned.def_impl(_with_options(lambda fn, *arrays: list(fn(*arrays))))
_pinned.def_abstract_eval(_with_options(_result_types))
mlir.register_lowering(_pinned, _with_options(_lowered))
batching.primitive_batchers[_pinned] = _batched  # type: ignore[assignment]
