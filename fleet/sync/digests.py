"""A digest per tensor, taken by the sender and checked by every store and every worker."""

from array import array
from typing import Any

import xxhash

Digests = dict[str, int]
Digester = xxhash.xxh3_64
"""For a tensor that comes in pieces."""


def digest(data: Any) -> int:
    """Of any contiguous buffer."""
    return xxhash.xxh3_64_intdigest(data)


def fingerprint(digests: Digests) -> int:
    """Of a whole image. It is positive, and fits an int64."""
    return digest(array("Q", digests.values())) >> 1 | 1
