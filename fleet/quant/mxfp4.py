"""MXFP4: E2M1 values, and a power-of-two scale per 32 of them.

It rounds exactly as compressed-tensors does, which wrote Kimi K3's checkpoint.
"""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch

BLOCK = 32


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
    return import_module("fleet.quant.cpu_kernels")
