"""The tensors that make up one version of the weights, and boxes, which are parts of them."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

Box = tuple[tuple[int, int], ...]
"""A part of a tensor: its start and stop in each dimension."""


class Entry(NamedTuple):
    dtype: str
    """torch's name for it."""
    itemsize: int
    shape: tuple[int, ...]


Manifest = dict[str, Entry]
"""In layer order."""


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple((start := max(a, c), max(start, min(b, d))) for (a, b), (c, d) in pairs)


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index of `box` in a tensor that holds `outer`."""
    return tuple(slice(a - base, b - base) for (a, b), (base, _) in zip(box, outer, strict=True))


def layer_order(name: str) -> str:
    """Sort key: layer 2 before layer 10. vLLM buffers a layer until it is whole."""
    return ".".join([part.zfill(9) if part.isdigit() else part for part in name.split(".")])


def layer_of(name: str) -> str:
    """The prefix through the layer's number, or the name itself outside the layers."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name


def pattern_of(name: str) -> str:
    """With a star for each number, so that a few patterns stand for many tensors."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
