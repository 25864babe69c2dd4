"""Holds a publish to its manifest in both directions: every tensor, once, and no other."""

import torch

from fleet.errors import PublishRejected, suggest
from fleet.sync.manifest import Manifest

MAX_SUGGESTIONS = 2000  # names to compare with; K3 has half a million


class Checklist:
    def __init__(self, manifest: Manifest, tied: dict[str, str]) -> None:
        self._manifest, self._tied = manifest, tied
        self._seen: set[str] = set()

    def tick(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if name in self._seen:
            raise PublishRejected(f"{name} was sent twice")
        self._seen.add(name)
        if (entry := self._manifest.get(self._tied.get(name, name))) is None:
            expected = self._missing()[:MAX_SUGGESTIONS]
            raise PublishRejected(f"the model has no {name}.{suggest(name, expected)}")
        if shape != entry.shape:
            raise PublishRejected(f"{name} has shape {list(shape)}, not {list(entry.shape)}")
        wanted: torch.dtype = getattr(torch, entry.dtype)
        if dtype != wanted and not (is_plain_float(dtype) and is_plain_float(wanted)):
            raise PublishRejected(f"{name} has dtype {dtype}, not {wanted}")

    def finish(self) -> None:
        if missing := self._missing():
            raise PublishRejected(
                f"{len(missing):,} of {len(self._manifest):,} tensors are missing: "
                + ", ".join(missing[:3] + ["..."] * (len(missing) > 3))
            )

    def _missing(self) -> list[str]:
        return [name for name in self._manifest if name not in self._seen]


def is_plain_float(dtype: torch.dtype) -> bool:
    """FP8 values mean nothing without their scales, so they are never cast."""
    return dtype.is_floating_point and dtype.itemsize > 1


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers of the same width."""
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def wire_dtype(stored: torch.dtype, shape: tuple[int, ...]) -> torch.dtype:
    """What a tensor of the checkpoint travels as. Engines run in BF16, whose range FP16 lacks.

    They keep some vectors in FP32 whatever the checkpoint has, as a router's bias or a state-space
    layer's decay. Vectors are small, so all of them travel in FP32 and the engine rounds the rest.
    """
    if is_plain_float(stored) and len(shape) < 2:
        return torch.float32
    return torch.bfloat16 if stored == torch.float16 else stored
