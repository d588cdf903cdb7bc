"""The peers' best known configurations. `python -m benchmarks.contenders.tpu_peers --search` looks for better ones."""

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


_TINY, _MEDIUM, _LARGE, _LARGEST = ((side, side, side) for side in (128, 512, 1024, 2048))
_CHUNKED, _WIDE, _HUGE = (1024, 1024, 512), (1024, 2048, 512), (2048, 2048, 512)
_SPLIT, _IN_PLACE, _STORED = ("split_backward",), ("dq_in_place",), ("stored_mask",)
_SKIP, _TURNED = ("skip_diagonal", "fine_diagonal"), ("all_transposed",)
_SMALL, _STREAMED = (256, 256, 256), (1024, 1024, 256)
_SPLASH = {
    "causal_8k": Config(_HUGE, _HUGE),
    "window_32k": Config(_MEDIUM, _MEDIUM, _SPLIT),
    "window_global_16k": Config(_CHUNKED, _LARGE),
    "random128_16k": Config(_TINY, _WIDE),
    "random512_16k": Config(_MEDIUM, _MEDIUM, _SPLIT),
    "gqa_window_32k": Config(_MEDIUM, _MEDIUM, _SPLIT),
    "documents_32k": Config(_CHUNKED, _WIDE, ("dynamic_mask",)),
    "llama_1b": Config(_STREAMED, _CHUNKED, _TURNED),
    "gpt_oss": Config(_SMALL, _SMALL, (*_SPLIT, *_TURNED)),
    "bert": Config(_MEDIUM, _MEDIUM, _TURNED),
    "mla": Config(_STREAMED, _HUGE, _TURNED),
}
_TOKAMAX = {
    "causal_8k": Config(_HUGE, _LARGEST, _SKIP),
    "window_32k": Config(_CHUNKED, _LARGE, _IN_PLACE),
    "window_global_16k": Config(_MEDIUM, (512, 512, 256)),
    "random128_16k": Config(_CHUNKED, _TINY),
    "random512_16k": Config(_MEDIUM, _MEDIUM),
    "gqa_window_32k": Config(_MEDIUM, _LARGE, (*_IN_PLACE, "stack_heads")),
    "documents_32k": Config(_CHUNKED, _LARGE, _SKIP),
    "llama_1b": Config(_STREAMED, _LARGE, (*_SKIP, *_TURNED)),
    "gpt_oss": Config((256, 512, 512), _SMALL, ("stack_heads", *_TURNED, *_IN_PLACE)),
    "bert": Config(_MEDIUM, _MEDIUM, (*_TURNED, *_IN_PLACE)),
    "mla": Config(_STREAMED, _LARGE, (*_SKIP, *_TURNED)),
}
WINNERS = {
    ("splash", "v5e"): _SPLASH | {"causal_8k": Config(_STREAMED, _LARGE)},
    ("splash", "v6e"): {
        **_SPLASH,
        "window_32k": Config(_CHUNKED, _LARGE, _SPLIT),
        "window_global_16k": Config(_CHUNKED, _LARGE, _STORED),
        "random128_16k": Config(_CHUNKED, (1024, 2048, 1024)),
        "gqa_window_32k": Config(_CHUNKED, _LARGE, _SPLIT),
        "llama_1b": Config(_HUGE, _CHUNKED, _TURNED),
        "gpt_oss": Config(_MEDIUM, _MEDIUM, (*_SPLIT, *_TURNED)),
        "mla": Config(_HUGE, _HUGE, _TURNED),
    },
    ("tokamax", "v5e"): _TOKAMAX,
    ("tokamax", "v6e"): {
        **_TOKAMAX,
        "window_32k": _TOKAMAX["window_32k"].plus(*_STORED),
        "window_global_16k": Config(_MEDIUM, _MEDIUM, _STORED),
        "random128_16k": Config(_HUGE, _LARGEST),
        "gqa_window_32k": _TOKAMAX["gqa_window_32k"].plus(*_STORED),
        "llama_1b": Config(_CHUNKED, _LARGE, (*_SKIP, *_TURNED)),
        "bert": Config(_MEDIUM, _MEDIUM, _TURNED),
        "mla": Config(_CHUNKED, _LARGEST, (*_SKIP, *_TURNED)),
    },
}
for _winners in WINNERS.values():  # these three were not searched, and take the tiles of the most similar case
    _winners |= {"long_window": _winners["gqa_window_32k"], "blocks64": _winners["random128_16k"]}
    _winners["wide_512"] = Config(_CHUNKED, _CHUNKED)
