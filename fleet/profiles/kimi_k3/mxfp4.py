"""MXFP4, and the export of a trainer's tensors to K3's checkpoint, whose experts are in it.

MXFP4 has E2M1 values, and a power-of-two scale for each 32 of them. This codec rounds exactly as
compressed-tensors does, which wrote the checkpoint.
"""

from collections.abc import Container, Iterable, Iterator
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch

from fleet.errors import PublishRejected
from fleet.models.shape import PACKED, SCALE
from fleet.profiles.kimi_k3 import BLOCK

LANGUAGE = "language_model."
VISION = ("vision_tower.", "mm_projector.")
NAN_SCALE = 255


class Mxfp4(NamedTuple):
    packed: torch.Tensor
    """uint8 (..., columns / 2), low nibble first."""
    scales: torch.Tensor
    """uint8 (..., columns / 32): exponents, biased by 127."""


def quantize(weights: torch.Tensor) -> Mxfp4:
    """Encode BF16 (..., columns), on the CPU."""
    if weights.dtype != torch.bfloat16 or weights.shape[-1] % BLOCK:
        raise ValueError(
            f"expected BF16 in blocks of {BLOCK}, not {weights.dtype} {tuple(weights.shape)}"
        )
    *rows, columns = weights.shape
    packed = torch.empty((*rows, columns // 2), dtype=torch.uint8)
    scales = torch.empty((*rows, columns // BLOCK), dtype=torch.uint8)
    if not _kernels().encode_mxfp4(weights.detach().cpu().contiguous(), packed, scales):
        raise ValueError("cannot quantize weights that are non-finite, or would round to infinity")
    return Mxfp4(packed, scales)


def dequantize(encoded: Mxfp4) -> torch.Tensor:
    """Decode to BF16, on the CPU."""
    packed, scales = (tensor.detach().cpu().contiguous() for tensor in encoded)
    if packed.numel() * 2 != scales.numel() * BLOCK:
        raise ValueError(f"{tuple(scales.shape)} scales do not fit {tuple(packed.shape)} bytes")
    out = torch.empty((*packed.shape[:-1], 2 * packed.shape[-1]), dtype=torch.bfloat16)
    _kernels().decode_mxfp4(packed, scales, out)
    return out


def _kernels() -> ModuleType:
    """Imported late: a vLLM CPU worker fails to start if numba is already loaded."""
    return import_module("fleet.profiles._fp4_kernels")


class KimiK3Naming:
    def __init__(self, stored: Container[str]) -> None:
        self._stored = stored
        self.tied: dict[str, str] = {}
        self.fp32: set[str] = set()

    def is_weight(self, name: str) -> bool:
        """Rollouts are text, so a replica holds the language model alone."""
        return not name.startswith(VISION)

    def is_optional(self, name: str) -> bool:
        return name.startswith(VISION)

    def to_checkpoint(
        self, tensors: Iterable[tuple[str, torch.Tensor]], *, borrowed: bool
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            yield name if name.startswith((LANGUAGE, *VISION)) else LANGUAGE + name, tensor

    def pack(self, name: str, rows: torch.Tensor) -> Iterable[tuple[str, torch.Tensor]]:
        """Experts that are already packed pass through."""
        if name + PACKED in self._stored:
            return zip((name + PACKED, name + SCALE), _pack(name, rows), strict=True)
        if name.endswith(SCALE) and rows.dtype == torch.uint8 and NAN_SCALE in rows:
            raise PublishRejected(f"{name} holds non-finite values")
        return [(name, rows)]


def _pack(name: str, tensor: torch.Tensor) -> Mxfp4:
    castable = tensor.is_floating_point() and tensor.itemsize > 1  # FP8 would need its scales
    try:
        return quantize(tensor.bfloat16() if castable else tensor)
    except ValueError as error:
        raise PublishRejected(f"{name}: {error}") from None
