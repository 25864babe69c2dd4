"""Find the words that a step changed, and change them. Compiled by numba, so threads share no GIL.

Changes are six planes of bytes: four of the gap before each word that changed, and two of its
change. That way like bytes lie together. A change has its sign in the lowest bit, so that a small
one leaves the last plane empty.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

PLANES = 6
CHUNK = 8192  # words, so that their flags stay in the first-level cache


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


def planes_of(places: Any, steps: Any) -> Any:
    """What `changes` gives, from the places of the words that changed and their 16-bit changes."""
    steps = steps.astype(np.int64)
    both = (steps << 1 ^ steps >> 63) << 32 | np.diff(places, prepend=0)
    return np.ascontiguousarray(both.astype("<i8").view(np.uint8).reshape(-1, 8).T[:PLANES])


@njit(cache=True, nogil=True)
def change(words: Any, spans: Any, planes: Any, sign: int) -> bool:
    """Add the changes to the words of these spans, or with a sign of -1 take them away again.

    Returns False, having changed nothing, if damage on the way made them reach beyond the spans.
    """
    last = np.int64(0)
    for byte in range(4):
        last += np.int64(planes[byte].sum()) << 8 * byte
    if last >= spans[:, 1].sum():
        return False
    span, place, end = 0, spans[0, 0], spans[0, 0] + spans[0, 1]
    for column in range(planes.shape[1]):
        both = np.int64(0)
        for byte in range(PLANES):
            both |= np.int64(planes[byte, column]) << 8 * byte
        place += both & 0xFFFFFFFF
        while place >= end:
            span += 1
            place, end = place - end + spans[span, 0], spans[span, 0] + spans[span, 1]
        words[place] += sign * (both >> 33 ^ -(both >> 32 & 1))
    return True
