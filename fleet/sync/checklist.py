"""Holds a publish to its manifest in both directions: every tensor, once, and no other."""

from collections.abc import Callable

import torch

from fleet.errors import PublishRejected, suggest
from fleet.sync.manifest import Manifest

MAX_SUGGESTIONS = 2000  # names to compare with; K3 has half a million
RESIZED = (
    ". The vocabulary was resized, and an engine's is fixed when it starts. Save the resized model "
    "with its tokenizer, and start the fleet on that folder"
)


class Checklist:
    def __init__(
        self,
        manifest: Manifest,
        tied: dict[str, str],
        vocabulary: int | None = None,
        excused: Callable[[list[str]], set[str]] = lambda _: set(),
    ) -> None:
        """`excused` gives those of the missing tensors that a trainer may lack."""
        self._manifest, self._tied = manifest, tied
        self._vocabulary, self._excused = vocabulary, excused
        self._seen: set[str] = set()

    def tick(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if name in self._seen:
            raise PublishRejected(f"{name} was sent twice")
        self._seen.add(name)
        if (entry := self._manifest.get(self._tied.get(name, name))) is None:
            expected = self._missing()[:MAX_SUGGESTIONS]
            raise PublishRejected(f"the model has no {name}.{suggest(name, expected)}")
        if shape != entry.shape:
            wrong = f"{name} has shape {list(shape)}, not {list(entry.shape)}"
            raise PublishRejected(wrong + RESIZED * (entry.shape == (self._vocabulary, *shape[1:])))
        wanted: torch.dtype = getattr(torch, entry.dtype)
        if dtype != wanted and not (is_plain_float(dtype) and is_plain_float(wanted)):
            raise PublishRejected(f"{name} has dtype {dtype}, not {wanted}")

    def finish(self) -> list[str]:
        """Returns the tensors that are missing and excused."""
        lacking = self._missing()
        held = {source for alias, source in self._tied.items() if alias in self._seen}
        excused = self._excused(lacking) - held
        if missing := [name for name in lacking if name not in excused]:
            raise PublishRejected(
                f"{len(missing):,} of {len(self._manifest):,} tensors are missing: "
                + ", ".join(missing[:3] + ["..."] * (len(missing) > 3))
                + ". To keep tensors at version 0, name them in weights.frozen"
            )
        return lacking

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
