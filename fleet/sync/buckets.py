"""What travels to a store. A block is a few spans of the image, and a bucket is a few blocks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from fleet.errors import FleetError
from fleet.sync.layout import Spans

Bytes = NDArray[np.uint8]

WHOLE = -1
SELF_TEST = -1
TEST_PATTERN = (np.arange(1 << 16) % 251).astype(np.uint8)


class Block(NamedTuple):
    spans: Spans
    data: Any
    """The bytes of the spans or, for a delta, how they changed. On a GPU, a tensor of bytes."""
    changed: int = WHOLE
    """For a delta, the number of words that changed."""


class Bucket(NamedTuple):
    """Two flat arrays, so that any transport can carry it."""

    header: NDArray[np.int64]
    """The base, the number of blocks, three figures for each block, all their spans, and a hash."""
    data: Any

    @classmethod
    def of(cls, blocks: Sequence[Block], base: int = 0) -> "Bucket":
        """`base` is the publish to which the deltas apply."""
        figures = [(block.changed, len(block.data), len(block.spans)) for block in blocks]
        tables: list[Any] = [[base, len(blocks)], figures, *(block.spans for block in blocks)]
        header = np.concatenate(tables, axis=None, dtype=np.int64)
        header = np.append(header, _hash(header))
        if len(blocks) == 1:  # as always on a GPU
            return cls(header, blocks[0].data)
        return cls(header, np.concatenate([block.data for block in blocks]))

    @classmethod
    def self_test(cls) -> "Bucket":
        """A store keeps nothing of it, and says whether it came intact."""
        return cls(np.array([SELF_TEST, 0]), TEST_PATTERN.copy())

    @property
    def base(self) -> int:
        return int(self.header[0])

    def blocks(self) -> Iterator[Block]:
        """Raises FleetError if the header was damaged on its way."""
        if self.header[-1] != _hash(self.header[:-1]):
            raise FleetError("a bucket was damaged on its way")
        figures, rest = np.split(self.header[2:-1], [3 * self.header[1]])
        spans, data = rest.reshape(-1, 2), self.data
        for changed, size, count in figures.reshape(-1, 3).tolist():
            yield Block(spans[:count], data[:size], changed)
            spans, data = spans[count:], data[size:]


def _hash(header: NDArray[np.int64]) -> int:
    return xxh3_64_intdigest(header.tobytes()) >> 1


def read_spans(image: Bytes, spans: Spans, out: Bytes | None = None) -> Bytes:
    """One after the other. Without `out`, a single span is not copied."""
    pieces = [image[offset : offset + size] for offset, size in spans.tolist()]
    return pieces[0] if len(pieces) == 1 and out is None else np.concatenate(pieces, out=out)
