"""Cut a stream of tensors into buckets of bounded size."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Bucket(NamedTuple):
    spans: list[tuple[int, int]]
    """The (offset, length) in the image of each successive piece of `data`."""
    data: NDArray[np.uint8]


def pack(tensors: Iterable[tuple[int, NDArray[np.uint8]]], size: int) -> Iterator[Bucket]:
    """Bytes are copied as they arrive, so the sender may reuse a tensor's memory for the next."""
    spans: list[tuple[int, int]] = []
    buffer, used = np.empty(size, np.uint8), 0
    for offset, data in tensors:
        while len(data):
            length = min(len(data), size - used)
            buffer[used : used + length] = data[:length]
            spans.append((offset, length))
            data, offset, used = data[length:], offset + length, used + length
            if used == size:
                yield Bucket(spans, buffer)
                spans, buffer, used = [], np.empty(size, np.uint8), 0
    if spans:
        yield Bucket(spans, buffer[:used])
