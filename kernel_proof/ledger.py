"""The digests of the modules that libtpu has compiled, for each version of JAX, case, chip and kernel."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("ledger.tsv")
_HEADER = "# What libtpu has compiled: jax, family, case, chip, kernel, digest. See docs/kernels.md before you edit it."


class Entry(NamedTuple):
    jax: str
    family: str
    case: str
    chip: str
    kernel: str


def read() -> dict[Entry, str]:
    rows = (line.split("\t") for line in PATH.read_text().splitlines()[1:])
    return {Entry(*entry): digest for *entry, digest in rows}


def write(digests: dict[Entry, str]) -> None:
    rows = ("\t".join([*entry, digest]) for entry, digest in sorted(digests.items()))
    PATH.write_text("\n".join([_HEADER, *rows, ""]))
