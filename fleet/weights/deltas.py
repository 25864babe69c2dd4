"""A bucket as its differences from the image before, without loss.

An optimizer step changes few BF16 values, each by a few units in the last place. So the gaps
between the 16-bit words that changed are small, as are the changes, and their bytes compress well.
"""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleet.weights.buckets import Bucket, Bytes, Spans, pieces_of

BLOCK_BYTES = 1 << 20  # compared at once, within the CPU's cache
MOST_CHANGED = 0.25  # beyond this share, encoding saves less than it costs
ZSTD = pa.Codec("zstd", compression_level=1)
COUNT, GAP, CHANGE = np.dtype("<u8"), np.dtype("<u4"), np.dtype("<u2")


def encode(bucket: Bucket, base: int, fingerprint: int) -> Bucket:
    """Against the image open as `base`. Returns the bucket itself where that is cheaper."""
    places, changes, room = [], [], MOST_CHANGED * len(bucket.data) / 2
    blocks = pieces_of(bucket.spans, bucket.data, BLOCK_BYTES)
    for (_, new), (_, _, first, old) in zip(blocks, _blocks(base, bucket.spans), strict=True):
        words = (np.append(new, np.uint8(0)) if len(new) % 2 else new).view(CHANGE)
        (changed,) = (words != old).nonzero()
        if (room := room - len(changed)) < 0:
            return bucket
        places.append((changed + first).astype(GAP))
        changes.append(words[changed] - old[changed])
    gaps = np.diff(np.concatenate(places), prepend=GAP.type(0))
    packed = ZSTD.compress(_planes(gaps) + _planes(np.concatenate(changes)), asbytes=True)
    data = np.frombuffer(COUNT.type(len(gaps)).tobytes() + packed, np.uint8)
    return Bucket(bucket.spans, data, fingerprint) if len(data) < len(bucket.data) else bucket


def decode(delta: Bucket, base: int) -> Iterator[tuple[int, Bytes]]:
    """The new bytes of each block, and their offset. Use each before taking the next."""
    count = int(np.frombuffer(delta.data[: COUNT.itemsize], COUNT)[0])
    split = count * GAP.itemsize
    unpacked = ZSTD.decompress(delta.data[COUNT.itemsize :], split + count * CHANGE.itemsize)
    planes = np.frombuffer(unpacked, np.uint8)
    places = _numbers(planes[:split], GAP).cumsum(dtype=np.int64)
    changes = _numbers(planes[split:], CHANGE)
    for offset, length, first, words in _blocks(base, delta.spans):
        here = slice(*places.searchsorted([first, first + len(words)]))
        words[places[here] - first] += changes[here]
        yield offset, words.view(np.uint8)[:length]


def _blocks(image: int, spans: Spans) -> Iterator[tuple[int, int, int, NDArray[Any]]]:
    """Each block's offset and length, the number of its first word, and its words."""
    buffer, first = np.empty(BLOCK_BYTES // 2, CHANGE), 0
    for start, size in spans:
        for offset in range(start, start + size, BLOCK_BYTES):
            length = min(BLOCK_BYTES, start + size - offset)
            words = buffer[: (length + 1) // 2]
            words[-1] = 0  # an odd block ends in half a word
            os.preadv(image, [words.view(np.uint8)[:length].data], offset)
            yield offset, length, first, words
            first += len(words)


def _planes(numbers: NDArray[Any]) -> bytes:
    """Every first byte, then every second, so that like bytes lie together."""
    return numbers.view(np.uint8).reshape(-1, numbers.itemsize).T.tobytes()


def _numbers(planes: Bytes, kind: np.dtype[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(planes.reshape(kind.itemsize, -1).T).view(kind).ravel()
