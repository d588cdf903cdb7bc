"""Runs torch code on shapes alone, and keeps a tape from which any value can be worked out if it is asked for.

Every tensor that the code touches gets a twin on `meta`, so nothing of the caller's is written, and the library takes
the paths that it takes on a TPU. Its operators run for real on the twins, down to the transport in `meta.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_bsattn import _compat

_META, _CPU = torch.device("meta"), torch.device("cpu")
_READS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten


class Entry(NamedTuple):
    function: Callable[..., Any]  # gives the results from tensors on the CPU
    arguments: Any  # (args, kwargs)
    results: list[Tensor]
    written: set[int]  # the storages that it makes or changes


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _is_plain(tensor: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_wrapped and tensor.layout == torch.strided


def unwrapped(tensor: Tensor) -> Tensor:
    """Without the layers of `vmap` and `grad`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


@contextlib.contextmanager
def untaped() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _compat.real_tensors():
        yield


def _begin_autocast(
    self: Any, device_type: str, *args: Any, _init: Any = torch.autocast.__init__, **kwargs: Any
) -> None:
    """Models write `torch.autocast(x.device.type)`, which torch refuses for meta."""
    _init(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.entries: list[Entry] = []
        self.operators = 0  # of the library's that are running
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the tensor, to keep that id, and its twin
        self._writers: dict[int, list[int]] = {}  # of each storage, the numbers of the entries

    def run(self, fn: Callable[..., object], *args: Any) -> object:
        with mock.patch.object(torch.autocast, "__init__", _begin_autocast), self, _Twinning(self):
            return fn(*(self.twin(x) if isinstance(x, Tensor) else x for x in args))

    def on_step(self, func: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
        """One of ATen's operators has run."""

    def on_call(self, results: Any) -> None:
        """One of the library's has, and autograd has seen it."""

    def twin(self, tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            if not _is_plain(tensor) or (tensor.is_meta and storage(tensor) in self._writers):
                return tensor
            if id(tensor) not in self._twins:
                with untaped():
                    strides = tensor.stride() if tensor.device.type in ("cpu", "cuda", "meta") else None
                    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)
                    twin = twin if strides is None else twin.new_empty_strided(tensor.shape, strides)
                    self.record(functools.partial(_values_of, tensor), ((), {}), [twin])
                    self._twins[id(tensor)] = tensor, twin.requires_grad_(tensor.requires_grad)
            return self._twins[id(tensor)][1]

    def record(
        self, function: Callable[..., Any], arguments: Any, results: Sequence[Tensor], changed: Any = ()
    ) -> None:
        written = {*map(storage, results)} - {*map(storage, tensors_in(arguments))} | {*map(storage, changed)}
        for key in written:
            self._writers.setdefault(key, []).append(len(self.entries))
        if written:  # aliases keep the shapes of this moment
            arguments, results = tree_map_only(Tensor, Tensor.detach, (arguments, list(results)))
            self.entries.append(Entry(function, arguments, list(results), written))

    def identity(self, tensor: Tensor) -> Hashable:
        """Equal for two tensors that hold the same now."""
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        return self._writers[storage(tensor)][-1], storage(tensor), tensor.storage_offset(), tensor.shape, *strides

    def value(self, tensor: Tensor, moment: int | None = None) -> Tensor:
        """What a twin held, on the CPU, when the tape was `moment` entries long."""
        with untaped(), torch.no_grad(), _compat.vmap_on_and_autocast_off(), torch.random.fork_rng(devices=[]):
            wanted, needed = {storage(tensor)}, []
            for entry in reversed(self.entries[:moment]):
                if entry.written & wanted:
                    needed.append(entry)
                    wanted |= {*map(storage, tensors_in(entry.arguments))}
            memory: dict[int, Any] = {}

            def real(twin: Tensor) -> Tensor:
                if storage(twin) not in memory:
                    memory[storage(twin)] = torch.UntypedStorage(twin.untyped_storage().nbytes(), device=_CPU)
                blank = torch.empty(0, dtype=twin.dtype, device=_CPU)
                return blank.set_(memory[storage(twin)], twin.storage_offset(), twin.shape, twin.stride())

            for function, arguments, results, written in reversed(needed):
                torch.default_generator.manual_seed(self._writers[min(written)][0])  # the same draws at each asking
                args, kwargs = tree_map_only(Tensor, real, arguments)
                kwargs = {**kwargs, "device": _CPU} if kwargs.get("device") else kwargs
                for twin, result in zip(results, tensors_in(function(*args, **kwargs)), strict=True):
                    once = tuple(slice(None if stride else 1) for stride in twin.stride())
                    real(twin)[once].copy_(result[once])
            return real(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if set(types) - {Tensor}:  # such as a nested tensor, which comes back with its parts
            return NotImplemented
        with torch._C.DisableTorchFunction():
            is_drawn = torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("device") != _META
            if not tensors_in((args, kwargs)) and (is_drawn or "device" not in kwargs):
                return func(*args, **kwargs)
            args, kwargs = tree_map_only(Tensor, self.twin, (args, kwargs))
            if func.namespace == "torch_bsattn":
                return self._run_operator(func, args, kwargs)
            return self._run(func, args, {**kwargs, "device": _META} if kwargs.get("device") else kwargs)

    def _run_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Its own code, which `meta` would skip."""
        self.operators += 1
        try:
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        finally:
            self.operators -= 1

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            results = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):
            if _NEEDS_VALUES.isdisjoint(func.tags):
                raise
            args, kwargs = tree_map_only(Tensor, self.value, (args, kwargs))
            return tree_map_only(Tensor, self.twin, func(*args, **kwargs))
        parameters = func._schema.arguments
        given = {**dict(zip((x.name for x in parameters), args, strict=False)), **kwargs}
        changed = tensors_in([given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write])
        if torch.Tag.inplace_view in func.tags:
            changed = []
        if func.overloadpacket in BY_SHAPE_ALONE:  # only the shape of its tensor matters
            self.record(functools.partial(_like, func, args, kwargs), ((), {}), tensors_in(results))
        else:
            self.record(func, (args, kwargs), tensors_in(results), changed)
        self.on_step(func, tensors_in((args, kwargs)), tensors_in(results))
        return results


BY_SHAPE_ALONE = {
    getattr(_aten, name)
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"new_{kind}", f"{kind}_like", "new_empty_strided")
}


def _like(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **{**kwargs, "device": _CPU})


def _values_of(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise ValueError(
            f"a value is needed that depends on a meta tensor of shape {list(tensor.shape)}; pass real tensors for all "
            "that a mask, a length or a coordinate is made from."
        )
    return tensor.detach().cpu()


class _Twinning(TorchFunctionMode):
    """Swaps the twins in above autograd, so that gradients go to them too."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._tape in _get_current_dispatch_mode_stack():
            args, kwargs = tree_map_only(Tensor, self._tape.twin, (args, kwargs))
            if func in _READS:
                held = self._tape.value(args[0])
                with untaped():
                    return func(held, *args[1:], **kwargs)
        results = func(*args, **kwargs)
        if str(func).startswith("torch_bsattn."):  # an exported program holds the operator alone
            self._tape.on_call(results)
        return results
