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


@njit(cache=True, nogil=True)
def changes(old: Any, new: Any) -> Any:
    """The 16-bit words come in eights, most of which one comparison rules out.

    Changes fall at random, so each eight is written down and then kept or not, without a branch.
    """
    differs, found = np.empty(len(new), np.uint8), np.uint64(0)
    for place in range(len(new)):
        differs[place] = old[place] != new[place]
    flags = differs.view(np.uint64)
    eights, count = np.empty(len(flags), np.uint32), 0
    for eight in range(len(flags)):
        eights[count] = eight
        count += flags[eight] != 0
        found += flags[eight] * np.uint64(0x0101010101010101) >> np.uint64(56)  # their sum

    planes, column, last = np.empty((PLANES, int(found)), np.uint8), 0, 0
    for eight in eights[:count]:
        left = np.int64(flags[eight])
        while left:
            place = 8 * eight + trailing_zeros(left) // 8
            step = np.int64(np.int16(new[place] - old[place]))
            both = (step << 1 ^ step >> 63) << 32 | place - last
            for byte in range(PLANES):
                planes[byte, column] = both >> 8 * byte
            left, column, last = left & left - 1, column + 1, place
    return planes


@njit(cache=True, nogil=True, boundscheck=True)  # the planes may have been damaged on their way
def change(words: Any, planes: Any) -> None:
    place = np.int64(0)
    for column in range(planes.shape[1]):
        both = np.int64(0)
        for byte in range(PLANES):
            both |= np.int64(planes[byte, column]) << 8 * byte
        place += both & 0xFFFFFFFF
        words[place] += both >> 33 ^ -(both >> 32 & 1)
