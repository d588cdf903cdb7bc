"""Text files as documents, packed end to end into sequences of bytes."""

from __future__ import annotations

import argparse
import codecs
import io
import random
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import charset_normalizer
import torch

START = 256  # the token before each document; the others are UTF-8 bytes
VOCABULARY = 257
UNICODE = ["utf_8", "utf_16", "utf_32"]  # a file shows which of these it is in, but not which code page


def standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def encoding_flag(text: str) -> str:
    try:
        b"text".decode(text, "ignore")  # refuses codecs such as hex too
    except LookupError:
        raise argparse.ArgumentTypeError(f"got {text!r}; pass a name such as utf-8 or cp1252") from None
    return codecs.lookup(text).name


def read_text(path: Path, encoding: str | None) -> str | None:
    """The file's text with Unix line ends, or None if it is no text in that encoding, or by default in Unicode."""
    match = charset_normalizer.from_path(path, cp_isolation=[encoding] if encoding else UNICODE).best()
    return None if match is None else io.StringIO(str(match), newline=None).read()


def _unreadable(path: Path, encoding: str | None) -> str:
    return f"{path} is not {encoding or 'Unicode'} text; save it as UTF-8 text, or pass its --encoding, such as cp1252."


def read_documents(paths: Sequence[Path], encoding: str | None = None) -> list[bytes]:
    """One document for each file. A folder stands for the text files under it that are not hidden."""
    texts = []
    for path in paths:
        if path.is_dir():
            texts += _texts_under(path, encoding)
        elif (text := read_text(path, encoding)) is not None:
            texts.append(text)
        else:
            raise ValueError(_unreadable(path, encoding))
    documents = [text.encode() for text in texts if text.strip()]
    if not documents:
        raise ValueError(f"found no text in {', '.join(map(str, paths))}; pass files that are not empty.")
    return documents


def _texts_under(folder: Path, encoding: str | None) -> Iterator[str]:
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            if (text := read_text(path, encoding)) is not None:
                yield text
            else:
                print(f"skipping a file: {_unreadable(path, encoding)}", file=sys.stderr)


def batches(documents: Sequence[bytes], batch: int, length: int, seed: int) -> Iterator[torch.Tensor]:
    """Endless int32 [batch, length + 1], cut at random from the documents laid end to end in a ring."""
    generator = random.Random(seed)
    start = torch.tensor([START], dtype=torch.int16)
    pieces = (torch.frombuffer(bytearray(document), dtype=torch.uint8) for document in documents)
    ring = torch.cat([part for piece in pieces for part in (start, piece)])
    while True:
        firsts = torch.tensor([generator.randrange(len(ring)) for _ in range(batch)])
        yield ring[(firsts[:, None] + torch.arange(length + 1)) % len(ring)].int()
