"""Fills a layer's parameters by the recorded copies, from an image or from the checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import Module

from fleet.sync.checklist import bits_of, wire_dtype
from fleet.sync.checkpoint import read_checkpoint
from fleet.sync.checksum import Sums, checksums
from fleet.sync.image import MappedImage
from fleet.sync.layout import Layout, Spans, joined
from fleet.sync.manifest import Box, overlap, shape_of, volume, whole, within


class Copy(NamedTuple):
    """A box of a checkpoint's tensor, and the place in a parameter that takes it."""

    name: str
    box: Box
    offset: int
    strides: tuple[int, ...]
    """For each dimension of the box."""

    def place_in(self, parameter: torch.Tensor) -> torch.Tensor:
        offset = int(parameter.storage_offset()) + self.offset
        return parameter.data.as_strided(shape_of(self.box), self.strides, offset)


@dataclass
class Recording:
    layers: dict[Module, dict[str, list[Copy]]]
    """For each mapped layer and each of its parameters, the copies in the order of their places."""
    whole: dict[str, tuple[int, ...]]
    """The shapes of the tensors that vLLM's loaders get whole, those that none read included."""
    skipped: list[str]
    """Tensors that this rank has no use for, and rightly so."""
    sources: dict[Module, set[str]]
    """The tensors that were seen to reach each layer, mapped or not."""

    def share(self) -> list[tuple[str, Box]]:
        copies = (c for layer in self.layers.values() for some in layer.values() for c in some)
        mapped = [(copy.name, copy.box) for copy in copies]
        return mapped + [(name, whole(shape)) for name, shape in self.whole.items()]


class FromImage:
    """Checks all that it loads against the trainer's checksums, where that then lies."""

    def __init__(self, recording: Recording, image: MappedImage) -> None:
        self.image, self.names, self._recording = image, image.layout.manifest.keys(), recording
        self._replays: dict[tuple[Module, str], Replay] = {}
        self.pinned = False

    def begin(self, sums: Sums) -> None:
        self._sums, self.received = sums, 0
        self.wrong: list[int] = []
        """The first wrong cell of each parameter or whole tensor that has one."""

    def fill(self, layer: Module, parameters: dict[str, torch.Tensor]) -> None:
        for name, parameter in parameters.items():
            if (layer, name) not in self._replays:
                copies = [c for c in self._recording.layers[layer][name] if c.name in self.names]
                self._replays[layer, name] = Replay(copies, parameter, self.image.layout)
            self._replays[layer, name].fill(parameter, self.image)
        for name, parameter in parameters.items():
            replay = self._replays[layer, name]
            self.wrong += islice(replay.wrong_cells(parameter, self.image, self._sums), 1)
            self.received += int(replay.spans[:, 1].sum())

    def tensor(self, name: str) -> torch.Tensor:
        tensor, layout = self.image.tensor(name), self.image.layout
        self.received += tensor.nbytes
        for number, cell in layout.cells(name):
            part = tensor[within(cell, whole(tensor.shape))].contiguous()
            offset, size = layout.spans[number]
            if checksums([part.data_ptr()], size, offset) != self._sums[number]:
                self.wrong.append(number)
                break
        return tensor

    def pin(self) -> None:
        """What the mapped layers read, which is known after the first load."""
        self.pinned = True
        self.image.pin([span for one in self._replays.values() for span in one.spans.tolist()])


class FromCheckpoint:
    """By the same copies and in the same dtypes as a publish, so it proves what one would do."""

    def __init__(self, recording: Recording, folder: Path) -> None:
        self._recording, self._stored = recording, dict(read_checkpoint(folder))
        self.names = self._stored.keys()
        self.sums: list[tuple[str, int]] = []
        """Of each parameter that it has filled and each whole tensor, by a tensor that it holds."""

    def fill(self, layer: Module, parameters: dict[str, torch.Tensor]) -> None:
        for name, parameter in parameters.items():
            parameter.data.zero_()  # any padding
            for copy in (copies := self._recording.layers[layer][name]):
                copy.place_in(parameter).copy_(self._part(copy.name, copy.box))
            self._sum(copies[0].name + " or a tensor joined with it" * (len(copies) > 1), parameter)

    def tensor(self, name: str) -> torch.Tensor:
        self._sum(name, tensor := self._part(name, whole(self._stored[name].shape)))
        return tensor

    def _part(self, name: str, box: Box) -> torch.Tensor:
        stored = self._stored[name]
        return stored[within(box, whole(stored.shape))].to(wire_dtype(stored.dtype, stored.shape))

    def _sum(self, name: str, tensor: torch.Tensor) -> None:
        data = tensor.data.contiguous()
        self.sums.append((name, int(checksums([data.data_ptr()], data.nbytes, 0, data.device)[0])))


class Indirect(NamedTuple):
    """A cell that is cast, transposed or scattered on its way into a parameter."""

    copy: Copy
    number: int
    cell: Box

    def is_exact(self, dtype: str, layout: Layout) -> bool:
        """Whether the parameter gets all of its bits, so that they can be summed there."""
        same = layout.manifest[self.copy.name].dtype == dtype
        return same and overlap(self.copy.box, self.cell) == self.cell

    def sides(self, parameter: torch.Tensor, image: MappedImage) -> tuple[torch.Tensor, ...]:
        """Its place in the parameter, and the values that belong there."""
        part = overlap(self.copy.box, self.cell)
        values = image.cell(self.copy.name, self.number, self.cell)[within(part, self.cell)]
        return self.copy.place_in(parameter)[within(part, self.copy.box)], values


class Replay:
    """For one parameter. Most cells lie in it byte for byte, and those move in a few long runs."""

    def __init__(self, copies: list[Copy], parameter: torch.Tensor, layout: Layout) -> None:
        self._padded = sum(volume(copy.box) for copy in copies) < parameter.numel()
        self._indirect: list[Indirect] = []
        dtype, rows = str(parameter.dtype).removeprefix("torch."), []
        for copy in copies:
            plain = parameter.is_contiguous() and layout.manifest[copy.name].dtype == dtype
            for number, cell in layout.cells(copy.name, copy.box):
                if plain and (offset := _offset_of(cell, copy)) is not None:
                    rows.append((number, offset * parameter.itemsize))
                else:
                    self._indirect.append(Indirect(copy, number, cell))
        exact = [one for one in self._indirect if one.is_exact(dtype, layout)]
        self._exact, self._rounded = exact, sorted(set(self._indirect).difference(exact))
        self._cells, self._places = np.array(rows, np.int64).reshape(-1, 2).T
        self._runs = joined(np.column_stack([self._places, layout.spans[self._cells]]))[0]
        self.spans: Spans = np.concatenate(
            [self._runs[:, 1:], layout.spans[[one.number for one in self._indirect]]]
        )
        """All that it reads of the image."""

    def fill(self, parameter: torch.Tensor, image: MappedImage) -> None:
        if self._padded:
            parameter.data.zero_()
        for place, offset, size in self._runs.tolist():
            data = parameter.data.view(-1).view(torch.uint8)
            data[place : place + size].copy_(image.data[offset : offset + size], non_blocking=True)
        for one in self._indirect:
            place, values = one.sides(parameter, image)
            place.copy_(values)

    def wrong_cells(self, parameter: torch.Tensor, image: MappedImage, sums: Sums) -> Iterator[int]:
        """Those of which the parameter does not hold what the trainer summed."""
        offsets, sizes = image.layout.spans[self._cells].T
        found = checksums(parameter.data_ptr() + self._places, sizes, offsets, parameter.device)
        yield from self._cells[found != sums[self._cells]].tolist()
        if self._exact:
            cells = np.array([one.number for one in self._exact])
            data = torch.cat([one.sides(parameter, image)[0].reshape(-1) for one in self._exact])
            offsets, sizes = image.layout.spans[cells].T
            found = checksums(data.data_ptr() + sizes.cumsum() - sizes, sizes, offsets, data.device)
            yield from cells[found != sums[cells]].tolist()
        sources = image.checksums([one.number for one in self._rounded]) if self._rounded else ()
        for one, source in zip(self._rounded, sources, strict=True):
            place, values = one.sides(parameter, image)
            if source != sums[one.number] or not bits_of(place).equal(bits_of(values.to(place))):
                yield one.number


def _offset_of(cell: Box, copy: Copy) -> int | None:
    """Where a cell begins in the parameter, if all of it lies there in its own order."""
    offset, expected = copy.offset, 1
    for (start, stop), (first, last), stride in zip(
        cell[::-1], copy.box[::-1], copy.strides[::-1], strict=True
    ):
        if start < first or stop > last or (stop - start > 1 and stride != expected):
            return None
        offset, expected = offset + (start - first) * stride, expected * (stop - start)
    return offset
