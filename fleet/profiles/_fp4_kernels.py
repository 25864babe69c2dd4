"""The NVFP4 and MXFP4 codecs on a CPU, as single passes over memory, compiled by numba.

Weights are read as 32-bit words that each hold two BF16 values, and so map to one packed byte.
The loops have no branches, and work on chunks that fit the first-level cache, so they vectorize.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32, int32
from torch import Tensor

from fleet.profiles._floats import as_float, bf16_bits, compiled, nearest

CHUNK = 2048  # words
BF16_INFINITY = 0x7F80


def encode_nvfp4(
    weights: Tensor, scales: Tensor, inverses: Tensor, packed: Tensor, blocks: Tensor
) -> bool:
    """False if a weight is not finite."""
    experts = zip(weights, scales.numpy(), inverses.numpy(), packed, blocks, strict=True)
    return all(
        _encode_nvfp4(_words(expert), scale, inverse, _flat(codes), _flat(block_codes))
        for expert, scale, inverse, codes, block_codes in experts
    )


def decode_nvfp4(packed: Tensor, blocks: Tensor, inverses: Tensor, out: Tensor) -> None:
    e4m3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    for codes, block_codes, inverse, expert in zip(packed, blocks, inverses, out, strict=True):
        _decode(_flat(codes), _flat(block_codes), (e4m3 * inverse).numpy(), 8, _words(expert))


def encode_mxfp4(weights: Tensor, packed: Tensor, scales: Tensor) -> bool:
    """False if a weight is not finite, or would round to infinity."""
    return bool(_encode_mxfp4(_words(weights), _flat(packed), _flat(scales)))


def decode_mxfp4(packed: Tensor, scales: Tensor, out: Tensor) -> None:
    e8m0 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu).float()
    _decode(_flat(packed), _flat(scales), e8m0.numpy(), 16, _words(out))


def _flat(tensor: Tensor) -> Any:
    return tensor.view(-1).numpy()


def _words(tensor: Tensor) -> Any:
    return _flat(tensor.view(torch.int16)).view(np.int32)


@compiled
def _e2m1_code(value: Any, zero: Any) -> Any:
    code = nearest(min(abs(value), float32(6)), 0, 1)[1]
    return int32(code | (int32(value < zero) << 3))


@compiled
def _e2m1_value(code: Any) -> Any:
    magnitude = int32(code & 7)
    bits = int32((magnitude + 252) << 22) if magnitude > 1 else int32(magnitude * (126 << 23))
    return as_float(bits | ((code & 8) << 28))


@compiled
def _block_maxima(words: Any, per_block: int, scratch: Any) -> Any:
    """As BF16 bits, which sort as their magnitudes do, with NaN above infinity."""
    count = len(words)
    for i in range(count):
        scratch[i] = max(int32(words[i] & 0x7FFF), int32((words[i] >> 16) & 0x7FFF))
    start = 0
    while per_block > 1:
        source, start, count, per_block = scratch[start:], start + count, count // 2, per_block // 2
        target = scratch[start:]
        for i in range(count):
            target[i] = max(source[2 * i], source[2 * i + 1])
    return scratch[start : start + count]


@compiled
def _spread(per_block: Any, words_per_block: int, per_word: Any) -> None:
    for block in range(len(per_block) * (words_per_block // 8)):
        value = per_block[block >> (words_per_block // 16)]
        for i in range(8):
            per_word[8 * block + i] = value


@compiled
def _pack(words: Any, factors: Any, zero: Any, packed: Any) -> None:
    for i in range(len(words)):
        low = _e2m1_code(as_float(words[i] << 16) * factors[i], zero)
        high = _e2m1_code(as_float(words[i] & -0x10000) * factors[i], zero)
        packed[i] = low | (high << 4)


@compiled
def _encode_nvfp4(words: Any, scale: Any, inverse: Any, packed: Any, blocks: Any) -> bool:
    scratch, factors = np.empty(2 * CHUNK, int32), np.empty(CHUNK, float32)
    per_block = np.empty(CHUNK, float32)
    largest = int32(0)
    for start in range(0, len(words), CHUNK):
        chunk, codes = words[start : start + CHUNK], blocks[start // 8 :]
        maxima = _block_maxima(chunk, 8, scratch)
        for i in range(len(maxima)):
            largest = max(largest, maxima[i])
            wanted = scale * (as_float(maxima[i] << 16) * float32(1 / 6))
            block_scale, codes[i] = nearest(min(wanted, float32(448)), -6, 3)
            step = block_scale * inverse
            per_block[i] = float32(1) / (step if step != 0 else float32(1e8))
        _spread(per_block[: len(maxima)], 8, factors)
        _pack(chunk, factors, float32(0), packed[start:])
    return bool(largest < BF16_INFINITY)


@compiled
def _encode_mxfp4(words: Any, packed: Any, scales: Any) -> bool:
    scratch, factors = np.empty(2 * CHUNK, int32), np.empty(CHUNK, float32)
    per_block = np.empty(CHUNK, float32)
    largest = int32(0)
    for start in range(0, len(words), CHUNK):
        chunk, codes = words[start : start + CHUNK], scales[start // 16 :]
        maxima = _block_maxima(chunk, 16, scratch)
        for i in range(len(maxima)):
            rounded = int32(maxima[i] + 0x20)  # from 1.75 x 2^n up, to the next power of two
            largest = max(largest, rounded)
            exponent: Any = max((rounded >> 7) - 2, 0)
            codes[i] = exponent
            per_block[i] = as_float((254 - exponent) << 23)
        _spread(per_block[: len(maxima)], 16, factors)
        # compressed-tensors divides in BF16, where so small a quotient is zero, with no sign.
        _pack(chunk, factors, float32(-(2.0**-134)), packed[start:])
    return bool(largest < BF16_INFINITY)


@compiled
def _decode(packed: Any, blocks: Any, scale_of: Any, words_per_block: int, words: Any) -> None:
    factors, per_block = np.empty(CHUNK, float32), np.empty(CHUNK, float32)
    for start in range(0, len(packed), CHUNK):
        chunk, out = packed[start : start + CHUNK], words[start:]
        codes = blocks[start // words_per_block : (start + CHUNK) // words_per_block]
        for i in range(len(codes)):
            per_block[i] = scale_of[codes[i]]
        _spread(per_block[: len(codes)], words_per_block, factors)
        for i in range(len(chunk)):
            low = bf16_bits(_e2m1_value(int32(chunk[i] & 15)) * factors[i])
            high = bf16_bits(_e2m1_value(int32(chunk[i] >> 4)) * factors[i])
            out[i] = low | (high << 16)
