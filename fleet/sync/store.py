"""A node's copy of the weights: the version in service, and the one being published."""

import mmap
import os
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import compress

import numpy as np

from fleet.errors import FleetError
from fleet.sync import deltas
from fleet.sync.buckets import Bucket, pieces_of, write_at
from fleet.sync.digests import Digests, digest, fingerprint
from fleet.sync.manifest import Manifest
from fleet.sync.threads import map_in_runs
from fleet.sync.transports import Inbox, Parcel


class WeightStore:
    """Images are files without names, so the kernel frees them however the store ends.

    Two threads may call it, so that one bucket is written while the next arrives.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder and os.path.expanduser(folder)
        self._inbox = Inbox()
        self._lock = threading.Lock()
        self._images: dict[int, int] = {}
        """A file descriptor for each publish's ticket."""
        self._verified: dict[int, int] = {}
        """The fingerprint of each image that is whole."""
        self._spare: int | None = None
        """The image that left service last. Overwriting its pages is quicker than getting new."""

    def begin(self, ticket: int, nbytes: int) -> None:
        self.keep(self._images.keys() - {ticket})
        with self._reporting(), self._lock:
            self._images[ticket] = self._new_image() if self._spare is None else self._spare
            self._spare = None
            os.ftruncate(self._images[ticket], nbytes)

    def receive(self, ticket: int, parcel: Parcel) -> None:
        self.write(ticket, parcel.collect(self._inbox))

    def write(self, ticket: int, bucket: Bucket) -> None:
        with self._reporting(), self._open(ticket) as image:
            if not bucket.base:
                for offset, data in pieces_of(bucket.spans, bucket.data):
                    write_at(image, offset, data)
                return
            tickets = {mark: ticket for ticket, mark in self._verified.copy().items()}
            if bucket.base not in tickets:
                raise FleetError("it does not hold the weights that a delta is based on")
            with self._open(tickets[bucket.base]) as base:
                deltas.apply(bucket, base, image)

    def read(self, ticket: int, offset: int, length: int) -> Bucket:
        with self._open(ticket) as image:
            data = np.frombuffer(os.pread(image, length, offset), np.uint8)
        return Bucket([(offset, len(data))], data)

    def verify(self, ticket: int, manifest: Manifest, digests: Digests) -> str:
        """The path at which this node's workers can map the image, if it is what was sent."""
        with (
            self._open(ticket) as image,
            mmap.mmap(image, 0, access=mmap.ACCESS_READ) as mapping,
            memoryview(mapping) as view,
        ):

            def differs(name: str) -> bool:
                _, _, offset, nbytes = manifest[name]
                return digest(view[offset : offset + nbytes]) != digests[name]

            verdicts = map_in_runs(differs, manifest, lambda name: manifest[name].nbytes)
            wrong = [*compress(manifest, verdicts)]
        if wrong:
            raise FleetError(f"the bytes of {wrong[0]} differ from those that were sent")
        self._verified[ticket] = fingerprint(digests)
        return f"/proc/{os.getpid()}/fd/{self._images[ticket]}"

    def keep(self, tickets: Collection[int]) -> None:
        """Free every other image. One that is unfinished may yet be written to, so is no spare."""
        with self._lock:
            for ticket in self._images.keys() - set(tickets):
                unwanted: int | None = self._images.pop(ticket)
                if self._verified.pop(ticket, None):
                    unwanted, self._spare = self._spare, unwanted
                if unwanted is not None:
                    os.close(unwanted)

    def _new_image(self) -> int:
        if not self._folder:
            return os.memfd_create("fleet-weights")
        with tempfile.TemporaryFile(dir=self._folder) as file:
            return os.dup(file.fileno())

    @contextmanager
    def _open(self, ticket: int) -> Iterator[int]:
        with self._lock:
            if ticket not in self._images:
                raise FleetError("it does not hold these weights")
            image = os.dup(self._images[ticket])
        try:
            yield image
        finally:
            os.close(image)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """A store that has no room is still sound, and must keep the version in service."""
        try:
            yield
        except OSError as error:
            place = f"weights.store_dir ({self._folder})" if self._folder else "memory"
            raise FleetError(f"cannot write to {place}: {error.strerror}") from error
