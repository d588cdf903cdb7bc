"""Static cycle counts for Pallas TPU kernels, without a TPU.

libtpu compiles for a named chip on any Linux host and can dump its VLIW schedule.
This module reads the schedule *before* idle bundles are folded into delay fields,
where one bundle is one cycle. Waits on DMAs are not in it, so counts are lower
bounds on run time; `tpu_model` adds the traffic to and from HBM.
"""

from __future__ import annotations

import importlib
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TOPOLOGIES = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "tpu7x": "tpu7x:2x2x1"}


@dataclass
class Region:
    """Bundles [start, stop). All counts exclude nested regions."""

    kind: str  # "kernel", "loop" (counts are per iteration) or "if"
    start: int
    stop: int
    cycles: int = 0
    busy: dict[str, float] = field(default_factory=dict)  # cycles at full width
    ops: dict[str, int] = field(default_factory=dict)
    children: list[Region] = field(default_factory=list)
    trips: int | None = None  # of a loop whose exit test compares with a constant
    stages: int = 1  # of a loop's DMA pipeline; it makes `stages - 1` trips that only move data

    def walk(self, depth: int = 0) -> Iterator[tuple[int, Region]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)


@dataclass
class Compilation:
    """A function compiled for a chip."""

    fn: Any
    args: Any
    chip: str
    hlo: str  # optimised
    dump: Path


class CompileError(RuntimeError):
    """The function did not lower or compile, or the compiler crashed."""


_BUNDLE = re.compile(r"^ *(0x[0-9a-f]+|0) +(?:[A-Z]{2})?: *>* *\{", re.MULTILINE)
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_OPCODE = re.compile(r"%\w+ = ([a-z][\w.]*)")
_BRANCH = re.compile(r"sbr\.rel.*?target bundleno = (\d+)")
_EXIT_TEST = re.compile(r"scmp\.ge\S* %\w+, (\d+) /\* loop exit test")
_STAGE = re.compile(r"stage = (\d+)")
_UNITS = {"MATMUL": "MXU", "LOAD": "VLOAD", "STORE": "VSTORE"}  # vary by release
_OP_CLASSES = {
    "matmul": r"vmatmul",
    "exp": r"vpow2",
    "select": r"vsel",
    "dma": r"dma\.(?!done)",
    "spill": r"vst.*_spill",
    "fill": r"vld.*_spill",
}


def _count_ops(bundle: str) -> Iterator[str]:
    for instruction in _COMMENT.sub("", bundle).split(";;"):
        if match := _OPCODE.search(instruction):
            text = instruction[match.start(1) :]
            yield from (k for k, v in _OP_CLASSES.items() if re.match(v, text))


def _control_regions(bundles: Sequence[str]) -> Region:
    """Turns forward branches into "if" regions and backward ones into loops."""
    spans = []
    for pc, text in enumerate(bundles):
        if match := _BRANCH.search(text):
            target = int(match[1])
            # Delay slots always execute; the compiler ends a region on the last.
            window = range(pc + 1, min(pc + 9, len(bundles)))
            after = 1 + next((i for i in window if "End region" in bundles[i]), pc)
            if target <= pc:
                spans.append(Region("loop", target, after))
            elif after < target:
                spans.append(Region("if", after, target))
    stack = [Region("kernel", 0, len(bundles))]
    for region in sorted(spans, key=lambda r: (r.start, -r.stop)):
        while region.start >= stack[-1].stop:
            stack.pop()
        if region.stop > stack[-1].stop:
            raise ValueError(f"control flow is not nested at bundle {region.start}")
        stack[-1].children.append(region)
        stack.append(region)
    return stack[0]


def parse_schedule(listing: str, utilization: str) -> Region:
    """Builds the region tree from a bundle listing and its per-bundle slot table."""
    bundles = _BUNDLE.split(listing)[2::2]
    _, header, widths, _, *lines = utilization.strip().splitlines()
    units = [_UNITS.get(u, u) for u in re.findall(r"[A-Z:]+", header)]
    capacity = [int(w) for w in widths.split()]
    rows = [[int(x) for x in line.split()] for line in lines]
    if len(rows) != len(bundles) or len(units) != len(capacity):
        raise ValueError(f"{len(bundles)} bundles but {len(rows)} utilization rows")
    root = _control_regions(bundles)
    for _, region in root.walk():
        own = set(range(region.start, region.stop))
        for child in region.children:
            own.difference_update(range(child.start, child.stop))
        region.cycles = len(own)
        if region.kind == "loop":
            text = "".join(bundles[pc] for pc in sorted(own))
            region.trips = next(map(int, _EXIT_TEST.findall(text)), None)
            region.stages = 1 + max(map(int, _STAGE.findall(text)), default=0)
        region.ops = dict(Counter(op for pc in own for op in _count_ops(bundles[pc])))
        region.busy = {
            unit: sum(rows[pc][i] for pc in own) / capacity[i]
            for i, unit in enumerate(units)
            if ":" not in unit  # spill and fill columns are subsets of other units
        }
    return root


def read_dump(directory: Path) -> Iterator[tuple[str, bool, str, str]]:
    """Yields (HLO name, whether it is a Pallas kernel, listing, slot table) for each compiled op.

    Files are paired by timestamp, since long names are truncated and hashed.
    """
    for summary in sorted(directory.glob("*-schedule-analysis_packed-*.txt")):
        stamp, rest = summary.name.split("-", 1)
        # The pass's number follows the name, or in libtpu 0.0.54 precedes it.
        name = re.sub(r"^\d+-|(-\d+)?-schedule-analysis.*", "", rest)
        if name != "TLP" and not name.startswith("<"):  # the top-level program, and its prologue and epilogue
            kernel = re.search(r'%(\S+) = .*"tpu_custom_call"', summary.read_text())
            (listing,) = directory.glob(f"{stamp}-*-packed-bundles-post-ra.txt")
            (table,) = directory.glob(f"{stamp}-*-pre-delay_hlo-static-*.txt")
            yield kernel[1] if kernel else name, kernel is not None, listing.read_text(), table.read_text()


def _compile(fn: Any, args: Any, topology: str, options: Mapping[str, Any] | None = None) -> str:
    import jax
    from jax import export
    from jax.experimental import topologies

    from torch_bsattn._transports import isolation

    device = topologies.get_topology_desc(topology, "tpu").devices[0]
    mesh = jax.sharding.Mesh([device], ("device",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    # Exporting emits the oldest Mosaic IR that JAX can, which torch_xla's libtpu needs.
    with isolation.default_options():
        exported = export.export(jax.jit(fn), platforms=["tpu"])(*specs)
    return jax.jit(exported.call, compiler_options=options).lower(*specs).compile().as_text()


def _resolve(target: str) -> Any:
    source, name = target.rsplit(":", 1)
    if not source.endswith(".py"):
        return getattr(importlib.import_module(source), name)
    sys.path.insert(0, str(Path(source).resolve().parent))
    return runpy.run_path(source)[name]


def _worker(directory: Path) -> None:
    """Compiles each case, and files its dumps and its result under the case's index."""
    target, chip, cases, read = pickle.loads((directory / "job").read_bytes())
    build = _resolve(target)
    dump = directory / "dump"
    for index, kwargs in cases:
        try:
            fn, args, *options = build(**kwargs)
            hlo = _compile(fn, args, TOPOLOGIES[chip], *options)
            (dump / "optimized.hlo").write_text(hlo)
            result = read(Compilation(fn, args, chip, hlo, dump))
        except Exception:  # reported to the parent
            result = CompileError(traceback.format_exc(limit=-6))
        (dump / "result").write_bytes(pickle.dumps(result))
        dump.rename(directory / str(index))
        dump.mkdir()


def _worker_environment(directory: Path) -> dict[str, str]:
    flags = [
        os.environ.get("LIBTPU_INIT_ARGS", ""),
        f"--xla_jf_dump_to={directory / 'dump'}",
        "--xla_jf_dump_llo_text=true",
        "--xla_jf_dump_llo_pass_label_regex=packed-bundles-post-ra|utilization",
    ]
    paths = [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH", "")]
    return {
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",  # describes the host, not the target
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        **os.environ,
        "TPU_SKIP_MDS_QUERY": "1",  # never contact a cloud metadata server
        "TPU_LOG_DIR": str(directory / "logs"),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # a cache hit dumps nothing
        "LIBTPU_INIT_ARGS": " ".join(flags).strip(),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def sweep(
    target: str,
    chip: str,
    cases: Sequence[Mapping[str, Any]],
    read: Callable[[Compilation], Any],
    keep: Path | None = None,
) -> list[Any]:
    """`read` of `target(**case)` compiled, for every case; a failure is returned as a CompileError.

    `target` is "file.py:build" or "module:build". libtpu reads its flags once and
    aborts on internal errors, hence the subprocess. `keep` preserves the raw dumps.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if keep is not None:
            keep.mkdir(parents=True)
        directory = Path(keep or scratch).resolve()
        (directory / "dump").mkdir()
        start = "import sys, benchmarks.model.tpu_cycles as t; t._worker(t.Path(sys.argv[1]))"
        results: list[Any] = []
        while len(results) < len(cases):
            todo = list(enumerate(cases))[len(results) :]
            (directory / "job").write_bytes(pickle.dumps((target, chip, todo, read)))
            run = subprocess.run(
                [sys.executable, "-c", start, str(directory)],
                env=_worker_environment(directory),
                capture_output=True,
                text=True,
                check=False,
            )
            for index, _ in todo:
                out = directory / str(index)
                if not out.exists():  # the worker died here; restart after this case
                    (directory / "dump").rename(out)
                    (directory / "dump").mkdir()
                    results.append(CompileError(f"exit status {run.returncode}: {run.stderr[-4000:]}"))
                    break
                results.append(pickle.loads((out / "result").read_bytes()))
        return results


def format_kernel(name: str, root: Region) -> str:
    units = list(root.busy)
    lines = [
        f"{name}: {root.stop} bundles (rows exclude nested regions)",
        f"{'region':<16}{'start':>7}{'cycles':>8}" + "".join(f"{u:>8}" for u in units),
    ]
    for depth, r in root.walk():
        use = "".join(f"{r.busy[u] / max(r.cycles, 1):>8.0%}" for u in units)
        ops = " ".join(f"{k}={v}" for k, v in sorted(r.ops.items()))
        lines.append(f"{'  ' * depth + r.kind:<16}{r.start:>7}{r.cycles:>8}{use}  {ops}")
    return "\n".join(lines)
