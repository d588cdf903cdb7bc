"""A call's arrays by name, and the one way to lay them out in a list and back.

The records hold torch's tensors on one side of a transport and JAX's arrays on the other. A slot may hold None or a
tuple of arrays. Its annotation gives its axes, which tell vmap and sharding how to divide it.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from jax_kernels.arrays import Array


class Inputs(NamedTuple):
    """The key and the value have these axes if they are contiguous. `addressing` has the other ways to store them."""

    query: Annotated[Array, "B H Lq D"]
    key: Annotated[Array, "B Hkv Lkv D"]  # all examples may share one key and value
    value: Annotated[Array, "B Hkv Lkv Dv"]
    sinks: Annotated[Array | None, "H"] = None  # float32
    seed: Annotated[Array | None, "2"] = None  # of dropout, int32
    pages: Annotated[Array | None, "B P"] = None  # the int32 table of the keys' address, if that has one
    operands: Annotated[tuple[Array, ...], "..."] = ()  # what the mask and the score_mod read, by number
    # Of a padded call, the true sizes in int32: of the queries, of the keys, and of each axis of each operand.
    extents: Annotated[Array | None, "N"] = None
    shard: Annotated[Array | None, "3"] = None  # of one shard's call, its numbers along the batch, heads and sequence


class Gradients(NamedTuple):
    """An input is differentiable if it has a slot here, in the same order.

    Each example has its own gradient of the sinks. A backend also gives each its own of a shared key and value.
    """

    query: Annotated[Array, "B H Lq D"]
    key: Annotated[Array, "B Hkv Lkv D"]
    value: Annotated[Array, "B Hkv Lkv Dv"]
    sinks: Annotated[Array | None, "B H"] = None
    operands: Annotated[tuple[Array, ...], "..."] = ()  # of the learned ones alone


class Saved(NamedTuple):
    """What a backend's forward gives and its backward takes: the output, and each query's last `softmax.Running`."""

    out: Annotated[Array, "B H Lq Dv"]
    row_max: Annotated[Array, "B H Lq"]  # float32, as is the sum; both include the sink
    row_sum: Annotated[Array, "B H Lq"]


class Results(NamedTuple):
    out: Annotated[Array, "B H Lq Dv"]
    lse: Annotated[Array, "B H Lq"]  # float32
    row_max: Annotated[Array, "B H Lq"]
    row_sum: Annotated[Array, "B H Lq"]


class Cotangents(NamedTuple):
    d_out: Annotated[Array, "B H Lq Dv"]
    d_lse: Annotated[Array, "B H Lq"]


Record = TypeVar("Record", bound=NamedTuple)

AXES: dict[str, list[str]] = {
    name: annotation.__metadata__[0].split()
    for kind in (Inputs, Results, Cotangents)
    for name, annotation in kind.__annotations__.items()
}
_SEVERAL: list[str] = [name for name in AXES if AXES[name] == ["..."]]


def flatten(*records: Any) -> tuple[str, list[Array]]:
    """(the slot of each array, as words; the arrays). Text can be an argument of a PyTorch operator."""
    slots: list[str] = []
    arrays: list[Array] = []
    for record in records:
        for name in record._fields:
            held = getattr(record, name)
            for array in held if name in _SEVERAL else [] if held is None else [held]:
                slots.append(name)
                arrays.append(array)
    return " ".join(slots), arrays


def unflatten(kind: type[Record], slots: str, arrays: Sequence[Array]) -> Record:
    """The record of this kind, from what `flatten` gave."""
    fields: dict[str, Any] = {}
    for name, array in zip(slots.split(), arrays):  # noqa: B905 - dynamo
        if name in kind._fields:
            fields[name] = (*fields.get(name, ()), array) if name in _SEVERAL else array
    return kind(**fields)  # type: ignore[call-overload]


def differentiable(slots: str, learned: Sequence[int]) -> list[int]:
    """The places of the arrays that have a gradient, in the order in which the backward gives those."""
    names = slots.split()
    operands = [place for place, name in enumerate(names) if name == "operands"]
    others = [place for place, name in enumerate(names) if name in Gradients._fields and name != "operands"]
    return others + [operands[number] for number in learned]
