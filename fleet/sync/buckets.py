"""Cut a stream of tensors into buckets of bounded size."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Spans = list[tuple[int, int]]


class Bucket(NamedTuple):
    spans: Spans
    """The (offset, length) in the image of each successive piece."""
    data: Bytes
    """The pieces or, with a base, how they differ from that image's."""
    base: int = 0
    """The fingerprint of an image, or 0."""

    def header(self) -> NDArray[np.int64]:
        """All but the data, for a transport that carries only arrays."""
        return np.array([self.base, *chain.from_iterable(self.spans)], np.int64)

    @classmethod
    def of(cls, header: Sequence[int], data: Bytes) -> "Bucket":
        return cls(list(zip(header[1::2], header[2::2], strict=True)), data, header[0])


def pack(pieces: Iterable[tuple[int, Bytes]], size: int) -> Iterator[Bucket]:
    """Bytes are copied as they arrive, so the sender may reuse a tensor's memory for the next."""
    spans: Spans = []
    buffer, used = np.empty(size, np.uint8), 0
    for offset, data in pieces:
        while len(data):
            length = min(len(data), size - used)
            buffer[used : used + length] = data[:length]
            start, before = spans.pop() if spans and sum(spans[-1]) == offset else (offset, 0)
            spans.append((start, before + length))
            data, offset, used = data[length:], offset + length, used + length
            if used == size:
                yield Bucket(spans, buffer)
                spans, buffer, used = [], np.empty(size, np.uint8), 0
    if spans:
        yield Bucket(spans, buffer[:used])


def pieces_of(spans: Spans, data: Bytes) -> Iterator[tuple[int, Bytes]]:
    """Each piece's offset in the image, and its part of `data`."""
    for offset, length in spans:
        yield offset, data[:length]
        data = data[length:]


def write_at(image: int, offset: int, data: Bytes) -> None:
    while len(data):  # a full disk first shows as a short write
        written = os.pwrite(image, data.data, offset)
        data, offset = data[written:], offset + written
