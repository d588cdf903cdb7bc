"""Each chip's speeds. `python -m benchmarks.model.calibrate` fits the rates to hardware times, and prints them."""

from __future__ import annotations

from typing import NamedTuple


class Core(NamedTuple):
    """What is published of one core. The clock follows from its peak in bfloat16, with four matrix units' worth."""

    clock_hz: float
    hbm_bytes_per_s: float
    vector_slots: int = 4  # operations on a register in each cycle


class FittedRates(NamedTuple):
    """What is fitted."""

    restart: float  # cycles to fill an empty pipeline: at a step of the grid, and in each stretch of code with products
    exposed: float  # of the matrix or the vector work, whichever is less, the share that the other does not hide
    select: float  # cycles by which masking one register delays a lone product; a stretch's products share the delay
    xla_share: float  # of HBM's bandwidth, which XLA's own operations reach
    # Only tpu7x has times that show these, so the other chips take its values.
    copy_share: float = 1.0  # of HBM's bandwidth, which a kernel's copies reach
    copy: float = 134  # cycles to start a copy by hand


CORES = {
    "v4": Core(1.05e9, 615e9, vector_slots=2),
    "v5e": Core(1.5e9, 820e9),
    "v5p": Core(1.75e9, 1230e9),
    "v6e": Core(1.75e9, 1640e9),
    "tpu7x": Core(2.2e9, 3700e9),
}

FITTED = {
    "v5p": FittedRates(267, 0.2, 4.64, 1.0),
    "v6e": FittedRates(201, 0.506, 1.14, 0.895),
    "tpu7x": FittedRates(445, 0.67, 0.884, 0.591),
}
RATES = {chip: FITTED.get(chip, FITTED["v5p"]) for chip in CORES}  # v4 and v5e have v5p's matrix units, and no times

# These are not fitted.
PASS_CYCLES = 2  # for 8 rows, on all of a core's matrix units together
LATENCY_S = 270e-9  # of a copy; it gives the time that Pallas's matmul tutorial reports for small tiles on v5e
PIECE_BYTES = 512  # what each break in a copy's addresses wastes
LOOKUP_CYCLES = 8  # for each slice of a gather
