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

from fleet.errors import FleetError
from fleet.weights.buckets import Bucket, Bytes, cut, pieces_of, write_at

BLOCK_BYTES = 1 << 20  # compared at once, within the CPU's cache
MOST_CHANGED = 0.25  # beyond this share, encoding a block saves less than it costs
WHOLE = -1  # the count of a block that is sent as it is
TABLE, WORD = np.dtype("<i4"), np.dtype("<u2")
THREADS = min(16, len(os.sched_getaffinity(0)))


def encode(bucket: Bucket, base: int, fingerprint: int) -> Bucket:
    """Against the image open as `base`. Returns the bucket itself where that is cheaper."""
    from fleet.weights.changes import changes  # numba is slow to import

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
    from fleet.weights.changes import PLANES, change

    def apply_block(span: tuple[int, int], count: int, data: Bytes) -> None:
        offset, length = span
        if count != WHOLE:
            words = _read_words(base, offset, length)
            try:
                planes = np.frombuffer(pa.Codec("zstd").decompress(data, PLANES * count), np.uint8)
                change(words, planes.reshape(PLANES, count))
            except (pa.ArrowException, OSError, IndexError) as error:  # the store itself is sound
                raise FleetError(f"a delta was damaged on its way: {error}") from error
            data = words.view(np.uint8)[:length]
        write_at(image, offset, data)

    spans = list(cut(delta.spans, BLOCK_BYTES))
    table, rest = np.split(delta.data, [2 * TABLE.itemsize * len(spans)])
    counts, sizes = table.view(TABLE).reshape(-1, 2).T
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(apply_block, spans, counts.tolist(), np.split(rest, sizes.cumsum()[:-1])))


def _read_words(image: int, offset: int, length: int) -> NDArray[Any]:
    """Padded with zeros to a multiple of eight words."""
    words = np.empty((length + 15) // 16 * 8, WORD)
    words[-8:] = 0
    os.preadv(image, [words.view(np.uint8)[:length].data], offset)
    return words
