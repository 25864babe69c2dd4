"""A node's copy of the weights: the committed version and the staged one."""

import os
import tempfile
from typing import BinaryIO

from fleet.errors import FleetError
from fleet.weights.buckets import Bucket


class WeightStore:
    """Images are files without names, so the kernel frees them however the store ends."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder and os.path.expanduser(folder)
        self._committed: BinaryIO | None = None
        self._staged: BinaryIO | None = None
        self._ticket: int | None = None
        self._missing = 0

    def begin(self, ticket: int, nbytes: int) -> None:
        """Start to stage a publish, in place of any that was left unfinished."""
        self.discard()
        if self._folder:
            self._staged = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        else:
            self._staged = os.fdopen(os.memfd_create("fleet-weights"), "wb")
        self._ticket, self._missing = ticket, nbytes

    def write(self, ticket: int, bucket: Bucket) -> None:
        image, start = self._image(ticket), 0
        for offset, length in bucket.spans:
            image.seek(offset)
            image.write(bucket.data[start : start + length].data)
            start += length
        self._missing -= start

    def seal(self, ticket: int) -> str:
        """The path at which this node's workers can map the staged image."""
        image = self._image(ticket)
        if self._missing:
            raise FleetError(f"the staged weights are off by {self._missing:,} bytes")
        image.flush()
        return f"/proc/{os.getpid()}/fd/{image.fileno()}"

    def commit(self, ticket: int) -> None:
        self._committed, self._staged = self._image(ticket), self._committed
        self.discard()

    def discard(self) -> None:
        if self._staged:
            self._staged.close()
        self._staged = self._ticket = None

    def _image(self, ticket: int) -> BinaryIO:
        if self._staged is None or ticket != self._ticket:
            raise FleetError(f"publish {ticket} is not the one being staged")
        return self._staged
