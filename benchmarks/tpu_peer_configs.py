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


WINNERS: dict[tuple[str, str], dict[str, Config]] = {}
