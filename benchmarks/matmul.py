"""Block-sparse matmul at 10% density, beside dense matmul and the plain block-sparse kernel.

    python -m benchmarks.matmul tpu --chip v5e    # modelled; --measure times the same functions on a TPU
    python -m benchmarks.matmul cpu               # measured

The plain kernel has the form that the Pallas documentation teaches: 512 tiles, a grid over column tiles and
presorted blocks, and zeros aliased into the output. Ours is also charged for sorting its coordinates.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.model import tpu_model
from benchmarks.model.tpu_cycles import CompileError
from jax_kernels import matmul
from jax_kernels.target import CHIPS, Target

DENSITY = 0.1
FORMS = ("dense", "plain", "block_sparse_matmul", "sampled_block_matmul")


def coordinates(size: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Seeded, distinct and unsorted."""
    side = size // block
    chosen = np.random.RandomState(0).permutation(side * side)[: round(DENSITY * side * side)]
    return np.divmod(chosen.astype(np.int32), side)


def plain_matmul(blocks: Any, rows: Any, cols: Any, dense: Any, zeros: Any, interpret: bool = False) -> Any:
    count, block, _ = blocks.shape

    def kernel(rows: Any, _: Any, tile: Any, dense: Any, zeros: Any, out: Any, total: Any) -> None:
        step = pl.program_id(1)

        @pl.when((step == 0) | (rows[step] != rows[jnp.maximum(step - 1, 0)]))
        def begin_row() -> None:
            total[...] = jnp.zeros_like(total)

        total[...] += jnp.dot(tile[...], dense[...], preferred_element_type=jnp.float32)

        @pl.when((step == count - 1) | (rows[step] != rows[jnp.minimum(step + 1, count - 1)]))
        def finish_row() -> None:
            out[...] = total[...].astype(out.dtype)

    out_spec = pl.BlockSpec((block, block), lambda j, s, rows, cols: (rows[s], j))
    layout = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(dense.shape[1] // block, count),
        in_specs=[
            pl.BlockSpec((None, block, block), lambda j, s, rows, cols: (s, 0, 0)),
            pl.BlockSpec((block, block), lambda j, s, rows, cols: (cols[s], j)),
            out_spec,
        ],
        out_specs=out_spec,
        scratch_shapes=[pltpu.VMEM((block, block), jnp.float32)],
    )
    out_shape = jax.ShapeDtypeStruct(zeros.shape, zeros.dtype)
    call = pl.pallas_call(kernel, out_shape, grid_spec=layout, input_output_aliases={4: 0}, interpret=interpret)
    return call(rows, cols, blocks, dense, zeros)


def build(form: str, chip: str, size: int, block: int) -> tuple[Callable[..., Any], tuple]:
    rows, cols = coordinates(size, block)
    square = jax.ShapeDtypeStruct((size, size), jnp.bfloat16)
    blocks = jax.ShapeDtypeStruct((len(rows), block, block), jnp.bfloat16)
    static = matmul.Product("auto", (size, size), (block, block)), Target("tpu", CHIPS[chip])
    order = np.lexsort((cols, rows))
    return {
        "dense": (jnp.matmul, (square, square)),
        "plain": (
            lambda *args: plain_matmul(*args, jnp.zeros_like(square)),
            (blocks, rows[order], cols[order], square),
        ),
        "block_sparse_matmul": (lambda *args: matmul.multiply(*static, *args), (blocks, rows, cols, square)),
        "sampled_block_matmul": (lambda *args: matmul.sample(*static, *args), (square, square, rows, cols)),
    }[form]


def on_tpu(chip: str, size: int, block: int, measure: bool) -> None:
    jobs = [{"form": form, "chip": chip, "size": size, "block": block} for form in FORMS]
    if measure:
        if jax.default_backend() != "tpu":
            raise SystemExit("--measure needs a TPU, and JAX finds none; leave it out to use the model.")
        times = [tpu_model.measure(*build(**job)) for job in jobs]
    else:
        results = tpu_model.estimate_each("benchmarks.matmul:build", chip, jobs)
        for result in results:
            if isinstance(result, CompileError):
                raise result
        times = [result.seconds for result in results]
    print(f"{'measured' if measure else 'modelled'} {chip}, {size}^3, bf16, {DENSITY:.0%} of {block} blocks")
    print(f"{'':<22}{'ms':>8}{'x dense':>9}{'x plain':>9}")
    for form, seconds in zip(FORMS, times, strict=True):
        against_plain = "" if form == "sampled_block_matmul" else f"{times[1] / seconds:>9.2f}"
        print(f"{form:<22}{seconds * 1e3:>8.2f}{times[0] / seconds:>9.2f}{against_plain}")


def on_cpu(size: int, block: int, repeats: int = 5) -> None:
    import torch

    import torch_bsattn as bsa

    rows, cols = map(torch.from_numpy, coordinates(size, block))
    left, right, blocks = (
        torch.randn(size, size),
        torch.randn(size, size),
        torch.randn(len(rows), block, block),
    )
    forms = {
        "torch.matmul": lambda: left @ right,
        "block_sparse_matmul": lambda: bsa.block_sparse_matmul(blocks, rows, cols, right, num_rows=size),
        "sampled_block_matmul": lambda: bsa.sampled_block_matmul(left, right.T, rows, cols, block_size=block),
    }
    best = dict.fromkeys(forms, float("inf"))
    for _ in range(1 + repeats):  # interleaved, so that a busy machine slows all alike; the first compiles
        for name, form in forms.items():
            start = time.perf_counter()
            form()
            best[name] = min(best[name], time.perf_counter() - start)
    print(f"measured on {torch.get_num_threads()} threads, {size}^3, float32, {DENSITY:.0%} of {block} blocks")
    print(f"{'':<22}{'ms':>8}{'x dense':>9}")
    for name, seconds in best.items():
        print(f"{name:<22}{seconds * 1e3:>8.1f}{best['torch.matmul'] / seconds:>9.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=("tpu", "cpu"))
    parser.add_argument("--chip", choices=("v5e", "v6e"), default="v5e")
    parser.add_argument("--measure", action="store_true", help="run on this machine's TPU")
    parser.add_argument("--size", type=int, help="of every side; default 16384 on TPU and 4096 on CPU")
    parser.add_argument("--block", type=int, help="default 512 on TPU and 128 on CPU")
    options = parser.parse_args()
    size, block = (16384, 512) if options.device == "tpu" else (4096, 128)
    size, block = options.size or size, options.block or block
    if block < 1 or size % block or size < 4 * block:
        parser.error(f"--size is {size} and --block {block}; the size must be 4 or more whole blocks")
    if options.device == "tpu":
        on_tpu(options.chip, size, block, options.measure)
    else:
        on_cpu(size, block)


if __name__ == "__main__":
    main()
