"""A digest per tensor, taken by the sender and checked by every store and every worker."""

from typing import Any

import xxhash

Digests = dict[str, int]


def digest(data: Any) -> int:
    """Of any contiguous buffer."""
    return xxhash.xxh3_64_intdigest(data)
