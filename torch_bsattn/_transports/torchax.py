"""torchax tensors, which are JAX arrays already. JAX owns the chip, and may be tracing or differentiating."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import torch
import torchax
from jax._src import config
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchax.ops import mappings

from jax_kernels.target import Target
from torch_bsattn._transports import libtpu, pinning
from torch_bsattn._transports.signature import (
    CACHE_SIZE,
    JaxFunction,
    Signature,
    abstract_arrays,
    bind,
    signature_of,
)


def target(tensor: torch.Tensor) -> Target:
    return _backend_target(jax.default_backend())


@functools.cache
def _backend_target(backend: str) -> Target:
    if backend == "tpu":
        libtpu.check_versions()
        return Target("tpu", libtpu.attached_chip())
    return Target("cuda" if backend == "gpu" else "cpu")


def partitions() -> int:
    """JAX shows a traced function no sharding, so only a call that is given its mesh is divided."""
    return 1


def check_can_shard() -> None:
    """It always can."""


def default_mesh() -> NoReturn:
    raise ValueError("partition_spec names the axes of a mesh, but there is none; pass mesh=, a jax.sharding.Mesh.")


def call(
    fn: JaxFunction, static: Hashable, target: Target, tensors: Sequence[torch.Tensor], devices: tuple[int, ...] = ()
) -> tuple[torch.Tensor, ...]:
    jitted = _jit(fn, static, target, signature_of(tensors), devices)
    return _tensors(tuple(pinning.call(jitted, _arrays(tensors), x64=False)))


@functools.lru_cache(CACHE_SIZE)
def _jit(fn: JaxFunction, static: Hashable, target: Target, signature: Signature, devices: tuple[int, ...]) -> Any:
    abstract_arrays(signature)  # refuses the dtypes that JAX would narrow
    jitted = jax.jit(bind(fn, static, target))
    # Pinned from within too, since a call outside any `jax.jit` is lowered by this one.
    return jax.jit(lambda first, *others: pinning.call(jitted, (_spread(first, devices), *others), x64=False))


def _spread(array: jax.Array, devices: tuple[int, ...]) -> jax.Array:
    """Ties the computation to these devices, and leaves the array's sharding as it is."""
    if not devices:
        return array
    by_id = {device.id: device for device in jax.devices()}
    mesh = jax.sharding.Mesh([by_id[number] for number in devices], "devices")
    spec = jax.sharding.PartitionSpec(*[jax.sharding.PartitionSpec.UNCONSTRAINED] * array.ndim)
    return jax.lax.with_sharding_constraint(array, jax.sharding.NamedSharding(mesh, spec))


def apply(function: Any, *args: Any) -> Any:
    """`function.apply(*args)`, whose backward both `.backward()` and `jax.grad` use."""
    return _Differentiable.apply(function, *args)


def call_operator(operator: Any, *args: Any) -> Any:
    """A custom operator that has no gradient."""
    args = jax.tree.map(lambda x: _tensors(jax.lax.stop_gradient(x.jax())) if hasattr(x, "jax") else x, args)
    with _operators_inlined():
        return operator(*args)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, *args: Any) -> Any:
        slots = [index for index, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        constants = [None if index in slots else arg for index, arg in enumerate(args)]
        context = _Context()

        def inputs_of(arrays: Sequence[jax.Array]) -> tuple[Any, ...]:
            tensors = dict(zip(slots, _tensors(arrays), strict=True))
            return tuple(tensors.get(index, constant) for index, constant in enumerate(constants))

        def results(*arrays: jax.Array) -> Any:
            with _operators_inlined():
                return _arrays(function.forward(*inputs_of(arrays)))

        def residuals(arrays: Sequence[jax.Array], outputs: Any) -> Any:
            with _operators_inlined():
                function.setup_context(context, inputs_of(arrays), _tensors(outputs))
            return _arrays(vars(context).pop("saved_tensors", ()))

        def gradients(are_wanted: Sequence[bool], saved: Any, cotangents: Any) -> tuple[Any, ...]:
            restored = copy.copy(context)
            restored.needs_input_grad = are_wanted
            restored.saved_tensors = _tensors(saved)
            with _operators_inlined():
                return _arrays(function.backward(restored, *jax.tree.leaves(_tensors(cotangents))))

        def jax_forward(*primals: Any) -> tuple[Any, Any]:
            arrays = [primal.value for primal in primals]
            outputs = results(*arrays)
            # As a tree's keys, since a residual's leaves become arrays.
            wanted = {index: None for index, primal in zip(slots, primals, strict=True) if primal.perturbed}
            return outputs, (wanted, residuals(arrays, outputs))

        def jax_backward(kept: Any, given: Any) -> tuple[Any, ...]:
            wanted, saved = kept
            cotangents = jax.tree.map(
                lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, given
            )
            every = gradients([index in wanted for index in range(len(constants))], saved, cotangents)
            return tuple(every[index] for index in slots)

        differentiable = jax.custom_vjp(results)
        differentiable.defvjp(jax_forward, jax_backward, symbolic_zeros=True)
        arrays = pinning.varying_alike(_arrays([args[index] for index in slots]))
        outputs = differentiable(*arrays)
        ctx.gradients = functools.partial(gradients, ctx.needs_input_grad[1:], residuals(arrays, outputs))
        return _tensors(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        return None, *_tensors(ctx.gradients(_arrays(cotangents)))


class _Context:
    """Stands for autograd's `ctx`."""

    needs_input_grad: Sequence[bool]

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.saved_tensors = tensors


class _InlineOperators(TorchFunctionMode):
    """Runs the body of a custom operator in its place, since torchax dispatches none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        definition = OPDEFS.get(func.name()) if isinstance(func, torch._ops.OpOverload) else None
        if definition is None:
            return func(*args, **(kwargs or {}))
        return _with_int64(functools.partial(definition._init_fn, **(kwargs or {})), args)


class _UnbatchFirst(TorchFunctionMode):
    """Lets torch.vmap unwrap its tensors before torchax sees them, since it takes them for the CPU's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_batched = any(map(torch._C._functorch.is_batchedtensor, tensors))
        with torch._C.DisableTorchFunction() if is_batched else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))


class _CastNumbers(TorchDispatchMode):
    """torch.vmap casts a Python number as it would a tensor, which torchax cannot."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._to_copy.default and not isinstance(args[0], torch.Tensor):
            return _tensors(jnp.asarray(args[0], mappings.t2j_dtype(kwargs["dtype"])))
        return func(*args, **(kwargs or {}))


def _with_int64(body: Callable[..., Any], args: Sequence[Any]) -> Any:
    """An operator's body expects torch's meaning of int64, whatever the user has told JAX."""
    leaves, structure = jax.tree.flatten(args)
    arrays = {index: leaf.jax() for index, leaf in enumerate(leaves) if hasattr(leaf, "jax")}

    def on_arrays(*arrays_in_order: jax.Array) -> Any:
        tensors = dict(zip(arrays, _tensors(arrays_in_order), strict=True))
        filled = [tensors.get(index, leaf) for index, leaf in enumerate(leaves)]
        return _arrays(body(*jax.tree.unflatten(structure, filled)))

    with config.enable_x64(True), _UnbatchFirst(), _CastNumbers():
        jaxpr, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(*arrays.values())
    results = pinning.call(jaxpr_as_fun(jaxpr), list(arrays.values()), x64=True)
    return _tensors(jax.tree.unflatten(jax.tree.structure(shapes), results))


@contextlib.contextmanager
def _operators_inlined() -> Iterator[None]:
    environment = torchax.default_env()
    enabled = environment.enabled
    try:
        with environment, _InlineOperators(), torch.no_grad():
            environment.enabled = False  # else torchax makes meta tensors its own
            yield
    finally:
        environment.enabled = enabled


def _arrays(tensors: Any) -> Any:
    return jax.tree.map(lambda tensor: tensor.jax(), tensors)


def _tensors(arrays: Any) -> Any:
    return jax.tree.map(lambda array: torchax.tensor.Tensor(array, torchax.default_env()), arrays)
