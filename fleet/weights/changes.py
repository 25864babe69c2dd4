"""Find the words that a step changed. Compiled by numba, so that threads share no GIL."""

from typing import Any

import numpy as np
from numba import njit


@njit(cache=True, nogil=True)
def changes(old: Any, new: Any) -> Any:
    """Six planes of bytes: four of the gap before each word that changed, and two of its change.

    The 16-bit words come in fours, most of which one comparison rules out. Changes fall at random,
    so each candidate is written down and then kept or not, without a branch to mispredict.
    """
    old_fours, new_fours = old.view(np.uint64), new.view(np.uint64)
    fours, count = np.empty(len(new_fours), np.int32), 0
    for four in range(len(new_fours)):
        fours[count] = four
        count += old_fours[four] != new_fours[four]

    places, found = np.empty(4 * count, np.int32), 0
    for four in fours[:count]:
        for place in range(4 * four, 4 * four + 4):
            places[found] = place
            found += old[place] != new[place]

    planes, last = np.empty((6, found), np.uint8), 0
    for column, place in enumerate(places[:found]):
        both = np.int64(new[place] - old[place]) << 32 | place - last
        for byte in range(6):
            planes[byte, column] = both >> 8 * byte
        last = place
    return planes
