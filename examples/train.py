"""Train a small byte-level language model on packed documents, through block-sparse attention.

Each token attends to a sliding window and to a few global tokens, within its own document. The first steps
are repeated by a twin on PyTorch's dense attention, and must give the same losses.

--mesh shards the step: over the processes that torchrun starts, or else over torch_xla's devices.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import corpus
import processes
import torch
import torch.nn.functional as F
from model import DenseTwin, LanguageModel
from torch import Tensor
from torch.distributed import DeviceMesh
from tqdm import tqdm

import torch_bsattn as bsa

MESH_AXES = ("batch", "heads", "sequence")
STEPS_BETWEEN_READS = 10  # reading a loss makes the host wait for the device
LONGEST_TWIN = 8192  # tokens; its mask is quadratic


class Trainer:
    def __init__(
        self, model: torch.nn.Module, device: torch.device, lr: float, mesh: Any = None, bfloat16: bool = False
    ) -> None:
        self.model, self.device, self.mesh, self.bfloat16 = model.to(device), device, mesh, bfloat16
        self.lazy = device.type == "xla"
        self.optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95), capturable=self.lazy)

    def load(self, batch: Tensor) -> list[Tensor]:
        """Tokens, their documents' ids and their successors, on the device."""
        tokens, targets = batch[:, :-1].contiguous(), batch[:, 1:].long()
        document_ids = (tokens == corpus.START).cumsum(1, dtype=torch.int32)
        parts = [part.to(self.device) for part in (tokens, document_ids, targets)]
        if isinstance(self.mesh, DeviceMesh):
            return [processes.own_part(part, self.mesh) for part in parts]
        if self.mesh is not None:
            from torch_xla.distributed.spmd import mark_sharding

            for part in parts:
                mark_sharding(part, self.mesh, ("batch", "sequence"))
        return parts

    def step(self, tokens: Tensor, document_ids: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            logits = self.model(tokens, document_ids)
        loss = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.lazy:
            import torch_xla

            torch_xla.sync()
        return processes.mean(loss.detach()) if isinstance(self.mesh, DeviceMesh) else loss.detach()


def tpu_device() -> str | None:
    """torch's name for this host's TPU: "tpu" under TorchTPU, "xla" under torch_xla, or None if there is none."""
    if getattr(torch.accelerator.current_accelerator(), "type", None) == "tpu":
        return "tpu"
    if importlib.util.find_spec("torch_xla") is None:
        return None
    import torch_xla.runtime

    return "xla" if torch_xla.runtime.device_type() == "TPU" else None


def open_device(name: str, mesh_shape: Sequence[int] | None) -> tuple[torch.device, Any]:
    """(the device, the mesh of processes, torch_xla's mesh, or None)."""
    name = (tpu_device() or "cpu") if name == "auto" else name
    if name == "tpu" and tpu_device() != "tpu":
        raise ValueError("--device tpu needs TorchTPU and a chip; install the torch-tpu extra on a TPU host.")
    if torch.distributed.is_torchelastic_launched():
        if name == "xla":
            raise ValueError("under torch_xla one process drives all chips; start it with python and not torchrun.")
        return torch.device(name), processes.open_mesh(torch.device(name), mesh_shape)
    if name != "xla":
        return torch.device(name), None
    if importlib.util.find_spec("torch_xla") is None:
        raise ValueError("--device xla, --mesh and --check-tpu need torch_xla; install the xla extra.")
    import torch_xla
    from torch_xla.distributed.spmd import Mesh

    if mesh_shape is None:
        return torch_xla.device(), None
    count = math.prod(mesh_shape)
    os.environ.setdefault("CPU_NUM_DEVICES", str(count))  # virtual devices, where there is no TPU
    torch_xla.runtime.use_spmd()
    if (present := torch_xla.runtime.global_runtime_device_count()) != count:
        raise ValueError(f"--mesh has {count} devices but there are {present}; make its sizes multiply to that.")
    return torch_xla.device(), Mesh(list(range(count)), tuple(mesh_shape), MESH_AXES)


def train(trainer: Trainer, batches: Iterable[Tensor], steps: int) -> tuple[list[float], float]:
    """(each step's loss, tokens a second once compiled)."""
    losses: list[float] = []
    unread: list[Tensor] = []
    started, tokens, speed = time.perf_counter(), 0, math.nan
    is_quiet = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
    with tqdm(itertools.islice(batches, steps), total=steps, unit="step", mininterval=1, disable=is_quiet) as progress:
        for step, batch in enumerate(progress, 1):
            unread.append(trainer.step(*trainer.load(batch)))
            tokens += batch[:, 1:].numel()
            compiles = step <= 2  # the second step is the first that finds the optimiser's state
            if compiles or step % STEPS_BETWEEN_READS == 0 or step == steps:
                losses += [loss.item() for loss in unread]
                unread.clear()
                if not math.isfinite(losses[-1]):
                    raise ValueError(f"the loss is {losses[-1]} at step {step}; pass a lower --lr.")
                speed = tokens / (time.perf_counter() - started)
                progress.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
            if compiles:
                started, tokens = time.perf_counter(), 0
    return losses, speed


def compare(losses: Sequence[float], twin_losses: Sequence[float], bfloat16: bool) -> None:
    print("step  block-sparse     dense")
    for step, (ours, theirs) in enumerate(zip(losses, twin_losses, strict=False), 1):
        print(f"{step:4}  {ours:12.6f}  {theirs:8.6f}")
        if not math.isclose(ours, theirs, rel_tol=1e-2 if bfloat16 else 1e-4):
            sys.exit(f"step {step} does not match the dense twin.")
    print(f"the first {len(twin_losses)} steps match the dense twin")


def _number(kind: Callable[[str], Any], low: float, wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"got {text!r}; pass {wanted}")

    return parse


_count = _number(int, 0, "a whole number, 0 or more")
_size = _number(int, 1, "a whole number, 1 or more")
_rate = _number(float, sys.float_info.min, "a positive number")


def _mesh_shape(text: str) -> tuple[int, ...]:
    parts = [part.strip().partition("=") for part in text.split(",")]
    sizes = {name: size for name, _, size in parts}
    if len(sizes) != len(parts) or not sizes.keys() <= set(MESH_AXES):
        raise argparse.ArgumentTypeError(
            f"got {text!r}; pass sizes for any of {', '.join(MESH_AXES)}, as in batch=2,sequence=2"
        )
    return tuple(_size(sizes.get(name, "1")) for name in MESH_AXES)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)

    def option(name: str, default: Any, meaning: str, **more: Any) -> None:
        shown = "" if default is None else f" (default: {default})"
        parser.add_argument(name, default=default, help=meaning + shown, **more)

    files = "files, or folders of them; each is a document (default: Python's standard library)"
    option("--text", None, files, type=Path, nargs="+", metavar="PATH")
    option("--encoding", None, "of the files (default: UTF-8, UTF-16 or UTF-32)", type=corpus.encoding_flag)
    option("--device", "auto", "auto takes a TPU if there is one", choices=("auto", "cpu", "xla", "tpu"))
    option("--mesh", None, "shard over devices, as in batch=2,heads=1,sequence=2", type=_mesh_shape)
    chips = ("v4", "v5e", "v5p", "v6e")
    option("--check-tpu", None, "only compile a step for this chip, which need not be here", choices=chips)
    option("--steps", 150, "training steps", type=_size)
    option("--twin-steps", 3, "how many of them the dense twin repeats", type=_count)
    option("--batch", 2, "sequences in a step", type=_size)
    option("--length", 2048, "tokens in a sequence", type=_size)
    option("--window", 128, "recent tokens that each token sees", type=_size)
    option("--layers", 2, "transformer blocks", type=_size)
    option("--heads", 4, "attention heads", type=_size)
    option("--lr", 5e-3, "learning rate", type=_rate)
    option("--seed", 0, "of the weights and the batches", type=_count)

    args = parser.parse_args(argv)
    if torch.distributed.is_torchelastic_launched():
        args.mesh = args.mesh or (int(os.environ["WORLD_SIZE"]), 1, 1)
    if args.check_tpu or (args.mesh and not torch.distributed.is_torchelastic_launched()):
        if args.device not in ("auto", "xla"):
            parser.error(f"--mesh and --check-tpu run on torch_xla; leave out --device {args.device}, or use torchrun")
        args.device = "xla"
    for name, axis, shards in zip(("batch", "heads", "length"), MESH_AXES, args.mesh or (), strict=False):
        if getattr(args, name) % shards:
            parser.error(f"--mesh has {axis}={shards}; pass a --{name} that is a multiple of {shards}")
    if args.twin_steps and args.length > LONGEST_TWIN and not args.check_tpu:
        parser.error(f"the dense twin takes at most {LONGEST_TWIN} tokens; add --twin-steps 0")
    return args


def build(args: argparse.Namespace) -> tuple[Trainer, Trainer]:
    """(the trainer, its dense twin on the CPU)."""
    device, mesh = open_device(args.device, args.mesh)
    sharding = (
        {} if mesh is None or isinstance(mesh, DeviceMesh) else {"mesh": mesh, "partition_spec": (*MESH_AXES, None)}
    )
    torch.manual_seed(args.seed % 2**64)
    model = LanguageModel(args.layers, args.heads, args.length, args.window, **sharding)
    twin = Trainer(DenseTwin(model), torch.device("cpu"), args.lr)
    for_tpu = args.check_tpu is not None or (device.type != "cpu" and device.type == tpu_device())
    trained = processes.divided(model, mesh) if isinstance(mesh, DeviceMesh) else model
    return Trainer(trained, device, args.lr, mesh, bfloat16=for_tpu), twin


def run(args: argparse.Namespace) -> None:
    documents = corpus.read_documents(args.text or corpus.standard_library(), args.encoding)
    batches = corpus.batches(documents, args.batch, args.length, args.seed)
    trainer, twin = build(args)
    if args.check_tpu:
        inputs = trainer.load(next(batches))
        print(bsa.check_tpu(lambda: trainer.step(*inputs), chip=args.check_tpu))
        return

    if torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        train(trainer, batches, args.steps)
        return

    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    print(f"{len(documents):,} documents, {sum(map(len, documents)):,} bytes")
    print(f"{parameters:,} parameters on {trainer.device}, {args.batch} x {args.length:,} tokens a step")
    first = list(itertools.islice(batches, min(args.twin_steps, args.steps)))
    losses, speed = train(trainer, itertools.chain(first, batches), args.steps)
    if first:
        compare(losses, [twin.step(*twin.load(batch)).item() for batch in first], trainer.bfloat16)
    last = statistics.fmean(losses[-max(1, args.steps // 10) :])
    print(f"loss {losses[0]:.3f} -> {last:.3f} in {args.steps} steps, {speed:,.0f} tokens/s")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
