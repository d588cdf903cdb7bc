"""The peers' best configurations, as `python -m benchmarks.tpu_peers --search` prints them."""

from __future__ import annotations

from typing import NamedTuple

Tiles = tuple[int, int, int]  # queries, keys fetched, keys computed at once


class Config(NamedTuple):
    forward: Tiles
    backward: Tiles
    options: tuple[str, ...] = ()

    def plus(self, *options: str) -> Config:
        return self._replace(options=tuple(dict.fromkeys((*self.options, *options))))

    def __repr__(self) -> str:
        return f"Config{tuple(self) if self.options else self[:2]}"


_MEDIUM, _LARGE, _CHUNKED, _HUGE = (512, 512, 512), (1024, 1024, 1024), (1024, 1024, 512), (2048, 2048, 512)
_SPLIT = Config(_MEDIUM, _MEDIUM, ("split_backward",))
_SPLASH = {
    "causal_8k": Config(_HUGE, _HUGE),
    "window_32k": _SPLIT,
    "window_global_16k": _SPLIT,
    "random128_16k": Config(_CHUNKED, _CHUNKED),
    "random512_16k": _SPLIT,
    "gqa_window_32k": _SPLIT,
    "documents_32k": Config(_CHUNKED, (1024, 2048, 512)),
}
_TOKAMAX = {
    **dict.fromkeys(_SPLASH, Config(_MEDIUM, _MEDIUM)),
    "causal_8k": Config(_CHUNKED, _LARGE, ("skip_diagonal", "fine_diagonal")),
    "random128_16k": Config(_CHUNKED, _CHUNKED),
}
WINNERS = {
    ("splash", "v5e"): _SPLASH,
    ("splash", "v6e"): _SPLASH,
    ("tokamax", "v5e"): _TOKAMAX,
    ("tokamax", "v6e"): _TOKAMAX,
}
