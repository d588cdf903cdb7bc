"""Use JAX without starting its backends and without depending on its user's configuration.

JAX's first operation starts every backend that it can find, which on a TPU host takes the chip from
torch. Restricting `jax_platforms` would prevent that, but for the whole process and for good, and
torch_xla's own Pallas kernels and torchax need JAX to see the TPU. So we keep a client of our own, and
show it to JAX as the only backend for as long as we work, unless JAX has been started by someone else.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from jax._src import cloud_tpu_init, config, mesh, xla_bridge
from jax._src.lib import xla_client

from jax_kernels import compat
from jax_kernels.target import Target

# All of these are thread-local, and change what a function traces to.
_TRACING_DEFAULTS: tuple[tuple[Any, Any], ...] = (
    (config.enable_x64, False),
    (config.default_matmul_precision, None),
    (config.numpy_rank_promotion, "allow"),
    (config.numpy_dtype_promotion, "standard"),
    (config.default_prng_impl, "threefry2x32"),
    (config.threefry_partitionable, True),
    (config.disable_jit, False),
    (config.debug_nans, False),
    (config.debug_infs, False),
    (config.transfer_guard, "allow"),
)

_mesh_options: Any = mesh if hasattr(mesh, "device_context") else config  # they moved

_lock = threading.RLock()
_borrowers = 0
_lowering_threads = 0
_has_lost_threads = False
_IS_TPU_HOST = cloud_tpu_init.running_in_cloud_tpu_vm


@functools.cache
def _cpu_client() -> Any:
    # Every result is awaited at once, so a hop to a dispatch thread would only add latency.
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1)


def _after_fork() -> None:
    global _has_lost_threads, _lock
    _has_lost_threads = bool(_cpu_client.cache_info().currsize or xla_bridge._backends)
    _lock = threading.RLock()  # a thread that is gone may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def cpu_device() -> Any:
    """The host, as a device of our own client."""
    with _lock:
        return _cpu_client().local_devices()[0]


@contextlib.contextmanager
def backends_held_back() -> Iterator[None]:
    """Inside, JAX starts no backend. Afterwards it is as free to start them as it was before."""
    global _borrowers
    with _lock, xla_bridge._backend_lock:
        borrowing = _borrowers > 0 or not xla_bridge._backends
        if borrowing:
            _borrowers += 1
            xla_bridge._backends["cpu"] = xla_bridge._default_backend = _cpu_client()
    try:
        yield
    finally:
        if borrowing:
            with _lock:
                _borrowers -= 1
                if not _borrowers:
                    _forget_backends()


def _forget_backends() -> None:
    with xla_bridge._backend_lock:
        xla_bridge._backends.clear()
        xla_bridge._default_backend = None
    for lookup in (xla_bridge.get_backend, xla_bridge.local_devices, xla_bridge.process_count):
        lookup.cache_clear()  # type: ignore[attr-defined]


@contextlib.contextmanager
def _libtpu_taken_as_current() -> Iterator[None]:
    """On a TPU host, JAX reads libtpu's age from its default backend, and takes our CPU client for too old.

    Inside, it lowers as it does on any other host. `libtpu.check_versions` makes the check in its place.
    """
    global _lowering_threads
    with _lock:
        _lowering_threads += 1
        cloud_tpu_init.running_in_cloud_tpu_vm = False
    try:
        yield
    finally:
        with _lock:
            _lowering_threads -= 1
            cloud_tpu_init.running_in_cloud_tpu_vm = _IS_TPU_HOST and not _lowering_threads


@contextlib.contextmanager
def running() -> Iterator[None]:
    """The context in which to compile for a client of our own, and to run on it."""
    if _has_lost_threads:
        raise RuntimeError(
            "this process was forked from one that had used JAX, as torch_bsattn does, and would wait for ever for "
            'threads that a fork does not copy; start workers with "spawn", as in '
            '`DataLoader(..., multiprocessing_context="spawn")`. A forked worker can still build masks.'
        )
    with backends_held_back(), config.debug_nans(False), config.debug_infs(False), config.disable_jit(False):
        yield


@contextlib.contextmanager
def default_options() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_libtpu_taken_as_current())
        for option, value in _TRACING_DEFAULTS:
            stack.enter_context(option(value))
        yield


@contextlib.contextmanager
def tracing(target: Target | None = None, device: Any = None) -> Iterator[None]:
    """The context in which to trace, lower and compile. Eager work goes to `device`, or to the host."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(backends_held_back())
        stack.enter_context(default_options())
        stack.enter_context(config.default_device(device or cpu_device()))
        for option, value in (  # these two undo the user's jax.set_mesh
            (_mesh_options.device_context, mesh.empty_concrete_mesh),
            (_mesh_options.abstract_mesh_context_manager, compat.abstract_mesh(target)),
        ):
            stack.callback(option.set_local, option.swap_local(value))
        yield
