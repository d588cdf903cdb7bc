"""JAX's Splash attention and tokamax's, each at its best tiles and options, on the benchmark's cases.

    python -m benchmarks.contenders.tpu_peers --peer splash --chip v5e           # the winning configurations
    python -m benchmarks.contenders.tpu_peers --peer tokamax --search causal_8k  # find one again

With `--compiler` they are priced by libtpu's schedule, which also refuses the tiles that do not fit.

Where there is a choice, it goes the peer's way. Each example arrives as arrays of its own, so that it gets
its own schedule with no slicing; the query arrives scaled; a kernel may use nearly all of VMEM; and a band
mask is computed in the kernel by a mask class written for it. Like us, a peer learns of documents only
through their ids, at run time. The option `longest_document`, which no search takes, also tells it in
advance how long a document can be.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import ALL_CASES, DOCUMENT_LENGTHS, Case
from benchmarks.contenders.tpu_peer_configs import WINNERS, Config, Tiles
from benchmarks.model import tpu_model
from benchmarks.model.tpu_cycles import CompileError
from jax_kernels.model import timing
from jax_kernels.target import CHIPS

PACKAGES = {
    "splash": "jax.experimental.pallas.ops.tpu.splash_attention",
    "tokamax": "tokamax._src.ops.splash_attention",
}
# Only for tiles that need it: with so much room, XLA takes minutes to compile a sum of many dQ partials.
MORE_VMEM = {"xla_tpu_scoped_vmem_limit_kib": 96 * 1024}
_LAYOUTS = ("q_layout", "k_layout", "v_layout")


def _static_mask(masks: Any, case: Case, config: Config) -> Any:
    shape = (case.length, case.length)
    if "longest_document" in config.options:
        case = dataclasses.replace(case, window=DOCUMENT_LENGTHS[1])

    class Blocks(masks.Mask):
        shape = (case.length, case.length)
        __eq__, __hash__ = object.__eq__, object.__hash__

        def __getitem__(self, tile: tuple[slice, slice]) -> np.ndarray:
            q, kv = (np.arange(case.length)[axis] // case.block_size for axis in tile)
            return case.layout[q].take(kv, axis=1)

    class Band(masks._ComputableMask):
        __eq__, __hash__ = object.__eq__, object.__hash__

        def __getitem__(self, tile: tuple[slice, slice]) -> np.ndarray:
            q, kv = (self.q_sequence[axis] for axis in tile)
            # Planning asks for every tile. Off the diagonal, a band that misses the corners misses it all.
            if (q[-1] >= kv[0] and kv[-1] >= q[0]) or case.attends(q[[0, -1], None], kv[[0, -1]]).any():
                return case.attends(q[:, None], kv)
            return np.zeros((len(q), len(kv)), bool)

    if case.block_size:
        return Blocks()
    if case.padded:
        return masks.FullMask(shape)
    if not case.window and not case.global_tokens:
        return masks.CausalMask(shape)
    band = Band(shape, case.attends)
    # A composed mask is read from memory, one tile at a time, instead of being computed.
    return band & masks.FullMask(shape) if "stored_mask" in config.options else band


def _tile_fields(config: Config) -> dict[str, int]:
    forward = zip(("block_q", "block_kv", "block_kv_compute"), config.forward, strict=True)
    backward = zip(("block_q_dkv", "block_kv_dkv", "block_kv_dkv_compute"), config.backward, strict=True)
    return dict([*forward, *backward])


def _splash(kernels: Any, masks: Any, case: Case, config: Config, interpret: bool) -> Any:
    fields: dict[str, Any] = _tile_fields(config)
    if "split_backward" in config.options:
        fields.update(block_q_dq=config.backward[0], block_kv_dq=config.backward[1])
    else:
        fields.update(use_fused_bwd_kernel=True)
    if "k_transposed" in config.options:
        fields.update(k_layout=kernels.QKVLayout.SEQ_MINOR)
    if "all_transposed" in config.options:
        fields.update(dict.fromkeys(_LAYOUTS, kernels.QKVLayout.SEQ_MINOR))

    def make(mask: Any) -> Any:
        sizes = kernels.BlockSizes(**fields)
        return kernels.make_splash_mha_single_device(mask, block_sizes=sizes, interpret=interpret)

    def with_dynamic_mask(q: Any, k: Any, v: Any, segment_ids: Any) -> Any:
        position, ids = jnp.arange(case.length), segment_ids.q
        kernel = make((case.attends(position[:, None], position) & (ids[:, None] == ids))[None])
        if hasattr(kernel.fwd_mask_info, "is_dynamic_mask"):  # jax 0.12 traces this flag, and then fails on it
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(q, k, v)

    if "dynamic_mask" in config.options:
        return with_dynamic_mask
    return make(masks.MultiHeadMask([_static_mask(masks, case, config)] * case.heads))


def _tokamax(kernels: Any, masks: Any, case: Case, config: Config, interpret: bool) -> Any:
    settings = {
        "k_transposed": {"k_layout": kernels.QKVLayout.SEQ_MINOR},
        "all_transposed": dict.fromkeys(_LAYOUTS, kernels.QKVLayout.SEQ_MINOR),
        "scheduler": {"use_experimental_scheduler": True},
        "skip_diagonal": {"qk_diag_skip": True, "diag_band_skip": True},
        "fine_diagonal": {"qk_diag_grid": 4},
        "stack_heads": {"num_stacked_q_heads": case.heads // case.kv_heads},
        "dq_in_place": {"dq_reduction_steps": 1},
    }
    fields = {"dq_reduction_steps": 3, "interpret": interpret, **_tile_fields(config)}
    for option in config.options:
        fields.update(settings.get(option, {}))
    mask = _static_mask(masks, case, config)
    return kernels.make_splash_mha_single_device(mask, config=kernels.SplashConfig(**fields))


def build(
    peer: str, case: Case, config: Config, runnable: bool = True, interpret: bool = False
) -> tuple[Any, tuple, dict]:
    """A jittable forward and backward, its arguments and its compiler options."""
    kernels = importlib.import_module(f"{PACKAGES[peer]}.splash_attention_kernel")
    masks = importlib.import_module(f"{PACKAGES[peer]}.splash_attention_mask")
    make = {"splash": _splash, "tokamax": _tokamax}[peer]
    one_head = dataclasses.replace(case, heads=1, kv_heads=1, blocks_per_head=False)
    parts = (
        [dataclasses.replace(one_head, seed=case.seed + n) for n in range(case.heads)] if case.blocks_per_head else []
    )
    attends = [make(kernels, masks, part, config, interpret) for part in parts or [case]]

    stored = None
    if case.block_size and not runnable:
        # These stored tiles come to a gigabyte, which as a constant takes minutes to compile.
        stored = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if x.size > 2**20 else x, attends)

    def example(kernel: Any, q: Any, k: Any, v: Any, d_out: Any, ids: Any) -> Any:
        segments = None if ids is None else kernels.SegmentIds(jnp.ones_like(ids) if case.padded else ids, ids)
        out, backward = jax.vjp(lambda *qkv: kernel(*qkv, segment_ids=segments), q, k, v)
        return out, backward(d_out)

    def step(stored: Any, *examples: tuple) -> list[Any]:
        return [example(kernel, *arrays) for kernel, arrays in zip(itertools.cycle(stored or attends), examples)]

    each = one_head if parts else case
    shapes = each.q_shape, each.kv_shape, each.v_shape, (*each.q_shape[:3], each.v_shape[3])
    arrays = [jax.ShapeDtypeStruct(shape[1:], jnp.bfloat16) for shape in shapes]
    segments = case.real_keys.astype(np.int32) if case.padded else case.document_ids if case.documents else None
    examples = [None] * case.batch * len(attends) if segments is None else list(segments)
    large = max(config.forward[0], config.backward[0]) > 1024 or "dynamic_mask" in config.options
    return step, (stored, *((*arrays, ids) for ids in examples)), MORE_VMEM if large else {}


class Priced(NamedTuple):
    """Seconds."""

    kernels: list[float]
    layout: float
    total: float


def modelled(peer: str, chip: str, case: Case, config: Config | None = None) -> Priced:
    """By the model of `bsa.estimate`."""
    fn, args, _ = build(peer, case, config or WINNERS[peer, chip][case.name])
    found = tpu_model.replayed(fn, args, chip)
    times = timing.Counts(found, CHIPS[chip]).times()
    layout = sum(seconds for (x, _), seconds in zip(found.fusions, times.fusions, strict=True) if x.is_layout)
    return Priced(times.kernels.tolist(), layout, times.total)


def compiled(peer: str, chip: str, case: Case, config: Config | None = None) -> Priced:
    """By the compiler's schedule."""
    config = config or WINNERS[peer, chip][case.name]
    job = {"peer": peer, "case": case, "config": config, "runnable": False}
    result = tpu_model.estimate("benchmarks.contenders.tpu_peers:build", chip, **job)
    if case.block_size:  # were the stored tiles a constant, the compiler would widen them once, not at every step
        result.xla = [op for op in result.xla if not op[0].startswith("convert")]
    return Priced([kernel.seconds for kernel in result.kernels], 0.0, result.seconds)


def measured(peer: str, chip: str, case: Case) -> float:
    """Seconds of the same function on this process's TPU."""
    return tpu_model.measure(*build(peer, case, WINNERS[peer, chip][case.name]))


def _first_round(peer: str, case: Case) -> list[Config]:
    """The passes are independent, so each attempt has one forward tiling and one backward."""
    small, medium, large = (256, 256, 256), (512, 512, 512), (1024, 1024, 1024)
    chunked, wide, huge = (1024, 1024, 512), (1024, 2048, 512), (2048, 2048, 512)
    pairs: list[tuple[Tiles, Tiles]] = [(medium, medium), (chunked, large)]
    if case.length <= 512:
        return [Config(tiles, tiles) for tiles in (small, medium)]
    if (case.block_size or case.window or 256) <= 128:
        pairs += [((128, 128, 128),) * 2, (small, small), ((1024, 1024, 256), chunked)]
    elif case.block_size or case.window:
        pairs += [((512, 512, 256), (512, 512, 256)), ((512, 1024, 512), (512, 1024, 1024))]
    else:
        pairs += [((1024, 1024, 256), chunked), *[(huge, huge)] * (peer == "splash" or not case.documents)]
    if peer == "tokamax":
        return list(itertools.starmap(Config, pairs))
    # Splash's fused backward writes a whole dQ for each tile of keys, so it needs few, wide tiles.
    configs = [Config(f, b, ("split_backward",) if b[1] < 1024 else ()) for f, b in pairs]
    return [*configs, Config((1024, 512, 512), wide), Config(large, large, ("split_backward",))]


def _variations(peer: str, case: Case, best: Config) -> list[Config]:
    """Options to try on top of the best configuration so far."""
    variations = []
    if not (case.window or case.block_size or case.documents):  # the most work for one transpose of K
        variations.append(best.plus("k_transposed"))
    if case.width % 128:
        variations.append(best.plus("all_transposed"))
    if case.window:
        variations.append(best.plus("stored_mask"))
    if peer == "splash" and case.documents:
        tiles = (1024, 1024, 512)
        variations += [Config(tiles, tiles, ("dynamic_mask", *more)) for more in ((), ("split_backward",))]
    if peer == "tokamax":
        variations += [best.plus("scheduler"), best.plus("dq_in_place")]
        if case.heads > case.kv_heads:
            variations += [Config((rows, 512, 512), best.backward, ("stack_heads",)) for rows in (256, 512)]
        if not (case.window or case.block_size or case.padded):
            skip = ("skip_diagonal", "fine_diagonal")
            forward = (best.forward[1], *best.forward[1:])
            variations += [Config(forward, (1024,) * 3, options) for options in (skip[:1], skip)]
            variations += [Config(forward, (2048,) * 3, skip)] * (not case.documents)
    return variations


def search(peer: str, chip: str, case: Case, price: Callable[..., Priced]) -> Config:
    """The best tiles for each pass, then each option alone, then all that helped, beside the winner so far."""
    case = dataclasses.replace(case, batch=1, **({"heads": 1, "kv_heads": 1} if case.blocks_per_head else {}))
    tried: dict[Config, Priced] = {}

    def attempt(configs: Sequence[Config]) -> None:
        for config in dict.fromkeys(config for config in configs if config not in tried):
            try:
                tried[config] = result = price(peer, chip, case, config)
            except (CompileError, ValueError, NotImplementedError) as refusal:
                print(f"  {config}: {str(refusal).strip().splitlines()[-1][:200]}", flush=True)
                continue
            parts = [*result.kernels, result.total - sum(result.kernels)]
            print(f"  {config}: {' + '.join(f'{case.per_head_us(s):.0f}' for s in parts)}", flush=True)

    attempt(_first_round(peer, case))
    forward = min(tried, key=lambda c: tried[c].kernels[0])
    backward = min(tried, key=lambda c: tried[c].total - tried[c].kernels[0])
    base = backward._replace(forward=forward.forward)
    variations = _variations(peer, case, base)
    attempt([base, *variations])
    helped = [c for c in variations if c in tried and tried[c].total < tried[base].total]
    best = min(tried, key=lambda c: tried[c].total)
    attempt(
        [
            best.plus(*(o for c in helped if c[:2] == base[:2] for o in c.options)),
            WINNERS[peer, chip].get(case.name, best),
        ]
    )
    return min(tried, key=lambda c: tried[c].total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [name for name, case in ALL_CASES.items() if not case.decodes]
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {', '.join(names)}; default all")
    parser.add_argument("--peer", choices=PACKAGES, default="splash")
    parser.add_argument("--chip", choices=("v5e", "v6e"), default="v5e")
    parser.add_argument("--search", action="store_true", help="search for the best configurations")
    parser.add_argument("--compiler", action="store_true", help="price by libtpu's schedule")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}; the cases are {', '.join(names)}")
    price = compiled if options.compiler else modelled
    for case in map(ALL_CASES.get, options.cases or names):
        if options.search:
            print(f'"{case.name}": {search(options.peer, options.chip, case, price)},', flush=True)
        else:
            print(f"{case.name:<20}{case.per_head_us(price(options.peer, options.chip, case).total):8.0f} us a head")


if __name__ == "__main__":
    main()
