"""A bucket as its differences from the image before, without loss.

An optimizer step changes few BF16 values, each by a few units in the last place. So the gaps
between the 16-bit words that changed are small, as are the changes, and their bytes compress well.

Each block is encoded alone, on any of several threads. A delta is a table of each block's count of
changes and encoded size, followed by the blocks.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleet.weights.buckets import Bucket, Bytes, cut, pieces_of, write_at

BLOCK_BYTES = 1 << 20  # compared at once, within the CPU's cache
MOST_CHANGED = 0.25  # beyond this share, encoding a block saves less than it costs
WHOLE = -1  # the count of a block that is sent as it is
TABLE, GAP, WORD = np.dtype("<i4"), np.dtype("<u4"), np.dtype("<u2")
THREADS = min(16, len(os.sched_getaffinity(0)))


def encode(bucket: Bucket, base: int, fingerprint: int) -> Bucket:
    """Against the image open as `base`. Returns the bucket itself where that is cheaper."""
    from fleet.weights.changes import changes  # only a sender needs numba

    def encode_block(block: tuple[int, Bytes]) -> tuple[int, Bytes]:
        offset, data = block
        old = _read_words(base, offset, len(data))
        new = np.pad(data, (0, old.nbytes - len(data))) if old.nbytes > len(data) else data
        planes = changes(old, new.view(WORD))
        if (count := planes.shape[1]) > MOST_CHANGED * len(old):
            return WHOLE, data
        return count, np.frombuffer(pa.Codec("zstd", 1).compress(planes.ravel()), np.uint8)

    with ThreadPoolExecutor(THREADS) as threads:
        blocks = list(threads.map(encode_block, pieces_of(bucket.spans, bucket.data, BLOCK_BYTES)))
    table = np.array([(count, len(data)) for count, data in blocks], TABLE)
    if table.nbytes + table[:, 1].sum() >= len(bucket.data):
        return bucket
    parts = [table.ravel().view(np.uint8), *(data for _, data in blocks)]
    return Bucket(bucket.spans, np.concatenate(parts), fingerprint)


def apply(delta: Bucket, base: int, image: int) -> None:
    """Write the new bytes into another image, so that applying it again changes nothing."""

    def apply_block(span: tuple[int, int], count: int, data: Bytes) -> None:
        offset, length = span
        if count != WHOLE:
            size = count * (GAP.itemsize + WORD.itemsize)
            planes = np.frombuffer(pa.Codec("zstd").decompress(data, size), np.uint8)
            gaps, changes = np.split(planes, [count * GAP.itemsize])
            words = _read_words(base, offset, length)
            words[_numbers(gaps, GAP).cumsum(dtype=np.intp)] += _numbers(changes, WORD)
            data = words.view(np.uint8)[:length]
        write_at(image, offset, data)

    spans = list(cut(delta.spans, BLOCK_BYTES))
    table, rest = np.split(delta.data, [2 * TABLE.itemsize * len(spans)])
    counts, sizes = table.view(TABLE).reshape(-1, 2).T
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(apply_block, spans, counts.tolist(), np.split(rest, sizes.cumsum()[:-1])))


def _read_words(image: int, offset: int, length: int) -> NDArray[Any]:
    """Padded with zeros to a multiple of four words."""
    words = np.empty((length + 7) // 8 * 4, WORD)
    words[-4:] = 0
    os.preadv(image, [words.view(np.uint8)[:length].data], offset)
    return words


def _numbers(planes: Bytes, kind: np.dtype[Any]) -> NDArray[Any]:
    """From every first byte, then every second, which is how like bytes lie together."""
    numbers = np.zeros(len(planes) // kind.itemsize, kind)
    for byte, plane in enumerate(np.split(planes, kind.itemsize)):
        numbers |= plane.astype(kind) << 8 * byte
    return numbers
