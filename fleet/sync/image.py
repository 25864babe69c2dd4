"""A worker's view of an image in its node's weight store."""

import mmap
from collections.abc import Iterator

import torch

from fleet.sync.manifest import Manifest

MAP_NORESERVE = 0x4000  # or the kernel refuses to map an image that is larger than memory


def read_image(path: str, manifest: Manifest) -> Iterator[tuple[str, torch.Tensor]]:
    """In layer order, without copying. The mapping is private, so no rank can alter another's."""
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    for name, (dtype, shape, offset, nbytes) in manifest.items():
        # A storage for each, by which the ledger tells them apart.
        data = torch.empty(0, dtype=torch.uint8)
        if nbytes:
            data = torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes, offset=offset)
        yield name, data.view(getattr(torch, dtype)).view(shape)
