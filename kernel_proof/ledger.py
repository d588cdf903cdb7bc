"""The digests of the modules that libtpu has compiled, for each version of JAX, case, chip and kernel."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from jax_kernels.target import CHIPS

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


def table(families: Sequence[str]) -> str:
    """For the docs: the chips for which libtpu has compiled a case of each family, in Markdown."""
    entries = read()
    versions = sorted({entry.jax for entry in entries}, key=Version)
    rows = [["family", *(f"compiled with jax {version}" for version in versions)]]
    for family in families:
        chips = ({x.chip for x in entries if (x.family, x.jax) == (family, version)} for version in versions)
        rows.append([family, *(", ".join(filter(found.__contains__, CHIPS)) or "only checked" for found in chips)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
