"""The NVFP4 codec in Triton, with the arithmetic of the CPU's kernels.

It uses no FP4 or FP8 instruction, so it needs no particular GPU.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCKS_PER_PROGRAM = 256


def encode_nvfp4(
    weights: Tensor, scales: Tensor, inverses: Tensor, packed: Tensor, blocks: Tensor
) -> bool:
    """False if a weight is not finite."""
    non_finite = weights.new_zeros(1, dtype=torch.int32)
    _launch(_encode, blocks, weights.view(torch.int32), scales, inverses, packed, non_finite)
    return not non_finite.item()


def decode_nvfp4(packed: Tensor, blocks: Tensor, inverses: Tensor, out: Tensor) -> None:
    _launch(_decode, blocks, packed, inverses, out.view(torch.int32))


def _launch(kernel: Any, blocks: Tensor, *tensors: Tensor) -> None:
    per_expert = blocks[0].numel()
    grid = (triton.cdiv(per_expert, BLOCKS_PER_PROGRAM), len(blocks))
    with torch.cuda.device_of(blocks):
        # A fused multiply-add would round once where the reference rounds twice.
        kernel[grid](blocks, *tensors, per_expert, BLOCKS_PER_PROGRAM, enable_fp_fusion=False)


@triton.jit
def _place(per_expert: tl.tensor, size: tl.constexpr) -> tl.tuple:
    """This program's blocks, their words, and which of them exist."""
    within = tl.program_id(0) * size + tl.arange(0, size)
    block = tl.program_id(1).to(tl.int64) * per_expert + within
    return block, block[:, None] * 8 + tl.arange(0, 8)[None, :], within < per_expert


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _round(
    magnitude: tl.tensor, lowest_exponent: tl.constexpr, mantissa_bits: tl.constexpr
) -> tl.tuple:
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 127 + lowest_exponent)
    large = _as_float((exponent + 23 - mantissa_bits) << 23)
    total = magnitude + large
    binade = exponent - 127 - lowest_exponent
    return total - large, (total.to(tl.int32, bitcast=True) & 0xFF) + (binade << mantissa_bits)


@triton.jit
def _e2m1_code(value: tl.tensor) -> tl.tensor:
    _, code = _round(tl.minimum(tl.abs(value), 6.0), 0, 1)
    return code | tl.where(value < 0, 8, 0)


@triton.jit
def _scaled_bf16_bits(code: tl.tensor, factor: tl.tensor) -> tl.tensor:
    magnitude = code & 7
    bits = tl.where(magnitude > 1, (magnitude + 252) << 22, magnitude * (126 << 23))
    bits = (_as_float(bits | ((code & 8) << 28)) * factor).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF


@triton.jit
def _encode(
    blocks: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    inverses: tl.tensor,
    packed: tl.tensor,
    non_finite: tl.tensor,
    per_expert: tl.tensor,
    size: tl.constexpr,
) -> None:
    block, word, exists = _place(per_expert, size)
    pairs = tl.load(words + word, mask=exists[:, None], other=0)
    maxima = tl.max(tl.maximum(pairs & 0x7FFF, (pairs >> 16) & 0x7FFF), axis=1)
    tl.store(non_finite, 1, mask=tl.max(maxima, axis=0) >= 0x7F80)

    wanted = tl.load(scales + tl.program_id(1)) * (_as_float(maxima << 16) * (1 / 6))
    block_scale, code = _round(tl.minimum(wanted, 448.0), -6, 3)
    tl.store(blocks + block, code.to(tl.uint8), mask=exists)

    step = block_scale * tl.load(inverses + tl.program_id(1))
    factor = tl.div_rn(tl.full([size], 1, tl.float32), tl.where(step == 0, 1e8, step))[:, None]
    low = _e2m1_code(_as_float(pairs << 16) * factor)
    high = _e2m1_code(_as_float((pairs >> 16) << 16) * factor)
    tl.store(packed + word, (low | (high << 4)).to(tl.uint8), mask=exists[:, None])


@triton.jit
def _decode(
    blocks: tl.tensor,
    packed: tl.tensor,
    inverses: tl.tensor,
    words: tl.tensor,
    per_expert: tl.tensor,
    size: tl.constexpr,
) -> None:
    block, word, exists = _place(per_expert, size)
    code = tl.load(blocks + block, mask=exists, other=0).to(tl.int32)
    block_scale = tl.where(code < 8, code.to(tl.float32) * (1 / 512), _as_float((code + 960) << 20))
    factor = (block_scale * tl.load(inverses + tl.program_id(1)))[:, None]
    pairs = tl.load(packed + word, mask=exists[:, None], other=0).to(tl.int32)
    low, high = _scaled_bf16_bits(pairs & 15, factor), _scaled_bf16_bits(pairs >> 4, factor)
    tl.store(words + word, low | (high << 16), mask=exists[:, None])
