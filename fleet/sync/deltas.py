"""A bucket as its differences from the image before, without loss.

An optimizer step changes few BF16 values, each by a few units in the last place. So the gaps
between the 16-bit words that changed are small, as are the changes, and their bytes compress well.

Each block is encoded alone, on any of several threads, while the next are exported. A delta has a
span for each block. Its data is a table of their counts of changes and sizes, and then the blocks.
"""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleet.errors import FleetError
from fleet.sync.buckets import Bucket, Bytes, pack, pieces_of, write_at
from fleet.sync.threads import THREADS, map_ahead

BLOCK_BYTES = 1 << 20  # copied and compared at once, within the CPU's cache
MOST_CHANGED = 0.25  # beyond this share, encoding a block saves less than it costs
WHOLE = -1  # the count of a block that is sent as it is
TABLE, WORD = np.dtype("<i4"), np.dtype("<u2")


class Block(NamedTuple):
    span: tuple[int, int]
    changed: int
    data: Bytes


def encode(
    pieces: Iterable[tuple[int, Bytes]], size: int, base: int, fingerprint: int
) -> Iterator[Bucket]:
    """Like `pack`, against the image open as `base`. A bucket stands for `size` bytes at most."""
    copies = (
        copy
        for some in pack(pieces, min(size, BLOCK_BYTES))
        for copy in pieces_of(some.spans, some.data)
    )
    blocks, covered = list[Block](), 0
    for block in map_ahead(partial(_encode_block, base), copies):
        if covered + block.span[1] > size:
            bucket, blocks, covered = _gather(blocks, fingerprint), [], 0
            yield bucket
        blocks.append(block)
        covered += block.span[1]
    if blocks:
        yield _gather(blocks, fingerprint)


def apply(delta: Bucket, base: int, image: int) -> None:
    """Write the new bytes into another image, so that applying it again changes nothing."""
    from fleet.sync.changes import PLANES, change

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

    spans = delta.spans
    table, rest = np.split(delta.data, [2 * TABLE.itemsize * len(spans)])
    counts, sizes = table.view(TABLE).reshape(-1, 2).T
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(apply_block, spans, counts.tolist(), np.split(rest, sizes.cumsum()[:-1])))


def _encode_block(base: int, piece: tuple[int, Bytes]) -> Block:
    from fleet.sync.changes import changes  # numba is slow to import

    offset, data = piece
    old = _read_words(base, offset, length := len(data))
    new = np.pad(data, (0, old.nbytes - length)) if old.nbytes > length else data
    planes = changes(old, new.view(WORD))
    if (count := planes.shape[1]) <= MOST_CHANGED * len(old):
        encoded = pa.Codec("zstd", 1).compress(planes.ravel())
        if len(encoded) < length:
            return Block((offset, length), count, np.frombuffer(encoded, np.uint8))
    return Block((offset, length), WHOLE, data)


def _gather(blocks: list[Block], fingerprint: int) -> Bucket:
    spans, counts, parts = zip(*blocks, strict=True)
    if set(counts) == {WHOLE}:
        return Bucket([*spans], np.concatenate(parts))
    table = np.array([*zip(counts, map(len, parts), strict=True)], TABLE)
    return Bucket([*spans], np.concatenate([table.ravel().view(np.uint8), *parts]), fingerprint)


def _read_words(image: int, offset: int, length: int) -> NDArray[Any]:
    """Padded with zeros to a multiple of eight words, and beyond the image's end."""
    words = np.empty((length + 15) // 16 * 8, WORD)
    data = words.view(np.uint8)
    data[os.preadv(image, [data[:length].data], offset) :] = 0
    return words
