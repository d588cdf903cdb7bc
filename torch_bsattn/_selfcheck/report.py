"""What the check found, as data and as text."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import textwrap
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

_PACKAGES = ("torch-bsattn", "torch", "jax", "jaxlib", "libtpu", "torch_xla", "torch_tpu", "torchax")
_SETTINGS = (
    *("PJRT_DEVICE", "LIBTPU_INIT_ARGS", "TPU_ACCELERATOR_TYPE", "TPU_VISIBLE_CHIPS", "CUDA_VISIBLE_DEVICES"),
    *("XLA_FLAGS", "XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_SPMD", "JAX_PLATFORMS"),
)
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Z]:)?(?!/(?:dev|sys)/)(?:[/\\][\w.@+~-]+)+(?=[/\\])")
_ADDRESS = re.compile(r"(?<![\w.])[1-9]\d{0,2}(?:\.\d{1,3}){3}(?!\w|\.\d)")


def anonymous(text: str) -> str:
    """Without folders, network addresses, or the names of the user and the hosts."""
    hosts = [platform.node(), *os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")]
    names = {name: "<host>" for host in hosts for name in (host, host.partition(".")[0])}
    with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    text = _ADDRESS.sub("<address>", _FOLDERS.sub("...", text))
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", names[name], text)
    return text


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _settings() -> dict[str, str]:
    return {name: anonymous(os.environ[name]) for name in _SETTINGS if name in os.environ}


@dataclass
class Findings:
    versions: dict[str, str] = field(default_factory=_versions)
    system: str = f"{platform.system()} {platform.machine()}"
    settings: dict[str, str] = field(default_factory=_settings)
    machine: dict[str, Any] | None = None  # `machine.Machine`'s fields
    accuracy: list[dict[str, Any]] = field(default_factory=list)  # `trials.compare`'s results
    times: list[dict[str, Any]] = field(default_factory=list)  # `trials.time`'s
    warnings: list[str] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)  # each has a step, a cause and a remedy

    @property
    def ok(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        about = [_wrapped("versions", ", ".join(f"{name} {version}" for name, version in self.versions.items()))]
        if self.settings:
            about.append(_wrapped("settings", ", ".join(f"{name}={value}" for name, value in self.settings.items())))
        if self.machine:
            about.append(_wrapped("runtime", "{runtime}, on {system}".format(system=self.system, **self.machine)))
            about.append(_wrapped("chip", self.machine["chip"] or "found no accelerator, so this checked the CPU"))
        parts = ["\n".join(about), self._accuracy_table(), self._time_table()]
        parts += [_wrapped("warning", warning) for warning in self.warnings]
        for failure in self.failures:
            labelled = zip(("FAILED", "cause", "remedy"), failure.values(), strict=True)
            parts.append("\n".join(_wrapped(label, text) for label, text in labelled))
        parts.append("All checks held." if self.ok else f"{len(self.failures)} failed.")
        return "\n\n".join(filter(None, parts))

    def _accuracy_table(self) -> str:
        if not self.accuracy:
            return ""
        lines = [
            "Largest error against float64, for the result that is nearest to its limit:",
            f"{'mask or family':<25}{'dtype':<10}{'result':<10}{'ours':>9}{'dense':>9}{'limit':>9}",
        ]
        for row in self.accuracy:
            numbers = "".join(f"{float(row[name]):9.1e}" for name in ("error", "dense_error", "limit"))
            lines.append(f"{row['mask']:<25}{row['dtype']:<10}{row['result']:<10}{numbers}  {'ok' * row['ok']}")
        return "\n".join(lines)

    def _time_table(self) -> str:
        if not self.times:
            return ""
        is_modelled = self.times[0]["modelled_ms"] is not None
        lines = [
            "Forward + backward of {shape} in {dtype}, with the host's time, in milliseconds:".format(**self.times[0]),
            f"{'mask':<18}{'ours':>9}{' modelled' * is_modelled}{'SDPA':>9}{'speed-up':>10}",
        ]
        for row in self.times:
            ours, theirs = row["ours_ms"], row["sdpa_ms"]
            beside = "  SDPA ran out of memory" if theirs is None else f"{theirs:9.2f}{theirs / ours:10.1f}"
            modelled = f"{row['modelled_ms']:9.2f}" if is_modelled else ""
            lines.append(f"{row['mask']:<18}{ours:9.2f}{modelled}{beside}")
        return "\n".join(lines)


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(text, 110, initial_indent=f"{label:<10}", subsequent_indent=" " * 10, break_on_hyphens=False)
