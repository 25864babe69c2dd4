"""NVFP4: E2M1 values, an E4M3 scale per 16 of them, and an FP32 scale per expert.

It rounds exactly as vLLM's `ref_nvfp4_quant` does.
"""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch

from fleet.profiles.nvfp4 import BLOCK

RANGE = 6.0 * 448.0  # the largest E2M1 value times the largest E4M3 scale
# Imported on first use, since a machine may have only one of Triton and numba.
TRITON_KERNELS = "fleet.profiles.nvfp4.triton_kernels"
CPU_KERNELS = "fleet.profiles._fp4_kernels"


class Nvfp4(NamedTuple):
    packed: torch.Tensor
    """uint8 (experts, rows, columns / 2), low nibble first."""
    block_scales: torch.Tensor
    """float8_e4m3fn (experts, rows, columns / 16)."""
    global_scales: torch.Tensor
    """float32 (experts,). A weight is its value times its block's scale times this."""


def expert_amax(weights: torch.Tensor) -> torch.Tensor:
    """Each expert's largest magnitude. It is infinite if the expert holds a NaN.

    A maximum over ranks can drop a NaN but not an infinity, so all ranks then refuse together.
    """
    flat = weights.flatten(1)
    amax = torch.maximum(flat.amax(1), -flat.amin(1)).float()
    return amax.nan_to_num(nan=torch.inf, posinf=torch.inf)


def quantize(weights: torch.Tensor, amax: torch.Tensor | None = None) -> Nvfp4:
    """Encode BF16 (experts, rows, columns).

    For one rank's shard, pass the maximum of `expert_amax` over all the ranks.
    """
    if weights.dtype != torch.bfloat16 or weights.ndim != 3 or weights.shape[2] % BLOCK:
        raise ValueError(
            f"expected BF16 (experts, rows, a multiple of {BLOCK}), "
            f"not {weights.dtype} {tuple(weights.shape)}"
        )
    amax = expert_amax(weights) if amax is None else amax
    experts, rows, columns = weights.shape
    scales = RANGE / amax.clamp_min(1e-8)
    packed = weights.new_empty((experts, rows, columns // 2), dtype=torch.uint8)
    blocks = weights.new_empty((experts, rows, columns // BLOCK), dtype=torch.uint8)
    inverses = 1.0 / scales
    weights = weights.detach().contiguous()
    finite = _kernels(weights).encode_nvfp4(weights, scales, inverses, packed, blocks)
    if not (finite and amax.isfinite().all()):
        raise ValueError("cannot quantize non-finite weights")
    return Nvfp4(packed, blocks.view(torch.float8_e4m3fn), inverses)


def dequantize(encoded: Nvfp4, out: torch.Tensor | None = None) -> torch.Tensor:
    """Decode to BF16, into `out` if it is given."""
    packed, blocks, inverses = (tensor.contiguous() for tensor in encoded)
    shape = (*packed.shape[:2], 2 * packed.shape[2])
    if out is None:
        out = packed.new_empty(shape, dtype=torch.bfloat16)
    if (out.dtype, out.shape, out.is_contiguous()) != (torch.bfloat16, shape, True):
        raise ValueError(f"out must be a contiguous BF16 {shape}")
    _kernels(packed).decode_nvfp4(packed, blocks.view(torch.uint8), inverses, out.detach())
    return out


def _kernels(tensor: torch.Tensor) -> ModuleType:
    return import_module(TRITON_KERNELS if tensor.is_cuda else CPU_KERNELS)
