"""A node's copy of the weights: the version in service, and the one being published."""

import mmap
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from fleet.errors import FleetError
from fleet.weights.buckets import Bucket
from fleet.weights.digests import Digests, digest
from fleet.weights.manifest import Manifest


class WeightStore:
    """Images are files without names, so the kernel frees them however the store ends."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder and os.path.expanduser(folder)
        self._images: dict[int, int] = {}
        """A file descriptor for each publish's ticket."""

    def begin(self, ticket: int, nbytes: int) -> None:
        self.keep(self._images.keys() - {ticket})
        with self._reporting():
            if self._folder:
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    self._images[ticket] = os.dup(file.fileno())
            else:
                self._images[ticket] = os.memfd_create("fleet-weights")
            os.ftruncate(self._images[ticket], nbytes)

    def write(self, ticket: int, bucket: Bucket) -> None:
        with self._reporting(), open(self._image(ticket), "wb", closefd=False) as image:
            start = 0
            for offset, length in bucket.spans:
                image.seek(offset)
                image.write(bucket.data[start : start + length].data)
                start += length

    def read(self, ticket: int, offset: int, length: int) -> Bucket:
        data = np.frombuffer(os.pread(self._image(ticket), length, offset), np.uint8)
        return Bucket([(offset, len(data))], data)

    def verify(self, ticket: int, manifest: Manifest, digests: Digests) -> str:
        """The path at which this node's workers can map the image, if it is what was sent."""
        image = self._image(ticket)
        with mmap.mmap(image, 0, access=mmap.ACCESS_READ) as mapping, memoryview(mapping) as view:
            for name, (_, _, offset, nbytes) in manifest.items():
                if digest(view[offset : offset + nbytes]) != digests[name]:
                    raise FleetError(f"the bytes of {name} differ from those that were sent")
        return f"/proc/{os.getpid()}/fd/{image}"

    def keep(self, tickets: Collection[int]) -> None:
        """Free every other image."""
        for ticket in self._images.keys() - set(tickets):
            os.close(self._images.pop(ticket))

    def _image(self, ticket: int) -> int:
        if ticket not in self._images:
            raise FleetError("it does not hold these weights")
        return self._images[ticket]

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """A store that has no room is still sound, and must keep the version in service."""
        try:
            yield
        except OSError as error:
            place = f"weights.store_dir ({self._folder})" if self._folder else "memory"
            raise FleetError(f"cannot write to {place}: {error.strerror}") from error
