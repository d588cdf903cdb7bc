"""What a backend is, the table of those that have kernels, and the choice among them."""

from __future__ import annotations

import importlib
from typing import Annotated, Protocol, runtime_checkable

from jax_kernels.arrays import Array
from jax_kernels.problem import Problem
from jax_kernels.records import Cotangents, Gradients, Inputs, Saved
from jax_kernels.target import Target

# name: (package, the platform that it is tuned for)
BACKENDS = {
    "pallas_tpu": ("jax_kernels.backends.tpu", "tpu"),
    "pallas_gpu": ("jax_kernels.backends.gpu", "cuda"),
    "xla": ("jax_kernels.backends.xla", "cpu"),
}
_GPU_HEAD_BYTES = 1024  # of one token; the least tiles of a wider head overflow most GPUs' shared memory


class Backend(Protocol):
    """No array is empty. Results are in `problem.result_dtype`, or in float32."""

    def forward(self, problem: Problem, inputs: Inputs) -> Saved: ...

    def backward(self, problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents) -> Gradients:
        """Without the sinks' gradient. The `operands` are the float32 gradients of the problem's learned tables."""


@runtime_checkable
class Kernels(Backend, Protocol):
    """A package's module `attention`."""

    GATHERS: bool  # it reads keys at any address, and biases by any index

    def decodes(self, problem: Problem, inputs: Inputs) -> bool:
        """Whether its forward reads this cache where it lies, and passes over each key that no query attends to."""

    def list_cost(self, problem: Problem, inputs: Inputs) -> float:
        """Of a pair in `problem.lists`, in pairs of a masked tile; infinite if it cannot walk them."""


@runtime_checkable
class Matmuls(Protocol):
    """A package's module `matmul`. Both products accumulate in float32, and return their inputs' dtype.

    `rows` and `cols` are int32, unsorted, with repeats, and no size is 0. `cols` is always in range. A row equal to the
    number of rows marks a tile without effect: `multiply` skips it, whatever it holds, and `sample` gives zeros.
    """

    def tile_side(self, side: int) -> int:
        """That of the tiles which a block's side is cut, or padded, into."""

    def multiply(
        self, tiles: Annotated[Array, "n tm tk"], rows: Array, cols: Array, dense: Annotated[Array, "C tk N"],
        num_rows: int, target: Target,
    ) -> Annotated[Array, "num_rows tm N"]: ...  # fmt: skip

    def sample(
        self, left: Annotated[Array, "R tm K"], right: Annotated[Array, "C tn K"], rows: Array, cols: Array,
        target: Target,
    ) -> Annotated[Array, "n tm tn"]: ...  # fmt: skip


def name(backend: str, target: Target, head_bytes: int = 0) -> str:
    """With "auto", that of the backend tuned for the target, if a head of this size fits its kernels."""
    if backend != "auto":
        return backend
    if target.platform == "cuda" and head_bytes > _GPU_HEAD_BYTES:
        return "xla"
    return next((name for name, (_, home) in BACKENDS.items() if home == target.platform), "xla")


def attention(name: str) -> Kernels:
    return importlib.import_module(f"{BACKENDS[name][0]}.attention")  # type: ignore[return-value]


def matmuls(backend: str, target: Target) -> Matmuls:
    return importlib.import_module(f"{BACKENDS[name(backend, target)][0]}.matmul")  # type: ignore[return-value]
