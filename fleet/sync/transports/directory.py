"""Through safetensors files in a folder that the nodes share. Each lasts until all have read it."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from fleet.sync.buckets import Bucket
from fleet.sync.transports import BucketRef, Receiver, reporting


class DirectoryRef(NamedTuple):
    file: Path

    def fetch(self, receiver: Receiver) -> Bucket:
        with _reporting(self.file):
            arrays = load_file(self.file)
        return Bucket(**arrays)


class DirectoryTransport:
    def __init__(self, nodes: Iterable[str], folder: Path) -> None:
        self._nodes, self._folder = list(nodes), folder

    @contextmanager
    def send(self, bucket: Bucket) -> Iterator[dict[str, BucketRef]]:
        file = self._folder / f"bucket-{secrets.token_hex(8)}.safetensors"
        with _reporting(file):
            self._folder.mkdir(exist_ok=True)
        try:
            with _reporting(file):
                save_file(bucket._asdict(), file)
            yield dict.fromkeys(self._nodes, DirectoryRef(file))
        finally:
            file.unlink(missing_ok=True)

    def close(self) -> None:
        pass


def _reporting(file: Path) -> AbstractContextManager[None]:
    return reporting(f"cannot share {file.parent}", OSError, SafetensorError)
