"""The checkpoint that SkyRL's `delta` backend describes.

Version N is a folder with a manifest and, for each tensor that has changed since version N - 1,
the XOR of the two, compressed with zstd. Version 0 is the model's checkpoint.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import torch
import xxhash
from safetensors import SafetensorError, safe_open

from fleet.errors import PublishRejected, describe
from fleet.sync.checkpoint import read_checkpoint

THREADS = 8
ALIGNMENT = 64


class Delta(msgspec.Struct):
    name: str
    payload_file: str
    payload_key: str
    checksum: str
    """Of the tensor afterwards."""
    checksum_algorithm: Literal["xxh3-128"] = "xxh3-128"


class Version(msgspec.Struct):
    version: int
    base_version: int
    tensors: list[Delta]


class DeltaCheckpoint:
    def __init__(self, checkpoint: Path, allowed: Callable[[Path], Path]) -> None:
        """`allowed` raises for a file that must not be read."""
        self._checkpoint, self._allowed = checkpoint, allowed
        self._folder: Path | None = None
        self._start_over()
        sizes = (-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in self.tensors.values())
        *offsets, total = accumulate(sizes, initial=0)
        self._offsets = dict(zip(self.tensors, offsets, strict=True))
        with (
            tempfile.TemporaryFile() as file
        ):  # it has no name, so not even a kill leaves it behind
            self._changed = torch.from_numpy(np.memmap(file, shape=total, mode="w+"))

    def advance(self, folder: Path, version: object) -> None:
        """After a failure, the next call begins at the checkpoint again."""
        if type(version) is not int or version < 0:
            raise ValueError(f"target_version: expected a number, not {version!r:.100}")
        if version < self._version or self._folder not in (None, folder):
            self._start_over()
        self._folder = folder
        try:
            while self._version < version:
                self._apply(folder / f"delta-{self._version + 1:08d}")
        except BaseException as error:
            failed = self._version + 1
            self._start_over()
            if isinstance(error, OSError | ValueError | SafetensorError):
                raise PublishRejected(f"cannot apply delta {failed}: {describe(error)}") from error
            raise

    def _start_over(self) -> None:
        self.tensors = dict(read_checkpoint(self._checkpoint))
        self._version = 0

    def _apply(self, folder: Path) -> None:
        manifest = self._allowed(folder / "manifest.json").read_bytes()
        found = msgspec.json.decode(manifest, type=Version)
        if (found.base_version, found.version) != (self._version, self._version + 1):
            raise ValueError(f"it leads from version {found.base_version} to {found.version}")
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(partial(self._patch, folder), found.tensors))
        self._version = found.version

    def _patch(self, folder: Path, delta: Delta) -> None:
        if (old := self.tensors.get(delta.name)) is None:
            raise ValueError(f"the checkpoint has no {delta.name}")
        with safe_open(self._allowed(folder / delta.payload_file), framework="numpy") as payload:
            flips = pa.decompress(payload.get_tensor(delta.payload_key), old.nbytes, "zstd")
        new = self._changed[(start := self._offsets[delta.name]) : start + old.nbytes]
        before = old.reshape(-1).view(torch.uint8).numpy()
        np.bitwise_xor(before, np.frombuffer(flips, np.uint8), out=new.numpy())
        if xxhash.xxh3_128_hexdigest(new.numpy().data) != delta.checksum:
            raise ValueError(
                f"{delta.name} does not come out as the trainer's. "
                "Did the trainer start from the checkpoint that the fleet's `model` names?"
            )
        self.tensors[delta.name] = new.view(old.dtype).view(old.shape)
