"""A node's part of the weights: one image, and a log of the blocks that make it another version.

A publish arrives in the log while the image stays as it is. Sealing it applies the log in place,
and leaves in the log what undoes that. So the store can turn to either version, and holds little
more than one. The image is a sparse file: what no rank of this node keeps takes no room.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fleet.errors import FleetError
from fleet.sync import deltas
from fleet.sync.buckets import SELF_TEST, TEST_PATTERN, WHOLE, Block, Bucket, Bytes, read_spans
from fleet.sync.checksum import Sums, checksums
from fleet.sync.layout import Spans
from fleet.sync.threads import CORES, map_ahead
from fleet.sync.transports import BucketRef, Receiver, TransportError

Summed = tuple[Spans, Sums]


class File:
    """Without a name, so that the kernel frees it however the store ends."""

    def __init__(self, folder: str | None) -> None:
        if folder:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        else:
            self._file = open(os.memfd_create("fleet-weights"), "r+b")  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.data: Bytes = np.zeros(0, np.uint8)
        """A mapping of as much as `grow` was asked for."""

    def grow(self, nbytes: int) -> None:
        if nbytes > len(self.data):
            self._file.truncate(nbytes)
            self.data = np.frombuffer(mmap.mmap(self._file.fileno(), nbytes), np.uint8)

    def reserve(self, spans: Spans) -> None:
        for offset, size in spans.tolist():
            os.posix_fallocate(self._file.fileno(), offset, size)

    def read(self, offset: int, size: int) -> Bytes:
        return np.frombuffer(os.pread(self._file.fileno(), size, offset), np.uint8)

    def sums(self, spans: Spans, known: Sequence[Summed] = ()) -> Sums:
        """A span that is made up of known ones is not read again."""
        (offsets, sizes), sums = spans.T, np.zeros(len(spans), np.uint64)
        missing = sizes.copy()
        if known and len(spans):
            parts, theirs = map(np.concatenate, zip(*known, strict=True))
            order = offsets.argsort()
            homes = order[offsets[order].searchsorted(parts[:, 0], "right") - 1]
            starts = parts[:, 0] - offsets[homes]
            inside = (starts >= 0) & (starts + parts[:, 1] <= sizes[homes])
            np.add.at(sums, homes[inside], theirs[inside])
            np.subtract.at(missing, homes[inside], parts[inside, 1])
        offsets, sizes = spans[missing != 0].T
        sums[missing != 0] = checksums(self.data.ctypes.data + offsets, sizes, offsets)
        return sums

    def write(self, spans: list[list[int]], data: Bytes) -> None:
        """Not through the mapping, where a full disk would end the process."""
        for offset, size in spans:
            while size:  # a full disk first shows as a short write
                written = os.pwrite(self._file.fileno(), data[:size].data, offset)
                data, offset, size = data[written:], offset + written, size - written


class Logged(NamedTuple):
    spans: Spans
    changed: int
    offset: int
    size: int


class Log:
    def __init__(self, publish_id: int, folder: str | None) -> None:
        self.publish_id = publish_id
        """The version that applying it gives."""
        self._file, self._end, self._sign = File(folder), 0, 1
        self._blocks: dict[int, Logged] = {}
        """By their first offsets, so a block that is sent again replaces itself."""

    def append(self, block: Block) -> None:
        self._file.write([[self._end, size := len(block.data)]], block.data)
        logged = Logged(block.spans.copy(), block.changed, self._end, size)
        self._blocks[int(block.spans[0, 0])] = logged
        self._end += size

    def apply(self, image: File) -> list[Summed]:
        """A damaged delta is passed over in both directions. The checksums then name its tensor."""

        def apply_block(logged: Logged) -> Summed:
            spans, changed, offset, size = logged
            data, sums = self._file.read(offset, size), None
            if changed != WHOLE:
                sums = deltas.apply(Block(spans, data, changed), image.data, self._sign)
            else:
                self._file.write([[offset, size]], read_spans(image.data, spans))
                image.write(spans.tolist(), data)
            return spans, image.sums(spans) if sums is None else sums

        summed = list(map_ahead(apply_block, self._blocks.values(), 2 * CORES))
        self._sign = -self._sign
        return summed


class WeightStore:
    """Several threads may call it, so that buckets are written while others arrive."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder and os.path.expanduser(folder)
        self._receiver, self._lock = Receiver(), threading.Lock()
        self._image: File | None = None
        self._publish_id: int | None = None
        """The version in the image."""
        self._sizes: dict[int, int] = {}
        """Of that version and of the log's."""
        self._sealed = False
        self._log: Log | None = None

    def begin(self, publish_id: int, nbytes: int) -> None:
        """Make room for a version, beside the one that was sealed last."""
        with self._reporting(), self._lock:
            if not self._holds(publish_id):
                if self._sealed:
                    self._log = Log(publish_id, self._folder)
                else:
                    self._image, self._publish_id = File(self._folder), publish_id
            assert self._image
            self._image.grow(nbytes)
            self._sizes = {id: size for id, size in self._sizes.items() if self._holds(id)}
            self._sizes[publish_id] = nbytes

    def receive(self, publish_id: int, ref: BucketRef) -> None:
        bucket = ref.fetch(self._receiver)
        if bucket.base != SELF_TEST:
            self.write(publish_id, bucket)
        elif not np.array_equal(bucket.data, TEST_PATTERN):
            raise TransportError("the self-test's bytes were changed on their way")

    def write(self, publish_id: int, bucket: Bucket) -> None:
        with self._lock:
            image, held = self._image_for(publish_id), self._publish_id
            in_use = 0 if held is None or held == publish_id else self._sizes[held]
        blocks = list(bucket.blocks())
        if bucket.base != held and any(block.changed != WHOLE for block in blocks):
            raise FleetError("it does not hold the weights that a delta is based on")
        spans = np.concatenate([block.spans for block in blocks])
        if spans.min() < 0 or spans.sum(axis=1).max() > len(image.data):
            raise FleetError("a bucket reaches beyond the image")
        # What lies beyond the other version needs no undoing. After an adapter, that is a model.
        beyond = [block for block in blocks if block.spans[:, 0].min() >= in_use]
        blocks = [block for block in blocks if block.spans[:, 0].min() < in_use]
        if not bucket.base:  # its sender had nothing to compare with
            blocks = [*map_ahead(lambda block: deltas.encode(block, image.data), blocks, CORES)]
        with self._reporting(), self._lock:
            if (self._image_for(publish_id), self._publish_id) != (image, held):
                raise FleetError("it turned to other weights meanwhile")
            for block in blocks:
                assert self._log
                if block.changed == WHOLE:  # a disk that filled up in mid-turn would cost both
                    image.reserve(block.spans)
                self._log.append(block)
            for block in beyond:
                image.write(block.spans.tolist(), block.data)

    def seal(self, publish_id: int, spans: Spans) -> tuple[str, Sums]:
        """Turn to a version. Gives the path at which workers can map it, and these spans' sums."""
        with self._reporting(), self._lock:
            image = self._image_for(publish_id)
            patched, self._sealed = self._turn_to(publish_id), True
            return image.path, image.sums(spans, patched)

    def read(self, publish_id: int, spans: Spans) -> Bucket:
        with self._reporting(), self._lock:
            self._turn_to(publish_id)
            data = read_spans(self._image_for(publish_id).data, spans)
            return Bucket.of([Block(spans, data.copy())])

    def keep(self, publish_id: int | None) -> None:
        """Free all but this version."""
        with self._reporting(), self._lock:
            if publish_id is not None and self._holds(publish_id):
                self._turn_to(publish_id)
            else:
                self._image, self._publish_id, self._sealed = None, None, False
            self._log = None

    def _holds(self, publish_id: int) -> bool:
        return publish_id in (self._publish_id, self._log and self._log.publish_id)

    def _image_for(self, publish_id: int) -> File:
        if not (self._image and self._holds(publish_id)):
            raise FleetError("it does not hold these weights")
        return self._image

    def _turn_to(self, publish_id: int) -> list[Summed]:
        """Gives what it patched."""
        image = self._image_for(publish_id)
        if publish_id == self._publish_id:
            return []
        assert self._log and self._publish_id is not None
        patched = self._log.apply(image)
        self._log.publish_id, self._publish_id = self._publish_id, publish_id
        return patched

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """A store that has no room is still sound, and must keep the version in service."""
        try:
            yield
        except OSError as error:
            place = f"weights.store_dir ({self._folder})" if self._folder else "memory"
            raise FleetError(f"cannot write to {place}: {error.strerror}") from error
