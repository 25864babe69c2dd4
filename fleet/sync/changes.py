"""Find the words that a step changed, and change them. Compiled by numba, so threads share no GIL.

Changes are six planes of bytes: four of the gap before each word that changed, and two of its
change. That way like bytes lie together. A change has its sign in the lowest bit, so that a small
one leaves the last plane empty.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

from fleet.sync.checksum.cpu import span_sum

PLANES = 6
CHUNK = 8192  # words, so that their flags stay in the first-level cache
SUMMED = 1 << 16  # words that are changed and then summed, within the second-level cache


@njit(cache=True, nogil=True)
def changes(old: Any, new: Any, most: int) -> Any:
    """None if there are more than `most`.

    The 16-bit words are taken in eights, most of which one comparison rules out. Changes fall at
    random, so each eight is written down and then kept or not, without a branch.
    """
    differs, eights = np.empty(CHUNK, np.uint8), np.empty(CHUNK // 8, np.int64)
    flags, places, found = differs.view(np.uint64), np.empty(most + CHUNK, np.uint32), 0
    for start in range(0, len(new), CHUNK):
        before, after, count = old[start : start + CHUNK], new[start : start + CHUNK], 0
        differs[len(after) :] = 0
        for place in range(len(after)):
            differs[place] = before[place] != after[place]
        for eight in range(len(flags)):
            eights[count] = eight
            count += flags[eight] != 0
        for eight in eights[:count]:
            left = np.int64(flags[eight])
            while left:
                places[found] = start + 8 * eight + trailing_zeros(left) // 8
                left, found = left & left - 1, found + 1
        if found > most:
            return None

    planes, last = np.empty((PLANES, found), np.uint8), np.int64(0)
    for column in range(found):
        at = np.int64(places[column])
        step = np.int64(np.int16(new[at] - old[at]))
        both, last = (step << 1 ^ step >> 63) << 32 | at - last, at
        for byte in range(PLANES):
            planes[byte, column] = both >> 8 * byte
    return planes


@njit(cache=True, nogil=True)
def change(words: Any, spans: Any, planes: Any, sign: int, keys: Any) -> Any:
    """Add the changes to the words of these spans, or with a sign of -1 take them away again.

    Gives each span's checksum, taken while the words are in the cache. Gives None, having changed
    nothing, if damage on the way made the changes reach beyond the spans.
    """
    last, count = np.int64(0), planes.shape[1]
    for byte in range(4):
        last += np.int64(planes[byte].sum()) << 8 * byte
    if last >= spans[:, 1].sum():
        return None
    sums, column, place = np.zeros(len(spans), np.uint64), 0, 0
    for span in range(len(spans)):
        start, end = spans[span, 0], spans[span, 0] + spans[span, 1]
        place += start  # that of the last change, as if the spans followed each other
        for first in range(start, end, SUMMED):
            stop = min(end, first + SUMMED)
            while column < count:
                both = np.int64(0)
                for byte in range(PLANES):
                    both |= np.int64(planes[byte, column]) << 8 * byte
                if place + (both & 0xFFFFFFFF) >= stop:
                    break
                place, column = place + (both & 0xFFFFFFFF), column + 1
                words[place] += sign * (both >> 33 ^ -(both >> 32 & 1))
            address = np.int64(words.ctypes.data) + 2 * first
            sums[span] += span_sum(address, 2 * (stop - first), 2 * first, keys)
        place -= end
    return sums
