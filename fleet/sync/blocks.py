"""Cuts a trainer rank's tensors into blocks, and checks each on the device where it lives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from fleet.errors import PublishRejected
from fleet.sync.adapter import is_factor
from fleet.sync.buckets import Block
from fleet.sync.checklist import bits_of, is_plain_float
from fleet.sync.checksum import Sums, checksums
from fleet.sync.export import Part, reading
from fleet.sync.layout import Layout, joined, runs
from fleet.sync.manifest import Box, overlap, shape_of, volume, within

Nodes = frozenset[str]


class Kind(NamedTuple):
    """What all the values of a block have in common."""

    nodes: Nodes
    dtype: torch.dtype
    device: torch.device
    alias: str | None
    adapter: bool
    """An adapter may be new where the base weights are not, so the two share no delta."""


@dataclass
class Filling:
    """A block in the making. Values are cast as they are copied in, so a sender holds no more."""

    kind: Kind
    values: torch.Tensor
    used: int = 0
    runs: list[tuple[int, int, int]] = field(default_factory=list)
    """The cell, the offset in the image and the size of each run of bytes."""


class Checked(NamedTuple):
    kind: Kind
    block: Block
    cells: np.ndarray
    sizes: np.ndarray
    sums: Sums


def fill(
    parts: Iterable[Part], layout: Layout, nodes_of: Callable[[int], Nodes], size: int
) -> Iterator[Filling]:
    """Blocks of up to `size` bytes. `nodes_of` says where a cell has to go."""
    fillings: dict[Kind, Filling] = {}
    with reading():
        for name, _, held, tensor, alias in parts:
            dtype = getattr(torch, layout.manifest[name].dtype)
            device = tensor.device if tensor.is_cuda else torch.device("cpu")
            room = max(1, size // dtype.itemsize)
            for number, cell in layout.cells(name, held):
                nodes = Nodes() if alias else nodes_of(number)
                kind = Kind(nodes, dtype, device, alias, is_factor(name))
                offset, width = int(layout.spans[number, 0]), dtype.itemsize
                for box in _split(overlap(held, cell), room):
                    if kind in fillings and fillings[kind].used + volume(box) > room:
                        yield _finished(fillings.pop(kind))
                    if not (filling := fillings.get(kind)):
                        values = torch.empty(room, dtype=dtype, device=device)
                        filling = fillings[kind] = Filling(kind, values)
                    start, filling.used = filling.used, filling.used + volume(box)
                    place = filling.values[start : filling.used].view(shape_of(box))
                    _copy(place, tensor[within(box, held)])
                    starts, length = runs(box, cell)
                    filling.runs += [(number, offset + at * width, length * width) for at in starts]
        yield from map(_finished, fillings.values())


def check(filling: Filling, layout: Layout) -> Checked:
    """Refuses values that are not finite, as a cast can make them, and sums the rest."""
    values, table = filling.values, np.array(filling.runs)
    cells, offsets, sizes = table.T
    starts, data = sizes.cumsum() - sizes, values.view(torch.uint8)
    if not _is_finite(values):
        pieces = values.split((sizes // values.itemsize).tolist())
        cell = next(
            cell for cell, piece in zip(cells, pieces, strict=True) if not _is_finite(piece)
        )
        name = filling.kind.alias or layout.name_of(cell)
        raise PublishRejected(f"{name} holds non-finite values")
    sums = checksums(data.data_ptr() + starts, sizes, offsets, data.device)
    block = Block(joined(table[:, 1:])[0], data if data.is_cuda else data.numpy())
    return Checked(filling.kind, block, cells, sizes, sums)


class Tally:
    """What was exported of each cell. The tallies of a trainer's ranks add up to the whole."""

    def __init__(self, layout: Layout, tied: dict[str, str]) -> None:
        self._layout, self._tied = layout, tied
        self._rows = {alias: len(layout.spans) + row for row, alias in enumerate(sorted(tied))}
        self.table = np.zeros((2, len(layout.spans) + len(tied)), np.uint64)
        """A checksum and a count of bytes, for each cell and then for each tied name."""

    def add(self, checked: Checked) -> None:
        alias = checked.kind.alias
        places = np.full_like(checked.cells, self._rows[alias]) if alias else checked.cells
        np.add.at(self.table[0], places, checked.sums)
        np.add.at(self.table[1], places, checked.sizes.astype(np.uint64))

    def finish(self) -> Sums:
        """The checksum of each cell, if every byte had exactly one source."""
        (sums, counts), sizes = self.table, self._layout.spans[:, 1]
        for cell in np.flatnonzero(counts[: len(sizes)] != sizes)[:1]:
            name = self._layout.name_of(cell)
            raise PublishRejected(f"the ranks' shards of {name} overlap, or leave a part out")
        for alias, row in self._rows.items():
            source = self._tied[alias]
            cells = [cell for cell, _ in self._layout.cells(source)]
            if counts[row] and sums[row] != sums[cells].sum():
                raise PublishRejected(
                    f"{alias} differs from {source}, but the checkpoint ties them, and so do the "
                    "replicas. If PEFT untied them, set ensure_weight_tying=True in its config. To "
                    "train them apart, start from a checkpoint with tie_word_embeddings: false"
                )
        return np.array(sums[: len(sizes)])


def _split(box: Box, most: int) -> Iterator[Box]:
    """Into boxes of at most so many values, along the first dimension that is longer than 1."""
    if volume(box) <= most:
        yield box
        return
    dim, (start, stop) = next((i, side) for i, side in enumerate(box) if side[1] - side[0] > 1)
    step = max(1, most // (volume(box) // (stop - start)))
    for at in range(start, stop, step):
        yield from _split((*box[:dim], (at, min(at + step, stop)), *box[dim + 1 :]), most)


def _copy(place: torch.Tensor, values: torch.Tensor) -> None:
    """On a CPU, torch's threads would go on spinning, on the cores that the next stages need."""
    if values.is_cpu and values.dtype == place.dtype:
        np.copyto(bits_of(place).numpy(), bits_of(values).numpy())
    else:
        place.copy_(values)


def _finished(filling: Filling) -> Filling:
    if filling.values.is_cuda:  # other threads will read it, on another stream
        torch.cuda.current_stream(filling.values.device).synchronize()
    filling.values = filling.values[: filling.used]
    return filling


def _is_finite(values: torch.Tensor) -> bool:
    if values.dtype == torch.bfloat16 and values.is_cpu:
        # As integers, which a CPU compares many times faster: the exponent is never all ones.
        words = values.view(torch.int16).numpy()
        return bool(words.max() < 0x7F80 and words.view(np.uint16).max() < 0xFF80)
    if not values.is_floating_point():
        return True
    # The extremes carry any NaN or infinity, in one pass and without a mask.
    extremes = torch.aminmax(values if is_plain_float(values.dtype) else values.bfloat16())
    return bool(torch.stack(extremes).isfinite().all())
