"""A worker's view of an image in its node's weight store."""

import os
from collections.abc import Iterator

import torch

from fleet.weights.manifest import Manifest


def read_image(path: str, manifest: Manifest) -> Iterator[tuple[str, torch.Tensor]]:
    """In layer order, without copying. The mapping is private, so no rank can alter another's."""
    image = torch.from_file(path, shared=False, size=os.path.getsize(path), dtype=torch.uint8)
    for name, (dtype, shape, offset, nbytes) in manifest.items():
        yield name, image[offset : offset + nbytes].view(getattr(torch, dtype)).view(shape)
