"""The time of any JAX function with Pallas kernels in it by the compiler's schedule. It needs libtpu, and no TPU.

    python -m benchmarks.model.tpu_model kernels.py:build --chip v6e --kwargs '{"block": 512}'

`build(**kwargs)` returns `(fn, args)`: a jittable function and a tuple of pytrees of arrays or
`jax.ShapeDtypeStruct`s. A third item, if any, is a dict of compiler options.

`tpu_cycles` gives the cycles of each region of a kernel, the replay of `jax_kernels.model` how often each runs and
what is copied meanwhile, and `tpu_hlo` the cost of the ops between kernels. Times are for one TensorCore.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import itertools
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np

from benchmarks.model import tpu_cycles, tpu_hlo
from benchmarks.model.tpu_cycles import Compilation, CompileError, Region
from jax_kernels.model import program, timing, work
from jax_kernels.model.kernel import Branch, KernelRun
from jax_kernels.model.rates import CORES, RATES
from jax_kernels.target import CHIPS, Target
from torch_bsattn._transports import isolation


@dataclass
class KernelTime:
    name: str
    steps: int
    seconds: float
    compute_seconds: float  # the rest is spent waiting for HBM
    hbm_bytes: float
    root: Region
    runs: dict[tuple[int, int], int]  # of each region, by its (start, stop)


@dataclass
class Estimate:
    kernels: list[KernelTime]  # one for each launch, in program order
    xla: list[tuple[str, float]]  # the other ops, and their seconds

    @property
    def xla_seconds(self) -> float:
        return sum(seconds for _, seconds in self.xla)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels) + self.xla_seconds


_MISMATCH = 1e3  # the cost of leaving a matmul unpaired


def _pair_regions(launch: KernelRun, top: Region, chip: str) -> dict[int, Branch]:
    """Pairs the source's branches with the compiled regions, by the id of the region.

    The compiler keeps their order and nesting, but it predicates short branches away and adds regions of its
    own, so this is a tree edit distance, on the amount of vector work in each.
    """
    nodes: dict[int, Any] = {}

    def ids(children: Any) -> tuple[int, ...]:
        nodes.update((id(child), child) for child in children)
        return tuple(map(id, children))

    def own_work(branch: Branch) -> work.Work:
        return work.of_code((x for number in branch.stretches for x in launch.code[number].items()), CHIPS[chip])

    def branch_size(branch: Branch) -> float:
        own = own_work(branch)
        return math.log(4 + (own.passes + own.vector + own.special + own.shuffles + own.memory) / 2)

    def children(branch: Branch) -> tuple[int, ...]:
        """In the order of the code, which has a condition's arms backwards."""
        runs = itertools.groupby(branch.children, lambda child: child.condition or id(child))
        return ids([arm for _, arms in runs for arm in list(arms)[::-1] if len(arm.stretches) > 1 or arm.children])

    def region_size(region: Region) -> float:
        return math.log(4 + max(busy for unit, busy in region.busy.items() if unit != "SALU"))

    @functools.cache
    def align(branches: tuple[int, ...], regions: tuple[int, ...]) -> tuple[float, tuple]:
        options = []
        if regions:
            region = nodes[regions[0]]
            cost, pairs = align(branches, ids(region.children) + regions[1:])
            unpaired = region_size(region) - 1 + (region.kind == "loop")
            options.append((cost + unpaired + _MISMATCH * ("matmul" in region.ops), pairs))
        if branches:
            branch = nodes[branches[0]]
            cost, pairs = align(children(branch) + branches[1:], regions)
            options.append((cost + branch_size(branch) - 1 + _MISMATCH * bool(own_work(branch).products), pairs))
        if branches and regions and branch.kind in (region.kind, "kernel"):
            inner = align(children(branch), ids(region.children))
            rest = align(branches[1:], regions[1:])
            cost = abs(branch_size(branch) - region_size(region)) / 2
            cost += _MISMATCH * (bool(own_work(branch).products) != ("matmul" in region.ops))
            options.append((cost + inner[0] + rest[0], ((regions[0], branch), *inner[1], *rest[1])))
        return min(options, key=lambda option: option[0], default=(0.0, ()))

    cost, pairs = align(ids([launch.body]), ids([top]))
    if cost >= _MISMATCH:
        raise ValueError("the compiled kernel's matmul regions do not correspond to its source's branches")
    return dict(pairs)


def price_launch(launch: KernelRun, root: Region, chip: str) -> KernelTime:
    loops = [region for _, region in root.walk() if region.kind == "loop"]
    grid = max(loops, key=lambda r: r.stop - r.start) if launch.has_grid_loop and loops else root
    branches = {id(grid): launch.body} | _pair_regions(launch, grid, chip)
    cycles, runs, times = np.zeros(len(launch.code)), {}, np.zeros(len(launch.code), int)
    for stage, count in launch.cores[0].items():
        for stretch, own in stage.runs:
            times[stretch] += count * own

    def charge(region: Region, stretch: int | None) -> int:
        """A region of the compiler's own runs as often as the one around it. Gives the cycles outside the grid."""
        stretch = branches[id(region)].stretches[0] if id(region) in branches else stretch
        runs[region.start, region.stop] = 1 if stretch is None else int(times[stretch])
        if stretch is not None:
            cycles[stretch] += region.cycles
        return region.cycles * (stretch is None) + sum(charge(child, stretch) for child in region.children)

    once, clock = charge(root, None), CORES[chip].clock_hz
    counts = timing.Counts(program.Replayed([launch]), replace(CHIPS[chip], cores=1))
    seconds = counts.times(RATES[chip]._replace(restart=0, copy_share=1), cycles).total + once / clock
    computing = (cycles @ times + once) / clock
    return KernelTime(launch.name, launch.steps, seconds, computing, float(counts.kernel_bytes[0]), root, runs)


def replayed(fn: Any, args: Sequence[Any], chip: str, cores: int | None = None) -> program.Replayed:
    """What `fn(*args)` does on a chip. `timing.Counts` prices that with no compiler."""
    with isolation.tracing(Target("tpu", CHIPS[chip])):
        traced = jax.make_jaxpr(fn)(*args)
    arrays = [None if isinstance(x, jax.ShapeDtypeStruct) else x for x in jax.tree.leaves(args)]
    with isolation.tracing():
        return program.replay(traced, arrays.__getitem__, replace(CHIPS[chip], cores=cores or CHIPS[chip].cores))


def estimate_program(compiled: Compilation) -> Estimate:
    module = tpu_hlo.parse(compiled.hlo)
    ops = {op.name: op for computation in module.values() for op in computation.values()}
    kernels, schedules = {}, {}
    for name, is_pallas, listing, table in tpu_cycles.read_dump(compiled.dump):
        try:
            (kernels if is_pallas else schedules)[name] = tpu_cycles.parse_schedule(listing, table)
        except ValueError:
            if is_pallas:  # an XLA op with irregular control flow is still priced by its bytes
                raise

    times, used = [], dict.fromkeys(kernels, 0)
    for launch in replayed(compiled.fn, compiled.args, compiled.chip, cores=1).kernels:
        candidates = [name for name in kernels if ops[name].shapes == launch.result_shapes]
        if not candidates:
            raise ValueError(f"kernel {launch.name} is not in the compiled program; return its results")
        name = min(candidates, key=lambda name: (launch.name not in name, used[name]))
        used[name] += 1
        times.append(price_launch(launch, kernels[name], compiled.chip))
    if unpriced := [name for name, count in used.items() if not count]:
        raise ValueError(f"the compiled kernels {unpriced} match no launch in the traced function")
    return Estimate(times, list(tpu_hlo.price(module, schedules, compiled.chip)))


def estimate_each(
    target: str, chip: str, cases: Sequence[Mapping[str, Any]], keep: Path | None = None
) -> list[Estimate | CompileError]:
    """Models `target(**case)` for every case, in one subprocess; failures are returned, not raised."""
    return tpu_cycles.sweep(target, chip, cases, estimate_program, keep)


def estimate(target: str, chip: str, /, **kwargs: Any) -> Estimate:
    (result,) = estimate_each(target, chip, [kwargs])
    if isinstance(result, CompileError):
        raise result
    return result


def as_measured(fn: Any, args: Any, options: Mapping[str, Any] | None = None, platform: str | None = None) -> Any:
    """`fn`, jitted by way of an export. Lowered directly, jax 0.7.1 writes Mosaic IR that its libtpu cannot read."""
    with isolation.default_options():
        exported = jax.export.export(jax.jit(fn), platforms=[platform] if platform else None)(*args)
    return jax.jit(exported.call, compiler_options=options)


def measure(fn: Any, args: Any, options: Mapping[str, Any] | None = None, repeats: int = 10) -> float:
    """Seconds for one `fn(*args)` on JAX's default device, with seeded noise for what is only a shape."""

    def fill(x: Any) -> jax.Array:
        if isinstance(x, jax.ShapeDtypeStruct):
            return (jax.random.normal(jax.random.key(0), x.shape) / 4).astype(x.dtype)
        return jax.device_put(x)

    arrays = jax.tree.map(fill, args)
    run = functools.partial(as_measured(fn, arrays, options), *arrays)
    jax.block_until_ready(run())
    rounds = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(repeats - 1):  # queued back to back, so that dispatch overlaps the device's work
            run()
        jax.block_until_ready(run())
        rounds.append((time.perf_counter() - start) / repeats)
    return min(rounds)


def format_estimate(result: Estimate) -> str:
    lines = [f"modelled {result.seconds * 1e6:.1f} us, of which XLA ops {result.xla_seconds * 1e6:.1f} us"]
    for k in result.kernels:
        lines.append(
            f"\n{k.seconds * 1e6:.1f} us ({k.compute_seconds * 1e6:.1f} computing), {k.steps} steps, "
            f"{k.hbm_bytes / 1e6:.1f} MB"
        )
        title, header, *rows = tpu_cycles.format_kernel(k.name, k.root).splitlines()
        counts = [k.runs[region.start, region.stop] for _, region in k.root.walk()]
        lines += [title, f"{'runs':>9} {header}"]
        lines += [f"{count:>9} {row}" for count, row in zip(counts, rows, strict=True)]
    slowest = sorted(result.xla, key=lambda op: -op[1])[:10]
    return "\n".join([*lines, "", *(f"{seconds * 1e6:9.1f} us  {name}" for name, seconds in slowest)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", help="file.py:build or module:build")
    parser.add_argument("--chip", choices=CHIPS, default="v5e")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="JSON object")
    parser.add_argument("--keep", type=Path, help="new directory for the raw dumps")
    options = parser.parse_args()
    (result,) = estimate_each(options.target, options.chip, [options.kwargs], options.keep)
    if isinstance(result, CompileError):
        sys.exit(str(result))
    print(format_estimate(result))


if __name__ == "__main__":
    # What crosses to the worker is pickled by module name, which must not be __main__.
    importlib.import_module("benchmarks.model.tpu_model").main()
