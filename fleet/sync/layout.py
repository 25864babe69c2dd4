"""Where each byte of a version lies in its image, and which ranks need it.

An image is the flat run of bytes that holds a version. Each tensor is cut wherever some engine
rank's share of it ends, into cells. The cells lie in the order in which the ranks load them. So a
rank reads a few long runs, and a node can leave out all that its ranks do not keep. Each cell has
a checksum.
"""

import asyncio
import secrets
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise, product
from math import prod

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from fleet.sync.manifest import Box, Entry, Manifest, shape_of, volume, whole

ALIGNMENT = 8

Share = list[tuple[str, Box]]
"""The parts of the checkpoint that one engine rank keeps, in the order of its parameters."""
Need = frozenset[int]
"""The ids of the shares of a node's ranks."""
Cuts = tuple[tuple[int, ...], ...]
"""For each dimension, where its cells begin and where the last one ends."""
Mask = NDArray[np.bool_]
"""For each cell."""
Spans = NDArray[np.int64]
"""Rows of an offset in the image and a size."""


@dataclass(frozen=True, eq=False)
class Layout:
    manifest: Manifest
    grids: dict[str, tuple[int, Cuts]]
    """For each tensor, the number of its first cell, and its cuts."""
    spans: Spans
    """Of each cell."""
    nbytes: int
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    has_base: bool = True
    """False if it holds only an adapter, whose base weights are version 0's."""

    @classmethod
    def of(cls, manifest: Manifest, shares: Sequence[Share] = ()) -> "Layout":
        boxes: defaultdict[str, list[Box]] = defaultdict(list)
        for share in shares:
            for name, box in share:
                boxes[name].append(box)
        grids, sizes = {}, list[int]()
        for name, entry in manifest.items():
            cuts = _cuts(entry.shape, frozenset(boxes.pop(name, ())))
            grids[name] = len(sizes), cuts
            sizes += _sizes(entry, cuts)
        wanted = [*(_numbers(grids, share) for share in shares), np.arange(len(sizes))]
        order = np.unique(np.concatenate(wanted), return_index=True)[1].argsort()
        spans = np.zeros((len(sizes), 2), np.int64)
        spans[:, 1] = sizes
        padded = -(-spans[order, 1] // ALIGNMENT) * ALIGNMENT
        spans[order, 0] = padded.cumsum() - padded
        return cls(manifest, grids, spans, int(padded.sum()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def extended(self, manifest: Manifest, *, alone: bool = False) -> "Layout":
        """With further tensors at the end, so that a delta finds the others in their places.

        With `alone`, it has only those.
        """
        if not manifest:
            return self
        more, cells = Layout.of(manifest), len(self.spans)
        if alone:
            return replace(more, id=xxh3_64_hexdigest(f"{manifest}".encode()), has_base=False)
        grids = {name: (cells + first, cuts) for name, (first, cuts) in more.grids.items()}
        spans = np.concatenate([self.spans, more.spans + np.array([self.nbytes, 0])])
        nbytes, name = self.nbytes + more.nbytes, xxh3_64_hexdigest(f"{self.id}{manifest}".encode())
        return Layout(self.manifest | manifest, self.grids | grids, spans, nbytes, name)

    @cached_property
    def order(self) -> NDArray[np.intp]:
        """The numbers of the cells, by their offsets."""
        return self.spans[:, 0].argsort()

    def cells(self, name: str, box: Box | None = None) -> Iterator[tuple[int, Box]]:
        """The number and the box of each cell of a tensor, or of those that overlap a part."""
        first, cuts = self.grids[name]
        for number, cell in _cells(cuts, whole(self.manifest[name].shape) if box is None else box):
            yield first + number, cell

    def name_of(self, cell: int) -> str:
        return next(name for name, (first, _) in reversed(self.grids.items()) if first <= cell)

    def mask_of(self, share: Share) -> Mask:
        mask = np.zeros(len(self.spans), np.bool_)
        mask[_numbers(self.grids, share)] = True
        return mask


def runs(box: Box, cell: Box) -> tuple[list[int], int]:
    """Where a box lies in its cell: the start of each run of values, and the length of a run."""
    shape, sizes = shape_of(cell), shape_of(box)
    cut = max((dim for dim in range(len(box)) if sizes[dim] < shape[dim]), default=None)
    if cut is None:
        return [0], prod(shape)
    starts = [0]
    for dim, ((start, stop), (base, _)) in enumerate(zip(box[: cut + 1], cell, strict=False)):
        stride, stop = prod(shape[dim + 1 :]), start + 1 if dim == cut else stop
        starts = [at + (index - base) * stride for at in starts for index in range(start, stop)]
    return starts, prod(sizes[cut:])


def joined(spans: Spans) -> tuple[Spans, NDArray[np.intp]]:
    """Each span that begins where the last ended joins it. Also gives the first row of each run.

    A further column, before the size, is another offset that has to follow on too.
    """
    if not len(spans):
        return spans, np.zeros(0, np.intp)
    follows = (spans[1:, :-1] == spans[:-1, :-1] + spans[:-1, -1:]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([spans[firsts, :-1], np.add.reduceat(spans[:, -1], firsts)]), firsts


class Shares:
    """The shares of the fleet's ranks. Those known at the first publish decide the layout."""

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self.layout: Layout | None = None
        self._shares: dict[int, Share] = {}
        self._masks: dict[int, Mask] = {}

    def add(self, shares: dict[int, Share]) -> None:
        self._shares |= {id: shares[id] for id in shares.keys() - self.ids}
        self.ids.update(shares)

    async def lay_out(self, manifest: Manifest) -> Layout:
        """In a thread, since for Kimi K3 it takes many seconds. One caller at a time."""
        if not self.layout:
            layout = await asyncio.to_thread(Layout.of, manifest, [*self._shares.values()])
            for id, share in [*self._shares.items()]:
                self._masks[id] = await asyncio.to_thread(layout.mask_of, share)
                del self._shares[id]
            self.layout = layout
        return self.layout

    def mask(self, need: Need, layout: Layout) -> Mask:
        """Every rank needs the tensors by which `layout` extends the fleet's own."""
        assert self.layout
        if not layout.has_base:
            return np.full(len(layout.spans), bool(need))
        mask, own = np.zeros(len(layout.spans), np.bool_), len(self.layout.spans)
        for id in need:
            if id not in self._masks:
                self._masks[id] = self.layout.mask_of(self._shares.pop(id))
            mask[:own] |= self._masks[id]
            mask[own:] = True
        return mask


def _numbers(grids: dict[str, tuple[int, Cuts]], share: Share) -> NDArray[np.int64]:
    """A checkpoint may hold tensors that no publish carries, such as a tied output head."""
    parts = ((*grids[name], box) for name, box in share if name in grids)
    numbers = (first + number for first, cuts, box in parts for number, _ in _cells(cuts, box))
    return np.fromiter(numbers, np.int64)


# Kimi K3 has half a million tensors, and a few dozen ways to cut them. Hence the caches.


@cache
def _cuts(shape: tuple[int, ...], boxes: frozenset[Box]) -> Cuts:
    sides = zip(whole(shape), *boxes, strict=True)
    return tuple(tuple(sorted({end for side in dim for end in side})) for dim in sides)


@cache
def _sizes(entry: Entry, cuts: Cuts) -> list[int]:
    return [entry.itemsize * volume(cell) for cell in product(*map(pairwise, cuts))]


@cache
def _cells(cuts: Cuts, box: Box) -> list[tuple[int, Box]]:
    cells: list[tuple[int, Box]] = [(0, ())] if volume(box) else []
    for ends, (start, stop) in zip(cuts, box, strict=True):
        places = range(bisect_right(ends, start) - 1, bisect_left(ends, stop))
        cells = [
            (number * (len(ends) - 1) + place, (*cell, (ends[place], ends[place + 1])))
            for number, cell in cells
            for place in places
        ]
    return cells
