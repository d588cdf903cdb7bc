"""The stated limits. docs/limits.md gives their reasons."""

from __future__ import annotations

MAX_LENGTH = 1 << 22
MAX_HEAD_WIDTH = 576
MAX_SHIFT = 1 << 28
MAX_POSITION = (1 << 30) - 1  # after all shifts; with a window, or one more shift, it stays within int32
MAX_DEPTH = 128  # of a mask's operators; expressions are walked recursively
TABLE_BYTES = 1 << 30  # any one table that is quadratic in tiles, blocks or tokens
BAND_BYTES = 1 << 28  # what is made for one band of queries: a router's scores, or a score_mod's tables of pairs


def check_table(what: str, size_bytes: int) -> None:
    if size_bytes > TABLE_BYTES:
        raise ValueError(
            f"this mask needs {size_bytes / 2**30:.2f} GiB for {what}, over the limit of "
            f"{TABLE_BYTES / 2**30:g} GiB; use larger blocks, share the mask between heads or examples, "
            "or pass fewer examples or tokens in one call."
        )
