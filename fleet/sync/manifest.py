"""The tensors that make up one version of the weights, and where each lies in its image.

An image is the flat run of bytes that holds a whole version, in layer order. Every tensor has a
fixed place in it, so a sender may produce tensors in any order, and split them anywhere.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

ALIGNMENT = 64


class Entry(NamedTuple):
    dtype: str
    """torch's name for it."""
    shape: tuple[int, ...]
    offset: int
    nbytes: int


Manifest = dict[str, Entry]


def lay_out(
    tensors: Iterable[tuple[str, str, int, tuple[int, ...]]], *, after: Manifest | None = None
) -> Manifest:
    """Give a place to each (name, dtype, bytes per value, shape)."""
    manifest, offset = {}, image_bytes(after) if after else 0
    offset += -offset % ALIGNMENT
    for name, dtype, itemsize, shape in sorted(tensors, key=lambda tensor: layer_order(tensor[0])):
        nbytes = itemsize * math.prod(shape)
        manifest[name] = Entry(dtype, shape, offset, nbytes)
        offset += nbytes + -nbytes % ALIGNMENT
    return manifest


def image_bytes(manifest: Manifest) -> int:
    last = next(reversed(manifest.values()))
    return last.offset + last.nbytes


def layer_order(name: str) -> str:
    """Sort key: layer 2 before layer 10. vLLM buffers a layer until it is whole."""
    return ".".join([part.zfill(9) if part.isdigit() else part for part in name.split(".")])


def layer_of(name: str) -> str:
    """The prefix through the layer's number, or the name itself outside the layers."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name
