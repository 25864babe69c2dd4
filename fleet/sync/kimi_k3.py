"""From a trainer's tensors to those of Kimi K3's checkpoint, whose routed experts are MXFP4."""

from collections.abc import Container, Iterable, Iterator

import torch

from fleet.errors import PublishRejected
from fleet.quant import mxfp4
from fleet.sync.checklist import is_plain_float

PACKED, SCALE = "_packed", "_scale"
LANGUAGE = "language_model."
VISION = ("vision_tower.", "mm_projector.")
NAN_SCALE = 255


class KimiK3Naming:
    def __init__(self, stored: Container[str]) -> None:
        self._stored = stored
        self.tied: dict[str, str] = {}
        self.fp32: set[str] = set()

    def is_weight(self, name: str) -> bool:
        """Rollouts are text, so a replica holds the language model alone."""
        return not name.startswith(VISION)

    def to_checkpoint(
        self, tensors: Iterable[tuple[str, torch.Tensor]], *, borrowed: bool
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Quantizes one expert's matrix at a time, and keeps none. Packed ones pass through."""
        for name, tensor in tensors:
            if not name.startswith((LANGUAGE, *VISION)):
                name = LANGUAGE + name
            if name + PACKED in self._stored:
                yield from zip((name + PACKED, name + SCALE), _quantize(name, tensor), strict=True)
            elif name.endswith(SCALE) and tensor.dtype == torch.uint8 and NAN_SCALE in tensor:
                raise PublishRejected(f"{name} holds non-finite values")
            else:
                yield name, tensor


def _quantize(name: str, tensor: torch.Tensor) -> mxfp4.Mxfp4:
    try:
        return mxfp4.quantize(tensor.bfloat16() if is_plain_float(tensor.dtype) else tensor)
    except ValueError as error:
        raise PublishRejected(f"{name}: {error}") from None
