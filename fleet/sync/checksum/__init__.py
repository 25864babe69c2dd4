"""A checksum that adds up over shards, so a trainer and an engine can cut the weights differently.

Bytes are read as little-endian 32-bit words, in rows of 1,024:

    sum of row_key(row) * column_key(column) * word   mod 2^64

A word's row and column follow from its position in the image, wherever its bytes lie in memory.
Bytes that a span leaves out count as zeros, so the sums of any partition add up to that of the
whole. Integer addition has no order, so threads, CPUs and GPUs agree bit for bit. The keys are odd,
so a change within one word is always seen. It guards against accidents, and not against attackers.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

ROW_WORDS = 1024
ROW_BYTES = 4 * ROW_WORDS
PIECE_BYTES = 1 << 20  # what one thread, or one program on a GPU, takes at a time
GOLDEN, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's

Sums = NDArray[np.uint64]


def mix(index: Any) -> Any:
    """SplitMix64's output at this index. A row's key is that of ROW_WORDS + row, made odd."""
    bits = (index + np.uint64(1)) * np.uint64(GOLDEN)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(FIRST)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(SECOND)
    return bits ^ bits >> np.uint64(31)


COLUMN_KEYS = (mix(np.arange(ROW_WORDS, dtype=np.uint64)) | 1).astype(np.uint32)


def checksums(
    addresses: ArrayLike, sizes: ArrayLike, positions: ArrayLike, device: object = "cpu"
) -> Sums:
    """Of spans of a device's memory, which the caller keeps alive. All three count bytes."""
    spans = np.stack(np.broadcast_arrays(addresses, sizes, positions), 1).astype(np.int64)
    if not len(spans):
        return np.zeros(0, np.uint64)
    counts = np.maximum(1, -(-spans[:, 1] // PIECE_BYTES))
    firsts, pieces = counts.cumsum() - counts, spans.repeat(counts, axis=0)
    before = (np.arange(len(pieces)) - firsts.repeat(counts)) * PIECE_BYTES
    pieces += before[:, None] * [1, -1, 1]
    pieces[:, 1] = pieces[:, 1].clip(max=PIECE_BYTES)
    return np.add.reduceat(_sum_pieces(pieces, str(device)), firsts)


def _sum_pieces(pieces: NDArray[np.int64], device: str) -> Sums:
    """Imported late: numba is slow to import, and a vLLM CPU worker cannot start beside it."""
    if device == "cpu":
        from fleet.sync.checksum import cpu

        return cpu.sum_pieces(pieces)
    from fleet.sync.checksum import gpu

    return gpu.sum_pieces(pieces, device)
