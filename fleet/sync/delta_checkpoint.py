"""The checkpoint that SkyRL's `delta` backend describes.

Version N is a folder with a manifest and, for each tensor that has changed since version N - 1,
the XOR of the two, compressed with zstd. Version 0 is the model's checkpoint.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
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
from fleet.models.frozen import frozen_among
from fleet.sync.checkpoint import read_checkpoint

THREADS = 8
ALIGNMENT = 64
IDLE_VERSIONS = 8  # a warm-up, or batches without signal, may leave the first few empty
SKIPPED = "SkyRL skips a tensor that the trainer names otherwise than the checkpoint"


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
    def __init__(
        self, checkpoint: Path, allowed: Callable[[Path], Path], frozen: Sequence[str] = ()
    ) -> None:
        """`allowed` raises for a file that must not be read. `frozen` is `weights.frozen`."""
        self._checkpoint, self._allowed = checkpoint, allowed
        self._folder: Path | None = None
        self._start_over()
        sizes = (-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in self.tensors.values())
        *offsets, total = accumulate(sizes, initial=0)
        self._offsets = dict(zip(self.tensors, offsets, strict=True))
        trained = self.tensors.keys() - frozen_among(self.tensors, frozen)
        self._experts = {name for name in trained if ".experts." in name}
        # It has no name, so not even a kill leaves it behind.
        with tempfile.TemporaryFile() as file:
            try:
                os.posix_fallocate(file.fileno(), 0, total)  # or a full disk would be a SIGBUS
            except OSError as error:
                reason = f"TMPDIR has no room for a copy of the model: {error.strerror}"
                raise PublishRejected(reason) from None
            self._copy = torch.from_numpy(np.memmap(file, shape=total, mode="r+"))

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
        self._require_all_that_trains()

    def _require_all_that_trains(self) -> None:
        """SkyRL leaves out, as if unchanged, each tensor that the checkpoint names otherwise."""
        if self._changed and self._experts and self._experts.isdisjoint(self._changed):
            raise PublishRejected(
                f"the deltas change other weights, but no expert. {SKIPPED}, as transformers 5 "
                "does for experts. If they are not trained, name them in weights.frozen"
            )
        if self._version >= IDLE_VERSIONS and not self._changed:
            raise PublishRejected(f"{self._version} deltas have changed no weight. {SKIPPED}")

    def _start_over(self) -> None:
        self._changed: set[str] = set()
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
        self._changed |= {delta.name for delta in found.tensors}

    def _patch(self, folder: Path, delta: Delta) -> None:
        if (old := self.tensors.get(delta.name)) is None:
            raise ValueError(f"the checkpoint has no {delta.name}")
        with safe_open(self._allowed(folder / delta.payload_file), framework="numpy") as payload:
            flips = pa.decompress(payload.get_tensor(delta.payload_key), old.nbytes, "zstd")
        new = self._copy[(start := self._offsets[delta.name]) : start + old.nbytes]
        before = old.reshape(-1).view(torch.uint8).numpy()
        np.bitwise_xor(before, np.frombuffer(flips, np.uint8), out=new.numpy())
        if xxhash.xxh3_128_hexdigest(new.numpy().data) != delta.checksum:
            raise ValueError(
                f"{delta.name} does not come out as the trainer's. "
                "Did the trainer start from the checkpoint that the fleet's `model` names?"
            )
        self.tensors[delta.name] = new.view(old.dtype).view(old.shape)
