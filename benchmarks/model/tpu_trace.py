"""What each Pallas launch of a function does at every grid step: its branches, trips and block copies.

Only scalars decide these, so the index maps and the scalar part of the kernel are replayed on the real
prefetched tables, for all steps at once. No kernel runs, and no kernel has to describe itself.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

VREG_BYTES = 4096


@dataclass
class Branch:
    """A kernel's body, one arm of a condition in it, or the body of a loop in it."""

    kind: str  # "kernel", "if" or "loop"
    runs: np.ndarray  # [steps]: how often it runs in each grid step
    registers: dict[Hashable, float] = field(default_factory=dict)  # vector registers made, by equation
    has_matmul: bool = False
    children: dict[Hashable, Branch] = field(default_factory=dict)

    def enter(self, key: Hashable, kind: str, active: np.ndarray) -> Branch:
        child = self.children.setdefault(key, Branch(kind, np.zeros_like(self.runs)))
        child.runs += active
        return child


@dataclass
class Launch:
    name: str
    result_shapes: list[tuple[int, ...]]
    has_grid_loop: bool
    body: Branch
    bytes_in: np.ndarray  # [steps]: fetched for this step, during the one before
    bytes_out: np.ndarray  # [steps]: written back after this step, during the next
    bytes_waited: np.ndarray  # [steps]: single-buffered blocks, whose copies overlap nothing


@dataclass
class _Table:
    """A reference to known values: `origin` is its block's corner, and `axes` those not squeezed."""

    values: np.ndarray
    origin: Sequence[Any]
    axes: Sequence[int]

    @classmethod
    def whole(cls, values: np.ndarray) -> _Table:
        return cls(values, [0] * values.ndim, range(values.ndim))

    def read(self, indices: Sequence[Any]) -> np.ndarray:
        at = list(self.origin)
        for axis, index in zip(self.axes, indices, strict=True):
            at[axis] = at[axis] + np.asarray(index)
        # Steps that skip this read may hold any index.
        return self.values[tuple(np.clip(i, 0, n - 1) for i, n in zip(at, self.values.shape, strict=True))]


def _open(jaxpr: Any) -> tuple[Any, list[Any]]:
    return (jaxpr.jaxpr, list(jaxpr.consts)) if hasattr(jaxpr, "consts") else (jaxpr, [])


def _bind_inputs(closed: Any, args: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
    jaxpr, consts = _open(closed)
    return jaxpr, dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=False))


def _read(env: dict[Any, Any], variables: Sequence[Any]) -> list[Any]:
    """None stands for a value that depends on data we do not have."""
    return [np.asarray(v.val, v.aval.dtype) if hasattr(v, "val") else env.get(v) for v in variables]


def _callee(eqn: Any) -> Any:
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))


def _scan_parts(eqn: Any, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's constants, carry and scanned inputs."""
    if "num_consts" in eqn.params:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    else:
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    return list(args[:consts]), list(args[consts : consts + carry]), list(args[consts + carry :])


class _Replay:
    """Evaluates the scalars of a kernel or an index map; each is an array over the grid's steps."""

    def __init__(self, grid: Sequence[int], hidden_axes: Sequence[int]) -> None:
        self.steps = math.prod(grid)
        self.grid = grid
        self.ids = [i.astype(np.int32) for i in np.unravel_index(np.arange(self.steps), grid or (1,))]
        self.ids = self.ids[: len(grid)]
        self.axes = [axis for axis in range(len(grid)) if axis not in hidden_axes]  # vmap hides its own

    def start(self, jaxpr: Any, args: Sequence[Any]) -> tuple[Branch, list[Any]]:
        body = Branch("kernel", np.ones(self.steps, np.int64))
        return body, self.run(jaxpr, args, np.ones(self.steps, bool), body, ())

    def run(self, closed: Any, args: Sequence[Any], active: np.ndarray, at: Branch, path: tuple) -> list[Any]:
        jaxpr, env = _bind_inputs(closed, args)
        for position, eqn in enumerate(jaxpr.eqns):
            inputs, key = _read(env, eqn.invars), (*path, position)
            if eqn.primitive.name in ("cond", "while", "scan"):
                outputs = getattr(self, f"_{eqn.primitive.name}")(eqn, inputs, active, at, key)
            elif _callee(eqn) is not None:
                outputs = self.run(_callee(eqn), inputs, active, at, key)
            else:
                outputs = [self._primitive(eqn, inputs, at, key)]
            env.update(zip(eqn.outvars, outputs, strict=False))
        return _read(env, jaxpr.outvars)

    def _primitive(self, eqn: Any, inputs: list[Any], at: Branch, key: tuple) -> Any:
        name = eqn.primitive.name
        if name == "dma_start":
            raise NotImplementedError("the model prices the grid's own block copies, not a kernel's DMAs")
        aval = eqn.outvars[0].aval if len(eqn.outvars) == 1 else None
        if aval is None or aval.shape:
            at.registers[key] = aval.size * aval.dtype.itemsize / VREG_BYTES if aval is not None else 0
            at.has_matmul |= name == "dot_general"
            return None
        if name == "program_id":
            return self.ids[self.axes[eqn.params["axis"]]]
        if name == "num_programs":
            return np.int32(self.grid[self.axes[eqn.params["axis"]]])
        if any(x is None for x in inputs):
            return None
        if name == "multiple_of":
            return inputs[0]
        if name == "get":
            indexers = eqn.params["tree"].unflatten(inputs[1:])
            return inputs[0].read(indexers[0].indices if indexers else ())
        if not inputs or any(isinstance(x, _Table) for x in inputs):
            return None
        return np.asarray(eqn.primitive.bind(*(np.broadcast_to(x, self.steps) for x in inputs), **eqn.params))

    def _cond(self, eqn: Any, inputs: list[Any], active: np.ndarray, at: Branch, key: tuple) -> list[Any]:
        index, *args = inputs
        outputs = None
        for arm, jaxpr in reversed(list(enumerate(eqn.params["branches"]))):  # in the order of the code
            taken = active if index is None else active & (index == arm)  # unknown: charge every arm
            inner = at.enter((key, arm), "if", taken) if _open(jaxpr)[0].eqns else at
            results = self.run(jaxpr, args, taken, inner, key)
            outputs = results if outputs is None else _select(taken, results, outputs)
        return [] if index is None or outputs is None else outputs

    def _while(self, eqn: Any, inputs: list[Any], active: np.ndarray, at: Branch, key: tuple) -> list[Any]:
        n_test, n_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        test_args, body_args, carry = inputs[:n_test], inputs[n_test:][:n_body], inputs[n_test + n_body :]
        while True:
            (more,) = self.run(eqn.params["cond_jaxpr"], test_args + carry, active, at, (key, "test"))
            if more is None:
                raise ValueError("a loop's trip count depends on data that the benchmark did not supply")
            active = active & more
            loop = at.enter(key, "loop", active)
            results = self.run(eqn.params["body_jaxpr"], body_args + carry, active, loop, key)
            carry = _select(active, results, carry)
            if not active.any():
                return carry

    def _scan(self, eqn: Any, inputs: list[Any], active: np.ndarray, at: Branch, key: tuple) -> list[Any]:
        consts, carry, _ = _scan_parts(eqn, inputs)
        length, unroll = eqn.params["length"], eqn.params["unroll"] or eqn.params["length"]
        inner = at
        for trip in range(length):
            if unroll < length and trip % unroll == 0:
                inner = at.enter(key, "loop", active)
            carry = self.run(eqn.params["jaxpr"], consts + carry, active, inner, (key, trip % unroll))
        return carry


def _select(where: np.ndarray, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    return [None if a is None or b is None else np.where(where, a, b) for a, b in zip(new, old, strict=True)]


def _block_bytes(aval: Any) -> int:
    *leading, lanes = aval.shape or (1,)
    itemsize = 4 if aval.dtype == bool else aval.dtype.itemsize  # Pallas passes booleans as int32
    return math.prod(leading) * -(-lanes // 128) * 128 * itemsize


def _memory_space(mapping: Any) -> str:
    return str(mapping.block_aval.memory_space).lower()


def _replay_launch(eqn: Any, operands: Sequence[Any]) -> Launch:
    layout = eqn.params["grid_mapping"]
    remaining = iter(operands)
    grid = [size if isinstance(size, int) else int(next(remaining)) for size in layout.grid]
    tables = [next(remaining) for _ in range(layout.num_index_operands)]
    refs = [None if table is None else _Table.whole(table) for table in tables]
    replay = _Replay(grid, layout.vmapped_dims)
    bytes_in, bytes_out, bytes_waited = np.zeros((3, replay.steps))
    bytes_waited[:1] += sum(table.nbytes for table in tables if table is not None)

    block_refs = []
    for position, mapping in enumerate(layout.block_mappings):
        values = next(remaining, None)
        _, index = replay.start(mapping.index_map_jaxpr, [*replay.ids, *refs])
        if any(i is None for i in index):
            raise ValueError("an index map reads a table that depends on data the benchmark did not supply")
        sizes = [getattr(dim, "block_size", None) for dim in mapping.block_shape]
        origin = [i * (size or 1) for i, size in zip(index, sizes, strict=True)]
        kept = [axis for axis, size in enumerate(sizes) if size is not None]
        block_refs.append(None if values is None else _Table(values, origin, kept))
        if _memory_space(mapping) in ("any", "hbm") or not replay.steps:
            continue
        moved = np.zeros(replay.steps - 1, bool)
        for i in index:
            moved |= np.diff(np.broadcast_to(i, replay.steps)) != 0
        is_input = position < layout.num_inputs
        copies = np.r_[True, moved] if is_input else np.r_[moved, True]
        single = getattr(mapping.pipeline_mode, "buffer_count", 2) == 1
        traffic = bytes_waited if single else bytes_in if is_input else bytes_out
        traffic += copies * _block_bytes(mapping.block_aval)

    kernel = eqn.params["jaxpr"]
    body, _ = replay.start(kernel, [*refs, *block_refs])
    name = eqn.params.get("name") or kernel.debug_info.func_name
    has_loop = replay.steps > 1 or layout.num_dynamic_grid_bounds > 0
    shapes = [tuple(v.aval.shape) for v in eqn.outvars]
    return Launch(name, shapes, has_loop, body, bytes_in, bytes_out, bytes_waited)


def _launches_kernel(jaxpr: Any) -> bool:
    def callees(eqn: Any) -> list[Any]:
        return [p for p in jax.tree.leaves(dict(eqn.params)) if hasattr(p, "eqns")]

    return any(eqn.primitive.name == "pallas_call" or any(map(_launches_kernel, callees(eqn))) for eqn in jaxpr.eqns)


def _scalar_operands(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    layout = eqn.params["grid_mapping"]
    first = layout.num_dynamic_grid_bounds + layout.num_index_operands
    blocks = zip(inputs[first:], layout.block_mappings, strict=False)
    return [*inputs[:first], *(x if _memory_space(m) == "smem" else None for x, m in blocks)]


def _find_launches(closed: Any, args: Sequence[Any], found: list[tuple[Any, list[Any]]]) -> list[Any]:
    """Evaluates what follows from the known arguments, and notes each launch with its scalar operands."""
    jaxpr, env = _bind_inputs(closed, args)
    for eqn in jaxpr.eqns:
        inputs, name, outputs = _read(env, eqn.invars), eqn.primitive.name, []
        if name == "pallas_call":
            found.append((eqn, _scalar_operands(eqn, inputs)))
        elif name in ("scan", "while", "cond") and _launches_kernel(jaxpr.replace(eqns=[eqn])):
            if name != "scan":
                raise NotImplementedError(f"the model cannot price a kernel launched under lax.{name}")
            consts, carry, scanned = _scan_parts(eqn, inputs)
            for trip in range(eqn.params["length"]):
                slices = [None if x is None else x[trip] for x in scanned]
                carry = _find_launches(eqn.params["jaxpr"], consts + carry + slices, found)[: len(carry)]
            outputs = carry
        elif name in ("jit", "pjit", "closed_call", "checkpoint", "custom_jvp_call", "custom_vjp_call"):
            outputs = _find_launches(_callee(eqn), inputs, found)
        elif all(x is not None for x in inputs):
            outputs = eqn.primitive.bind(*inputs, **eqn.params)
            outputs = outputs if eqn.primitive.multiple_results else [outputs]
        env.update(zip(eqn.outvars, outputs, strict=False))
    return _read(env, jaxpr.outvars)


def trace(fn: Any, args: Sequence[Any]) -> list[Launch]:
    """The launches of `fn(*args)`. Arguments that decide the schedule must be arrays, not just shapes."""
    program = jax.make_jaxpr(fn)(*args)
    known = [None if isinstance(x, jax.ShapeDtypeStruct) else x for x in jax.tree.leaves(args)]
    found: list[tuple[Any, list[Any]]] = []

    @jax.jit
    def plan(known: list[Any]) -> list[list[Any]]:
        _find_launches(program, known, found)
        return [operands for _, operands in found]

    operands = jax.device_get(plan(known))
    return [_replay_launch(eqn, values) for (eqn, _), values in zip(found, operands, strict=True)]
