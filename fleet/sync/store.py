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
from fleet.sync.transports import BucketRef, Receiver


class WeightStore:
    """Images are files without names, so the kernel frees them however the store ends.

    Two threads may call it, so that one bucket is written while the next arrives.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder and os.path.expanduser(folder)
        self._receiver = Receiver()
        self._lock = threading.Lock()
        self._images: dict[int, int] = {}
        """A file descriptor for each publish."""
        self._verified: dict[int, int] = {}
        """The fingerprint of each image that is whole."""
        self._spare: int | None = None
        """The image that left service last. Overwriting its pages is quicker than getting new."""

    def begin(self, publish_id: int, nbytes: int) -> None:
        self.keep(self._images.keys() - {publish_id})
        with self._reporting(), self._lock:
            self._images[publish_id] = self._new_image() if self._spare is None else self._spare
            self._spare = None
            os.ftruncate(self._images[publish_id], nbytes)

    def receive(self, publish_id: int, ref: BucketRef) -> None:
        self.write(publish_id, ref.fetch(self._receiver))

    def write(self, publish_id: int, bucket: Bucket) -> None:
        with self._reporting(), self._open(publish_id) as image:
            if not bucket.base:
                for offset, data in pieces_of(bucket.spans, bucket.data):
                    write_at(image, offset, data)
                return
            publish_ids = {mark: publish_id for publish_id, mark in self._verified.copy().items()}
            if bucket.base not in publish_ids:
                raise FleetError("it does not hold the weights that a delta is based on")
            with self._open(publish_ids[bucket.base]) as base:
                deltas.apply(bucket, base, image)

    def read(self, publish_id: int, offset: int, length: int) -> Bucket:
        with self._open(publish_id) as image:
            data = np.frombuffer(os.pread(image, length, offset), np.uint8)
        return Bucket([(offset, len(data))], data)

    def verify(self, publish_id: int, manifest: Manifest, digests: Digests) -> str:
        """The path at which this node's workers can map the image, if it is what was sent."""
        with (
            self._open(publish_id) as image,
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
        self._verified[publish_id] = fingerprint(digests)
        return f"/proc/{os.getpid()}/fd/{self._images[publish_id]}"

    def keep(self, publish_ids: Collection[int]) -> None:
        """Free every other image. One that is unfinished may yet be written to, so is no spare."""
        with self._lock:
            for publish_id in self._images.keys() - set(publish_ids):
                unwanted: int | None = self._images.pop(publish_id)
                if self._verified.pop(publish_id, None):
                    unwanted, self._spare = self._spare, unwanted
                if unwanted is not None:
                    os.close(unwanted)

    def _new_image(self) -> int:
        if not self._folder:
            return os.memfd_create("fleet-weights")
        with tempfile.TemporaryFile(dir=self._folder) as file:
            return os.dup(file.fileno())

    @contextmanager
    def _open(self, publish_id: int) -> Iterator[int]:
        with self._lock:
            if publish_id not in self._images:
                raise FleetError("it does not hold these weights")
            image = os.dup(self._images[publish_id])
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
