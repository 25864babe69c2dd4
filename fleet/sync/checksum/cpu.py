"""The checksum on a CPU: one vectorized multiply-add for each word, in several threads."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import carray, njit, types
from numba.extending import intrinsic
from numpy import uint64
from numpy.typing import NDArray

from fleet.sync.checksum import COLUMN_KEYS, ROW_BYTES, ROW_WORDS, Sums, mix
from fleet.sync.threads import CORES

THREAD_BYTES = 4 << 20  # less would be read before another thread had started

_mix: Any = njit(cache=True)(mix)


def sum_pieces(pieces: NDArray[np.int64]) -> Sums:
    """Each row is an address, a size and a position."""
    ends = pieces[:, 1].cumsum()
    if (threads := min(CORES, int(ends[-1]) // THREAD_BYTES)) < 2:
        return np.asarray(_sums(pieces, COLUMN_KEYS))
    runs = np.split(pieces, ends.searchsorted(np.arange(1, threads) * (ends[-1] // threads)))
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate([*pool.map(lambda run: _sums(run, COLUMN_KEYS), runs)])


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.voidptr(address), cast


@njit(cache=True, nogil=True)
def _sums(pieces: Any, keys: Any) -> Any:
    sums = np.zeros(len(pieces), uint64)
    for piece in range(len(pieces)):
        sums[piece] = span_sum(pieces[piece, 0], pieces[piece, 1], pieces[piece, 2], keys)
    return sums


@njit(cache=True, nogil=True)
def span_sum(address: Any, left: Any, position: Any, keys: Any) -> Any:
    total = uint64(0)
    while left:
        row, start = divmod(position, ROW_BYTES)
        size = min(left, ROW_BYTES - start)
        row_key = _mix(uint64(ROW_WORDS + row)) | uint64(1)
        total += row_key * _row_sum(address, size, start, keys)
        address, left, position = address + size, left - size, position + size
    return total


@njit(cache=True, nogil=True)
def _row_sum(address: Any, size: Any, start: Any, keys: Any) -> Any:
    head = min(-start % 4, size)
    count, total = (size - head) // 4, uint64(0)
    words, theirs = carray(_pointer(address + head), count, np.uint32), keys[(start + head) // 4 :]
    for word in range(count):
        total += uint64(words[word]) * uint64(theirs[word])
    data = carray(_pointer(address), size, np.uint8)
    for edge in range(size - 4 * count):  # the bytes of words that the span holds only in part
        byte = edge if edge < head else edge + 4 * count
        column, within = divmod(start + byte, 4)
        total += (uint64(data[byte]) << uint64(8 * within)) * uint64(keys[column])
    return total
