"""Follow an append-only JSONL file, reading each byte once."""

import math
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

FIRST_BYTES = 256


class Tail(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        self.offset = 0
        self.damage: list[str] = []
        """Lines that are whole and make no sense. A torn last line is merely unfinished."""
        self._decoder = msgspec.json.Decoder(kind)
        self._lines, self._first = 0, b""

    def is_replaced(self, file: Path | None) -> bool:
        """Whether what was read so far is no longer how the file begins."""
        if not self.offset:
            return False
        if file is None or file.stat().st_size < self.offset:
            return True
        with open(file, "rb", buffering=0) as stream:
            return stream.read(len(self._first)) != self._first

    def read(self, file: Path | None, end: float = math.inf) -> Iterator[T]:
        if file is None:
            return
        with open(file, "rb", buffering=1 << 20) as stream:
            stream.seek(self.offset)
            for line in stream:
                if not line.endswith(b"\n") or self.offset >= end:
                    return
                self._first = self._first or line[:FIRST_BYTES]
                self.offset, self._lines = self.offset + len(line), self._lines + 1
                try:
                    if not line.isspace():
                        yield self._decoder.decode(line.removeprefix(BOM_UTF8))
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    self.damage.append(f"{file.name}, line {self._lines}: {error}")
