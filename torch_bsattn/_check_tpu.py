"""Compile a training step for a TPU, on a machine that has none."""

from __future__ import annotations

from collections.abc import Callable


def check_tpu(step: Callable[[], object], *, chip: str = "v5e", topology: str | None = None) -> object:
    raise NotImplementedError
